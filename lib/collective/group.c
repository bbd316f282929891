#include "collective/group.h"

#include <sodium.h>
#include <stdio.h>

#include "collective/call.h"
#include "collective/mailbox.h"
#include "collective/plan.h"

/* What a member may have on its way to all the reducers together, and send them in one call. */
#define INPUT_WINDOW_BYTES (4 * MiB)
#define EAGER_BYTES (64 * KiB)
enum { MIN_INPUT_WINDOW = 2, MAX_INPUT_WINDOW = 16, MIN_EAGER_BYTES = 256 };
/* Groups that another worker may have opened before this one has. */
enum { MAX_EARLY_OPENS = 1 << 16 };

struct early_open {
	struct list node;
	struct peer_open open;
	bool is_closed;
	unsigned first_closer;
	struct outcome failure;
};

void kvi_group_free(kvl_group *group)
{
	kvi_calls_forget(group);
	kvi_mailboxes_forget(group);
	for_each_member(member, group)
	{
		list_remove(&member->send_node);
		list_remove(&member->neighbor_node);
		list_remove(&member->open_node);
	}
	outcome_clear(&group->failure);
	free(group->members);
	free(group->inputs);
	slab_give(&group->collectives->groups, group);
}

static void free_if_done(kvl_group *group)
{
	if (!group->is_open && !group->unpaired && !group->untold)
		kvi_group_free(group);
}

static void end_ops(kvl_group *group, int status, const char *reason)
{
	list_for_each(struct group_op, op, &group->pending_calls, age_node)
		kvi_group_op_fail(op, status, reason);
	list_for_each(struct group_op, op, &group->pending_messages, age_node)
		kvi_mailbox_fail(op, status, reason);
	kvi_calls_forget(group);
	kvi_mailboxes_forget(group);
}

void kvi_group_end_ops(kvl_group *group, const struct failure *failure)
{
	end_ops(group, failure->status, failure->message);
}

static void wake_members(kvl_group *group)
{
	for_each_member(member, group) member_wake(member);
}

void kvi_group_fail(kvl_group *group, int status, const char *reason)
{
	if (group_is_over(group))
		return;
	outcome_record(&group->failure, status, reason);
	end_ops(group, status, outcome_message(&group->failure));
	wake_members(group);
}

void kvi_group_close(kvl_group *group)
{
	group->is_open = false;
	kvi_calls_forget(group);
	kvi_mailboxes_forget(group);
	wake_members(group);
	free_if_done(group);
}

/* ---- The terms ------------------------------------------------------------------------------ */

/* Every member comes to the same. */
static void settle_terms(kvl_group *group)
{
	unsigned others = max_u64(group->size - 1, 1);

	if (group->unlinked || group->unpaired || group_is_over(group))
		return;
	group->chunk_bytes = min_u64(group->chunk_bytes, group->own_chunk_bytes);
	group->eager_bytes = clamp_u64(EAGER_BYTES / others, MIN_EAGER_BYTES,
				       min_u64(group->chunk_bytes, MAX_EAGER_BYTES));
	group->input_window = clamp_u64(INPUT_WINDOW_BYTES / others / group->chunk_bytes,
					MIN_INPUT_WINDOW, MAX_INPUT_WINDOW);
	for_each_member(member, group) member->credit = group->input_window;
	kvi_plan_find_hosts(group);
	group_wake(group);
}

static void note_link_settled(struct member *member)
{
	kvl_group *group = member->group;
	const struct peer *peer = member->neighbor->peer;

	if (!member->awaits_link)
		return;
	member->awaits_link = false;
	if (peer_is_linked(peer))
		group->own_chunk_bytes = min_u64(group->own_chunk_bytes, peer_chunk_bytes(peer));
	if (--group->unlinked)
		return;
	wake_members(group);
	settle_terms(group);
}

/* ---- What other members do ------------------------------------------------------------------ */

static void pair(struct member *member, const struct peer_open *open)
{
	kvl_group *group = member->group;
	char reason[REASON_MAX];

	list_remove(&member->neighbor_node);
	list_append(&member->neighbor->paired, &member->neighbor_node);
	member->handle = open->handle;
	member_wake(member);
	group->unpaired--;
	group->chunk_bytes = min_u64(group->chunk_bytes, open->chunk_bytes);
	if (memcmp(open->digest, group->digest, ID_BYTES) == 0) {
		settle_terms(group);
		return;
	}
	snprintf(reason, sizeof(reason),
		 "%s opened it with a list of %u workers, but %s with another, of %u. Every member "
		 "must give the same ranks in the same order",
		 kvi_peer_name(group_self(group)->neighbor->peer).text, group->size,
		 kvi_peer_name(member->neighbor->peer).text, open->size);
	kvi_group_fail(group, -EINVAL, reason);
}

