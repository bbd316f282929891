#include "request/lock.h"

#include <sched.h>

#include "base/clock.h"

/* It takes the mutex back without being counted as a contender. */
struct sleeper {
	struct list node;
	uint64_t wakes_at; /* 0 once notified */
};

void kvi_lock_init(struct node_lock *lock)
{
	pthread_mutex_init(&lock->mutex, NULL);
	kvi_cond_init(&lock->changed);
	list_init(&lock->sleepers);
}

void kvi_lock_destroy(struct node_lock *lock)
{
	pthread_cond_destroy(&lock->changed);
	pthread_mutex_destroy(&lock->mutex);
}

void kvi_lock(struct node_lock *lock)
{
	if (pthread_mutex_trylock(&lock->mutex) == 0)
		return;
	atomic_fetch_add_explicit(&lock->contenders, 1, memory_order_relaxed);
	pthread_mutex_lock(&lock->mutex);
	atomic_fetch_sub_explicit(&lock->contenders, 1, memory_order_relaxed);
}

bool kvi_lock_within(struct node_lock *lock, uint64_t patience)
{
	atomic_fetch_add_explicit(&lock->contenders, 1, memory_order_relaxed);

	bool locked = kvi_mutex_lock_within(&lock->mutex, patience);

	atomic_fetch_sub_explicit(&lock->contenders, 1, memory_order_relaxed);
	return locked;
}

static bool a_sleeper_is_awake(const struct node_lock *lock)
{
	list_for_each(struct sleeper, sleeper, &lock->sleepers, node)
		if (sleeper->wakes_at != NEVER && sleeper->wakes_at <= clock_now())
			return true;
	return false;
}

void kvi_lock_yield(struct node_lock *lock)
{
	if (!atomic_load_explicit(&lock->contenders, memory_order_relaxed) &&
	    !a_sleeper_is_awake(lock))
		return;
	lock_release(lock);
	sched_yield();
	pthread_mutex_lock(&lock->mutex);
}

void kvi_lock_sleep(struct node_lock *lock, uint64_t deadline)
{
	struct sleeper sleeper = {.wakes_at = deadline};

	list_append(&lock->sleepers, &sleeper.node);
	kvi_cond_wait_until(&lock->changed, &lock->mutex, deadline);
	list_remove(&sleeper.node);
}

bool kvi_lock_await(struct node_lock *lock, bool (*done)(const void *), const void *subject,
		    int timeout_ms)
{
	uint64_t deadline =
		timeout_ms < 0 ? NEVER : clock_now() + (uint64_t)timeout_ms * MILLISECOND;

	while (!done(subject) && clock_now() < deadline)
		kvi_lock_sleep(lock, deadline);
	return done(subject);
}

void kvi_lock_notify(struct node_lock *lock)
{
	if (list_empty(&lock->sleepers))
		return;
	list_for_each(struct sleeper, sleeper, &lock->sleepers, node)
		sleeper->wakes_at = 0;
	pthread_cond_broadcast(&lock->changed);
}
