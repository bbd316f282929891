/*
 * Making and destroying RDMA links, and what a poll group's links share. A link's TCP socket stays
 * open: it shows at once when the peer's process ends.
 */
#include <sodium.h>

#include "base/array.h"
#include "link/rdma/internal.h"

enum { INLINE_RECORD_BYTES = 8 * 1024 };

static int open_rdma(struct poll_group *group)
{
	struct rdma *rdma = calloc(1, sizeof(*rdma));

	if (!rdma)
		return kvi_fail_memory("RDMA");
	group->rdma = rdma;
	rdma->group = group;
	rdma->poller.ready = kvi_rdma_cm_ready;
	rdma->events = rdma_create_event_channel();

	int status = rdma->events ? kvi_set_nonblocking(rdma->events->fd)
				  : kvi_fail_errno("can't open rdma_cm");

	if (!status)
		status = kvi_poll_group_watch(group, rdma->events->fd, EPOLLIN, &rdma->poller);
	if (status)
		kvi_rdma_close(group);
	return status;
}

void kvi_rdma_close(struct poll_group *group)
{
	struct rdma *rdma = group->rdma;

	if (!rdma)
		return;
	if (rdma->listener)
		rdma_destroy_id(rdma->listener);
	kvi_rdma_close_domains(rdma);
	if (rdma->events) {
		kvi_poll_group_unwatch(group, rdma->events->fd, &rdma->poller);
		rdma_destroy_event_channel(rdma->events);
	}
	free(rdma->links);
	free(rdma);
	group->rdma = NULL;
}

/*
 * Disconnecting puts the queue pair in error, and once it is destroyed the device has done with
 * our memory. Completions that it leaves behind are known by their generation.
 */
static void rdma_destroy(struct link *base)
{
	struct rdma_link *link = rdma_of(base);

	if (link->id && link->id->qp) {
		rdma_disconnect(link->id);
		rdma_destroy_qp(link->id);
	}
	if (link->id)
		rdma_destroy_id(link->id);
	kvi_rdma_unpin(base->group, &link->in_memory);
	kvi_rdma_unpin(base->group, &link->out_memory);
	kvi_region_unmap(&link->in_memory);
	kvi_region_unmap(&link->out_memory);
	link->rdma->links[link->slot] = NULL;
	free(link->sends);
	free(link);
}

static bool rdma_expose(struct link *link, const struct region *region, const void *buffer,
			bool write, struct handle *handle)
{
	if (!link_has_pinned(link, region) || (write && region->read_only))
		return false;
	*handle = (struct handle){(uintptr_t)buffer, region->pins[link->domain].rkey};
	return true;
}

static void rdma_socket_ready(struct fd_poller *poller, uint32_t events)
{
	struct link *link = container_of(poller, struct link, socket_poller);

	if (events & EPOLLERR)
		kvi_link_fail(link, -ECONNRESET,
			      "the TCP connection beside the link was reset or timed out");
	else
		kvi_link_fail(link, -ECONNRESET, "it closed the connection%s",
			      link->at_lane || link->proven ? "" : ", and its log may say why");
}

static const struct link_ops rdma_ops = {
	.reserve = kvi_rdma_reserve,
	.flush = kvi_rdma_flush,
	.socket_ready = rdma_socket_ready,
	.destroy = rdma_destroy,
	.expose = rdma_expose,
	.start_direct = kvi_rdma_start_direct,
};

static int new_link(const struct link_terms *terms, struct link **base)
{
	int status = terms->group->rdma ? 0 : open_rdma(terms->group);

	if (status)
		return status;

	struct rdma *rdma = terms->group->rdma;
	struct rdma_link *link = calloc(1, sizeof(*link));
	size_t slot = 0;

	while (slot < rdma->link_capacity && rdma->links[slot])
		slot++;
	if (!link || slot > UINT16_MAX ||
	    !array_reserve(rdma->links, rdma->link_capacity, slot + 1)) {
		free(link);
		return kvi_fail_memory("a link");
	}
	kvi_link_init(&link->link, &rdma_ops, terms, TRANSPORT_RDMA, INLINE_RECORD_BYTES);
	*base = &link->link;
	rdma->links[slot] = link;
	link->rdma = rdma;
	link->slot = (uint16_t)slot;
	link->generation = ++rdma->last_generation;
	link->in.size = link->out.size = terms->ring_bytes;
	link->depth = terms->queue_depth;
	link->sends = calloc(link->depth, sizeof(*link->sends));
	return link->sends ? 0 : kvi_fail_memory("a link");
}

int kvi_rdma_accept(const struct link_terms *terms, const struct rdma_device *device,
		    struct link_welcome *welcome, struct link **base)
{
	int status = new_link(terms, base);

	if (status)
		return status;

	struct rdma_link *link = rdma_of(*base);
	struct address listening;

	if (!link->rdma->listener)
		status = kvi_rdma_listen(link->rdma, device, terms->socket);
	if (!status)
		status = kvi_rdma_open_rings(link, device->verbs);
	if (status)
		return status;

	randombytes_buf(link->ticket, ID_BYTES);
	link->awaits_ticket = true;
	link->peer_address = (struct phrase){"the worker"};
	memcpy(welcome->ticket, link->ticket, ID_BYTES);
	welcome->ring_address = (uintptr_t)link->in.base;
	welcome->ring_key = link->in_memory.pins[link->link.domain].rkey;
	kvi_address_from(rdma_get_local_addr(link->rdma->listener), &listening);
	welcome->rdma_port = kvi_address_port(&listening);
	kvi_text_copy(welcome->rdma_address, sizeof(welcome->rdma_address),
		      kvi_address_host(&listening).text);
	return 0;
}

int kvi_rdma_connect(const struct link_terms *terms, const struct rdma_devices *devices,
		     const struct link_welcome *welcome, struct link **base)
{
	struct address_list targets;
	int status =
		kvi_address_resolve(welcome->rdma_address, (uint16_t)welcome->rdma_port, &targets);

	if (!status)
		status = new_link(terms, base);
	if (status)
		return status;

	struct rdma_link *link = rdma_of(*base);
	struct address *target = &targets.items[0];
	struct address source = kvi_rdma_pick_source(devices, target);

	memcpy(link->ticket, welcome->ticket, ID_BYTES);
	link->peer_ring = (struct handle){welcome->ring_address, welcome->ring_key};
	link->peer_address = kvi_address_text(target);
	if (rdma_create_id(link->rdma->events, &link->id, link, RDMA_PS_TCP) < 0)
		return kvi_fail_errno("can't make an rdma_cm id");
	if (rdma_resolve_addr(link->id, &source.any, &target->any, RESOLVE_MILLISECONDS) < 0)
		return kvi_fail_errno("can't reach %s from %s by RDMA", link->peer_address.text,
				      kvi_address_host(&source).text);
	return 0;
}
