# shellcheck shell=bash
# shellcheck disable=SC2154 # soft-roce/run sets the options
# Boots the guests, takes them through one command and ends them.
#
# Each guest has a control port, and no step begins until all guests have finished the last one:
#
#   the host says    the guest                              and answers
#                    boots                                  GUEST ready
#   start            runs the command                       GUEST exited STATUS
#   stop             kills what is left, flushes output     GUEST drained

readonly boot_seconds=240 drain_seconds=20

qemu_pids=() relay_pids=() control_fds=() console_fds=() qemu_log_fds=()
first_failure=0

# What changes from run to run goes into a second archive, which the kernel unpacks over the first.
write_initramfs() {
    local image=$1 guest addresses=()
    shift
    for ((guest = 0; guest < guests; guest++)); do
        addresses+=("${subnets[0]}.$((guest + 1))")
    done
    mkdir "$job/tree"
    printf '%s\0' "$PWD" "$@" >"$job/tree/arguments"
    {
        cat "/proc/$$/environ"
        printf '%s\0' "SOFT_ROCE_GUESTS=$guests" "SOFT_ROCE_ADDRESSES=${addresses[*]}"
    } >"$job/tree/environment"
    install "$here/guest-init" "$job/tree/init"
    install "$here/guest-exec" "$job/tree/guest-exec"
    {
        cat "$image/initramfs"
        (cd "$job/tree" && find . -type f | "$image/busybox" cpio -o -H newc -R 0:0)
    } >"$job/initramfs"
}

relay_output() {
    local guest=$1 line LC_ALL=C
    ((guests > 1)) || exec cat
    while IFS= read -r line || [[ $line ]]; do
        printf '[guest %d] %s\n' "$guest" "$line"
    done
}

start_guest() {
    local guest=$1 qemu control console qemu_log stdout stderr
    mkfifo "control$guest.in"
    ln -s answers "control$guest.out"
    exec {control}<>"control$guest.in" {console}>"console$guest" {qemu_log}>"qemu$guest"
    control_fds+=("$control")
    console_fds+=("$console")
    qemu_log_fds+=("$qemu_log")

    exec {stdout}> >(relay_output "$guest")
    relay_pids+=($!)
    exec {stderr}> >(relay_output "$guest" >&2)
    relay_pids+=($!)

    make_qemu_command "$guest"
    start_tied_to_us KILL "${qemu[@]}" 3>&"$stdout" 4>&"$stderr" >&"$qemu_log" 2>&1
    qemu_pids+=($!)
    # Or bash would report its death by our signal.
    disown $!
    exec {stdout}>&- {stderr}>&-
}

