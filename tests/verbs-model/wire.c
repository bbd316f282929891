/*
 * The card carries out work requests, each in a few pieces, in any order and at any time that the
 * rules allow. Requests start in order, and complete in order. A read waits for earlier writes, and
 * holds up only a fenced request, or a read beyond the agreed depth. Writes land in order, but for
 * those to a region with relaxed ordering: only a completion waits for them.
 */
#include <sys/uio.h>

#include "fabric.h"

#define LOST_ACK_TIME (3 * MILLISECOND)
#define LONGEST_STALL (10 * MILLISECOND)
enum { MAX_PIECES = 4, WHOLE_READ_BYTES = 8, COPY_BYTES = 256 * KiB };

static bool is_read(const struct send *send)
{
	return send->opcode == IBV_WR_RDMA_READ;
}

static bool is_unready(const struct qp *qp)
{
	return !qp->is_gone && qp->state < IBV_QPS_RTR;
}

/* Every field that the rules leave undefined is noise, and a failure's opcode is the wrong one. */
static struct completion completion_of(struct qp *qp, bool is_receive, uint64_t number,
				       enum ibv_wc_status status)
{
	struct completion completion = {.qp = qp, .is_receive = is_receive, .number = number};

	completion.wc = (struct ibv_wc){
		.wr_id = is_receive ? qp->receive_ids[number % qp->cap.max_recv_wr]
				    : send_at(qp, number)->wr_id,
		.status = status,
		.opcode = is_receive ? IBV_WC_RDMA_WRITE : IBV_WC_RECV_RDMA_WITH_IMM,
		.byte_len = (uint32_t)draw(UINT32_MAX),
		.imm_data = (uint32_t)draw(UINT32_MAX),
		.qp_num = qp->verbs.qp_num,
		.src_qp = (uint32_t)draw(UINT32_MAX),
		.wc_flags = (unsigned)draw(UINT8_MAX),
	};
	return completion;
}

static void flush(struct qp *qp)
{
	struct cq *cq = cq_of(qp->verbs.send_cq);

	while (qp->sends_completed < qp->sends_posted) {
		struct completion failed =
			completion_of(qp, false, qp->sends_completed++, qp->first_error);

		add_completion(cq, &failed);
		qp->first_error = IBV_WC_WR_FLUSH_ERR;
	}
	while (qp->receives_taken < qp->receives_posted) {
		struct completion failed =
			completion_of(qp, true, qp->receives_taken++, IBV_WC_WR_FLUSH_ERR);

		add_completion(cq, &failed);
	}
}

void break_queue_pair(struct qp *qp, enum ibv_wc_status status)
{
	qp->state = IBV_QPS_ERR;
	qp->first_error = status;
	flush(qp);
}

/* Its queue pairs fail, and since nothing more is added to it, only events say so. */
static void break_cq(struct cq *cq, bool with_events)
{
	cq->broken = true;
	list_for_each(struct qp, qp, &fabric->queue_pairs, node) {
		if (qp->verbs.send_cq != &cq->verbs)
			continue;
		break_queue_pair(qp, IBV_WC_WR_FLUSH_ERR);
		if (with_events)
			raise_async_event(IBV_EVENT_QP_FATAL, &qp->object);
	}
}

static void break_device(const struct port *port)
{
	port->device->dead = true;
	list_for_each(struct qp, qp, &fabric->queue_pairs, node)
		if (device_of(qp) == port->device)
			break_cq(cq_of(qp->verbs.send_cq), false);
	raise_device_event(port, IBV_EVENT_DEVICE_FATAL);
}

