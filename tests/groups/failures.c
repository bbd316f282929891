/* Stalls, time-outs, aborts, deaths and deadlocks. */
#include <pthread.h>
#include <signal.h>

#include "groups.h"

static struct process *worker_of(struct job *job, int rank)
{
	return job_process(job, KVL_ROLE_WORKER, rank);
}

static void keep_the_others_waiting(struct process *self)
{
	const bool *opens_late = self->argument;

	if (self->rank == 2 && *opens_late)
		job_await(self->job, "seen", 1);

	/* Worker 2 is member 0. */
	kvl_group *group = open_group(self, "slow", "201");

	if (self->rank == 2)
		job_await(self->job, "seen", 1);
	exercise(group, CALL(.count = MANY));
	if (self->rank == 1)
		job_await(self->job, "seen", 2);
	if (self->rank == 1)
		CHECK_OK(kvl_group_send(group, NULL, 0, 0, 77, NULL));
	if (self->rank == 2)
		CHECK_OK(kvl_group_receive(group, NULL, 0, 2, 77, NULL, NULL));
}

TEST_ON(ON_HOST, a_stall_logs_who_is_missing)
{
	static const bool opens_late[] = {false, true};

	for (int i = 0; i < 2; i++) {
		struct job *job =
			job_start(JOB(.workers = 3, .options = "stall_warning=0.2",
				      .body = keep_the_others_waiting, .argument = &opens_late[i]));

		for (int rank = 0; rank < 2; rank++) {
			process_await_log(worker_of(job, rank), "for rank 0, worker 2");
			CHECK_LOGGED(worker_of(job, rank), "\"slow\"");
			CHECK_LOGGED(worker_of(job, rank), "all-reduce");
		}
		job_post(job, "seen");
		process_await_log(worker_of(job, 2), "tag 77");
		CHECK_LOGGED(worker_of(job, 2), "worker 1");
		job_post(job, "seen");
		job_finish(job);
	}
}

/* The job and its other groups have come to no harm. */
static void carry_on(struct process *self, kvl_group *failed)
{
	exercise(open_group(self, "other", NULL), CALL(.count = MANY));
	CHECK_OK(kvl_group_close(failed));
	sum_once(self);
}

/* Only worker 0 has a time-out, and worker 2 calls when it is too late. */
static void run_out_of_time(struct process *self)
{
	const bool *polls_late = self->argument;
	kvl_group *group = open_group(self, "hasty", NULL);
	struct exercise one;
	kvl_request request;

	exercise(group, CALL(.count = FEW));
	CHECK_OK(kvl_barrier(self->node));
	exercise_open(&one, group, CALL(.count = MANY));
	if (self->rank == 0) {
		job_await(self->job, "called", 1);
		CHECK_OK(kvl_group_set_timeout(group, 300));
	} else if (self->rank == 2) {
		job_await(self->job, "failed", 2);
	}

	int status = exercise_start(&one, &request);

	job_post(self->job, "called");
	if (self->rank == 0 && *polls_late)
		job_await(self->job, "failed", 1);
	CHECK_FAILS(status ? status : kvl_wait(self->node, request, -1), -ETIMEDOUT, "worker 2");
	job_post(self->job, "failed");
	CHECK_FAILS(kvl_group_barrier(group, NULL), -ETIMEDOUT, "worker 2");
	exercise_close(&one);
	carry_on(self, group);
}

TEST_ON(ON_HOST, a_time_out_fails_the_group_on_every_member_and_says_who_was_missing)
{
	static const bool polls_late[] = {false, true};

	for (int i = 0; i < 2; i++)
		run_job(JOB(.workers = 3, .body = run_out_of_time, .argument = &polls_late[i]));
}

static void wait_for_a_message_in_vain(struct process *self)
{
	kvl_group *group = open_group(self, "quiet", NULL);

	if (self->rank) {
		job_await(self->job, "failed", 1);
		return;
	}
	CHECK_OK(kvl_group_set_timeout(group, 100));
	CHECK_FAILS(kvl_group_receive(group, NULL, 0, 1, 0, NULL, NULL), -ETIMEDOUT, "worker 1");
	job_post(self->job, "failed");
}

