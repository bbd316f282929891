#include "collective/mailbox.h"

#include <stdio.h>

#include "collective/device.h"
#include "collective/flow.h"

/* One that waits for its receive is followed by a copy of its payload. */
struct offer {
	struct list node;
	struct member *from;
	uint64_t handle; /* of the send; 0 if the message is `payload` */
	uint64_t bytes;
	const void *payload;
};

static uint64_t key_of(uint32_t tag, int rank)
{
	return (uint64_t)tag << 32 | (uint32_t)rank;
}

static struct mailbox *find_at_least(const struct tree *tree, uint64_t key, uint64_t last)
{
	struct tree_node *node = tree_at_least(tree, key);

	return node && node->key <= last ? container_of(node, struct mailbox, node) : NULL;
}

static struct mailbox *find(const struct tree *tree, uint64_t key)
{
	return find_at_least(tree, key, key);
}

/* NULL when memory runs out. */
static struct mailbox *put(kvl_group *group, struct tree *tree, uint64_t key, struct list *item)
{
	struct mailbox *mailbox = find(tree, key);

	if (!mailbox) {
		mailbox = slab_take(&group->collectives->mailboxes);
		if (!mailbox)
			return NULL;
		*mailbox = (struct mailbox){.node.key = key, .tree = tree};
		list_init(&mailbox->items);
		kvi_tree_insert(tree, &mailbox->node);
	}
	list_append(&mailbox->items, item);
	return mailbox;
}

static void take(kvl_group *group, struct mailbox *mailbox, struct list *item)
{
	list_remove(item);
	if (!list_empty(&mailbox->items))
		return;
	kvi_tree_remove(mailbox->tree, &mailbox->node);
	slab_give(&group->collectives->mailboxes, mailbox);
}

static void leave_mailbox(struct group_op *op)
{
	if (op->mailbox)
		take(op->group, op->mailbox, &op->node);
	op->mailbox = NULL;
}

void kvi_mailbox_fail(struct group_op *op, int status, const char *reason)
{
	leave_mailbox(op);
	kvi_group_op_fail(op, status, reason);
}

static size_t kept_bytes(const struct offer *offer)
{
	return sizeof(*offer) + (offer->handle ? 0 : offer->bytes);
}

static void discard(struct mailbox *mailbox, struct offer *offer)
{
	kvl_group *group = offer->from->group;

	offer->from->offers--;
	take(group, mailbox, &offer->node);
	kvi_buffer_cache_give(&group->collectives->buffers, offer, kept_bytes(offer));
}

/* ---- Pairing -------------------------------------------------------------------------------- */

/* False, and the receive is over, if the sizes don't suit. */
static bool check_size(struct group_op *op, const struct offer *offer)
{
	char reason[REASON_MAX];

	if (op->received)
		*op->received = (struct kvl_received){offer->from->rank, offer->bytes};
	if (op->received ? offer->bytes <= op->call.bytes : offer->bytes == op->call.bytes)
		return true;
	snprintf(reason, sizeof(reason),
		 "this is %s, but %s has made a send of %" PRIu64
		 " bytes, which awaits a receive of its size",
		 kvi_group_op_text(op).text, kvi_member_name(offer->from).text, offer->bytes);
	kvi_mailbox_fail(op, -EINVAL, reason);
	return false;
}

static void return_credit(struct member *from, size_t bytes)
{
	if (member_is_self(from)) {
		from->message_held -= bytes;
		from->message_credit += bytes;
		return;
	}
	from->message_owed += bytes;
	if (member_is_owed_message_credit(from))
		member_wake(from);
}

static void queue_notice(struct group_op *op)
{
	struct member *member = &op->group->members[op->peer];

	op->state = OP_AWAITS_NOTICE;
	list_append(&member->notices, &op->node);
	member_wake(member);
}

static int pair(struct group_op *op, const struct offer *offer)
{
	struct member *from = offer->from;
	struct group_op *send = offer->handle && member_is_self(from)
					? slab_find(&op->group->collectives->ops, offer->handle)
					: NULL;

	leave_mailbox(op);
	op->peer = (int)from->rank;
	if (op->stage) /* the rest of the buffer stays as it is */
		op->stage->job.copies[TO_DEVICE]->bytes = offer->bytes;
	if (offer->handle && !send) {
		int status = kvi_group_op_add_plan(op, 1);

		if (status)
			return status;
		kvi_inflow_add(op, 0, (struct inflow){from, op->dst, .bytes = offer->bytes});
		if (op->stage)
			kvi_group_op_pipe(op);
		op->far_handle = offer->handle;
		queue_notice(op);
		return 0;
	}
	if (offer->bytes)
		memmove(op->dst, send ? send->src : offer->payload, offer->bytes);
	if (send)
		kvi_group_op_succeed(send);
	else
		return_credit(from, offer->bytes + OFFER_CHARGE);
	kvi_group_op_succeed(op);
	return 0;
}

