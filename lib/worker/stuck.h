/*
 * Tells the scheduler when this worker can do nothing until another does; see cluster/deadlock.c.
 *
 * Any thread may make any call, so that is certain only if the thread which waits is the program's
 * only one, or the program has said that no other will call.
 */
#pragma once

#include "request/strand.h"

/* Of the first work item of STRAND_BARRIERS. */
enum barrier_state { BARRIER_MOVES, BARRIER_AWAITS_OPS, BARRIER_AWAITS_OTHERS };

struct stuck {
	struct control_client *control;
	const struct strands *strands;
	enum barrier_state barrier;
	bool has_sole_caller;
	bool is_reported;
	uint64_t news; /* from other workers, as of the report */
	uint64_t next_look;
};

/* Whether the calling thread is the only one that can make a call. */
bool kvi_stuck_caller_is_alone(struct stuck *stuck, uint64_t now);
/* `where` is the oldest op: `a push of key "w"`. */
void kvi_stuck_report(struct stuck *stuck, struct control_stuck report, const char *where);
void kvi_stuck_retract(struct stuck *stuck);

/* Whether a work item is pending that may move on without another worker. */
static inline bool stuck_work_moves(const struct stuck *stuck)
{
	size_t barriers = strand_length(stuck->strands, STRAND_BARRIERS);

	return stuck->strands->count > barriers || (barriers && stuck->barrier == BARRIER_MOVES);
}

/* Before anything that a stuck worker would not do. */
static inline void stuck_note_progress(struct stuck *stuck)
{
	if (stuck->is_reported)
		kvi_stuck_retract(stuck);
}

static inline void stuck_note_news(struct stuck *stuck, uint64_t news)
{
	if (stuck->is_reported && news != stuck->news)
		kvi_stuck_retract(stuck);
}