TEST_ON(ON_HOST, a_receive_times_out_too)
{
	run_job(JOB(.workers = 2, .body = wait_for_a_message_in_vain));
}

static void wait_behind_an_untimed_receive(struct process *self)
{
	kvl_group *group = open_group(self, "patient", NULL);
	struct kvl_op op = KVL_OP(.kind = KVL_OP_GROUP_RECEIVE, .group = group, .peer = 1, .tag = 7,
				  .flags = KVL_OP_UNTIMED);
	kvl_request request;

	if (self->rank) {
		job_await(self->job, "failed", 1);
		return;
	}
	CHECK_OK(kvl_group_set_timeout(group, 100));
	CHECK_OK(kvl_submit(self->node, &op, 1, &request));
	CHECK_EQ(kvl_wait(self->node, request, 300), -EAGAIN);
	CHECK_FAILS(kvl_group_receive(group, NULL, 0, 1, 8, NULL, NULL), -ETIMEDOUT, "tag 8");
	CHECK_EQ(kvl_wait(self->node, request, -1), -ETIMEDOUT);
	job_post(self->job, "failed");
}

TEST_ON(ON_HOST, an_untimed_receive_outlasts_the_limit_and_shields_no_other)
{
	run_job(JOB(.workers = 2, .body = wait_behind_an_untimed_receive));
}

/* Calls that keep several members busy for good. */
struct stream {
	struct exercise calls[4];
	kvl_request requests[4];
	int status;
	char error[512];
};

static void stream_open(struct stream *stream, kvl_group *group, size_t count)
{
	static const uint32_t kinds[] = {KVL_OP_ALLREDUCE, KVL_OP_ALLGATHER, KVL_OP_ALLTOALL,
					 KVL_OP_REDUCE_SCATTER};

	stream->status = 0;
	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
		exercise_open(&stream->calls[i], group, CALL(.kind = kinds[i], .count = count));
}

static bool stream_takes(struct stream *stream, int status)
{
	if (status && !stream->status) {
		stream->status = status;
		snprintf(stream->error, sizeof(stream->error), "%s", kvl_error());
	}
	return !status;
}

static void stream_until_failure(struct process *self, struct stream *stream)
{
	while (!stream->status) {
		size_t started = 0;

		while (started < ARRAY_SIZE(stream->calls) &&
		       stream_takes(stream, exercise_start(&stream->calls[started],
							   &stream->requests[started])))
			started++;
		for (size_t i = 0; i < started; i++) {
			stream_takes(stream, kvl_wait(self->node, stream->requests[i], -1));
			exercise_remember(&stream->calls[i]);
		}
		job_post(self->job, "rounds");
	}
}

/* No buffer has been written since its call failed. */
static void stream_close(struct stream *stream)
{
	for (size_t i = 0; i < ARRAY_SIZE(stream->calls); i++) {
		exercise_check_unchanged(&stream->calls[i]);
		exercise_close(&stream->calls[i]);
	}
}

struct saboteur {
	struct job *job;
	kvl_group *group;
};

static void *abort_midway(void *argument)
{
	const struct saboteur *saboteur = argument;

	job_await(saboteur->job, "rounds", 6);
	CHECK_OK(kvl_group_abort(saboteur->group, "the loss is NaN"));
	return NULL;
}

