#include "link/rdma/transfers.h"

enum { RESERVED_SENDS = 4 }; /* that transfers leave for frames */

/* Frames wait behind whatever is in the send queue, so transfers enter it a little at a time. */
#define SEGMENT_BYTES (256 * KiB)
#define BYTES_IN_FLIGHT (1 * MiB)

/* A port's budget. The larger is 40 us at 400 Gb/s, or four round trips of a large fabric. */
#define READ_BYTES (1 * MiB)
#define FAST_READ_BYTES (2 * MiB)
#define FAST_MEGABITS 200000
#define MIN_READ_SHARE (32 * KiB)
#define MIN_READ_SEGMENT (16 * KiB)
/* A peer is silent after a part of the time until a packet is sent again: by default 17 ms. */
#define LOOKS_PER_ACK_TIME 256
#define MIN_SILENCE (10 * MILLISECOND)

void kvi_rdma_transfers_start(struct rdma_link *link)
{
	struct read_budget *budget = &link->nic->read_budget;
	atomic_uint *port_lanes = link->link.group->port_lanes;

	if (port_lanes && !budget->lanes) {
		budget->lanes = &port_lanes[link->nic->device - link->devices->items];
		*budget->lanes += 1;
	}
	link->writes.max_in_flight = link->depth;
}

static struct ibv_sge local_sge(const struct rdma_link *link, const struct transfer *transfer,
				uint32_t bytes)
{
	if (!transfer->local)
		return (struct ibv_sge){(uintptr_t)&link->words[link->posted % link->depth], bytes,
					link->out_memory.mrs[link->link.mr_index].lkey};
	return (struct ibv_sge){(uintptr_t)transfer->local + transfer->progress, bytes,
				transfer->region->mrs[link->link.mr_index].lkey};
}

static struct transfer *first_waiting(const struct direct_queue *queue)
{
	return container_of(queue->waiting.top, struct transfer, order);
}

/* The size of the queue's next segment, or 0 if the link can't take it now. */
static uint32_t next_segment(const struct rdma_link *link, const struct direct_queue *queue,
			     size_t most, size_t window)
{
	/* A read beyond the agreed depth would stall everything behind it in the send queue. */
	if (!queue->waiting.top || kvi_rdma_free_sends(link) <= RESERVED_SENDS ||
	    queue->in_flight >= queue->max_in_flight)
		return 0;

	const struct transfer *transfer = first_waiting(queue);
	size_t bytes =
		min_u64(transfer->bytes - transfer->progress, min_u64(most, link->max_message));

	return queue->bytes_in_flight + bytes <= window ? (uint32_t)bytes : 0;
}

/* Returns the transfer, if that was its last segment. */
static struct transfer *add_segment(struct rdma_link *link, struct batch *batch,
				    struct direct_queue *queue, uint32_t bytes)
{
	struct transfer *transfer = first_waiting(queue);
	struct posted_send send = {transfer, bytes,
				   .last = bytes == transfer->bytes - transfer->progress};
	struct ibv_send_wr *wr =
		kvi_rdma_add_wr(link, batch, send, local_sge(link, transfer, bytes), true);

	wr->opcode = transfer->write ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
	wr->wr.rdma.remote_addr =
		transfer->remote.address + transfer->span.offset + transfer->progress;
	wr->wr.rdma.rkey = transfer->remote.rkey;
	transfer->progress += bytes;
	queue->in_flight++;
	queue->bytes_in_flight += bytes;
	if (!send.last)
		return NULL;
	kvi_heap_pop(&queue->waiting);
	return transfer;
}

void kvi_rdma_add_writes(struct rdma_link *link, struct batch *batch)
{
	uint32_t bytes;

	while ((bytes = next_segment(link, &link->writes, SEGMENT_BYTES, BYTES_IN_FLIGHT)) &&
	       kvi_rdma_make_room(link, batch)) {
		struct transfer *whole = add_segment(link, batch, &link->writes, bytes);

		if (whole) {
			whole->unacknowledged = true;
			link_finish_direct(&link->link, whole);
		}
	}
}

/* A worker that uses only some of the ports leaves the rest to its neighbours. */
static uint64_t count_shares(const struct rdma_link *link)
{
	const struct poll_group *group = link->link.group;
	const atomic_uint *lanes = link->nic->read_budget.lanes;
	uint64_t processes = max_u64(group->port_processes, 1);
	uint64_t ports = max_u64(link->devices->in_use, link->rdma->nic_count);

	return max_u64(group->port_roles, 1) *
	       (lanes ? processes * atomic_load_explicit(lanes, memory_order_relaxed)
		      : div_up(processes * link->rdma->nic_count, ports));
}

/* What all of the poll group's links on this one's port may have in flight. */
static size_t read_share(const struct rdma_link *link)
{
	uint64_t bytes = link->link.group->options->read_bytes;

	if (!bytes)
		bytes = link->nic->device->megabits >= FAST_MEGABITS ? FAST_READ_BYTES : READ_BYTES;
	return max_u64(bytes / count_shares(link), MIN_READ_SHARE);
}

static struct rdma_link *first_in_turn(const struct read_budget *budget)
{
	return list_first(&budget->turns, struct rdma_link, turn_node);
}

static void ask_for_turn(struct rdma_link *link)
{
	if (link->reads.waiting.top && list_empty(&link->turn_node) && !link->is_silent &&
	    !link->link.failure.status)
		list_append(&link->nic->read_budget.turns, &link->turn_node);
}

