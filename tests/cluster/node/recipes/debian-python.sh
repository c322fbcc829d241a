# A base for KubeRL's real images, so that no registry is needed.
. "$(dirname "$0")/../env.sh"
command -v debootstrap >/dev/null || apt-get install -y -qq debootstrap >/dev/null
debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm root >/dev/null
cp /etc/ssl/certs/ca-certificates.crt root/etc/ssl/certs/   # for a proxy that this machine trusts
printf 'FROM scratch\nCOPY root /\nENV PIP_CERT=/etc/ssl/certs/ca-certificates.crt\n' >Dockerfile
bud build -q --isolation chroot -t localhost/debian-python .
