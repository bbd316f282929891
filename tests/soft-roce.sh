#!/bin/bash
# Tests soft-roce/run and soft-roce/setup, and speaks TAP. Booting is slow, so each boot serves
# many checks. The functions named guest_* run inside a guest, by way of this same file.
set -u

self=$(realpath "${BASH_SOURCE[0]}")
soft_roce=$(dirname "$self")/../soft-roce
run=$soft_roce/run
setup=$soft_roce/setup
# shellcheck source=soft-roce/host.sh
source "$soft_roce/host.sh"

# shellcheck disable=SC2016 # text that a shell would change
readonly awkward=('two words' '' "it's" '"quoted"' '$HOME `id` $(id)' '*' $'line\nbreak' '--help'
    "back\\" $'\xff\r')
readonly bulk_lines=200000

# Prints "NAME: STATUS OUTPUT", on one line, for the host to judge.
report() {
    local name=$1 output
    shift
    output=$("$@" 2>&1)
    echo "$name: $? ${output//$'\n'/ }"
}

# Prints the packets that a device has sent.
packets_sent() {
    cat "/sys/class/infiniband/$1/ports/1/hw_counters/sent_pkts"
}

# Twice the megahertz that the kernel took its clock to have when it booted.
bogomips() {
    grep -m 1 ^bogomips /proc/cpuinfo | grep -oE '[0-9]+' | head -n 1
}

ping_over_rdma() {
    local address=$1 tries
    for ((tries = 0; tries < 60; tries++)); do
        rping -c -V -C 10 -a "$address" 2>/dev/null && return
        sleep 0.5
    done
    return 1
}

guest_pings_itself() {
    rping -s -C 10 -a "$SOFT_ROCE_ADDRESS" >/dev/null 2>&1 &
    ping_over_rdma "$SOFT_ROCE_ADDRESS" && (($(packets_sent rxe0) >= 40))
}

guest_checks_setup() {
    ip link add spare type dummy
    ip address add 203.0.113.1/24 dev spare
    ip link set spare up
    report setup-without-root setpriv --reuid 65534 bash /dev/stdin add spare <"$setup"
    report setup-add "$setup" add spare
    report setup-device cat /sys/class/infiniband/rxe_spare/ports/1/state
    report setup-add-again "$setup" add spare
    report setup-remove "$setup" remove spare
    report setup-left ls /sys/class/infiniband
    report setup-remove-again "$setup" remove spare
    # The guest's root has no modules for its kernel, so hiding rxe makes a host without it.
    # shellcheck disable=SC2016
    report setup-without-module \
        unshare --mount sh -c 'mount -t tmpfs none /sys/module && "$0" add spare' "$setup"
}

guest_alone() {
    report arguments sha256sum < <(printf '%s\0' "$@")
    report variable sha256sum <<<"$KVLANE_AWKWARD"
    report directory pwd
    report identity echo "$SOFT_ROCE_GUEST $SOFT_ROCE_GUESTS $SOFT_ROCE_ADDRESS $(hostname -i)"
    report host-file cat from-host
    report writes tee from-host from-guest /{tmp,run,dev/shm}/from-guest <<<changed
    report memlock ulimit -l
    report clock bogomips
    report numa cat /sys/devices/system/node/node*/cpulist
    report devices ls /sys/class/infiniband
    report traffic setpriv --reuid 65534 --regid 65534 --clear-groups bash -c \
        "$(declare -f packets_sent ping_over_rdma guest_pings_itself); guest_pings_itself"
    guest_checks_setup

    # Seen from here, the guest is a host with an RDMA port.
    report direct "$run" sh -c 'cat /proc/sys/kernel/hostname; exit 9'
    report direct-limit "$run" --timeout 1 sleep 100

    # This one keeps the output open, and must not keep the guest up.
    sleep 1000 &
    printf 'to\0stderr\n' >/dev/stderr
    seq "$bulk_lines"
    exit 42
}

# The server is guest 0's background process, so it is of use only if that guest stays up.
guest_of_three() {
    echo "$(hostname) $SOFT_ROCE_ADDRESS of $SOFT_ROCE_GUESTS: $SOFT_ROCE_ADDRESSES"
    echo "boot $(</proc/sys/kernel/random/boot_id)" >&2
    case $SOFT_ROCE_GUEST in
    0)
        rping -s -P -C 10 -a 192.0.2.1 >/dev/null 2>&1 &
        exit 3
        ;;
    1)
        rping -s -C 10 -a 198.51.100.2 >/dev/null 2>&1
        exit 4
        ;;
    2)
        report first-subnet ping_over_rdma 192.0.2.1
        report second-subnet ping_over_rdma 198.51.100.2
        printf 'no newline'
        ;;
    esac
}

if [[ ${1-} == guest_* ]]; then
    "$@"
    exit
fi

