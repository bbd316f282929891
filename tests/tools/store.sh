#!/bin/bash
# kvlane store and its clients. Usage: store.sh KVLANE VISITOR STALLING_KVLANE
# VISITS is how often one client comes and goes; the default is short.
set -u
# shellcheck source=tests/tools/store-support.sh
source "$(dirname "${BASH_SOURCE[0]}")/store-support.sh"
stalling_kvlane=$(realpath "$3")

test_it_outlives_its_clients() {
    start_store
    has_lines printed "KVL_STORE=$KVL_STORE" "KVL_STORE_TOKEN_FILE=$(pwd -P)/.config/kvlane/store-token"
    has printed '=127\.0\.0\.1:[0-9]+$'
    [[ $(stat -c %a .config/kvlane/store-token) == 600 ]] || fail 'others can read the token'
    for transport in shm tcp; do
        export KVL_STORE_TRANSPORT=$transport
        expect 0 "$visitor" put "$transport" 3M
        expect 137 "$visitor" hold "$transport" begin "$transport" 3M signal "$kill"
        expect 0 "$visitor" begin "$transport" 3M abort
        expect 0 "$visitor" ask-for-a-job check "$transport" 3M
    done
    has log 'a client \(host .*\) died.*; the store goes on without it'
    stop_store
}

test_a_client_that_breaks_the_protocol_or_a_link_is_dropped() {
    start_store
    expect 0 "$visitor" put a 100
    for mistake in barrier lease stop accusation nonsense; do
        expect 1 "$visitor" blurt "$mistake"
        has err '^EPROTO: a client .* broke the protocol'
    done
    expect 1 "$visitor" blurt broken-link
    has err "^ECONNRESET: .*can't be reached by a client .*the store goes on without it"
    expect 1 "$visitor" send-to-servers
    has err '^ECONNRESET: .*a store takes no messages'
    expect 0 "$visitor" check a 100
    stop_store
}

test_a_put_from_memory_that_it_cannot_map_costs_only_that_client() {
    start_store --lanes 2
    expect 0 "$visitor" put a 100
    for bytes in 300K 5M; do
        expect 1 "$visitor" withhold-memory put a "$bytes"
        has err "^ECONNRESET: .*memory that it hasn't shared; the store goes on without it"
    done
    expect 0 "$visitor" check a 100
    eventually shows '.workers == 0 and .objects.held_bytes == 100'
    stop_store
}

test_stopped_clients_hold_nobody_up() {
    start_store --lanes 1 --pool-bytes 1M --peer-timeout 0
    expect 0 "$visitor" put a 2M
    for _ in {1..12}; do # a link may have an eighth of the pool
        for transport in shm tcp; do
            KVL_STORE_TRANSPORT=$transport start_client hold a begin a 2M signal "$stop"
        done
    done
    for transport in shm tcp; do
        KVL_STORE_TRANSPORT=$transport expect 0 "$visitor" put a 9M check a 9M
    done
    stop_store
}

test_a_silent_client_loses_its_place_whatever_it_asks_for() {
    start_store --max-clients 1 --peer-timeout 2
    KVL_STORE_PEER_TIMEOUT=0 start_client signal "$stop" put a 100
    eventually grep -q 'a client .* has been silent for 2 s' log
    expect 0 "$visitor" put a 100
    kill -CONT "$client"
    jobs_end_with 1 "$client"
    has log '^ETIMEDOUT: .*silent for 2 s'
    stop_store
}

test_a_client_beyond_the_limit_is_refused_at_once() {
    start_store --max-clients 2
    start_client await a
    start_client await a
    expect 1 "$visitor"
    has err '^ENOSPC: the store refused .*the store has all of its 2 clients already \(--max-clients\)'
    kill -KILL "$client"
    eventually shows '.workers == 1 and .max_clients == 2'
    expect 0 "$visitor" put a 100
    stop_store
}

descriptors() {
    local all=("/proc/$store/fd/"*)
    echo "${#all[@]}"
}

has_descriptors() {
    (($(descriptors) == $1))
}

has_closed_its_ready_fd() {
    [[ ! /proc/$store/fd/3 -ef ready ]]
}

