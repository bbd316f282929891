/*
 * Runs the ops that are a blocking exchange with the scheduler or the servers, as work items.
 *
 * A strand's items run one at a time, in the order posted, and strands don't hold each other up. A
 * caller that would only wait runs its item itself, if the strand is free. Other items run on the
 * strand's thread, which starts when it is first needed. Callers here hold the node's lock.
 */
#pragma once

#include "message/messenger.h"
#include "request/completion.h"

enum strand_id {
	STRAND_BARRIERS,     /* and saves and restores: a node is in one barrier at a time */
	STRAND_DECLARATIONS, /* and undeclarations and drops */
	STRAND_QUERIES,      /* what needs no order */
	STRAND_SENDS,        /* has no thread: the messenger runs them side by side */
	STRAND_COUNT,
};

enum work_state { WORK_NEW, WORK_AWAITS_TURN, WORK_RUNNING };

struct work {
	int (*run)(struct work *work); /* without the lock */
	enum strand_id strand;
	bool is_checkpoint;   /* it comes after the declarations that were posted before it */
	bool needs_messenger; /* so the message thread can't wait for it */
	bool is_allocated;    /* it is the start of a block from malloc, and is freed at its end */
	struct completion completion; /* with no target if no caller waits for one */

	enum work_state state;
	uint64_t declarations_before;
	struct list node;
};

struct strand {
	struct strands *strands;
	struct list pending;
	uint64_t posted, ended;
	struct thread thread;
};

struct strands {
	/* Set before the first work item is posted. */
	struct messenger *messenger;
	/* Optional. After a completion, for a caller that sleeps elsewhere than on the lock. */
	void (*wake)(void *context);
	void *context;

	struct node_lock *lock;
	struct strand by_id[STRAND_COUNT];
	size_t count;
	pthread_cond_t changed;
	bool stopping;
};

void kvi_strands_init(struct strands *strands, struct node_lock *lock);
/* Without the lock, once the job has ended: waits for the strands' threads. */
void kvi_strands_stop(struct strands *strands);
void kvi_strands_destroy(struct strands *strands);

/* Sees that a work item of this strand can be posted, even if the lock is released in between. */
int kvi_strands_reserve(struct strands *strands, enum strand_id id);
/* Takes over a list of such work items. Whoever starts a send ends it. */
void kvi_strands_post(struct strands *strands, struct list *posted);
/* With this thread's error. */
void kvi_work_end(struct strands *strands, struct work *work, int status);

/* Whether nothing is before a new item. If so the caller may run it, which releases the lock. */
bool kvi_work_has_turn(const struct strands *strands, const struct work *work);
int kvi_work_run_here(struct strands *strands, struct work *work);

/* -EDEADLK if the message thread would wait for itself: for new items, or for pending ones. */
int kvi_strands_check_blocking(const struct strands *strands, const struct list *unposted);
int kvi_strands_check_wait(const struct strands *strands, const struct waitable *awaited);

/* How many the program has yet to get a result for. */
unsigned kvi_strands_owed(const struct strands *strands);
bool kvi_strands_is_own_thread(const struct strands *strands);

static inline size_t strand_length(const struct strands *strands, enum strand_id strand)
{
	return strands->by_id[strand].posted - strands->by_id[strand].ended;
}
