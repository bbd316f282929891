/* Which of a host's addresses and ports the two ends of a link use. */
#include "link/rdma/internal.h"

enum { LISTEN_BACKLOG = 1024 };

/* The address at which the worker has reached us by TCP, if the device has it. */
static struct address pick_listening_address(const struct link_device *device, int socket)
{
	struct address reached;

	if (kvi_socket_address(socket, &reached))
		return device->address;
	for (unsigned i = 0; i < device->all.count; i++)
		if (kvi_address_same_host(&device->all.items[i], &reached))
			return device->all.items[i];
	return device->address;
}

static int try_to_listen(struct rdma *rdma, struct address address)
{
	struct rdma_cm_id *id;

	if (rdma_create_id(rdma->events, &id, NULL, RDMA_PS_TCP) < 0)
		return kvi_fail_errno("can't make an rdma_cm listener");
	if (rdma_bind_addr(id, &address.any) == 0 && rdma_listen(id, LISTEN_BACKLOG) == 0) {
		rdma->listener = id;
		return 0;
	}

	int status = kvi_fail_errno("can't listen for RDMA on %s", kvi_address_text(&address).text);

	rdma_destroy_id(id);
	return status;
}

/* rdma_cm's ports are not TCP's, so a lane takes nothing from itself. */
int kvi_rdma_listen(struct rdma *rdma, const struct link_device *device, int socket)
{
	struct address address = pick_listening_address(device, socket);
	const struct port_range *ports = &rdma->group->options->ports;
	int status = -EADDRINUSE;

	for (unsigned port = ports->first; port <= ports->last && status == -EADDRINUSE; port++) {
		kvi_address_set_port(&address, (uint16_t)port);
		status = try_to_listen(rdma, address);
	}
	if (status == -EADDRINUSE && ports->first)
		return kvi_fail(status, "no port of %u-%u is free: %s", ports->first, ports->last,
				kvl_error());
	return status;
}

static size_t common_prefix(const struct address *a, const struct address *b)
{
	bool v4 = a->any.sa_family == AF_INET;
	const uint8_t *left = v4 ? (const uint8_t *)&a->v4.sin_addr : a->v6.sin6_addr.s6_addr;
	const uint8_t *right = v4 ? (const uint8_t *)&b->v4.sin_addr : b->v6.sin6_addr.s6_addr;
	size_t bits = 0;

	if (a->any.sa_family != b->any.sa_family)
		return 0;
	while (bits < (v4 ? 32 : 128) && !((left[bits / 8] ^ right[bits / 8]) & 0x80 >> bits % 8))
		bits++;
	return bits + 1;
}

struct address kvi_rdma_pick_source(const struct link_devices *devices,
				    const struct address *target)
{
	const struct address *best = &devices->items[0].address;

	for (unsigned i = 0; i < devices->count; i++) {
		const struct address_list *all = &devices->items[i].all;

		for (unsigned j = 0; j < all->count; j++)
			if (common_prefix(&all->items[j], target) > common_prefix(best, target))
				best = &all->items[j];
	}
	return *best;
}
