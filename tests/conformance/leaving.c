/*
 * Barriers, and the ways in which a worker leaves: in good order, with work pending, or aborting.
 */
#include "support.h"

static void meet_repeatedly(struct process *self)
{
	for (int turn = 1; turn <= 20; turn++) {
		job_post(self->job, "arrivals");
		CHECK_OK(kvl_barrier(self->node));
		CHECK_BETWEEN(job_count(self->job, "arrivals"), 3 * turn, 3 * turn + 2);
	}
	if (self->rank != 2)
		CHECK_OK(kvl_barrier(self->node));
}

TEST(a_barrier_waits_for_every_worker_that_has_not_closed)
{
	run_job(JOB(.workers = 3, .servers = 1, .body = meet_repeatedly));
}

static void do_ten_or_twelve_rounds(struct process *self)
{
	int short_rank = *(const int *)self->argument;
	kvl_key *key =
		declare(self->node, INT_KEY("steps", STRIPED_BYTES, .reduce = KVL_REDUCE_MEAN));
	int32_t *src = alloc_ints(self->node, STRIPED_BYTES, self->rank == short_rank ? 10 : 30);
	int32_t *mean = alloc_ints(self->node, STRIPED_BYTES, 0);

	for (int round = 0; round < (self->rank == short_rank ? 10 : 12); round++) {
		CHECK_OK(kvl_pushpull(key, src, mean, STRIPED_BYTES, NULL));
		CHECK_INTS(mean, STRIPED_BYTES, round < 10 ? 20 : 30);
	}
	if (self->rank != short_rank)
		CHECK_FAILS(kvl_broadcast(key, mean, STRIPED_BYTES, short_rank, NULL), -EINVAL,
			    "has left");
}

TEST(the_last_rounds_finish_without_a_worker_that_has_closed)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = do_ten_or_twelve_rounds,
		    .argument = &(int){1}));
}

TEST(a_joint_jobs_first_worker_serves_the_others_from_its_close)
{
	run_job(JOB(.workers = 2, .body = do_ten_or_twelve_rounds, .argument = &(int){0}));
}

static void go_to_a_barrier_early(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("steps", 4, .flags = KVL_KEY_UNEVEN));
	int32_t one = 1, sum;
	kvl_request request;

	for (int round = 0; round < 10; round++)
		CHECK_OK(kvl_push(key, &one, sizeof(one), NULL));
	if (self->rank == 1) {
		CHECK_OK(kvl_barrier(self->node));
		return;
	}
	CHECK_OK(kvl_pushpull(key, &one, &sum, sizeof(one), &request));
	job_await(self->job, "logged", 1);
	CHECK_EQ(kvl_wait(self->node, request, 0), -EAGAIN);
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_wait(self->node, request, -1));
	CHECK_EQ(sum, 1);
}

TEST(a_round_and_a_barrier_that_wait_for_each_other_log_who_is_where)
{
	struct job *job = job_start(JOB(.workers = 2, .servers = 1, .options = "stall_warning=0.1",
					.body = go_to_a_barrier_early));
	struct process *in_round = job_process(job, KVL_ROLE_WORKER, 0);

	process_await_log(in_round, "for worker 1 in round 11; in it: worker 0");
	process_await_log(in_round, "is in a barrier");
	process_await_log(job_process(job, KVL_ROLE_WORKER, 1), "for worker 0; in it: worker 1");
	job_post(job, "logged");
	job_finish(job);
}

static void outlast_worker_0(struct process *self)
{
	if (self->rank)
		job_await(self->job, "gone", 1);

	kvl_key *key = declare(self->node, INT_KEY("total", STRIPED_BYTES, .mode = KVL_MODE_ASYNC,
						   .update = KVL_UPDATE_ADD));
	int32_t *array = alloc_ints(self->node, STRIPED_BYTES, self->rank ? 1 : 100);

	for (int turn = 0; turn < 3; turn++)
		CHECK_OK(kvl_push(key, array, STRIPED_BYTES, NULL));
	if (self->rank == 0)
		return;
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_pull(key, array, STRIPED_BYTES, NULL));
	CHECK_INTS(array, STRIPED_BYTES, 306);
}

