/* A lane's thread: its set-up, its loop and its end. */
#include "server/lane.h"

#include <sodium.h>
#include <stdio.h>

#include "net/acceptor.h"

#define INLINE_BUDGET (16 * MiB) /* for all of a lane's links */
#define MIN_INLINE_CREDIT (64 * KiB)
#define MAX_INLINE_CREDIT (2 * MiB)

void kvi_lane_exhausted(struct lane *lane)
{
	lane->exhausted = true;
	kvi_control_abort(lane->config.control, -ENOMEM, "ran out of memory for requests");
}

static void call(struct lane *lane, void (*function)(struct lane *, void *), void *argument)
{
	pthread_mutex_lock(&lane->call_lock);
	lane->call_argument = argument;
	atomic_store(&lane->call, function);
	poll_group_wake(&lane->group);
	while (atomic_load(&lane->call))
		pthread_cond_wait(&lane->call_done, &lane->call_lock);
	pthread_mutex_unlock(&lane->call_lock);
}

void kvi_lane_call(struct lane *lane, void (*function)(struct lane *, void *), void *argument)
{
	pthread_mutex_lock(&lane->caller_lock);
	if (lane->thread.running)
		call(lane, function, argument);
	pthread_mutex_unlock(&lane->caller_lock);
}

struct link_question {
	unsigned rank;
	struct report_link report;
};

static void report_link_here(struct lane *lane, void *argument)
{
	struct link_question *question = argument;

	question->report = kvi_peer_report(&lane->peers[question->rank]);
}

struct report_link kvi_lane_link_report(struct lane *lane, unsigned rank)
{
	struct link_question question = {.rank = rank};

	pthread_mutex_lock(&lane->caller_lock);
	if (lane->thread.running)
		call(lane, report_link_here, &question);
	else
		report_link_here(lane, &question);
	pthread_mutex_unlock(&lane->caller_lock);
	return question.report;
}

void kvi_lane_post_segment(struct lane *lane, struct segment *segment)
{
	pthread_mutex_lock(&lane->call_lock);
	list_append(&lane->outbox, &segment->node);
	if (!atomic_exchange(&lane->has_segments, true))
		poll_group_wake(&lane->group);
	pthread_mutex_unlock(&lane->call_lock);
}

static void take_segments(struct lane *lane)
{
	struct list segments;

	if (!atomic_load_explicit(&lane->has_segments, memory_order_relaxed))
		return;
	pthread_mutex_lock(&lane->call_lock);
	lane->has_segments = false;
	list_move_all(&segments, &lane->outbox);
	pthread_mutex_unlock(&lane->call_lock);
	list_drain(struct segment, segment, &segments, node) {
		struct peer *peer = &lane->peers[segment->rank];

		if (segment->incarnation != peer->incarnation) {
			kvi_messenger_sent(lane->config.messenger, segment);
			continue;
		}
		list_append(&peer->segments, &segment->node);
		kvi_peer_send_segments(peer);
	}
}

void kvi_lane_post_query(struct lane *lane, uint32_t query)
{
	lane->query = (uint64_t)query + 1;
	poll_group_wake(&lane->group);
}

static void answer_query(struct lane *lane)
{
	if (atomic_load_explicit(&lane->query, memory_order_relaxed))
		kvi_lane_report(lane, (uint32_t)(atomic_exchange(&lane->query, 0) - 1));
}

static void answer_call(struct lane *lane)
{
	if (!atomic_load_explicit(&lane->call, memory_order_acquire))
		return;
	pthread_mutex_lock(&lane->call_lock);
	atomic_load (&lane->call)(lane, lane->call_argument);
	atomic_store(&lane->call, NULL);
	pthread_cond_signal(&lane->call_done);
	pthread_mutex_unlock(&lane->call_lock);
}

/* Returns when the next is due. */
static uint64_t run_timers(struct lane *lane)
{
	uint64_t next = kvi_lane_watch_stalls(lane);

	if (list_empty(&lane->lingering))
		return next;
	next = min_u64(next, kvi_turn_expire_lingering(lane));
	kvi_poll_group_flush(&lane->group);
	return next;
}

