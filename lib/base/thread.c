#include "base/thread.h"

#include <fenv.h>
#include <signal.h>

#include "base/clock.h"
#include "base/error.h"

int kvi_thread_start(struct thread *thread, const char *name, void *(*main)(void *), void *argument)
{
	sigset_t all, before;
	fenv_t arithmetic;

	/* With traps that the program has switched on, a sum that overflowed would raise SIGFPE. */
	feholdexcept(&arithmetic);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	int cause = pthread_create(&thread->id, NULL, main, argument);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	fesetenv(&arithmetic);
	if (cause) {
		errno = cause;
		return kvi_fail_errno("can't start thread %s (see ulimit -u)", name);
	}
	pthread_setname_np(thread->id, name);
	thread->running = true;
	return 0;
}

void kvi_thread_join(struct thread *thread)
{
	if (thread->running)
		pthread_join(thread->id, NULL);
	thread->running = false;
}

void kvi_cond_init(pthread_cond_t *cond)
{
	pthread_condattr_t attributes;

	pthread_condattr_init(&attributes);
	pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
	pthread_cond_init(cond, &attributes);
	pthread_condattr_destroy(&attributes);
}

bool kvi_mutex_lock_within(pthread_mutex_t *lock, uint64_t patience)
{
	uint64_t end = clock_read(CLOCK_REALTIME) + patience;
	const struct timespec deadline = {(time_t)(end / SECOND), (long)(end % SECOND)};

	return pthread_mutex_timedlock(lock, &deadline) == 0;
}

void kvi_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, uint64_t deadline)
{
	if (deadline == NEVER) {
		pthread_cond_wait(cond, lock);
		return;
	}

	struct timespec until = {(time_t)(deadline / SECOND), (long)(deadline % SECOND)};

	pthread_cond_timedwait(cond, lock, &until);
}
