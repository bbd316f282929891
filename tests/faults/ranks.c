/* Who is let into a job, and which rank each gets. */
#include <netinet/in.h>

#include "support.h"

enum { WORKERS = 3 };

static struct process *join_first_of_two(void)
{
	struct job *job = job_create(
		JOB(.workers = 2, .servers = 1, .options = "log=info", .body = sum_once));
	struct process *first = job_spawn(job, PROCESS(.rank = 0));

	job_spawn_services(job);
	job_await_log(job, formatted("%s has joined", name_of(first)));
	return first;
}

static struct process *spawn_refused(struct job *job, int rank, const char *options)
{
	struct process *odd =
		job_spawn(job, PROCESS(.rank = rank, .options = options, .open_status = -EINVAL));

	process_finish(odd);
	return odd;
}

/* Opens as a node of protocol version 999 would, and waits to be hung up on. */
static void speak_a_later_version(struct process *self)
{
	const struct sockaddr_in scheduler = {AF_INET, htons((uint16_t)self->job->port),
					      .sin_addr = {htonl(INADDR_LOOPBACK)}};
	const struct {
		char magic[4];
		uint32_t version;
	} preamble = {{'k', 'v', 'l', 'n'}, 999};
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	char ignored[64];

	CHECK_OK(connect(fd, (const struct sockaddr *)&scheduler, sizeof(scheduler)));
	CHECK_EQ(write(fd, &preamble, sizeof(preamble)), sizeof(preamble));
	while (read(fd, ignored, sizeof(ignored)) > 0)
		continue;
	close(fd);
}

TEST_ON(ON_SHM, odd_nodes_are_refused_and_the_job_still_starts)
{
	struct process *first = join_first_of_two();
	struct job *job = first->job;

	CHECK_LOGGED(
		spawn_refused(job, 1, "workers=3"),
		"it has workers=3 and servers=1, but the scheduler has workers=2 and servers=1");
	CHECK_LOGGED(spawn_refused(job, 1, "servers=0"), "it has workers=2 and servers=0");

	struct process *twin = spawn_refused(job, 0, NULL);

	CHECK_LOGGED(twin, formatted("rank 0 is taken by %s", name_of(first)));
	job_await_log(job, formatted("refused pid %d", twin->pid));
	process_finish(job_spawn(job, PROCESS(.main = speak_a_later_version)));
	job_await_log(job, "it speaks protocol version 999, and this node ");
	job_spawn(job, PROCESS(.rank = 1));
	job_finish(job);
}

TEST_ON(ON_SHM, the_rank_of_a_node_that_dies_before_the_start_is_free_again)
{
	struct process *doomed = join_first_of_two();
	struct job *job = doomed->job;

	process_kill(doomed);
	job_await_log(job, formatted("%s went away", name_of(doomed)));
	job_spawn(job, PROCESS(.rank = 0));
	job_spawn(job, PROCESS(.rank = 1));
	job_finish(job);
}

/* self->rank is only the order of spawning here. */
static void record_rank(struct process *self)
{
	((int *)self->job->shared)[self->rank] = kvl_rank(self->node);
	sum_once(self);
}

static struct job *spawn_unranked(int servers, process_function *before_open)
{
	struct job *job = job_create(JOB(.workers = WORKERS, .servers = servers,
					 .options = "-rank log=info", .body = record_rank));

	for (int i = 0; i < WORKERS; i++)
		job_spawn(job, PROCESS(.rank = i, .before_open = before_open));
	job_spawn_services(job);
	return job;
}

static void await_turn(struct process *self)
{
	job_await(self->job, formatted("turn %d", self->rank), 1);
}

TEST_ON(ON_SHM, ranks_follow_pids_and_not_the_order_of_joining)
{
	static const int order[WORKERS] = {2, 0, 1};
	struct job *job = spawn_unranked(1, await_turn);

	for (int i = 0; i < WORKERS; i++) {
		job_post(job, formatted("turn %d", order[i]));
		job_await_log(job, formatted("pid %d) has joined", job->processes[order[i]].pid));
	}
	job_finish(job);
	for (int i = 0; i < WORKERS; i++) {
		int lower_pids = 0;

		for (int other = 0; other < WORKERS; other++)
			lower_pids += job->processes[other].pid < job->processes[i].pid;
		CHECK_EQ(((int *)job->shared)[i], lower_pids);
	}
}

static void wish_for_2_0_and_7(struct process *self)
{
	static const char *const wishes[WORKERS] = {"2", "0", "7"};

	setenv("DMLC_WORKER_ID", wishes[self->rank], 1);
}

TEST_ON(ON_SHM, dmlc_ids_are_granted_where_they_can_be)
{
	struct job *job = spawn_unranked(1, wish_for_2_0_and_7);
	const int *ranks = job->shared;

	job_finish(job);
	CHECK_EQ(ranks[0], 2);
	CHECK_EQ(ranks[1], 0);
	CHECK_EQ(ranks[2], 1);
	CHECK_LOGGED(&job->processes[2], "DMLC id 7 is taken or out of range");
}

static void check_every_rank_is_given(struct job *job)
{
	const int *ranks = job->shared;

	job_finish(job);
	CHECK_EQ(1 << ranks[0] | 1 << ranks[1] | 1 << ranks[2], 7);
}

static void wish_for_0(struct process *self)
{
	(void)self;
	setenv("DMLC_WORKER_ID", "0", 1);
}

TEST_ON(ON_SHM, workers_with_one_dmlc_id_get_different_ranks)
{
	check_every_rank_is_given(spawn_unranked(1, wish_for_0));
	check_every_rank_is_given(spawn_unranked(0, wish_for_0));
}

TEST(a_joint_job_needs_no_ranks)
{
	check_every_rank_is_given(spawn_unranked(0, NULL));
}
