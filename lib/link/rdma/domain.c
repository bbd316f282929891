#include <fcntl.h>
#include <unistd.h>

#include "link/rdma/internal.h"

enum { COMPLETIONS_PER_POLL = 32, EVENTS_PER_ACKNOWLEDGEMENT = 64 };

int kvi_set_nonblocking(int fd)
{
	int flags = fcntl(fd, F_GETFL);

	if (flags < 0 || fcntl(fd, F_SETFL, flags | O_NONBLOCK) < 0)
		return kvi_fail_errno("can't make an RDMA descriptor non-blocking");
	return 0;
}

int kvi_rdma_refused(const struct domain *domain, const char *action, uint64_t bytes)
{
	int cause = errno;
	uint64_t limit = kvi_memlock_limit();

	if (limit == UINT64_MAX || (cause != ENOMEM && cause != EPERM)) {
		errno = cause;
		return kvi_fail_errno("%s refused to %s", device_name(domain), action);
	}
	return kvi_fail(-ENOMEM,
			"%s refused to %s: that needs %s of locked memory or more, and the memlock "
			"limit (RLIMIT_MEMLOCK) allows %s; raise ulimit -l",
			device_name(domain), action,
			kvi_bytes_text(domain->rdma->pinned + bytes).text,
			kvi_bytes_text(limit).text);
}

/* Its links would wait for completions that never come, and so would any later one. */
static void break_domain(struct domain *domain, const char *cause)
{
	if (!domain->broken_by)
		domain->broken_by = cause;
	kvi_rdma_fail_links(domain, NULL, cause);
}

static bool poll_completions(struct poller *poller)
{
	struct domain *domain = container_of(poller, struct domain, poller);
	struct ibv_wc completions[COMPLETIONS_PER_POLL];
	int count = ibv_poll_cq(domain->cq, COMPLETIONS_PER_POLL, completions);
	const char *alarm = atomic_load_explicit(&domain->alarm, memory_order_relaxed);

	if ((alarm || count < 0) && !domain->broken_by) {
		break_domain(domain, alarm ? alarm : "its completion queue can't be polled");
		return true;
	}
	for (int i = 0; i < count; i++)
		kvi_rdma_complete(domain->rdma, &completions[i]);
	return count > 0;
}

static void arm_completions(struct poller *poller)
{
	struct domain *domain = container_of(poller, struct domain, poller);

	/* The poll that follows acts on it, and so keeps the poll group from sleeping on failed
	 * links. */
	if (!domain->armed && ibv_req_notify_cq(domain->cq, 0))
		domain->alarm = "its completion queue can't be armed";
	domain->armed = true;
}

static void channel_ready(struct fd_poller *poller, uint32_t events)
{
	struct domain *domain = container_of(poller, struct domain, channel_poller);
	struct ibv_cq *cq;
	void *context;

	(void)events;
	if (ibv_get_cq_event(domain->channel, &cq, &context) < 0) {
		if (errno == EAGAIN || errno == EINTR)
			return;
		kvi_reactor_unwatch(&domain->rdma->group->reactor, domain->channel->fd, poller);
		break_domain(domain, "its completion channel has closed");
		return;
	}
	domain->armed = false;
	if (++domain->unacknowledged == EVENTS_PER_ACKNOWLEDGEMENT) {
		ibv_ack_cq_events(cq, domain->unacknowledged);
		domain->unacknowledged = 0;
	}
}

static void check_released(const struct domain *domain, const char *what, int result)
{
	if (result)
		kvi_log(domain->rdma->group->logger, LOG_WARN, "%s refused to free %s (error %d)",
			device_name(domain), what, result);
}

static void close_domain(struct domain *domain)
{
	struct poll_group *group = domain->rdma->group;

	list_remove(&domain->poller.node);
	kvi_rdma_unwatch_device(domain);
	if (domain->cq) {
		ibv_ack_cq_events(domain->cq, domain->unacknowledged);
		check_released(domain, "a completion queue", ibv_destroy_cq(domain->cq));
	}
	if (domain->channel) {
		kvi_reactor_unwatch(&group->reactor, domain->channel->fd, &domain->channel_poller);
		check_released(domain, "a channel", ibv_destroy_comp_channel(domain->channel));
	}
	if (domain->pd)
		check_released(domain, "a protection domain", ibv_dealloc_pd(domain->pd));
	free(domain);
}

void kvi_rdma_close_domains(struct rdma *rdma)
{
	while (rdma->domain_count)
		close_domain(rdma->domains[--rdma->domain_count]);
}

