#!/bin/bash
# PID 1 of the control plane's namespaces. It has no kubelet, so either node may be lost. Started by up.sh only.
set -euo pipefail
[ $$ = 1 ] || { echo "run up.sh instead" >&2; exit 1; }
C=$S/kube P=$S/kube/pki
run() { local n=$1; shift; "$@" >"$S/logs/$n.log" 2>&1 & }

run etcd etcd --data-dir "$S/etcd" --listen-client-urls http://127.0.0.1:2379 \
  --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380 --logger zap
run apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$CONTROL_IP" \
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
run coredns coredns -conf "$S/Corefile"
while :; do sleep 3600 & wait $!; done
