#!/bin/bash
# Plants a bug in a copy of one of the library's files, links the cases with that copy, and expects
# the stand-in to expose it for the stated reason. When the library changes so that a bug no longer
# applies, its test fails: plant it afresh.
set -uo pipefail
# shellcheck source=tests/tools/tap.sh
source "${SOURCE_DIR:?}/tests/tools/tap.sh"
# shellcheck source=tests/tools/plant.sh
source "$SOURCE_DIR/tests/tools/plant.sh"

read -ra compiler <<<"${COMPILER:?}"
read -ra libraries <<<"$(pkg-config --libs cmocka hwloc libibverbs librdmacm libsodium jansson)"

# plant FILE OLD NEW [OLD NEW]...
plant() {
    write_planted "$@"
    # The copy comes first, so the linker leaves the archive's own version out.
    expect 0 "${compiler[@]}" -std=c11 -D_GNU_SOURCE -w -I"$SOURCE_DIR/include" \
        -I"$SOURCE_DIR/lib" -o cases planted.c -Wl,--strip-debug \
        -Wl,--whole-archive "${CASES_ARCHIVE:?}" -Wl,--no-whole-archive "${LIBRARY_ARCHIVE:?}" \
        "${libraries[@]}" -lm -ldl -pthread
}

# caught CASE REASON. Timing isn't seeded, so a bug may take a few seeds to show.
caught() {
    local seed
    for seed in {1..100}; do
        CUDA_STAND_IN_SEED=$seed ./cases shm "$1" >out 2>err || ! grep -qE -- "$2" out || return 0
    done
    fail "no seed failed with: $2"
}

readonly copier=device/copier.c wrong='element [0-9]+ of [0-9]+ is'

test_a_copy_with_no_bug_passes() {
    plant $copier
    expect 0 ./cases shm a_source_is_read
}

test_the_callers_stream_is_not_waited_for() {
    plant $copier 'query(copier, job->event)' CU_OK
    caught a_source_is_read "$wrong"
}

test_a_copy_counts_as_done_when_it_is_queued() {
    plant $copier 'query(copier, part->event)' CU_OK
    caught a_source_is_read "$wrong"
}

test_a_lane_reads_past_the_mark() {
    plant engine/engine.c 'at->missing > rest' false
    caught overlap "$wrong"
}

test_a_reducer_does_not_wait_for_its_own_input() {
    plant collective/reducer.c '!reducer->from_device ||' 'true ||'
    caught overlap "$wrong"
}

test_the_cpu_gathers_rows_from_the_device() {
    plant worker/device.c 'args->src = op->stage->block.start;' ';'
    caught ops_on_rows 'signal 11|Segmentation'
}

test_a_failed_op_leaves_its_copies_in_flight() {
    plant $copier 'job->in_flight || job->is_queried' false
    caught a_failed_job 'copies_in_flight is [1-9]'
}

test_staging_is_not_pinned() {
    plant worker/buffer.c 'kvi_stager_pin(buffers->stager, region)' 0
    caught a_source_is_read "isn't pinned"
}

test_staging_is_pinned_for_one_device_only() {
    plant device/stage.c CU_PIN_PORTABLE 0
    caught two_devices "isn't pinned for this context"
}

test_the_fence_maps_a_region_again_while_it_is_pinned() {
    plant worker/buffer.c 'kvi_stager_unpin(buffers->stager, region);' \
        'kvi_region_unshare(region); kvi_stager_unpin(buffers->stager, region);'
    caught a_failed_job 'mapped again, while it was pinned'
}

test_the_copier_has_no_context() {
    plant $copier 'current->gpu == gpu' true
    caught a_source_is_read 'on a thread with no context'
}

test_the_programs_capture_is_spoiled() {
    plant device/cuda.c '= CU_CAPTURE_RELAXED' '= 0'
    caught a_capturing_stream 'spoils the capture'
}

test_a_capturing_stream_is_taken() {
    plant $copier '!result && !captures' '!result'
    caught a_capturing_stream 'recorded into a graph'
}

test_events_are_leaked() {
    plant device/stage.c 'cuda->cuEventDestroy_v2(stage->job.event);' ''
    caught a_failed_job 'after.events'
}

run_tests
