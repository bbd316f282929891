/* One node dies, stops, aborts or quits. Every kind of waiter must learn which node it was. */
#include <signal.h>

#include "support.h"

enum { PUSHER, IN_WAIT, IN_BARRIER, IN_QUEUE, WORKERS };
enum { SERVERS = 1, JOINT = 0 };

struct ending {
	enum kvl_role culprit; /* of rank 0 */
	int servers;
	int signal;            /* what the test sends it, or else */
	process_function *act; /* what it does */
	const char *cause;
};

static int status_of(const struct ending *ending)
{
	return ending->signal == SIGSTOP ? -ETIMEDOUT : -ECONNRESET;
}

/* The test has put the culprit's name in the shared memory. */
static void check_blame(struct job *job, const char *message)
{
	const struct ending *ending = job->plan.argument;

	CHECK_CONTAINS(message, job->shared);
	CHECK_CONTAINS(message, ending->cause);
}

static void check_failure(struct process *self, int status, const char *message)
{
	check_blame(self->job, message);
	CHECK_EQ(status, status_of(self->argument));
}

static int push_until_failure(struct process *self)
{
	kvl_key *key = declare_words(self, "stream", MIB, KVL_MODE_ASYNC);
	uint32_t *words = alloc_words(self, MIB, 1);
	int status = kvl_pushpull(key, words, words, MIB, NULL);

	job_post(self->job, "waiting");
	while (!status)
		status = kvl_pushpull(key, words, words, MIB, NULL);
	return status;
}

static void wait_in_queue(struct process *self, const struct kvl_op *push)
{
	struct kvl_event event;
	kvl_queue *queue;

	CHECK_OK(kvl_queue_open(self->node, &queue));
	CHECK_OK(kvl_queue_submit(queue, push, 1));
	job_post(self->job, "waiting");
	CHECK_EQ(kvl_queue_poll(queue, &event, 1, -1), 1);
	check_failure(self, event.status, kvl_queue_error(queue, 0));
}

/* Neither the round nor the barrier can finish, since the pusher joins neither. */
static void wait_for_failure(struct process *self)
{
	const struct kvl_op push =
		KVL_OP(.kind = KVL_OP_PUSH, .key = declare_words(self, "round", MIB, KVL_MODE_SYNC),
		       .src = alloc_words(self, MIB, 1), .bytes = MIB);
	kvl_request request;
	int status;

	if (self->rank == IN_QUEUE) {
		wait_in_queue(self, &push);
		status = kvl_submit(self->node, &push, 1, NULL); /* later calls fail alike */
	} else if (self->rank == IN_WAIT) {
		CHECK_OK(kvl_submit(self->node, &push, 1, &request));
		job_post(self->job, "waiting");
		status = kvl_wait(self->node, request, -1);
	} else if (self->rank == IN_BARRIER) {
		CHECK_OK(
			kvl_submit(self->node, &push, 1, &request)); /* or it would be a deadlock */
		job_post(self->job, "waiting");
		status = kvl_barrier(self->node);
	} else {
		status = push_until_failure(self);
	}
	check_failure(self, status, kvl_error());
}

static void act_on_cue(struct process *self)
{
	const struct ending *ending = self->argument;

	if (ending->culprit == KVL_ROLE_WORKER)
		job_post(self->job, "waiting");
	job_await(self->job, "cue", 1);
	ending->act(self);
}

static void spawn(struct job *job, enum kvl_role role, int rank)
{
	const struct ending *ending = job->plan.argument;
	struct process_plan plan = {.role = role, .rank = rank};
	bool acts = ending->act && role == ending->culprit && rank == 0;

	if (acts)
		plan.body = act_on_cue;
	if (role != KVL_ROLE_WORKER)
		plan.end_status = acts ? -ECANCELED : status_of(ending);
	job_spawn(job, &plan);
}

/* Long enough that a healthy node on a busy machine is not taken for a silent one. */
static const char *short_peer_timeout(void)
{
	return test_is_on(ON_RDMA) ? "peer_timeout=6" : "peer_timeout=3";
}

static struct job *bring_about(const struct ending *ending)
{
	struct job *job = job_create(JOB(.workers = WORKERS, .servers = ending->servers,
					 .body = wait_for_failure, .argument = ending,
					 .options = ending->signal == SIGSTOP ? short_peer_timeout()
									      : "peer_timeout=0"));

	if (ending->servers) {
		spawn(job, KVL_ROLE_SCHEDULER, 0);
		spawn(job, KVL_ROLE_SERVER, 0);
	}
	for (int rank = 0; rank < WORKERS; rank++)
		spawn(job, KVL_ROLE_WORKER, rank);

	struct process *culprit = job_process(job, ending->culprit, 0);

	snprintf(job->shared, JOB_SHARED_BYTES, "%s", name_of(culprit));
	job_await(job, "waiting", WORKERS);
	if (ending->signal == SIGKILL)
		process_kill(culprit);
	else if (ending->signal == SIGSTOP)
		process_stop(culprit);
	else
		job_post(job, "cue");
	return job;
}

static void check_aftermath(struct job *job)
{
	const struct ending *ending = job->plan.argument;
	struct process *culprit = job_process(job, ending->culprit, 0);

	for (struct process *other = job->processes; other < job->processes + job->process_count;
	     other++) {
		if (other == culprit)
			continue;
		process_finish(other);
		if (other->plan.role != KVL_ROLE_WORKER) /* what kvl_serve said */
			check_blame(job, process_log(other));
	}
	if (ending->signal)
		process_kill(culprit);
	else
		process_finish(culprit);
}

