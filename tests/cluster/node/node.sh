#!/bin/bash
# PID 1 of the cluster's own pid/mount/uts/ipc/cgroup/net namespaces. Started by up.sh only.
set -euo pipefail
[ $$ = 1 ] || { echo "run up.sh instead" >&2; exit 1; }
hostname node1
mount --make-rshared /      # already cut off from the host by unshare's --propagation private
mount -t tmpfs tmpfs /run
for d in var/lib var/log; do mkdir -p "$S/$d"; mount --bind "$S/$d" "/$d"; done
# Mount the cgroup hierarchies again so that their root is our own cgroup (cgroup v1 host).
mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
while IFS=: read -r _ c _; do
  case $c in
    "")     mkdir /sys/fs/cgroup/unified; mount -t cgroup2 none /sys/fs/cgroup/unified ;;
    name=*) mkdir "/sys/fs/cgroup/${c#name=}"; mount -t cgroup -o "none,$c" cgroup "/sys/fs/cgroup/${c#name=}" ;;
    *)      mkdir "/sys/fs/cgroup/$c"; mount -t cgroup -o "$c" cgroup "/sys/fs/cgroup/$c" ;;
  esac
done </proc/self/cgroup
# kubelet would write these machine-wide sysctls: give it private stand-in files instead.
for kv in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
          kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  f=/run/sysctl-$(basename "${kv%=*}"); echo "${kv#*=}" >"$f"; mount --bind "$f" "/proc/sys/${kv%=*}"
done
C=$S/kube P=$S/kube/pki
run() { local n=$1; shift; "$@" >"$S/logs/$n.log" 2>&1 & }

run etcd etcd --data-dir "$S/etcd" --listen-client-urls http://127.0.0.1:2379 \
  --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380 --logger zap
run containerd containerd --config "$S/containerd.toml"
run apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$NODE_IP" \
  --service-cluster-ip-range 10.96.0.0/16 --authorization-mode Node,RBAC --allow-privileged \
  --audit-policy-file "$S/audit.yaml" --audit-log-path "$S/logs/audit.log" \
  --enable-admission-plugins NodeRestriction --client-ca-file "$P/ca.crt" \
  --tls-cert-file "$P/apiserver.crt" --tls-private-key-file "$P/apiserver.key" \
  --kubelet-client-certificate "$P/apiserver-kubelet-client.crt" --kubelet-client-key "$P/apiserver-kubelet-client.key" \
  --kubelet-preferred-address-types InternalIP --service-account-issuer https://kubernetes.default.svc.cluster.local \
  --service-account-key-file "$P/sa.pub" --service-account-signing-key-file "$P/sa.key"
until kubectl get --raw /readyz >/dev/null 2>&1; do sleep 0.3; done
run controller-manager kube-controller-manager --kubeconfig "$C/controller-manager.conf" --leader-elect=false \
  --secure-port 0 --use-service-account-credentials --root-ca-file "$P/ca.crt" \
  --service-account-private-key-file "$P/sa.key" --flex-volume-plugin-dir /var/lib/flex
run scheduler kube-scheduler --kubeconfig "$C/scheduler.conf" --leader-elect=false --secure-port 0
run kubelet kubelet --config "$S/kubelet.yaml" --kubeconfig "$C/kubelet.conf" --node-ip "$NODE_IP"
run kube-proxy kube-proxy --kubeconfig "$KUBECONFIG" --proxy-mode "${PROXY_MODE:-iptables}" \
  --cluster-cidr 10.244.0.0/24 --conntrack-max-per-core 0 --oom-score-adj 0
run coredns coredns -conf "$S/Corefile"
while :; do sleep 3600 & wait $!; done
