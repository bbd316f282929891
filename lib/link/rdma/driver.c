/*
 * Making and destroying RDMA links, and what a poll group's links share. A link's TCP socket stays
 * open: it shows at once when the peer's process ends.
 */
#include "base/array.h"
#include "link/rdma/internal.h"

static void close_context(struct link_context *context)
{
	struct rdma *rdma = container_of(context, struct rdma, base);

	kvi_rdma_close_nics(rdma);
	kvi_rdma_close_cm(rdma);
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
	group->contexts[TRANSPORT_RDMA] = &rdma->base;
	return 0;
}

static void rdma_destroy(struct link *base)
{
	struct rdma_link *link = rdma_of(base);

	/* It may have failed for want of the subnet manager's path, so the next one asks again. */
	if (link->nic && !base->proven)
		link->nic->gets_no_paths = false;
	kvi_rdma_forget_path(link);
	kvi_rdma_qp_close(link);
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

	if (!(events & EPOLLERR) && rdma_of(link)->awaits_half &&
	    kvi_rdma_receive_half(rdma_of(link)))
		return;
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
	link->devices = terms->devices;
	list_init(&link->turn_node);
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
	int status = new_link(terms, base);

	(void)fds;
	if (!status)
		kvi_rdma_offer(rdma_of(*base), terms->device, welcome);
	return status;
}

static int connect_link(const struct link_terms *terms, const struct link_welcome *welcome,
			const int fds[MAX_PASSED_FDS], struct link **base)
{
	int status = new_link(terms, base);

	(void)welcome;
	(void)fds;
	return status ? status : kvi_rdma_connect(rdma_of(*base), terms->pair);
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
	/* More than the largest MTU, so that a path which drops full packets drops the probe. */
	.probe_bytes = 8 * KiB - sizeof(struct frame),
	.limit_ring = limit_ring,
	.is_backlogged = is_backlogged,
	.close_context = close_context,
	.check_path = kvi_rdma_check_probe,
	.get_info = kvi_rdma_get_info,
	.expose = rdma_expose,
	.start_direct = kvi_rdma_start_direct,
	.halt = kvi_rdma_halt,
	.find_devices = kvi_rdma_discover,
	.register_region = kvi_rdma_reg_mr,
	.deregister_region = kvi_rdma_dereg_mr,
};
