# The services for GPUs. The base brings CUDA, NCCL, torch and vLLM, in versions that go together.
# It is built for CUDA 13, so its nodes need NVIDIA's driver R580 or newer.
ARG BASE=vllm/vllm-openai:v0.33.0

FROM ${BASE}
ARG PIP_OPTIONS=""
COPY pyproject.toml constraints-vllm.txt README.md LICENSE /src/
COPY services /src/services
COPY operator /src/operator
RUN python3 -m pip install --no-cache-dir --constraint /src/constraints-vllm.txt ${PIP_OPTIONS} "/src[vllm,s3,gcs,tracking]" \
 && rm -r /src
USER 10001
ENTRYPOINT []
