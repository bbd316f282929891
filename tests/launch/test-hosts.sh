# shellcheck shell=bash
# Three hosts with a real sshd, in namespaces that end with the test. It needs no privileges.
#
#     source tests/launch/test-hosts.sh
#     enter_test_hosts "$@"    # before anything else: it runs the script again, inside
#
# The script is then root on `head` (10.77.0.1, fd77::1), and `ssh node-a` works. The hosts are
# node-a, node-b and node-c (10.77.0.11 to 13, fd77::11 to 13); node-down (10.77.0.99) never
# answers. sshd listens on ports 22 and 2222. The users are `tester` (the default), `train` (whose
# shell is tcsh, and whose login script prints a line) and `locked` (who needs a password).
# All hosts see the same files and pids, but each has its own $host_disk and /dev/shm.

readonly test_hosts=(node-a node-b node-c)
readonly hosts_state=/run/test-hosts
readonly host_disk=$hosts_state/disk

skip_all() {
    echo "1..0 # SKIP $*"
    exit 0
}

# Installing the package would start a system sshd, so it is only unpacked.
find_sshd() {
    local cache=${XDG_CACHE_HOME:-$HOME/.cache}/kvlane work
    [[ ! -x /usr/sbin/sshd ]] || { echo /usr/sbin/sshd && return; }
    if [[ ! -x $cache/sshd ]]; then
        mkdir -p "$cache" && work=$(mktemp -d "$cache/unpacking.XXXXXX") || return
        (cd "$work" && apt-get -qq download openssh-server && dpkg -x ./*.deb . &&
            mv usr/sbin/sshd "$cache/sshd") >&2
        rm -rf "$work"
    fi
    [[ -x $cache/sshd ]] && echo "$cache/sshd"
}

# on_host HOST COMMAND...: as root there, and without ssh.
on_host() {
    nsenter --target "$(<"$hosts_state/$1.pid")" --net --uts --mount --wd="$PWD" -- "${@:2}"
}

write_host_files() {
    local state=$hosts_state number=11 host file
    mkdir -p "$host_disk" "$state"/home/{root,tester,train,locked}
    ssh-keygen -q -t ed25519 -N '' -f "$state/key"
    cp "$state/key.pub" "$state/home/tester/keys"
    cp "$state/key.pub" "$state/home/train/keys"
    echo 'echo Welcome' >"$state/home/train/.tcshrc"
    echo "* $(<"$state/key.pub")" >"$state/known_hosts"
    cat >"$state/passwd" <<END
root:*:0:0::$state/home/root:/bin/bash
tester:*:1000:1000::$state/home/tester:/bin/sh
train:*:1000:1000::$state/home/train:$(type -P tcsh)
locked:*:1000:1000::$state/home/locked:/bin/sh
END
    printf '%s\n' '127.0.0.1 localhost' '10.77.0.1 head' '10.77.0.99 node-down' >"$state/hosts"
    for host in "${test_hosts[@]}"; do
        echo "10.77.0.$((number++)) $host" >>"$state/hosts"
    done
    printf '%s: files\n' passwd group hosts >"$state/nsswitch.conf"
    cat >"$state/ssh_config" <<END
User tester
IdentityFile $state/key
GlobalKnownHostsFile $state/known_hosts
KexAlgorithms curve25519-sha256
END
    cat >"$state/sshd_config" <<END
Port 22
Port 2222
HostKey $state/key
AuthorizedKeysFile keys
PidFile none
StrictModes no
END
    for file in passwd hosts nsswitch.conf ssh/ssh_config; do
        mount --bind "$state/${file##*/}" "/etc/$file"
    done
}

# Runs in the host's new namespaces. An sshd that isn't root needs no system user or directory.
boot_host() {
    local host=$1 number=$2
    hostname "$host"
    mount -t tmpfs disk "$host_disk"
    mount -t tmpfs shm /dev/shm
    ip -batch - <<END
link set lo up
link add eth0 type veth peer name $host netns 1
address add 10.77.0.$number/24 dev eth0
address add fd77::$number/64 dev eth0 nodad
link set eth0 up
END
    echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start
    echo $$ >"$hosts_state/$host.pid"
    exec unshare --map-user=1000 --map-group=1000 \
        "$TEST_HOSTS_SSHD" -D -e -f "$hosts_state/sshd_config"
}

start_test_hosts() {
    local number=11 host deadline=$((SECONDS + 60))
    mount -t tmpfs run /run
    mount -t tmpfs shm /dev/shm
    write_host_files
    hostname head
    ip -batch - <<END
link set lo up
link add name switch type bridge
address add 10.77.0.1/24 dev switch
address add fd77::1/64 dev switch nodad
link set switch up
END
    for host in "${test_hosts[@]}"; do
        # shellcheck disable=SC2016 # for the inner shell
        setsid --fork unshare --net --uts --mount bash -ec 'source "$0"; boot_host "$@"' \
            "${BASH_SOURCE[0]}" "$host" "$((number++))" </dev/null &>"$hosts_state/$host.log"
    done
    for host in "${test_hosts[@]}"; do
        until grep -q 'listening on 0.0.0.0 port 22\.' "$hosts_state/$host.log"; do
            ((SECONDS < deadline)) || { cat "$hosts_state/$host.log" >&2 && return 1; }
            sleep 0.02
        done
        ip link set "$host" master switch up
    done
}

enter_test_hosts() {
    local tool namespaces=(unshare --map-root-user --mount --net --uts --pid --kill-child --mount-proc)
    PATH=$PATH:/usr/sbin:/sbin
    if [[ ${TEST_HOSTS_SSHD-} ]]; then
        unset SSH_AUTH_SOCK SSH_CONNECTION
        set -e
        start_test_hosts
        set +e
        return
    fi
    for tool in ip ssh rsync tcsh; do
        type -P "$tool" >/dev/null || skip_all "$tool is not installed"
    done
    "${namespaces[@]}" true || skip_all 'this user may not make namespaces'
    TEST_HOSTS_SSHD=$(find_sshd) || skip_all "Debian's openssh-server could not be fetched"
    export TEST_HOSTS_SSHD
    exec setpriv --pdeathsig KILL "${namespaces[@]}" bash "$0" "$@"
}
