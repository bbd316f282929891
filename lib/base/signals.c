#include "base/signals.h"

#include <errno.h>
#include <time.h>

void kvi_signals_block(struct signal_guard *guard)
{
	sigset_t blocked;

	sigemptyset(&blocked);
	sigaddset(&blocked, SIGPIPE);
	sigaddset(&blocked, SIGXFSZ);
	sigaddset(&blocked, SIGTTOU); /* a terminal then takes the write, and sends nothing */
	pthread_sigmask(SIG_BLOCK, &blocked, &guard->mask);
	sigpending(&guard->pending);
}

void kvi_signals_restore(const struct signal_guard *guard, bool failed)
{
	int cause = errno, number = cause == EPIPE ? SIGPIPE : SIGXFSZ;
	sigset_t caused;

	/* One that was pending before is the program's. */
	if (failed && (cause == EPIPE || cause == EFBIG) && !sigismember(&guard->pending, number)) {
		sigemptyset(&caused);
		sigaddset(&caused, number);
		sigtimedwait(&caused, NULL, &(struct timespec){0});
	}
	pthread_sigmask(SIG_SETMASK, &guard->mask, NULL);
	errno = cause;
}
