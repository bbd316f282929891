#include "worker/watch.h"

#include <stdio.h>

/* The oldest op has always started, unless a pause holds it back. */
bool kvi_watch_find_oldest(const struct watch *watch, struct oldest *oldest)
{
	const struct list *ops = &watch->dispatcher->pending, *segments = &watch->segments->pending;

	oldest->stall = NULL;
	if (watch->dispatcher->frozen || (dispatcher_has_checkpoint(watch->dispatcher) &&
					  kvi_dispatcher_is_drained(watch->dispatcher)))
		return false;
	if (!list_empty(ops)) {
		struct op *op = list_first(ops, struct op, age_node);

		*oldest = (struct oldest){
			&op->stall, op->pieces, op->args.kind, op->args.key->spec.name,
			op->state == OP_AWAITS_SOURCE || op->state == OP_AWAITS_COPIES};
	}
	if (!list_empty(segments)) {
		struct segment_op *op = list_first(segments, struct segment_op, age_node);

		if (!oldest->stall || op->stall.since < oldest->stall->since)
			*oldest = (struct oldest){&op->stall, op->piece, OP_SEND_SEGMENT,
						  MESSAGES_NAME, false};
	}
	return oldest->stall;
}

/* Of the first piece that is under way, or else of the last. */
static unsigned awaited_server(const struct piece *piece)
{
	while (piece->next && !piece_is_under_way(piece))
		piece = piece->next;
	return piece->route->server;
}

void kvi_watch_describe(const struct watch *watch, const struct oldest *oldest, char *text,
			size_t size)
{
	unsigned server = awaited_server(oldest->pieces);
	const struct identity *identity = &watch->routes->control->servers[server].identity;

	if (oldest->awaits_device) {
		snprintf(text, size, "for the work on the CUDA stream of a %s",
			 kvi_op_name(oldest->kind));
		return;
	}
	snprintf(text, size, "for %s to answer a %s",
		 kvi_node_name(KVL_ROLE_SERVER, (int)server, identity).text,
		 kvi_op_name(oldest->kind));
}

COLD static void report_stall(const struct watch *watch, const struct oldest *oldest, uint64_t now)
{
	char cause[REASON_MAX];

	kvi_watch_describe(watch, oldest, cause, sizeof(cause));
	kvi_log(watch->routes->control->logger, LOG_WARN, "has waited %g s %s of key \"%s\"",
		stall_seconds(oldest->stall, now), cause, oldest->key);
	kvi_trace_flush(watch->dispatcher->trace);
}

static uint64_t check_paths(struct watch *watch, uint64_t now)
{
	const struct routes *routes = watch->routes;

	if (!routes->group.socket_links || !routes->group.peer_timeout ||
	    (!watch->dispatcher->count && !watch->objects->count &&
	     list_empty(&watch->segments->pending) && !collectives_need_driver(watch->collectives)))
		return NEVER;
	if (now >= watch->next_path_check) {
		watch->next_path_check = now + routes->group.peer_timeout / 4;
		for (size_t lane = 0; lane < routes->count; lane++)
			kvi_link_check_path(routes->to[lane].link);
		kvi_mesh_check_paths(&watch->collectives->mesh);
	}
	return watch->next_path_check;
}

uint64_t kvi_watch_pending(struct watch *watch, uint64_t now)
{
	uint64_t next_check =
		min_u64(check_paths(watch, now), collectives_watch(watch->collectives, now));
	struct oldest oldest;

	if (watch->objects->count)
		next_check = min_u64(next_check, kvi_objects_watch(watch->objects, now));
	if (!kvi_watch_find_oldest(watch, &oldest))
		return next_check;
	if (stall_due(oldest.stall, now))
		report_stall(watch, &oldest, now);
	return min_u64(next_check, oldest.stall->due);
}

/* False if anything is on its way that needs no other worker. */
static bool count_requests(const struct watch *watch, uint64_t *requests)
{
	list_for_each(struct op, op, &watch->dispatcher->pending, age_node) {
		if (op->state == OP_AWAITS_COMPRESSOR || op->state == OP_COMPRESSING)
			return false;
		op_for_each_piece(piece, op) {
			if (piece->state == PIECE_AWAITS_REPLY)
				++*requests;
			else if (piece_is_under_way(piece))
				return false;
		}
	}
	return watch->dispatcher->lease.state != LEASE_WANTED &&
	       !objects_may_move(watch->objects) && list_empty(&watch->segments->pending) &&
	       !stager_is_busy(watch->dispatcher->pool.buffers->stager);
}

uint64_t kvi_watch_look_if_stuck(struct watch *watch, uint64_t now)
{
	struct stuck *stuck = watch->dispatcher->stuck;
	const struct collectives *collectives = watch->collectives;
	struct control_stuck report = {.is_stuck = true};
	char where[REASON_MAX];

	if (now < stuck->next_look)
		return stuck->next_look;
	stuck->next_look = now + STUCK_PATIENCE;
	/* A message's handler or callback may make calls too. */
	if (stuck->is_reported || watch->segments->listening || !routes_are_open(watch->routes) ||
	    stuck_work_moves(stuck) || !kvi_stuck_caller_is_alone(stuck, now) ||
	    !count_requests(watch, &report.requests) ||
	    !kvi_collectives_are_stuck(collectives, where, sizeof(where)))
		return stuck->next_look;
	report.in_barrier = stuck->barrier == BARRIER_AWAITS_OTHERS;
	report.in_groups = collectives->pending != 0; /* even in a barrier, which may be an op */
	report.balance = kvi_mesh_balance(&collectives->mesh);
	if (report.requests) {
		const struct op *op = list_first(&watch->dispatcher->pending, struct op, age_node);

		snprintf(where, sizeof(where), "a %s of key \"%s\"", kvi_op_name(op->args.kind),
			 op->args.key->spec.name);
	}
	stuck->news = collectives->mesh.news;
	if (report.in_barrier || report.in_groups || report.requests)
		kvi_stuck_report(stuck, report, report.in_barrier ? "" : where);
	return stuck->next_look;
}
