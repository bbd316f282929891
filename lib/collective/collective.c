#include "collective/collective.h"

#include <stdio.h>

#include "collective/arguments.h"
#include "collective/call.h"
#include "collective/device.h"
#include "collective/group.h"
#include "collective/mailbox.h"
#include "collective/reducer.h"
#include "collective/sender.h"
#include "wire/kind.h"

static struct collectives *collectives_of(struct mesh *mesh)
{
	return container_of(mesh, struct collectives, mesh);
}

/* With this thread's error. The other members may be under way, so the op alone can't fail. */
COLD static void fail_for_memory(kvl_group *group, int status)
{
	kvi_error_set("%s is %s", kvi_member_name(group_self(group)).text, kvl_error());
	kvi_group_fail(group, status, kvl_error());
}

/* ---- From the links ------------------------------------------------------------------------- */

static int take_for_member(struct member *from, const struct peer_record *record,
			   struct kvl_part payload)
{
	const kvl_group *group = from->group;

	if (record->header.credit) {
		if (record->header.credit > group->input_window - from->credit)
			return kvi_fail(-EPROTO, "it returned a credit that wasn't taken");
		from->credit += record->header.credit;
		member_wake(from);
	}
	switch (record->header.type) {
	case PEER_CALL:
		return kvi_call_take(from, &record->call, payload);
	case PEER_INPUT:
		return kvi_reducer_take_input(call_find(group, record->chunk.op), from,
					      &record->chunk, payload);
	case PEER_OUTPUT:
		return kvi_flow_take_output(call_find(group, record->chunk.op), from,
					    &record->chunk, payload);
	case PEER_OFFER:
		return kvi_mailbox_take_offer(from, &record->offer, payload);
	case PEER_ACCEPT:
		return kvi_mailbox_take_accept(from, &record->accept);
	case PEER_MESSAGE:
		return kvi_flow_take_output(kvi_mailbox_find_receive(from, record->chunk.op), from,
					    &record->chunk, payload);
	default:
		if (record->message_credit > OFFER_CREDIT - from->message_credit)
			return kvi_fail(-EPROTO, "it returned a credit that wasn't taken");
		from->message_credit += record->message_credit;
		return 0;
	}
}

static int take_record(struct mesh *mesh, struct peer *peer, const struct peer_record *record,
		       struct kvl_part payload)
{
	struct collectives *collectives = collectives_of(mesh);
	struct neighbor *neighbor = &collectives->neighbors[peer->rank];
	kvl_group *group = slab_find(&collectives->groups, record->header.group);
	struct member *from = group && record->header.from < group->size
				      ? &group->members[record->header.from]
				      : NULL;

	if (from && (from->neighbor != neighbor || !from->handle || from->is_gone))
		from = NULL;
	if (record->header.type == PEER_OPEN)
		return kvi_group_take_open(neighbor, &record->open);
	if (record->header.group && (!group || group_is_over(group)))
		return 0; /* it crossed with our CLOSE */
	if (record->header.type == PEER_CLOSE) {
		kvi_group_take_close(neighbor, from, &record->close, payload);
		return 0;
	}
	if (!from || from->has_closed)
		return kvi_fail(-EPROTO, "it sent a record to a group that it isn't in");

	int status = take_for_member(from, record, payload);

	if (status != -ENOMEM)
		return status;
	fail_for_memory(group, status);
	return 0;
}

static void note_room(struct mesh *mesh, struct peer *peer)
{
	struct collectives *collectives = collectives_of(mesh);

	neighbor_wake(collectives, &collectives->neighbors[peer->rank]);
}

static void note_settled(struct mesh *mesh, struct peer *peer)
{
	struct collectives *collectives = collectives_of(mesh);
	struct neighbor *neighbor = &collectives->neighbors[peer->rank];

	neighbor_set_starved(collectives, neighbor, false);
	kvi_groups_settle(neighbor);
	neighbor_wake(collectives, neighbor);
}

static int start_mesh(struct collectives *collectives)
{
	unsigned workers = collectives->mesh.control->assign.max_workers;

	if (collectives->neighbors)
		return 0;

	struct neighbor *neighbors = calloc(workers, sizeof(*neighbors));
	int status = neighbors ? kvi_mesh_start(&collectives->mesh)
			       : kvi_fail_memory("the links to other workers");

	if (status) {
		free(neighbors);
		return status;
	}
	for (unsigned rank = 0; rank < workers; rank++) {
		struct neighbor *neighbor = &neighbors[rank];

		neighbor->peer = &collectives->mesh.peers[rank];
		list_init(&neighbor->node);
		list_init(&neighbor->sendable);
		list_init(&neighbor->unopened);
		list_init(&neighbor->unpaired);
		list_init(&neighbor->paired);
		list_init(&neighbor->opens);
	}
	collectives->neighbors = neighbors;
	return 0;
}

