/*
 * A queue pair's frames and credits, and what its polls and flushes do.
 *
 * Frames go by WRITE with immediate, as many as there are in one request. The receive completion
 * is the only sign that they have arrived; memory is never polled. The immediate returns credits.
 *
 * A write of frames spends ring bytes and one of the peer's receives. With no traffic to ride on,
 * credits go alone, in an empty write, once a quarter of the ring or half of the receives is owed.
 * The peer can't spend them before it has taken that write and replaced its receive, so at most
 * 4 + 2 such writes are ever outstanding. That many receives are kept back for them, and a
 * receiver is therefore never "not ready".
 */
#include <arpa/inet.h>

#include "link/rdma/transfers.h"

enum {
	RESERVED_RECEIVES = 6,
	/* The immediate: receives in the high bits, and ring bytes / 8 in the low ones. */
	RING_CREDIT_BITS = 20,
};
_Static_assert(MAX_RING_BYTES / FRAME_ALIGNMENT < 1 << RING_CREDIT_BITS, "a ring's credit fits");
_Static_assert(MAX_QUEUE_DEPTH < 1 << (32 - RING_CREDIT_BITS), "the receives' credit fits");

static unsigned data_slots(const struct rdma_link *link)
{
	return link->depth - RESERVED_RECEIVES;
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
			kvi_rdma_fail_post(link, "post a receive", cause);
	}
}

int kvi_rdma_queue_start(struct rdma_link *link)
{
	kvi_rdma_transfers_start(link);
	link->slots = data_slots(link);
	link->receives_missing = link->depth;
	replace_receives(link);
	return kvi_failure_raise(&link->link.failure);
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
	struct ibv_send_wr *wr = kvi_rdma_add_wr(link, batch, (struct posted_send){.ring_end = end},
						 sge, end - link->signalled >= link->out.size / 4);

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

	while (link->sent < out->position && link->slots && kvi_rdma_free_sends(link)) {
		uint64_t end = min_u64(out->position, round_up(link->sent + 1, out->size));
		bool wraps = out->last_wrap && out->last_wrap >= link->sent && out->last_wrap < end;
		uint64_t last_byte = wraps ? out->last_wrap + sizeof(struct frame) : end;

		link->slots--;
		add_ring_write(link, batch, (uint32_t)(last_byte - link->sent), end);
	}
	if (kvi_rdma_free_sends(link) && (link->in.position - link->returned >= link->in.size / 4 ||
					  2 * link->slots_owed >= data_slots(link)))
		add_ring_write(link, batch, 0, link->sent);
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
	kvi_rdma_add_reads(link->nic, &batch);
	if (link->writes.waiting.top) {
		kvi_rdma_add_writes(link, &batch);
		if (link->sent < link->out.position) /* the orders to drain what those wrote */
			add_frames(link, &batch);
	}
	kvi_rdma_post(&batch);
}

void *kvi_rdma_reserve(struct link *base, size_t bytes)
{
	struct rdma_link *link = rdma_of(base);

	if (!link->may_send)
		return NULL;
	return kvi_ring_reserve(&link->out, min_u64(link->credited, link->completed), bytes);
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
	/* A lane learns from the first frame that the worker's queue pair is connected. */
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
		kvi_rdma_sends_completed(link, id.sequence);
	link_wake(&link->link);
}
