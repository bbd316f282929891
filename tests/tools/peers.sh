#!/bin/bash
# The comparison with peers. Usage: peers.sh COMPARE KVLANE_BENCH
# The commands in single quotes are for the mock to expand.
# shellcheck disable=SC2016
set -u
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/tap.sh"
compare=$(realpath "$1") bench=$(realpath "$2")

# row_is ID JQ_CONDITION
row_is() {
    jq -es --arg id "$1" "map(select(.id == \$id)) | length == 1 and (.[0] | $2)" out >/dev/null ||
        fail "$1 isn't: $2"
}

# mock_bench COMMANDS: makes ./mock, whose `result` prints the fields given as a verified result.
mock_bench() {
    printf '%s\n' '#!/bin/bash' 'result() { echo "{\"verified\": true, $*}"; }' \
        '[[ $* != "sum --size 64 "* ]] || { result \"commit\": \"c0ffee\"; exit; }' "$1" >mock
    chmod +x mock
}

measures() {
    local id
    expect 0 "$compare" --bench "$bench" --quick --json "$@"
    for id; do
        row_is "$id" '.ours > 0 and .theirs > 0 and .ratio_low == .ratio_high and .met == null'
    done
}

test_kvlane_beside_itself_and_a_bare_read() {
    measures sum-bf16 straggler-shm plain-tcp keys-shm
}

test_objects_beside_pulls_and_fewer_objects() {
    measures objects-shm-pull-alloc objects-tcp-pull-plain objects-shm-million-{get,new}
}

test_redis() {
    type -P redis-server redis-check-rdb | grep -q . || skip 'needs redis-tools'
    unshare --map-root-user --net true || skip "this user can't make a network namespace"
    measures objects-tcp-redis-4k-{get,put}-{alone,batch}
    has out '"Redis": "[0-9]'
}

test_one_run_serves_each_op_among_a_million_objects() {
    mock_bench 'echo >>calls; [[ $* == *"--objects 1000000 "* ]] && get=3 new=9 || get=2 new=3
        line() { result "\"op\": \"$1\", \"size\": 64, \"batch\": $2, \"op_us\": $3"; }
        line get 1 50; line get 64 $get; line new 64 $new'
    expect 1 "$compare" --bench ./mock --passes 2 --json objects-shm-million
    row_is objects-shm-million-get '[.ours, .theirs, .met, .passes] == [3, 2, true, 2]'
    row_is objects-shm-million-new '[.ours, .theirs, .met] == [9, 3, false]'
    row_is objects-shm-million-put '.failed and (.skipped | test("no time"))'
    (($(wc -l <calls) == 4)) || fail 'not one run for each side and pass'
}

test_bare_writes() {
    measures writes-64m writes-1m
}

test_open_mpi() {
    { type -P mpicc && mpirun --version | grep -E "Open ?(MPI|RTE)"; } ||
        skip 'needs openmpi-bin and libopenmpi-dev'
    expect 0 "$compare" --bench "$bench" --quick --json --intel-mpi absent --mpich absent mpi-shm-4k
    row_is mpi-shm-4k '.ours > 0 and .theirs == .peers["Open MPI"] and .rounds >= 5 and .peer_rounds >= 5'
    row_is mpi-shm-4k '.peer_settings | test("^Open MPI, .*btl=vader.*Not installed: Intel MPI, MPICH$")'
    has out '"kind": "versions", "Open MPI": "[0-9]'
}