static void *lane_main(void *argument)
{
	struct lane *lane = argument;

	kvi_sum_reset_fp_environment();
	if (kvi_place_enter(lane->config.topology, lane->config.place))
		kvi_log(lane->logger, LOG_WARN, "lane %u %s; bind=none doesn't try",
			lane->config.index, kvl_error());

	while (!lane->stopping) {
		uint64_t next_timer = run_timers(lane);
		bool has_work = lane->runnable.top || !list_empty(&lane->group.finished);
		bool worked = true;

		if (has_work || spin_goes_on(&lane->spin, lane->now)) {
			worked = kvi_poll_group_poll(&lane->group);
		} else {
			lane->now = 0;
			kvi_poll_group_sleep(&lane->group, next_timer);
		}
		answer_call(lane);
		answer_query(lane);
		take_segments(lane);
		worked |= kvi_tasks_run(lane);
		kvi_poll_group_flush(&lane->group);

		lane->now = clock_now();
		if (worked)
			lane->spin.last_work = lane->now;
		else
			lane->now = spin_relax(&lane->spin, lane->now);
	}
	return NULL;
}

static void close_acceptor(struct lane *lane)
{
	kvi_acceptor_close(lane->acceptor);
	lane->acceptor = NULL;
}

static void acceptor_failed(void *owner, int status)
{
	struct lane *lane = owner;

	kvi_control_abort(lane->config.control, status, kvl_error());
	/* Or callers, this node's own worker among them, would wait in vain. */
	close_acceptor(lane);
}

static int listen_on_tcp(struct lane *lane, struct address *address)
{
	const struct port_range *ports = &lane->group.options->ports;
	int status = -EADDRINUSE;

	for (unsigned port = ports->first; port <= ports->last && status == -EADDRINUSE; port++) {
		kvi_address_set_port(address, (uint16_t)port);
		status = kvi_acceptor_listen(lane->acceptor, address);
	}
	if (status == -EADDRINUSE && ports->first)
		return kvi_fail(status, "no port of %u-%u is free for lane %u: %s", ports->first,
				ports->last, lane->config.index, kvl_error());
	return status;
}

static int open_acceptor(struct lane *lane, struct address *address, struct control_lane *entry)
{
	const struct acceptor_config config = {.reactor = &lane->group.reactor,
					       .secret = &lane->config.control->lane_secret,
					       .logger = lane->logger,
					       .greeting_bytes = sizeof(struct link_hello),
					       .expected = lane->group.link_count,
					       .admit = kvi_peer_admit,
					       .failed = acceptor_failed,
					       .owner = lane};
	struct address local;
	int status = kvi_acceptor_open(&config, &lane->acceptor);

	randombytes_buf(entry->socket_id, ID_BYTES);
	kvi_address_unix(entry->socket_id, &local);
	if (!status)
		status = kvi_acceptor_listen(lane->acceptor, &local);
	if (!status)
		status = listen_on_tcp(lane, address);
	entry->port = kvi_address_port(address);
	return status;
}

static int open_peers(struct lane *lane)
{
	unsigned workers = lane->group.link_count;
	int status = kvi_membership_init(&lane->membership, workers);

	if (status)
		return status;
	lane->peers = calloc(workers, sizeof(*lane->peers));
	if (!lane->peers)
		return kvi_fail_memory("a lane");
	for (unsigned rank = 0; rank < workers; rank++) {
		const struct control_client *control = lane->config.control;
		bool taken = (int)rank < control->options->workers;
		bool observer = taken && control->workers[rank].observer;

		kvi_peer_init(&lane->peers[rank], lane, rank, taken, observer);
		kvi_membership_set(&lane->membership, rank, taken && !observer);
	}
	lane->inline_credit =
		clamp_u64(INLINE_BUDGET / workers, MIN_INLINE_CREDIT, MAX_INLINE_CREDIT);
	return 0;
}

static void place_values(void *owner, struct region *region)
{
	struct lane *lane = owner;

	kvi_place_memory(lane->config.topology, lane->config.place, region->base, region->size);
}

/* Only sync values are read by workers, or sent without a copy. */
static void place_and_pin_values(void *owner, struct region *region)
{
	struct lane *lane = owner;

	place_values(lane, region);
	if (!kvi_poll_group_register(&lane->group, region, REGION_REMOTE_READ))
		return;
	kvi_log(lane->logger, lane->told_of_memlock ? LOG_DEBUG : LOG_WARN,
		"%s. Until then pulls are copied by the CPUs, where they could be one-sided",
		kvl_error());
	lane->told_of_memlock = true;
}

static void unpin_values(void *owner, struct region *region)
{
	kvi_poll_group_deregister(&((struct lane *)owner)->group, region);
}

