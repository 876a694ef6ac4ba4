#!/bin/bash
# A GlusterFS volume with its default options, mounted twice: at DIR/h1 and DIR/h2. Its server
# listens in a network namespace of its own. Needs root, and
#   apt-get install --no-install-recommends glusterfs-server glusterfs-client iproute2
#
#   gluster.sh DIR          starts it
#   gluster.sh DIR stop     unmounts it and stops its daemons
set -euo pipefail
mkdir -p "${1:?usage: gluster.sh DIR [stop]}"
dir=$(realpath "$1")
export PATH=$PATH:/usr/sbin
network=trialstore-$(cksum <<<"$dir" | cut -d' ' -f1)
address=10.77.9.1

# Not "ip netns exec", which would hide the mounts.
inside() { nsenter --net="/run/netns/$network" "$@"; }
volume() { inside gluster --glusterd-sock="$dir/glusterd.sock" --mode=script volume "$@"; }

if [ "${2:-}" = stop ]; then
    set +e
    umount --lazy "$dir/h1" "$dir/h2"
    volume stop v
    kill "$(cat "$dir/glusterd.pid")"
    ip netns del "$network"
    exit 0
fi

ip netns add "$network"
ip -n "$network" link add d0 type veth peer name d1
ip -n "$network" addr add $address/24 dev d0
for link in lo d0 d1; do ip -n "$network" link set $link up; done
mkdir -p "$dir"/{work,run,brick,h1,h2}
cat >"$dir/glusterd.vol" <<END
volume management
    type mgmt/glusterd
    option working-directory $dir/work
    option run-directory $dir/run
    option transport-type socket
    option transport.socket.bind-address $address
    option glusterd-sockfile $dir/glusterd.sock
end-volume
END
inside glusterd -f "$dir/glusterd.vol" -p "$dir/glusterd.pid" -l "$dir/glusterd.log"
for _ in $(seq 60); do volume list >/dev/null && break; sleep 0.5; done
volume create v "$address:$dir/brick/b" force
volume start v
for host in h1 h2; do
    inside glusterfs --volfile-server=$address --volfile-id=v -l "$dir/$host.log" "$dir/$host"
done
