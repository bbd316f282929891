/* Queue pairs of exactly the depth asked for, and the rules for what is posted to them. */
#include <unistd.h>

#include "fabric.h"

enum { SEND_BYTES = 64, RECEIVE_BYTES = 16, DOORBELL_BYTES = 4096, MAX_STALL_US = 2000 };

static intptr_t add_queue_pair(void *subject)
{
	struct qp *qp = subject;

	list_append(&fabric->queue_pairs, &qp->node);
	return 0;
}

static void promise_entries(struct ibv_cq *verbs, int entries)
{
	struct cq *cq = cq_of(verbs);

	object_check(&cq->object, "making or destroying a queue pair");
	cq->object.users += entries > 0 ? 1 : -1;
	cq->promised += entries;
	REQUIRE(cq->promised <= verbs->cqe,
		"a flush of %d requests would overrun a completion queue of %d entries",
		cq->promised, verbs->cqe);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	const struct ibv_qp_init_attr *wanted = qp_init_attr;
	const struct ibv_qp_cap cap = wanted->cap;

	if (wanted->qp_type != IBV_QPT_RC || wanted->srq || !cap.max_send_wr || !cap.max_recv_wr ||
	    wanted->send_cq != wanted->recv_cq)
		UNMODELLED("any queue pair but RC, with one completion queue");
	object_check(&pd_of(pd)->object, __func__);
	REQUIRE(pd->context == wanted->send_cq->context,
		"a queue pair's domain and completion queue are not of one context");
	if (device_refuses(pd->context, FAULT_CREATE_QP))
		return NULL;
	if (cap.max_inline_data > context_of(pd->context)->device->max_inline ||
	    cap.max_send_sge > 1 || cap.max_recv_sge > 1 ||
	    max_u64(cap.max_send_wr, cap.max_recv_wr) > MAX_QUEUE_ENTRIES) {
		errno = EINVAL;
		return NULL;
	}

	struct qp *qp = object_new(this_host(), QP, sizeof(*qp));

	if (!lock_memory(&qp->object, cap.max_send_wr * (SEND_BYTES + cap.max_inline_data) +
					      cap.max_recv_wr * RECEIVE_BYTES + DOORBELL_BYTES)) {
		object_end(&qp->object);
		return NULL;
	}
	qp->verbs = (struct ibv_qp){pd->context,
				    wanted->qp_context,
				    pd,
				    wanted->send_cq,
				    wanted->recv_cq,
				    .qp_num = (uint32_t)((char *)qp - (char *)fabric) / CACHE_LINE,
				    .qp_type = IBV_QPT_RC};
	pthread_mutex_init(&qp->verbs.mutex, NULL);
	qp->cap = cap;
	qp->signals_all = wanted->sq_sig_all;
	qp->sends = fabric_alloc(cap.max_send_wr * sizeof(*qp->sends));
	qp->inline_room = fabric_alloc((size_t)cap.max_send_wr * cap.max_inline_data);
	qp->receive_ids = fabric_alloc(cap.max_recv_wr * sizeof(*qp->receive_ids));
	pd_of(pd)->object.users++;
	promise_entries(wanted->send_cq, (int)(cap.max_send_wr + cap.max_recv_wr));
	on_card(add_queue_pair, qp);
	return &qp->verbs;
}

static intptr_t remove_queue_pair(void *subject)
{
	struct qp *qp = subject;

	qp->state = IBV_QPS_RESET;
	qp->is_gone = true;
	list_remove(&qp->node);
	drop_events(&context_of(qp->verbs.context)->async, &qp->object);
	if (fabric->profile.purges)
		purge_completions(cq_of(qp->verbs.send_cq), qp);
	return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	struct qp *own = qp_of(qp);

	object_check(&own->object, __func__);
	pthread_mutex_lock(&own->verbs.send_cq->mutex);
	on_card(remove_queue_pair, own);
	pthread_mutex_unlock(&own->verbs.send_cq->mutex);
	object_check_unused(&own->object, __func__);
	promise_entries(own->verbs.send_cq, -(int)(own->cap.max_send_wr + own->cap.max_recv_wr));
	pd_of(own->verbs.pd)->object.users--;
	object_end(&own->object);
	return release_status();
}

static bool reads_source_late(const struct send *send)
{
	return send->opcode != IBV_WR_RDMA_READ && send->local.length && !send->inline_copy;
}

static uint64_t hash_source(const struct send *send)
{
	const char *source = (const char *)(uintptr_t)send->local.addr;
	uint64_t sum = 0, sum_of_sums = 0, word;
	size_t at = 0;

	for (; at + sizeof(word) <= send->local.length; at += sizeof(word)) {
		memcpy(&word, source + at, sizeof(word));
		sum_of_sums += sum += word;
	}
	word = 0;
	memcpy(&word, source + at, send->local.length - at);
	return next_random(&sum_of_sums) + sum + word;
}

