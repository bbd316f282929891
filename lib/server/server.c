#include "server/server.h"

#include <sys/resource.h>

#include "server/lane.h"
#include "server/waits.h"

/* For a lane's smallest pool, its first values and its rings. */
#define LEAST_LOCKED_BYTES (MIN_POOL_BYTES + FIRST_ZONE_BYTES + MiB)
/* A worker has a socket for each lane of the job, and often a limit of 1024 descriptors. */
enum { USUAL_JOB_LANES = 512, DESCRIPTORS_BESIDES_LINKS = 12 };

static unsigned count_local_workers(const struct control_client *control)
{
	unsigned count = 0;

	for (int rank = 0; rank < control->options->workers; rank++)
		count += same_host(&control->identity, &control->workers[rank].identity);
	return count;
}

/* The scheduler and the host's workers, latecomers included, may listen in the range as well. */
static unsigned count_free_tcp_ports(const struct control_client *control)
{
	const struct options *options = control->options;
	int64_t others = 1 + (int64_t)count_local_workers(control) + control->assign.max_workers -
			 options->workers;
	int64_t left = options->ports.last - options->ports.first + 1 - others;

	if (options->advertise.port || left <= 0)
		return 0;
	return (unsigned)(left / control->assign.servers_on_host);
}

/* Half of the descriptors are left to the program. */
static unsigned count_affordable_lanes(const struct control_client *control)
{
	uint64_t by_descriptors = kvi_soft_limit(RLIMIT_NOFILE) / 2 /
				  (control->assign.max_workers + DESCRIPTORS_BESIDES_LINKS);
	uint64_t lanes = min_u64(by_descriptors, USUAL_JOB_LANES / control->assign.servers);

	return clamp_u64(min_u64(lanes, kvi_memlock_limit() / LEAST_LOCKED_BYTES), 1, MAX_LANES);
}

static struct plan_request describe_job(const struct control_client *control)
{
	const struct options *options = control->options;
	unsigned workers = (unsigned)options->workers;
	bool on_shm = kvi_links_map_on_host(options) && count_local_workers(control) == workers;

	return (struct plan_request){
		.lanes = (unsigned)options->lanes,
		.bind = options->bind,
		.server = control->assign.servers_before,
		.alike = control->assign.servers_alike,
		.alike_before = control->assign.alike_before,
		.shm_workers = on_shm ? workers : 0,
		.servers = control->assign.servers,
		.elastic = control->assign.elastic,
		.fixed_tcp_ports = options->ports.first || options->advertise.port,
		.free_tcp_ports = count_free_tcp_ports(control),
		.affordable_lanes = count_affordable_lanes(control),
	};
}

static int make_plan(struct server *server, const struct link_devices *devices)
{
	struct nic nics[MAX_DEVICES] = {0};
	hwloc_cpuset_t allowed = kvi_topology_allowed(server->topology);
	struct plan_request request = describe_job(server->control);
	bool complete = allowed;

	request.allowed = allowed;
	request.nics = nics;
	request.nic_count = devices->in_use;
	for (unsigned i = 0; complete && i < devices->in_use; i++) {
		nics[i] = (struct nic){hwloc_bitmap_alloc(), devices->items[i].megabits};
		complete = nics[i].cpus;
		if (complete)
			kvi_link_device_cpus(&devices->items[i], server->topology, nics[i].cpus);
	}

	int status = complete ? kvi_plan_make(server->topology, &request, &server->plan)
			      : kvi_fail_memory("a set of CPUs");

	for (unsigned i = 0; i < devices->in_use; i++)
		hwloc_bitmap_free(nics[i].cpus);
	hwloc_bitmap_free(allowed);
	return status;
}

/* Workers on shm fetch nothing into it. Pools get a quarter of the locked memory. */
static uint64_t choose_pool_bytes(const struct server *server, const struct link_devices *devices)
{
	const struct control_client *control = server->control;
	uint64_t affordable = kvi_memory_limit().bytes / 16 / control->assign.servers_on_host;

	if (control->options->pool_bytes)
		return control->options->pool_bytes;
	if (devices->count)
		affordable = min_u64(affordable, kvi_memlock_limit() / 4);
	return kvi_pool_usual_bytes(control->assign.max_workers - describe_job(control).shm_workers,
				    affordable / server->plan.count);
}

