#!/bin/bash
# Runs a command (as root) where there are three nodes on a bridge, each with its own address, and no route out.
# The command's own network is the login node, 10.77.0.1. Everything started there ends with the command.
set -euo pipefail
if [ -z "${KUBERL_TEST_NODES:-}" ]; then
  KUBERL_TEST_NODES=1 exec unshare --net --mount --pid --fork --mount-proc --kill-child "$0" "$@"
fi
mount -t tmpfs none /run
ip link set lo up
ip link add nodes type bridge
ip address add 10.77.0.1/24 dev nodes
ip link set nodes up
printf '127.0.0.1 localhost\n10.77.0.1 login %s\n' "$(hostname)" >/run/hosts
for n in 1 2 3; do
  ip netns add "n$n"
  ip link add "n$n" type veth peer name eth0 netns "n$n"
  ip link set "n$n" master nodes up
  ip -n "n$n" address add "10.77.0.1$n/24" dev eth0
  ip -n "n$n" link set eth0 up
  ip -n "n$n" link set lo up
  echo "10.77.0.1$n n$n" >>/run/hosts
done
echo "nameserver 127.0.0.1" >/run/resolv.conf
mount --bind /run/hosts /etc/hosts
mount --bind /run/resolv.conf /etc/resolv.conf
# The shell stays as the first process, which reaps orphans.
"$@" &
wait $!
