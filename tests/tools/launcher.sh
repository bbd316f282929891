#!/bin/bash
# What kvlane run gives its processes and does with their output. Usage: launcher.sh KVLANE
# shellcheck disable=SC2016 # the workers' scripts expand their own variables
set -u
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/tap.sh"
kvlane=$(realpath "$1")

test_prefixes_keep_the_channels_apart() {
    expect 0 "$kvlane" run -n 2 -s 0 sh -c 'echo out; echo; printf unfinished >&2'
    has_lines out '[worker '{0,1}'] '{out,}
    has_lines err '[worker '{0,1}'] unfinished'
}

test_lines_written_in_pieces_stay_whole() {
    expect 0 "$kvlane" run -n 4 -s 0 sh -c \
        'for i in $(seq 500); do printf "$KVLANE_RANK-"; printf "$KVLANE_RANK\n"; done'
    [[ $(grep -cE '^\[worker (.)\] \1-\1$' out) == 2000 ]] || fail "lines were mixed"
}

test_long_lines_stay_whole() {
    expect 0 "$kvlane" run -n 2 -s 0 sh -c 'head -c 3000000 /dev/zero | tr "\0" $KVLANE_RANK; echo'
    [[ $(wc -c <out) == 6000024 ]] || fail "bytes were lost or added"
    has_lines <(tr -s 01 <out) '[worker 0] 0' '[worker 1] 1'
}

test_a_line_too_long_to_hold_passes_unchanged() {
    expect 0 "$kvlane" run -n 1 -s 0 head -c 40000000 /dev/zero
    cmp out <(printf '[worker 0] ' && head -c 40000000 /dev/zero && echo)
}

test_progress_bars_show_before_their_line_ends() {
    expect 0 "$kvlane" run -n 1 -s 0 sh -c \
        'printf "\r1/2\r"; until grep -q 1/2 out; do sleep 0.02; done; printf "2/2\r\nend\n"'
    cmp out <(printf '[worker 0] 1/2\r[worker 0] 2/2\r\n[worker 0] end\n')
}

test_a_terminal_gives_the_workers_one_and_shows_prompts() {
    echo 'test -t 1 && printf "prompt> " && until grep -q prompt out; do sleep 0.02; done' >worker
    KVLANE=$kvlane SHELL=/bin/sh expect 0 script -qec '"$KVLANE" run -n 1 -s 0 sh worker' /dev/null
    has out '^\[worker 0\] prompt> '
}

test_a_closed_reader_ends_the_job_quietly() {
    expect 141 bash -o pipefail -c '"$0" run -n 2 -s 0 yes | head -n 1' "$kvlane"
    has out '^\[worker .\] y$'
    is_empty err
}

test_lost_output_is_a_failure() {
    expect 1 sh -c '"$0" run -n 1 -s 0 echo text >/dev/full' "$kvlane"
    has err 'output was lost: No space'
}

test_closed_standard_descriptors() {
    expect 0 sh -c '"$0" run -n 1 -s 0 sh -c "echo lost && echo kept >&2" <&- >&-' "$kvlane"
    has_lines err '[worker 0] kept'
}

test_only_worker_0_reads_the_input() {
    expect 0 "$kvlane" run -n 3 -s 0 cat <<<text
    has_lines out '[worker 0] text'
}

test_arguments_arrive_byte_for_byte() {
    local words=('a b' '' "'\"\\" '$(touch ran); *' $'\n\xff' -n 7 --help --)
    expect 0 "$kvlane" run -n1 --num-servers=0 -- sh -c 'printf "%s\0" "$@" >got' sh "${words[@]}"
    cmp got <(printf '%s\0' "${words[@]}")
}

