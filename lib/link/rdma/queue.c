/*
 * The data path of a queue pair.
 *
 * Frames go by WRITE with immediate, as many as there are in one request. The receive completion
 * is the only sign that they have arrived; memory is never polled. The immediate returns credits.
 *
 * A write of frames spends ring bytes and one of the peer's receives. With no traffic to ride on,
 * credits go alone, in an empty write, once a quarter of the ring or half of the receives is owed.
 * The peer can't spend them before it has taken that write and replaced its receive, so at most
 * 4 + 2 such writes are ever outstanding. That many receives are kept back for them, and a
 * receiver is therefore never "not ready".
 *
 * A frame that is posted behind a WRITE needn't wait for its completion: the frame's receive
 * completion shows that the WRITE's data is there too, even with relaxed ordering. If the WRITE's
 * acknowledgement is lost, the peer knows the packets that are sent again for duplicates, and
 * touches no memory. So only their source must be kept.
 *
 * Many peers can answer READs at once, each at the rate of the one port that they all send to. So
 * the links of a port take turns, a segment each, under one budget of bytes in flight.
 */
#include <arpa/inet.h>
#include <stdarg.h>
#include <stdio.h>

#include "link/rdma/internal.h"

enum {
	RESERVED_RECEIVES = 6,
	RESERVED_SENDS = 4, /* that transfers leave for frames */
	WRS_PER_POST = 16,
	/* The immediate: receives in the high bits, and ring bytes / 8 in the low ones. */
	RING_CREDIT_BITS = 20,
};
_Static_assert(MAX_RING_BYTES / FRAME_ALIGNMENT < 1 << RING_CREDIT_BITS, "a ring's credit fits");
_Static_assert(MAX_QUEUE_DEPTH < 1 << (32 - RING_CREDIT_BITS), "the receives' credit fits");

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

/* Requests for one link, to be posted in one call. */
struct batch {
	struct rdma_link *link;
	struct ibv_send_wr wrs[WRS_PER_POST];
	struct ibv_sge sges[WRS_PER_POST];
	unsigned count;
};

static uint64_t make_wr_id(const struct rdma_link *link, bool is_receive, uint64_t sequence)
{
	return (union wr_id){.slot = link->slot,
			     .generation = link->generation,
			     .is_receive = is_receive,
			     .sequence = (uint16_t)sequence}
		.bits;
}

static unsigned data_slots(const struct rdma_link *link)
{
	return link->depth - RESERVED_RECEIVES;
}

void kvi_rdma_fail(struct rdma_link *link, const char *format, ...)
{
	struct link *base = &link->link;
	char cause[ERROR_MAX];
	va_list args;

	if (base->failure.status)
		return;
	va_start(args, format);
	vsnprintf(cause, sizeof(cause), format, args);
	va_end(args);
	/* The worker may be waiting for the probe's echo, and would until its deadline. */
	if (base->at_lane && !link->retired) {
		kvi_log(base->group->logger, LOG_WARN, "gives up a new RDMA link: %s", cause);
		shutdown(base->socket, SHUT_WR);
	}
	kvi_link_fail(base, -ECONNRESET, "%s", cause);
}

static void fail_post(struct rdma_link *link, const char *action, int cause)
{
	errno = cause;
	kvi_rdma_refused(link->nic, action, 0);
	kvi_rdma_fail(link, "%s", kvl_error());
}

/* They need no buffer: a write with immediate only uses one up. */
static void replace_receives(struct rdma_link *link)
{
	while (link->receives_missing && !link->link.failure.status) {
		struct ibv_recv_wr wrs[WRS_PER_POST], *bad_wr;
		unsigned count = min_u64(link->receives_missing, WRS_PER_POST);

		for (unsigned i = 0; i < count; i++)
			wrs[i] = (struct ibv_recv_wr){
				.wr_id = make_wr_id(link, true, 0),
				.next = i + 1 < count ? &wrs[i + 1] : NULL,
			};
		link->receives_missing -= count;

		int cause = ibv_post_recv(link->qp, wrs, &bad_wr);

		if (cause)
			fail_post(link, "post a receive", cause);
	}
}