/* The same for all of the host's servers, whichever other ports they use. */
static uint64_t nic_id(const struct lane_config *config)
{
	const struct link_device *device = &config->devices->items[config->place->nic];
	struct phrase name = {""};

	kvi_text_append(name.text, sizeof(name.text), "%s:%u", device->name, device->port);
	return kvi_identity_digest(&config->control->identity, name.text);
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
			 .count = config->count,
			 .megabits = config->place->megabits,
			 .nic = config->place->megabits ? nic_id(config) : 0},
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
	server->service = (struct service){.control = control,
					   .messenger = messenger,
					   .lanes = server->lanes,
					   .supplier = &server->supplier};
	kvi_updaters_init(&server->service.updaters);

	int status = kvi_supplier_open(&server->supplier, server->lanes, &server->lane_count);

	if (!status)
		status = choose_address(control, &address);
	if (!status)
		status = kvi_topology_load(&server->topology);
	if (!status)
		status = make_plan(server, devices);

	uint64_t pool_bytes = status ? 0 : choose_pool_bytes(server, devices);

	kvi_budget_init(&server->budget, kvi_memory_limit(), server->plan.count * pool_bytes);
	for (unsigned i = 0; !status && i < server->plan.count; i++) {
		const struct lane_config config = {
			.control = control,
			.messenger = messenger,
			.kernels = kernels,
			.devices = devices,
			.port_lanes = server->port_lanes,
			.topology = server->topology,
			.place = &server->plan.places[i],
			.budget = &server->budget,
			.updaters = &server->service.updaters,
			.supplier = &server->supplier.queue,
			.pool_bytes = pool_bytes,
			.index = i,
			.count = server->plan.count,
		};

		status = open_lane(server, &config, address);
	}
	server->service.lane_count = server->lane_count;
	return status;
}

int kvi_server_start(struct server *server)
{
	int status = 0;

	for (unsigned i = 0; !status && i < server->lane_count; i++)
		status = kvi_lane_start(server->lanes[i]);
	return status;
}

/* A message of the scheduler's, between the service thread and a lane's. */
struct order {
	const struct control_message *message;
	struct control_message answer;
	struct store *store; /* for the lane to take, or that it has given up */
	bool refused;
};

static void obey(struct lane *lane, void *argument)
{
	struct order *order = argument;
	const struct control_message *message = order->message;
	struct pipeline *pipeline = &lane->pipeline;
	struct ordering *ordering = &pipeline->ordering;

	switch (message->type) {
	case CONTROL_CREATE:
		order->answer.status =
			kvi_ordering_add_stripe(ordering, message->create.key, order->store);
		break;
	case CONTROL_DROP:
		order->refused =
			!kvi_ordering_remove_stripe(ordering, message->item.id, &order->store);
		break;
	case CONTROL_REVOKE:
		kvi_ordering_revoke(ordering, message->revoke.key, message->revoke.dropper);
		kvi_pipeline_advance(pipeline);
		break;
	case CONTROL_PROBE:
		kvi_waits_probe(ordering, &message->probe, &order->answer);
		break;
	case CONTROL_RANK:
		order->refused = !kvi_pipeline_change_rank(pipeline, &message->rank);
		break;
	case CONTROL_ORPHAN:
		kvi_object_drop_stripe(&pipeline->objects.store, message->stripes_id);
		break;
	default:
		order->refused = !kvi_pipeline_worker_left(pipeline, message->item.id);
	}
}

/* Mapping and registering may take long, so they happen here and not on the lane's thread. */
static int create_stripe(struct lane *lane, const struct control_message *message)
{
	const struct control_create *create = &message->create;
	struct order order = {.message = message, .answer.status = -ECANCELED};
	int status = kvi_store_create(&lane->stores, create, &order.store);

	if (status)
		return status;
	kvi_lane_call(lane, obey, &order);
	if (!order.answer.status)
		return 0;
	kvi_store_free(order.store);
	errno = -order.answer.status;
	return kvi_fail_errno("the lane can't take key number %u", create->key);
}

static bool create(struct server *server, const struct control_message *message)
{
	struct control_message answer = {.type = CONTROL_CREATED,
					 .created = {message->create.key, kvi_host_memory() / MiB}};
	uint64_t pass = ++server->supplier.passes;

	if (message->create.lane >= server->lane_count)
		return false;
	answer.status = create_stripe(server->lanes[message->create.lane], message);
	while (answer.status == -ENOMEM &&
	       kvi_supplier_make_room(&server->supplier, &server->budget,
				      message->create.stripe.bytes, pass))
		answer.status = create_stripe(server->lanes[message->create.lane], message);
	if (answer.status)
		kvi_text_copy(answer.text, sizeof(answer.text), kvl_error());
	kvi_control_post(server->control, &answer);
	return true;
}

bool kvi_server_handle(struct server *server, const struct control_message *message)
{
	struct order order = {
		.message = message,
		.answer = {.type = CONTROL_FINDINGS, .findings = {message->probe.number, -1, 0}},
	};

	if (message->type == CONTROL_CREATE)
		return create(server, message);
	for (unsigned i = 0; i < server->lane_count && !order.refused; i++) {
		order.store = NULL;
		if (message->type == CONTROL_DROP)
			kvi_lane_await_acks(server->lanes[i], message->item.id);
		kvi_lane_call(server->lanes[i], obey, &order);
		kvi_store_free(order.store);
	}
	if (message->type == CONTROL_PROBE)
		kvi_control_post(server->control, &order.answer);
	return !order.refused;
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
	kvi_server_stop(server);
	kvi_supplier_close(&server->supplier);
	kvi_service_stop(&server->service);
	for (unsigned i = 0; i < server->lane_count; i++) {
		kvi_lane_close(server->lanes[i]);
		free(server->lanes[i]);
	}
	kvi_service_close(&server->service);
	kvi_plan_destroy(&server->plan);
	if (server->topology)
		hwloc_topology_destroy(server->topology);
	free(server);
}
