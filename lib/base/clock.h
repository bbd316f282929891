/* Monotonic time, in nanoseconds. */
#pragma once

#include <limits.h>
#include <time.h>

#include "base/util.h"

#define MICROSECOND UINT64_C(1000)
#define MILLISECOND UINT64_C(1000000)
#define SECOND UINT64_C(1000000000)
#define NEVER UINT64_MAX

static inline uint64_t clock_read(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static inline uint64_t clock_now(void)
{
	return clock_read(CLOCK_MONOTONIC);
}

/* A time-out of 0 is none. */
static inline uint64_t deadline_after(uint64_t start, uint64_t timeout)
{
	return timeout ? start + timeout : NEVER;
}

/* For poll and epoll_wait: rounded up, and -1 for NEVER. */
static inline int milliseconds_until(uint64_t deadline)
{
	if (deadline == NEVER)
		return -1;
	uint64_t now = clock_now();
	return deadline <= now ? 0 : (int)min_u64(div_up(deadline - now, MILLISECOND), INT_MAX);
}

static inline double in_seconds(uint64_t nanoseconds)
{
	return (double)nanoseconds / (double)SECOND;
}
