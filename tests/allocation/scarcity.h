/*
 * Stands between the library and the calls that give it memory, descriptors and threads. The linker
 * puts it there, so calls from within other libraries are left alone.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

enum { MAX_SITES = 256 };

/*
 * A place in the code that asks. Threads interleave anew in each run, so each place counts alone.
 */
struct site {
	const void *_Atomic address;
	atomic_uint count;
};

struct shortage {
	/* The call that fails: which one from this address, counting from 1. NULL for none. */
	const void *address;
	unsigned turn;
	bool lasting; /* every call after it fails too, from anywhere */

	atomic_bool has_begun;
	struct site sites[MAX_SITES]; /* ends at the first with no address */
};

/* From here on, counts this process's calls in `shortage`. */
void scarcity_begin(struct shortage *shortage);
void scarcity_change(struct shortage *shortage);
/* Fails the test unless all that was taken since the beginning has been given back. */
void scarcity_check_nothing_is_held(void);
