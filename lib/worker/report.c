/* What a worker says of itself: to the log when an op stalls, and to an inspector that asks. */
#include <stdio.h>

#include "worker/state.h"

/* The caller sends the heartbeats too, and the lock may be held for as long as pinning takes. */
#define LOCK_PATIENCE (100 * MILLISECOND)

/* The oldest op has always started, unless a checkpoint holds it back. */
static struct op *oldest_op(const struct worker *worker)
{
	if (list_empty(&worker->pending) || worker->frozen)
		return NULL;
	return list_first(&worker->pending, struct op, age_node);
}

static unsigned awaited_server(const struct op *op)
{
	list_for_each(struct piece, piece, &op->pieces, op_node)
		if (piece->state != PIECE_NEW && piece->state != PIECE_DONE)
			return piece->stripe->route->server;
	return list_first(&op->pieces, struct piece, op_node)->stripe->route->server;
}

static void describe_cause(const struct worker *worker, const struct op *op, char *text,
			   size_t size)
{
	unsigned server = awaited_server(op);
	const struct identity *identity = &worker->control->servers[server].identity;

	snprintf(text, size, "for %s to answer a %s",
		 kvi_node_name(KVL_ROLE_SERVER, (int)server, identity).text,
		 kvi_op_name(op->args.kind));
}

uint64_t kvi_worker_watch_stalls(struct worker *worker, uint64_t now)
{
	struct op *op = oldest_op(worker);
	char cause[REASON_MAX];

	if (!op)
		return NEVER;
	if (!stall_due(&op->stall, now))
		return op->stall.due;
	describe_cause(worker, op, cause, sizeof(cause));
	kvi_log(worker->logger, LOG_WARN, "has waited %g s %s of key \"%s\"",
		stall_seconds(&op->stall, now), cause, op->args.key->spec.name);
	kvi_trace_flush(worker->trace);
	return op->stall.due;
}

static struct report_link report_of(const struct worker *worker, size_t lane)
{
	const struct route *route = &worker->routes[lane];

	return (struct report_link){route->server, worker->control->lanes[lane].index,
				    route->transport, 0, route->counters};
}

struct report_link kvi_worker_link_report(struct worker *worker, size_t lane)
{
	kvi_worker_lock(worker);

	const struct report_link report = report_of(worker, lane);

	worker_unlock(worker);
	return report;
}

void kvi_worker_report(struct worker *worker, uint32_t query)
{
	struct control_client *control = worker->control;
	struct control_message message = {
		.type = CONTROL_REPORT_LINK,
		.report.from = {query, KVL_ROLE_WORKER, (uint32_t)control->assign.worker, 0},
	};

	if (!kvi_worker_lock_within(worker, LOCK_PATIENCE))
		return;
	for (size_t lane = 0; lane < control->lane_count; lane++) {
		message.report.link = report_of(worker, lane);
		kvi_control_post(control, &message);
	}

	const struct op *op = oldest_op(worker);

	if (op) {
		message.type = CONTROL_REPORT_WAIT;
		message.report.wait =
			(struct report_wait){WAIT_REQUEST, -1, clock_now() - op->stall.since, ""};
		memcpy(message.report.wait.key, op->args.key->spec.name, KEY_NAME_MAX);
		describe_cause(worker, op, message.text, sizeof(message.text));
		kvi_control_post(control, &message);
	}
	message.type = CONTROL_REPORT_END;
	message.report.backlog = worker->program_ops;
	message.text[0] = '\0';
	kvi_control_post(control, &message);
	kvi_trace_flush(worker->trace);
	worker_unlock(worker);
}
