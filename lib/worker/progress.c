#include "worker/progress.h"

/* Returns whether there was work for the groups. */
static bool finish_turn(struct progress *progress)
{
	struct collectives *collectives = progress->collectives;

	collectives_end_gathering(collectives);

	bool has_work = collectives_have_work(collectives);

	stuck_note_news(progress->dispatcher->stuck, collectives->mesh.news);
	if (has_work)
		kvi_collectives_advance(collectives);
	if (!list_empty(&progress->routes->group.finished))
		kvi_routes_finish_reads(progress->routes);
	if (!list_empty(&progress->segments->answered))
		kvi_segments_advance(progress->segments);
	if (!list_empty(&progress->dispatcher->pool.answered))
		kvi_dispatcher_advance(progress->dispatcher);
	if (objects_have_work(progress->objects))
		kvi_objects_advance(progress->objects);
	kvi_poll_group_flush(&progress->routes->group);
	return has_work;
}

/* False if there turned out to be work, and the caller must not sleep. */
static bool arm(struct progress *progress)
{
	return !collectives_have_work(progress->collectives) &&
	       !objects_have_work(progress->objects) &&
	       kvi_poll_group_arm(&progress->routes->group);
}

static bool poll_links(struct progress *progress)
{
	bool worked = kvi_poll_group_poll(&progress->routes->group);

	return finish_turn(progress) || worked;
}

static void sleep_on_links(struct progress *progress, uint64_t deadline)
{
	struct poll_group *group = &progress->routes->group;
	struct reactor_events events;

	if (!arm(progress)) {
		poll_links(progress);
		return;
	}

	unsigned unwatched = group->reactor.unwatched;

	deadline = min_u64(deadline, group->next_poll);
	lock_release(progress->lock);
	kvi_reactor_wait(&group->reactor, deadline, &events);
	spin_note_waking(&progress->spin, clock_now());
	kvi_lock(progress->lock);
	if (progress->routes->failure.status)
		return;
	if (group->reactor.unwatched != unwatched) /* the others will be reported again */
		events.count = 0;
	kvi_reactor_dispatch(&group->reactor, &events);
	finish_turn(progress);
}

static bool has_slow_work(const struct progress *progress)
{
	return dispatcher_has_compression(progress->dispatcher) || progress->segments->unstaged ||
	       staging_needs_trim(progress->buffers);
}

static bool links_need_driver(const struct progress *progress)
{
	const struct dispatcher *dispatcher = progress->dispatcher;

	return !progress->driven && !progress->routes->failure.status &&
	       (dispatcher->count > dispatcher->compressing || progress->segments->listening ||
		!list_empty(&progress->segments->pending) || progress->objects->count ||
		collectives_need_driver(progress->collectives) ||
		progress->routes->group.backlogged_links);
}

/* Only ops are left for a returning caller. The rest may be holding up a peer. */
static bool driver_can_wait(const struct progress *progress)
{
	return handoff_can_wait(&progress->handoff) && !progress->segments->listening &&
	       list_empty(&progress->segments->pending) && !progress->collectives->mesh.unsettled &&
	       !progress->routes->group.backlogged_links;
}

static void find_driver(struct progress *progress)
{
	if (!progress->dispatcher->count && !progress->collectives->pending &&
	    !progress->objects->active)
		progress->handoff.is_urgent = false;
	if (!links_need_driver(progress))
		return;
	if (!progress->segments->listening)
		handoff_note_leaving(&progress->handoff, clock_now());
	if (progress->background_state == BACKGROUND_IDLE ||
	    (progress->background_state == BACKGROUND_DOZING && !driver_can_wait(progress)))
		pthread_cond_signal(&progress->background_needed);
	else if (progress->background_state == BACKGROUND_ASLEEP_ON_LINKS &&
		 (!progress->routes->group.reactor.armed || /* a caller has disarmed them since */
		  collectives_have_work(progress->collectives)))
		poll_group_wake(&progress->routes->group);
}

