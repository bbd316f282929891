#include "server/lane.h"

#include <sodium.h>
#include <stdio.h>

#include "net/acceptor.h"
#include "server/report.h"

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

bool kvi_lane_call(struct lane *lane, void (*function)(struct lane *, void *), void *argument)
{
	pthread_mutex_lock(&lane->caller_lock);

	bool runs = lane->thread.running;

	if (runs)
		call(lane, function, argument);
	pthread_mutex_unlock(&lane->caller_lock);
	return runs;
}

struct ack_question {
	uint32_t key;
	bool pending;
};

static void look_for_acks(struct lane *lane, void *argument)
{
	struct ack_question *question = argument;

	question->pending = kvi_pipeline_awaits_acks(&lane->pipeline, question->key);
}

/* It hardly ever waits: they were sent before the workers had their replies. */
void kvi_lane_await_acks(struct lane *lane, uint32_t key)
{
	for (;;) {
		struct ack_question question = {key, false};

		kvi_lane_call(lane, look_for_acks, &question);
		if (!question.pending)
			return;
		nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
	}
}

struct link_question {
	unsigned rank;
	struct report_link report;
};

static void report_link_here(struct lane *lane, void *argument)
{
	struct link_question *question = argument;

	question->report =
		kvi_report_link(&lane->pipeline.peers.items[question->rank], lane->config.index);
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
	list_drain(struct segment, segment, &segments, node)
		kvi_peer_post_segment(&lane->pipeline.peers.items[segment->rank], segment);
}

void kvi_lane_post_query(struct lane *lane, uint32_t query)
{
	lane->query = (uint64_t)query + 1;
	poll_group_wake(&lane->group);
}

static void answer_query(struct lane *lane)
{
	if (atomic_load_explicit(&lane->query, memory_order_relaxed))
		kvi_report_lane(&lane->pipeline.peers, &lane->pipeline.ordering,
				kvi_object_store_usage(&lane->pipeline.objects.store),
				lane->config.index,
				(uint32_t)(atomic_exchange(&lane->query, 0) - 1));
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
	struct ordering *ordering = &lane->pipeline.ordering;
	struct lane_objects *objects = &lane->pipeline.objects;
	uint64_t next = kvi_report_stalls(lane->config.control, ordering);

	if (lane_objects_have_timers(objects))
		next = min_u64(next, kvi_lane_objects_run_timers(objects, ordering_time(ordering)));
	if (!list_empty(&ordering->lingering)) {
		next = min_u64(next, kvi_turn_expire_lingering(ordering));
		kvi_pipeline_advance(&lane->pipeline);
	}
	if (!list_empty(&lane->group.dirty))
		kvi_poll_group_flush(&lane->group);
	return next;
}

static void call_supplier(struct lane *lane)
{
	if (!lane->awaits_supplier && lane_objects_need_supplier(&lane->pipeline.objects))
		lane->awaits_supplier = kvi_workqueue_post(
			lane->config.supplier, &lane->config.index, sizeof(lane->config.index));
}