int kvi_rdma_queue_start(struct rdma_link *link)
{
	struct read_budget *budget = &link->nic->read_budget;
	atomic_uint *port_lanes = link->link.group->port_lanes;

	if (port_lanes && !budget->lanes) {
		budget->lanes = &port_lanes[link->nic->device - link->devices->items];
		*budget->lanes += 1;
	}
	link->slots = data_slots(link);
	link->receives_missing = link->depth;
	link->writes.max_in_flight = link->depth;
	replace_receives(link);
	return kvi_failure_raise(&link->link.failure);
}

static void post(struct batch *batch)
{
	struct ibv_send_wr *bad_wr;
	int cause = 0;

	if (batch->count && !batch->link->link.failure.status)
		cause = ibv_post_send(batch->link->qp, batch->wrs, &bad_wr);
	if (cause)
		fail_post(batch->link, "post a send", cause);
	batch->count = 0;
}

/* For one more request of this link. False if the link has failed. */
static bool make_room(struct rdma_link *link, struct batch *batch)
{
	if (batch->count == WRS_PER_POST || batch->link != link)
		post(batch);
	batch->link = link;
	return !link->link.failure.status;
}

static unsigned free_sends(const struct rdma_link *link)
{
	return link->depth - (unsigned)(link->posted - link->retired);
}

/* Takes a slot of the send queue, of which one must be free. */
static struct ibv_send_wr *add_wr(struct rdma_link *link, struct batch *batch,
				  struct posted_send send, struct ibv_sge sge, bool signalled)
{
	make_room(link, batch);

	struct ibv_send_wr *wr = &batch->wrs[batch->count];

	/* Slots come back only with a later completion, so the queue must not fill without one. */
	signalled |= link->posted - link->last_signal >= link->depth / 4;
	signalled |= !link->posted; /* which shows that the probe got through */
	batch->sges[batch->count] = sge;
	*wr = (struct ibv_send_wr){
		.wr_id = make_wr_id(link, false, link->posted),
		.sg_list = &batch->sges[batch->count],
		.num_sge = sge.length > 0, /* some devices take a length of 0 for 2 GiB */
		.send_flags = signalled ? IBV_SEND_SIGNALED : 0,
	};
	if (batch->count++)
		wr[-1].next = wr;
	link->sends[link->posted++ % link->depth] = send;
	if (signalled) {
		link->last_signal = link->posted;
		link->signalled = link->sent;
	}
	return wr;
}

static uint32_t take_credits(struct rdma_link *link)
{
	uint32_t ring_credit = (uint32_t)(link->in.position - link->returned) / FRAME_ALIGNMENT;
	uint32_t immediate = link->slots_owed << RING_CREDIT_BITS | ring_credit;

	link->returned = link->in.position;
	link->slots_owed = 0;
	return htonl(immediate);
}

/* Writes `bytes` from the position `sent`, which then becomes `end`. */
static void add_ring_write(struct rdma_link *link, struct batch *batch, uint32_t bytes,
			   uint64_t end)
{
	uint32_t offset = ring_offset(&link->out, link->sent);
	struct ibv_sge sge = {(uintptr_t)link->out.base + offset, bytes,
			      link->out_memory.mrs[link->link.mr_index].lkey};

	link->sent = end;

	/* Our copy of the ring is free again only after a completion, so ask for one in time. */
	struct ibv_send_wr *wr = add_wr(link, batch, (struct posted_send){.ring_end = end}, sge,
					end - link->signalled >= link->out.size / 4);

	wr->opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
	wr->imm_data = take_credits(link);
	wr->wr.rdma.remote_addr = link->peer_ring.address + offset;
	wr->wr.rdma.rkey = link->peer_ring.rkey;
	if (bytes && bytes <= link->max_inline)
		wr->send_flags |= IBV_SEND_INLINE;
}

