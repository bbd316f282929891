/* When a long wait should say so: after the stall_warning, and whenever its length has doubled. */
#pragma once

#include "base/clock.h"

struct stall {
	uint64_t since, due;
};

static inline struct stall stall_begin(uint64_t now, uint64_t warning)
{
	return (struct stall){now, deadline_after(now, warning)};
}

/* True once each time that a report is due. */
static inline bool stall_due(struct stall *stall, uint64_t now)
{
	if (now < stall->due)
		return false;
	stall->due = now + (now - stall->since);
	return true;
}

static inline double stall_seconds(const struct stall *stall, uint64_t now)
{
	uint64_t tenths = (now - stall->since) / (SECOND / 10);

	return (double)tenths / 10;
}