/* The older of those that name the sender and those that take any. */
static struct group_op *first_receive(const struct member *from, uint32_t tag)
{
	const struct tree *receives = &from->group->receives;
	const struct mailbox *boxes[] = {find(receives, key_of(tag, (int)from->rank)),
					 find(receives, key_of(tag, KVL_ANY_MEMBER))};
	struct group_op *first = NULL;

	for (size_t i = 0; i < ARRAY_SIZE(boxes); i++) {
		struct group_op *op =
			boxes[i] ? list_first(&boxes[i]->items, struct group_op, node) : NULL;

		if (op && (!first || op->number < first->number))
			first = op;
	}
	return first;
}

int kvi_mailbox_take_offer(struct member *from, const struct peer_offer *made,
			   struct kvl_part payload)
{
	kvl_group *group = from->group;
	const struct offer offer = {.from = from,
				    .handle = made->handle,
				    .bytes = made->bytes,
				    .payload = payload.data};

	from->message_held += made->handle ? 0 : made->bytes + OFFER_CHARGE;
	if (from->message_held > OFFER_CREDIT ||
	    from->offers >= MAX_GROUP_OPS + OFFER_CREDIT / OFFER_CHARGE)
		return kvi_fail(-EPROTO, "it sent a message with no credit");
	for (struct group_op *op; (op = first_receive(from, (uint32_t)made->tag));)
		if (check_size(op, &offer))
			return pair(op, &offer);

	struct offer *kept =
		kvi_buffer_cache_take(&group->collectives->buffers, kept_bytes(&offer));

	if (kept) {
		*kept = offer;
		kept->payload = kept + 1;
	}
	if (!kept || !put(group, &group->offers, key_of((uint32_t)made->tag, (int)from->rank),
			  &kept->node)) {
		kvi_buffer_cache_give(&group->collectives->buffers, kept, kept_bytes(&offer));
		return kvi_fail_memory("a message that came early");
	}
	if (payload.bytes)
		memcpy(kept + 1, payload.data, payload.bytes);
	from->offers++;
	return 0;
}

/* A receive from any member takes them in turn, so that a busy one starves no other. */
static struct mailbox *find_offers(const struct group_op *op)
{
	const kvl_group *group = op->group;
	uint64_t last = key_of(op->call.tag, KVL_ANY_MEMBER);

	if (op->peer != KVL_ANY_MEMBER)
		return find(&group->offers, key_of(op->call.tag, op->peer));

	struct mailbox *mailbox =
		find_at_least(&group->offers, key_of(op->call.tag, (int)group->next_source), last);

	return mailbox ? mailbox : find_at_least(&group->offers, key_of(op->call.tag, 0), last);
}

/* Fails the op if whom it needs has closed. */
static bool fail_if_alone(struct group_op *op)
{
	const kvl_group *group = op->group;
	char reason[REASON_MAX];

	if (op->peer != KVL_ANY_MEMBER) {
		const struct member *member = &group->members[op->peer];

		if (!member->has_closed)
			return false;
		snprintf(reason, sizeof(reason), "%s %s, with no match for %s",
			 kvi_member_name(member).text,
			 member->handle ? "has closed the group"
					: "is no longer in the job, or not yet",
			 kvi_group_op_text(op).text);
	} else {
		if (!group->closed || group->closed + 1 < group->size)
			return false;
		snprintf(reason, sizeof(reason), "all the other members have closed the group");
	}
	kvi_mailbox_fail(op, -ENOTCONN, reason);
	return true;
}

static int issue_receive(struct group_op *op)
{
	kvl_group *group = op->group;
	struct mailbox *mailbox = find_offers(op);

	op->number = group->receives_issued++;
	if (!mailbox) {
		if (fail_if_alone(op))
			return 0;
		op->mailbox =
			put(group, &group->receives, key_of(op->call.tag, op->peer), &op->node);
		return op->mailbox ? 0 : kvi_fail_memory("a receive");
	}

	struct offer *offer = list_first(&mailbox->items, struct offer, node);

	if (!check_size(op, offer))
		return 0;
	group->next_source = offer->from->rank + 1;

	int status = pair(op, offer);

	discard(mailbox, offer);
	return status;
}

/* ---- Sending -------------------------------------------------------------------------------- */

/* With no credit it waits to be accepted: waiting for credit would hold up other tags. */
static struct peer_offer make_offer(const struct group_op *op, const struct member *to,
				    size_t chunk_bytes)
{
	bool is_eager = op->call.bytes <= min_u64(chunk_bytes, MAX_EAGER_BYTES) &&
			op->call.bytes + OFFER_CHARGE <= to->message_credit;

	return (struct peer_offer){is_eager ? 0 : slab_handle(op), op->call.bytes, op->call.tag};
}

static struct kvl_part payload_of(const struct group_op *op, const struct peer_offer *offer)
{
	return (struct kvl_part){op->src, offer->handle ? 0 : offer->bytes};
}

