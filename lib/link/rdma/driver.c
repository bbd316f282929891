/*
 * Making and destroying RDMA links, and what a poll group's links share. A link's TCP socket stays
 * open: it shows at once when the peer's process ends.
 */
#include <sodium.h>

#include "base/array.h"
#include "link/rdma/internal.h"

static void close_context(struct link_context *context)
{
	struct rdma *rdma = container_of(context, struct rdma, base);

	if (rdma->listener)
		rdma_destroy_id(rdma->listener);
	kvi_rdma_close_nics(rdma);
	if (rdma->events) {
		kvi_reactor_unwatch(&rdma->group->reactor, rdma->events->fd, &rdma->poller);
		rdma_destroy_event_channel(rdma->events);
	}
	free(rdma->links);
	free(rdma);
}

static int open_context(struct poll_group *group)
{
	struct rdma *rdma = calloc(1, sizeof(*rdma));

	if (!rdma)
		return kvi_fail_memory("RDMA");
	rdma->base.ops = &kvi_rdma_ops;
	rdma->group = group;
	rdma->poller.ready = kvi_rdma_cm_ready;
	rdma->events = rdma_create_event_channel();

	int status = rdma->events ? kvi_set_nonblocking(rdma->events->fd)
				  : kvi_fail_errno("can't open rdma_cm");

	if (!status)
		status = kvi_reactor_watch(&group->reactor, rdma->events->fd, EPOLLIN,
					   &rdma->poller);
	if (status)
		close_context(&rdma->base);
	else
		group->contexts[TRANSPORT_RDMA] = &rdma->base;
	return status;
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
	if (link->nic) {
		kvi_rdma_dereg_mr(&link->nic->base, &link->in_memory);
		kvi_rdma_dereg_mr(&link->nic->base, &link->out_memory);
	}
	kvi_region_unmap(&link->in_memory);
	kvi_region_unmap(&link->out_memory);
	link->rdma->links[link->slot] = NULL;
	free(link->sends);
	free(link);
}

static bool rdma_expose(struct link *link, const struct region *region, const void *buffer,
			bool write, struct remote_buffer *remote)
{
	if (!link_has_registered(link, region) ||
	    (write && !(region->access & REGION_REMOTE_WRITE)))
		return false;
	*remote = (struct remote_buffer){(uintptr_t)buffer, region->mrs[link->mr_index].rkey};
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

static int new_link(const struct link_terms *terms, struct link **base)
{
	struct link_context **context = &terms->group->contexts[TRANSPORT_RDMA];
	int status = *context ? 0 : open_context(terms->group);

	if (status)
		return status;

	struct rdma *rdma = container_of(*context, struct rdma, base);
	struct rdma_link *link = calloc(1, sizeof(*link));
	size_t slot = 0;

	while (slot < rdma->link_capacity && rdma->links[slot])
		slot++;
	if (!link || slot > UINT16_MAX ||
	    !array_reserve(rdma->links, rdma->link_capacity, slot + 1)) {
		free(link);
		return kvi_fail_memory("a link");
	}
	kvi_link_init(&link->link, terms);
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

static int accept_link(const struct link_terms *terms, struct link_welcome *welcome,
		       int fds[MAX_PASSED_FDS], struct link **base)
{
	const struct link_device *device = &terms->devices->items[terms->device];
	int status = new_link(terms, base);

	(void)fds;
	if (status)
		return status;

	struct rdma_link *link = rdma_of(*base);
	struct address listening;

	if (!link->rdma->listener)
		status = kvi_rdma_listen(link->rdma, device, terms->socket);
	if (!status)
		status = kvi_rdma_open_rings(link, device->context);
	if (status)
		return status;

	randombytes_buf(link->cookie, ID_BYTES);
	link->awaits_cookie = true;
	link->peer_address = (struct phrase){"the worker"};
	memcpy(welcome->cookie, link->cookie, ID_BYTES);
	welcome->ring_address = (uintptr_t)link->in.base;
	welcome->ring_rkey = link->in_memory.mrs[link->link.mr_index].rkey;
	kvi_address_from(rdma_get_local_addr(link->rdma->listener), &listening);
	welcome->port = kvi_address_port(&listening);
	kvi_text_copy(welcome->address, sizeof(welcome->address),
		      kvi_address_host(&listening).text);
	return 0;
}

static int connect_link(const struct link_terms *terms, const struct link_welcome *welcome,
			const int fds[MAX_PASSED_FDS], struct link **base)
{
	struct address_list targets;
	int status = kvi_address_resolve(welcome->address, (uint16_t)welcome->port, &targets);

	(void)fds;
	if (!status)
		status = new_link(terms, base);
	if (status)
		return status;

	struct rdma_link *link = rdma_of(*base);
	struct address *target = &targets.items[0];
	struct address source = kvi_rdma_pick_source(terms->devices, target);

	memcpy(link->cookie, welcome->cookie, ID_BYTES);
	link->peer_ring = (struct remote_buffer){welcome->ring_address, welcome->ring_rkey};
	link->peer_address = kvi_address_text(target);
	if (rdma_create_id(link->rdma->events, &link->id, link, RDMA_PS_TCP) < 0)
		return kvi_fail_errno("can't make an rdma_cm id");
	if (rdma_resolve_addr(link->id, &source.any, &target->any, RESOLVE_MILLISECONDS) < 0)
		return kvi_fail_errno("can't reach %s from %s by RDMA", link->peer_address.text,
				      kvi_address_host(&source).text);
	return 0;
}

/* A link has two rings. A size that the user has chosen is tried whatever the limit. */
static uint64_t limit_ring(const struct poll_group *group, unsigned share)
{
	return group->options->ring_bytes ? UINT64_MAX : kvi_poll_group_memlock(group) / 2 / share;
}

static bool is_backlogged(struct link *base)
{
	return rdma_of(base)->sent < rdma_of(base)->out.position;
}

const struct link_ops kvi_rdma_ops = {
	.transport = TRANSPORT_RDMA,
	.inline_bytes = 8 * KiB,
	.peer_ring_bytes = 1 * MiB,
	.accept = accept_link,
	.connect = connect_link,
	.reserve = kvi_rdma_reserve,
	.flush = kvi_rdma_flush,
	.socket_ready = rdma_socket_ready,
	.destroy = rdma_destroy,
	/* Where RDMA is dropped, a time-out for every lane would outlast start_timeout. */
	.max_timeouts = 2,
	/* More than the largest MTU, so that a path which drops full packets drops the probe. */
	.probe_bytes = 8 * KiB - sizeof(struct frame),
	.limit_ring = limit_ring,
	.is_backlogged = is_backlogged,
	.close_context = close_context,
	.get_info = kvi_rdma_get_info,
	.expose = rdma_expose,
	.start_direct = kvi_rdma_start_direct,
	.find_devices = kvi_rdma_discover,
	.device_cpus = kvi_rdma_device_cpus,
	.register_region = kvi_rdma_reg_mr,
	.deregister_region = kvi_rdma_dereg_mr,
};
