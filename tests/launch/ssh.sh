#!/bin/bash
# kvlane run over ssh, to a real sshd on each of three test hosts.
# shellcheck disable=SC2016 # the workers' scripts expand their own variables
set -u
# shellcheck source=tests/launch/hosts-support.sh
source "$(dirname "${BASH_SOURCE[0]}")/hosts-support.sh"

test_what_arrives_through_tcsh_and_sh() {
    use_hosts train@node-a:2222 node-b
    check_what_arrives
}

test_a_job_assembles_over_ipv6() {
    use_hosts fd77::11 '[fd77::12]:2222'
    check_a_job_assembles
    run 0 -n 1 printenv KVLANE_SCHEDULER
    has out ' \[fd77::1\]:[0-9]+$'
}

test_a_joint_job_has_its_scheduler_on_the_first_host() {
    use_hosts node-b node-c
    run 0 -n 3 -s 0 sh -c 'echo $(hostname) $DMLC_PS_ROOT_URI; exec "$0"' "$quitter"
    has_lines out '[worker '{0,2}'] node-b 10.77.0.12' '[worker 1] node-c 10.77.0.12' \
        '[worker '{0,1,2}'] joined'
}

# has_share LINKS HOST: the busiest port is that host's, and carries so many workers' links.
has_share() {
    grep -o '{.*' out | jq -e "(.busiest_port | test(\"^$2 \")) and
        (.line_rate_share * 10 / .link_gigabits_per_second / $1 - 1 | fabs) < 0.01" >/dev/null ||
        fail 'another share of the line rate'
}

# The server is on node-a, and each round brings it 1 MiB from each of two other hosts.
test_the_benchmarks_data_crosses_the_network() {
    local before
    use_hosts node-a node-b node-c
    before=$(bytes_sent_to node-a)
    run 0 -n 2 -s 1 --transport tcp "$BUILD_DIR/bench/kvlane-bench" pushpull --size 1M --rounds 10 --json
    has out '"transport": ?"tcp".*"verified": ?true'
    (($(bytes_sent_to node-a) - before > 20 << 20)) || fail 'too little reached node-a'
    # Its port carries both workers' bytes, and a veth claims 10 Gb/s.
    has_share 2 node-a
}

test_a_collectives_share_of_the_line_rate_counts_the_links_between_workers() {
    use_hosts node-a node-b
    run 0 -n 2 -s 0 --transport tcp "$BUILD_DIR/bench/kvlane-bench" collective --op broadcast \
        --size 1M --rounds 10 --json
    has_share 1 'node-[ab]'
}

test_no_other_variable_goes_along_and_the_token_is_in_no_command_line() {
    use_hosts node-a
    AWS_SECRET_ACCESS_KEY=hush CONDA_TOKEN=hush KVLANE_TOKEN=hush run 0 -n 1 sh -c \
        'env; printenv KVLANE_TOKEN >token; grep -lsFf token /proc/[0-9]*/cmdline >found; true'
    has token '^[0-9a-f]{64}$'
    lacks out hush
    is_empty found
}

test_a_failure_is_named_with_its_host() {
    use_hosts node-a node-b
    check_a_failure_is_named node-b
}

test_a_crash_follows_our_core_limit() {
    allow_cores
    use_hosts node-a
    run 139 -n 1 -s 0 sh -c 'kill -SEGV $$'
    has err 'on node-a\) was killed by signal 11'
    has err "^Its core file is $PWD/"
}

test_gdb_has_the_terminal() {
    use_hosts node-a node-b
    check_gdb_has_the_terminal
}

# fails_on HOST EXTENDED_REGEX: as the second of two hosts.
fails_on() {
    use_hosts node-a "$1"
    run 1 -n 2 -s 0 --restarts 1 touch ran
    has err "^kvlane run: the job failed on ${1#*@}: .*$2"
    lacks err restart
    [[ ! -e ran ]] || fail 'a part of the job ran'
    eventually nothing_runs
}

test_ssh_wants_a_password() { fails_on locked@node-b 'Permission denied.*ssh-copy-id'; }
test_a_name_is_unknown() { fails_on node-x 'Could not resolve.*hosts file'; }