static void stream_until_aborted(struct process *self)
{
	kvl_group *group = open_group(self, "doomed", NULL);
	struct saboteur saboteur = {self->job, group};
	int expected = self->rank == 1 ? -ECANCELED : -ECONNRESET;
	struct stream stream;
	pthread_t thread = 0;

	stream_open(&stream, group, 2 * MANY);
	if (self->rank == 1)
		CHECK_OK(pthread_create(&thread, NULL, abort_midway, &saboteur));
	stream_until_failure(self, &stream);
	if (self->rank == 1)
		CHECK_OK(pthread_join(thread, NULL));
	else
		CHECK_CONTAINS(stream.error, "worker 1");
	CHECK_CONTAINS(stream.error, "the loss is NaN");
	CHECK_EQ(stream.status, expected);
	CHECK_FAILS(kvl_group_send(group, NULL, 0, 0, 0, NULL), expected, "the loss is NaN");
	CHECK_OK(kvl_group_abort(group, "again"));
	CHECK_FAILS(kvl_group_barrier(group, NULL), expected, "the loss is NaN");
	carry_on(self, group);
	stream_close(&stream);
}

TEST(an_abort_by_another_thread_fails_the_group_alone_and_frees_its_buffers)
{
	for (size_t i = 0; i < scaled(6, 1); i++)
		run_job(JOB(.workers = 3, .options = i % 2 ? "ring_bytes=8K" : NULL,
			    .body = stream_until_aborted));
}

/* Before any link is there, and with a reason that no message could hold as it is. */
static void abort_at_once(struct process *self)
{
	char reason[3000] = "bad \xff\n";
	kvl_request request;

	if (self->rank)
		job_await(self->job, "aborted", 1);

	kvl_group *group = open_group(self, "doomed", NULL);

	memset(reason + strlen(reason), 'x', 2900);
	if (self->rank) {
		CHECK_FAILS(kvl_group_barrier(group, NULL), -ECONNRESET, "worker 0");
	} else {
		CHECK_OK(kvl_group_barrier(group, &request));
		CHECK_OK(kvl_group_abort(group, self->argument ? reason : NULL));
		CHECK_EQ(kvl_wait(self->node, request, 0), -ECANCELED);
		job_post(self->job, "aborted");
	}
	carry_on(self, group);
}

TEST_ON(ON_HOST, an_abort_reaches_a_member_that_opens_later)
{
	run_job(JOB(.workers = 2, .body = abort_at_once));
	run_job(JOB(.workers = 2, .options = "ring_bytes=4K", .body = abort_at_once,
		    .argument = "with a reason"));
}

enum { VICTIM = 2, BYSTANDER = 3 };

struct loss {
	int signal;
	bool elastic;
};

/* The test has put the victim's name in the shared memory. */
static void check_loss(const struct process *self, int status, const char *error)
{
	const struct loss *loss = self->argument;

	CHECK_CONTAINS(error, self->job->shared);
	CHECK_EQ(status, loss->signal == SIGSTOP && !loss->elastic ? -ETIMEDOUT : -ECONNRESET);
}

/* The bystander waits for a member that is well, in a group that has the victim. */
static void lose_a_member(struct process *self)
{
	const struct loss *loss = self->argument;
	kvl_group *all = open_group(self, "all", "0123");
	struct stream stream;

	CHECK_OK(kvl_group_barrier(all, NULL));
	if (self->rank == BYSTANDER) {
		int status = kvl_group_receive(all, NULL, 0, 0, 0, NULL, NULL);

		check_loss(self, status, kvl_error());
	} else {
		stream_open(&stream, open_group(self, "busy", "012"), 2 * MANY);
		stream_until_failure(self, &stream);
		if (self->rank != VICTIM)
			check_loss(self, stream.status, stream.error);
		job_post(self->job, "failed");
		if (self->rank != VICTIM)
			job_await(self->job, "victim gone", 1);
		stream_close(&stream);
	}
	/* A member's word that the group has failed may reach it before the job's failure does. */
	if (self->rank == VICTIM) {
		CHECK(kvl_barrier(self->node) < 0);
		return;
	}

	int status = kvl_group_barrier(all, NULL);

	check_loss(self, status, kvl_error());
	if (loss->elastic)
		exercise_each_kind(open_group(self, "rest", "013"), CALL(.count = MANY));
}

