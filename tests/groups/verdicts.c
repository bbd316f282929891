/* What the scheduler and the other members conclude: who is at fault, and whether anyone is. */
#include <sys/socket.h>

#include "groups.h"

/* Longer than a worker takes to say that it is stuck, and the scheduler to act on that. */
enum { LONG_WAIT_MICROSECONDS = 1500000 };

static struct process *worker_of(struct job *job, int rank)
{
	return job_process(job, KVL_ROLE_WORKER, rank);
}

/* Worker 1 waits for worker 0's push, and the barrier for worker 1, but worker 2 is just slow. */
static void wait_in_a_group_beside_a_barrier(struct process *self)
{
	kvl_key *key = declare_words(self, "key", 4, KVL_MODE_SYNC);
	kvl_group *pair = self->rank == 1 ? NULL : open_group(self, "pair", "02");
	kvl_request barrier;
	uint32_t word = 1;

	CHECK_OK(kvl_set_sole_caller(self->node, 1));
	if (self->rank == 0)
		CHECK_OK(kvl_submit(self->node, &KVL_OP(.kind = KVL_OP_BARRIER), 1, &barrier));
	if (self->rank == 2)
		usleep(LONG_WAIT_MICROSECONDS);
	if (pair)
		CHECK_OK(kvl_group_barrier(pair, NULL));
	CHECK_OK(kvl_pushpull(key, &word, &word, sizeof(word), NULL));
	CHECK_OK(self->rank ? kvl_barrier(self->node) : kvl_wait(self->node, barrier, -1));
}

TEST_ON(ON_SHM, a_wait_in_a_group_beside_a_pending_barrier_is_no_deadlock)
{
	run_job(JOB(.workers = 3, .body = wait_in_a_group_beside_a_barrier));
}

/* Worker 1's second call is held back to share a write, and leaves once its caller waits. */
static void wait_behind_an_undecided_call(struct process *self)
{
	kvl_group *groups[] = {open_group(self, "a", NULL), open_group(self, "b", NULL)};
	kvl_request first;

	for (int i = 0; i < 2; i++)
		CHECK_OK(kvl_group_barrier(groups[i], NULL));
	CHECK_OK(kvl_group_barrier(groups[self->rank], &first));
	job_post(self->job, "called");
	job_await(self->job, "called", 2);
	usleep(100000); /* until kvl-progress has read the other's call, and sleeps */
	CHECK_OK(kvl_set_sole_caller(self->node, 1));
	CHECK_FAILS(self->rank ? kvl_group_barrier(groups[1], NULL)
			       : kvl_wait(self->node, first, -1),
		    -EDEADLK, "group \"a\"");
}

TEST_ON(ON_SHM, a_deadlock_is_found_with_several_calls_in_flight)
{
	run_job(JOB(.workers = 2, .body = wait_behind_an_undecided_call));
}

static void abort_and_leave(struct process *self)
{
	if (self->rank) {
		job_await(self->job, "left", 1);
		CHECK_OK(kvl_barrier(self->node)); /* by which it has heard of that */
	}

	kvl_group *group = open_group(self, "doomed", NULL);

	if (self->rank) {
		CHECK_FAILS(kvl_group_barrier(group, NULL), -ECONNRESET, "no data");
		CHECK_FAILS(kvl_group_barrier(open_group(self, "doomed", NULL), NULL), -ENOTCONN,
			    "worker 0");
		return;
	}
	CHECK_OK(kvl_group_abort(group, "no data"));
	CHECK_OK(kvl_close(self->node));
	self->node = NULL;
	job_post(self->job, "left");
}

TEST_ON(ON_HOST, the_reason_of_an_abort_outlives_its_member)
{
	run_job(JOB(.workers = 3, .servers = 1, .body = abort_and_leave));
}

/* Worker 1 opens a group and leaves; its successor's group of that name is the one that pairs. */
static void succeed_one_who_aborted(struct process *self)
{
	if (self->rank && !job_count(self->job, "left")) {
		CHECK_OK(kvl_group_abort(open_group(self, "all", NULL), "no data"));
		CHECK_OK(kvl_close(self->node));
		self->node = NULL;
		job_post(self->job, "left");
		return;
	}
	if (self->rank)
		job_post(self->job, "joined");
	job_await(self->job, "joined", 1);
	do
		CHECK_OK(kvl_barrier(self->node));
	while (kvl_num_members(self->node) < 2);
	exercise(open_group(self, "all", NULL), CALL(.count = FEW));
}

