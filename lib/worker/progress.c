/*
 * Who drives the links. A waiting caller does, so that a reply reaches it with no hand-off; other
 * callers then wait for it. With ops pending and no caller waiting, the background thread does.
 *
 * The background thread sleeps without consuming events, so a caller takes over by just starting
 * to drive. A program of blocking calls never wakes it.
 */
#include <sched.h>

#include "worker/state.h"

/* A caller asleep on `changed`. It takes the lock back without being counted as a contender. */
struct waiter {
	struct list node;
	uint64_t wakes_at; /* 0 once notified */
};

void kvi_worker_lock(struct worker *worker)
{
	if (pthread_mutex_trylock(&worker->lock) == 0)
		return;
	atomic_fetch_add_explicit(&worker->contenders, 1, memory_order_relaxed);
	pthread_mutex_lock(&worker->lock);
	atomic_fetch_sub_explicit(&worker->contenders, 1, memory_order_relaxed);
}

bool kvi_worker_lock_within(struct worker *worker, uint64_t patience)
{
	atomic_fetch_add_explicit(&worker->contenders, 1, memory_order_relaxed);

	bool locked = kvi_mutex_lock_within(&worker->lock, patience);

	atomic_fetch_sub_explicit(&worker->contenders, 1, memory_order_relaxed);
	return locked;
}

static bool a_waiter_is_awake(const struct worker *worker)
{
	list_for_each(struct waiter, waiter, &worker->waiters, node)
		if (waiter->wakes_at != NEVER && waiter->wakes_at <= clock_now())
			return true;
	return false;
}

/* A mutex isn't fair: a driver that only unlocked and locked would keep it. */
static void let_others_in(struct worker *worker)
{
	if (!atomic_load_explicit(&worker->contenders, memory_order_relaxed) &&
	    !a_waiter_is_awake(worker))
		return;
	worker_unlock(worker);
	sched_yield();
	pthread_mutex_lock(&worker->lock);
}

void kvi_progress_notify(struct worker *worker)
{
	if (list_empty(&worker->waiters))
		return;
	list_for_each(struct waiter, waiter, &worker->waiters, node)
		waiter->wakes_at = 0;
	pthread_cond_broadcast(&worker->changed);
}

static void finish_turn(struct worker *worker)
{
	list_drain(struct transfer, transfer, &worker->group.finished, node)
		kvi_piece_transfer_done(worker, transfer->owner);
	kvi_poll_group_flush(&worker->group);
}

static bool poll_links(struct worker *worker)
{
	bool worked = kvi_poll_group_poll(&worker->group);

	finish_turn(worker);
	return worked;
}

static void sleep_on_links(struct worker *worker, uint64_t deadline)
{
	struct reactor_events events;

	if (!kvi_poll_group_arm(&worker->group)) {
		poll_links(worker);
		return;
	}
	worker_unlock(worker);
	kvi_reactor_wait(&worker->group.reactor, deadline, &events);
	kvi_worker_lock(worker);
	if (worker->failure.status) /* the links that the events name are gone */
		return;
	kvi_reactor_dispatch(&worker->group.reactor, &events);
	finish_turn(worker);
}

/* Looks for stalled ops and dead paths, and returns when to look again. */
static uint64_t keep_watch(struct worker *worker, uint64_t now)
{
	uint64_t next_report = kvi_worker_watch_stalls(worker, now);

	if (!worker->group.socket_links || !worker->group.peer_timeout ||
	    list_empty(&worker->pending))
		return next_report;
	if (now >= worker->next_path_check) {
		worker->next_path_check = now + worker->group.peer_timeout / 4;
		for (size_t lane = 0; lane < worker->control->lane_count; lane++)
			kvi_link_check_path(worker->routes[lane].link);
	}
	return min_u64(next_report, worker->next_path_check);
}

/* Only the driver touches the spin, so it needs no lock. */
static uint64_t relax(struct worker *worker, uint64_t now)
{
	if (!worker->spin.yields)
		return spin_relax(&worker->spin, now);
	worker_unlock(worker);
	now = spin_relax(&worker->spin, now);
	kvi_worker_lock(worker);
	return now;
}

