# The services for pods that run SGLang, whose pins clash with vLLM's. The base brings CUDA, NCCL, torch and SGLang.
ARG BASE=lmsysorg/sglang:v1.0.1

FROM ${BASE}
ARG PIP_OPTIONS=""
COPY pyproject.toml README.md LICENSE /src/
COPY services /src/services
COPY operator /src/operator
RUN python3 -m pip install --no-cache-dir ${PIP_OPTIONS} "/src[sglang,s3,gcs,tracking]" \
 && rm -r /src
USER 10001
ENTRYPOINT []
