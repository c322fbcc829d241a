#!/bin/bash
# Runs a command against $KUBERL_TEST_KUBECONFIG, or else inside a cluster that lasts as long as the command.
set -euo pipefail
if [ -n "${KUBERL_TEST_KUBECONFIG:-}" ]; then exec "$@"; fi
. "$(dirname "$(readlink -f "$0")")/env.sh"
[ -z "$(init_pid control)" ] || { echo "a test cluster is up already: use it with kin, or run down.sh" >&2; exit 1; }
"$HERE/down.sh" >/dev/null   # whatever a killed run left
trap '"$HERE/down.sh"' EXIT
"$HERE/up.sh"
KUBERL_TEST_KUBECONFIG=$KUBECONFIG KUBERL_TEST_TAG=${KUBERL_TEST_TAG:-thin} kin "$@"
