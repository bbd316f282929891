#!/bin/bash
# Plants a bug in a copy of one of the library's files, links the workload with that copy, and
# expects the model to catch it for the stated reason. When the library changes so that a bug no
# longer applies, its test fails: plant it afresh.
set -uo pipefail
# shellcheck source=tests/tools/tap.sh
source "${SOURCE_DIR:?}/tests/tools/tap.sh"
# shellcheck source=tests/tools/plant.sh
source "$SOURCE_DIR/tests/tools/plant.sh"

read -ra compiler <<<"${COMPILER:?}"
read -ra libraries <<<"$(pkg-config --libs cmocka hwloc libsodium jansson) -lm -pthread"

# plant FILE OLD NEW [OLD NEW]...: each OLD must be in lib/FILE exactly once.
plant() {
    write_planted "$@"
    # The copy comes first, so the linker leaves the archive's own version out.
    expect 0 "${compiler[@]}" -std=c11 -D_GNU_SOURCE -w -I"$SOURCE_DIR/include" \
        -I"$SOURCE_DIR/lib" -o workload planted.c \
        -Wl,--strip-debug,--wrap=kvi_link_accept,--wrap=kvi_memlock_limit \
        -Wl,--wrap=kvi_rdma_load_verbs,--wrap=kvi_rdma_load_cm \
        -Wl,--whole-archive "${WORKLOAD_ARCHIVE:?}" "${ROUNDS_ARCHIVE:?}" -Wl,--no-whole-archive \
        "${LIBRARY_ARCHIVE:?}" "${libraries[@]}"
}

# caught REASON [TEST]. Timing isn't seeded, so a bug may take a few seeds to show. Multiples of 4
# have no mishap; $first_seed is one that suits the bug.
caught() {
    local seed started=$SECONDS
    for seed in $(seq "${first_seed:-4}" 4 4000); do
        if ! VERBS_MODEL_SEED=$seed ./workload rdma "${2:-seeded}" >out 2>err; then
            grep -qE -- "$1" out && return
        fi
        ((SECONDS < started + 5 * hang_limit)) || break
    done
    fail "no seed up to $seed failed with: $1"
}

readonly queue=link/rdma/queue.c nic=link/rdma/nic.c connect=link/rdma/connect.c
readonly sends=link/rdma/sends.c transfers=link/rdma/transfers.c
readonly qp=link/rdma/qp.c address=link/rdma/address.c
readonly dropped='having failed.*RETRY_EXC_ERR'
readonly unreachable="$dropped|having failed.*Invalid argument"

test_a_copy_with_no_bug_passes() {
    plant $queue
    VERBS_MODEL_SEED=4 expect 0 ./workload rdma seeded
    has out 'outcome: right'
}

test_frames_are_never_signalled_by_count() {
    plant $sends 'link->posted - link->last_signal >= link->depth / 4' false
    caught 'send queue is full of unsignalled requests'
}

test_a_send_slot_is_counted_free_from_the_last_signal_on() {
    plant $sends '(unsigned)(link->posted - link->retired)' \
        '(unsigned)(link->posted - link->last_signal)'
    caught 'send queue of [0-9]+ overflows'
}

test_the_ring_is_reused_on_the_peers_credit_alone() {
    plant $queue 'min_u64(link->credited, link->completed)' 'link->credited'
    caught 'source of a write changed before its completion'
    caught 'source of a write changed before its completion' collectives
}

test_an_empty_write_is_thought_to_use_no_receive() {
    plant $queue 'link->receives_missing++' 'link->receives_missing += wc->byte_len > 0'
    caught 'receiver not ready'
}

test_credit_is_returned_before_the_receives_are_replaced() {
    plant $queue 'replace_receives(link); /* before' '/* before' \
        $'}\n\tkvi_rdma_post(&batch);' '} kvi_rdma_post(&batch); replace_receives(link);'
    caught 'receiver not ready'
}

# plant_hasty_reads CONDITION: such reads are reported as finished as soon as they are posted.
plant_hasty_reads() {
    plant $transfers 'enum { RESERVED' 'static struct transfer stand_in; enum { RESERVED' \
        'if (!send.last)' "if (send.last && !transfer->write && $1) {
            stand_in.local = transfer->local;
            link->sends[(link->posted - 1) % link->depth] =
                (struct posted_send){.transfer = &stand_in, .bytes = bytes};
            list_append(&link->link.group->finished, &transfer->node);
        } if (!send.last)"
}

test_a_lane_sums_a_push_before_its_read_has_completed() {
    plant_hasty_reads 'link->link.at_lane'
    caught 'key ".*": byte [0-9]+ of [0-9]+ is'
}

# Completions come in order, so only a card that fetches two reads out of order shows this.
test_a_pull_reads_the_version_without_waiting_for_the_value() {
    plant_hasty_reads '!link->link.at_lane && transfer->local'
    first_seed=8 caught 'element [0-9]+ of [0-9]+ is' torn
}

test_a_bounce_buffer_is_written_before_the_worker_has_drained_it() {
    plant link/bounce.c '% BOUNCE_UNITS] = transfer->room;' \
        '% BOUNCE_UNITS] = transfer->room, kvi_bounce_give(bounce, transfer->room);'
    caught 'key ".*": byte [0-9]+ of [0-9]+ is'
}

