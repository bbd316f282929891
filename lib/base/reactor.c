#include "base/reactor.h"

#include <poll.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"

int kvi_reactor_open(struct reactor *reactor)
{
	*reactor = (struct reactor){.epoll = epoll_create1(EPOLL_CLOEXEC)};
	list_init(&reactor->pollers);
	reactor->doorbell = reactor->epoll < 0 ? -1 : eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
	if (reactor->doorbell < 0)
		return kvi_fail_errno("can't make an event loop");
	/* Each ring is an edge, so nobody has to read the counter. */
	return kvi_reactor_watch(reactor, reactor->doorbell, EPOLLIN | EPOLLET, NULL);
}

void kvi_reactor_close(struct reactor *reactor)
{
	if (!reactor->pollers.next)
		return;
	if (reactor->doorbell >= 0)
		close(reactor->doorbell);
	if (reactor->epoll >= 0)
		close(reactor->epoll);
}

int kvi_reactor_watch(struct reactor *reactor, int fd, uint32_t events, struct fd_poller *poller)
{
	struct epoll_event event = {events, {.ptr = poller}};

	if (epoll_ctl(reactor->epoll, EPOLL_CTL_ADD, fd, &event) < 0)
		return kvi_fail_errno("can't watch a descriptor");
	return 0;
}

void kvi_reactor_rewatch(struct reactor *reactor, int fd, uint32_t events, struct fd_poller *poller)
{
	struct epoll_event event = {events, {.ptr = poller}};

	epoll_ctl(reactor->epoll, EPOLL_CTL_MOD, fd, &event);
}

void kvi_reactor_unwatch(struct reactor *reactor, int fd, struct fd_poller *poller)
{
	epoll_ctl(reactor->epoll, EPOLL_CTL_DEL, fd, NULL);
	reactor->unwatched++;
	for (int i = 0; reactor->dispatching && i < reactor->dispatching->count; i++)
		if (reactor->dispatching->items[i].data.ptr == poller)
			reactor->dispatching->items[i].data.ptr = NULL;
}

static bool run_pollers(struct reactor *reactor)
{
	bool found = false;

	list_for_each(struct poller, poller, &reactor->pollers, node)
		found |= poller->poll(poller);
	return found;
}

bool kvi_reactor_arm(struct reactor *reactor)
{
	reactor->armed = true;
	list_for_each(struct poller, poller, &reactor->pollers, node)
		poller->arm(poller);
	/* Either we see what a peer published, or it sees that we sleep. */
	atomic_thread_fence(memory_order_seq_cst);
	return !run_pollers(reactor);
}

static void disarm(struct reactor *reactor)
{
	reactor->armed = false;
	list_for_each(struct poller, poller, &reactor->pollers, node)
		if (poller->disarm)
			poller->disarm(poller);
}

void kvi_reactor_wait(const struct reactor *reactor, uint64_t deadline,
		      struct reactor_events *events)
{
	events->count = epoll_wait(reactor->epoll, events->items, ARRAY_SIZE(events->items),
				   deadline ? milliseconds_until(deadline) : 0);
}

void kvi_reactor_await_events(const struct reactor *reactor, uint64_t deadline)
{
	struct pollfd watched = {.fd = reactor->epoll, .events = POLLIN};

	poll(&watched, 1, milliseconds_until(deadline));
}

bool kvi_reactor_dispatch(struct reactor *reactor, struct reactor_events *events)
{
	if (reactor->armed)
		disarm(reactor);
	reactor->dispatching = events;

	bool found = run_pollers(reactor);

	for (int i = 0; i < events->count; i++) {
		struct fd_poller *poller = events->items[i].data.ptr;

		if (poller)
			poller->ready(poller, events->items[i].events);
	}
	reactor->dispatching = NULL;
	return found || events->count > 0;
}

bool kvi_reactor_run(struct reactor *reactor, uint64_t deadline)
{
	struct reactor_events events;

	kvi_reactor_wait(reactor, deadline, &events);
	return kvi_reactor_dispatch(reactor, &events);
}

void kvi_doorbell_ring(int doorbell)
{
	eventfd_write(doorbell, 1);
}
