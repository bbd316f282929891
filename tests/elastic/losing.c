/* An elastic job loses a worker. */
#include "elastic.h"

enum { LARGE = 4 << 20 };

struct loss {
	int workers, victim;
	uint32_t dtype, reduce;
};

/* The victim announces the round and is stopped, so the round starts and can't finish. */
static void lose_one_in_a_round(struct process *self)
{
	const struct loss *loss = self->argument;
	uint32_t *words = streamed_words(LARGE, 0);
	struct kvl_event event;
	kvl_queue *queue;
	kvl_key *key;

	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = "key", .count = LARGE / 4, .dtype = loss->dtype,
				     .reduce = loss->reduce),
			     &key));
	CHECK_OK(kvl_queue_open(self->node, &queue));
	for (size_t i = 0; i < LARGE / 4; i++) {
		int value = self->rank == loss->victim ? 1000 : 12;

		memcpy(&words[i], loss->dtype == KVL_F32 ? (void *)&(float){(float)value} : &value,
		       4);
	}
	if (self->rank != loss->victim)
		job_await(self->job, "stopped", 1);
	CHECK_OK(kvl_queue_submit(queue,
				  &KVL_OP(.kind = KVL_OP_PUSHPULL, .key = key, .src = words,
					  .dst = words, .bytes = LARGE),
				  1));
	reach_lane(self);
	if (self->rank == loss->victim)
		await_death(self);
	job_post(self->job, "pushed");
	CHECK_EQ(kvl_queue_poll(queue, &event, 1, -1), 1);
	CHECK_OK(event.status);
	CHECK_EQ(event.contributors, loss->workers - 1);

	int expected = loss->reduce == KVL_REDUCE_MEAN ? 12 : 12 * (loss->workers - 1);

	for (size_t i = 0; i < LARGE / 4; i++)
		CHECK_EQ(loss->dtype == KVL_F32 ? (int)((float *)words)[i] : (int)words[i],
			 expected);
	CHECK_OK(kvl_barrier(self->node));
	CHECK_EQ(kvl_num_members(self->node), loss->workers - 1);
	CHECK_EQ(kvl_member_rank(self->node), self->rank - (self->rank > loss->victim));
	free(words);
}

static void run_loss(struct loss loss)
{
	struct job *job = job_start(JOB(.workers = loss.workers, .servers = 1,
					.options = "lanes=1 max_workers=12",
					.body = lose_one_in_a_round, .argument = &loss));

	job_await(job, "doomed", 1);
	process_stop(worker_of(job, loss.victim));
	job_post(job, "stopped");
	job_await(job, "pushed", loss.workers - 1);
	process_kill(worker_of(job, loss.victim));
	job_finish(job);
	CHECK_LOGGED(job_process(job, KVL_ROLE_SCHEDULER, 0),
		     formatted("%s died", name_of(worker_of(job, loss.victim))));
}

TEST(a_round_under_way_finishes_without_a_lost_worker)
{
	run_loss((struct loss){3, 0, KVL_I32, KVL_REDUCE_SUM});
	run_loss((struct loss){2, 1, KVL_F32, KVL_REDUCE_MEAN});
}

/* Nine inputs take two passes, and the victim may be all that the second has. */
TEST_ON(ON_SHM | ON_TCP, a_mean_of_many_divides_by_those_that_are_left)
{
	run_loss((struct loss){9, 8, KVL_F32, KVL_REDUCE_MEAN});
	run_loss((struct loss){9, 8, KVL_I32, KVL_REDUCE_MEAN});
	run_loss((struct loss){10, 2, KVL_I32, KVL_REDUCE_MEAN});
}

static void wait_in_every_way(struct process *self)
{
	const uint64_t id = 7;
	float one = 1, sum = 0, row = 0, first = 5;
	kvl_key *plain, *table, *uninitialised, *paced;
	kvl_request requests[5];

	CHECK_OK(kvl_declare(self->node, KVL_KEY(.name = "plain", .count = 1), &plain));
	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = "table", .count = 1, .flags = KVL_KEY_TABLE), &table));
	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = "uninitialised", .count = 1, .update = KVL_UPDATE_ADD,
				     .flags = KVL_KEY_NEEDS_INIT),
			     &uninitialised));
	CHECK_OK(kvl_declare(
		self->node,
		KVL_KEY(.name = "paced", .count = 1, .mode = KVL_MODE_ASYNC, .staleness = 1),
		&paced));
	if (self->rank == 2) { /* it will set the first value */
		CHECK_OK(kvl_barrier(self->node));
		job_await(self->job, "the lane knows", 1);
		CHECK_OK(kvl_set(uninitialised, &first, 4, NULL));
		return;
	}
	CHECK_OK(kvl_push(uninitialised, &one, 4, &requests[0]));
	CHECK_OK(kvl_pushpull_rows(table, &id, 1, &one, &row, 4, &requests[1]));
	if (self->rank == 1) {
		reach_lane(self);
		await_death(self);
	}
	CHECK_OK(kvl_pushpull(plain, &one, &sum, 4, &requests[2]));
	CHECK_OK(kvl_push(paced, &one, 4, &requests[3]));
	CHECK_OK(kvl_push(paced, &one, 4, &requests[4]));
	reach_lane(self);
	job_post(self->job, "waiting");
	CHECK_OK(kvl_barrier(self->node));
	for (int i = 1; i < 5; i++)
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
	job_post(self->job, "the lane knows");
	CHECK_OK(kvl_wait(self->node, requests[0], -1));
	CHECK_OK(kvl_pull(uninitialised, &first, 4, NULL));
	CHECK(sum == 1 && row == 2 && first == 6);
}

