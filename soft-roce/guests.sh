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
first_failure=0 dead_guest=''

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

show_console() {
    {
        tail -n 60 "/dev/fd/${console_fds[$1]}"
        tail -n 10 "/dev/fd/${qemu_log_fds[$1]}"
    } | tr -d '\r' | sed 's/^/    /' >&2
}

fail_with_console() {
    local guest=$1 what_happened=$2
    end_guests
    say "guest $guest $what_happened; the last lines from its console and QEMU:"
    show_console "$guest"
    exit "$status_broken"
}

# Sets `dead_guest` if there is one.
a_guest_has_died() {
    local guest
    for guest in "${!qemu_pids[@]}"; do
        kill -0 "${qemu_pids[guest]}" 2>/dev/null && continue
        dead_guest=$guest
        return 0
    done
    return 1
}

# A relay that ends before its QEMU has lost its reader, as in `soft-roce/run yes | head`.
relays_are_alive() {
    local pid
    for pid in "${relay_pids[@]}"; do
        kill -0 "$pid" 2>/dev/null || return
    done
}

# Fails like await_answers.
await_hub() {
    local last_socket deadline=$((SECONDS + $1))
    last_socket=cable$((guests - 1))-$(hub_of $((devices - 1)))
    late_guests=(0)
    until [[ -S $last_socket ]]; do
        ! a_guest_has_died && ((SECONDS < deadline)) || return
        sleep 0.05
    done
}

tell_guests() {
    local control
    for control in "${control_fds[@]}"; do
        echo "$1" >&"$control"
    done
}

# Fails if a guest dies, or if SECONDS pass first. `late_guests` are those that have not answered.
await_answers() {
    local wanted=$1 deadline=$(($(now_ms) + $2 * 1000))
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
            ! a_guest_has_died || return
            exit "$status_reader_gone"
        fi
        (($(now_ms) < deadline)) || return
        sleep 0.1
    done
}

# Fails like await_answers.
try_to_boot() {
    local guest
    control_fds=() console_fds=() qemu_log_fds=() dead_guest=''
    rm -f answers control* cable*
    mkfifo answers
    exec {answers}<>answers
    for ((guest = 0; guest < guests; guest++)); do
        ((guest != 1)) || await_hub "$1" || return
        start_guest "$guest"
    done
    await_answers ready "$1"
}

# An emulated kernel now and then hangs or resets early in its boot. The command hasn't begun by
# then, so another try is safe.
boot_guests() {
    local patience=${SOFT_ROCE_FIRST_BOOT_SECONDS:-$((45 + 15 * guests))}
    [[ $patience =~ ^[1-9][0-9]{0,5}$ ]] ||
        fail "SOFT_ROCE_FIRST_BOOT_SECONDS must be a whole number above 0, not '$patience'"
    try_to_boot "$patience" && return
    end_guests
    say "guest $(troubled_guest) $(boot_trouble "$patience"); trying once more"
    show_console "$(troubled_guest)"
    try_to_boot "$boot_seconds" ||
        fail_with_console "$(troubled_guest)" "$(boot_trouble "$boot_seconds")"
}

troubled_guest() {
    local candidates=(${dead_guest:+"$dead_guest"} "${late_guests[@]}")
    echo "${candidates[0]}"
}

boot_trouble() {
    if [[ $dead_guest ]]; then echo 'failed to start'; else echo "did not boot in $1 s"; fi
}

# Once the command has begun, a death is final.
await_running_guests() {
    await_answers "$@" && return
    [[ -z $dead_guest ]] || fail_with_console "$dead_guest" 'crashed or shut down'
    return 1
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

    local deadline=$((SECONDS + time_limit))
    tell_guests start
    if await_running_guests exited "$time_limit"; then
        tell_guests stop
        await_running_guests drained $((deadline - SECONDS + drain_seconds)) &&
            exit "$first_failure"
    else
        tell_guests stop
        await_running_guests drained "$drain_seconds" || true
    fi
    end_guests
    report_time_limit
    exit $((first_failure != 0 ? first_failure : status_timed_out))
}
