#!/bin/bash
# PID 1 of one node's own pid/mount/uts/ipc/cgroup/net namespaces. Started by up.sh only.
set -euo pipefail
[ $$ = 1 ] || { echo "run up.sh instead" >&2; exit 1; }
NAME=$1 N=$S/$1
hostname "$NAME"
mount --make-rshared /      # already cut off from the host by unshare's --propagation private
mount -t tmpfs tmpfs /run
for d in var/lib var/log; do mkdir -p "$N/$d"; mount --bind "$N/$d" "/$d"; done
# The nodes share one folder, as they would a network file system.
mkdir /var/lib/kuberl-test; mount --bind "$S/disk" /var/lib/kuberl-test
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
run() { local n=$1; shift; "$@" >"$S/logs/$NAME-$n.log" 2>&1 & }

run containerd containerd --config "$N/containerd.toml"
run kubelet kubelet --config "$S/kubelet.yaml" --kubeconfig "$N/kubelet.conf" --node-ip "$2"
run kube-proxy kube-proxy --kubeconfig "$KUBECONFIG" --proxy-mode "${PROXY_MODE:-iptables}" \
  --cluster-cidr 10.244.0.0/16 --conntrack-max-per-core 0 --oom-score-adj 0
while :; do sleep 3600 & wait $!; done