checks=0 failures=0
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# The space and the comma would upset a path that reached a shell or QEMU unquoted.
mkdir "$scratch/a b,c" && cd "$scratch/a b,c" || exit
export TMPDIR=$PWD

check() {
    local description=$1
    shift
    checks=$((checks + 1))
    if "$@"; then
        echo "ok $checks - $description"
        return
    fi
    failures=$((failures + 1))
    echo "not ok $checks - $description"
    {
        echo "failed: $* (the status was $status)"
        grep -avxE '[0-9]+' stdout | tail -n 40
        tail -n 70 stderr
    } | tr -d '\0' | sed 's/^/# /'
}

capture() {
    "$@" >stdout 2>stderr
    status=$?
}

printed() {
    grep -aqxF -- "$1" stdout
}

printed_like() {
    grep -aqx -- "$1" stdout
}

# Either kernel may have rounded the other way.
clock_is_the_hosts() {
    local rate
    rate=$(bogomips)
    printed_like "clock: 0 \($((rate - 1))\|$rate\|$((rate + 1))\)"
}

ended_with() {
    ((status == $1)) && grep -aqF -- "$2" stderr
}

# Without the news of a first download, or of a boot that was begun again.
stderr_after_the_boot() {
    grep -av -e '^soft-roce: fetching' -e '; trying once more$' -e '^    ' stderr
}

refuses() {
    local message=$1
    shift
    capture "$run" "$@"
    check "run refuses: ${*:-no arguments}" ended_with 125 "$message"
}

# Waits up to SECONDS for a command to succeed.
eventually() {
    local deadline=$((SECONDS + $1))
    shift
    until "$@"; do
        ((SECONDS < deadline)) || return
        sleep 0.2
    done
}

# A zombie counts, since a container's first process may never collect it.
has_ended() {
    [[ $1 ]] && ! grep -qsE '^State:\s+[^Z[:space:]]' "/proc/$1/status"
}

test_bad_usage() {
    refuses 'no command'
    refuses 'unknown option --gests' --gests 2 true
    refuses '--guests takes a whole number' --guests 0 true
    refuses '--timeout takes a whole number' --timeout=soon true
    refuses '--numa takes a whole number' --numa
    refuses '--memory takes a size' --memory 4 true
    refuses 'multiple of --numa' --numa 2 --cpus 3 true
    refuses '--kernel takes a series' --kernel new true
    refuses '--untuned needs --one-subnet' --untuned true
    capture "$run" no-such-program
    check 'a missing program is status 127' ended_with 127 'no such program'
    capture "$run" --help
    check '--help prints the usage' printed_like 'Usage: soft-roce/run .*'
    SOFT_ROCE_CACHE=/dev/null/cache capture "$run" --always-guest true
    check 'an unwritable cache names the remedy' ended_with 125 'set SOFT_ROCE_CACHE'
    capture "$setup" add
    check 'setup needs an interface' ended_with 2 'Usage: soft-roce/setup'
    capture "$setup" add no-such-link
    check 'setup refuses an unknown interface' ended_with 1 "no interface named 'no-such-link'"
}

test_one_guest() {
    echo original >from-host
    # The reader starts late, so that the bulk of the output meets a full pipe.
    # shellcheck disable=SC2094 # it only looks at the size of stderr
    KVLANE_AWKWARD=${awkward[*]} "$run" --timeout 200 --numa 2 --devices 2 \
        "$self" guest_alone "${awkward[@]}" 2>stderr |
        { eventually 300 test -s stderr && sleep 2; cat; } >stdout
    status=${PIPESTATUS[0]}

    check 'the exit status passes through' test "$status" = 42
    check 'arguments arrive byte for byte' \
        printed "arguments: 0 $(printf '%s\0' "${awkward[@]}" | sha256sum)"
    check 'variables arrive byte for byte' printed "variable: 0 $(sha256sum <<<"${awkward[*]}")"
    check "stderr holds the command's bytes and no others" \
        cmp -s <(stderr_after_the_boot) <(printf 'to\0stderr\n')
    check 'a slow reader loses no output' \
        cmp -s <(tail -n "$bulk_lines" stdout) <(seq "$bulk_lines")
    check 'the working directory is kept' printed "directory: 0 $PWD"
    check 'the guest knows its number and address' printed 'identity: 0 0 1 192.0.2.1 192.0.2.1'
    check "the host's temporary files are visible" printed 'host-file: 0 original'
    check 'the guest can write files' printed 'writes: 0 changed'
    check 'its writes stay in the guest' test "$(cat from-*)" = original
    check 'locked memory is unlimited' printed 'memlock: 0 unlimited'
    check "the clock has the host's rate" clock_is_the_hosts
    check '--numa 2 gives two nodes with a CPU each' printed 'numa: 0 0 1'
    check '--devices 2 gives two devices' printed 'devices: 0 rxe0 rxe1'
    check "the device carries an unprivileged user's traffic" printed 'traffic: 0 '
    check 'a host with an RDMA port runs the command itself' \
        printed_like 'direct: 9 .*runs on this host.* guest0'
    check 'the time limit holds there too' printed_like 'direct-limit: 124 .*time limit of 1 s.*'

    check 'setup asks for root' printed_like 'setup-without-root: 1 .*needs root.*'
    check 'setup adds a device' printed 'setup-add: 0 added rxe_spare on spare'
    check 'the added device is active' printed 'setup-device: 0 4: ACTIVE'
    check 'adding twice is harmless' printed 'setup-add-again: 0 rxe_spare is already on spare'
    check 'setup removes that device and no other' printed 'setup-left: 0 rxe0 rxe1'
    check 'removing twice is harmless' printed_like 'setup-remove-again: 0 .*no Soft-RoCE device'
    check 'setup names the remedy for a kernel without rxe' \
        printed_like 'setup-without-module: 1 .*cannot load rdma_rxe.*soft-roce/run.*'
}

