#!/bin/bash
# Kubernetes with two nodes, in network namespaces of its own that have no link or route out. Root, Debian 12, cgroup v1.
# The control plane is 10.244.0.1. Node N is 10.244.0.1N, and its pods are in 10.244.N.0/24.
# Installs what is missing, builds two tiny images, starts everything, and runs one pod as a check.
set -euo pipefail
. "$(dirname "$(readlink -f "$0")")/env.sh"; mkdir -p "$K"; cd "$K"
T0=$(date +%s%N); say() { local ms=$(( ($(date +%s%N)-T0)/1000000 )); printf '[%3d.%ds] %s\n' $((ms/1000)) $((ms%1000/100)) "$*"; }
await() { local end=$((SECONDS+120)); until "$@" >/dev/null 2>&1; do
  [ $SECONDS -lt $end ] || { echo "timed out: $* (see $S/logs, then run down.sh)" >&2; exit 1; }; sleep 0.3; done; }
[ ! -e "$S" ] && [ ! -e /run/netns/$NS-control ] || { echo "already up, or left over: run down.sh" >&2; exit 1; }
[ "$(id -u)" = 0 ] && [ -d /sys/fs/cgroup/memory ] ||
  { echo "needs root on a cgroup v1 host; elsewhere use kind, as docs/testing.md shows" >&2; exit 1; }

DEBS="iproute2 containerd runc containernetworking-plugins iptables nftables conntrack buildah busybox-static"
if [ "$(dpkg-query -W -f '${db:Status-Status}\n' $DEBS 2>/dev/null | grep -cx installed)" != "$(wc -w <<<"$DEBS")" ]; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends $DEBS >/dev/null
fi
cached "$K/tools" "$HERE/recipes/tools.sh"
say "packages"
cached "$K/cache/images" "$HERE/recipes/tiny-images.sh"
say "images"

mkdir -p "$S"/{logs,kube,disk,control}
C=$NS-control
ip netns add $C
ip -n $C link set lo up
ip -n $C link add nodes address 02:00:0a:f4:00:01 type bridge
ip -n $C addr add $CONTROL_IP/24 dev nodes
ip -n $C link set nodes up

cat >"$S/kubeadm.yaml" <<E
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: $CONTROL_IP}
nodeRegistration: {name: node1, criSocket: "unix:///run/containerd/containerd.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
certificatesDir: $S/kube/pki
encryptionAlgorithm: ECDSA-P256
networking: {serviceSubnet: 10.96.0.0/16}
E
ip netns exec $C kubeadm init phase certs all --config "$S/kubeadm.yaml" >"$S/logs/kubeadm.log" 2>&1
ip netns exec $C kubeadm init phase kubeconfig all --config "$S/kubeadm.yaml" --kubeconfig-dir "$S/kube" >>"$S/logs/kubeadm.log" 2>&1
# Baking an image takes minutes. So the runtime lends every container this machine's /usr, Python and checkout,
# read-only, and the pods stay exactly as the operator makes them. REAL_IMAGES turns that off.
ctr oci spec | "$ROOT/.venv/bin/python" -c '
import json, os, sys
spec, root = json.load(sys.stdin), sys.argv[1]
lent = {path: path for path in ("/usr", "/etc/ld.so.cache", sys.base_prefix, root)} | {"/checkout-bin": f"{root}/.venv/bin"}
for target, source in () if os.environ.get("REAL_IMAGES") else lent.items():
    spec["mounts"].append({"destination": target, "source": source, "type": "bind", "options": ["bind", "ro"]})
del spec["process"]["rlimits"]
json.dump(spec, sys.stdout)' "$ROOT" >"$S/container.json"
cat >"$S/audit.yaml" <<E
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - {level: None, resources: [{group: coordination.k8s.io}]}   # the operator renews its Lease all the time
  - {level: Metadata, userGroups: ["system:serviceaccounts:kuberl-system"], verbs: [create, update, patch, delete]}
E
cat >"$S/kubelet.yaml" <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $S/kube/pki/ca.crt}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true      # refuse to start rather than change a machine-wide sysctl
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
clusterDNS: [$CONTROL_IP]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /var/lib/flex
imageGCHighThresholdPercent: 100 # an image that is collected cannot be pulled again
evictionHard: {memory.available: 100Mi, nodefs.available: 200Mi, imagefs.available: 200Mi}
E
cat >"$S/Corefile" <<E
cluster.local:53 in-addr.arpa:53 {
  bind $CONTROL_IP
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $KUBECONFIG kubernetes-super-admin@kubernetes
    pods insecure
    ttl 1
  }
}
E