TEST(async_keys_are_served_after_worker_0_has_closed)
{
	struct job *job = job_start(JOB(.workers = 3, .servers = 2, .body = outlast_worker_0));

	process_finish(job_process(job, KVL_ROLE_WORKER, 0));
	job_post(job, "gone");
	job_finish(job);
}

/* Each worker pushes a key that no other does. */
static kvl_request push_in_vain(struct process *self, kvl_key **key)
{
	int32_t *array = alloc_ints(self->node, BULK_BYTES, 1);
	kvl_request request;

	*key = declare(self->node, INT_KEY(formatted("only %d", self->rank), BULK_BYTES));
	CHECK_OK(kvl_pushpull(*key, array, array, BULK_BYTES, &request));
	job_post(self->job, "pending");
	job_await(self->job, "pending", kvl_num_workers(self->node));
	return request;
}

static void abort_with_work_pending(struct process *self)
{
	const char *reason = "the loss is NaN";
	int status = self->rank ? -ECONNRESET : -ECANCELED;
	int32_t *array = alloc_ints(self->node, BULK_BYTES, 1);
	kvl_key *key = declare(self->node, INT_KEY(formatted("queued %d", self->rank), 4));
	struct kvl_event event;
	kvl_queue *queue;

	CHECK_OK(kvl_queue_open(self->node, &queue));
	CHECK_OK(kvl_queue_submit(queue, &KVL_OP(.key = key, .src = array, .bytes = 4, .user = 9),
				  1));

	kvl_request request = push_in_vain(self, &key);

	if (self->rank == 0)
		CHECK_OK(kvl_abort(self->node, reason));
	CHECK_FAILS(kvl_wait(self->node, request, -1), status, reason);
	CHECK_CONTAINS(kvl_error(), "worker 0 (host ");
	CHECK_EQ(kvl_wait(self->node, request, -1), -EINVAL);

	CHECK_EQ(kvl_queue_poll(queue, &event, 1, -1), 1);
	CHECK_EQ(event.user, 9);
	CHECK_EQ(event.status, status);
	CHECK_CONTAINS(kvl_queue_error(queue, 0), reason);
	CHECK_FAILS(kvl_queue_poll(queue, &event, 1, -1), status, reason);

	CHECK_FAILS(kvl_pull(key, array, BULK_BYTES, NULL), status, reason);
	CHECK_FAILS(kvl_barrier(self->node), status, reason);
	CHECK_OK(kvl_undeclare(key));
	CHECK_FAILS(kvl_declare(self->node, INT_KEY("later", 4), &key), status, reason);
	CHECK_OK(kvl_free(self->node, array));
}

TEST(an_abort_fails_pending_and_later_requests_with_its_reason)
{
	struct job *job = run_job(JOB(.workers = 2, .servers = 1, .body = abort_with_work_pending,
				      .end_status = -ECONNRESET));

	CHECK_CONTAINS(process_log(job_process(job, KVL_ROLE_SERVER, 0)), "the loss is NaN");
}

static void close_with_work_pending(struct process *self)
{
	kvl_key *key;
	kvl_request request = push_in_vain(self, &key);

	if (self->rank == 0) {
		CHECK_FAILS(kvl_wait(self->node, request, -1), -ECONNRESET, "worker 1 (host ");
		CHECK_CONTAINS(kvl_error(), "closed with 1 op pending");
		return;
	}
	CHECK_FAILS(kvl_close(self->node), -EBUSY, "pending");
	self->node = NULL;
}

TEST(a_close_with_requests_pending_fails_the_job)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = close_with_work_pending,
		    .end_status = -ECONNRESET));
}

static void close_with_results_untaken(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("untaken", 4));
	int32_t value = 1;
	kvl_request request;
	kvl_queue *queue;

	CHECK_OK(kvl_queue_open(self->node, &queue));
	CHECK_OK(kvl_queue_submit(queue, &KVL_OP(.key = key, .src = &value, .bytes = 4), 1));
	CHECK_OK(
		kvl_broadcast(key, &value, sizeof(value), self->rank, &request)); /* it will fail */
	CHECK_OK(kvl_pull(key, &value, sizeof(value), NULL));
}

TEST(results_that_were_never_taken_do_not_hold_up_a_close)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = close_with_results_untaken));
}
