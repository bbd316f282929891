/* Puts a worker together, takes what its node has for it, and takes it apart. */
#include "worker/declare.h"

static int connect_route(struct worker *worker, struct link_connector *connector,
			 struct route *route, const struct control_lane *lane, unsigned turn)
{
	const struct control_client *control = worker->control;
	const struct identity *server = &control->servers[lane->server].identity;
	const struct phrase name = kvi_node_name(KVL_ROLE_SERVER, (int)lane->server, server);
	const struct link_target target = {.lane = lane,
					   .name = name.text,
					   .same_host = same_host(&control->identity, server),
					   .same_process =
						   (int)lane->server == control->assign.server,
					   .turn = turn};
	int status = kvi_link_connect(connector, &target, &route->link);

	if (status)
		return status;
	route->transport = route->link->transport;
	route->link->owner = route;
	if (route->link->maps && !target.same_process)
		kvi_buffers_share(&worker->buffers);
	return 0;
}

static bool is_on_host(const struct control_client *control, size_t lane)
{
	return same_host(&control->identity,
			 &control->servers[control->lanes[lane].server].identity);
}

/* One at a time, each worker starting at another lane, so that no lane is rushed by all at once. */
static int connect_routes(struct worker *worker, struct link_devices *devices)
{
	const struct control_client *control = worker->control;
	struct link_connector connector = {.group = &worker->routes.group,
					   .devices = devices,
					   .pairing = &worker->pairing,
					   .stopwatch = control->stopwatch,
					   .secret = &control->lane_secret,
					   .host = control->identity.host,
					   .worker = (uint32_t)control->assign.worker,
					   .incarnation = control->assign.incarnation};
	unsigned turns[2] = {0}; /* of links to other hosts, and of those within this one */
	int status = 0;

	/* A worker's turns at the host's ports follow those of the workers before it. */
	for (size_t lane = 0; lane < control->lane_count; lane++)
		turns[is_on_host(control, lane)] += control->assign.workers_before;
	for (size_t i = 0; !status && i < control->lane_count; i++) {
		size_t lane = (i + (size_t)control->assign.worker) % control->lane_count;

		status = connect_route(worker, &connector, &worker->routes.to[lane],
				       &control->lanes[lane], turns[is_on_host(control, lane)]++);
	}
	return status;
}

static void wake_driver(void *context)
{
	struct worker *worker = context;

	if (worker->progress.driven)
		poll_group_wake(&worker->routes.group);
}

static int hold_buffer(void *buffers, const void *start, size_t bytes, unsigned **users)
{
	struct buffer *held = NULL;
	int status = buffers_hold(buffers, start, bytes, &held);

	if (held)
		*users = &held->users;
	return status;
}

int kvi_worker_open(kvl_node *node, struct control_client *control, struct completions *completions,
		    struct strands *strands, struct link_devices *devices, struct worker **opened)
{
	struct messenger *messenger = strands->messenger;
	struct worker *worker = *opened = malloc(sizeof(*worker));

	if (!worker)
		return kvi_fail_memory("the worker");
	*worker = (struct worker){
		.node = node,
		.control = control,
		.messenger = messenger,
		.lock = strands->lock,
		.completions = completions,
		.strands = strands,
		.progress = {.lock = strands->lock,
			     .routes = &worker->routes,
			     .buffers = &worker->buffers,
			     .dispatcher = &worker->dispatcher,
			     .segments = &worker->segments,
			     .objects = &worker->objects,
			     .collectives = &worker->collectives},
		.stager = {.lock = strands->lock,
			   .reactor = &worker->routes.group.reactor,
			   .handler = &kvi_buffers_stager_handler,
			   .owner = &worker->buffers},
		.collectives = {.stager = &worker->stager,
				.hold = hold_buffer,
				.owner = &worker->buffers,
				.mesh = {.control = control,
					 .group = &worker->routes.group,
					 .pairing = &worker->pairing,
					 .devices = devices}},
		.segments = {.messenger = messenger,
			     .routes = &worker->routes,
			     .buffers = &worker->buffers},
		.objects = {.stuck = &worker->stuck},
		.dispatcher = {.control = control,
			       .messenger = messenger,
			       .lock = strands->lock,
			       .keys = &worker->keys,
			       .stuck = &worker->stuck},
		.stuck = {.control = control, .strands = strands},
		.pairing.limits =
			kvi_link_pairing_limits(control->options, control->assign.workers_before),
	};
	strands->wake = wake_driver;
	strands->context = worker;
	pthread_mutex_init(&worker->declare_lock, NULL);
	kvi_stager_init(&worker->stager, kvi_control_spin(control).budget);
	kvi_buffers_init(&worker->buffers, worker->lock, &worker->routes, &worker->stager);
	kvi_keys_init(&worker->keys, worker, &worker->routes);
	kvi_dispatcher_init(&worker->dispatcher, &worker->buffers);
	kvi_collectives_init(&worker->collectives, worker->lock);
	kvi_objects_init(&worker->objects, worker, &worker->buffers);
	kvi_progress_init(&worker->progress);

	int status = kvi_routes_open(&worker->routes, control, &kvi_segments_route_handler,
				     &worker->segments);

	if (!status)
		status = kvi_segments_open(&worker->segments);
	if (!status)
		status = kvi_objects_open(&worker->objects);
	if (!status)
		status = kvi_sum_select(control->options->isa, &worker->dispatcher.kernels);
	if (!status && control->options->trace[0])
		status = kvi_trace_open(control->options->trace, control->assign.worker,
					control->logger, &worker->dispatcher.trace);
	worker->collectives.kernels = worker->dispatcher.kernels;
	worker->segments.trace = worker->objects.trace = worker->dispatcher.trace;
	return status ? status : connect_routes(worker, devices);
}

