/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Tells the scheduler when this worker can do nothing until another does; see cluster/deadlock.c.
 *
 * Any thread may make any call, so that is certain only if the thread which waits is the program's
 * only one, or the program has said that no other will call.
 */
#pragma once

#include "cluster/control_client.h"

struct stuck {
	struct control_client *control;
	bool has_sole_caller;
	bool is_reported;
	uint64_t next_look;
};

/* Whether the calling thread is the only one that can make a call. */
bool kvi_stuck_caller_is_alone(struct stuck *stuck, uint64_t now);
/* With how many requests are at the lanes, and the oldest op's name; NULL in a barrier. */
void kvi_stuck_report(struct stuck *stuck, uint64_t requests, const char *op, const char *key);
void kvi_stuck_retract(struct stuck *stuck);

/* Before anything that a stuck worker would not do. */
static inline void stuck_note_progress(struct stuck *stuck)
{
	if (stuck->is_reported)
		kvi_stuck_retract(stuck);
}