test_three_guests() {
    capture "$run" --timeout 200 --guests 3 --devices 2 --cpus 1 --memory 512M "$self" guest_of_three
    check 'the first failure is the status' test "$status" = 3
    check 'each guest has its prefix, name and address' \
        printed '[guest 1] guest1 192.0.2.2 of 3: 192.0.2.1 192.0.2.2 192.0.2.3'
    check 'each guest has its own boot id' \
        test "$(sed -n 's/^\[guest .\] boot //p' stderr | sort -u | wc -l)" = 3
    check 'a guest that is done still answers over RDMA' printed '[guest 2] first-subnet: 0 '
    check 'two others talk over their second devices' printed '[guest 2] second-subnet: 0 '
    check 'an unfinished line is passed on' printed '[guest 2] no newline'
}

# Boots in a directory of its own, in the background.
start_in() {
    mkdir "$1"
    env -C "$1" "$run" --always-guest --cpus 1 --memory 512M "${@:2}" >"$1/stdout" 2>"$1/stderr" &
}

finish_in() {
    wait "$2" 2>/dev/null
    status=$?
    cp "$1/stdout" "$1/stderr" .
}

# Puts a QEMU first in PATH that ends in silence the first COUNT times, as after a triple fault.
with_qemu_that_dies() {
    local folder
    folder=$(mktemp -d -p "$scratch")
    cat >"$folder/qemu-system-x86_64" <<END
#!/bin/bash
echo >>"\$0.starts"
((\$(wc -l <"\$0.starts") <= $1)) || exec ${real_qemu@Q} "\$@"
END
    chmod +x "$folder/qemu-system-x86_64"
    PATH=$folder:$PATH "${@:2}"
}

test_deaths_in_the_boot() {
    local real_qemu
    real_qemu=$(find_command qemu-system-x86_64)
    with_qemu_that_dies 1 capture "$run" --guests 2 echo started
    check 'a boot that dies is begun again' ended_with 0 'guest 0 failed to start; trying once more'
    check 'the command then runs once in each guest' test "$(grep -c started stdout)" = 2
    with_qemu_that_dies 2 capture "$run" --always-guest true
    check 'a second death is status 125' ended_with 125 'guest 0 failed to start; the last lines'
}

# These three run at once, which shows as well that runs keep out of each other's way.
test_bad_endings() {
    local slow crashing killed children child qemu=''
    SOFT_ROCE_FIRST_BOOT_SECONDS=1 start_in slow --timeout 10 sh -c 'echo started; trap "" TERM; sleep 1000'
    slow=$!
    start_in crashing sh -c 'echo c >/proc/sysrq-trigger'
    crashing=$!
    start_in killed sh -c 'echo started; sleep 1000'
    killed=$!

    check 'output is passed on while the command runs' eventually 300 test -s killed/stdout
    mapfile -t children < <(grep -slx "PPid:.$killed" /proc/[0-9]*/status | cut -d / -f 3)
    for child in "${children[@]}"; do
        grep -qs ^qemu "/proc/$child/comm" && qemu=$child
    done
    kill -KILL "$killed"
    finish_in killed "$killed"
    check 'QEMU does not outlive a killed script' eventually 10 has_ended "$qemu"

    finish_in slow "$slow"
    check 'the time limit is status 124' ended_with 124 'time limit of 10 s'
    check 'output from before the time limit is kept' printed started
    kvm_is_usable || check 'a boot that is late is begun again' ended_with 124 'trying once more'

    finish_in crashing "$crashing"
    check 'a panic is status 125 and shows the console' ended_with 125 'Kernel panic'
    check 'no run leaves temporary files' test -z "$(compgen -G 'soft-roce.*')"
}

test_bad_usage
test_one_guest
test_three_guests
test_deaths_in_the_boot
test_bad_endings
echo "1..$checks"
((failures == 0))
