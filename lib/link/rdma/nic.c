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

int kvi_rdma_refused(const struct rdma_nic *nic, const char *action, uint64_t bytes)
{
	int cause = errno;
	uint64_t limit = kvi_memlock_limit();

	if (limit == UINT64_MAX || (cause != ENOMEM && cause != EPERM)) {
		errno = cause;
		return kvi_fail_errno("%s refused to %s", nic_name(nic), action);
	}
	return kvi_fail(-ENOMEM,
			"%s refused to %s: that needs %s of locked memory or more, and the memlock "
			"limit (RLIMIT_MEMLOCK) allows %s; raise ulimit -l",
			nic_name(nic), action, kvi_bytes_text(nic->rdma->registered + bytes).text,
			kvi_bytes_text(limit).text);
}

static bool poll_cq(struct poller *poller)
{
	struct rdma_nic *nic = container_of(poller, struct rdma_nic, poller);
	struct ibv_wc wcs[COMPLETIONS_PER_POLL];
	int count = ibv_poll_cq(nic->cq, COMPLETIONS_PER_POLL, wcs);

	if ((nic->alarm || count < 0) && !nic->broken_by) {
		kvi_rdma_break_nic(nic, nic->alarm ? nic->alarm
						   : "its completion queue can't be polled");
		return true;
	}
	for (int i = 0; i < count; i++)
		kvi_rdma_complete(nic->rdma, &wcs[i]);
	if (!count)
		kvi_rdma_find_silent_links(nic);
	return count > 0;
}

static void arm_cq(struct poller *poller)
{
	struct rdma_nic *nic = container_of(poller, struct rdma_nic, poller);

	/* The next poll acts on the alarm, so that nobody sleeps on failed links. */
	if (!nic->armed && ibv_req_notify_cq(nic->cq, 0))
		nic->alarm = "its completion queue can't be armed";
	nic->armed = true;
}

static void channel_ready(struct fd_poller *poller, uint32_t events)
{
	struct rdma_nic *nic = container_of(poller, struct rdma_nic, channel_poller);
	struct ibv_cq *cq;
	void *context;

	(void)events;
	if (ibv_get_cq_event(nic->channel, &cq, &context) < 0) {
		if (errno == EAGAIN || errno == EINTR)
			return;
		kvi_reactor_unwatch(&nic->rdma->group->reactor, nic->channel->fd, poller);
		kvi_rdma_break_nic(nic, "its completion channel has closed");
		return;
	}
	nic->armed = false;
	if (++nic->unacknowledged == EVENTS_PER_ACKNOWLEDGEMENT) {
		ibv_ack_cq_events(cq, nic->unacknowledged);
		nic->unacknowledged = 0;
	}
}

void kvi_rdma_check_released(const struct rdma_nic *nic, const char *what, int result)
{
	if (result)
		kvi_log(nic->rdma->group->logger, LOG_WARN, "%s refused to free %s (error %d)",
			nic_name(nic), what, result);
}

static void close_nic(struct rdma_nic *nic)
{
	struct poll_group *group = nic->rdma->group;

	list_remove(&nic->poller.node);
	if (nic->cq) {
		ibv_ack_cq_events(nic->cq, nic->unacknowledged);
		kvi_rdma_check_released(nic, "a completion queue", ibv_destroy_cq(nic->cq));
	}
	if (nic->channel) {
		kvi_reactor_unwatch(&group->reactor, nic->channel->fd, &nic->channel_poller);
		kvi_rdma_check_released(nic, "a channel", ibv_destroy_comp_channel(nic->channel));
	}
	if (nic->pd)
		kvi_rdma_check_released(nic, "a protection domain", ibv_dealloc_pd(nic->pd));
	if (nic->verbs) {
		kvi_rdma_unwatch_device(nic);
		ibv_close_device(nic->verbs);
	}
	free(nic);
}

void kvi_rdma_close_nics(struct rdma *rdma)
{
	while (rdma->nic_count)
		close_nic(rdma->nics[--rdma->nic_count]);
}

/* Each poll group opens its NICs on a thread of its own, so this spreads a host's interrupts. */
static int completion_vector(const struct ibv_context *verbs)
{
	return verbs->num_comp_vectors > 0 ? gettid() % verbs->num_comp_vectors : 0;
}

/* By name, since what verbs lists may have changed since the ports were found. */
static int open_device(struct rdma_nic *nic)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	int cause = list ? ENODEV : errno;

	for (size_t i = 0; list && list[i] && !nic->verbs; i++) {
		if (strcmp(ibv_get_device_name(list[i]), nic_name(nic)) != 0)
			continue;
		nic->verbs = ibv_open_device(list[i]);
		cause = errno;
	}
	if (list)
		ibv_free_device_list(list);
	errno = cause;
	return nic->verbs ? 0 : kvi_rdma_refused(nic, "be opened", 0);
}