test_comings_and_goings_leave_nothing() {
    local idle maps kib
    start_store --max-clients 2 --log off
    eventually has_closed_its_ready_fd
    idle=$(descriptors)
    expect 0 "$visitor" come-and-go 15
    eventually has_descriptors "$idle"
    maps=$(wc -l <"/proc/$store/maps") kib=$(awk '/RssAnon/ { print $2 }' "/proc/$store/status")
    for transport in shm tcp; do
        KVL_STORE_TRANSPORT=$transport hang_limit=3600 expect 0 "$visitor" come-and-go "${VISITS:-60}"
    done
    eventually has_descriptors "$idle"
    eventually shows '.workers == 0 and .objects.count == 1 and .objects.held_bytes == 100'
    if ! ldd "$kvlane" | grep -q 'lib[at]san'; then # which holds on to what is freed
        (($(wc -l <"/proc/$store/maps") < maps + 10)) || fail 'it has more mappings'
        (($(awk '/RssAnon/ { print $2 }' "/proc/$store/status") < kib + 1024)) || fail 'it has grown'
    fi
    stop_store
}

test_it_outlasts_a_lack_of_descriptors() {
    local limit
    start_store --lanes 1
    limit=$(prlimit --pid "$store" --nofile --noheadings --output SOFT)
    start_client signal "$stop" withhold-memory signal "$stop" put a 4M
    prlimit --pid "$store" --nofile=3:
    kill -CONT "$client" # so its link fails before its first request
    eventually grep -q "hangs up on worker 1: can't take a descriptor" log
    eventually is_stopped "$client"
    kill -CONT "$client"
    eventually grep -q "^ECONNRESET: .*can't be reached by a client" log
    jobs_end_with 1 "$client"
    KVL_STORE_START_TIMEOUT=0.2 expect 1 "$visitor"
    eventually grep -q "can't accept a connection" log
    prlimit --pid "$store" --nofile="${limit// /}:"
    expect 1 "$visitor" check a 4M
    has err '^ENOENT'
    expect 0 "$visitor" put-in-place a 4M check a 4M
    stop_store
}

test_a_job_in_the_same_process_is_kept_apart() {
    start_store --transport tcp
    expect 0 "$kvlane" run -n 2 -s 1 --transport shm "$visitor" put a 100 work
    has_lines out '[worker '{'0] worker 0','1] worker 1'}' of 2, client by tcp'
    stop_store
}

test_no_launchers_variables_reach_it() {
    local launcher
    for launcher in 'RANK=3 WORLD_SIZE=4 MASTER_ADDR=127.0.0.1 MASTER_PORT=1 TORCHELASTIC_RUN_ID=x' \
        'SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4' \
        'OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4' 'PMI_RANK=3 PMI_SIZE=4' \
        'DMLC_ROLE=server DMLC_NUM_WORKER=4' 'TF_CONFIG={' \
        'KVLANE_TOKEN=other KVLANE_AUTH=off KVLANE_RENDEZVOUS=meet KVLANE_MAX_WORKERS=9'; do
        (
            # shellcheck disable=SC2086,SC2163 # it is several assignments
            export $launcher
            start_store
            expect 0 "$visitor" put a 100 check a 100
            stop_store
        ) || fail "with $launcher"
    done
}

test_wrong_callers_are_refused() {
    start_store
    KVL_STORE_TOKEN=wrong expect 1 "$visitor"
    has err "^EACCES: can't join the store: .*its token is not this node's"
    HOME=$PWD/elsewhere expect 1 "$visitor"
    has err '^EACCES: .*elsewhere/.config/kvlane/store-token.*KVL_STORE_TOKEN_FILE'
    KVL_STORE='' expect 1 "$visitor"
    has err "^EINVAL: the store's address is missing"
    KVL_STORE=127.0.0.1 expect 1 "$visitor"
    has err '^EINVAL: KVL_STORE is "127.0.0.1", but must be HOST:PORT'
    expect 1 "$kvlane" server --scheduler "$KVL_STORE" --workers 1 --servers 1 \
        --token-file .config/kvlane/store-token
    has err "it is a store's, and no job's"
    expect 1 "$kvlane" store --join "$KVL_STORE"
    has err 'has all of its 1 servers already'
    expect 1 "$kvlane" store --listen "$KVL_STORE"
    has err 'already in use'
    expect 0 "$visitor" put a 100
    stop_store
}

test_a_job_is_no_store() {
    start /dev/null "$kvlane" scheduler --rendezvous meet --interface lo --workers 1 --servers 1
    eventually test -s meet
    KVL_STORE=$(head -n 1 meet) KVL_STORE_TOKEN=$(tail -n 1 meet) expect 1 "$visitor"
    has err "^EINVAL: .*it is a job's, and no store's"
}

