#!/bin/bash
# One-node Kubernetes inside its own network namespace (no link or route out). Root, Debian 12, cgroup v1.
# Installs what is missing, builds two tiny images, starts everything, and runs one pod as a check.
set -euo pipefail
. "$(dirname "$(readlink -f "$0")")/env.sh"; mkdir -p "$K"; cd "$K"
T0=$(date +%s%N); say() { local ms=$(( ($(date +%s%N)-T0)/1000000 )); printf '[%3d.%ds] %s\n' $((ms/1000)) $((ms%1000/100)) "$*"; }
await() { local end=$((SECONDS+120)); until "$@" >/dev/null 2>&1; do
  [ $SECONDS -lt $end ] || { echo "timed out: $* (see $S/logs, then run down.sh)" >&2; exit 1; }; sleep 0.3; done; }
[ ! -e "$S" ] && [ ! -e /run/netns/$NS ] || { echo "already up, or left over: run down.sh" >&2; exit 1; }
[ "$(id -u)" = 0 ] && [ -d /sys/fs/cgroup/memory ] ||
  { echo "needs root on a cgroup v1 host; elsewhere use kind, as docs/testing.md shows" >&2; exit 1; }

DEBS="iproute2 containerd runc containernetworking-plugins iptables nftables conntrack buildah busybox-static"
if [ "$(dpkg-query -W -f '${db:Status-Status}\n' $DEBS 2>/dev/null | grep -cx installed)" != "$(wc -w <<<"$DEBS")" ]; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends $DEBS >/dev/null
fi
[ -x tools/bin/kubelet ] || command -v micromamba >/dev/null || { echo "needs micromamba, to install Kubernetes" >&2; exit 1; }
[ -x tools/bin/kubelet ] || micromamba create -y -q -p "$K/tools" -c conda-forge kubernetes-server=1.34.3 \
  kubernetes-client=1.34.3 etcd=3.4.16 kubernetes-helm=4.2.0 coredns=1.8.4 >/dev/null
say "packages"

# pause: busybox sleeping. thin: busybox and Debian's /usr links; it stands in for KubeRL's images (see below).
if [ ! -f cache/images/thin.tar ]; then
  r=cache/ctx/root; mkdir -p cache/images $r/{busybox,etc,usr,tmp,root}; chmod 1777 $r/tmp; cp /bin/busybox $r/busybox/
  for a in $(/bin/busybox --list | grep -vx busybox); do ln -sfn busybox "$r/busybox/$a"; done
  for d in bin sbin lib lib64; do ln -sfn usr/$d $r/$d; done
  printf 'root:x:0:0::/root:/bin/sh\napp:x:10001:10001::/tmp:/bin/sh\n' >$r/etc/passwd
  printf 'FROM scratch\nCOPY root /\nENV PATH=/checkout-bin:/usr/bin:/busybox\n' >cache/ctx/thin
  printf 'FROM scratch\nCOPY root/busybox/busybox /sleep\nUSER 65535\nENTRYPOINT ["/sleep","2147483647"]\n' >cache/ctx/pause
  for i in pause thin; do
    unshare -m -n bash -ec ". $HERE/env.sh; bud build -q --pull-never --isolation chroot -f cache/ctx/$i -t localhost/$i:dev cache/ctx
      bud push -q localhost/$i:dev docker-archive:cache/images/$i.tar:localhost/$i:dev" >/dev/null
  done
fi
say "images"

mkdir -p "$S"/{logs,kube,cni}
ip netns add $NS
ip -n $NS link set lo up
ip -n $NS link add cni0 address 02:00:0a:f4:00:01 type bridge
ip -n $NS addr add $NODE_IP/24 dev cni0
ip -n $NS link set cni0 up
ip -n $NS route add 10.96.0.0/16 dev cni0     # ClusterIPs from the node itself; there is no default route
ip netns exec $NS sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1

