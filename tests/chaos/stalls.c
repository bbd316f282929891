/*
 * Preloaded into tests, it brings out the orders of events that only a busy host would.
 *
 * A process that has started a thread of kvlane's draws a temper. Some must stay quick, since a
 * race needs one side to overtake the other.
 */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"

#define LONGEST_STALL (250 * MILLISECOND)
enum { LATE_CALLS = 16, STALL_ODDS = 4, STALL_HALVINGS = 6, STALLED_SHARE = 8 };

enum temper {
	QUICK,
	LATE,    /* its main thread stalls before each of its first calls */
	ERRATIC, /* any thread may stall as it sends or wakes, for an eighth of its life */
};

static _Atomic enum temper temper;
static atomic_bool has_temper;
static int late_calls;
static _Thread_local uint64_t first_seen, stalled;
static _Thread_local unsigned locks_held;

/* The function that one of ours hides. */
#define NEXT(name)                                                                                 \
	__extension__({                                                                            \
		static __typeof__(name) *_Atomic next;                                             \
		if (!next)                                                                         \
			next = (__typeof__(name) *)dlsym(RTLD_NEXT, #name);                        \
		atomic_load(&next);                                                                \
	})

static unsigned draw(unsigned count)
{
	unsigned number;

	return getrandom(&number, sizeof(number), 0) == sizeof(number) ? number % count : 0;
}

static void stall(uint64_t time)
{
	int kept = errno;

	usleep(time / MICROSECOND);
	stalled += time;
	errno = kept;
}

static void be_late(void)
{
	if (temper == LATE && !locks_held && gettid() == getpid() && late_calls < LATE_CALLS) {
		late_calls++;
		stall(LONGEST_STALL);
	}
}

static void be_erratic(void)
{
	if (temper != ERRATIC)
		return;

	uint64_t now = clock_now();

	if (!first_seen)
		first_seen = now;
	if (stalled <= LONGEST_STALL + (now - first_seen) / STALLED_SHARE && !draw(STALL_ODDS))
		stall(LONGEST_STALL >> draw(STALL_HALVINGS));
}

static void start_afresh(void)
{
	temper = QUICK;
	has_temper = false;
	late_calls = 0;
	first_seen = stalled = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, start_afresh);
}

int pthread_setname_np(pthread_t target_thread, const char *name)
{
	static const enum temper tempers[] = {QUICK, QUICK, LATE, ERRATIC};

	if (strncmp(name, "kvl-", 4) == 0 && !atomic_exchange(&has_temper, true))
		temper = tempers[draw(sizeof(tempers) / sizeof(*tempers))];
	return NEXT(pthread_setname_np)(target_thread, name);
}

/* A call into the library starts by taking a lock. */
int pthread_mutex_lock(pthread_mutex_t *mutex)
{
	be_late();
	locks_held++;
	return NEXT(pthread_mutex_lock)(mutex);
}

int pthread_mutex_trylock(pthread_mutex_t *mutex)
{
	be_late();

	int status = NEXT(pthread_mutex_trylock)(mutex);

	locks_held += !status;
	return status;
}

int pthread_mutex_unlock(pthread_mutex_t *mutex)
{
	locks_held -= locks_held > 0;
	return NEXT(pthread_mutex_unlock)(mutex);
}

ssize_t send(int fd, const void *buf, size_t n, int flags)
{
	be_erratic();
	return NEXT(send)(fd, buf, n, flags);
}

int epoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout)
{
	int count = NEXT(epoll_wait)(epfd, events, maxevents, timeout);

	if (count > 0)
		be_erratic();
	return count;
}
