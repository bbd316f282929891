# shellcheck shell=bash
# What soft-roce/run and ./dev both need to know about the host.

# Each Debian package that starting a guest needs, with a command or file that shows it is there.
declare -rA guest_packages=(
    [ibverbs-providers]=/etc/libibverbs.d/rxe.driver
    [iproute2]=rdma
    [kmod]=depmod
    [qemu-system-x86]=qemu-system-x86_64
    [util-linux]=setpriv
    [xz-utils]=xz
)

# Prints the path of a command, even if it is in an sbin directory that the user's PATH lacks.
find_command() {
    PATH=$PATH:/usr/sbin:/usr/bin:/sbin:/bin type -P "$1"
}

missing_guest_packages() {
    local package evidence
    for package in "${!guest_packages[@]}"; do
        evidence=${guest_packages[$package]}
        [[ $evidence == /* && -e $evidence ]] || find_command "$evidence" >/dev/null ||
            echo "$package"
    done
}

# Prints the first RDMA device that has an active port; fails if there is none.
active_rdma_device() {
    local state
    for state in /sys/class/infiniband/*/ports/*/state; do
        if [[ -r $state && $(<"$state") == '4: ACTIVE' ]]; then
            basename "${state%/ports/*}"
            return
        fi
    done
    return 1
}

# A /dev/kvm on a CPU with neither flag can open and still not run a guest.
kvm_is_usable() {
    grep -qwE 'vmx|svm' /proc/cpuinfo && [[ -c /dev/kvm ]] && (: <>/dev/kvm) 2>/dev/null
}

# The rate of the time-stamp counter, from which Linux derives its BogoMIPS; 0 if it shows none.
tsc_khz() {
    LC_ALL=C awk '/^bogomips/ { khz = $3 * 500; exit } END { printf "%d\n", khz }' /proc/cpuinfo
}
