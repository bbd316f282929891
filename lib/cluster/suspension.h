/* A node that was stopped past peer_timeout, and finds its peers gone, has itself to blame. */
#pragma once

#include <stdint.h>

#define SUSPENSION_TEXT "was stopped for over %g s (peer_timeout), and the job has given it up"

struct suspension {
	uint64_t explains_until; /* not for ever, since the whole job may have been stopped */
};

/* Call this before the heartbeat that is due goes out. */
static inline void suspension_note(struct suspension *suspension, uint64_t now,
				   uint64_t next_heartbeat, uint64_t heartbeat,
				   uint64_t peer_timeout)
{
	if (peer_timeout && now > next_heartbeat &&
	    now - next_heartbeat + heartbeat >= peer_timeout)
		suspension->explains_until = now + peer_timeout;
}