cat >"$S/kubeadm.yaml" <<E
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: $NODE_IP}
nodeRegistration: {name: node1, criSocket: "unix:///run/containerd/containerd.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
certificatesDir: $S/kube/pki
encryptionAlgorithm: ECDSA-P256
networking: {serviceSubnet: 10.96.0.0/16}
E
ip netns exec $NS kubeadm init phase certs all --config "$S/kubeadm.yaml" >"$S/logs/kubeadm.log" 2>&1
ip netns exec $NS kubeadm init phase kubeconfig all --config "$S/kubeadm.yaml" --kubeconfig-dir "$S/kube" >>"$S/logs/kubeadm.log" 2>&1
cat >"$S/containerd.toml" <<E
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:dev"
  restrict_oom_score_adj = true   # root has no CAP_SYS_RESOURCE here, so scores cannot be lowered
  disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/usr/lib/cni"
  conf_dir = "$S/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  base_runtime_spec = "$S/container.json"
E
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
  - {level: Metadata, userGroups: ["system:serviceaccounts:kuberl-system"], verbs: [create, update, patch, delete]}
E
cat >"$S/cni/10-bridge.conflist" <<E
{"cniVersion":"0.4.0","name":"pods","plugins":[{"type":"bridge","bridge":"cni0","isGateway":true,"ipMasq":false,"hairpinMode":true,
 "ipam":{"type":"host-local","subnet":"10.244.0.0/24","gateway":"$NODE_IP","routes":[{"dst":"10.96.0.0/16"}]}}]}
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
clusterDNS: [$NODE_IP]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /var/lib/flex
imageGCHighThresholdPercent: 100 # an image that is collected cannot be pulled again
evictionHard: {memory.available: 100Mi, nodefs.available: 200Mi, imagefs.available: 200Mi}
E
cat >"$S/Corefile" <<E
cluster.local:53 in-addr.arpa:53 {
  bind $NODE_IP
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $KUBECONFIG kubernetes-super-admin@kubernetes
    pods insecure
    ttl 1
  }
}
E

# Our cgroup root is a child of the caller's cgroup in every hierarchy, so the caller's limits still apply.
while IFS=: read -r _ c p; do
  d=${c#name=}; d=/sys/fs/cgroup/${d:-unified}${p%/}/$NS; mkdir "$d"; echo "$d" >>"$S/cgroups"
  if [ "$c" = cpuset ]; then for f in cpus mems; do cat "$d/../cpuset.$f" >"$d/cpuset.$f"; done; fi
done </proc/self/cgroup
( while read -r d; do echo $BASHPID >"$d/cgroup.procs"; done <"$S/cgroups"
  exec ip netns exec $NS unshare --mount --propagation private --pid --fork --kill-child --mount-proc \
    --uts --ipc --cgroup bash "$HERE/node.sh" ) </dev/null >"$S/logs/node.log" 2>&1 &
U=$!; await pgrep -P $U -fx "bash $HERE/node.sh"; pgrep -P $U -fx "bash $HERE/node.sh" >"$S/init.pid"
say "namespaces, certificates"
await test -e "$S/logs/scheduler.log";                         say "apiserver ready"
kin kubectl create clusterrolebinding apiserver-to-kubelet --clusterrole system:kubelet-api-admin \
  --user kube-apiserver-kubelet-client >/dev/null   # for logs, exec, port-forward
await kin ctr version
for t in cache/images/*.tar; do kin ctr -n k8s.io images import "$t" >/dev/null; done
kin ctr -n k8s.io images tag localhost/thin:dev localhost/kuberl-{operator,cpu,cuda}:thin >/dev/null
await kin kubectl get serviceaccount default;                  say "controller-manager working"
await kin kubectl wait --for condition=Ready node/node1 --timeout 5s; say "node Ready"
kin kubectl run smoke --image localhost/thin:dev --image-pull-policy Never --restart Never -- sh -c \
  'for i in $(seq 30); do nslookup -type=a kubernetes.default.svc.cluster.local && nc -w1 10.96.0.1 443 </dev/null && exit; sleep 1; done; exit 1' >/dev/null
kin kubectl wait --for 'jsonpath={.status.phase}=Succeeded' pod/smoke --timeout 90s >/dev/null
kin kubectl delete pod smoke --wait=false >/dev/null
say "a pod ran, used DNS and reached a ClusterIP. Use: . $HERE/env.sh; kin kubectl get nodes"