static int send_to_self(struct group_op *op)
{
	struct member *self = group_self(op->group);
	const struct peer_offer offer = make_offer(op, self, MAX_EAGER_BYTES);

	self->message_credit -= offer.handle ? 0 : offer.bytes + OFFER_CHARGE;

	int status = kvi_mailbox_take_offer(self, &offer, payload_of(op, &offer));

	if (!status && !offer.handle)
		kvi_group_op_succeed(op);
	return status;
}

static int issue_send(struct group_op *op)
{
	op->state = OP_AWAITS_MATCH;
	if (op->peer == (int)op->group->rank)
		return send_to_self(op);
	if (!fail_if_alone(op))
		queue_notice(op);
	return 0;
}

/* A send to this member itself is copied in one go. */
static bool send_awaits_source(const struct group_op *op)
{
	return op->stage && op->peer == (int)op->group->rank ? !kvi_stage_is_loaded(op->stage)
							     : group_op_awaits_source(op);
}

int kvi_mailbox_issue(struct group_op *op)
{
	kvl_group *group = op->group;
	uint64_t key = key_of(op->call.tag, op->peer);

	op->state = OP_AWAITS_MATCH;
	if (op->call.kind == KVL_OP_GROUP_RECEIVE)
		return issue_receive(op);
	if (!send_awaits_source(op) && !find(&group->held_sends, key))
		return issue_send(op);
	if (fail_if_alone(op))
		return 0;
	op->state = OP_AWAITS_DEVICE;
	op->mailbox = put(group, &group->held_sends, key, &op->node);
	return op->mailbox ? 0 : kvi_fail_memory("a send");
}

int kvi_mailbox_release_sends(const struct group_op *held)
{
	const struct tree *tree = &held->group->held_sends;
	uint64_t key = held->mailbox->node.key;
	int status = 0;

	for (const struct mailbox *mailbox; !status && (mailbox = find(tree, key));) {
		struct group_op *op = list_first(&mailbox->items, struct group_op, node);

		if (send_awaits_source(op))
			break;
		leave_mailbox(op);
		status = issue_send(op);
	}
	return status;
}

bool kvi_mailbox_send_notice(struct member *member)
{
	struct group_op *op = list_first(&member->notices, struct group_op, node);
	struct peer_record record;

	if (op->call.kind == KVL_OP_GROUP_RECEIVE) {
		record.accept = (struct peer_accept){op->far_handle, slab_handle(op)};
		if (!member_send(member, PEER_ACCEPT, &record, NULL, 0))
			return false;
		list_remove(&op->node);
		op->state = OP_AWAITS_DATA;
		group_op_advance(op);
		return true;
	}
	record.offer = make_offer(op, member, peer_chunk_bytes(member->neighbor->peer));

	const struct kvl_part payload = payload_of(op, &record.offer);

	if (!member_send(member, PEER_OFFER, &record, payload.data, payload.bytes))
		return false;
	list_remove(&op->node);
	op->state = OP_AWAITS_MATCH;
	if (!record.offer.handle) {
		member->message_credit -= payload.bytes + OFFER_CHARGE;
		kvi_group_op_succeed(op);
	}
	return true;
}

static struct group_op *find_op(const struct member *member, uint64_t handle, uint32_t kind,
				enum group_op_state state)
{
	struct group_op *op = slab_find(&member->group->collectives->ops, handle);

	return op && op->group == member->group && op->call.kind == kind && op->state == state &&
			       op->peer == (int)member->rank
		       ? op
		       : NULL;
}

struct group_op *kvi_mailbox_find_receive(const struct member *from, uint64_t handle)
{
	return find_op(from, handle, KVL_OP_GROUP_RECEIVE, OP_AWAITS_DATA);
}

int kvi_mailbox_take_accept(struct member *from, const struct peer_accept *accept)
{
	struct group_op *op = find_op(from, accept->send, KVL_OP_GROUP_SEND, OP_AWAITS_MATCH);

	if (!op)
		return kvi_fail(-EPROTO, "it accepted a message that wasn't offered");

	int status = kvi_group_op_add_plan(op, 0);

	if (!status)
		status = kvi_outflow_add(op, (struct outflow){.to = from,
							      .type = PEER_MESSAGE,
							      .source = op->src,
							      .bytes = op->call.bytes});
	if (status)
		return status;
	if (op->stage)
		kvi_group_op_pipe(op);
	op->far_handle = accept->receive;
	kvi_flows_start(op);
	group_op_advance(op);
	return 0;
}

void kvi_mailboxes_end(struct member *closer)
{
	list_for_each(struct group_op, op, &closer->group->pending_messages, age_node)
		if (op->state != OP_AWAITS_COPY_BACK)
			fail_if_alone(op);
}

void kvi_mailboxes_forget(kvl_group *group)
{
	while (group->offers.root) {
		struct mailbox *mailbox = container_of(group->offers.root, struct mailbox, node);

		discard(mailbox, list_first(&mailbox->items, struct offer, node));
	}
}
