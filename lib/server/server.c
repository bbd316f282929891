#include "base/array.h"
#include "server/parts.h"

/* Where ports are given, there may be none for more lanes. */
static unsigned count_shm_workers(const struct control_client *control)
{
	const struct options *options = control->options;

	if (!kvi_links_map_on_host(options) || options->ports.first || options->advertise.port)
		return 0;
	for (int rank = 0; rank < options->workers; rank++)
		if (!same_host(&control->identity, &control->workers[rank].identity))
			return 0;
	return (unsigned)options->workers;
}

static int make_plan(struct server *server, const struct link_devices *devices)
{
	struct nic nics[MAX_DEVICES] = {0};
	hwloc_cpuset_t allowed = kvi_topology_allowed(server->topology);
	const struct plan_request request = {
		.lanes = (unsigned)server->control->options->lanes,
		.bind = server->control->options->bind,
		.server = server->control->assign.servers_before,
		.allowed = allowed,
		.nics = nics,
		.nic_count = devices->count,
		.shm_workers = count_shm_workers(server->control),
		.servers = server->control->assign.servers,
	};
	bool complete = allowed;

	for (unsigned i = 0; complete && i < devices->count; i++) {
		nics[i] = (struct nic){hwloc_bitmap_alloc(), devices->items[i].gigabits};
		complete = nics[i].cpus;
		if (complete)
			kvi_link_device_cpus(&devices->items[i], server->topology, nics[i].cpus);
	}

	int status = complete ? kvi_plan_make(server->topology, &request, &server->plan)
			      : kvi_fail_memory("a set of CPUs");

	for (unsigned i = 0; i < devices->count; i++)
		hwloc_bitmap_free(nics[i].cpus);
	hwloc_bitmap_free(allowed);
	return status;
}

static int choose_address(const struct control_client *control, struct address *address)
{
	const struct options *options = control->options;
	int status = kvi_address_for_lanes(options, &control->local, address);

	return status ? status : kvi_auth_check_listener(options, &control->lane_secret, address);
}

static int open_lane(struct server *server, const struct lane_config *config,
		     struct address address)
{
	struct control_client *control = server->control;
	const struct host_port *advertised = &control->options->advertise;
	struct control_message message = {
		.type = CONTROL_LANE,
		.lane = {.server = (uint32_t)control->assign.server,
			 .index = config->index,
			 .count = config->count},
	};
	struct lane *lane = aligned_alloc(CACHE_LINE, round_up(sizeof(*lane), CACHE_LINE));

	if (!lane)
		return kvi_fail_memory("a lane");
	server->lanes[server->lane_count++] = lane;

	int status = kvi_lane_open(lane, config, &address, &message.lane);

	if (status)
		return status;
	kvi_text_copy(message.lane.host, sizeof(message.lane.host),
		      advertised->host[0] ? advertised->host : kvi_address_host(&address).text);
	if (advertised->port)
		message.lane.port = min_u64(advertised->port + config->index, UINT16_MAX);
	kvi_control_post(control, &message);
	kvi_log(control->logger, LOG_INFO, "lane %u: NUMA node %u, %s kernels, RDMA device %s, %s",
		config->index, config->place->numa->os_index,
		kvi_isa_name(kvi_sum_isa(config->kernels)),
		config->place->nic < 0 ? "none" : config->devices->items[config->place->nic].name,
		kvi_address_text(&address).text);
	return 0;
}

int kvi_server_open(struct control_client *control, struct messenger *messenger,
		    const struct link_devices *devices, const struct sum_kernels *kernels,
		    struct server **opened)
{
	struct server *server = *opened = calloc(1, sizeof(*server));
	struct address address;

	if (!server)
		return kvi_fail_memory("the server");
	server->control = control;
	server->messenger = messenger;
	kvi_updaters_init(&server->updaters);

	int status = choose_address(control, &address);

	if (!status)
		status = kvi_topology_load(&server->topology);
	if (!status)
		status = make_plan(server, devices);
	kvi_budget_init(&server->budget, kvi_memory_limit(),
			server->plan.count * (uint64_t)control->options->pool_bytes);
	for (unsigned i = 0; !status && i < server->plan.count; i++)
		status =
			open_lane(server,
				  &(struct lane_config){control, kernels, devices, server->topology,
							&server->plan.places[i], messenger,
							&server->updaters, i, server->plan.count},
				  address);
	return status;
}

int kvi_server_start(struct server *server)
{
	int status = 0;

	for (unsigned i = 0; !status && i < server->lane_count; i++)
		status = kvi_lane_start(server->lanes[i]);
	return status;
}

/* Between the service thread and a lane's. */
struct order {
	uint32_t id; /* of a key, or a worker's rank */
	struct stripe *stripe;
	int status;
	const struct control_message *message;
};

static void add_stripe(struct lane *lane, void *argument)
{
	struct order *order = argument;

	if (!array_reserve(lane->stripes, lane->stripe_capacity, order->id + 1)) {
		order->status = -ENOMEM;
	} else if (lane->stripes[order->id]) {
		order->status = -EEXIST;
	} else {
		lane->stripes[order->id] = order->stripe;
		lane->stripe_count++;
		lane->value_bytes += order->stripe->tensor.span.bytes;
		kvi_stripe_attach(lane, order->stripe);
	}
}

