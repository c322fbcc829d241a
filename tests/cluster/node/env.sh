# Shared by up.sh and down.sh. Source it to get `kin CMD...` (run CMD inside the cluster's namespaces).
HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
ROOT=$(cd "$HERE/../../.." && pwd -P)
K=${KUBERL_CLUSTER_DIR:-${TMPDIR:-/tmp}/kuberl-cluster}   # tools, images and state
S=$K/state NS=kuberl-test NODE_IP=10.244.0.1
export K S NS NODE_IP PATH=$K/tools/bin:$PATH:/usr/sbin KUBECONFIG=$S/kube/super-admin.conf
export HELM_CACHE_HOME=$S/helm HELM_CONFIG_HOME=$S/helm HELM_DATA_HOME=$S/helm KUBECACHEDIR=$S/kubecache
# PID (on the host) of the cluster's init; empty unless it is alive and really ours.
init_pid() {
  local p; p=$(cat "$S/init.pid" 2>/dev/null) || return 0
  [ -n "$p" ] && grep -qaF "$HERE/node.sh" "/proc/$p/cmdline" 2>/dev/null && echo "$p"; return 0
}
kin() { local p; p=$(init_pid); [ -n "$p" ] || { echo "cluster is not up" >&2; return 1; }
  nsenter -t "$p" -n -m -p -u -i -C --wd="$PWD" -- "$@"; }
BUILDAH="buildah --root $K/cache/buildah --runroot $K/cache/buildah-run --storage-driver overlay"
bud() { $BUILDAH "$@"; }
