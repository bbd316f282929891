#!/bin/bash
# kvlane doctor on real verbs: two guests, each with two NUMA nodes and two Soft-RoCE devices.
# guest0 runs the tests, and guest1 an sshd. Usage: guest.sh KVLANE
set -uo pipefail
here=$(dirname "$(realpath "$0")")
# shellcheck source=tests/doctor/support.sh
source "$here/support.sh"
# shellcheck source=tests/launch/guest-hosts.sh
source "$here/../launch/guest-hosts.sh"

kvlane=$(realpath "$1")
# Emulation on a busy machine is very slow.
readonly kvlane doctor_limit=600 doctor=("$kvlane" doctor --transport rdma --timeout 200)

port_is() {
    grep -q "$2" "/sys/class/infiniband/$1/ports/1/state"
}

test_1_healthy_guests_and_their_pairs() {
    printf '%s\n' guest0 guest1 >hosts
    examine 0 "$kvlane" doctor -H hosts --timeout 200
    finds '^guest0 ok port: rxe0 port 1 \(RoCE\) is active.*; driver rdma_rxe [0-9]'
    finds '^guest0 ok roce: rxe0 port 1 offers RoCE v2 only'
    finds '^guest0 note arp: eth0 and eth1 would answer .* => .*eth1.arp_ignore=1'
    finds '^all ok class: 2 hosts use traffic class 0'
    lacks findings '^\S+ warning'
    finds '^guest1 ok gid: rxe1 port 1 has GID [0-9]+, ::ffff:198.51.100.2 \(RoCE v2\), for 198.51.100.2 on eth1'
    finds '^guest0 ok mtu: rxe0 .* 4096 bytes'
    finds '^guest0 ok numa: node 0 has 1 CPU .*; node 1 has 1 CPU'
    finds '^guest0 ok locality: rxe0 is as near'
    finds '^guest0 ok memlock: unlimited'
    finds '^guest1 ok transfer: rdma on rxe0: .* intact'
    finds '^guest1 ok transfer: rdma on rxe1: .* intact'
    finds '^all ok pair: tcp: 2 of 2 '
    finds '^all ok pair: rdma: 4 of 4 '
}

has_gid() {
    grep -qs ":ffff:$2$" "/sys/class/infiniband/$1/ports/1/gids/"[0-7]
}

# readdress_rxe1 ADDRESS/PREFIX END_OF_ITS_GID
readdress_rxe1() {
    ip address flush dev eth1 scope global
    ip address add "$1" dev eth1
    eventually has_gid rxe1 "$2"
}

# guest0's second device is in a subnet of its own, and what it sends to guest1's goes astray.
test_2_a_pair_that_rdma_cannot_join_is_named_with_its_address() {
    trap 'readdress_rxe1 198.51.100.1/24 c633:6401' EXIT
    readdress_rxe1 203.0.113.1/30 cb00:7101
    ip neighbour replace 198.51.100.2 lladdr 02:00:00:00:00:99 dev eth1 nud permanent
    printf '%s\n' guest0 guest1 >hosts
    examine 1 "$kvlane" doctor -H hosts --timeout 200 --transport rdma --device rxe1
    finds "failure pair: guest1 can't reach guest0 at 203.0.113.1 over rdma on rxe1: .* => .*4791"
    finds '^guest0 warning route: rxe1 port 1, .* such as 198.51.100.2 => .*via 203.0.113.2 dev eth1'
    lacks findings 'failure transfer'
}

test_3_a_small_memlock_warns_and_none_fails() {
    local unprivileged=(setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock)
    examine 0 prlimit --memlock=65536 "${unprivileged[@]}" "${doctor[@]}" --device rxe0
    finds 'warning memlock: a process may lock 64 KiB; .* => .*limits.conf'
    finds 'ok transfer: rdma on rxe0'
    finds 'note device: the options rule out rxe1'
    examine 1 prlimit --memlock=0:unlimited "${unprivileged[@]}" "${doctor[@]}" --device rxe0
    finds 'warning memlock: .* => .ulimit -l unlimited'
    finds 'failure transfer: rdma on rxe0: .*memlock'
}

test_4_a_container_without_the_device_files() {
    examine 1 unshare --mount sh -c 'mount -t tmpfs none /dev/infiniband && exec "$@"' - \
        "${doctor[@]}"
    finds 'warning device: rxe0 has no file in /dev/infiniband => .*--device /dev/infiniband'
}

test_5_a_small_mtu_and_an_interface_without_an_address() {
    ip link set eth0 mtu 1500
    ip address flush dev eth1
    examine 0 "${doctor[@]}"
    finds 'note mtu: rxe0 port 1 sends packets of 1024 bytes, and could send 4096 => eth0 has an MTU of 1500'
    finds "note gid: rxe1 port 1's interface, eth1, has no IP address"
    lacks findings 'rdma on rxe1'
}

test_6_links_that_are_down() {
    ip link set eth0 down
    eventually port_is rxe0 DOWN
    examine 1 "${doctor[@]}"
    finds 'warning port: rxe0 port 1 \(RoCE\) is down => .ip link set eth0 up'
    finds 'failure rdma: no RDMA port is usable'
}

if (($# == 1)); then
    needs jq
    boot_with_sshd --guests 2 --devices 2 --numa 2 --memory 1G --timeout 1200 "$here/guest.sh" "$kvlane"
elif [[ ${SOFT_ROCE_GUEST-} ]]; then
    dmesg --console-off # rxe logs each query of a port, and the console is slow
    start_sshd "$2" "$3" || exit
    # The tests run in the order of their numbers, and the last ones spoil the guest for good.
    ((SOFT_ROCE_GUEST > 0)) || { log_in_to_guests && run_tests; }
fi