TEST_ON(ON_SHM, a_latecomer_inherits_no_group)
{
	struct job *job = job_start(JOB(.workers = 2, .servers = 1, .options = "max_workers=2",
					.body = succeed_one_who_aborted));

	job_await(job, "left", 1);
	job_spawn(job, PROCESS(.rank = 1));
	job_finish(job);
}

enum { SURVIVORS = 5, MAX_DESCRIPTOR = 256 };

static void outlive_the_last(struct process *self)
{
	if (job_count(self->job, "killed")) {
		job_post(self->job, "joined");
	} else {
		kvl_group *group = open_group(self, "all", NULL);
		kvl_request request;

		CHECK_OK(kvl_group_barrier(group, NULL));
		if (self->rank == SURVIVORS)
			job_await(self->job, "never", 1);
		CHECK_OK(kvl_group_barrier(group, &request));
		job_post(self->job, "waiting");
		CHECK_FAILS(kvl_wait(self->node, request, -1), -ECONNRESET, "has died");
		job_post(self->job, "failed");
	}
	job_await(self->job, "failed", SURVIVORS);
	usleep(LONG_WAIT_MICROSECONDS / 2);
	do
		CHECK_OK(kvl_barrier(self->node));
	while (kvl_num_members(self->node) <= SURVIVORS);
	exercise(open_group(self, "all", NULL), CALL(.count = FEW));
}

/* When the survivors wake, each may notice the broken link before it reads the scheduler's news. */
TEST_ON(ON_HOST, a_broken_link_to_a_lost_worker_is_not_held_against_its_successor)
{
	struct job *job = job_start(JOB(.workers = SURVIVORS + 1, .servers = 1,
					.options = formatted("max_workers=%d", SURVIVORS + 1),
					.body = outlive_the_last));

	job_await(job, "waiting", SURVIVORS);
	for (int rank = 0; rank < SURVIVORS; rank++)
		process_stop(worker_of(job, rank));
	process_kill(worker_of(job, SURVIVORS));
	job_post(job, "killed");

	struct process *successor = job_spawn(job, PROCESS(.rank = SURVIVORS));

	job_await(job, "joined", 1);
	for (int rank = 0; rank < SURVIVORS; rank++)
		process_continue(worker_of(job, rank));
	process_finish(successor);
	job_finish(job);
}

static bool is_connected(int fd)
{
	struct sockaddr_storage address;

	return getpeername(fd, (struct sockaddr *)&address, &(socklen_t){sizeof(address)}) == 0;
}

/* The last worker's links to the others break, and both ends of each report that. */
static void lose_every_link(struct process *self)
{
	bool was_connected[MAX_DESCRIPTOR];

	for (int fd = 0; fd < MAX_DESCRIPTOR; fd++)
		was_connected[fd] = is_connected(fd);
	CHECK_OK(kvl_barrier(self->node));

	kvl_group *group = open_group(self, "all", NULL);

	CHECK_OK(kvl_group_barrier(group, NULL));
	CHECK_OK(kvl_barrier(self->node));
	for (int fd = 0; self->rank == 2 && fd < MAX_DESCRIPTOR; fd++)
		if (is_connected(fd) && !was_connected[fd])
			CHECK_OK(shutdown(fd, SHUT_RDWR));
	CHECK_FAILS(kvl_group_receive(group, NULL, 0, (self->rank + 1) % 3, 0, NULL, NULL),
		    -ECONNRESET, "worker 2");
	if (self->rank == 2) {
		CHECK_CONTAINS(kvl_error(), "can't be reached by");
		return;
	}
	CHECK_OK(kvl_barrier(self->node));
	exercise(open_group(self, "rest", "01"), CALL(.count = MANY));
}

TEST_ON(ON_HOST, a_worker_that_loses_all_its_links_takes_no_other_with_it)
{
	run_job(JOB(.workers = 3, .servers = 1, .options = "max_workers=3",
		    .body = lose_every_link));
}