static void remove_stripe(struct lane *lane, void *argument)
{
	struct order *order = argument;
	struct stripe *stripe = order->id < lane->stripe_capacity ? lane->stripes[order->id] : NULL;

	if (stripe && stripe->requests) {
		order->status = -EBUSY;
	} else if (stripe) {
		order->stripe = stripe;
		list_remove(&stripe->paced_node);
		list_remove(&stripe->stall_node);
		lane->stripes[order->id] = NULL;
		lane->stripe_count--;
		lane->value_bytes -= stripe->tensor.span.bytes;
	}
}

static void revoke_stripe(struct lane *lane, void *argument)
{
	const struct control_revoke *revoke = &((struct order *)argument)->message->revoke;

	if (revoke->key < lane->stripe_capacity && lane->stripes[revoke->key])
		kvi_stripe_revoke(lane, lane->stripes[revoke->key], revoke->dropper);
}

static void remove_worker(struct lane *lane, void *argument)
{
	struct order *order = argument;

	if (order->id >= lane->membership.workers || !kvi_peer_leave(&lane->peers[order->id]))
		order->status = -EBUSY;
}

static void change_rank(struct lane *lane, void *argument)
{
	struct order *order = argument;

	if (!kvi_rank_change(lane, &order->message->rank))
		order->status = -EINVAL;
}

static struct arena *arena_for(struct lane *lane, const struct spec *spec)
{
	return spec->mode == KVL_MODE_SYNC ? &lane->sync_values : &lane->async_values;
}

static void free_stripe(struct lane *lane, struct stripe *stripe)
{
	kvi_stripe_free(stripe, arena_for(lane, &stripe->tensor.spec));
}

/* Mapping and pinning may take long, so they happen here, and the lane gets the finished stripe. */
static int create_stripe(struct server *server, const struct control_create *create)
{
	struct lane *lane = server->lanes[create->lane];
	const struct home home = {server->topology, lane->config.place, &server->budget};
	struct order order = {.id = create->key, .stripe = calloc(1, sizeof(struct stripe))};

	if (!order.stripe)
		return kvi_fail_memory("a stripe");

	int status = kvi_tensor_create(&order.stripe->tensor, &create->spec, create->stripe, home,
				       arena_for(lane, &create->spec));

	if (status) {
		free(order.stripe);
		return status;
	}
	if (kvi_stripe_init(order.stripe, create->key, lane->membership.workers))
		kvi_lane_call(lane, add_stripe, &order);
	else
		order.status = -ENOMEM;
	if (!order.status)
		return 0;
	free_stripe(lane, order.stripe);
	errno = -order.status;
	return kvi_fail_errno("the lane can't take key number %u", create->key);
}

static void answer_probe(struct server *server, const struct control_probe *probe)
{
	struct inquiry inquiry = {probe,
				  {.type = CONTROL_FINDINGS, .findings = {probe->number, -1, 0}}};

	for (unsigned i = 0; i < server->lane_count; i++)
		kvi_lane_call(server->lanes[i], kvi_lane_probe, &inquiry);
	kvi_control_post(server->control, &inquiry.answer);
}

bool kvi_server_handle(struct server *server, const struct control_message *message)
{
	if (message->type == CONTROL_PROBE) {
		answer_probe(server, &message->probe);
		return true;
	}
	if (message->type == CONTROL_CREATE) {
		struct control_message answer = {
			.type = CONTROL_CREATED,
			.created = {message->create.key, kvi_host_memory() / MiB}};

		if (message->create.lane >= server->lane_count)
			return false;
		answer.status = create_stripe(server, &message->create);
		if (answer.status)
			kvi_text_copy(answer.text, sizeof(answer.text), kvl_error());
		kvi_control_post(server->control, &answer);
		return true;
	}

	for (unsigned i = 0; i < server->lane_count; i++) {
		struct order order = {.id = message->item.id, .message = message};

		kvi_lane_call(server->lanes[i],
			      message->type == CONTROL_DROP     ? remove_stripe
			      : message->type == CONTROL_REVOKE ? revoke_stripe
			      : message->type == CONTROL_RANK   ? change_rank
								: remove_worker,
			      &order);
		if (order.status)
			return false;
		if (order.stripe)
			free_stripe(server->lanes[i], order.stripe);
	}
	return true;
}

void kvi_server_report(struct server *server, uint32_t query)
{
	for (unsigned i = 0; i < server->lane_count; i++)
		kvi_lane_post_query(server->lanes[i], query);
}

size_t kvi_server_link_count(const struct server *server)
{
	return server->lane_count * (size_t)server->control->assign.max_workers;
}

struct report_link kvi_server_link_report(struct server *server, size_t link)
{
	return kvi_lane_link_report(server->lanes[link % server->lane_count],
				    (unsigned)(link / server->lane_count));
}

void kvi_server_carry(struct server *server, struct segment *segment)
{
	kvi_lane_post_segment(server->lanes[segment->rank % server->lane_count], segment);
}

void kvi_server_stop(struct server *server)
{
	for (unsigned i = 0; server && i < server->lane_count; i++)
		kvi_lane_stop(server->lanes[i]);
}

void kvi_server_close(struct server *server)
{
	if (!server)
		return;
	for (unsigned i = 0; i < server->lane_count; i++) {
		kvi_lane_close(server->lanes[i]);
		free(server->lanes[i]);
	}
	kvi_checkpoint_close(server->checkpoint);
	kvi_lock_release(&server->claim);
	kvi_updaters_destroy(&server->updaters);
	kvi_plan_destroy(&server->plan);
	if (server->topology)
		hwloc_topology_destroy(server->topology);
	free(server);
}