static void take_closing(struct member *member, unsigned first, int status, const char *reason)
{
	kvl_group *group = member->group;

	if (member->has_closed)
		return;
	member->has_closed = true;
	group->closed++;
	if (status) {
		kvi_group_fail(group, status, reason);
		return;
	}
	kvi_calls_end(member, first);
	kvi_mailboxes_end(member);
}

static void note_told(struct member *member)
{
	member->group->untold -= !member->told_close;
	member->told_open = member->told_close = true;
}

/* One that leaves in good order has closed the group first, or never opened it. */
static void lose(struct member *member)
{
	kvl_group *group = member->group;
	const struct peer *peer = member->neighbor->peer;
	char reason[REASON_MAX];

	member->is_gone = true;
	list_remove(&member->send_node);
	list_remove(&member->neighbor_node);
	list_remove(&member->open_node);
	note_told(member);
	snprintf(reason, sizeof(reason), "%s has died, or was dropped from the job",
		 kvi_member_name(member).text);
	if (peer->state == PEER_UNREACHABLE)
		take_closing(member, member->rank, -ECONNRESET,
			     outcome_message(&peer->why_unreachable));
	else
		take_closing(member, member->rank, member->handle ? -ECONNRESET : 0, reason);
	note_link_settled(member);
	group->unpaired -= !member->handle;
}

void kvi_neighbor_forget_opens(struct neighbor *neighbor)
{
	list_drain(struct early_open, early, &neighbor->opens, node) {
		outcome_clear(&early->failure);
		free(early);
	}
	neighbor->open_count = 0;
}

void kvi_groups_settle(struct neighbor *neighbor)
{
	struct list *lists[] = {&neighbor->unpaired, &neighbor->paired};

	if (peer_is_linked(neighbor->peer)) {
		list_for_each(struct member, member, &neighbor->unpaired, neighbor_node)
			note_link_settled(member);
		return;
	}
	list_remove(&neighbor->node);
	if (neighbor->peer->state == PEER_IDLE) /* until then, they say how its groups ended */
		kvi_neighbor_forget_opens(neighbor);
	for (size_t i = 0; i < ARRAY_SIZE(lists); i++) {
		list_for_each(struct member, member, lists[i], neighbor_node) {
			lose(member);
			free_if_done(member->group);
		}
	}
}

int kvi_group_take_open(struct neighbor *neighbor, const struct peer_open *open)
{
	list_for_each(struct member, member, &neighbor->unpaired, neighbor_node) {
		if (strcmp(member->group->name, open->name) == 0) {
			pair(member, open);
			free_if_done(member->group);
			return 0;
		}
	}
	if (neighbor->open_count == MAX_EARLY_OPENS)
		return kvi_fail(-EPROTO, "it has opened %d groups that this worker hasn't",
				MAX_EARLY_OPENS);

	struct early_open *early = calloc(1, sizeof(*early));

	if (!early)
		return kvi_fail_memory("another worker's group");
	early->open = *open;
	list_append(&neighbor->opens, &early->node);
	neighbor->open_count++;
	return 0;
}

void kvi_group_take_close(struct neighbor *neighbor, struct member *member,
			  const struct peer_close *close, struct kvl_part text)
{
	int status = close->status ? wire_status(close->status) : 0;
	char reason[REASON_MAX];

	memcpy(reason, text.data, text.bytes);
	kvi_text_sanitize(reason, text.bytes + 1);
	if (member) {
		take_closing(member, close->first, status, reason);
		return;
	}
	/* It closed before our OPEN reached it, so the group is among the latest. */
	for (struct list *at = neighbor->opens.prev; at != &neighbor->opens; at = at->prev) {
		struct early_open *early = container_of(at, struct early_open, node);

		if (early->open.handle == close->handle) {
			early->is_closed = true;
			early->first_closer = close->first;
			outcome_record(&early->failure, status, reason);
			return;
		}
	}
	for (struct list *at = neighbor->paired.prev; at != &neighbor->paired; at = at->prev) {
		member = container_of(at, struct member, neighbor_node);
		if (member->handle == close->handle) {
			take_closing(member, close->first, status, reason);
			return;
		}
	}
}

/* ---- What this member does ------------------------------------------------------------------ */

/* Groups of one name pair in order, though a later one may have its links first. */
bool kvi_group_may_send_open(const struct member *member)
{
	const kvl_group *group = member->group;

	if (group->unlinked && !group_is_over(group))
		return false;
	list_for_each(struct member, earlier, &member->neighbor->unopened, open_node) {
		if (earlier == member)
			break;
		if (strcmp(earlier->group->name, group->name) == 0) {
			earlier->holds_back = true;
			return false;
		}
	}
	return true;
}