bool kvi_collectives_take_contact(struct collectives *collectives,
				  const struct control_message *message)
{
	if (!start_mesh(collectives))
		return kvi_mesh_take_contact(&collectives->mesh, message);
	kvi_control_abort(collectives->mesh.control, -ENOMEM,
			  "ran out of memory for the scheduler's messages");
	return true;
}

static void launch(kvl_group *group)
{
	int status = kvi_calls_launch(group);

	if (status)
		fail_for_memory(group, status);
}

void kvi_collectives_advance(struct collectives *collectives)
{
	struct list neighbors;

	if (!list_empty(&collectives->mesh.hang_ups))
		kvi_mesh_hang_up(&collectives->mesh);
	while (!list_empty(&collectives->launching))
		launch(list_first(&collectives->launching, kvl_group, launch_node));
	list_move_all(&neighbors, &collectives->sending);
	list_drain(struct neighbor, neighbor, &neighbors, node)
		kvi_neighbor_send_some(collectives, neighbor);
	if (!list_empty(&collectives->copying))
		kvi_flow_copy(collectives);
}

/* ---- From the device ------------------------------------------------------------------------ */

static void take_device_news(struct stage *stage)
{
	struct group_op *op = stage->owner;
	kvl_group *group = op->group;
	int status = 0;

	if (op->state == OP_AWAITS_LAUNCH)
		group_wake(group);
	else if (op->state == OP_AWAITS_DEVICE)
		status = kvi_mailbox_release_sends(op);
	else if (op->state == OP_AWAITS_COPY_BACK)
		kvi_group_op_succeed(op);
	else
		status = kvi_group_op_feed(op);
	if (status)
		fail_for_memory(group, status);
}

static void start_copies(struct group_op *op)
{
	op->stage->advance = take_device_news;
	op->stage->owner = op;
	kvi_stage_allow(op->stage, TO_HOST);
}

/* ---- From the program ----------------------------------------------------------------------- */

int kvi_collectives_open_group(struct collectives *collectives, const char *name,
			       const int *workers, size_t count, kvl_group **opened)
{
	const struct control_client *control = collectives->mesh.control;
	unsigned rank = (unsigned)control->assign.worker;

	if (!kvi_text_is_name(name, KEY_NAME_MAX + 1))
		return kvi_fail(-EINVAL, "a group's name has 1 to %d bytes of printable UTF-8",
				KEY_NAME_MAX);

	int status = workers ? kvi_check_members(control, workers, count, &rank) : 0;

	if (!status)
		status = start_mesh(collectives);
	if (!status)
		status = kvi_group_open(collectives, name, workers,
					workers ? (unsigned)count : control->assign.max_workers,
					rank, opened);
	return status ? kvi_fail(status, "group \"%s\": %s", name, kvl_error()) : 0;
}

int kvi_collectives_close_group(kvl_group *group)
{
	if (group->pending)
		return kvi_fail(
			-EBUSY,
			"group \"%s\" has %zu ops pending; wait for them, or abort it first",
			group->name, group->pending);
	kvi_group_close(group);
	return 0;
}

void kvi_collectives_abort_group(kvl_group *group, const char *reason)
{
	char text[REASON_MAX];

	snprintf(text, sizeof(text), "%s aborted the group: %s",
		 kvi_member_name(group_self(group)).text,
		 reason && *reason ? reason : "no reason given");
	kvi_text_sanitize(text, sizeof(text));
	kvi_group_fail(group, -ECANCELED, text);
}

/* A driver may be asleep until a later time. */
static void look_by(struct collectives *collectives, uint64_t due)
{
	if (due >= collectives->next_look)
		return;
	collectives->next_look = due;
	poll_group_wake(collectives->mesh.group);
}

void kvi_collectives_set_timeout(kvl_group *group, uint64_t timeout)
{
	group->timeout = timeout;
	if (group->pending)
		look_by(group->collectives, 0);
}

enum transport kvi_collectives_transport(const kvl_group *group, unsigned rank)
{
	return group->members[rank].neighbor->peer->transport;
}

int kvi_collectives_prepare(struct collectives *collectives, const struct kvl_op *args,
			    struct waitable *target, struct list *batch)
{
	kvl_group *group = args->group;

	if (!group || group->collectives != collectives)
		return kvi_fail(-EINVAL, "the group is %s", group ? "another node's" : "NULL");

	int status = group_check_open(group);
	struct group_op *op = NULL;

	if (status)
		return status;
	if (group->pending >= MAX_GROUP_OPS)
		status = kvi_fail(-ENOBUFS, "the group has %d ops pending; wait for some first",
				  MAX_GROUP_OPS);
	else if (!(op = kvi_group_op_new(group)))
		status = kvi_fail_memory("an op");
	if (!status)
		status = kvi_group_op_read(op, args);
	if (!status && args->on_device)
		status = kvi_group_op_stage(op, args);
	if (!status)
		status = kvi_completion_add(&op->completion, target, args->user);
	if (!status) {
		list_append(batch, &op->node);
		return 0;
	}
	if (op)
		kvi_group_op_free(op);
	return kvi_fail(status, "%s in group \"%s\": %s", kvi_op_name(args->kind), group->name,
			kvl_error());
}

