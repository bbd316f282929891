/* rdma_cm's ids, up to the point where they listen or have a route. All hosts share the ports. */
#include <arpa/inet.h>

#include "fabric.h"

enum { FIRST_FREE_PORT = 32768 };

static struct object *channel_object(const struct endpoint *endpoint)
{
	return &container_of(endpoint->cm.channel, struct event_channel, cm)->object;
}

void endpoint_check(const struct endpoint *endpoint, enum endpoint_state state, const char *call)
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
	object_check(channel_object(endpoint), __func__);
	channel_object(endpoint)->users++;
	*id = &endpoint->cm;
	return cm_result(on_card(add_endpoint, endpoint));
}

static intptr_t remove_endpoint(void *subject)
{
	hang_up(subject);
	return 0;
}

int rdma_destroy_id(struct rdma_cm_id *id)
{
	struct endpoint *endpoint = endpoint_of(id);

	object_check_unused(&endpoint->object, __func__);
	on_card(remove_endpoint, endpoint);
	channel_object(endpoint)->users--;
	object_end(&endpoint->object);
	return cm_result(release_status());
}

static bool port_is_taken(const struct sockaddr_in *address)
{
	list_for_each(struct endpoint, other, &fabric->endpoints, node) {
		const struct sockaddr_in *taken = &other->cm.route.addr.src_sin;

		if (other->holds_port && taken->sin_port == address->sin_port &&
		    (taken->sin_addr.s_addr == address->sin_addr.s_addr ||
		     !taken->sin_addr.s_addr || !address->sin_addr.s_addr))
			return true;
	}
	return false;
}

/* As in the kernel, loopback binds to the first device, and has no route from there. */
static intptr_t bind_endpoint(void *subject)
{
	struct endpoint *endpoint = subject;
	struct sockaddr_in *address = &endpoint->cm.route.addr.src_sin;
	struct host *host = endpoint->object.host;
	struct context *context = address->sin_addr.s_addr == htonl(INADDR_LOOPBACK)
					  ? &host->contexts[0]
					  : context_at(host, address->sin_addr);

	if (address->sin_family != AF_INET || (!context && address->sin_addr.s_addr))
		return EADDRNOTAVAIL;
	if (address->sin_port && port_is_taken(address))
		return EADDRINUSE;
	while (!address->sin_port || port_is_taken(address))
		address->sin_port = htons((uint16_t)(FIRST_FREE_PORT + draw(FIRST_FREE_PORT)));
	endpoint->holds_port = true;
	endpoint->state = BOUND;
	endpoint->cm.verbs = context ? &context->verbs : NULL;
	endpoint->cm.port_num = context != NULL;
	return 0;
}

static int bind_to(struct endpoint *endpoint, const struct sockaddr *address)
{
	memcpy(&endpoint->cm.route.addr.src_sin, address, sizeof(struct sockaddr_in));
	return cm_result(on_card(bind_endpoint, endpoint));
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
	endpoint_check(endpoint_of(id), IDLE, __func__);
	return strikes(FAULT_BIND_ADDR) ? -1 : bind_to(endpoint_of(id), addr);
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	(void)backlog;
	endpoint_check(endpoint_of(id), BOUND, __func__);
	if (strikes(FAULT_LISTEN))
		return -1;
	endpoint_of(id)->state = LISTENING;
	return 0;
}

__be16 rdma_get_src_port(struct rdma_cm_id *id)
{
	object_check(&endpoint_of(id)->object, __func__);
	return id->route.addr.src_sin.sin_port;
}

/* Each device has a subnet of its own, and nothing routes between them. */
static intptr_t resolve_address(void *subject)
{
	struct endpoint *endpoint = subject;
	const struct rdma_addr *addresses = &endpoint->cm.route.addr;

	if (addresses->dst_sin.sin_addr.s_addr != addresses->src_sin.sin_addr.s_addr ||
	    strikes(FAULT_ADDR_ERROR))
		raise_cm_event(endpoint, RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT);
	else
		raise_cm_event(endpoint, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
	return 0;
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *src_addr, struct sockaddr *dst_addr,
		      int timeout_ms)
{
	struct sockaddr_in routed;

	(void)timeout_ms;
	endpoint_check(endpoint_of(id), IDLE, __func__);
	memcpy(&id->route.addr.dst_sin, dst_addr, sizeof(struct sockaddr_in));
	routed = id->route.addr.dst_sin;
	routed.sin_port = 0;
	if (strikes(FAULT_RESOLVE_ADDR) ||
	    bind_to(endpoint_of(id), src_addr ? src_addr : (struct sockaddr *)&routed) < 0)
		return -1;
	return cm_result(on_card(resolve_address, endpoint_of(id)));
}

static intptr_t resolve_route(void *subject)
{
	struct endpoint *endpoint = subject;

	if (!context_at(endpoint->object.host, endpoint->cm.route.addr.src_sin.sin_addr))
		return ENODEV;
	endpoint->state = RESOLVING_ROUTE;
	if (strikes(FAULT_ROUTE_ERROR))
		raise_cm_event(endpoint, RDMA_CM_EVENT_ROUTE_ERROR, -ETIMEDOUT);
	else
		raise_cm_event(endpoint, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
	return 0;
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
	int lossless = fabric->profile.traffic_class;

	(void)timeout_ms;
	endpoint_check(endpoint_of(id), ADDRESS_RESOLVED, __func__);
	REQUIRE(lossless == ANY_TRAFFIC_CLASS || endpoint_of(id)->traffic_class == lossless,
		"a route is resolved in traffic class %d, and the lossless one is %d",
		endpoint_of(id)->traffic_class, lossless);
	if (strikes(FAULT_RESOLVE_ROUTE))
		return -1;
	return cm_result(on_card(resolve_route, endpoint_of(id)));
}

int rdma_set_option(struct rdma_cm_id *id, int level, int optname, void *optval, size_t optlen)
{
	struct endpoint *endpoint = endpoint_of(id);

	object_check(&endpoint->object, __func__);
	if (level != RDMA_OPTION_ID ||
	    (optname != RDMA_OPTION_ID_TOS && optname != RDMA_OPTION_ID_ACK_TIMEOUT))
		UNMODELLED("options but the type of service and the ack time-out");
	REQUIRE(optlen == sizeof(uint8_t), "an option of %zu bytes, not 1", optlen);
	REQUIRE(endpoint->state <= ADDRESS_RESOLVED ||
			(optname == RDMA_OPTION_ID_ACK_TIMEOUT && endpoint->is_unanswered),
		"an option is set too late to have any effect");
	if (strikes(FAULT_SET_OPTION))
		return -1;
	if (optname == RDMA_OPTION_ID_TOS)
		endpoint->traffic_class = *(const uint8_t *)optval;
	return 0;
}
