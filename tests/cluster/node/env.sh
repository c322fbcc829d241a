# Shared by up.sh and down.sh. Source it to get `kin CMD...`, which runs CMD beside the control plane, and `on NODE CMD...`.
HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
ROOT=$(cd "$HERE/../../.." && pwd -P)
K=${KUBERL_CLUSTER_DIR:-${TMPDIR:-/tmp}/kuberl-cluster}   # tools, images and state
S=$K/state NS=kuberl-test CONTROL_IP=10.244.0.1 NODES="node1 node2"
export K S NS CONTROL_IP PATH=$K/tools/bin:$PATH:/usr/sbin KUBECONFIG=$S/kube/super-admin.conf
export HELM_CACHE_HOME=$S/helm HELM_CONFIG_HOME=$S/helm HELM_DATA_HOME=$S/helm KUBECACHEDIR=$S/kubecache
# PID (on the host) of the init of `control` or of a node; empty unless it is alive and really ours.
init_pid() {
  local p; p=$(cat "$S/$1/init.pid" 2>/dev/null) || return 0
  [ -n "$p" ] && grep -qaF "$HERE/" "/proc/$p/cmdline" 2>/dev/null && echo "$p"; return 0
}
on() { local p; p=$(init_pid "$1"); [ -n "$p" ] || { echo "$1 is not up" >&2; return 1; }
  nsenter -t "$p" -n -m -p -u -i -C --wd="$PWD" -- "${@:2}"; }
kin() { on control "$@"; }
BUILDAH="buildah --root $K/cache/buildah --runroot $K/cache/buildah-run --storage-driver overlay"
bud() { $BUILDAH "$@"; }
# cached FOLDER RECIPE: runs the script RECIPE to fill FOLDER, unless this very recipe has already done so.
cached() {
  cmp -s "$2" "$1/recipe" && return
  rm -rf --one-file-system "$1"; mkdir -p "$1"
  (cd "$1" && bash -euo pipefail "$2")
  cp "$2" "$1/recipe"
}
