#include "link/poll_group.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "link/driver.h"
#include "link/rdma/rdma.h"

/* With no data on sockets, descriptors only bring rare news. */
enum { TURNS_PER_EPOLL = 64 };

int kvi_poll_group_open(struct poll_group *group)
{
	list_init(&group->pollers);
	list_init(&group->dirty);
	list_init(&group->finished);
	group->epoll = epoll_create1(EPOLL_CLOEXEC);
	group->doorbell = group->epoll < 0 ? -1 : eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
	if (group->doorbell < 0)
		return kvi_fail_errno("can't make an event loop");
	/* Each ring is an edge, so nobody has to read the counter. */
	return kvi_poll_group_watch(group, group->doorbell, EPOLLIN | EPOLLET, NULL);
}

void kvi_poll_group_close(struct poll_group *group)
{
	kvi_rdma_close(group);
	if (group->doorbell >= 0)
		close(group->doorbell);
	if (group->epoll >= 0)
		close(group->epoll);
}

int kvi_poll_group_watch(struct poll_group *group, int fd, uint32_t events,
			 struct fd_poller *poller)
{
	struct epoll_event event = {events, {.ptr = poller}};

	if (epoll_ctl(group->epoll, EPOLL_CTL_ADD, fd, &event) < 0)
		return kvi_fail_errno("can't watch a descriptor");
	return 0;
}

void kvi_poll_group_rewatch(struct poll_group *group, int fd, uint32_t events,
			    struct fd_poller *poller)
{
	struct epoll_event event = {events, {.ptr = poller}};

	epoll_ctl(group->epoll, EPOLL_CTL_MOD, fd, &event);
}

void kvi_poll_group_unwatch(struct poll_group *group, int fd, struct fd_poller *poller)
{
	epoll_ctl(group->epoll, EPOLL_CTL_DEL, fd, NULL);
	for (int i = 0; group->dispatching && i < group->dispatching->count; i++)
		if (group->dispatching->items[i].data.ptr == poller)
			group->dispatching->items[i].data.ptr = NULL;
}

static void disarm(struct poll_group *group)
{
	if (!group->armed)
		return;
	group->armed = false;
	list_for_each(struct poller, poller, &group->pollers, node)
		if (poller->disarm)
			poller->disarm(poller);
}

static bool run_pollers(struct poll_group *group)
{
	bool found = false;

	list_for_each(struct poller, poller, &group->pollers, node)
		found |= poller->poll(poller);
	return found;
}

bool kvi_poll_group_dispatch(struct poll_group *group, struct reactor_events *events)
{
	disarm(group);
	group->dispatching = events;

	bool found = run_pollers(group);

	for (int i = 0; i < events->count; i++) {
		struct fd_poller *poller = events->items[i].data.ptr;

		if (poller)
			poller->ready(poller, events->items[i].events);
	}
	group->dispatching = NULL;
	return found || events->count > 0;
}

void kvi_poll_group_wait(const struct poll_group *group, uint64_t deadline,
			 struct reactor_events *events)
{
	events->count = epoll_wait(group->epoll, events->items, ARRAY_SIZE(events->items),
				   deadline ? milliseconds_until(deadline) : 0);
}

void kvi_poll_group_await_events(const struct poll_group *group, uint64_t deadline)
{
	struct pollfd watched = {.fd = group->epoll, .events = POLLIN};

	poll(&watched, 1, milliseconds_until(deadline));
}

bool kvi_poll_group_poll(struct poll_group *group)
{
	struct reactor_events events;

	events.count = 0;
	if (group->socket_links || ++group->turns % TURNS_PER_EPOLL == 0)
		kvi_poll_group_wait(group, 0, &events);
	return kvi_poll_group_dispatch(group, &events);
}

void kvi_poll_group_flush(struct poll_group *group)
{
	list_drain(struct link, link, &group->dirty, dirty_node)
		kvi_link_flush(link);
}

bool kvi_poll_group_arm(struct poll_group *group)
{
	group->armed = true;
	list_for_each(struct poller, poller, &group->pollers, node)
		poller->arm(poller);
	/* Either we see what a peer published, or it sees that we sleep. */
	atomic_thread_fence(memory_order_seq_cst);
	return !run_pollers(group) && list_empty(&group->dirty) && list_empty(&group->finished);
}

void kvi_poll_group_sleep(struct poll_group *group, uint64_t deadline)
{
	struct reactor_events events;

	if (!kvi_poll_group_arm(group)) {
		kvi_poll_group_poll(group); /* or a busy ring would starve the descriptors */
		return;
	}
	kvi_poll_group_wait(group, deadline, &events);
	kvi_poll_group_dispatch(group, &events);
}

void kvi_doorbell_ring(int doorbell)
{
	eventfd_write(doorbell, 1);
}