test_every_role_gets_its_variables_and_no_stale_ones() {
    DMLC_WORKER_ID=9 DMLC_SERVER_ID=9 DMLC_TASK_ID=9 KVLANE_TOKEN=old KVLANE_RENDEZVOUS=old \
        expect 0 "$kvlane" run -n 2 --all-roles --peer-timeout 5 --transport=tcp sh -c \
        'env | grep -E "^(KVLANE|DMLC)_" >$KVLANE_ROLE$KVLANE_RANK'
    local port token
    port=$(sed -n 's/^DMLC_PS_ROOT_PORT=//p' worker0)
    token=$(grep -xE 'KVLANE_TOKEN=[0-9a-f]{64}' worker0) || fail "no token"
    local common=("$token" DMLC_NUM_{WORKER,SERVER}"=2" KVLANE_{WORKERS,SERVERS}"=2"
        DMLC_PS_ROOT_{URI=127.0.0.1,PORT="$port"} "KVLANE_SCHEDULER=127.0.0.1:$port"
        KVLANE_{PEER_TIMEOUT=5,TRANSPORT=tcp})
    has_lines worker1 "${common[@]}" {DMLC,KVLANE}_ROLE=worker {KVLANE_RANK,DMLC_WORKER_ID}=1
    has_lines server1 "${common[@]}" {DMLC,KVLANE}_ROLE=server {KVLANE_RANK,DMLC_SERVER_ID}=1
    has_lines scheduler0 "${common[@]}" {DMLC,KVLANE}_ROLE=scheduler KVLANE_RANK=0
}

test_python_is_unbuffered_unless_the_user_chose() {
    expect 0 env -u PYTHONUNBUFFERED "$kvlane" run -n 1 -s 0 printenv PYTHONUNBUFFERED
    has_lines out '[worker 0] 1'
    PYTHONUNBUFFERED='' expect 0 "$kvlane" run -n 1 -s 0 printenv PYTHONUNBUFFERED
    has_lines out '[worker 0] '
}

test_the_token_is_fresh_and_in_no_command_line() {
    local run
    for run in first second; do
        expect 0 "$kvlane" run -n 1 sh -c 'printenv KVLANE_TOKEN >$0
            until grep -aqs "kvlane.serve[r]" /proc/[0-9]*/cmdline; do sleep 0.02; done
            grep -lsFf $0 /proc/[0-9]*/cmdline; true' "$run"
        has "$run" '^[0-9a-f]{64}$'
        is_empty out
    done
    ! cmp -s first second || fail "two jobs had one token"
}

test_a_dry_run_starts_nothing_and_shows_no_token() {
    KVLANE_TOKEN=secret expect 0 "$kvlane" run -n 2 -s 1 --lanes 2 --dry-run touch "it's"
    has out '^\[scheduler\] .* kvlane scheduler'
    has out '^\[server 0\] .*KVLANE_LANES=2 .*kvlane server$'
    has out "^\[worker 1\] .*DMLC_WORKER_ID=1 touch 'it'\\\\''s'$"
    lacks out 'TOKEN|secret|[0-9a-f]{64}'
    [[ ! -e "it's" ]] || fail "the command ran"
}

test_more_processes_than_the_soft_limit_has_files() {
    ulimit -Sn 64
    expect 0 "$kvlane" run -n 40 -s 0 sh -c 'ulimit -Sn'
    [[ $(grep -c '\] 64$' out) == 40 ]] || fail "the workers didn't get the original limit"
}

test_bad_flags() {
    refuses '-n is missing' "$kvlane" run true
    refuses 'command to run is missing' "$kvlane" run -n 1
    refuses '-n needs a value' "$kvlane" run -n
    refuses "-n is '0'" "$kvlane" run -n 0 true
    refuses "-s is 'x'" "$kvlane" run -n 1 -s x true
    refuses 'unknown flag --colour' "$kvlane" run -n 1 --colour red true
    refuses '--dry-run takes no value' "$kvlane" run -n 1 --dry-run=no true
    refuses '--transport.*pigeon' "$kvlane" run -n 1 --transport pigeon true
    refuses "--rank can't be given" "$kvlane" run -n 1 --rank 0 true
    refuses '--token is refused' "$kvlane" run -n 1 --token=secret true
    lacks err secret
    refuses '--token is refused' "$kvlane" server --token secret
    refuses "unexpected argument 'extra'" "$kvlane" scheduler extra
    refuses '^kvlane server: ' "$kvlane" server
    refuses "unknown command 'walk'" "$kvlane" walk
    refuses '^Usage' "$kvlane"
}

test_help_and_version() {
    local command
    for command in run scheduler server; do
        expect 0 "$kvlane" "$command" --help
        has out "^  kvlane $command "
        has out '^  --peer-timeout '
    done
    expect 0 "$kvlane" --version
    has out '^kvlane [0-9]+\.[0-9]+\.[0-9]+$'
}

run_tests
