/*
 * Time in which this process ran. No clock of the kernel's stands still for Ctrl-Z, SIGSTOP or a
 * frozen cgroup, so a suspension is known by a gap between two regular ticks.
 */
#pragma once

#include "base/clock.h"
#include "base/thread.h"

#define SUSPENSION_TICK (50 * MILLISECOND)

/* Of the time between two ticks, which were meant to be at most SUSPENSION_TICK apart. */
static inline uint64_t suspension_between(uint64_t earlier, uint64_t later)
{
	return later - earlier > 3 * SUSPENSION_TICK ? later - earlier - SUSPENSION_TICK : 0;
}

/* Ticks on a thread of its own, for a caller that may block for long, as in a name's lookup. */
struct stopwatch {
	struct thread thread;
	pthread_mutex_t lock;
	pthread_cond_t changed;
	uint64_t last_tick, elapsed;
	bool stopping;
};

/* Stop it unless this fails. */
int kvi_stopwatch_start(struct stopwatch *stopwatch);
/* The time since its start, less every suspension. */
uint64_t kvi_stopwatch_read(struct stopwatch *stopwatch);
/* When, by clock_now, it will show `reading` if no suspension comes first. NEVER stays NEVER. */
uint64_t kvi_stopwatch_due(struct stopwatch *stopwatch, uint64_t reading);
void kvi_stopwatch_stop(struct stopwatch *stopwatch);
