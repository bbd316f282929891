#include "link/rdma/sends.h"

#include <stdarg.h>
#include <stdio.h>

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

void kvi_rdma_fail_post(struct rdma_link *link, const char *action, int cause)
{
	errno = cause;
	kvi_rdma_refused(link->nic, action, 0);
	kvi_rdma_fail(link, "%s", kvl_error());
}

void kvi_rdma_post(struct batch *batch)
{
	struct ibv_send_wr *bad_wr;
	int cause = 0;

	if (batch->count && !batch->link->link.failure.status)
		cause = ibv_post_send(batch->link->qp, batch->wrs, &bad_wr);
	if (cause)
		kvi_rdma_fail_post(batch->link, "post a send", cause);
	batch->count = 0;
}

bool kvi_rdma_make_room(struct rdma_link *link, struct batch *batch)
{
	if (batch->count == WRS_PER_POST || batch->link != link)
		kvi_rdma_post(batch);
	batch->link = link;
	return !link->link.failure.status;
}

unsigned kvi_rdma_free_sends(const struct rdma_link *link)
{
	return link->depth - (unsigned)(link->posted - link->retired);
}

struct ibv_send_wr *kvi_rdma_add_wr(struct rdma_link *link, struct batch *batch,
				    struct posted_send send, struct ibv_sge sge, bool signalled)
{
	kvi_rdma_make_room(link, batch);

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