int kvi_lane_open(struct lane *lane, const struct lane_config *config, struct address *address,
		  struct control_lane *entry)
{
	static const struct arena_hooks sync_hooks = {place_and_pin_values, unpin_values};
	static const struct arena_hooks async_hooks = {place_values, unpin_values};
	const struct options *options = config->control->options;
	char name[16];

	*lane = (struct lane){
		.config = *config,
		.logger = config->control->logger,
		.group = {.options = options,
			  .logger = config->control->logger,
			  .handler = &kvi_peer_link_handler,
			  .link_count = config->control->assign.max_workers,
			  .peer_timeout = config->control->assign.peer_timeout,
			  .siblings = config->count - 1},
		.sync_values = {&sync_hooks, lane, "a value", .zeroed = true},
		.async_values = {&async_hooks, lane, "a value", .zeroed = true},
	};
	kvi_arena_init(&lane->sync_values);
	kvi_arena_init(&lane->async_values);
	kvi_slab_init(&lane->requests, sizeof(struct request));
	kvi_slab_init(&lane->tasks, sizeof(struct task));
	kvi_slab_init(&lane->chunks, sizeof(struct chunk));
	kvi_slab_init(&lane->transfers, sizeof(struct transfer));
	list_init(&lane->stalls);
	list_init(&lane->paced);
	list_init(&lane->lingering);
	list_init(&lane->outbox);
	pthread_mutex_init(&lane->caller_lock, NULL);
	pthread_mutex_init(&lane->call_lock, NULL);
	kvi_cond_init(&lane->call_done);
	snprintf(name, sizeof(name), "kvl-lane%u", config->index);

	int status = kvi_poll_group_open(&lane->group);

	if (!status)
		status = open_peers(lane);
	if (!status)
		status = open_acceptor(lane, address, entry);
	return status ? status : kvi_thread_start(&lane->thread, name, lane_main, lane);
}

static void start_here(struct lane *lane, void *argument)
{
	struct failure *failure = argument;
	int status = kvi_pool_open(lane);

	if (status)
		kvi_failure_set(failure, status, "%s", kvl_error());
	lane->spin = kvi_control_spin(lane->config.control);
	lane->started = true;
	for (unsigned rank = 0; rank < lane->membership.workers; rank++) {
		struct link *link = lane->peers[rank].link;

		lane->peers[rank].expected = false;
		if (link && link->failure.status)
			kvi_peer_link_handler.failed(link);
		else if (!status)
			kvi_parcels_admit_early(&lane->peers[rank]);
	}
}

int kvi_lane_start(struct lane *lane)
{
	struct failure failure = {0};

	kvi_lane_call(lane, start_here, &failure);
	return kvi_failure_raise(&failure);
}

static void stop_here(struct lane *lane, void *argument)
{
	(void)argument;
	lane->stopping = true;
}

void kvi_lane_stop(struct lane *lane)
{
	pthread_mutex_lock(&lane->caller_lock);
	if (lane->thread.running)
		call(lane, stop_here, NULL);
	kvi_thread_join(&lane->thread);
	pthread_mutex_unlock(&lane->caller_lock);
	close_acceptor(lane);
	for (unsigned rank = 0; lane->peers && rank < lane->membership.workers; rank++) {
		kvi_link_close(lane->peers[rank].link);
		lane->peers[rank].link = NULL;
	}
}

void kvi_lane_close(struct lane *lane)
{
	kvi_lane_stop(lane);
	kvi_peers_free_requests(lane);
	kvi_readers_free_copies(lane);
	for (size_t key = 0; key < lane->stripe_capacity; key++)
		kvi_stripe_free(lane->stripes[key], NULL);
	free(lane->stripes);
	kvi_arena_destroy(&lane->sync_values);
	kvi_arena_destroy(&lane->async_values);
	kvi_pool_close(lane);
	kvi_poll_group_close(&lane->group);
	kvi_slab_destroy(&lane->requests);
	kvi_slab_destroy(&lane->tasks);
	kvi_slab_destroy(&lane->chunks);
	kvi_slab_destroy(&lane->transfers);
	kvi_membership_destroy(&lane->membership);
	free(lane->peers);
	pthread_cond_destroy(&lane->call_done);
	pthread_mutex_destroy(&lane->call_lock);
	pthread_mutex_destroy(&lane->caller_lock);
}