static void drive(struct worker *worker, bool (*done)(const void *), const void *subject,
		  uint64_t now, uint64_t deadline)
{
	uint64_t next_look = worker->has_sole_caller ? now
			     : deadline == NEVER     ? now + STUCK_PATIENCE
						     : NEVER;

	worker->spin.last_work = now;
	worker->driven = true;
	do {
		if (now >= next_look)
			next_look = kvi_worker_look_if_stuck(worker, false, now);

		uint64_t next_report = min_u64(keep_watch(worker, now), next_look);
		bool worked = true;

		if (now >= deadline || spin_goes_on(&worker->spin, now))
			worked = poll_links(worker);
		else
			sleep_on_links(worker, min_u64(deadline, next_report));
		if (done(subject))
			break;
		let_others_in(worker);
		now = clock_now();
		if (worked)
			worker->spin.last_work = now;
		else if (now < deadline)
			now = relax(worker, now);
	} while (now < deadline && !done(subject));
	worker->driven = false;
	kvi_progress_notify(worker);
}

/* `done` is true once the job has failed. */
bool kvi_progress_await(struct worker *worker, bool (*done)(const void *), const void *subject,
			int timeout_ms)
{
	if (done(subject))
		return true;

	uint64_t now = clock_now();
	uint64_t deadline = timeout_ms < 0 ? NEVER : now + (uint64_t)timeout_ms * MILLISECOND;

	while (worker->driven && now < deadline && !done(subject)) {
		struct waiter waiter = {.wakes_at = deadline};

		list_append(&worker->waiters, &waiter.node);
		kvi_cond_wait_until(&worker->changed, &worker->lock, deadline);
		list_remove(&waiter.node);
		now = clock_now();
	}
	if (!worker->driven && !done(subject))
		drive(worker, done, subject, now, deadline);
	return done(subject);
}

static bool needs_background(const struct worker *worker)
{
	return !worker->driven && !worker->failure.status &&
	       (worker->listening || !list_empty(&worker->pending));
}

void kvi_progress_hand_over(struct worker *worker)
{
	if (!needs_background(worker))
		return;
	if (worker->background_state == BACKGROUND_IDLE)
		pthread_cond_signal(&worker->background_needed);
	else if (worker->background_state == BACKGROUND_ASLEEP_ON_LINKS &&
		 !worker->group.reactor.armed)
		poll_group_wake(&worker->group); /* a caller has disarmed them since */
}

/* It doesn't spin: the program is computing, and wants its CPUs. */
static void drive_in_background(struct worker *worker)
{
	struct reactor_events events;

	kvi_reactor_wait(&worker->group.reactor, 0, &events);
	kvi_reactor_dispatch(&worker->group.reactor, &events);
	finish_turn(worker);
	let_others_in(worker);
	if (!needs_background(worker))
		return;

	uint64_t next_report = min_u64(keep_watch(worker, clock_now()), kvi_lease_watch(worker));

	if (!kvi_poll_group_arm(&worker->group)) {
		finish_turn(worker);
		return;
	}
	worker->background_state = BACKGROUND_ASLEEP_ON_LINKS;
	worker_unlock(worker);
	kvi_reactor_await_events(&worker->group.reactor, next_report);
	pthread_mutex_lock(&worker->lock);
}

static void *background_main(void *argument)
{
	struct worker *worker = argument;

	pthread_mutex_lock(&worker->lock);
	while (!worker->retired) {
		if (needs_background(worker)) {
			worker->background_state = BACKGROUND_BUSY;
			drive_in_background(worker);
		} else {
			worker->background_state = BACKGROUND_IDLE;
			kvi_cond_wait_until(&worker->background_needed, &worker->lock,
					    kvi_lease_watch(worker));
		}
	}
	worker_unlock(worker);
	return NULL;
}

int kvi_progress_start(struct worker *worker)
{
	return kvi_thread_start(&worker->background, "kvl-progress", background_main, worker);
}

void kvi_progress_stop(struct worker *worker)
{
	if (!worker->background.running)
		return;
	kvi_worker_lock(worker);
	worker->retired = true;
	pthread_cond_signal(&worker->background_needed);
	poll_group_wake(&worker->group);
	worker_unlock(worker);
	kvi_thread_join(&worker->background);
}
