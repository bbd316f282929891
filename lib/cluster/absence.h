/* A node that was stopped past peer_timeout, and finds its peers gone, has itself to blame. */
#pragma once

#include <stdint.h>

#define ABSENCE_TEXT "was stopped for over %g s (peer_timeout), and the job has given it up"

struct absence {
	uint64_t explains_until; /* not for ever, since the whole job may have been stopped */
};

/* Call this before the heartbeat that is due goes out. */
static inline void absence_note(struct absence *absence, uint64_t now, uint64_t next_heartbeat,
				uint64_t heartbeat, uint64_t peer_timeout)
{
	if (peer_timeout && now > next_heartbeat &&
	    now - next_heartbeat + heartbeat >= peer_timeout)
		absence->explains_until = now + peer_timeout;
}