static void suffer_faults(struct qp *sender)
{
	bool at_peer = fabric->profile.fault_hits_acceptor ? !sender->is_acceptor : one_in(2);
	struct qp *qp = at_peer && can_receive(sender->peer) ? sender->peer : sender;

	if (one_in(512)) /* nothing that a connection should mind */
		raise_device_event(qp->port,
				   one_in(2) ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_SM_CHANGE);
	if (strikes(FAULT_CUT_CABLE)) {
		qp->is_cut = qp->peer->is_cut = true;
		raise_device_event(qp->port, IBV_EVENT_PORT_ERR);
	} else if (strikes(FAULT_BAD_COMPLETION)) {
		break_queue_pair(sender, IBV_WC_GENERAL_ERR);
	} else if (strikes(FAULT_QP_FATAL)) {
		break_queue_pair(qp, IBV_WC_WR_FLUSH_ERR);
		raise_async_event(IBV_EVENT_QP_FATAL, &qp->object);
	} else if (strikes(FAULT_CQ_ERR)) {
		raise_async_event(IBV_EVENT_CQ_ERR, &cq_of(qp->verbs.send_cq)->object);
		break_cq(cq_of(qp->verbs.send_cq), true);
	} else if (strikes(FAULT_DEVICE_FATAL)) {
		break_device(qp->port);
	} else if (strikes(FAULT_DEVICE_REMOVAL)) {
		break_device(qp->port);
		list_for_each(struct endpoint, endpoint, &fabric->endpoints, node)
			if (endpoint->port && endpoint->port->device == device_of(qp))
				raise_cm_event(endpoint, RDMA_CM_EVENT_DEVICE_REMOVAL, 0, 0);
	}
}

/* False if the process has ended. */
static bool reach_memory(const struct qp *qp, uint64_t address, void *data, size_t bytes,
			 bool write)
{
	const struct iovec here = {data, bytes}, there = {(void *)(uintptr_t)address, bytes};
	pid_t pid = qp->object.host->pid;
	ssize_t moved = write ? process_vm_writev(pid, &here, 1, &there, 1, 0)
			      : process_vm_readv(pid, &here, 1, &there, 1, 0);

	if (moved < 0 && errno == ESRCH)
		return false;
	REQUIRE(moved >= 0 || errno == EFAULT, "the model needs process_vm_readv, which says: %s",
		strerror(errno));
	REQUIRE(moved == (ssize_t)bytes, "memory was unmapped while it was registered");
	return true;
}

static bool move_bytes(const struct qp *qp, const struct send *send, size_t offset, size_t bytes)
{
	static char carried[COPY_BYTES];
	uint64_t local = send->local.addr + offset, remote = send->remote_address + offset;

	if (is_read(send))
		return reach_memory(qp->peer, remote, carried, bytes, false) &&
		       reach_memory(qp, local, carried, bytes, true);
	if (send->inline_copy)
		return reach_memory(qp->peer, remote, send->inline_copy + offset, bytes, true);
	return reach_memory(qp, local, carried, bytes, false) &&
	       reach_memory(qp->peer, remote, carried, bytes, true);
}

/* What the two ends must have agreed on. */
static void check_terms(const struct qp *qp, const struct send *send)
{
	const struct ibv_qp_attr *own = &qp->attributes, *peer = &qp->peer->attributes;

	REQUIRE(own->max_rd_atomic <= peer->max_dest_rd_atomic,
		"a queue pair may start %u reads, and the responder serves only %u",
		own->max_rd_atomic, peer->max_dest_rd_atomic);
	REQUIRE(peer->qp_access_flags &
			(is_read(send) ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE),
		"the peer's queue pair doesn't allow remote %s",
		is_read(send) ? "reads" : "writes");
	REQUIRE(qp->ece_options == qp->peer->ece_options,
		"the two ends have the ECE options %#x and %#x", qp->ece_options,
		qp->peer->ece_options);
}

static void arrive(struct qp *qp, const struct send *send)
{
	struct qp *peer = qp->peer;

	check_terms(qp, send);
	qp->gives_up_at = 0;
	if (!peer->has_heard && peer->state == IBV_QPS_RTR)
		raise_async_event(IBV_EVENT_COMM_EST, &peer->object);
	peer->has_heard = true;
}

