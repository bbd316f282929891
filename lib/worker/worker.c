#include "link/setup.h"
#include "worker/state.h"

static int connect_route(struct link_connector *connector, struct route *route,
			 const struct control_lane *lane)
{
	const struct control_client *control = route->worker->control;
	const struct identity *server = &control->servers[lane->server].identity;
	const struct phrase name = kvi_node_name(KVL_ROLE_SERVER, (int)lane->server, server);
	const struct link_target target = {lane, name.text, same_host(&control->identity, server),
					   (int)lane->server == control->assign.server};
	int status = kvi_link_connect(connector, &target, &route->link);

	if (status)
		return status;
	route->transport = route->link->transport;
	route->link->owner = route;
	/* Otherwise private memory is better: more huge pages, no descriptors. */
	route->worker->arena.shareable |= route->link->maps && !target.same_process;
	return 0;
}

/* One at a time, each worker starting at another lane, so that no lane is rushed by all at once. */
static int connect_routes(struct worker *worker, struct link_devices *devices)
{
	const struct control_client *control = worker->control;
	struct link_connector connector = {.group = &worker->group,
					   .devices = devices,
					   .stopwatch = control->stopwatch,
					   .secret = &control->lane_secret,
					   .host = control->identity.host,
					   .worker = (uint32_t)control->assign.worker,
					   .incarnation = control->assign.incarnation};
	int status = 0;

	worker->routes = calloc(control->lane_count, sizeof(*worker->routes));
	if (!worker->routes)
		return kvi_fail_memory("the links");
	for (size_t turn = 0; !status && turn < control->lane_count; turn++) {
		size_t lane = (turn + (size_t)control->assign.worker) % control->lane_count;
		struct route *route = &worker->routes[lane];

		route->worker = worker;
		route->server = control->lanes[lane].server;
		list_init(&route->backlog);
		status = connect_route(&connector, route, &control->lanes[lane]);
	}
	return status;
}

int kvi_worker_open(kvl_node *node, struct control_client *control, struct messenger *messenger,
		    struct link_devices *devices, struct worker **opened)
{
	struct worker *worker = *opened = calloc(1, sizeof(*worker));

	if (!worker)
		return kvi_fail_memory("the worker");
	worker->node = node;
	worker->control = control;
	worker->messenger = messenger;
	worker->outsider = control->assign.late;
	worker->logger = control->logger;
	worker->group = (struct poll_group){
		.options = control->options,
		.logger = control->logger,
		.handler = &kvi_piece_link_handler,
		.link_count = (unsigned)control->lane_count,
		.peer_timeout = control->assign.peer_timeout,
	};
	pthread_mutex_init(&worker->lock, NULL);
	pthread_mutex_init(&worker->declare_lock, NULL);
	pthread_mutex_init(&worker->barrier_lock, NULL);
	kvi_cond_init(&worker->changed);
	kvi_cond_init(&worker->background_needed);
	kvi_slab_init(&worker->keys, sizeof(struct kvl_key));
	kvi_slab_init(&worker->ops, sizeof(struct op));
	kvi_slab_init(&worker->pieces, sizeof(struct piece));
	kvi_slab_init(&worker->requests, sizeof(struct request));
	kvi_slab_init(&worker->queues, sizeof(struct kvl_queue));
	list_init(&worker->pending);
	list_init(&worker->waiters);
	kvi_buffers_init(worker);

	int status = kvi_poll_group_open(&worker->group);

	if (!status)
		status = kvi_sum_select(control->options->isa, &worker->kernels);
	if (!status && control->options->trace[0])
		status = kvi_trace_open(control->options->trace, control->assign.worker,
					control->logger, &worker->trace);
	if (!status)
		status = connect_routes(worker, devices);
	worker->staging.shareable = worker->arena.shareable;
	return status;
}

int kvi_worker_start(struct worker *worker)
{
	worker->spin = kvi_control_spin(worker->control);
	return kvi_progress_start(worker);
}

/* Where a server's lanes differ, the slowest. */
enum transport kvi_worker_transport(const struct worker *worker, unsigned server)
{
	enum transport slowest = TRANSPORT_AUTO;