/*
 * One link gets half the share at most, so that the others go on while its
 * peer is slow. A link that can't use its turn asks again at its next completion.
 */
void kvi_rdma_add_reads(struct rdma_nic *nic, struct batch *batch)
{
	struct read_budget *budget = &nic->read_budget;

	if (list_empty(&budget->turns))
		return;

	size_t share = read_share(first_in_turn(budget));
	size_t most = clamp_u64(share / 4 / (4 * KiB) * (4 * KiB), MIN_READ_SEGMENT, SEGMENT_BYTES);
	size_t window =
		min_u64(nic->rdma->group->link_count > 1 ? share / 2 : share, BYTES_IN_FLIGHT);

	while (!list_empty(&budget->turns)) {
		struct rdma_link *link = first_in_turn(budget);
		uint32_t bytes = next_segment(link, &link->reads, most, window);

		if (bytes && budget->in_flight + bytes > share)
			return;
		list_remove(&link->turn_node);
		if (!bytes || !kvi_rdma_make_room(link, batch))
			continue;
		budget->in_flight += bytes;
		add_segment(link, batch, &link->reads, bytes);
		ask_for_turn(link);
	}
}

/* At once, so that the port stays busy while the owner works on what has arrived. */
static void post_reads(struct rdma_nic *nic)
{
	struct batch batch;

	batch.link = NULL;
	batch.count = 0;
	kvi_rdma_add_reads(nic, &batch);
	kvi_rdma_post(&batch);
}

static void set_silent(struct rdma_link *link, bool is_silent)
{
	struct read_budget *budget = &link->nic->read_budget;

	if (link->is_silent == is_silent)
		return;
	link->is_silent = is_silent;
	if (is_silent) {
		budget->in_flight -= link->reads.bytes_in_flight;
		list_remove(&link->turn_node);
	} else {
		budget->in_flight += link->reads.bytes_in_flight;
	}
}

/*
 * What a peer hasn't sent for so long isn't on its way: it is gone, or a packet was lost, and the
 * retries may take many seconds. Its link gives the bytes back, and sits out until a completion.
 */
void kvi_rdma_find_silent_links(struct rdma_nic *nic)
{
	struct read_budget *budget = &nic->read_budget;
	struct rdma *rdma = nic->rdma;

	if (list_empty(&budget->turns))
		return;

	uint64_t now = clock_now();

	if (now >= budget->next_look) {
		budget->next_look =
			now + max_u64(kvi_rdma_ack_time(nic) / LOOKS_PER_ACK_TIME, MIN_SILENCE);
		for (size_t slot = 0; slot < rdma->link_capacity; slot++) {
			struct rdma_link *link = rdma->links[slot];

			if (!link || link->nic != nic || !link->reads.in_flight)
				continue;
			set_silent(link, link->awaited_at_look == link->retired + 1);
			link->awaited_at_look = link->retired + 1;
		}
		if (!list_empty(&budget->turns))
			link_wake(&first_in_turn(budget)->link);
	}
	rdma->group->next_poll = min_u64(rdma->group->next_poll, budget->next_look);
}

void kvi_rdma_start_direct(struct link *base, struct transfer *transfer)
{
	struct rdma_link *link = rdma_of(base);

	transfer->order.priority = transfer->priority;
	transfer->order.sequence = link->arrivals++;
	kvi_heap_push(transfer->write ? &link->writes.waiting : &link->reads.waiting,
		      &transfer->order);
	ask_for_turn(link);
}

static void retire_oldest(struct rdma_link *link, bool succeeded)
{
	size_t slot = link->retired++ % link->depth;
	const struct posted_send *send = &link->sends[slot];
	struct transfer *transfer = send->transfer;

	if (!transfer) {
		link->completed = send->ring_end;
		return;
	}

	struct direct_queue *queue = transfer->write ? &link->writes : &link->reads;

	queue->in_flight--;
	queue->bytes_in_flight -= send->bytes;
	if (transfer->write) {
		if (send->last)
			link_acknowledge(&link->link, transfer);
		return;
	}
	link->nic->read_budget.in_flight -= send->bytes;
	if (!transfer->local)
		transfer->word = link->words[slot];
	if (send->last && succeeded)
		link_finish_direct(&link->link, transfer);
}

/* Once the queue pair is stopped its requests are over, whatever completions are to come. */
void kvi_rdma_halt(struct link *base)
{
	struct rdma_link *link = rdma_of(base);
	bool had_turn = !list_empty(&link->turn_node);

	list_remove(&link->turn_node);
	if (link->reads.in_flight || link->writes.in_flight) {
		kvi_rdma_qp_stop(link);
		set_silent(link, false);
		while (link->retired < link->posted)
			retire_oldest(link, false);
	} else if (!had_turn) {
		return;
	}

	if (!list_empty(&link->nic->read_budget.turns))
		link_wake(&first_in_turn(&link->nic->read_budget)->link);
}

void kvi_rdma_sends_completed(struct rdma_link *link, uint16_t sequence)
{
	uint64_t count = (uint16_t)(sequence - link->retired) + 1U;

	if (count > link->posted - link->retired) {
		kvi_link_fail(&link->link, -EIO, "the device completed a send that wasn't posted");
		return;
	}
	set_silent(link, false);
	while (count--)
		retire_oldest(link, true);
	ask_for_turn(link);
	post_reads(link->nic);
}
