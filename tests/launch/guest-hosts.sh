# shellcheck shell=bash
# Soft-RoCE guests as hosts that ssh can reach, for a script that runs outside and then in each:
#
#     boot_with_sshd FLAG... "$0" ARGUMENT...    # outside; the flags are soft-roce/run's
#     start_sshd "${@: -2}"                      # in every guest
#     log_in_to_guests                           # in guest 0, whose output is the script's
# shellcheck source=tests/launch/test-hosts.sh
source "$(dirname "${BASH_SOURCE[0]}")/test-hosts.sh"

# Adds the two arguments of start_sshd.
boot_with_sshd() {
    local keys sshd
    type -P ssh >/dev/null || skip_all 'ssh is not installed'
    sshd=$(find_sshd) || skip_all "Debian's openssh-server could not be fetched"
    keys=$(mktemp -d)
    # shellcheck disable=SC2064 # the variable is local
    trap "rm -rf '$keys'" EXIT
    ssh-keygen -q -t ed25519 -N '' -f "$keys/key"
    "$(dirname "${BASH_SOURCE[0]}")/../../soft-roce/run" "$@" "$sshd" "$keys/key" |
        sed -u 's/^\[guest 0\] //; s/^\[/# [/'
}

# start_sshd SSHD KEY. No write in a guest reaches the host's files.
start_sshd() {
    [[ ${SOFT_ROCE_GUEST-} ]] || return
    printf '%s\n' 'root:*:0:0::/run/sshd:/bin/sh' 'sshd:*:1:1::/run/sshd:/bin/false' >/etc/passwd
    install -d -m 755 /run/sshd
    echo "* $(<"$2.pub")" >/etc/ssh/ssh_known_hosts
    printf '%s\n' "IdentityFile $2" 'KexAlgorithms curve25519-sha256' 'ConnectTimeout 120' \
        'ControlPath /run/sshd/%h' >/etc/ssh/ssh_config
    "$1" -f /dev/null -h "$2" -o "AuthorizedKeysFile $2.pub" -o 'StrictModes no' -o 'PidFile none'
}

# Waits for their sshd. Later logins share these, which spares an emulated CPU much.
log_in_to_guests() {
    local guest
    for guest in guest0 guest1; do
        ssh -o ConnectionAttempts=60 -M -N -f "$guest" >/dev/null 2>&1 || return
    done
}
