/* The card's process: it serves the hosts' calls, and takes each step when it is due. */
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "fabric.h"
#include "net/socket.h"

#define LONGEST_SLEEP (250 * MILLISECOND)
enum { DOORBELL, ENTRANCE, FIRST_HOST, MAX_WATCHED = FIRST_HOST + 2 * MAX_PROCESSES };

static struct pollfd watched[MAX_WATCHED];
static struct host *hosts[MAX_WATCHED];
static unsigned watched_count;
static int passed_fds[MAX_PASSED_FDS];

int card_take_fd(void)
{
	return passed_fds[0];
}

static void admit_host(void)
{
	struct card_call call;

	if (kvi_socket_receive_fds(watched[ENTRANCE].fd, &call, sizeof(call), passed_fds) != 1)
		_exit(1);
	REQUIRE(watched_count < MAX_WATCHED, "the model can't serve so many processes");
	hosts[watched_count] = call.subject;
	list_append(&fabric->hosts, &hosts[watched_count]->node);
	watched[watched_count++] = (struct pollfd){card_take_fd(), POLLIN, 0};
}

static void bury_host(unsigned index)
{
	struct host *host = hosts[index];

	host->dead = true;
	list_for_each(struct qp, qp, &fabric->queue_pairs, node) {
		if (qp->object.host != host)
			continue;
		qp->is_gone = true;
		qp->state = IBV_QPS_RESET;
		list_remove(&qp->node);
	}
	list_for_each(struct endpoint, endpoint, &fabric->endpoints, node)
		if (endpoint->object.host == host)
			list_remove(&endpoint->node);
	close(watched[index].fd);
	watched[index] = watched[--watched_count];
	hosts[index] = hosts[watched_count];
}

static void serve_host(unsigned index)
{
	struct card_call call;

	if (kvi_socket_receive_fds(watched[index].fd, &call, sizeof(call), passed_fds) != 1) {
		bury_host(index);
		return;
	}

	intptr_t result = call.function(call.subject);

	send(watched[index].fd, &result, sizeof(result), MSG_NOSIGNAL);
}

static uint64_t advance_queue_pairs(uint64_t now)
{
	uint64_t next = NEVER;

	list_for_each(struct qp, qp, &fabric->queue_pairs, node)
		next = min_u64(next, advance_queue_pair(qp, now));
	return next;
}

static intptr_t drain(void *subject)
{
	(void)subject;
	for (uint64_t now = clock_now(); now != NEVER;)
		now = advance_queue_pairs(now);
	return 0;
}

void verbs_model_drain(void)
{
	on_card(drain, NULL);
}

static void take_steps_and_sleep(void)
{
	uint64_t now = clock_now();
	uint64_t next = advance_queue_pairs(now);

	next = min_u64(next, deliver_events(clock_now()));
	list_for_each(struct qp, qp, &fabric->queue_pairs, node)
		check_for_lost_wakeup(cq_of(qp->verbs.recv_cq), now);
	now = clock_now();

	uint64_t pause = next <= now ? 0 : min_u64(next - now, LONGEST_SLEEP);

	ppoll(watched, watched_count, &(struct timespec){0, (long)pause}, NULL);
}

void card_main(int entrance)
{
	eventfd_t rings;

	fabric->card_pid = getpid();
	test_leave_runner();
	prctl(PR_SET_NAME, "verbs-model");
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	close(fabric->entrance);
	watched[DOORBELL] = (struct pollfd){fabric->doorbell, POLLIN, 0};
	watched[ENTRANCE] = (struct pollfd){entrance, POLLIN, 0};
	watched_count = FIRST_HOST;
	for (;;) {
		take_steps_and_sleep();
		if (watched[DOORBELL].revents)
			eventfd_read(fabric->doorbell, &rings);
		for (unsigned index = watched_count; index-- > FIRST_HOST;)
			if (watched[index].revents)
				serve_host(index);
		if (watched[ENTRANCE].revents)
			admit_host();
	}
}