static void *lane_main(void *argument)
{
	struct lane *lane = argument;
	uint64_t *now = &lane->pipeline.ordering.now;

	kvi_sum_reset_fp_environment();
	if (kvi_place_enter(lane->config.topology, lane->config.place))
		kvi_log(lane->group.logger, LOG_WARN, "lane %u %s; bind=none doesn't try",
			lane->config.index, kvl_error());

	while (!lane->stopping) {
		uint64_t next_timer = run_timers(lane);
		bool worked = true;

		call_supplier(lane);
		if (pipeline_has_work(&lane->pipeline) || spin_goes_on(&lane->spin, *now)) {
			worked = kvi_poll_group_poll(&lane->group);
		} else {
			*now = 0;
			kvi_poll_group_sleep(&lane->group, next_timer);
			spin_note_waking(&lane->spin, clock_now());
		}
		answer_call(lane);
		answer_query(lane);
		take_segments(lane);
		worked |= kvi_pipeline_run(&lane->pipeline);
		kvi_poll_group_flush(&lane->group);

		*now = clock_now();
		if (worked)
			spin_note_work(&lane->spin, *now);
		else
			*now = spin_relax(&lane->spin, *now);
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

static void admit_worker(void *owner, int socket, const struct address *from, const void *greeting)
{
	struct lane *lane = owner;
	const struct link_offer offer = {.devices = lane->config.devices,
					 .device = lane->config.place->nic};

	kvi_peers_accept(&lane->pipeline.peers, &lane->group, offer, socket, from, greeting);
}

static int open_acceptor(struct lane *lane, struct address *address, struct control_lane *entry)
{
	const struct acceptor_config config = {.reactor = &lane->group.reactor,
					       .secret = &lane->config.control->lane_secret,
					       .logger = lane->group.logger,
					       .greeting_bytes = sizeof(struct link_hello),
					       .expected = lane->group.link_count,
					       .sheds = lane->group.options->store,
					       .admit = admit_worker,
					       .failed = acceptor_failed,
					       .owner = lane};
	struct address local;
	char name[16];
	int status = kvi_acceptor_open(&config, &lane->acceptor);

	snprintf(name, sizeof(name), "lane %u", lane->config.index);
	randombytes_buf(entry->socket_id, ID_BYTES);
	kvi_address_unix(entry->socket_id, &local);
	if (!status)
		status = kvi_acceptor_listen(lane->acceptor, &local);
	if (!status)
		status = kvi_acceptor_listen_in(lane->acceptor, address, lane->group.options->ports,
						name);
	entry->port = kvi_address_port(address);
	return status;
}

static void place_values(void *owner, struct region *region)
{
	struct lane *lane = owner;

	kvi_place_memory(lane->config.topology, lane->config.place, region->base,
			 region_mapped_bytes(region));
}

/* Objects could lock all of the limit, and the links of an elastic job's latecomers need some. */
static int charge_zone(struct lane *lane, uint64_t bytes)
{
	uint64_t share = kvi_memlock_limit() / 2 / lane->config.count;
	uint64_t locked = atomic_fetch_add(&lane->locked_for_objects, bytes) + bytes;

	if (locked <= share || !lane->config.control->assign.elastic)
		return 0;
	lane->locked_for_objects -= bytes;
	return kvi_fail(-ENOMEM,
			"objects may have half of the %s that the memlock limit (RLIMIT_MEMLOCK) "
			"allows, and need more; raise ulimit -l",
			kvi_bytes_text(kvi_memlock_limit()).text);
}

void kvi_lane_adopt_region(struct lane *lane, struct region *region, unsigned access)
{
	bool is_zone = access & REGION_LOCAL_WRITE;

	place_values(lane, region);

	int status = is_zone ? charge_zone(lane, region->size) : 0;

	if (status && lane->config.place->nic < 0) /* it would be of no use */
		return;
	if (!status && !kvi_poll_group_register(&lane->group, region, access))
		return;
	kvi_log(lane->group.logger,
		atomic_exchange(&lane->told_of_memlock, true) ? LOG_DEBUG : LOG_WARN,
		"%s. Until then %s are copied by the CPUs, where they could be one-sided",
		kvl_error(), is_zone ? "objects" : "pulls");
}

void kvi_lane_unmap_zones(struct lane *lane, struct list *zones)
{
	list_drain(struct space_zone, zone, zones, node) {
		lane->locked_for_objects -= zone->region.access ? zone->region.size : 0;
		kvi_poll_group_deregister(&lane->group, &zone->region);
		kvi_space_unmap_zone(zone);
	}
}

/* Only sync values are read by workers, or sent without a copy. */
static void place_and_register(void *owner, struct region *region)
{
	kvi_lane_adopt_region(owner, region, REGION_REMOTE_READ);
}

static void deregister(void *owner, struct region *region)
{
	kvi_poll_group_deregister(&((struct lane *)owner)->group, region);
}

int kvi_lane_open(struct lane *lane, const struct lane_config *config, struct address *address,
		  struct control_lane *entry)
{
	static const struct arena_hooks sync_hooks = {place_and_register, deregister};
	static const struct arena_hooks async_hooks = {place_values, deregister};
	const struct options *options = config->control->options;
	char name[16];

	*lane = (struct lane){
		.config = *config,
		.group = {.options = options,
			  .logger = config->control->logger,
			  .handler = &kvi_pipeline_link_handler,
			  .link_count = config->control->assign.max_workers,
			  .peer_timeout = config->control->assign.peer_timeout,
			  .siblings = config->count - 1,
			  .port_lanes = config->port_lanes},
		.stores = {.topology = config->topology,
			   .place = config->place,
			   .budget = config->budget,
			   .kernels = config->kernels,
			   .updaters = config->updaters,
			   .workers = config->control->assign.max_workers,
			   .lanes = config->count,
			   .sync_values = {&sync_hooks, lane, "a value", .zeroed = true},
			   .async_values = {&async_hooks, lane, "a value", .zeroed = true}},
	};
	list_init(&lane->outbox);
	pthread_mutex_init(&lane->caller_lock, NULL);
	pthread_mutex_init(&lane->call_lock, NULL);
	kvi_cond_init(&lane->call_done);
	snprintf(name, sizeof(name), "kvl-lane%u", config->index);

	int status = kvi_poll_group_open(&lane->group);
	int stores = kvi_store_context_open(&lane->stores);
	int pipeline = kvi_pipeline_open(&lane->pipeline, config->control, config->messenger,
					 &lane->group, &lane->stores, config->index);

	lane->pipeline.engine.space.place =
		(unsigned)config->control->assign.server * config->count + config->index;
	if (!status)
		status = stores ? stores : pipeline;
	if (!status)
		status = open_acceptor(lane, address, entry);
	return status ? status : kvi_thread_start(&lane->thread, name, lane_main, lane);
}

static int open_pool(struct lane *lane)
{
	struct pool *pool = &lane->pipeline.engine.space.pool;
	/* A latecomer's link may be the first that needs the NIC. */
	bool may_get_nic = lane->config.control->assign.elastic && lane->config.place->nic >= 0;
	/* A small pool that is registered beats a large one that isn't. */
	uint64_t bytes = clamp_u64(kvi_poll_group_pool_limit(&lane->group, may_get_nic),
				   MIN_POOL_BYTES, lane->config.pool_bytes);
	int status = kvi_pool_open(pool, bytes);

	if (status)
		return status;
	place_values(lane, &pool->region);
	if (kvi_poll_group_register(&lane->group, &pool->region, REGION_LOCAL_WRITE))
		kvi_log(lane->group.logger, LOG_WARN,
			"%s. Until then pushes are copied by the CPUs, where they could be "
			"one-sided",
			kvl_error());
	return 0;
}

static void start_here(struct lane *lane, void *failure)
{
	int status = open_pool(lane);

	lane->spin = kvi_control_spin(lane->config.control);
	lane->group.port_roles = lane->config.control->port_users.roles;
	lane->group.port_processes = lane->config.control->port_users.servers;
	if (status)
		kvi_failure_set(failure, status, "%s", kvl_error());
	else
		kvi_pipeline_start(&lane->pipeline);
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
	kvi_peers_disconnect(&lane->pipeline.peers);
}

void kvi_lane_close(struct lane *lane)
{
	kvi_lane_stop(lane);
	lane->stores.closing = true;
	kvi_poll_group_deregister(&lane->group, &lane->pipeline.engine.space.pool.region);
	kvi_pipeline_close(&lane->pipeline);
	kvi_lane_unmap_zones(lane, &lane->pipeline.objects.store.space.retired);
	kvi_store_context_close(&lane->stores);
	kvi_poll_group_close(&lane->group);
	pthread_cond_destroy(&lane->call_done);
	pthread_mutex_destroy(&lane->call_lock);
	pthread_mutex_destroy(&lane->caller_lock);
}