test_bad_flags() {
    export HOME=$PWD
    refuses 'stands for all' "$kvlane" store --listen 0.0.0.0
    refuses 'needs HOST:PORT' "$kvlane" store --join 127.0.0.1
    refuses 'not for --join' "$kvlane" store --join 127.0.0.1:1 --servers 2
    refuses 'KVL_STORE_TOKEN' "$kvlane" store --token secret
    refuses 'this command decides it' "$kvlane" store --workers 2
    refuses 'from 1 to' "$kvlane" store --max-clients 0
    refuses 'needs --checkpoint' "$kvlane" store --save-every 0
    refuses 'number of seconds' "$kvlane" store --checkpoint saved --save-every -1
    touch file
    expect 1 "$kvlane" store --checkpoint file/folder
    has err '^kvlane store: --checkpoint file/folder: '
}

test_a_stop_saves_and_tells_the_clients() {
    start_two_servers --checkpoint saved
    expect 0 "$visitor" put large 5M put small 100
    start_client hold large begin large 5M signal "$stop"
    start_client await never
    eventually shows '.servers == 2 and .objects.count >= 2 and .objects.bytes >= 5242980'
    kill -INT "$server" # any of its processes will do
    jobs_end_with 0 "$store" "$server"
    jobs_end_with 1 "$client"
    has log '^ECANCELED: .*the store \(host .*\) was stopped'
    start_store --checkpoint saved
    expect 0 "$visitor" check large 5M check small 100 put small 200
    stop_store
    start_two_servers --checkpoint saved
    expect 0 "$visitor" check large 5M check small 200
    kill "$store" "$server" # as a manager signals all
    jobs_end_with 0 "$store" "$server"
}

test_it_serves_on_if_it_cannot_save() {
    start_store --checkpoint saved
    expect 0 "$visitor" put a 100
    mv saved aside && touch saved
    kill "$store"
    eventually grep -q 'serving on' log
    eventually "$visitor" check a 100
    rm saved
    stop_store
    start_store --checkpoint saved
    expect 0 "$visitor" check a 100
    stop_store
}

saves() {
    grep -c 'the store has saved' log
}

has_saved() {
    (($(saves) >= $1))
}

crash_store() {
    kill -KILL "$store"
    jobs_end_with 137 "$store"
}

test_a_crash_under_writers_loses_nothing_that_was_saved() {
    local size sizes=(64 300K 5M) writers=()
    local -A least
    start_two_servers --checkpoint saved --save-every 0.01 --log info --peer-timeout 0
    expect 0 "$visitor" put a 5M
    for transport in shm tcp; do
        export KVL_STORE_TRANSPORT=$transport
        start_client hold a begin a 5M signal "$stop"
    done
    unset KVL_STORE_TRANSPORT
    for size in "${sizes[@]}"; do
        start "put-$size" "$visitor" keep-putting "$size" "$size"
        writers+=($!)
    done
    for size in "${sizes[@]}"; do
        eventually grep -qx 3 "put-$size"
        expect 137 "$visitor" follow "$size" "$size" 3 5 begin a 5M signal "$kill"
    done
    for size in "${sizes[@]}"; do
        least[$size]=$(wc -l <"put-$size")
    done
    # The pause after a save is nine times as long as the save.
    hang_limit=300 eventually has_saved $(($(saves) + 2)) # the first may have begun already
    crash_store
    jobs_end_with 1 "$server" "${writers[@]}"
    start_store --checkpoint saved
    for size in "${sizes[@]}"; do
        expect 0 "$visitor" check a 5M follow "$size" "$size" "${least[$size]}" 1
    done
    stop_store
}

test_clients_come_and_go_during_a_save() {
    touch stall
    kvlane=$stalling_kvlane start_two_servers --checkpoint saved --save-every 0.01 --max-clients 2
    expect 0 "$visitor" put a 5M
    eventually test -e stalled
    for transport in shm tcp; do
        export KVL_STORE_TRANSPORT=$transport
        expect 137 "$visitor" hold a begin a 5M signal "$kill"
        expect 0 "$visitor" put a 6M check a 6M come-and-go 3
    done
    start_client await never
    kill "$store"
    jobs_end_with 1 "$client"
    [[ ! -e saved/checkpoint-000002/manifest.json ]] || fail 'the save was over'
    rm stall
    jobs_end_with 0 "$store" "$server"
    start_store --checkpoint saved
    expect 0 "$visitor" check a 6M check visit 100
    stop_store
}