# Ends QEMU and waits until the output that it wrote has been passed on.
end_guests() {
    local pid
    ((${#qemu_pids[@]} == 0)) || kill -KILL "${qemu_pids[@]}" 2>/dev/null || true
    qemu_pids=()
    for pid in "${relay_pids[@]}"; do
        wait "$pid" 2>/dev/null || true
    done
    relay_pids=()
}

fail_with_console() {
    local guest=$1 what_happened=$2
    end_guests
    say "guest $guest $what_happened; the last lines from its console and QEMU:"
    {
        tail -n 60 "/dev/fd/${console_fds[guest]}"
        tail -n 10 "/dev/fd/${qemu_log_fds[guest]}"
    } | tr -d '\r' | sed 's/^/    /' >&2
    exit "$status_broken"
}

check_guests_are_alive() {
    local what_a_death_means=$1 guest
    for guest in "${!qemu_pids[@]}"; do
        kill -0 "${qemu_pids[guest]}" 2>/dev/null ||
            fail_with_console "$guest" "$what_a_death_means"
    done
}

# A relay that ends before its QEMU has lost its reader, as in `soft-roce/run yes | head`.
relays_are_alive() {
    local pid
    for pid in "${relay_pids[@]}"; do
        kill -0 "$pid" 2>/dev/null || return
    done
}

await_hub() {
    local last_socket deadline=$((SECONDS + boot_seconds))
    last_socket=cable$((guests - 1))-$(hub_of $((devices - 1)))
    until [[ -S $last_socket ]]; do
        check_guests_are_alive 'failed to start'
        ((SECONDS < deadline)) || fail_with_console 0 "opened no network in $boot_seconds s"
        sleep 0.05
    done
}

tell_guests() {
    local control
    for control in "${control_fds[@]}"; do
        echo "$1" >&"$control"
    done
}

# Fails if SECONDS pass first, leaving the guests that have not answered in `late_guests`.
await_answers() {
    local wanted=$1 deadline=$(($(now_ms) + $2 * 1000)) what_a_death_means=$3
    local guest answer status
    late_guests=("${!qemu_pids[@]}")
    while ((${#late_guests[@]} > 0)); do
        # Looking before reading, because a read that times out can drop half a line.
        if read -r -t 0 -u "$answers"; then
            read -r -u "$answers" guest answer status
            [[ $answer == "$wanted" ]] || continue
            unset 'late_guests[guest]'
            ((first_failure != 0)) || first_failure=${status:-0}
            continue
        fi
        if ! relays_are_alive; then
            # A dying QEMU closes its output a moment before it is gone.
            sleep 0.5
            check_guests_are_alive "$what_a_death_means"
            exit "$status_reader_gone"
        fi
        (($(now_ms) < deadline)) || return
        sleep 0.1
    done
}

# Fails if SECONDS pass first, like await_answers.
try_to_boot() {
    local guest
    control_fds=() console_fds=() qemu_log_fds=()
    rm -f answers control* cable*
    mkfifo answers
    exec {answers}<>answers
    for ((guest = 0; guest < guests; guest++)); do
        ((guest != 1)) || await_hub
        start_guest "$guest"
    done
    await_answers ready "$1" 'failed to start'
}

# An emulated kernel now and then hangs in its boot, with nothing on its console. The command
# hasn't begun by then, so another try is safe.
boot_guests() {
    local guest patience=${SOFT_ROCE_FIRST_BOOT_SECONDS:-$((45 + 15 * guests))}
    [[ $patience =~ ^[1-9][0-9]{0,5}$ ]] ||
        fail "SOFT_ROCE_FIRST_BOOT_SECONDS must be a whole number above 0, not '$patience'"
    try_to_boot "$patience" && return
    say "guest ${late_guests[*]} did not boot in $patience s; trying once more"
    end_guests
    try_to_boot "$boot_seconds" && return
    for guest in "${late_guests[@]}"; do
        fail_with_console "$guest" "did not boot in $boot_seconds s"
    done
}

run_in_guests() {
    local image
    image=$("$here/build-image" "${SOFT_ROCE_CACHE:-$here/../.cache/soft-roce}" "$kernel") ||
        exit "$status_broken"
    job=$(mktemp -d -t soft-roce.XXXXXX) ||
        fail "cannot make a temporary directory; set TMPDIR to a writable one"
    job=$(realpath "$job")
    trap 'end_guests; rm -rf "$job"' EXIT
    write_initramfs "$image" "$@"
    ln -s "$image/kernel" "$job/kernel"

    cd "$job" || exit "$status_broken"
    boot_guests
    # All that is still needed is open, and even a SIGKILL now leaves no files behind.
    cd / && rm -rf "$job"

    local deadline=$((SECONDS + time_limit)) crashed='crashed or shut down'
    tell_guests start
    if await_answers exited "$time_limit" "$crashed"; then
        tell_guests stop
        await_answers drained $((deadline - SECONDS + drain_seconds)) "$crashed" &&
            exit "$first_failure"
    else
        tell_guests stop
        await_answers drained "$drain_seconds" "$crashed" || true
    fi
    end_guests
    report_time_limit
    exit $((first_failure != 0 ? first_failure : status_timed_out))
}