static void run_to_loss(struct loss loss)
{
	const char *timeout = loss.signal == SIGKILL ? "0" : test_is_on(ON_RDMA) ? "6" : "3";
	struct job *job =
		job_start(JOB(.workers = 4, .body = lose_a_member, .argument = &loss,
			      .options = formatted("peer_timeout=%s%s", timeout,
						   loss.elastic ? " max_workers=4" : "")));
	struct process *victim = worker_of(job, VICTIM);

	snprintf(job->shared, JOB_SHARED_BYTES, "%s", name_of(victim));
	job_await(job, "rounds", 6);
	if (loss.signal == SIGKILL)
		process_kill(victim);
	else
		process_stop(victim);
	job_await(job, "failed", 2);
	if (loss.signal == SIGSTOP) {
		process_continue(victim);
		process_finish(victim);
	}
	job_post(job, "victim gone");
	job_finish(job);
}

TEST(a_death_fails_every_waiter_by_name)
{
	run_to_loss((struct loss){SIGKILL, false});
}

TEST(a_stopped_member_fails_every_waiter_and_writes_nothing_when_it_wakes)
{
	run_to_loss((struct loss){SIGSTOP, false});
}

TEST(an_elastic_job_outlives_the_groups_of_a_lost_worker)
{
	run_to_loss((struct loss){SIGKILL, true});
	if (test_is_on(ON_HOST))
		run_to_loss((struct loss){SIGSTOP, true});
}

/* The latecomer's first group of this name pairs with the others' second. */
static void replace_a_member(struct process *self)
{
	bool is_late = job_count(self->job, "replaced");

	if (!is_late) {
		kvl_group *group = open_group(self, "all", NULL);

		exercise(group, CALL(.count = MANY));
		job_post(self->job, "summed");
		if (self->rank == VICTIM)
			job_await(self->job, "never", 1);
		CHECK_FAILS(kvl_group_barrier(group, NULL), -ECONNRESET, "worker 2");
		job_post(self->job, "failed");
		job_await(self->job, "joined", 1);
		CHECK_FAILS(kvl_group_barrier(group, NULL), -ECONNRESET, "worker 2");
		CHECK_OK(kvl_group_close(group));
	} else {
		job_post(self->job, "joined");
	}
	do
		CHECK_OK(kvl_barrier(self->node));
	while (kvl_num_members(self->node) < 3);
	exercise_each_kind(open_group(self, "all", NULL), CALL(.count = MANY));
}

TEST(a_latecomer_takes_a_lost_members_place_in_a_new_group)
{
	struct job *job =
		job_start(JOB(.workers = 3, .options = "max_workers=3", .body = replace_a_member));

	job_await(job, "summed", 3);
	process_kill(worker_of(job, VICTIM));
	job_await(job, "failed", 2);
	job_post(job, "replaced");
	job_spawn(job, PROCESS(.rank = VICTIM));
	job_finish(job);
}

static void wait_for_one_who_never_links(struct process *self)
{
	if (self->rank == VICTIM)
		job_await(self->job, "never", 1);

	kvl_group *group = open_group(self, "all", NULL);

	job_post(self->job, "opened");
	/* To an elastic job's groups, a worker that is lost before it opens is an empty place. */
	CHECK_FAILS(kvl_group_barrier(group, NULL),
		    self->job->plan.options ? -ENOTCONN : -ECONNRESET, "worker 2");
}

TEST_ON(ON_HOST, a_member_that_dies_before_it_opens_fails_the_group)
{
	for (int elastic = 0; elastic < 2; elastic++) {
		struct job *job =
			job_start(JOB(.workers = 3, .options = elastic ? "max_workers=3" : NULL,
				      .body = wait_for_one_who_never_links));

		job_await(job, "opened", 2);
		process_kill(worker_of(job, VICTIM));
		job_finish(job);
	}
}

enum impasse { TWO_GROUPS, TWO_RECEIVES, TWO_SENDS, JOB_BARRIER, UNOPENED, ROUND, IMPASSES };