test_an_object_that_is_being_read_is_not_pinned() {
    plant server/object_data.c 'call->blob, true)' 'call->blob, false)'
    first_seed=8 caught 'is torn|stamp.bytes|ACCESS_ERR' managed_rows
}

test_a_reader_releases_an_object_before_its_read_has_completed() {
    plant_hasty_reads '!link->link.at_lane'
    caught 'is torn|stamp.bytes' managed_rows
}

test_transfers_ignore_the_largest_message() {
    plant $transfers 'min_u64(most, link->max_message)' most
    caught 'beyond max_msg_sz'
}

test_the_inline_limit_is_taken_for_granted() {
    plant $queue 'bytes <= link->max_inline' 'bytes <= 256'
    caught "can't go inline"
}

test_an_empty_write_has_an_empty_part() {
    plant $sends '.num_sge = sge.length > 0' '.num_sge = 1'
    caught 'a part of 0 bytes'
}

test_a_write_names_its_source_by_the_rkey() {
    plant $transfers 'transfer->region->mrs[link->link.mr_index].lkey' \
        'transfer->region->mrs[link->link.mr_index].rkey'
    caught "is no live region's lkey"
}

test_completion_flags_are_compared_and_not_masked() {
    plant $queue 'wc->opcode != IBV_WC_RECV_RDMA_WITH_IMM' \
        'link->link.proven && wc->wc_flags != IBV_WC_WITH_IMM'
    caught 'broke the rules of credit'
}

test_the_completion_queue_has_no_room_for_a_flush() {
    plant $nic '2 * (uint64_t)queue_depth * (poll_group_most_links(group) + 1)' queue_depth
    caught 'would overrun a completion queue'
}

test_completion_events_are_left_unacknowledged() {
    plant $nic 'ibv_ack_cq_events(nic->cq, nic->unacknowledged);' ''
    caught 'ibv_destroy_cq would block for ever'
}

test_the_target_of_a_read_is_not_writable() {
    plant $nic '? IBV_ACCESS_LOCAL_WRITE :' \
        '&& access & REGION_REMOTE_WRITE ? IBV_ACCESS_LOCAL_WRITE :'
    caught 'lacks the access LOCAL_WRITE'
}

test_the_protection_domain_is_never_freed() {
    plant $nic 'ibv_dealloc_pd(nic->pd)' 0
    caught 'ibv_close_device on a device context that is still in use'
}

test_the_device_is_never_closed() {
    plant $nic 'ibv_close_device(nic->verbs)' 0
    caught 'leaks [0-9]+ of the kind "device context"'
}

test_the_queue_is_not_polled_after_arming() {
    plant base/reactor.c '!run_pollers(reactor)' true
    caught "didn't poll again"
}

test_the_peers_read_depth_is_ignored() {
    plant $qp 'min_u64(own->reads_sent, peer->reads_served)' 'own->reads_sent'
    caught 'the responder serves only'
}

test_the_traffic_class_is_not_passed_on() {
    plant $qp 'address.grh.traffic_class = path->traffic_class;' ''
    caught 'the lossless one is'
}

test_the_gid_is_taken_to_be_at_index_0() {
    plant $qp '(uint8_t)link->gid_index' 0
    caught "$unreachable"
}

test_the_gid_is_of_any_version_of_roce() {
    plant $address 'roce_version_of(entry) == version' true
    caught "$unreachable"
}

test_the_partition_is_taken_to_be_at_index_0() {
    plant $qp '(uint16_t)index' 0
    caught "$dropped" from_the_path
}

test_the_paths_service_level_is_ignored() {
    plant $connect 'path->service_level = record->sl;' ''
    caught "$dropped" from_the_path
}

test_the_worker_keeps_its_own_mtu() {
    plant $connect 'link->own.path.mtu = answer->path.mtu;' ''
    caught "$dropped"
}

test_the_worker_sends_no_grh_to_a_lane_that_requires_one() {
    plant $connect 'link->own.path.global |= answer->path.global;' ''
    caught "$dropped" grh
}

test_packets_for_another_subnet_go_to_the_peers_own_lid() {
    plant $connect 'kvi_rdma_qp_connect(link, lid)' 'kvi_rdma_qp_connect(link, link->peer.lid)'
    caught "$dropped" crosses_subnets
}

test_the_two_psns_are_mixed_up() {
    plant $qp '.rq_psn = peer->psn' '.rq_psn = own->psn'
    caught "$dropped"
}

test_only_the_worker_sets_the_ece_options() {
    plant $qp '*has_ece ? ibv_set_ece(link->qp, &ece) : 0' \
        '*has_ece && !link->link.at_lane ? ibv_set_ece(link->qp, &ece) : 0'
    caught 'the two ends have the ECE options' ece_options
}

test_broadcoms_cards_send_inline() {
    plant $qp 'nic->limits.vendor_id == BROADCOM' false
    caught '^not ok' broadcom
}

test_an_old_kernel_is_not_prepared_for_fork() {
    plant link/rdma/devices.c 'ibv_fork_init();' ';'
    caught 'before ibv_fork_init'
}

run_tests
