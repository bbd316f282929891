#!/bin/bash
# kvlane doctor on this host. Usage: local.sh KVLANE
set -uo pipefail
# shellcheck source=tests/doctor/support.sh
source "$(dirname "$0")/support.sh"
needs jq

kvlane=$(realpath "$1")
readonly kvlane doctor=("$kvlane" doctor --timeout 30)
export HOME=.

test_a_healthy_host_passes_on_each_link() {
    local check
    expect 0 "${doctor[@]}"
    is_empty err
    has out "^$(uname -n):\$"
    for check in version cpu numa descriptors; do
        has out "^  (ok|note|warning) +$check "
    done
    has out '^  ok +transfer +shm: .* intact$'
    has out '^  ok +transfer +tcp: .* intact$'
    has out '^ +Remedy: .*umask 077'
    has out '^0 failures, '
}

test_json_has_the_worst_status() {
    examine 0 "${doctor[@]}" --transport tcp --auth off
    finds 'warning token: auth is off'
    lacks findings 'shm|rdma'
    [[ $(jq -r .status out) == warning ]] || fail 'another status'
}

test_rdma_that_is_asked_for_and_absent_fails() {
    examine 1 "${doctor[@]}" --transport rdma --device no-such-card
    finds 'failure rdma: .*transport is rdma'
}

test_token_files() {
    mkdir -p .config/kvlane
    echo 'the secret' >.config/kvlane/token
    chmod 644 .config/kvlane/token
    examine 0 "${doctor[@]}" --transport shm
    finds 'warning token: .*/token is open to other users \(mode 0644\) => .chmod 600'
    chmod 600 .config/kvlane/token
    examine 0 "${doctor[@]}" --transport shm
    finds 'ok token: from .*/.config/kvlane/token'
    lacks out 'the secret'
    printf 'two\nlines\n' >bad
    examine 1 "${doctor[@]}" --transport shm --token-file bad
    finds 'failure token: token file bad must hold one line'
    finds 'ok transfer: shm'
}

test_a_file_that_never_ends_is_a_finding() {
    mkfifo token
    exec 3<>token
    examine 1 "$kvlane" doctor --timeout 1 --token-file token
    finds "failure host: .*no answer in 1 s => .*token file"
}

test_bad_settings_are_named_and_no_transfer_is_blamed() {
    KVLANE_POOL_BYTES=lots examine 1 "${doctor[@]}"
    finds 'failure settings: KVLANE_POOL_BYTES'
    finds 'note transfer: not tried'
    examine 1 "${doctor[@]}" --interface nowhere0
    finds 'failure network: interface "nowhere0" .* lo 127.0.0.1'
    lacks findings 'failure transfer'
}

test_the_variables_of_a_job_do_not_lead_the_trials_astray() {
    DMLC_ROLE=server DMLC_NUM_WORKER=7 DMLC_NODE_HOST=127.0.0.1:1 KVLANE_RENDEZVOUS=meet \
        examine 0 "${doctor[@]}" --transport tcp
    finds 'warning settings: .*number of servers is missing'
    finds 'ok transfer: tcp'
    [[ ! -e meet ]] || fail 'it wrote the rendezvous file'
    TF_CONFIG='{"cluster": {"ps": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]}, "task": {"type": "ps", "index": 0}}' \
        examine 0 "${doctor[@]}" --transport tcp
    finds 'ok transfer: tcp'
    KVLANE_JOB_NAME=ps KVLANE_TASK_INDEX=0 KVLANE_PS_HOSTS=127.0.0.1:1 KVLANE_WORKER_HOSTS=127.0.0.1:2 \
        OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 examine 0 "${doctor[@]}" --transport tcp
    finds 'ok transfer: tcp'
}

test_too_few_descriptors() {
    examine 1 prlimit --nofile=12 "$kvlane" doctor --timeout 2 --transport tcp
    finds 'warning descriptors: a process may open 12,'
    finds 'failure transfer: tcp: '
}

test_bad_usage() {
    refuses 'from 1 to 3600' "$kvlane" doctor --timeout 0
    refuses "unexpected argument 'hosts'" "$kvlane" doctor hosts
    refuses "can't be given" "$kvlane" doctor --workers 2
    refuses 'needs -H' "$kvlane" doctor --scheduler localhost
    refuses 'no-such-file' "$kvlane" doctor -H no-such-file
}

test_a_report_that_cannot_be_written_fails() {
    ! "${doctor[@]}" --transport shm >/dev/full 2>err || fail 'it exited with 0'
    has err 'report is incomplete'
}

run_tests