/* One item of it, by a thread that doesn't drive. */
static void do_slow_work(struct progress *progress)
{
	struct op *op = dispatcher_has_compression(progress->dispatcher)
				? kvi_dispatcher_claim_compression(progress->dispatcher)
				: NULL;

	find_driver(progress);
	if (op)
		kvi_dispatcher_compress(progress->dispatcher, op);
	else if (progress->segments->unstaged)
		kvi_segments_stage(progress->segments);
	else
		kvi_staging_trim(progress->buffers);
	kvi_poll_group_flush(&progress->routes->group);
}

void kvi_progress_send(struct progress *progress, size_t count)
{
	struct poll_group *group = &progress->routes->group;

	if (collectives_have_work(progress->collectives))
		kvi_collectives_advance(progress->collectives);
	kvi_poll_group_flush(group);
	/* This thread may have completed the driver's op on a group, or left it work. */
	if (progress->driven && group->reactor.armed && progress->collectives->neighbors)
		poll_group_wake(group);
	while (count-- && dispatcher_has_compression(progress->dispatcher))
		do_slow_work(progress);
}

void kvi_progress_read_peers(struct progress *progress)
{
	if (!progress->collectives->neighbors || progress->driven ||
	    !routes_are_open(progress->routes))
		return;
	poll_links(progress);
	kvi_progress_hand_over(progress);
}

void kvi_progress_wake(struct progress *progress)
{
	pthread_cond_signal(&progress->background_needed);
	poll_group_wake(&progress->routes->group);
}

void kvi_progress_hand_over(struct progress *progress)
{
	if (!list_empty(&progress->routes->group.dirty))
		kvi_poll_group_flush(&progress->routes->group);
	if (has_slow_work(progress))
		kvi_progress_wake(progress);
	else
		find_driver(progress);
}

/* Only the driver touches the spin, so it needs no lock. */
static uint64_t relax(struct progress *progress, uint64_t now)
{
	if (!spin_yields(&progress->spin, now))
		return spin_relax(&progress->spin, now);
	lock_release(progress->lock);
	now = spin_relax(&progress->spin, now);
	kvi_lock(progress->lock);
	return now;
}

/*
 * Lanes want no CPU for a collective, so its answer usually comes at once. If it doesn't, the other
 * member may be waiting for this very CPU.
 */
static uint64_t patience(const struct progress *progress)
{
	enum crowding crowding = progress->routes->control->crowding;

	if (progress->collectives->pending && !progress->dispatcher->count)
		return crowding == CROWDED_BY_WORKERS ? 0 : SPIN_SHORT_PATIENCE;
	return crowding == CROWDED_NEVER ? NEVER : 0;
}

/* Polls at least once. Ends early when there is slow work. */
static void drive(struct progress *progress, bool (*done)(const void *), const void *subject,
		  uint64_t now, uint64_t deadline)
{
	uint64_t next_look = progress->dispatcher->stuck->has_sole_caller ? now
			     : deadline == NEVER                          ? now + STUCK_PATIENCE
									  : NEVER;

	spin_note_work(&progress->spin, now);
	progress->spin.patience = patience(progress);
	progress->driven = true;
	do {
		if (now >= next_look)
			next_look = kvi_watch_look_if_stuck(&progress->watch, now);

		uint64_t next_report = min_u64(kvi_watch_pending(&progress->watch, now), next_look);
		bool worked = true;

		if (now >= deadline || spin_goes_on(&progress->spin, now) ||
		    has_slow_work(progress))
			worked = poll_links(progress);
		else
			sleep_on_links(progress, min_u64(deadline, next_report));
		if (done(subject) || has_slow_work(progress))
			break;
		kvi_lock_yield(progress->lock);
		now = clock_now();
		if (worked)
			spin_note_work(&progress->spin, now);
		else if (now < deadline)
			now = relax(progress, now);
	} while (now < deadline && !done(subject) && !progress->routes->failure.status);
	progress->driven = false;
	kvi_lock_notify(progress->lock);
}

