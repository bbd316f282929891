#include "link/hub.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "link/driver.h"
#include "link/rdma/rdma.h"

/* With no data on sockets, descriptors only bring rare news. */
enum { TURNS_PER_EPOLL = 64 };

int kvi_hub_open(struct hub *hub)
{
	list_init(&hub->sources);
	list_init(&hub->dirty);
	list_init(&hub->finished);
	hub->epoll = epoll_create1(EPOLL_CLOEXEC);
	hub->doorbell = hub->epoll < 0 ? -1 : eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
	if (hub->doorbell < 0)
		return kvi_fail_errno("can't make an event loop");
	/* Each ring is an edge, so nobody has to read the counter. */
	return kvi_hub_watch(hub, hub->doorbell, EPOLLIN | EPOLLET, NULL);
}

void kvi_hub_close(struct hub *hub)
{
	kvi_rdma_close(hub);
	if (hub->doorbell >= 0)
		close(hub->doorbell);
	if (hub->epoll >= 0)
		close(hub->epoll);
}

int kvi_hub_watch(struct hub *hub, int fd, uint32_t events, struct watcher *watcher)
{
	struct epoll_event event = {events, {.ptr = watcher}};

	if (epoll_ctl(hub->epoll, EPOLL_CTL_ADD, fd, &event) < 0)
		return kvi_fail_errno("can't watch a descriptor");
	return 0;
}

void kvi_hub_rewatch(struct hub *hub, int fd, uint32_t events, struct watcher *watcher)
{
	struct epoll_event event = {events, {.ptr = watcher}};

	epoll_ctl(hub->epoll, EPOLL_CTL_MOD, fd, &event);
}

void kvi_hub_unwatch(struct hub *hub, int fd, struct watcher *watcher)
{
	epoll_ctl(hub->epoll, EPOLL_CTL_DEL, fd, NULL);
	for (int i = 0; hub->dispatching && i < hub->dispatching->count; i++)
		if (hub->dispatching->items[i].data.ptr == watcher)
			hub->dispatching->items[i].data.ptr = NULL;
}

static void disarm(struct hub *hub)
{
	if (!hub->armed)
		return;
	hub->armed = false;
	list_for_each(struct source, source, &hub->sources, node)
		if (source->disarm)
			source->disarm(source);
}

static bool poll_sources(struct hub *hub)
{
	bool found = false;

	list_for_each(struct source, source, &hub->sources, node)
		found |= source->poll(source);
	return found;
}

bool kvi_hub_dispatch(struct hub *hub, struct hub_events *events)
{
	disarm(hub);
	hub->dispatching = events;

	bool found = poll_sources(hub);

	for (int i = 0; i < events->count; i++) {
		struct watcher *watcher = events->items[i].data.ptr;

		if (watcher)
			watcher->ready(watcher, events->items[i].events);
	}
	hub->dispatching = NULL;
	return found || events->count > 0;
}

void kvi_hub_wait(const struct hub *hub, uint64_t deadline, struct hub_events *events)
{
	events->count = epoll_wait(hub->epoll, events->items, ARRAY_SIZE(events->items),
				   deadline ? milliseconds_until(deadline) : 0);
}

void kvi_hub_await_events(const struct hub *hub, uint64_t deadline)
{
	struct pollfd watched = {.fd = hub->epoll, .events = POLLIN};

	poll(&watched, 1, milliseconds_until(deadline));
}

bool kvi_hub_poll(struct hub *hub)
{
	struct hub_events events;

	events.count = 0;
	if (hub->socket_links || ++hub->turns % TURNS_PER_EPOLL == 0)
		kvi_hub_wait(hub, 0, &events);
	return kvi_hub_dispatch(hub, &events);
}

void kvi_hub_flush(struct hub *hub)
{
	list_drain(struct link, link, &hub->dirty, dirty_node)
		kvi_link_flush(link);
}

bool kvi_hub_arm(struct hub *hub)
{
	hub->armed = true;
	list_for_each(struct source, source, &hub->sources, node)
		source->arm(source);
	/* Either we see what a peer published, or it sees that we sleep. */
	atomic_thread_fence(memory_order_seq_cst);
	return !poll_sources(hub) && list_empty(&hub->dirty) && list_empty(&hub->finished);
}

void kvi_hub_sleep(struct hub *hub, uint64_t deadline)
{
	struct hub_events events;

	if (!kvi_hub_arm(hub)) {
		kvi_hub_poll(hub); /* or a busy ring would starve the descriptors */
		return;
	}
	kvi_hub_wait(hub, deadline, &events);
	kvi_hub_dispatch(hub, &events);
}

void kvi_doorbell_ring(int doorbell)
{
	eventfd_write(doorbell, 1);
}