test_the_fastest_style_and_the_fastest_mpi_are_compared() {
    local mpi python
    python=$(python3 -c 'import sys; print(sys.executable)')
    mkdir -p tools intel/bin mpich/bin
    printf '#!/bin/sh\n' >tools/cc
    # The launchers print a time for each style among their arguments. Intel MPI gains by a choice.
    for mpi in intel:'${I_MPI_ADJUST_ALLREDUCE:+-30}' mpich:-20; do
        printf '%s\n' '#!/bin/bash' "time=\$((60 ${mpi#*:}))" 'for word; do
            [[ $word != *blocking* && $word != batch* ]] ||
                echo "{\"style\": \"$word\", \"rounds\": 7, \"median_us\": $((time + ${#word} - 5))}"
        done' >"${mpi%%:*}/bin/mpiexec"
    done
    chmod +x tools/cc ./*/bin/mpiexec
    mock_bench '[[ $* == *"style batch"* ]] || result "\"style\": \"blocking\", \"rounds\": 9, \"median_us\": 10"
        [[ $* == *"style blocking"* ]] || result "\"style\": \"batch\", \"rounds\": 9, \"median_us\": 12"'
    local flags=(--bench ./mock --intel-mpi intel --mpich mpich --passes 3 --json)
    expect 0 env PATH="$PWD/tools" "$python" "$compare" "${flags[@]}" mpi-shm-4k
    row_is mpi-shm-4k '[.ours, .theirs, .ratio, .met, .style, .rounds, .peer_rounds] ==
        [10, 30, 3, true, "blocking", 27, 21] and .peers == {"Intel MPI": 30, "MPICH": 40}'
    row_is mpi-shm-4k '.peer_settings | test("^Intel MPI, batch: .*ALLREDUCE=12")'

    jq 'del(.ratio_low)' out >damaged.json
    mv out saved.json
    refuses 'the row mpi-shm-4k is damaged' "$compare" --from damaged.json
    expect 0 "$compare" --from saved.json --markdown
    has out '^. shm . all-reduce of 256 x 4 KiB .* 10.00 us . Intel MPI 30.00 us, MPICH 40.00 us . 3.00 .* 1.5 .$'

    # These launchers send nothing.
    expect 1 env PATH="$PWD/tools" "$python" "$compare" "${flags[@]}" mpi-tcp-64m
    row_is mpi-tcp-64m '.skipped | test("Intel MPI didn.t send its data by TCP")'
}

test_iperf3() {
    type -P iperf3 >/dev/null || skip 'needs iperf3'
    measures tcp-64m
}

# The mock gives up if an address is left to its default, or it can see a network beyond loopback.
test_mooncake_is_tuned_and_kept_to_a_private_network() {
    local packages=env/lib/python3/site-packages
    unshare --map-root-user --net true || skip "this user can't make a network namespace"
    mkdir -p "$packages"/{mooncake,mooncake_transfer_engine_non_cuda-9.9.dist-info}
    cat >"$packages/mooncake/transfer_engine_bench" <<'END'
#!/bin/bash
[[ $(readlink /proc/self/ns/net) != "$OUTER_NETWORK" && $MC_TCP_BIND_ADDRESS == 127.0.0.1 ]] || exit 1
for flag in metadata_server=P2PHANDSHAKE {local_server_name,segment_id}=127.0.0.1; do
    [[ $* == *-$flag* ]] || exit 1
done
case $* in
*mode=target*) echo 'listening on 127.0.0.1:15000; DRAM is used' && exec sleep 60 ;;
*threads=2*) exit 1 ;;
*operation=write*:15000*) echo 'throughput 4.00 KB/s' >&2 ;;
*:15000*) echo 'throughput 2.00 KB/s' >&2 ;;
esac
END
    chmod +x "$packages/mooncake/transfer_engine_bench"
    mock_bench '[[ $(readlink /proc/self/ns/net) != "$OUTER_NETWORK" ]] &&
        result \"median_us\": 100, \"bytes_per_second\": 6000'
    OUTER_NETWORK=$(readlink /proc/self/ns/net) expect 0 "$compare" --bench ./mock --mooncake env \
        --passes 1 --json --device absent tcp-mooncake-1m rdma-mooncake-1m
    row_is tcp-mooncake-1m '[.theirs, .ratio, .met] == [4000, 1.5, true]'
    row_is tcp-mooncake-1m '.peer_settings | test("operation=write threads=1")'
    row_is rdma-mooncake-1m '.skipped | test("runs only in a guest")'
    has out '"Mooncake": "9.9"'
}

test_mooncakes_store_gets_its_best_call_and_the_best_settings_that_work() {
    local packages=env/lib/python3/site-packages
    unshare --map-root-user --net true || skip "this user can't make a network namespace"
    mkdir -p env/bin "$packages"/{mooncake,mooncake_transfer_engine_non_cuda-9.9.dist-info}
    printf '#!/bin/sh\necho admin server started\nexec sleep 60\n' >"$packages/mooncake/mooncake_master"
    cat >env/bin/python <<'END'
#!/bin/bash
[[ $(readlink /proc/self/ns/net) != "$OUTER_NETWORK" ]] || exit 1
[[ $* == *--seconds* ]] || { echo holding; exec sleep 60; }
[[ ! $MC_TCP_PROTO$ALL_FAIL ]] || { echo wrong data >&2; exit 1; }
for time in $((MC_TCP_LANES_PER_PEER ? 20 : 30)) 90; do
    echo "{\"op\": \"put\", \"size\": 4096, \"batch\": 1, \"op_us\": $time}"
done
END
    chmod +x env/bin/python "$packages/mooncake/mooncake_master"
    mock_bench 'result \"op\": \"put\", \"size\": 4096, \"batch\": 1, \"op_us\": 10'
    local id=objects-tcp-mooncake-4k-put-alone flags=(--bench ./mock --mooncake env --passes 2 --json)
    OUTER_NETWORK=$(readlink /proc/self/ns/net) expect 0 "$compare" "${flags[@]}" $id
    row_is $id '[.ours, .theirs, .ratio] == [10, 20, 2] and (.peer_settings | test("PER_PEER=1"))'
    ALL_FAIL=1 expect 1 "$compare" "${flags[@]}" $id
    row_is $id '.failed and (.skipped | test("wrong data"))'
}

test_a_ratio_is_speed_over_speed_for_the_same_work() {
    mock_bench 'case $* in
        sum*) echo >>calls; result "\"bytes_per_second\": $(($(wc -l <calls) ** 2)), \"read_bytes_per_second\": 8" ;;
        *"--keys 2560"*) result \"median_us\": 500 ;;
        *"-n 20"*) result \"median_us\": 4000 ;;
        *--straggle*) result \"median_us\": 5200 ;;
        *) result \"median_us\": 100 ;;
    esac'
    expect 0 "$compare" --bench ./mock --passes 3 --json --label new sum-f32 keys-shm workers-shm straggler-shm
    row_is sum-f32 '[.label, .commit] == ["new", "c0ffee"]'
    row_is sum-f32 '[.ratio_low, .ratio, .ratio_high, .met, .passes] == [0.125, 0.5, 1.125, false, 3]'
    row_is keys-shm '[.ours, .theirs, .ratio, .met] == [50, 100, 2, true]'
    row_is workers-shm '[.ours, .ratio, .met] == [400, 0.25, false]'
    row_is straggler-shm '[.ours, .ratio, .target] == [200, 0.5, null]'
    expect 0 "$compare" --bench ./mock --passes 1 workers-shm
    has out '^workers-shm +400.00 us +100.00 us +0.25 .* MISSED$'
}

test_what_communication_adds_is_the_difference_within_a_turn() {
    cat >python <<'END'
#!/bin/bash
steps() { echo "{\"method\": \"$1\", \"turns_ms\": [$2], \"weights_from_gloo\": $3, \"torch\": \"2\"}"; }
steps ddp-silent '100, 300, 200' null
steps gloo '180, 380, 900' 0
steps ddp '120, 320, 210' "$DISTANCE"
steps fsdp-silent '100, 100, 100' null
steps fsdp-gloo '102, 102, 102' 0
steps fsdp '99, 99, 99' 0
END
    chmod +x python
    local flags=(--bench "$bench" --torch-python ./python --passes 1 --json training-added)
    DISTANCE=0 expect 0 "$compare" "${flags[@]}"
    row_is training-added-ddp '[.ours, .theirs, .ratio, .met] == [20000, 80000, 4, true]'
    row_is training-added-fsdp '[.ours, .theirs, .ratio, .met] == [1000, 2000, 2, false]'
    DISTANCE=0.5 expect 1 "$compare" "${flags[@]}"
    row_is training-added-ddp '.skipped | test("a weight under ddp is 0.5 from")'
}

test_fbgemm_is_compared_by_turns_and_a_wrong_row_fails() {
    cat >python <<'END'
#!/bin/bash
side() { echo "{\"side\": \"$1\", \"turns_us\": [$2], \"settings\": \"$3\", \"distance\": 0, \"fbgemm\": \"1\"}"; }
[[ $* != *"--ids uniform"* ]] || { echo 'rows differ' >&2; exit 1; }
side kvlane '400, 500, 900' lanes=2
side fbgemm '200, 250, 300' threads=2
END
    chmod +x python
    expect 1 "$compare" --bench "$bench" --fbgemm-python ./python --json fbgemm-{zipf,uniform}-16
    row_is fbgemm-zipf-16 '[.ours, .theirs, .ratio, .met] == [500, 250, 0.5, false]'
    row_is fbgemm-zipf-16 '.peer_settings == "threads=2; kvlane has lanes=2"'
    row_is fbgemm-uniform-16 '.failed and (.skipped | test("rows differ"))'
}

test_a_missing_peer_is_skipped_with_its_package() {
    local python
    python=$(python3 -c 'import sys; print(sys.executable)')
    expect 0 env PATH="$PWD" "$python" "$compare" --bench "$bench" --json mpi tcp objects-tcp-{redis,moon} \
        --intel-mpi absent --mpich absent --mooncake absent
    row_is tcp-mooncake-1m '.skipped | test("environment mooncake")'
    row_is objects-tcp-mooncake-1m-get-alone '.skipped | test("environment mooncake")'
    row_is objects-tcp-redis-4k-put-batch '.skipped | test("install redis-tools")'
    row_is mpi-shm-64m '.skipped | test("install openmpi-bin.*environment intel-mpi.*environment mpich")'
    row_is tcp-64m '.skipped | test("install iperf3")'
    row_is tcp-pingpong '.skipped | test("install sockperf")'
}

test_a_failure_costs_one_row_and_the_exit_status() {
    mock_bench '[[ $* != *tcp* ]] && result \"median_us\": 1 || { echo wrong data >&2; exit 1; }'
    expect 1 "$compare" --bench ./mock --quick --json plain keys-shm
    row_is plain-tcp '.failed and (.skipped | test("exited with 1: wrong data"))'
    row_is keys-shm '.ratio == 10'
}

test_children_get_no_settings_and_end_with_it() {
    mock_bench 'env >variables; echo $$ >pid; exec sleep 60'
    KVLANE_SPIN_US=0 WORLD_SIZE=2 "$compare" --bench ./mock plain-shm >out 2>err &
    eventually test -s pid
    kill $!
    wait $!
    [[ ! -e /proc/$(<pid) ]] || fail 'its child lives on'
    lacks variables '^(KVLANE_|WORLD_SIZE)'
}

test_bad_arguments() {
    refuses "no row's id starts with 'pigeon'.* mpi-shm-64m" "$compare" --bench "$bench" pigeon
    refuses 'from 1 to 999' "$compare" --bench "$bench" --passes 0
    refuses "can't run ./absent" "$compare" --bench ./absent
    refuses "can't read absent.json" "$compare" --from absent.json
    refuses "line 1 isn't JSON" "$compare" --from "$compare"
}

run_tests