bool kvi_progress_await(struct progress *progress, bool (*done)(const void *), const void *subject,
			int timeout_ms)
{
	if (progress->handoff.left_at)
		handoff_note_return(&progress->handoff, clock_now());
	if (done(subject))
		return true;

	uint64_t now = clock_now();
	uint64_t deadline = timeout_ms < 0 ? NEVER : now + (uint64_t)timeout_ms * MILLISECOND;

	for (;;) {
		if (!progress->driven && !progress->routes->failure.status) {
			drive(progress, done, subject, now, deadline);
			/* A caller that must leave hands it over. */
			if (has_slow_work(progress) && timeout_ms && !done(subject))
				do_slow_work(progress);
		} else if (now < deadline) {
			kvi_lock_sleep(progress->lock, deadline);
		}
		if (done(subject))
			return true;
		now = clock_now();
		if (now >= deadline)
			return false;
	}
}

static uint64_t watch_lease(struct progress *progress)
{
	return routes_are_open(progress->routes) ? kvi_lease_watch(&progress->dispatcher->lease)
						 : NEVER;
}

/* It doesn't spin: the program is computing, and wants its CPUs. */
static void drive_in_background(struct progress *progress)
{
	struct poll_group *group = &progress->routes->group;
	struct reactor_events events;

	kvi_reactor_wait(&group->reactor, 0, &events);
	kvi_reactor_dispatch(&group->reactor, &events);
	finish_turn(progress);
	kvi_lock_yield(progress->lock);
	if (!links_need_driver(progress) || has_slow_work(progress))
		return;

	uint64_t next_report =
		min_u64(kvi_watch_pending(&progress->watch, clock_now()), watch_lease(progress));

	if (!arm(progress)) {
		finish_turn(progress);
		return;
	}
	next_report = min_u64(next_report, group->next_poll);
	progress->background_state = BACKGROUND_ASLEEP_ON_LINKS;
	lock_release(progress->lock);
	kvi_reactor_await_events(&group->reactor, next_report);
	pthread_mutex_lock(&progress->lock->mutex);
}

static void rest(struct progress *progress, bool dozes)
{
	uint64_t next_look = dozes ? clock_now() + HANDOFF_DOZE : NEVER;

	progress->background_state = dozes ? BACKGROUND_DOZING : BACKGROUND_IDLE;
	kvi_cond_wait_until(&progress->background_needed, &progress->lock->mutex,
			    min_u64(next_look, watch_lease(progress)));
}

static void *background_main(void *argument)
{
	struct progress *progress = argument;

	kvi_lock(progress->lock);
	while (!progress->routes->retired) {
		progress->background_state = BACKGROUND_BUSY;
		if (has_slow_work(progress))
			do_slow_work(progress);

		bool dozes = handoff_look(&progress->handoff);

		if (links_need_driver(progress) && !(dozes && driver_can_wait(progress)))
			drive_in_background(progress);
		else if (!has_slow_work(progress) && !progress->routes->retired)
			rest(progress, dozes);
	}
	lock_release(progress->lock);
	return NULL;
}

void kvi_progress_init(struct progress *progress)
{
	progress->watch = (struct watch){.routes = progress->routes,
					 .dispatcher = progress->dispatcher,
					 .segments = progress->segments,
					 .objects = progress->objects,
					 .collectives = progress->collectives};
	kvi_cond_init(&progress->background_needed);
}

int kvi_progress_start(struct progress *progress)
{
	struct routes *routes = progress->routes;

	routes->group.port_roles = routes->control->port_users.roles;
	routes->group.port_processes = routes->control->port_users.workers;
	progress->spin = kvi_control_spin(routes->control);
	return kvi_thread_start(&progress->background, "kvl-progress", background_main, progress);
}

void kvi_progress_destroy(struct progress *progress)
{
	if (progress->background.running) {
		kvi_lock(progress->lock);
		progress->routes->retired = true;
		kvi_progress_wake(progress);
		lock_release(progress->lock);
		kvi_thread_join(&progress->background);
	}
	pthread_cond_destroy(&progress->background_needed);
}