void kvi_collectives_discard(struct list *batch)
{
	list_drain(struct group_op, op, batch, node) {
		kvi_completion_cancel(&op->completion);
		kvi_group_op_free(op);
	}
}

void kvi_collectives_start(struct collectives *collectives, struct list *batch, uint64_t now)
{
	const struct stall stall =
		stall_begin(now, collectives->mesh.control->options->stall_warning);

	list_drain(struct group_op, op, batch, node) {
		kvl_group *group = op->group;
		bool is_message = group_op_is_message(op);
		int status = 0;

		op->stall = stall;
		list_append(is_message ? &group->pending_messages : &group->pending_calls,
			    &op->age_node);
		look_by(collectives, group_op_due(op));
		if (op->stage)
			start_copies(op);
		if (group->failure.status) {
			kvi_group_op_fail(op, group->failure.status,
					  outcome_message(&group->failure));
		} else if (is_message) {
			status = kvi_mailbox_issue(op);
		} else {
			kvi_call_issue(op);
		}
		if (status)
			fail_for_memory(group, status);
	}
}

/* ---- For the worker ------------------------------------------------------------------------- */

void kvi_collectives_list_waits(const struct collectives *collectives,
				void (*visit)(void *context, const struct group_wait *wait),
				void *context)
{
	struct group_wait wait;

	slab_for_each(const kvl_group, group, &collectives->groups) {
		const struct group_op *ops[] = {oldest_op(&group->pending_calls),
						oldest_op(&group->pending_messages)};

		for (size_t i = 0; i < ARRAY_SIZE(ops); i++) {
			if (!ops[i])
				continue;
			kvi_group_wait_describe(ops[i], &wait);
			visit(context, &wait);
		}
	}
}

bool kvi_collectives_are_stuck(const struct collectives *collectives, char *where, size_t size)
{
	const struct group_op *chosen = NULL;

	if (collectives->mesh.unsettled || collectives_have_work(collectives) ||
	    collectives->starved || !list_empty(&collectives->gathering))
		return false;
	slab_for_each(const kvl_group, group, &collectives->groups) {
		const struct group_op *op = oldest_op(&group->pending_calls);

		if (group->pending && group->timeout != NEVER)
			return false;
		op = op ? op : oldest_op(&group->pending_messages);
		if (op && (!chosen || op->stall.since < chosen->stall.since))
			chosen = op;
	}
	if (chosen)
		snprintf(where, size, "%s in group \"%s\"", kvi_group_op_text(chosen).text,
			 chosen->group->name);
	return true;
}

void kvi_collectives_leave(struct collectives *collectives)
{
	slab_for_each(kvl_group, group, &collectives->groups)
		if (group->is_open)
			kvi_group_close(group);
	collectives->leaving =
		stall_begin(clock_now(), collectives->mesh.control->options->stall_warning);
	look_by(collectives, 0);
	kvi_mesh_leave(&collectives->mesh);
}

void kvi_collectives_init(struct collectives *collectives, struct node_lock *lock)
{
	static const struct mesh_handler handler = {note_settled, take_record, note_room};

	collectives->mesh.handler = &handler;
	kvi_mesh_init(&collectives->mesh, lock);
	kvi_slab_init(&collectives->groups, sizeof(kvl_group));
	kvi_slab_init(&collectives->ops, sizeof(struct group_op));
	kvi_slab_init(&collectives->outflows, sizeof(struct outflow));
	kvi_slab_init(&collectives->mailboxes, sizeof(struct mailbox));
	list_init(&collectives->sending);
	list_init(&collectives->launching);
	list_init(&collectives->copying);
	list_init(&collectives->gathering);
	collectives->next_look = NEVER;
}

/* No peer can reach a caller's buffer, so there is nothing to fence. */
void kvi_collectives_stop(struct collectives *collectives, const struct failure *failure)
{
	kvi_mesh_stop(&collectives->mesh);
	slab_for_each(kvl_group, group, &collectives->groups)
		kvi_group_end_ops(group, failure);
	while (!list_empty(&collectives->sending))
		list_shift(&collectives->sending);
}

void kvi_collectives_destroy(struct collectives *collectives)
{
	kvi_mesh_destroy(&collectives->mesh);
	slab_for_each(kvl_group, group, &collectives->groups)
		kvi_group_free(group);
	for (unsigned rank = 0;
	     collectives->neighbors && rank < collectives->mesh.control->assign.max_workers; rank++)
		kvi_neighbor_forget_opens(&collectives->neighbors[rank]);
	free(collectives->neighbors);
	free(collectives->carry);
	kvi_buffer_cache_destroy(&collectives->buffers);
	kvi_slab_destroy(&collectives->mailboxes);
	kvi_slab_destroy(&collectives->outflows);
	kvi_slab_destroy(&collectives->ops);
	kvi_slab_destroy(&collectives->groups);
}
