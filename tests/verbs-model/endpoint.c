/* rdma_cm's ids, as far as it takes to find the port behind an address, or a path. */
#include <arpa/inet.h>

#include "fabric.h"

/* From a result that is 0 or an errno. */
static int cm_result(intptr_t cause)
{
	if (cause)
		errno = (int)cause;
	return cause ? -1 : 0;
}

static struct event_channel *channel_of(const struct endpoint *endpoint)
{
	return container_of(endpoint->cm.channel, struct event_channel, cm);
}

static void endpoint_check(const struct endpoint *endpoint, enum endpoint_state state,
			   const char *call)
{
	object_check(&endpoint->object, call);
	REQUIRE(endpoint->state == state, "%s on an id that isn't ready for it", call);
}

static intptr_t add_endpoint(void *subject)
{
	list_append(&fabric->endpoints, &((struct endpoint *)subject)->node);
	return 0;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
		   enum rdma_port_space ps)
{
	if (!channel || ps != RDMA_PS_TCP)
		UNMODELLED("synchronous ids, or other port spaces than RDMA_PS_TCP");
	if (strikes(FAULT_CREATE_ID))
		return -1;

	struct endpoint *endpoint = object_new(this_host(), ID, sizeof(*endpoint));

	endpoint->cm = (struct rdma_cm_id){.channel = channel, .context = context, .ps = ps};
	object_check(&channel_of(endpoint)->object, __func__);
	channel_of(endpoint)->object.users++;
	*id = &endpoint->cm;
	return cm_result(on_card(add_endpoint, endpoint));
}

static intptr_t remove_endpoint(void *subject)
{
	struct endpoint *endpoint = subject;

	list_remove(&endpoint->node);
	drop_events(&channel_of(endpoint)->queue, &endpoint->object);
	return 0;
}

int rdma_destroy_id(struct rdma_cm_id *id)
{
	struct endpoint *endpoint = endpoint_of(id);

	object_check_unused(&endpoint->object, __func__);
	on_card(remove_endpoint, endpoint);
	channel_of(endpoint)->object.users--;
	memset(&endpoint->path, POISON, sizeof(endpoint->path));
	object_end(&endpoint->object);
	return cm_result(release_status());
}

static bool is_loopback(const struct sockaddr_in *address)
{
	return address->sin_family == AF_INET && address->sin_addr.s_addr == htonl(INADDR_LOOPBACK);
}

static union ibv_gid path_gid(const struct port *port)
{
	return port->plan->is_infiniband ? port->gids[0].gid : port->ip;
}

/* As in the kernel, loopback binds to the first device, and has no route from there. */
static intptr_t bind_endpoint(void *subject)
{
	struct endpoint *endpoint = subject;
	struct rdma_addr *addresses = &endpoint->cm.route.addr;
	const struct host *host = endpoint->object.host;
	const struct port *port = is_loopback(&addresses->src_sin) && host->device_count
					  ? &host->ports[0]
					  : port_at(host, &addresses->src_addr);

	if (!port)
		return EADDRNOTAVAIL;
	endpoint->state = BOUND;
	endpoint->port = port;
	endpoint->cm.verbs = &port->device->cm_context->verbs;
	endpoint->cm.port_num = port->number;
	addresses->addr.ibaddr =
		(struct rdma_ib_addr){.sgid = path_gid(port), .pkey = htons(interface_pkey(port))};
	return 0;
}

static void copy_address(struct sockaddr_storage *to, const struct sockaddr *from)
{
	memcpy(to, from,
	       from->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6)
					   : sizeof(struct sockaddr_in));
}

static int bind_to(struct endpoint *endpoint, const struct sockaddr *address)
{
	copy_address(&endpoint->cm.route.addr.src_storage, address);
	return cm_result(on_card(bind_endpoint, endpoint));
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
	endpoint_check(endpoint_of(id), IDLE, __func__);
	return strikes(FAULT_BIND_ADDR) ? -1 : bind_to(endpoint_of(id), addr);
}

static intptr_t resolve_address(void *subject)
{
	struct endpoint *endpoint = subject;
	struct rdma_addr *addresses = &endpoint->cm.route.addr;
	const union ibv_gid target = gid_of_address(&addresses->dst_addr);
	const struct port *port = endpoint->port, *far = find_neighbour(port, &target);

	endpoint->state = RESOLVING;
	if (!far || interface_pkey(far) != interface_pkey(port)) {
		raise_cm_event(endpoint, RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT,
			       neighbour_timeout(endpoint->timeout));
	} else if (strikes(FAULT_ADDR_ERROR)) {
		raise_cm_event(endpoint, RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT, 0);
	} else {
		endpoint->far_port = far;
		addresses->addr.ibaddr.dgid = path_gid(far);
		raise_cm_event(endpoint, RDMA_CM_EVENT_ADDR_RESOLVED, 0, 0);
	}
	return 0;
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *src_addr, struct sockaddr *dst_addr,
		      int timeout_ms)
{
	struct endpoint *endpoint = endpoint_of(id);

	endpoint_check(endpoint, src_addr ? IDLE : BOUND, __func__);
	endpoint->timeout = (uint64_t)timeout_ms * MILLISECOND;
	copy_address(&id->route.addr.dst_storage, dst_addr);
	if (strikes(FAULT_RESOLVE_ADDR) || (src_addr && bind_to(endpoint, src_addr) < 0))
		return -1;
	return cm_result(on_card(resolve_address, endpoint));
}

