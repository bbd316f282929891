#include "store/round.h"

#include <stdio.h>

#include "base/error.h"

int kvi_membership_init(struct membership *membership, unsigned workers)
{
	*membership = (struct membership){
		.workers = workers,
		.is_member = calloc(workers, sizeof(bool)),
		.has_closed = calloc(workers, sizeof(bool)),
		.by_rank = calloc(workers, sizeof(struct announcement *)),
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

int kvi_membership_refuse_sum(const struct membership *membership, const char *key, uint32_t round)
{
	return kvi_fail(-ENOTCONN,
			"key \"%s\": the sum of round %u lacks %s, which %s closed. If workers may "
			"stop early, declare the key with KVL_KEY_UNEVEN (in Python, uneven=True)",
			key, round + 1,
			kvi_ranks_text("worker", membership->has_closed, membership->workers).text,
			membership->closed == 1 ? "has" : "have");
}

static const struct announcement *first_of(const struct list *announcements)
{
	return list_first(announcements, struct announcement, node);
}

static struct phrase intention(const struct announcement *announcement)
{
	struct phrase phrase;

	if (announcement->updater || !announcement->range.bytes) {
		snprintf(phrase.text, sizeof(phrase.text), "worker %u %s%s", announcement->rank,
			 announcement->updater ? "sets " : "pushes rows",
			 announcement->updater ? kvi_updater_text(announcement->updater).text : "");
		return phrase;
	}
	snprintf(phrase.text, sizeof(phrase.text),
		 "worker %u %s %" PRIu64 " bytes at offset %" PRIu64, announcement->rank,
		 announcement->root < 0 ? "pushes" : "broadcasts", announcement->range.bytes,
		 announcement->range.offset);
	if (announcement->root >= 0)
		kvi_text_append(phrase.text, sizeof(phrase.text), " from root %d",
				announcement->root);
	return phrase;
}

static bool same_updater(const struct updater *a, const struct updater *b)
{
	/* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): checked, so no NaN and no -0 */
	return a && b ? memcmp(a, b, sizeof(*a)) == 0 : a == b;
}

static int check_agreement(const struct list *ranked, const struct membership *membership,
			   const char *key)
{
	const struct announcement *first = first_of(ranked);

	list_for_each(struct announcement, other, ranked, node)
		if (other->number != first->number ||
		    !same_updater(other->updater, first->updater) || other->root != first->root ||
		    other->range.offset != first->range.offset ||
		    other->range.bytes != first->range.bytes)
			return kvi_fail(-EINVAL,
					"key \"%s\": the workers disagree on round %u: %s, but %s",
					key, first->number + 1, intention(first).text,
					intention(other).text);
	if (first->root >= 0 && !membership->is_member[first->root])
		return kvi_fail(
			-EINVAL,
			"key \"%s\": the broadcast's root, worker %d, has left or is an observer",
			key, first->root);
	return 0;
}

int kvi_round_take(struct round *round, struct membership *membership, const char *key,
		   struct list *ranked)
{
	int status = 0;

	list_init(ranked);
	round->count = 0;
	list_drain(struct announcement, announcement, &round->announcements, node) {
		if (!membership->by_rank[announcement->rank] &&
		    membership->is_member[announcement->rank]) {
			membership->by_rank[announcement->rank] = announcement;
			continue;
		}
		list_append(ranked, &announcement->node);
		status =
			kvi_fail(-EPROTO, "key \"%s\": worker %u is in a round that it can't be in",
				 key, announcement->rank);
	}
	for (unsigned rank = 0; rank < membership->workers; rank++) {
		if (membership->by_rank[rank])
			list_append(ranked, &membership->by_rank[rank]->node);
		membership->by_rank[rank] = NULL;
	}
	return status ? status : check_agreement(ranked, membership, key);
}

static bool *mark_present(const struct round *round, struct membership *membership)
{
	memset(membership->marks, 0, membership->workers);
	list_for_each(struct announcement, announcement, &round->announcements, node)
		membership->marks[announcement->rank] = true;
	return membership->marks;
}

const bool *kvi_round_mark_missing(const struct round *round, struct membership *membership)
{
	bool *marks = mark_present(round, membership);

	for (unsigned rank = 0; rank < membership->workers; rank++)
		marks[rank] = membership->is_member[rank] && !marks[rank];
	return marks;
}

int kvi_round_describe(const struct round *round, struct membership *membership, char *text,
		       size_t size)
{
	uint32_t number = first_of(&round->announcements)->number;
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