int kvi_worker_start(struct worker *worker)
{
	return kvi_progress_start(&worker->progress);
}

int kvi_buffer_alloc(struct worker *worker, size_t bytes, void **start)
{
	return kvi_buffers_alloc(&worker->buffers, bytes, start);
}

int kvi_buffer_register(struct worker *worker, void *start, size_t bytes)
{
	return kvi_buffers_register(&worker->buffers, start, bytes);
}

int kvi_buffer_release(struct worker *worker, void *start, bool registered)
{
	return kvi_buffers_release(&worker->buffers, start, registered);
}

kvl_node *kvi_object_node(const kvl_object *object)
{
	return object->worker->node;
}

void kvi_worker_send_segment(struct worker *worker, struct segment *segment)
{
	worker_lock(worker);
	kvi_segments_send(&worker->segments, segment);
	worker_leave(worker);
}

void kvi_worker_listen(struct worker *worker)
{
	worker_lock(worker);
	worker->segments.listening = true;
	worker_leave(worker);
}

void kvi_worker_waits_in_barrier(struct worker *worker)
{
	worker_lock(worker);
	if (!kvi_strands_is_own_thread(
		    worker->strands)) { /* whose waiting says nothing of the program */
		kvi_progress_read_peers(&worker->progress);
		kvi_watch_look_if_stuck(&worker->progress.watch, clock_now());
	}
	worker_unlock(worker);
}

void kvi_worker_set_sole_caller(struct worker *worker, bool on)
{
	worker_lock(worker);
	worker->stuck.has_sole_caller = on;
	worker->stuck.next_look = 0;
	stuck_note_progress(&worker->stuck);
	worker_unlock(worker);
}

bool kvi_worker_handle(struct worker *worker, const struct control_message *message)
{
	bool made_sense = true;

	worker_lock(worker);
	if (message->type == CONTROL_ECHO) {
		kvi_dispatcher_confirm_paused(&worker->dispatcher, message);
		worker_unlock(worker);
		return true;
	}
	stuck_note_progress(&worker->stuck);
	if (message->type == CONTROL_REVOKE) {
		kvi_key_take_revocation(worker, message->revoke);
	} else if (message->type == CONTROL_CONTACT) {
		made_sense = kvi_collectives_take_contact(&worker->collectives, message);
	} else {
		made_sense = kvi_lease_take_order(&worker->dispatcher.lease, message->item.id);
		kvi_dispatcher_start_waiting(&worker->dispatcher);
	}
	/* A caller's op may have failed, and the background thread watches a new lease. */
	kvi_progress_wake(&worker->progress);
	worker_leave(worker);
	return made_sense;
}

void kvi_worker_fail(struct worker *worker, const struct failure *failure)
{
	worker_lock(worker);
	kvi_dispatcher_stop_compression(&worker->dispatcher);
	worker->routes.failure = *failure;
	kvi_routes_disconnect(&worker->routes);
	kvi_collectives_stop(&worker->collectives, failure);
	kvi_segments_fail(&worker->segments);
	kvi_objects_fence(&worker->objects);
	kvi_dispatcher_fail(&worker->dispatcher, failure);
	kvi_objects_fail(&worker->objects, failure);
	kvi_trace_flush(worker->dispatcher.trace);
	kvi_lock_notify(worker->lock);
	kvi_progress_wake(&worker->progress);
	worker_unlock(worker);
}

static bool is_idle(const void *subject)
{
	const struct worker *worker = subject;

	return !worker->dispatcher.count && list_empty(&worker->segments.pending) &&
	       !worker->collectives.mesh.unsettled;
}

unsigned kvi_worker_retire(struct worker *worker)
{
	worker_lock(worker);

	unsigned pending = (unsigned)(worker->dispatcher.count + worker->collectives.pending +
				      worker->objects.count - worker->objects.pool.waits) +
			   kvi_strands_owed(worker->strands);

	/* A segment of a message may be on its way, or a collective's last records. */
	if (!pending) {
		kvi_objects_cancel_waits(&worker->objects);
		kvi_collectives_leave(&worker->collectives);
		kvi_progress_wake(&worker->progress);
		worker->routes.retired = kvi_progress_await(&worker->progress, is_idle, worker, -1);
	}
	worker_unlock(worker);
	return pending;
}

void kvi_worker_close(struct worker *worker)
{
	if (!worker)
		return;
	kvi_progress_destroy(&worker->progress);
	worker_lock(worker);
	kvi_collectives_stop(&worker->collectives, &worker->routes.failure);
	worker_unlock(worker);
	kvi_collectives_destroy(&worker->collectives);
	kvi_routes_disconnect(&worker->routes);
	kvi_trace_close(worker->dispatcher.trace);
	kvi_segments_close(&worker->segments);
	kvi_objects_close(&worker->objects);
	kvi_dispatcher_destroy(&worker->dispatcher);
	kvi_keys_destroy(&worker->keys);
	kvi_buffers_destroy(&worker->buffers);
	kvi_stager_destroy(&worker->stager);
	kvi_routes_close(&worker->routes);
	pthread_mutex_destroy(&worker->declare_lock);
	free(worker->known_updaters);
	free(worker->revocations);
	free(worker);
}