static int wait_for_the_other(struct process *self, enum impasse impasse)
{
	static char large[4 * MIB];
	kvl_key *key = declare_words(self, "key", 4, KVL_MODE_SYNC);

	if (impasse == UNOPENED && self->rank)
		return kvl_barrier(self->node);

	kvl_group *groups[] = {open_group(self, "a", NULL), open_group(self, "b", NULL)};

	if (impasse == TWO_RECEIVES)
		return kvl_group_receive(groups[0], NULL, 0, !self->rank, 0, NULL, NULL);
	if (impasse == TWO_SENDS)
		return kvl_group_send(groups[0], large, sizeof(large), !self->rank, 0, NULL);
	if (impasse == JOB_BARRIER && self->rank)
		return kvl_barrier(self->node);
	if (impasse == ROUND && self->rank)
		return kvl_push(key, large, 4, NULL);
	return kvl_group_barrier(groups[self->rank], NULL);
}

static void reach_an_impasse(struct process *self)
{
	const enum impasse *impasse = self->argument;

	CHECK_OK(kvl_set_sole_caller(self->node, 1));
	CHECK_FAILS(wait_for_the_other(self, *impasse), -EDEADLK, "worker 0");
	CHECK_CONTAINS(kvl_error(), "worker 1");
	CHECK_CONTAINS(kvl_error(), "group \"a\"");
}

TEST_ON(ON_HOST, workers_that_all_wait_for_each_other_get_a_deadlock)
{
	struct job *jobs[IMPASSES];

	for (enum impasse impasse = 0; impasse < IMPASSES; impasse++)
		jobs[impasse] = job_start(
			JOB(.workers = 2, .body = reach_an_impasse, .argument = &impasse));
	for (enum impasse impasse = 0; impasse < IMPASSES; impasse++)
		job_finish(jobs[impasse]);
}

/* For longer than it takes to prove a deadlock, each waits for one that is sure to come. */
static void wait_long_but_not_in_vain(struct process *self)
{
	kvl_group *pair = self->rank < 2 ? open_group(self, "pair", "01") : NULL;
	kvl_group *all = open_group(self, "all", NULL);

	CHECK_OK(kvl_set_sole_caller(self->node, 1));
	if (self->rank == 2)
		usleep(1500000);
	CHECK_OK(kvl_group_barrier(all, NULL));
	/* Both are in a blocking call nearly all the time, and worker 2 is throughout. */
	for (int more = pair != NULL; more;) {
		more = !job_count(self->job, "enough");
		CHECK_OK(kvl_allreduce(pair, &more, &more, 1, KVL_I32, KVL_REDUCE_MIN, NULL));
		job_post(self->job, "busy");
	}
	CHECK_OK(kvl_barrier(self->node));
}

TEST_ON(ON_HOST, a_slow_member_or_a_busy_pair_is_no_deadlock)
{
	struct job *job = job_start(JOB(.workers = 3, .body = wait_long_but_not_in_vain));

	job_await(job, "busy", 1);
	usleep(1200000);
	job_post(job, "enough");
	job_finish(job);
}

static void link_with_no_port(struct process *self)
{
	kvl_group *group;
	int status = kvl_group_open(self->node, "all", NULL, 0, &group);

	if (!status)
		status = kvl_group_barrier(group, NULL);
	CHECK(status < 0);
	CHECK_CONTAINS(kvl_error(), "is free for links between workers");
	sum_once(self);
}

/* The workers' one port is the scheduler's. */
TEST_ON(ON_TCP, workers_that_cannot_link_get_an_error_and_the_job_lives)
{
	struct job *job = job_create(JOB(.workers = 2, .servers = 1, .body = link_with_no_port));

	job_spawn_services(job);
	for (int rank = 0; rank < 2; rank++)
		job_spawn(job, PROCESS(.rank = rank, .options = formatted("ports=%d", job->port)));
	job_finish(job);
}