/* Each poll group opens its domains on a thread of its own, so this spreads a host's interrupts. */
static int completion_vector(const struct ibv_context *verbs)
{
	return verbs->num_comp_vectors > 0 ? gettid() % verbs->num_comp_vectors : 0;
}

static int open_domain(struct domain *domain, unsigned queue_depth)
{
	struct poll_group *group = domain->rdma->group;
	/* In a flush every request completes, signalled or not. One link more may be replacing one.
	 */
	uint64_t entries = 2 * (uint64_t)queue_depth * (group->link_count + 1);
	int status;

	errno = ibv_query_device(domain->verbs, &domain->limits);
	if (errno)
		return kvi_rdma_refused(domain, "describe itself", 0);
	if (entries > (uint64_t)domain->limits.max_cqe)
		return kvi_fail(
			-ENOSPC, "%u links need %" PRIu64 " completion entries, and %s has only %d",
			group->link_count, entries, device_name(domain), domain->limits.max_cqe);
	domain->pd = ibv_alloc_pd(domain->verbs);
	if (!domain->pd)
		return kvi_rdma_refused(domain, "make a protection domain", 0);
	domain->channel = ibv_create_comp_channel(domain->verbs);
	if (!domain->channel)
		return kvi_rdma_refused(domain, "make a completion channel", 0);
	domain->cq = ibv_create_cq(domain->verbs, (int)entries, NULL, domain->channel,
				   completion_vector(domain->verbs));
	if (!domain->cq)
		return kvi_rdma_refused(domain, "make a completion queue", entries * CACHE_LINE);

	status = kvi_set_nonblocking(domain->channel->fd);
	if (!status)
		status = kvi_reactor_watch(&group->reactor, domain->channel->fd, EPOLLIN,
					   &domain->channel_poller);
	return status ? status : kvi_rdma_watch_device(domain);
}

int kvi_rdma_domain(struct rdma *rdma, struct ibv_context *verbs, unsigned queue_depth,
		    struct domain **found)
{
	for (unsigned i = 0; i < rdma->domain_count; i++) {
		struct domain *known = rdma->domains[i];

		if (known->verbs != verbs)
			continue;
		if (known->broken_by)
			return kvi_fail(-EIO, "%s reports: %s", device_name(known),
					known->broken_by);
		*found = known;
		return 0;
	}
	if (rdma->group->registry.domain_count == MAX_DEVICES)
		return kvi_fail(-ENOSPC, "a node can use at most %d RDMA devices", MAX_DEVICES);

	struct domain *domain = malloc(sizeof(*domain));

	if (!domain)
		return kvi_fail_memory("an RDMA device");
	*domain = (struct domain){
		.base = {&kvi_rdma_ops, rdma->group->registry.domain_count},
		.rdma = rdma,
		.verbs = verbs,
		.poller = {.poll = poll_completions, .arm = arm_completions},
		.channel_poller = {channel_ready},
	};
	list_init(&domain->poller.node);
	list_init(&domain->process_node);

	int status = open_domain(domain, queue_depth);

	if (status) {
		close_domain(domain);
		return status;
	}
	list_append(&rdma->group->reactor.pollers, &domain->poller.node);
	*found = rdma->domains[rdma->domain_count++] = domain;
	return 0;
}

int kvi_rdma_reg_mr(struct link_domain *base, struct region *region, unsigned access)
{
	struct domain *domain = container_of(base, struct domain, base);
	unsigned flags = (access & REGION_LOCAL_WRITE ? IBV_ACCESS_LOCAL_WRITE : 0) |
			 (access & REGION_REMOTE_READ ? IBV_ACCESS_REMOTE_READ : 0) |
			 (access & REGION_REMOTE_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0);
	struct ibv_mr *mr = ibv_reg_mr(domain->pd, region->base, region->size, flags);

	if (!mr) {
		int cause = errno;
		struct phrase action = {"register "};

		kvi_text_append(action.text, sizeof(action.text), "%s",
				kvi_bytes_text(region->size).text);
		errno = cause;
		return kvi_rdma_refused(domain, action.text, region->size);
	}
	region->mrs[base->index] = (struct region_mr){mr, mr->lkey, mr->rkey};
	domain->rdma->pinned += region->size;
	return 0;
}

void kvi_rdma_dereg_mr(struct link_domain *base, struct region *region)
{
	struct domain *domain = container_of(base, struct domain, base);

	if (!region->mrs[base->index].mr)
		return;
	check_released(domain, "a region", ibv_dereg_mr(region->mrs[base->index].mr));
	region->mrs[base->index] = (struct region_mr){0};
	domain->rdma->pinned -= region->size;
}