static void check_request(const struct qp *qp, const struct ibv_send_wr *request,
			  const struct ibv_sge *local)
{
	bool is_read = request->opcode == IBV_WR_RDMA_READ;

	if (!is_read && request->opcode != IBV_WR_RDMA_WRITE &&
	    request->opcode != IBV_WR_RDMA_WRITE_WITH_IMM)
		UNMODELLED("requests other than reads and writes");
	REQUIRE(qp->state == IBV_QPS_RTS || qp->state == IBV_QPS_ERR,
		"a send is posted before RTS");
	REQUIRE((unsigned)request->num_sge <= qp->cap.max_send_sge, "a request has %d parts",
		request->num_sge);
	REQUIRE(local->length || !request->num_sge, "a part of 0 bytes, which can mean 2 GiB");
	REQUIRE(local->length <= fabric->profile.max_message,
		"a message of %u bytes is beyond max_msg_sz, %u", local->length,
		fabric->profile.max_message);
	REQUIRE(!is_read || qp->attributes.max_rd_atomic || qp->state == IBV_QPS_ERR,
		"a read with a max_rd_atomic of 0 would wait for ever");
	if (request->send_flags & IBV_SEND_INLINE)
		REQUIRE(!is_read && local->length <= qp->cap.max_inline_data,
			"%u bytes can't go inline: the limit is %u, and only for writes",
			local->length, qp->cap.max_inline_data);
	else if (local->length)
		check_mr(qp, local->lkey, false, local->addr, local->length,
			 is_read ? IBV_ACCESS_LOCAL_WRITE : 0);
}

static void take_slots(struct qp *qp, const struct send *send)
{
	uint64_t used = qp->sends_posted + 1 - qp->sends_freed;

	REQUIRE(used <= qp->cap.max_send_wr, "a send queue of %u overflows", qp->cap.max_send_wr);
	if (send->flags & IBV_SEND_SIGNALED)
		qp->last_signalled = qp->sends_posted + 1;
	REQUIRE(qp->sends_posted + 1 - qp->last_signalled < qp->cap.max_send_wr,
		"a send queue is full of unsignalled requests, so no slot will ever come free");

	/* The request may arrive at once, however late this card happens to be. */
	if (send->opcode == IBV_WR_RDMA_WRITE_WITH_IMM && qp->state == IBV_QPS_RTS)
		REQUIRE(++qp->peer_receives_used <= qp->peer->receives_posted ||
				!can_receive(qp->peer),
			"receiver not ready: a write with immediate is ahead of the peer's "
			"receives");
}

static void add_send(struct qp *qp, const struct ibv_send_wr *request)
{
	struct send send = {
		.wr_id = request->wr_id,
		.opcode = request->opcode,
		.flags = request->send_flags | (qp->signals_all ? IBV_SEND_SIGNALED : 0),
		.local = request->num_sge ? request->sg_list[0] : (struct ibv_sge){0},
		.remote_address = request->wr.rdma.remote_addr,
		.rkey = request->wr.rdma.rkey,
		.immediate = request->imm_data,
	};

	check_request(qp, request, &send.local);
	take_slots(qp, &send);
	if (send.flags & IBV_SEND_INLINE && send.local.length) {
		send.inline_copy = qp->inline_room +
				   qp->sends_posted % qp->cap.max_send_wr * qp->cap.max_inline_data;
		memcpy(send.inline_copy, (void *)(uintptr_t)send.local.addr, send.local.length);
		fabric->counters.inline_sends++;
		if (qp->object.host->plan->vendor == BROADCOM)
			send.inline_copy[draw(send.local.length)] ^= 0x55;
	}
	if (reads_source_late(&send))
		send.source_hash = hash_source(&send);
	gauge_posted(qp, &send);
	*send_at(qp, qp->sends_posted) = send;
	qp->sends_posted++;
}

/* After a failure, the requests before the refused one stay posted. */
int post_send(struct ibv_qp *verbs, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
	object_check(&qp_of(verbs)->object, "ibv_post_send");
	pthread_mutex_lock(&verbs->mutex);
	for (; request && !strikes(FAULT_POST_SEND); request = request->next)
		add_send(qp_of(verbs), request);
	pthread_mutex_unlock(&verbs->mutex);

	int cause = request ? errno : 0;

	*refused = request;
	ring_card();
	if (one_in(64)) /* the thread loses its CPU, and the peer gets far ahead */
		usleep(draw(MAX_STALL_US));
	errno = 0; /* only the result has the cause */
	return cause;
}

int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
	struct qp *qp = qp_of(verbs);

	object_check(&qp->object, "ibv_post_recv");
	REQUIRE(qp->state != IBV_QPS_RESET, "a receive is posted before INIT");
	pthread_mutex_lock(&verbs->mutex);
	for (; request && !strikes(FAULT_POST_RECV); request = request->next) {
		REQUIRE(qp->receives_posted - qp->receives_freed < qp->cap.max_recv_wr,
			"a receive queue of %u overflows", qp->cap.max_recv_wr);
		qp->receive_ids[qp->receives_posted % qp->cap.max_recv_wr] = request->wr_id;
		qp->receives_posted++;
	}
	pthread_mutex_unlock(&verbs->mutex);

	int cause = request ? errno : 0;

	*refused = request;
	errno = 0;
	return cause;
}

void free_slots(const struct completion *completion)
{
	struct qp *qp = completion->qp;

	if (completion->is_receive) {
		qp->receives_freed = completion->number + 1;
		gauge_polled(qp, NULL);
		return;
	}
	for (; qp->sends_freed <= completion->number; qp->sends_freed++) {
		const struct send *send = send_at(qp, qp->sends_freed);

		gauge_polled(qp, send);
		if (qp->state == IBV_QPS_RTS && reads_source_late(send) &&
		    key_is_alive(send->local.lkey))
			REQUIRE(hash_source(send) == send->source_hash,
				"the source of a write changed before its completion was polled");
	}
}
