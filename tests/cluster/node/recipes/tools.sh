# Kubernetes and its tools, into the current folder.
command -v micromamba >/dev/null || { echo "needs micromamba, to install Kubernetes" >&2; exit 1; }
here=$PWD; cd ..; rmdir "$here"   # micromamba wants to make the folder itself
micromamba create -y -q -p "$here" -c conda-forge kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 \
  kubernetes-helm=4.2.0 coredns=1.8.4 >/dev/null