/* The jobs overlap, so that their time-outs do. */
static void end_each_role(int signal, process_function *act, const char *cause)
{
	const struct ending endings[] = {
		{KVL_ROLE_WORKER, SERVERS, signal, act, cause},
		{KVL_ROLE_SERVER, SERVERS, signal, act, cause},
		{KVL_ROLE_WORKER, JOINT, signal, act, cause},
		{KVL_ROLE_SCHEDULER, SERVERS, signal, act, cause},
	};
	struct job *jobs[sizeof(endings) / sizeof(*endings)];

	for (size_t i = 0; i < sizeof(endings) / sizeof(*endings); i++)
		jobs[i] = bring_about(&endings[i]);
	for (size_t i = 0; i < sizeof(endings) / sizeof(*endings); i++)
		check_aftermath(jobs[i]);
}

TEST(all_waiters_name_a_killed_node)
{
	end_each_role(SIGKILL, NULL, "died");
}

TEST(all_waiters_name_a_stopped_node)
{
	end_each_role(SIGSTOP, NULL, "(peer_timeout)");
}

static void time_out(struct process *self)
{
	int status;

	job_post(self->job, "waiting");
	while (!(status = kvl_barrier(self->node)))
		continue;
	CHECK_EQ(status, -ETIMEDOUT);
}

/* The server is stopped too, so that the scheduler finds only its last worker gone. */
TEST_ON(ON_TCP, a_stopped_scheduler_that_wakes_blames_itself_for_an_elastic_jobs_last_worker)
{
	struct job *job = job_create(JOB(.workers = 1, .servers = 1, .body = time_out,
					 .options = "peer_timeout=3 max_workers=2"));
	struct process *scheduler =
		job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .end_status = -ETIMEDOUT));
	struct process *server = job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER));
	struct process *worker = job_spawn(job, PROCESS(.role = KVL_ROLE_WORKER));

	job_await(job, "waiting", 1);
	process_stop(server);
	process_stop(scheduler);
	process_finish(worker);
	process_continue(scheduler);
	process_finish(scheduler);
	CHECK_CONTAINS(process_log(scheduler), "was stopped for over 3 s");
	process_kill(server);
}

static void abort_with_reason(struct process *self)
{
	CHECK_OK(kvl_abort(self->node, "the loss is NaN"));
	if (self->plan.role == KVL_ROLE_WORKER)
		CHECK_FAILS(kvl_barrier(self->node), -ECANCELED, "the loss is NaN");
}

TEST(the_reason_of_an_abort_reaches_everyone)
{
	end_each_role(0, abort_with_reason, "aborted: the loss is NaN");
}

static void quit(struct process *self)
{
	(void)self;
	exit(0);
}

TEST(a_worker_that_exits_without_closing_ends_the_job)
{
	check_aftermath(bring_about(&(struct ending){KVL_ROLE_WORKER, SERVERS, .act = quit,
						     .cause = "without calling kvl_close"}));
}

static void close_early(struct process *self)
{
	kvl_request request;

	/* Not to "round", which this push would complete. */
	CHECK_OK(kvl_push(declare_words(self, "alone", MIB, KVL_MODE_SYNC),
			  alloc_words(self, MIB, 1), MIB, &request));
	CHECK_FAILS(kvl_close(self->node), -EBUSY, "wait for every request first");
	self->node = NULL;
}

TEST(closing_with_a_request_pending_ends_the_job)
{
	check_aftermath(bring_about(&(struct ending){KVL_ROLE_WORKER, SERVERS, .act = close_early,
						     .cause = "closed with 1 op pending"}));
}

/* The three buffers share a region, and the outer ones share pages with the destination. */
static void watch_buffers_after_failure(struct process *self)
{
	const size_t bytes = 1536 * KIB, margin = 10000;
	const uint32_t *before = alloc_words(self, margin, 3);
	uint32_t *dst = alloc_words(self, bytes, 0);
	const uint32_t *after = alloc_words(self, margin, 5);
	const uint32_t *src = alloc_words(self, bytes, 1);
	void *as_returned = malloc(bytes);
	kvl_request requests[8];
	kvl_key *key;
	int status = 0;

	/* It adds, so that a late write would differ from what the buffer holds. */
	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = "total", .count = bytes / sizeof(*src),
				     .dtype = KVL_I32, .update = KVL_UPDATE_ADD),
			     &key));

	/* Several at a time, so that the stop finds the server at work. */
	while (!status) {
		int started = 0;

		while (started < 8 &&
		       !(status = kvl_pushpull(key, src, dst, bytes, &requests[started])))
			started++;
		for (int i = 0; i < started; i++)
			status = kvl_wait(self->node, requests[i], -1);
		job_post(self->job, "batches");
	}
	CHECK_FAILS(status, -ETIMEDOUT, "server 0");
	memcpy(as_returned, dst, bytes); /* writing to it would itself make the pages private */
	job_post(self->job, "returned");
	job_await(self->job, "server gone", 1);
	CHECK_EQ(memcmp(dst, as_returned, bytes), 0);
	free(as_returned);
	check_words(before, margin, 3);
	check_words(after, margin, 5);
	check_words(src, bytes, 1);
}

TEST(a_stopped_server_that_wakes_writes_into_no_returned_buffer)
{
	struct job *job = job_start(JOB(.workers = 1, .servers = 1, .end_status = ANY_ERROR,
					.options = short_peer_timeout(),
					.body = watch_buffers_after_failure));
	struct process *server = job_process(job, KVL_ROLE_SERVER, 0);

	job_await(job, "batches", 1);
	process_stop(server);
	job_await(job, "returned", 1);
	process_continue(server);
	process_finish(server);
	CHECK_LOGGED(server, formatted("%s has been silent", name_of(server)));
	job_post(job, "server gone");
	job_finish(job);
}