static int open_nic(struct rdma_nic *nic)
{
	struct poll_group *group = nic->rdma->group;
	unsigned queue_depth = link_queue_depth(group);
	/* In a flush even unsignalled WRs complete. One more link may be replacing another. */
	uint64_t entries = 2 * (uint64_t)queue_depth * (poll_group_most_links(group) + 1);
	int status = open_device(nic);

	if (status)
		return status;
	errno = ibv_query_device(nic->verbs, &nic->limits);
	if (errno)
		return kvi_rdma_refused(nic, "describe itself", 0);
	if (entries > (uint64_t)nic->limits.max_cqe)
		return kvi_fail(
			-ENOSPC, "%u links need %" PRIu64 " completion entries, and %s has only %d",
			poll_group_most_links(group), entries, nic_name(nic), nic->limits.max_cqe);
	nic->pd = ibv_alloc_pd(nic->verbs);
	if (!nic->pd)
		return kvi_rdma_refused(nic, "make a protection domain", 0);
	nic->channel = ibv_create_comp_channel(nic->verbs);
	if (!nic->channel)
		return kvi_rdma_refused(nic, "make a completion channel", 0);
	nic->cq = ibv_create_cq(nic->verbs, (int)entries, NULL, nic->channel,
				completion_vector(nic->verbs));
	if (!nic->cq)
		return kvi_rdma_refused(nic, "make a completion queue", entries * CACHE_LINE);

	status = kvi_set_nonblocking(nic->channel->fd);
	if (!status)
		status = kvi_reactor_watch(&group->reactor, nic->channel->fd, EPOLLIN,
					   &nic->channel_poller);
	return status ? status : kvi_rdma_watch_device(nic);
}

int kvi_rdma_get_nic(struct rdma *rdma, const struct link_device *device, struct rdma_nic **found)
{
	for (unsigned i = 0; i < rdma->nic_count; i++) {
		struct rdma_nic *known = rdma->nics[i];

		if (known->device != device)
			continue;
		if (known->broken_by)
			return kvi_fail(-EIO, "%s reports: %s", nic_name(known), known->broken_by);
		*found = known;
		return 0;
	}

	struct rdma_nic *nic = malloc(sizeof(*nic));

	if (!nic)
		return kvi_fail_memory("an RDMA device");
	*nic = (struct rdma_nic){
		.base = {.ops = &kvi_rdma_ops, .cpus = device->cpus},
		.rdma = rdma,
		.device = device,
		.poller = {.poll = poll_cq, .arm = arm_cq},
		.channel_poller = {channel_ready},
	};
	list_init(&nic->poller.node);
	list_init(&nic->read_budget.turns);

	int status = open_nic(nic);

	if (status) {
		close_nic(nic);
		return status;
	}
	list_append(&rdma->group->reactor.pollers, &nic->poller.node);
	kvi_poll_group_add_nic(rdma->group, &nic->base);
	*found = rdma->nics[rdma->nic_count++] = nic;
	return 0;
}

static int reg_mr(struct rdma_nic *nic, struct region *region, unsigned access, bool relaxed)
{
	unsigned flags = (access & REGION_LOCAL_WRITE ? IBV_ACCESS_LOCAL_WRITE : 0) |
			 (access & REGION_REMOTE_READ ? IBV_ACCESS_REMOTE_READ : 0) |
			 (access & REGION_REMOTE_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0) |
			 (relaxed ? IBV_ACCESS_RELAXED_ORDERING : 0);
	struct ibv_mr *mr = ibv_reg_mr(nic->pd, region->base, region->size, flags);

	if (!mr) {
		int cause = errno;
		struct phrase action = {"register "};

		kvi_text_append(action.text, sizeof(action.text), "%s",
				kvi_bytes_text(region->size).text);
		errno = cause;
		return kvi_rdma_refused(nic, action.text, region->size);
	}
	region->mrs[nic->base.index] = (struct region_mr){mr, mr->lkey, mr->rkey};
	nic->rdma->registered += region->size;
	return 0;
}

/* Only completions are trusted, and they mean the same under relaxed ordering. */
int kvi_rdma_reg_mr(struct link_nic *base, struct region *region, unsigned access)
{
	struct rdma_nic *nic = container_of(base, struct rdma_nic, base);

	return reg_mr(nic, region, access, nic->rdma->group->options->relaxed_ordering);
}

/* Its writes are short, and gain nothing by passing each other. */
int kvi_rdma_reg_ring(struct rdma_nic *nic, struct region *region, unsigned access)
{
	return reg_mr(nic, region, access, false);
}

void kvi_rdma_dereg_mr(struct link_nic *base, struct region *region)
{
	struct rdma_nic *nic = container_of(base, struct rdma_nic, base);

	if (!region->mrs[base->index].mr)
		return;
	kvi_rdma_check_released(nic, "a region", ibv_dereg_mr(region->mrs[base->index].mr));
	region->mrs[base->index] = (struct region_mr){0};
	nic->rdma->registered -= region->size;
}
