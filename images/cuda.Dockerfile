# The services for GPUs. The base brings CUDA, NCCL, torch and vLLM, in versions that go together.
ARG BASE=vllm/vllm-openai:v0.33.0

FROM ${BASE}
ARG PIP_OPTIONS=""
COPY pyproject.toml README.md LICENSE /src/
COPY services /src/services
COPY operator /src/operator
RUN python3 -m pip install --no-cache-dir ${PIP_OPTIONS} "/src[vllm,s3,tracking]" && rm -r /src
USER 10001
ENTRYPOINT []
