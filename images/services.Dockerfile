# The operator (EXTRA=operator), or the services for CPUs (EXTRA=train,s3,gcs,tracking). BASE is Debian with Python 3.11+.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ARG EXTRA
# Such as an index of torch's CPU builds, which saves several GB.
ARG PIP_OPTIONS=""
# reasoning-gym needs pycosat, which has no wheel. Debian's own Python comes without headers.
RUN if [ "$EXTRA" != operator ]; then apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
      $([ -e /usr/bin/python3 ] && echo python3-dev); fi
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY services /src/services
COPY operator /src/operator
RUN python3 -m venv /opt/kuberl \
 && /opt/kuberl/bin/pip install --no-cache-dir --constraint /src/constraints.txt ${PIP_OPTIONS} "/src[${EXTRA}]"

FROM ${BASE}
COPY --from=build /opt/kuberl /opt/kuberl
ENV PATH=/opt/kuberl/bin:/usr/local/bin:/usr/bin:/bin
USER 10001
