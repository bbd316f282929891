/* The event loop. */
#include "unit.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/reactor.h"

static struct reactor reactor;

static int set_up(void **state)
{
	(void)state;
	return kvi_reactor_open(&reactor);
}

static int tear_down(void **state)
{
	(void)state;
	kvi_reactor_close(&reactor);
	return 0;
}

TEST(a_ring_of_the_doorbell_ends_one_wait)
{
	for (int i = 0; i < 2; i++) {
		assert_false(kvi_reactor_run(&reactor, 0));
		kvi_doorbell_ring(reactor.doorbell);
		assert_true(kvi_reactor_run(&reactor, NEVER));
	}
}

static struct rival {
	struct fd_poller poller;
	int fd;
	unsigned calls;
} rivals[2];

static void unwatch_both(struct fd_poller *poller, uint32_t events)
{
	assert_int_equal(events, EPOLLIN);
	container_of(poller, struct rival, poller)->calls++;
	for (size_t i = 0; i < ARRAY_SIZE(rivals); i++)
		kvi_reactor_unwatch(&reactor, rivals[i].fd, &rivals[i].poller);
}

TEST(an_unwatched_poller_misses_even_the_events_already_collected)
{
	struct reactor_events events;

	for (size_t i = 0; i < ARRAY_SIZE(rivals); i++) {
		rivals[i] = (struct rival){{unwatch_both}, eventfd(1, 0), 0};
		assert_int_equal(
			kvi_reactor_watch(&reactor, rivals[i].fd, EPOLLIN, &rivals[i].poller), 0);
	}
	kvi_reactor_wait(&reactor, NEVER, &events);
	assert_int_equal(events.count, 2);
	assert_true(kvi_reactor_dispatch(&reactor, &events));
	assert_false(kvi_reactor_run(&reactor, 0));
	assert_int_equal(rivals[0].calls + rivals[1].calls, 1);
	close(rivals[0].fd);
	close(rivals[1].fd);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_ring_of_the_doorbell_ends_one_wait),
		cmocka_unit_test(an_unwatched_poller_misses_even_the_events_already_collected),
	};

	return cmocka_run_group_tests(tests, set_up, tear_down);
}
