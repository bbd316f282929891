/*
 * Whether a caller that leaves ops pending should wake the background thread.
 *
 * Waking it costs as much as a small round, and is in vain if the caller comes straight back to
 * wait. So while callers do that, and all pending ops are small, nobody wakes the thread. It dozes
 * instead, and takes over once a whole doze has passed with no such return.
 */
#pragma once

#include "base/clock.h"

/* Enough for the woken thread to have taken the caller's CPU meanwhile. */
#define HANDOFF_PROMPT (100 * MICROSECOND)
#define HANDOFF_DOZE MILLISECOND
#define HANDOFF_SMALL_BYTES (8 * KiB)

struct handoff {
	bool is_urgent;   /* a pending op is large, or its result goes to a descriptor */
	uint64_t left_at; /* when a caller last left ops pending; 0 once one has come back */
	uint64_t returns; /* prompt ones, since the last late one */
	uint64_t seen;    /* of them, by the background thread */
};

static inline void handoff_note_leaving(struct handoff *handoff, uint64_t now)
{
	if (handoff->left_at && now > handoff->left_at + HANDOFF_PROMPT)
		handoff->returns = handoff->seen = 0;
	handoff->left_at = now;
}

/* Of a caller that comes to wait, if `left_at` is set. */
static inline void handoff_note_return(struct handoff *handoff, uint64_t now)
{
	handoff->returns++;
	handoff_note_leaving(handoff, now);
	handoff->left_at = 0;
}

static inline bool handoff_can_wait(const struct handoff *handoff)
{
	return handoff->returns && !handoff->is_urgent;
}

/* For the background thread, each time it wakes: whether it should doze, if it isn't needed now. */
static inline bool handoff_look(struct handoff *handoff)
{
	bool has_new_returns = handoff->returns > handoff->seen;

	handoff->seen = handoff->returns;
	return has_new_returns;
}