# boot MACHINE SCRIPT ARGS...: runs SCRIPT as PID 1 of new namespaces.
boot() {
  local machine=$1 command="bash $HERE/${*:2}"
  # Its cgroup root is a child of the caller's cgroup in every hierarchy, so the caller's limits still apply.
  while IFS=: read -r _ c p; do
    d=${c#name=}; d=/sys/fs/cgroup/${d:-unified}${p%/}/$NS-$machine; mkdir "$d"; echo "$d" >>"$S/$machine/cgroups"
    if [ "$c" = cpuset ]; then for f in cpus mems; do cat "$d/../cpuset.$f" >"$d/cpuset.$f"; done; fi
  done </proc/self/cgroup
  ( while read -r d; do echo $BASHPID >"$d/cgroup.procs"; done <"$S/$machine/cgroups"
    exec ip netns exec "$NS-$machine" unshare --mount --propagation private --pid --fork --kill-child --mount-proc \
      --uts --ipc --cgroup bash "$HERE/$2" "${@:3}" ) </dev/null >"$S/logs/$machine.log" 2>&1 &
  await pgrep -P $! -fx "$command"; pgrep -P $! -fx "$command" >"$S/$machine/init.pid"
}

# prepare NODE: its network, its certificate and its runtime's settings.
prepare() {
  local n=${1#node} net=$NS-$1; mkdir -p "$S/$1/cni"
  ip netns add "$net"
  ip -n $C link add "$1" type veth peer eth0 netns "$net"
  ip -n $C link set "$1" master nodes up
  ip -n $C route add "10.244.$n.0/24" via "10.244.0.1$n"
  ip -n "$net" addr add "10.244.0.1$n/24" dev eth0
  for link in lo eth0; do ip -n "$net" link set $link up; done
  ip -n "$net" route add 10.96.0.0/16 dev eth0     # ClusterIPs from the node itself; there is no default route
  for other in $NODES; do
    [ "$other" = "$1" ] || ip -n "$net" route add "10.244.${other#node}.0/24" via "10.244.0.1${other#node}"
  done
  ip netns exec "$net" sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
  ip netns exec $C kubeadm kubeconfig user --config "$S/kubeadm.yaml" --org system:nodes --client-name "system:node:$1" \
    >"$S/$1/kubelet.conf" 2>>"$S/logs/kubeadm.log"
  cat >"$S/$1/cni/10-bridge.conflist" <<E
{"cniVersion":"0.4.0","name":"pods","plugins":[{"type":"bridge","bridge":"cni0","isGateway":true,"ipMasq":false,"hairpinMode":true,
 "ipam":{"type":"host-local","subnet":"10.244.$n.0/24","routes":[{"dst":"10.96.0.0/16"},{"dst":"10.244.0.0/16"}]}}]}
E
  cat >"$S/$1/containerd.toml" <<E
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:dev"
  restrict_oom_score_adj = true   # root has no CAP_SYS_RESOURCE here, so scores cannot be lowered
  disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/usr/lib/cni"
  conf_dir = "$S/$1/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  base_runtime_spec = "$S/container.json"
E
}

for node in $NODES; do prepare "$node"; done
boot control control.sh;                                       say "namespaces, certificates"
await test -e "$S/logs/scheduler.log";                         say "apiserver ready"
kin kubectl create clusterrolebinding apiserver-to-kubelet --clusterrole system:kubelet-api-admin \
  --user kube-apiserver-kubelet-client >/dev/null   # for logs, exec, port-forward
for node in $NODES; do boot "$node" node.sh "$node" "10.244.0.1${node#node}"; done
for node in $NODES; do
  await on "$node" ctr version
  for t in cache/images/*.tar; do on "$node" ctr -n k8s.io images import "$t" >/dev/null; done
  on "$node" ctr -n k8s.io images tag localhost/thin:dev localhost/kuberl-{operator,cpu,cuda}:thin >/dev/null
done
await kin kubectl get serviceaccount default;                  say "controller-manager working"
for node in $NODES; do await kin kubectl wait --for condition=Ready "node/$node" --timeout 5s; done; say "nodes Ready"
kin kubectl run smoke --image localhost/thin:dev --image-pull-policy Never --restart Never -- sh -c \
  'for i in $(seq 30); do nslookup -type=a kubernetes.default.svc.cluster.local && nc -w1 10.96.0.1 443 </dev/null && exit; sleep 1; done; exit 1' >/dev/null
kin kubectl wait --for 'jsonpath={.status.phase}=Succeeded' pod/smoke --timeout 90s >/dev/null
kin kubectl delete pod smoke --wait=false >/dev/null
say "a pod ran, used DNS and reached a ClusterIP. Use: . $HERE/env.sh; kin kubectl get nodes"
