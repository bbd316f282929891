/*
 * An op, from its turn on its key to its end.
 *
 * Ops on one key go one at a time, which keeps their order over stripes, chunks and one-sided
 * reads, and bounds what a lane must park. The exception is an inline op on an async key: a lane
 * applies it on arrival, so the next may follow at once.
 */
#include <stdio.h>

#include "worker/state.h"

static void record_failure(struct outcome *outcome, int status, const char *message)
{
	if (status && !outcome->status)
		*outcome = (struct outcome){status, strdup(message)};
}

const char *kvi_outcome_message(const struct outcome *outcome)
{
	if (!outcome->status)
		return "";
	return outcome->message ? outcome->message
				: "the op failed, with no memory left to say why";
}

bool kvi_op_add_pieces(struct worker *worker, struct op *op)
{
	struct kvl_key *key = op->args.key;
	const struct span range = {op->args.offset, op->args.bytes};
	bool everywhere = key->stripe_count == 1 || spec_initialises(&key->spec, op->args.kind);
	size_t first = everywhere ? 0 : range.offset / key->stripe_bytes;
	size_t end = everywhere ? key->stripe_count
				: div_up(range.offset + range.bytes, key->stripe_bytes);

	for (size_t i = first; i < end; i++) {
		struct piece *piece = kvi_slab_take(&worker->pieces);

		if (!piece)
			return false;
		piece->op = op;
		piece->stripe = &key->stripes[i];
		piece->part = span_clip(range, piece->stripe->span);
		piece->state = PIECE_NEW;
		list_init(&piece->backlog_node);
		list_append(&op->pieces, &piece->op_node);
	}
	return true;
}

static void free_piece(struct worker *worker, struct piece *piece)
{
	list_remove(&piece->op_node);
	list_remove(&piece->backlog_node);
	kvi_slab_give(&worker->pieces, piece);
}

static void free_pieces(struct worker *worker, struct op *op)
{
	list_drain(struct piece, piece, &op->pieces, op_node)
		free_piece(worker, piece);
}

void kvi_op_free(struct worker *worker, struct op *op)
{
	free_pieces(worker, op);
	free(op->outcome.message);
	kvi_slab_give(&worker->ops, op);
}

static void start_waiting_ops(struct kvl_key *key)
{
	while (!list_empty(&key->waiting) && !key->barred) {
		struct op *op = list_first(&key->waiting, struct op, node);

		/* A first set would pass our earlier ops, which the lane holds for it. */
		if (key->active && spec_initialises(&key->spec, op->args.kind))
			return;
		list_remove(&op->node);
		key->active++;
		if (spec_is_round(&key->spec, op->args.kind))
			op->round = key->next_round++;
		list_for_each(struct piece, piece, &op->pieces, op_node) {
			kvi_piece_start(piece);
			op->bars |= !piece->is_inline || key->spec.mode == KVL_MODE_SYNC;
		}
		key->barred = op->bars;
	}
}

static void count_users(const struct op *op, int change)
{
	if (op->src_buffer)
		op->src_buffer->users += change;
	if (op->dst_buffer)
		op->dst_buffer->users += change;
}

void kvi_op_begin(struct worker *worker, struct op *op, uint64_t now)
{
	op->stall = stall_begin(now, worker->hub.options->stall_warning);
	count_users(op, 1);
	list_append(&worker->pending, &op->age_node);
	list_append(&op->args.key->waiting, &op->node);
	start_waiting_ops(op->args.key);
}

static void report(struct worker *worker, struct op *op)
{
	struct request *request = op->request;

	list_remove(&op->age_node);
	count_users(op, -1);
	if (!request) {
		kvi_queue_add_event(op->queue, op);
		kvi_progress_notify(worker);
		return;
	}
	record_failure(&request->outcome, op->outcome.status, kvi_outcome_message(&op->outcome));
	kvi_op_free(worker, op);
	if (!--request->ops_left && request->awaited)
		kvi_progress_notify(worker);
}

void kvi_op_piece_done(struct worker *worker, struct piece *piece, int status, const char *message)
{
	struct op *op = piece->op;
	struct kvl_key *key = op->args.key;

	free_piece(worker, piece);
	if (status && !op->outcome.status) {
		record_failure(&op->outcome, status, message);
		/* Members that disagree on a range leave rounds open that could never fill. */
		list_for_each(struct piece, other, &op->pieces, op_node)
			if (kvi_piece_cancel(other))
				free_piece(worker, other);
	}
	if (!list_empty(&op->pieces))
		return;
	key->active--;
	key->barred &= !op->bars;
	report(worker, op);
	start_waiting_ops(key);
}

void kvi_ops_fail_all(struct worker *worker)
{
	list_drain(struct op, op, &worker->pending, age_node) {
		struct kvl_key *key = op->args.key;

		list_remove(&op->node);
		free_pieces(worker, op);
		key->active = 0;
		key->barred = false;
		kvi_error_set("%s of key \"%s\" failed: %s", kvi_op_name(op->args.kind),
			      key->spec.name, worker->failure.message);
		record_failure(&op->outcome, worker->failure.status, kvl_error());
		report(worker, op);
	}
}

uint64_t kvi_ops_watch_stalls(struct worker *worker, uint64_t now)
{
	if (list_empty(&worker->pending))
		return NEVER;

	struct op *op = list_first(&worker->pending, struct op, age_node);

	if (!stall_due(&op->stall, now))
		return op->stall.due;

	unsigned server = list_first(&op->pieces, struct piece, op_node)->stripe->route->server;

	kvi_log(worker->logger, LOG_WARN, "has waited %g s for %s to answer a %s of key \"%s\"",
		stall_seconds(&op->stall, now),
		kvi_node_name(KVL_ROLE_SERVER, (int)server,
			      &worker->member->servers[server].identity)
			.text,
		kvi_op_name(op->args.kind), op->args.key->spec.name);
	return op->stall.due;
}
