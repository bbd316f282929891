/* The library's own threads, and waiting with a deadline. */
#pragma once

#include <pthread.h>

#include "base/util.h"

struct thread {
	pthread_t id;
	bool running;
};

/* The thread takes no signals: they are the program's. */
int kvi_thread_start(struct thread *thread, const char *name, void *(*main)(void *),
		     void *argument);
/* Harmless if it never started, or was joined before. */
void kvi_thread_join(struct thread *thread);

/* A condition variable on the monotonic clock. */
void kvi_cond_init(pthread_cond_t *cond);
void kvi_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, uint64_t deadline);
/* False, and without the lock, if the time runs out. */
bool kvi_mutex_lock_within(pthread_mutex_t *lock, uint64_t patience);

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("yield");
#endif
}