bool kvi_group_send_open(struct member *member)
{
	const kvl_group *group = member->group;
	struct peer_record record = {.open = {.handle = slab_handle(group),
					      .size = group->size,
					      .chunk_bytes = (uint32_t)group->own_chunk_bytes}};

	memcpy(record.open.digest, group->digest, ID_BYTES);
	kvi_text_copy(record.open.name, sizeof(record.open.name), group->name);
	if (!member_send(member, PEER_OPEN, &record, NULL, 0))
		return false;
	member->told_open = true;
	list_remove(&member->open_node);
	if (member->holds_back)
		list_for_each(struct member, later, &member->neighbor->unopened, open_node)
			member_wake(later);
	return true;
}

bool kvi_group_send_close(struct member *member)
{
	kvl_group *group = member->group;
	const char *reason = outcome_message(&group->failure);
	int status = group->failure.status;
	bool is_own_fault = status == -ECANCELED || status == -ENOMEM;
	struct peer_record record;

	record.close = (struct peer_close){slab_handle(group), is_own_fault ? -ECONNRESET : status,
					   group->closer};
	if (!member_send(member, PEER_CLOSE, &record, reason, strnlen(reason, REASON_MAX - 1)))
		return false;
	list_remove(&member->send_node);
	note_told(member);
	free_if_done(group);
	return true;
}

static void take_early_open(struct member *member)
{
	struct neighbor *neighbor = member->neighbor;

	list_for_each(struct early_open, early, &neighbor->opens, node) {
		if (strcmp(early->open.name, member->group->name) != 0)
			continue;
		pair(member, &early->open);
		if (early->is_closed)
			take_closing(member, early->first_closer, early->failure.status,
				     outcome_message(&early->failure));
		list_remove(&early->node);
		neighbor->open_count--;
		outcome_clear(&early->failure);
		free(early);
		return;
	}
}

static void approach(struct member *member)
{
	struct peer *peer = member->neighbor->peer;

	list_append(&member->neighbor->unopened, &member->open_node);
	list_append(&member->neighbor->unpaired, &member->neighbor_node);
	kvi_mesh_want(peer);
	if (peer_is_linked(peer))
		note_link_settled(member);
	take_early_open(member);
	if (peer->state == PEER_GONE || peer->state == PEER_UNREACHABLE)
		lose(member);
}

static void init_members(kvl_group *group, const int *workers)
{
	crypto_generichash_state digest;

	crypto_generichash_init(&digest, NULL, 0, ID_BYTES);
	for (unsigned rank = 0; rank < group->size; rank++) {
		struct member *member = &group->members[rank];
		uint32_t worker = workers ? (uint32_t)workers[rank] : rank;
		struct list *lists[] = {&member->send_node, &member->neighbor_node,
					&member->arrivals,  &member->outputs,
					&member->inputs,    &member->notices,
					&member->open_node};

		*member = (struct member){.group = group,
					  .neighbor = &group->collectives->neighbors[worker],
					  .rank = rank,
					  .awaits_link = true,
					  .message_credit = OFFER_CREDIT};
		for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
			list_init(lists[i]);
		crypto_generichash_update(&digest, (const uint8_t *)&worker, sizeof(worker));
	}
	crypto_generichash_final(&digest, group->digest, ID_BYTES);
}

int kvi_group_open(struct collectives *collectives, const char *name, const int *workers,
		   unsigned size, unsigned rank, kvl_group **opened)
{
	if (size > SUM_MAX_INPUTS && !collectives->carry)
		collectives->carry =
			aligned_alloc(CACHE_LINE, (size_t)SUM_CARRY_FACTOR * MAX_CHUNK_BYTES);

	struct member *members = malloc(size * sizeof(*members));
	const void **inputs = malloc(size * sizeof(*inputs));
	bool has_memory = members && inputs && (size <= SUM_MAX_INPUTS || collectives->carry);
	kvl_group *group = has_memory ? slab_take(&collectives->groups) : NULL;

	if (!group) {
		free(members);
		free(inputs);
		return kvi_fail_memory("a group");
	}
	*group = (kvl_group){.collectives = collectives,
			     .members = members,
			     .inputs = inputs,
			     .size = size,
			     .rank = rank,
			     .is_open = true,
			     .timeout = NEVER,
			     .unlinked = size,
			     .unpaired = size - 1,
			     .untold = size - 1,
			     .own_chunk_bytes = MAX_CHUNK_BYTES,
			     .chunk_bytes = MAX_CHUNK_BYTES,
			     .end = UINT64_MAX,
			     .closer = rank};
	list_init(&group->waiting);
	list_init(&group->launch_node);
	list_init(&group->pending_calls);
	list_init(&group->pending_messages);
	kvi_text_copy(group->name, sizeof(group->name), name);
	init_members(group, workers);
	for_each_member(member, group) if (!member_is_self(member)) approach(member);
	note_link_settled(group_self(group));
	*opened = group;
	return 0;
}