# The proxy never answers, so only ssh's time-out can end the wait. It writes down ssh's arguments.
test_the_connect_timeout_is_the_users_own_where_there_is_one() {
    mkdir -p "$hosts_state/home/root/.ssh"
    trap 'rm "$hosts_state/home/root/.ssh/config"' EXIT
    printf '%s\n' 'Match originalhost node-b user train' 'ConnectTimeout 1' \
        "ProxyCommand sh -c 'cat /proc/\$PPID/cmdline >$PWD/arguments; cat >/dev/null; true'" \
        >"$hosts_state/home/root/.ssh/config"
    fails_on train@node-b 'timed out'
    has arguments BatchMode
    lacks arguments ConnectTimeout
    use_hosts node-b
    run 0 -n 1 -s 0 --dry-run true
    has out '^# start: ssh .*-oConnectTimeout=10 '
}

test_too_few_descriptors_for_the_hosts() {
    use_hosts 'node-x[1-30]'
    ulimit -n 24
    run 1 -n 30 -s 0 true
    has err "can't (start ssh|make a pipe): Too many open files"
}

test_the_command_is_missing() {
    use_hosts node-a
    run 127 -n 1 ./missing
    has err "can't run './missing' as worker 0 on node-a: No such file"
}

test_kvlane_is_missing_or_another_version() {
    cp "$kvlane" "$host_disk/kvlane"
    local kvlane=$host_disk/kvlane PATH=/usr/bin:/bin
    on_host node-a cp "$BUILD_DIR/tools/kvlane" "$kvlane"
    fails_on node-b "kvlane isn't installed there: .* at $kvlane "
    printf '#!/bin/sh\necho kvlane 0.0.1\n' | on_host node-b install /dev/stdin "$kvlane"
    fails_on node-b 'it has kvlane 0.0.1, and this is kvlane [0-9]'
}

test_the_directory_is_missing() {
    use_hosts node-a
    mkdir "$host_disk/only-here" && cd "$host_disk/only-here" || exit
    run 1 -n 1 true
    has err "node-a: can't enter .*only-here.*--sync-dst-dir"
}

test_the_directory_is_copied_whatever_its_name() {
    local copy="$host_disk/it's \$(a); b"
    use_hosts fd77::11 node-b:2222
    echo text >file
    run 0 -n 2 -s 0 --sync-dst-dir "$copy" sh -c 'echo "$(cat file) in $(pwd)"'
    has_lines out '[worker '{0,1}"] text in $copy"
    use_hosts node-a
    # shellcheck disable=SC2088 # the launcher reads the tilde
    run 0 -n 1 -s 0 --sync-dst-dir '~/job' sh -c 'echo "$(cat file) in $(pwd)"'
    has_lines out "[worker 0] text in $hosts_state/home/tester/job"
    use_hosts node-a locked@node-b
    run 1 -n 2 -s 0 --sync-dst-dir "$copy" true
    has err "can't copy this directory to node-b: .*Permission denied"
}

test_the_process_group_spans_the_hosts() {
    local servers
    use_hosts node-a node-b
    for servers in 0 1; do
        check_the_process_group -s "$servers"
        has_lines groups '0 3 0 2 0' '1 3 0 1 1' '2 3 1 2 0'
    done
}

test_preempted_workers_save_on_every_host() {
    use_hosts node-a node-b
    check_savers_save TERM -s 1 "$saver"
    check_savers_save USR1 -s 0 sh -c '"$0"; true' "$saver"
    start_savers -s 1 "$saver"
    # shellcheck disable=SC2046 # several pids, ssh's among them
    kill -TERM $(descendants_of "$launcher")
    savers_end_with TERM
}

test_a_scheduler_on_another_host_names_the_culprit() {
    use_hosts node-a node-b
    run 3 -n 2 -s 0 sh -c '"$0" abort 2>/dev/null; exit $?' "$quitter"
    has err 'failed: worker 1 \(pid [0-9]+ on node-b\) exited with status 3'
}

run_tests
