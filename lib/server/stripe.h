/* The ordering's state. ordering.h has the calls. */
#pragma once

#include "base/slab.h"
#include "base/stall.h"
#include "server/round.h"
#include "server/sequencer.h"

/* A worker that holds no other back: one that isn't there, or a latecomer that isn't pushing. */
#define NOT_PACED UINT64_MAX

/* A key's part on one lane. */
struct stripe {
	struct store *store;
	unsigned requests; /* unanswered */
	int dropper;       /* the worker that dropped the key, or -1 */
	bool is_sync;
	bool initialised;
	struct round round;
	uint64_t last_arrival; /* in the round */
	struct sequencer sequencer;
	const struct op *first_write; /* while that is the only one to have started */
	uint64_t *pushes;             /* by rank, if staleness is bounded; or NOT_PACED */
	struct list paced_node;

	/* Ops that kvi_turn_next has yet to look at, and those that it has found must wait. */
	struct list unsorted, held;
	unsigned exclusive_held;
	bool retry_held; /* what the held ops wait for may have changed */
	struct list unsettled_node;

	/* On a sync stripe, replies go straight from the store, so a writer runs alone. */
	struct list queue;
	unsigned readers;
	unsigned lent; /* to links, whose writes of it for ops that have ended are unacknowledged */
	bool writing;
	uint32_t stamp; /* names the last write */
	bool cut_short; /* see REPLY_CUT_SHORT */
	/* The tasks of observers' pulls, which no writer waits for. tasks.c keeps this list. */
	struct list observers;

	struct list applying; /* buffered ops that have started; slices.c keeps these two */
	struct list slices_node;

	struct list stall_node; /* while it has a round open or ops held */
	struct stall stall;
};

/* The unit of ordering on a stripe: a whole round, or a request by itself. */
struct op {
	struct list node;
	struct stripe *stripe;
	struct list requests; /* in rank order */
	uint32_t kind, flags; /* of its first request */
	uint32_t inputs;      /* how many of the requests contribute; with none, it only reads */
	uint32_t stamp; /* of the write that it is, and once started of the one that it sees */
	unsigned rank;  /* unless it is a round */
	bool is_round;
	bool is_paced; /* by a staleness bound */
	bool is_void;  /* a set that came second, or a change of updater that was overtaken */
	bool observes; /* an observer's pull of a sync value */
	bool has_ticket;
	struct ticket ticket;
	uint32_t period; /* of a pull that is to linger */
	uint64_t linger_until;
};

struct ordering {
	struct membership membership;
	uint64_t stall_warning;
	uint64_t now; /* as of this turn of the owner's loop; 0 if that isn't known yet */
	struct slab ops;

	struct stripe **stripes; /* by key */
	size_t stripe_capacity, stripe_count;
	uint64_t value_bytes;  /* of all the stripes */
	struct list unsettled; /* stripes where an op may be able to start */
	struct list stalls;    /* stripes, oldest first */
	struct list paced;     /* stripes of bounded staleness */
	struct list lingering; /* ops */
	struct list answered;  /* requests whose replies are filled in, for the owner to take */

	uint32_t epoch;      /* how many writers have been lost */
	uint32_t admissions; /* of latecomers; each began a new numbering of the rounds */
	uint32_t restores;
	bool loading;   /* a restore has the stripes */
	bool exhausted; /* there was no memory for an op, so no more are made */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares a variable */
#define for_each_stripe(item, ordering)                                                            \
	for (size_t key = 0; key < (ordering)->stripe_capacity; key++)                             \
		for (struct stripe *item = (ordering)->stripes[key]; item; item = NULL)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline struct stripe *find_stripe(const struct ordering *ordering, uint32_t key)
{
	return key < ordering->stripe_capacity ? ordering->stripes[key] : NULL;
}

static inline uint64_t ordering_time(struct ordering *ordering)
{
	if (!ordering->now)
		ordering->now = clock_now();
	return ordering->now;
}

static inline enum request_state op_state(const struct op *op)
{
	return first_request(&op->requests)->state;
}

/* Keeps `stalls` up to date, after a change to the stripe's round or to its held ops. */
static inline void note_waiting(struct ordering *ordering, struct stripe *stripe)
{
	bool waits = stripe->round.count || !list_empty(&stripe->held);

	if (waits == !list_empty(&stripe->stall_node))
		return;
	if (waits) {
		stripe->stall = stall_begin(ordering_time(ordering), ordering->stall_warning);
		list_append(&ordering->stalls, &stripe->stall_node);
	} else {
		list_remove(&stripe->stall_node);
	}
}