static void move_a_piece(struct qp *qp, struct send *send)
{
	uint64_t length = send->local.length;
	unsigned piece;

	check_mr(qp->peer, send->rkey, true, send->remote_address, length,
		 is_read(send) ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
	do
		piece = (unsigned)draw(send->pieces);
	while (!(send->unmoved >> piece & 1));
	send->unmoved &= ~(1U << piece);

	uint64_t end = length * (piece + 1) / send->pieces;

	for (uint64_t at = length * piece / send->pieces; at < end && !qp->is_cut; at += COPY_BYTES)
		qp->is_cut = !move_bytes(qp, send, at, min_u64(end - at, COPY_BYTES));
}

static void use_up_receive(struct qp *qp, const struct send *send)
{
	REQUIRE(qp->receives_taken < qp->receives_posted, "receiver not ready: it has no receive");

	struct completion arrival = completion_of(qp, true, qp->receives_taken++, IBV_WC_SUCCESS);

	arrival.wc.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
	arrival.wc.byte_len = send->local.length;
	arrival.wc.imm_data = send->immediate;
	arrival.wc.wc_flags = IBV_WC_WITH_IMM | (one_in(2) ? IBV_WC_GRH : 0);
	add_completion(cq_of(qp->verbs.recv_cq), &arrival);
}

static bool has_open_write_before(const struct qp *qp, uint64_t number)
{
	for (uint64_t earlier = qp->sends_completed; earlier < number; earlier++)
		if (!send_at(qp, earlier)->finished && !is_read(send_at(qp, earlier)))
			return true;
	return false;
}

static void count_bytes(const struct port *port, uint64_t bytes)
{
	fabric->counters.port_bytes[planned_machine(port)][port->index] += bytes;
}

static void finish(struct qp *qp, uint64_t number)
{
	struct send *send = send_at(qp, number);
	bool overtook_read = false;

	for (uint64_t earlier = qp->sends_completed; earlier < number; earlier++)
		overtook_read |= !send_at(qp, earlier)->finished && is_read(send_at(qp, earlier));
	send->finished = true;
	count_bytes(qp->port, send->local.length);
	count_bytes(qp->peer->port, send->local.length);
	record_connection_end(qp);
	if (is_read(send)) {
		qp->reads_open--;
		fabric->counters.read_bytes += send->local.length;
		fabric->counters.reads_out_of_order += overtook_read;
		return;
	}
	qp->writes_open--;
	qp->strict_writes_open -= !send->is_relaxed;
	fabric->counters.writes_before_reads += overtook_read;
	fabric->counters.writes_out_of_order += has_open_write_before(qp, number);
	if (send->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		use_up_receive(qp->peer, send);
}

/* A word that is read behind a value may well be meant to vouch for it. */
static void let_a_word_overtake(const struct qp *qp, uint64_t number, uint64_t now)
{
	for (uint64_t earlier = qp->sends_completed; earlier < number; earlier++) {
		struct send *send = send_at(qp, earlier);

		if (is_read(send) && !send->finished && one_in(2))
			send->due = max_u64(send->due, now + draw(LONGEST_STALL));
	}
}

static void see_new_sends(struct qp *qp, uint64_t now)
{
	for (; qp->sends_seen < qp->sends_posted; qp->sends_seen++) {
		struct send *send = send_at(qp, qp->sends_seen);

		send->due = now + draw_delay();
		send->is_relaxed = send->local.length && key_is_relaxed(send->rkey);
		send->pieces = min_u64(send->local.length, one_in(2) ? 1 : 1 + draw(MAX_PIECES));
		if (is_read(send) && send->local.length <= WHOLE_READ_BYTES) {
			send->pieces = send->local.length > 0;
			let_a_word_overtake(qp, qp->sends_seen, now);
		}
		send->unmoved = (1U << send->pieces) - 1;
	}
}

static bool can_start(const struct qp *qp, const struct send *send)
{
	if (send->flags & IBV_SEND_FENCE && qp->reads_open)
		return false;
	if (is_read(send))
		return !qp->writes_open && qp->reads_open < qp->attributes.max_rd_atomic;
	return send->is_relaxed || !qp->strict_writes_open;
}

static void start_sends(struct qp *qp)
{
	while (qp->state == IBV_QPS_RTS && qp->sends_started < qp->sends_seen &&
	       can_start(qp, send_at(qp, qp->sends_started))) {
		const struct send *send = send_at(qp, qp->sends_started++);

		if (is_read(send)) {
			qp->reads_open++;
		} else {
			qp->writes_open++;
			qp->strict_writes_open += !send->is_relaxed;
		}
		qp->peer->is_acceptor = !qp->is_acceptor; /* the connector sends first */
		fabric->counters.requests++;
		fabric->counters.early_packets += is_unready(qp->peer);
		suffer_faults(qp);
	}
}

static void complete_sends(struct qp *qp, uint64_t now)
{
	while (qp->sends_completed < qp->sends_started) {
		const struct send *send = send_at(qp, qp->sends_completed);

		if (!send->finished || completion_due(qp, send) > now)
			return;

		struct completion done =
			completion_of(qp, false, qp->sends_completed++, IBV_WC_SUCCESS);

		done.wc.opcode = is_read(send) ? IBV_WC_RDMA_READ : IBV_WC_RDMA_WRITE;
		if (is_read(send))
			done.wc.byte_len = send->local.length;
		if (send->flags & IBV_SEND_SIGNALED)
			add_completion(cq_of(qp->verbs.send_cq), &done);
	}
}

/* An immediate makes a completion, which tells that all earlier writes have landed. */
static bool has_a_step(const struct qp *qp, uint64_t number)
{
	const struct send *send = send_at(qp, number);

	return !send->finished && (send->unmoved || send->opcode != IBV_WR_RDMA_WRITE_WITH_IMM ||
				   !has_open_write_before(qp, number));
}

/* Of the requests whose data isn't all there, the one that is due first. */
static uint64_t most_urgent(const struct qp *qp)
{
	uint64_t best = NEVER;

	for (uint64_t number = qp->sends_completed; number < qp->sends_started; number++)
		if (has_a_step(qp, number) &&
		    (best == NEVER || send_at(qp, number)->due <= send_at(qp, best)->due))
			best = number;
	return best;
}

/* Pauses between pieces add up, so they are rare. A lost acknowledgement holds up many requests. */
static uint64_t draw_pause(const struct send *send)
{
	if (!send->finished)
		return one_in(4) ? draw_delay() : 0;
	return one_in(64) ? draw(LOST_ACK_TIME) : draw_delay();
}

/* A request that is dropped holds up all that follow. */
static bool is_through(const struct qp *qp)
{
	uint64_t largest = 0;

	if (qp->state != IBV_QPS_RTS || qp->is_cut || !can_receive(qp->peer))
		return false;
	for (uint64_t number = qp->sends_completed; number < qp->sends_started; number++)
		largest = max_u64(largest, send_at(qp, number)->local.length);
	return path_carries(qp, largest);
}

/* A peer that may yet become ready gets as long as a card would give it. */
static uint64_t patience(const struct qp *qp)
{
	if (!is_unready(qp->peer))
		return fabric->profile.retry_ms * MILLISECOND;
	return (UINT64_C(4096) << qp->attributes.timeout) * (qp->attributes.retry_cnt + 1U);
}

/* What was under way may have taken effect, in whole or in part. */
static uint64_t retry(struct qp *qp, uint64_t now)
{
	if (qp->state != IBV_QPS_RTS || qp->sends_completed == qp->sends_seen)
		return NEVER;
	if (!qp->gives_up_at)
		qp->gives_up_at = now + patience(qp);
	if (now < qp->gives_up_at)
		return qp->gives_up_at;
	fabric->counters.timeouts++;
	break_queue_pair(qp, IBV_WC_RETRY_EXC_ERR);
	return NEVER;
}

uint64_t advance_queue_pair(struct qp *qp, uint64_t now)
{
	uint64_t next = NEVER;

	if (qp->state == IBV_QPS_ERR)
		flush(qp);
	if (qp->state != IBV_QPS_RTS)
		return NEVER;
	see_new_sends(qp, now);
	if (qp->sends_completed == qp->sends_seen)
		return NEVER;
	for (start_sends(qp); is_through(qp); start_sends(qp)) {
		uint64_t number = most_urgent(qp);
		struct send *send = send_at(qp, number);

		if (number == NEVER || send->due > now) {
			next = number == NEVER ? NEVER : send->due;
			break;
		}
		arrive(qp, send);
		if (send->unmoved)
			move_a_piece(qp, send);
		else
			finish(qp, number);
		send->due = now + draw_pause(send);
	}
	if (!is_through(qp))
		return retry(qp, now);
	complete_sends(qp, now);
	if (qp->sends_completed < qp->sends_started && send_at(qp, qp->sends_completed)->finished)
		next = min_u64(next, completion_due(qp, send_at(qp, qp->sends_completed)));
	return next;
}
