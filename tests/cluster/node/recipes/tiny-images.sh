# pause.tar: busybox sleeping. thin.tar: busybox and Debian's /usr links; it stands in for KubeRL's images.
r=ctx/root; mkdir -p $r/{busybox,etc,usr,tmp,root}; chmod 1777 $r/tmp; cp /bin/busybox $r/busybox/
for a in $(/bin/busybox --list | grep -vx busybox); do ln -sfn busybox "$r/busybox/$a"; done
for d in bin sbin lib lib64; do ln -sfn usr/$d $r/$d; done
printf 'root:x:0:0::/root:/bin/sh\napp:x:10001:10001::/tmp:/bin/sh\n' >$r/etc/passwd
printf 'FROM scratch\nCOPY root /\nENV PATH=/checkout-bin:/usr/bin:/busybox\n' >ctx/thin
printf 'FROM scratch\nCOPY root/busybox/busybox /sleep\nUSER 65535\nENTRYPOINT ["/sleep","2147483647"]\n' >ctx/pause
for i in pause thin; do
  unshare -m -n bash -ec ". $(dirname "$0")/../env.sh; bud build -q --pull-never --isolation chroot -f ctx/$i -t localhost/$i:dev ctx
    bud push -q localhost/$i:dev docker-archive:$i.tar:localhost/$i:dev" >/dev/null
done
