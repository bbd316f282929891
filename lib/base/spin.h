/*
 * Whether a thread that waits for news should poll for it or sleep.
 *
 * With a CPU to itself, it polls for a while after its last work. On a crowded host it yields
 * between polls, which hands the CPU to the thread that it waits for at a fraction of the cost of a
 * sleep and a wake-up. But a thread that computes keeps the CPU for a whole time slice, whereas a
 * sleeper would take it back on waking. So after a long yield it only sleeps, for long enough that
 * such yields can't take more than a small part of the time.
 *
 * Other programs can crowd a host too, and leave two threads that wait for each other on one CPU.
 * Each then polls in vain until it sleeps, and has its answer as soon as the other has done the
 * same. So a thread that is woken that soon, time after time, yields as on a crowded host, for as
 * long as a few yields bring each answer.
 */
#pragma once

#include <sched.h>

#include "base/clock.h"
#include "base/thread.h"

#define SPIN_SHORT_PATIENCE (4 * MICROSECOND)
#define SPIN_LONG_YIELD (250 * MICROSECOND)
#define SPIN_MAX_PAUSE SECOND /* the process may have been stopped */
enum { SPIN_PAUSE_FACTOR = 20 };
enum { SPIN_SOON = 3 }; /* budgets after the last work */
enum { SPIN_SIGNS = 4, SPIN_VAIN_YIELDS = 4 };

struct spin {
	uint64_t budget;   /* of polling, since the last work */
	uint64_t patience; /* of that, before it starts to yield; NEVER if it has a CPU to itself */
	uint64_t last_work, paused_until;
	unsigned signs;  /* in a row, that it shares its CPU with the thread that it waits for */
	unsigned yields; /* since the last work */
};

static inline bool spin_goes_on(const struct spin *spin, uint64_t now)
{
	return now - spin->last_work < spin->budget && now >= spin->paused_until;
}

static inline bool spin_yields(const struct spin *spin, uint64_t now)
{
	return now - spin->last_work >= spin->patience || spin->signs >= SPIN_SIGNS;
}

static inline void spin_note_work(struct spin *spin, uint64_t now)
{
	spin->last_work = now;
	spin->yields = 0;
}

static inline void spin_note_yield(struct spin *spin, uint64_t start, uint64_t end)
{
	if (++spin->yields > SPIN_VAIN_YIELDS)
		spin->signs = 0;
	if (end - start > SPIN_LONG_YIELD)
		spin->paused_until =
			end + min_u64((end - start) * SPIN_PAUSE_FACTOR, SPIN_MAX_PAUSE);
}

static inline void spin_note_waking(struct spin *spin, uint64_t now)
{
	uint64_t quiet = now - spin->last_work;

	if (quiet >= spin->budget && spin->signs < SPIN_SIGNS)
		spin->signs = quiet < SPIN_SOON * spin->budget ? spin->signs + 1 : 0;
}

/* After a poll that found nothing. Returns the time. */
static inline uint64_t spin_relax(struct spin *spin, uint64_t now)
{
	if (!spin_yields(spin, now)) {
		cpu_relax();
		return now;
	}
	sched_yield();

	uint64_t end = clock_now();

	spin_note_yield(spin, now, end);
	return end;
}