test_it_saves_once_for_a_put_or_a_deletion_and_not_for_a_get() {
    start_store --checkpoint saved --save-every 0.01 --log info
    expect 0 "$visitor" put a 100
    eventually has_saved 1
    crash_store
    start_store --checkpoint saved --save-every 0.01 --log info
    expect 1 "$visitor" check a 100 delete never
    sleep 0.2
    (($(saves) == 1)) || fail 'it saved with nothing changed'
    expect 0 "$visitor" delete a
    eventually has_saved 2
    sleep 0.2
    (($(saves) == 2)) || fail 'it saved one change twice'
    crash_store
    start_store --checkpoint saved --save-every 0 --log info
    expect 1 "$visitor" put b 100 check a 100
    has err '^ENOENT'
    sleep 0.2
    (($(saves) == 2)) || fail 'it saved though told not to'
    stop_store
}

test_a_periodic_save_that_fails_is_tried_again() {
    start_store --checkpoint saved --save-every 0.05
    mv saved aside && touch saved
    expect 0 "$visitor" put a 100
    eventually grep -q "the store couldn't save, and tries again in .*saved" log
    expect 0 "$visitor" check a 100
    rm saved
    eventually has_saved 1
    crash_store
    start_store --checkpoint saved
    expect 0 "$visitor" check a 100
    stop_store
}

test_a_second_store_cannot_have_the_same_folder() {
    start_store --checkpoint saved
    stop_store
    start_store --checkpoint saved
    expect 1 "$kvlane" store --checkpoint saved
    has err "^kvlane store: --checkpoint saved: another job saves to .*process $store on"
    stop_store
}

test_a_damaged_checkpoint_is_not_passed_over() {
    start_store --checkpoint saved
    expect 0 "$visitor" put a 100K
    stop_store
    start_store --checkpoint saved
    stop_store
    truncate --size 1000 "$(find saved/checkpoint-000003 -size +99k)"
    expect 1 "$kvlane" store --checkpoint saved
    has err '^kvlane store: --checkpoint saved: .*checkpoint-000002'
    expect 1 "$kvlane" store --checkpoint saved/checkpoint-000002 # it couldn't save there
    mv saved/checkpoint-000003 damaged
    start_store --checkpoint saved
    expect 0 "$visitor" check a 100K
    stop_store
}

test_a_store_that_has_filled_its_ulimit_can_still_save() {
    local limited=$PWD/limited number=0
    ! ldd "$kvlane" | grep -q 'lib[at]san' || skip "a sanitizer can't run under ulimit -d"
    printf '#!/bin/bash\nulimit -d 307200\nexec %q "$@"\n' "$kvlane" >"$limited"
    chmod +x "$limited"
    kvlane=$limited start_store --checkpoint saved --lanes 4
    while "$visitor" put "$number" 1536K 2>err; do
        ((++number < 200)) || fail 'it took more than its limit'
    done
    has err '^ENOMEM: .*ulimit -d is 300 MiB'
    stop_store
    kvlane=$limited start_store --checkpoint saved --lanes 4
    expect 0 "$visitor" check 0 1536K check $((number - 1)) 1536K
    stop_store
}

test_status_shows_objects_and_who_waits_for_one() {
    start_two_servers
    start_client put large 6M put small 1K hold small put small 2K await never
    eventually shows '.waits | any(.kind == "object" and .object == "never" and .seconds > 1)'
    shows '.objects | .count == 2 and .bytes == 6293504 and .held_bytes == .bytes + 1024 and
        .memory_bytes > .held_bytes' || fail 'the sums are wrong'
    shows '[.nodes[].objects | select(.) | .held_bytes] | length == 2 and min > 0 and add == 6294528' ||
        fail "the servers' parts are wrong"
    expect 0 "$kvlane" status --store "$KVL_STORE"
    has out '^The store at .*, with 1 of 127 clients and 2 servers, has run'
    has out '^It holds 2 objects of 6.002 MiB, in .* of memory, with 1 KiB of older versions'
    has out '^Worker 1 has waited .* of object "never"'
    stop_store
}

test_its_clients_are_told_when_it_dies() {
    for transport in shm tcp; do
        start_store
        : >log
        KVL_STORE_TRANSPORT=$transport start_client await never
        kill -KILL "$store"
        jobs_end_with 1 "$client"
        has log '^ECONNRESET: .*the store \(host .*, pid '"$store"'\) died'
    done
    KVL_STORE_START_TIMEOUT=0.2 expect 1 "$visitor"
    has err '^ETIMEDOUT: found no store in 0.2 s .*refused'
}

test_a_lost_server_ends_it() {
    start_two_servers
    start_client await never
    kill -KILL "$server"
    jobs_end_with 1 "$store" "$client"
    has log '^kvlane store: server 1 .* died'
    has log '^ECONNRESET: .*server 1 .* died'
}

run_tests