	for (size_t lane = 0; lane < worker->control->lane_count; lane++) {
		const struct route *route = &worker->routes[lane];

		if (route->server == server)
			slowest = kvi_transport_slower(slowest, route->transport);
	}
	return slowest;
}

static void close_links(struct worker *worker)
{
	for (size_t lane = 0; worker->routes && lane < worker->control->lane_count; lane++) {
		kvi_link_close(worker->routes[lane].link);
		worker->routes[lane].link = NULL;
	}
	list_init(&worker->group.finished);
}

/*
 * A lane on this host may be stopped, and go on later with our regions still mapped. It must then
 * neither write a destination, nor sum what the caller has since put in a source.
 */
static void take_back(struct worker *worker, struct buffer *buffer, void *dst, size_t bytes)
{
	if (!buffer || buffer->registered || !worker->arena.shareable)
		return;
	if (kvi_region_unshare(buffer->block.region))
		kvi_log(worker->logger, LOG_ERROR, "%s", kvl_error());
	else if (dst)
		kvi_region_isolate(dst, bytes);
}

void kvi_worker_fail(struct worker *worker, const struct failure *failure)
{
	kvi_worker_lock(worker);
	worker->failure = *failure;
	close_links(worker);
	list_for_each(struct op, op, &worker->pending, age_node) {
		take_back(worker, op->src_buffer, NULL, 0);
		if (op->staging.region)
			take_back(worker, &(struct buffer){.block = op->staging}, NULL, 0);
		take_back(worker, op->dst_buffer, op->args.dst, op->args.bytes);
	}
	kvi_ops_fail_all(worker);
	kvi_trace_flush(worker->trace);
	kvi_progress_notify(worker);
	poll_group_wake(&worker->group);
	worker_unlock(worker);
}

bool kvi_worker_handle(struct worker *worker, const struct control_message *message)
{
	bool made_sense = true;

	kvi_worker_lock(worker);
	if (message->type == CONTROL_ECHO) {
		kvi_worker_confirm_paused(worker, message);
		worker_unlock(worker);
		return true;
	}
	worker_note_progress(worker);
	if (message->type == CONTROL_REVOKE)
		kvi_key_take_revocation(worker, message->revoke);
	else
		made_sense = kvi_lease_take_order(worker, message->item.id);
	if (!worker->retired) {
		kvi_poll_group_flush(&worker->group);
		poll_group_wake(&worker->group); /* a caller may be asleep on the links */
		kvi_progress_hand_over(worker);
	}
	worker_unlock(worker);
	return made_sense;
}

static bool is_idle(const void *worker)
{
	return list_empty(&((const struct worker *)worker)->pending);
}

unsigned kvi_worker_retire(struct worker *worker)
{
	kvi_worker_lock(worker);

	unsigned pending = (unsigned)worker->program_ops;

	if (!pending) /* a segment of a message may be on its way */
		worker->retired = kvi_progress_await(worker, is_idle, worker, -1);
	worker_unlock(worker);
	return pending;
}

void kvi_worker_close(struct worker *worker)
{
	if (!worker)
		return;
	kvi_progress_stop(worker);
	close_links(worker);
	kvi_trace_close(worker->trace);
	kvi_queues_destroy(worker);
	for (uint32_t index = 0; index < worker->requests.capacity; index++) {
		struct request *unclaimed = slab_at(&worker->requests, index);

		if (unclaimed)
			free(unclaimed->outcome.message);
	}
	kvi_keys_destroy(worker);
	kvi_buffers_destroy(worker);
	kvi_poll_group_close(&worker->group);
	kvi_slab_destroy(&worker->keys);
	kvi_slab_destroy(&worker->ops);
	kvi_slab_destroy(&worker->pieces);
	kvi_slab_destroy(&worker->requests);
	kvi_slab_destroy(&worker->queues);
	kvi_buffer_cache_destroy(&worker->row_maps);
	pthread_cond_destroy(&worker->background_needed);
	pthread_cond_destroy(&worker->changed);
	pthread_mutex_destroy(&worker->declare_lock);
	pthread_mutex_destroy(&worker->barrier_lock);
	pthread_mutex_destroy(&worker->lock);
	free(worker->routes);
	free(worker);
}
