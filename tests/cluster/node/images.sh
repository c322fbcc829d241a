#!/bin/bash
# Builds the operator's and the CPU image from their Dockerfile, on a Debian base made here, so that no registry is
# needed. Then runs tests (default: all) in a cluster that has nothing but those images.
set -euo pipefail
. "$(dirname "$(readlink -f "$0")")/env.sh"
trap '"$HERE/down.sh"' EXIT
REAL_IMAGES=1 "$HERE/up.sh"

cached "$K/cache/base" "$HERE/recipes/debian-python.sh"
options="--pull-never --isolation chroot --network host --build-arg BASE=localhost/debian-python"
if [ -d "${PIP_FIND_LINKS:-}" ]; then options+=" -v $PIP_FIND_LINKS:/wheels:ro --build-arg PIP_OPTIONS=--find-links=/wheels"; fi
make -C "$ROOT" images IMAGES="operator cpu" TAG=built BUILDER="$BUILDAH" BUILD_OPTIONS="$options"
for image in localhost/kuberl-{operator,cpu}:built; do
  bud push -q "$image" "docker-archive:$S/image.tar:$image"
  for node in $NODES; do on "$node" ctr -n k8s.io images import "$S/image.tar"; done
  rm "$S/image.tar"
done
bud images
cd "$ROOT"
KUBERL_TEST_KUBECONFIG=$KUBECONFIG KUBERL_TEST_TAG=built kin .venv/bin/pytest "${@:-tests/cluster}"