static void add_frames(struct rdma_link *link, struct batch *batch)
{
	const struct ring *out = &link->out;

	while (link->sent < out->position && link->slots && free_sends(link)) {
		uint64_t end = min_u64(out->position, round_up(link->sent + 1, out->size));
		bool wraps = out->last_wrap && out->last_wrap >= link->sent && out->last_wrap < end;
		uint64_t last_byte = wraps ? out->last_wrap + sizeof(struct frame) : end;

		link->slots--;
		add_ring_write(link, batch, (uint32_t)(last_byte - link->sent), end);
	}
	if (free_sends(link) && (link->in.position - link->returned >= link->in.size / 4 ||
				 2 * link->slots_owed >= data_slots(link)))
		add_ring_write(link, batch, 0, link->sent);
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
	if (!queue->waiting.top || free_sends(link) <= RESERVED_SENDS ||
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
	struct ibv_send_wr *wr = add_wr(link, batch, send, local_sge(link, transfer, bytes), true);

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

static void add_writes(struct rdma_link *link, struct batch *batch)
{
	uint32_t bytes;

	while ((bytes = next_segment(link, &link->writes, SEGMENT_BYTES, BYTES_IN_FLIGHT)) &&
	       make_room(link, batch)) {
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
 * For any of the NIC's links. One gets half the share at most, so that the others go on while its
 * peer is slow. A link that can't use its turn asks again at its next completion.
 */
static void add_reads(struct rdma_nic *nic, struct batch *batch)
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
		if (!bytes || !make_room(link, batch))
			continue;
		budget->in_flight += bytes;
		add_segment(link, batch, &link->reads, bytes);
		ask_for_turn(link);
	}
}

void kvi_rdma_flush(struct link *base)
{
	struct rdma_link *link = rdma_of(base);
	struct batch batch;

	if (!link->may_send)
		return;
	replace_receives(link); /* before any credit is returned or spent */
	kvi_stream_copy_out(base);
	batch.link = link;
	batch.count = 0;
	add_frames(link, &batch);
	add_reads(link->nic, &batch);
	if (link->writes.waiting.top) {
		add_writes(link, &batch);
		if (link->sent < link->out.position) /* the orders to drain what those wrote */
			add_frames(link, &batch);
	}
	post(&batch);
}

/* At once, so that the port stays busy while the owner works on what has arrived. */
static void post_reads(struct rdma_nic *nic)
{
	struct batch batch;

	batch.link = NULL;
	batch.count = 0;
	add_reads(nic, &batch);
	post(&batch);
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

void *kvi_rdma_reserve(struct link *base, size_t bytes)
{
	struct rdma_link *link = rdma_of(base);

	if (!link->may_send)
		return NULL;
	return kvi_ring_reserve(&link->out, min_u64(link->credited, link->completed), bytes);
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

/* Sends complete in order, so one completion speaks for the unsignalled ones before it. */
static void sends_completed(struct rdma_link *link, uint16_t sequence)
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

static void frames_arrived(struct rdma_link *link, const struct ibv_wc *wc)
{
	uint32_t immediate = ntohl(wc->imm_data);
	uint64_t written = link->in.position + wc->byte_len;

	link->receives_missing++;
	link->slots_owed += wc->byte_len > 0;
	link->slots += immediate >> RING_CREDIT_BITS;
	link->credited += (uint64_t)(immediate & ((1U << RING_CREDIT_BITS) - 1)) * FRAME_ALIGNMENT;
	if (wc->opcode != IBV_WC_RECV_RDMA_WITH_IMM || link->slots > data_slots(link) ||
	    link->slots_owed > data_slots(link) || link->credited > link->sent ||
	    written - link->returned > link->in.size)
		kvi_link_fail(&link->link, -EPROTO, "it broke the rules of credit");
	/* Data can overtake the news that the connection is established. */
	link->may_send = true;
	while (link->in.position < written && !link->link.failure.status)
		ring_deliver(&link->in, &link->link, written);
}

static struct phrase failure_hint(const struct rdma_link *link, enum ibv_wc_status status)
{
	struct phrase hint = {""};

	if (status == IBV_WC_RETRY_EXC_ERR || status == IBV_WC_WR_FLUSH_ERR)
		kvi_text_append(hint.text, sizeof(hint.text), " (%s)",
				status == IBV_WC_RETRY_EXC_ERR
					? kvi_rdma_loss_hint(link)
					: "the connection had already failed");
	return hint;
}

void kvi_rdma_complete(struct rdma *rdma, const struct ibv_wc *wc)
{
	union wr_id id = {.bits = wc->wr_id};
	struct rdma_link *link = id.slot < rdma->link_capacity ? rdma->links[id.slot] : NULL;

	if (!link || link->generation != id.generation || link->link.failure.status)
		return;
	if (wc->status != IBV_WC_SUCCESS)
		kvi_rdma_fail(link, "an RDMA %s failed: %s, vendor code %#x%s",
			      id.is_receive ? "receive" : "request", ibv_wc_status_str(wc->status),
			      wc->vendor_err, failure_hint(link, wc->status).text);
	else if (id.is_receive)
		frames_arrived(link, wc);
	else
		sends_completed(link, id.sequence);
	link_wake(&link->link);
}