TEST(rounds_barriers_and_staleness_stop_waiting_for_a_lost_worker)
{
	struct job *job = job_create(JOB(.workers = 3, .servers = 1, .body = wait_in_every_way,
					 .options = "lanes=1 max_workers=3"));

	job_spawn_services(job);
	for (int rank = 0; rank < 3; rank++)
		job_spawn(job, PROCESS(.rank = rank, .options = rank == 2 ? "observer=on" : ""));
	job_await(job, "doomed", 1);
	job_await(job, "waiting", 1);
	process_kill(worker_of(job, 1));
	job_finish(job);
}

static void sleep_through_the_drop(struct process *self)
{
	kvl_key *key = declare_words(self, "key", MIB, KVL_MODE_SYNC);
	uint32_t *words = alloc_words(self, MIB, (uint32_t)self->rank + 1);

	job_post(self->job, "declared");
	job_await(self->job, "stopped", 1);
	if (self->rank == 1) {
		CHECK_FAILS(kvl_pushpull(key, words, words, MIB, NULL), -ETIMEDOUT,
			    "the job goes on without it");
		job_post(self->job, "told");
		return;
	}
	CHECK_OK(kvl_pushpull(key, words, words, MIB, NULL));
	job_post(self->job, "summed");
	job_await(self->job, "told", 1);
	CHECK_OK(kvl_pull(key, words, MIB, NULL));
	check_words(words, MIB, 1);
}

TEST(a_stopped_worker_is_dropped_and_changes_nothing_when_it_wakes)
{
	struct job *job =
		job_start(JOB(.workers = 2, .servers = 2, .body = sleep_through_the_drop,
			      .options = test_is_on(ON_RDMA) ? "max_workers=2 peer_timeout=12"
							     : "max_workers=2 peer_timeout=4"));

	job_await(job, "declared", 2);
	process_stop(worker_of(job, 1));
	job_post(job, "stopped");
	job_await(job, "summed", 1);
	process_continue(worker_of(job, 1));
	job_finish(job);
}

static void lose_the_root(struct process *self)
{
	kvl_key *key = declare_words(self, "key", LARGE, KVL_MODE_SYNC);
	uint32_t *words = streamed_words(LARGE, 1);
	kvl_request request;

	if (self->rank)
		job_await(self->job, "stopped", 1);
	CHECK_OK(kvl_broadcast(key, words, LARGE, 0, &request));
	reach_lane(self);
	if (!self->rank)
		await_death(self);
	job_post(self->job, "pushed");
	CHECK_FAILS(kvl_wait(self->node, request, -1), -ENOTCONN, "root, worker 0, was lost");
	fill_words(words, LARGE, (uint32_t)self->rank);
	CHECK_OK(kvl_broadcast(key, words, LARGE, 2, NULL));
	check_words(words, LARGE, 2);
	free(words);
}

TEST(a_broadcast_fails_for_all_if_its_root_is_lost)
{
	struct job *job = job_start(JOB(.workers = 3, .servers = 1, .body = lose_the_root,
					.options = "lanes=1 max_workers=3"));

	job_await(job, "doomed", 1);
	process_stop(worker_of(job, 0));
	job_post(job, "stopped");
	job_await(job, "pushed", 2);
	process_kill(worker_of(job, 0));
	job_finish(job);
}

static void lose_the_chief(struct process *self)
{
	uint32_t *words = streamed_words(LARGE, 3);
	kvl_request request;
	kvl_key *key;

	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = "key", .count = LARGE / 4, .dtype = KVL_I32,
				     .mode = KVL_MODE_ASYNC, .flags = KVL_KEY_NEEDS_INIT),
			     &key));
	job_post(self->job, "declared");
	job_await(self->job, self->rank ? "killed" : "stopped", 1);
	CHECK_OK(kvl_set_once(key, words, LARGE, &request));
	if (!self->rank)
		await_death(self);
	CHECK_OK(kvl_wait(self->node, request, -1));
	CHECK_OK(kvl_pull(key, words, LARGE, NULL));
	check_words(words, LARGE, 3);
	free(words);
}

/* With the first stripe's server stopped the chief writes nothing, and with the other's, half. */
TEST(another_set_once_completes_that_of_a_lost_chief)
{
	for (int stopped = 0; stopped < 2; stopped++) {
		struct job *job = job_start(JOB(.workers = 2, .servers = 2, .body = lose_the_chief,
						.options = "lanes=1 max_workers=2"));

		job_await(job, "declared", 2);
		process_stop(job_process(job, KVL_ROLE_SERVER, stopped));
		job_post(job, "stopped");
		job_await(job, "doomed", 1);
		usleep(200 * 1000); /* only so that the half is likely */
		process_kill(worker_of(job, 0));
		process_continue(job_process(job, KVL_ROLE_SERVER, stopped));
		job_await_log(job, "goes on without it");
		job_post(job, "killed");
		job_finish(job);
	}
}

static void outlive_what_is_needed(struct process *self)
{
	job_post(self->job, "open");
	if (!self->rank)
		job_await(self->job, "never", 1);
	CHECK_FAILS(kvl_barrier(self->node), -ECONNRESET, "died");
}

TEST_ON(ON_TCP, the_last_worker_or_one_that_serves_cannot_be_spared)
{
	struct job *job = job_start(JOB(.workers = 1, .servers = 1, .options = "max_workers=2",
					.body = outlive_what_is_needed, .end_status = -ECONNRESET));

	job_await(job, "open", 1);
	process_kill(worker_of(job, 0));
	job_finish(job);

	job = job_start(
		JOB(.workers = 2, .options = "max_workers=2", .body = outlive_what_is_needed));
	job_await(job, "open", 2);
	process_kill(worker_of(job, 0));
	job_finish(job);
}
