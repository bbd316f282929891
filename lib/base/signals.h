/*
 * The kernel answers a write to a closed pipe, or past ulimit -f, with a signal that kills by
 * default. Between these calls the thread gets only the error, and the program's handlers see none.
 */
#pragma once

#include <signal.h>
#include <stdbool.h>

struct signal_guard {
	sigset_t mask, pending; /* as they were */
};

void kvi_signals_block(struct signal_guard *guard);
/* If a call has failed, errno must still be its own. It is left as it is. */
void kvi_signals_restore(const struct signal_guard *guard, bool failed);
