/* A queue pair's send queue. It is counted in software, since devices differ in when slots free. */
#pragma once

#include "link/rdma/internal.h"

enum { WRS_PER_POST = 16 };

/* Requests for one link, to be posted in one call. */
struct batch {
	struct rdma_link *link;
	struct ibv_send_wr wrs[WRS_PER_POST];
	struct ibv_sge sges[WRS_PER_POST];
	unsigned count;
};

static inline uint64_t make_wr_id(const struct rdma_link *link, bool is_receive, uint64_t sequence)
{
	return (union wr_id){.slot = link->slot,
			     .generation = link->generation,
			     .is_receive = is_receive,
			     .sequence = (uint16_t)sequence}
		.bits;
}

unsigned kvi_rdma_free_sends(const struct rdma_link *link);
/* For one more request of this link. False if the link has failed. */
bool kvi_rdma_make_room(struct rdma_link *link, struct batch *batch);
/* Takes a slot of the send queue, of which one must be free. */
struct ibv_send_wr *kvi_rdma_add_wr(struct rdma_link *link, struct batch *batch,
				    struct posted_send send, struct ibv_sge sge, bool signalled);
void kvi_rdma_post(struct batch *batch);
void kvi_rdma_fail_post(struct rdma_link *link, const char *action, int cause);
