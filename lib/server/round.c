#include "server/round.h"

#include <stdio.h>

#include "base/error.h"

int kvi_membership_init(struct membership *membership, unsigned workers)
{
	*membership = (struct membership){
		.workers = workers,
		.is_member = calloc(workers, sizeof(bool)),
		.has_closed = calloc(workers, sizeof(bool)),
		.by_rank = calloc(workers, sizeof(struct request *)),
		.marks = calloc(workers, sizeof(bool)),
	};
	if (!membership->is_member || !membership->has_closed || !membership->by_rank ||
	    !membership->marks)
		return kvi_fail_memory("the list of members");
	return 0;
}

void kvi_membership_destroy(struct membership *membership)
{
	free(membership->is_member);
	free(membership->has_closed);
	free(membership->by_rank);
	free(membership->marks);
}

void kvi_membership_set(struct membership *membership, unsigned rank, bool is_member)
{
	membership->count += (unsigned)is_member - (unsigned)membership->is_member[rank];
	membership->is_member[rank] = is_member;
}

void kvi_membership_note_closed(struct membership *membership, unsigned rank)
{
	membership->closed += membership->is_member[rank];
	membership->has_closed[rank] |= membership->is_member[rank];
}

/* NULL unless it changes the updater. */
static const struct updater *updater_of(const struct request *request)
{
	return request->record.kind == OP_SET_UPDATER ? (const struct updater *)request->body.input
						      : NULL;
}

static int root_of(const struct request *request)
{
	return request->record.kind == KVL_OP_BROADCAST ? request->record.root : -1;
}

static struct phrase intention(const struct request *request)
{
	const struct updater *updater = updater_of(request);
	struct phrase phrase;

	if (request->body.buffered) {
		snprintf(phrase.text, sizeof(phrase.text), "worker %u %s%s", request->rank,
			 updater ? "sets " : "pushes rows",
			 updater ? kvi_updater_text(updater).text : "");
		return phrase;
	}
	snprintf(phrase.text, sizeof(phrase.text),
		 "worker %u %s %" PRIu64 " bytes at offset %" PRIu64, request->rank,
		 root_of(request) < 0 ? "pushes" : "broadcasts", request->record.bytes,
		 request->record.offset);
	if (root_of(request) >= 0)
		kvi_text_append(phrase.text, sizeof(phrase.text), " from root %d",
				root_of(request));
	return phrase;
}

static bool agree(const struct request *a, const struct request *b)
{
	if (a->record.round != b->record.round || a->body.buffered != b->body.buffered)
		return false;
	if (!a->body.buffered)
		return a->record.offset == b->record.offset && a->record.bytes == b->record.bytes &&
		       root_of(a) == root_of(b);

	const struct updater *of_a = updater_of(a), *of_b = updater_of(b);

	/* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): checked, so no NaN and no -0 */
	return of_a && of_b ? memcmp(of_a, of_b, sizeof(*of_a)) == 0 : of_a == of_b;
}

static int check_agreement(const struct list *ranked, const struct membership *membership,
			   const char *key)
{
	const struct request *first = first_request(ranked);

	for_each_request(other, ranked)
		if (other != first && !agree(first, other))
			return kvi_fail(-EINVAL,
					"key \"%s\": the workers disagree on round %u: %s, but %s",
					key, first->record.round + 1, intention(first).text,
					intention(other).text);
	if (root_of(first) >= 0 && !membership->is_member[root_of(first)])
		return kvi_fail(
			-EINVAL,
			"key \"%s\": the broadcast's root, worker %d, has left or is an observer",
			key, root_of(first));
	return 0;
}

static int check_no_veto(const struct list *ranked, const char *key)
{
	for_each_request(request, ranked) {
		char reason[REASON_MAX + 1];

		if (request->record.kind != OP_VETO)
			continue;
		memcpy(reason, request->body.input, request->record.bytes);
		kvi_text_sanitize(reason, request->record.bytes + 1);
		return kvi_fail(-ENOMEM, "round %u of key \"%s\" was refused, for worker %u: %s",
				request->record.round + 1, key, request->rank, reason);
	}
	return 0;
}

static int check_complete(const struct list *ranked, const struct membership *membership,
			  const struct spec *spec)
{
	if (!membership->closed || spec->reduce != KVL_REDUCE_SUM || spec->flags & KVL_KEY_UNEVEN)
		return 0;
	for_each_request(request, ranked)
		if (op_is_push(request->record.kind) && request->body.contributes)
			return kvi_fail(-ENOTCONN,
					"key \"%s\": the sum of round %u lacks %s, which %s "
					"closed. If workers may stop early, declare the key with "
					"KVL_KEY_UNEVEN (in Python, uneven=True)",
					spec->name, request->record.round + 1,
					kvi_ranks_text("worker", membership->has_closed,
						       membership->workers)
						.text,
					membership->closed == 1 ? "has" : "have");
	return 0;
}

int kvi_round_take(struct round *round, struct membership *membership, const struct spec *spec,
		   struct list *ranked)
{
	int status = 0;

	list_init(ranked);
	for_each_request(request, &round->requests) {
		if (!membership->by_rank[request->rank] && membership->is_member[request->rank]) {
			membership->by_rank[request->rank] = request;
			continue;
		}
		list_append(ranked, &request->node);
		status =
			kvi_fail(-EPROTO, "key \"%s\": worker %u is in a round that it can't be in",
				 spec->name, request->rank);
	}
	list_init(&round->requests);
	round->count = 0;
	for (unsigned rank = 0; rank < membership->workers; rank++) {
		if (membership->by_rank[rank])
			list_append(ranked, &membership->by_rank[rank]->node);
		membership->by_rank[rank] = NULL;
	}
	if (!status)
		status = check_no_veto(ranked, spec->name);
	if (!status)
		status = check_agreement(ranked, membership, spec->name);
	return status ? status : check_complete(ranked, membership, spec);
}

static bool *mark_present(const struct round *round, const struct membership *membership)
{
	memset(membership->marks, 0, membership->workers);
	for_each_request(request, &round->requests)
		membership->marks[request->rank] = true;
	return membership->marks;
}

const bool *kvi_round_mark_missing(const struct round *round, const struct membership *membership)
{
	bool *marks = mark_present(round, membership);

	for (unsigned rank = 0; rank < membership->workers; rank++)
		marks[rank] = membership->is_member[rank] && !marks[rank];
	return marks;
}

int kvi_round_describe(const struct round *round, const struct membership *membership, char *text,
		       size_t size)
{
	uint32_t number = first_request(&round->requests)->record.round;
	struct phrase present =
		kvi_ranks_text("worker", mark_present(round, membership), membership->workers);
	const bool *marks = kvi_round_mark_missing(round, membership);
	int missing = -1;

	for (unsigned rank = membership->workers; rank-- > 0;)
		if (marks[rank])
			missing = (int)rank;
	snprintf(text, size, "for %s in round %u; in it: %s",
		 kvi_ranks_text("worker", marks, membership->workers).text, number + 1,
		 present.text);
	return missing;
}