/* On RoCE the kernel makes the record up, knowing nothing of the switches or the far port. */
static struct ibv_sa_path_rec path_record(const struct endpoint *endpoint)
{
	enum { IP_HOP_LIMIT = 64, PACKET_LIFE_TIME = 18 };
	const struct port *port = endpoint->port, *far = endpoint->far_port;
	const struct profile *profile = &fabric->profile;
	struct ibv_sa_path_rec path = {
		.dgid = path_gid(far),
		.sgid = path_gid(port),
		.hop_limit = IP_HOP_LIMIT,
		.traffic_class = (uint8_t)endpoint->traffic_class,
		.reversible = 1,
		.numb_path = 1,
		.pkey = htons(interface_pkey(port)),
		.mtu = mtu_code(port_mtu(port)),
		.packet_life_time = PACKET_LIFE_TIME,
	};

	if (!port->plan->is_infiniband)
		return path;
	path.dlid = htons(far->lid);
	path.slid = htons(port->lid);
	path.sl = profile->network.path_level;
	path.mtu = min_u64(path.mtu, mtu_code(port_mtu(far)));
	if (profile->network.switch_mtu)
		path.mtu = min_u64(path.mtu, mtu_code(profile->network.switch_mtu));
	if (port->plan->prefix == far->plan->prefix)
		path.hop_limit = 0;
	else
		path.dlid = htons(router_lid(port));
	return path;
}

static intptr_t resolve_route(void *subject)
{
	struct endpoint *endpoint = subject;

	if (is_loopback(&endpoint->cm.route.addr.src_sin))
		return ENODEV;
	endpoint->state = RESOLVING;
	fabric->counters.path_queries++;
	if (endpoint->port->plan->is_infiniband && fabric->profile.network.manager_is_silent)
		raise_cm_event(endpoint, RDMA_CM_EVENT_ROUTE_ERROR, -ETIMEDOUT, endpoint->timeout);
	else if (strikes(FAULT_ROUTE_ERROR))
		raise_cm_event(endpoint, RDMA_CM_EVENT_ROUTE_ERROR, -ETIMEDOUT, 0);
	else
		raise_cm_event(endpoint, RDMA_CM_EVENT_ROUTE_RESOLVED, 0, 0);
	return 0;
}

void cm_event_taken(const struct rdma_cm_event *event)
{
	struct endpoint *endpoint = endpoint_of(event->id);

	if (event->event == RDMA_CM_EVENT_ADDR_RESOLVED)
		endpoint->state = ADDRESS_RESOLVED;
	if (event->event != RDMA_CM_EVENT_ROUTE_RESOLVED)
		return;
	endpoint->state = ROUTE_RESOLVED;
	endpoint->path = path_record(endpoint);
	endpoint->cm.route.path_rec = &endpoint->path;
	endpoint->cm.route.num_paths = 1;
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
	struct endpoint *endpoint = endpoint_of(id);
	int lossless = fabric->profile.traffic_class;

	endpoint_check(endpoint, ADDRESS_RESOLVED, __func__);
	REQUIRE(lossless == ANY_TRAFFIC_CLASS || endpoint->port->plan->is_infiniband ||
			endpoint->traffic_class == lossless,
		"a route is resolved in traffic class %d, and the lossless one is %d",
		endpoint->traffic_class, lossless);
	endpoint->timeout = (uint64_t)timeout_ms * MILLISECOND;
	if (strikes(FAULT_RESOLVE_ROUTE))
		return -1;
	return cm_result(on_card(resolve_route, endpoint));
}

int rdma_set_option(struct rdma_cm_id *id, int level, int optname, void *optval, size_t optlen)
{
	struct endpoint *endpoint = endpoint_of(id);

	object_check(&endpoint->object, __func__);
	if (level != RDMA_OPTION_ID || optname != RDMA_OPTION_ID_TOS)
		UNMODELLED("options but the type of service");
	REQUIRE(optlen == sizeof(uint8_t), "an option of %zu bytes, not 1", optlen);
	REQUIRE(endpoint->state != RESOLVING && endpoint->state != ROUTE_RESOLVED,
		"an option is set too late to have any effect");
	if (strikes(FAULT_SET_OPTION))
		return -1;
	endpoint->traffic_class = *(const uint8_t *)optval;
	return 0;
}
