/* Any thread may make any call at any time. Under ThreadSanitizer, this shows that none races. */
#include <pthread.h>
#include <stdio.h>

#include "harness.h"

enum { WORKERS = 2, THREADS = 4, TURNS = 8, COUNT = 12 * 1024, BYTES = COUNT * sizeof(int32_t) };

struct caller {
	pthread_t id;
	struct process *process;
	int index, status;
	bool until_abort;
};

static int sum_through_a_queue(kvl_node *node, kvl_key *key, int32_t *values)
{
	const struct kvl_op op = KVL_OP(.kind = KVL_OP_PUSHPULL, .key = key, .src = values,
					.dst = values, .bytes = BYTES);
	struct kvl_event event = {0};
	kvl_queue *queue;
	int status = kvl_queue_open(node, &queue);

	if (status)
		return status;
	status = kvl_queue_submit(queue, &op, 1);
	if (!status)
		CHECK_EQ(kvl_queue_poll(queue, &event, 1, -1), 1);
	CHECK_OK(kvl_queue_close(queue));
	return status ? status : event.status;
}

/* A round on a key and a buffer that come and go. */
static int sum_own_key(const struct caller *caller, int turn)
{
	kvl_node *node = caller->process->node;
	int32_t *values = NULL;
	kvl_key *key;
	char name[32];

	snprintf(name, sizeof(name), "thread %d, turn %d", caller->index, turn);

	int status =
		kvl_declare(node, KVL_KEY(.name = name, .count = COUNT, .dtype = KVL_I32), &key);

	if (!status)
		status = kvl_alloc(node, BYTES, (void **)&values);
	if (status)
		return status;
	for (int i = 0; i < COUNT; i++)
		values[i] = i + turn;
	status = turn % 2 ? sum_through_a_queue(node, key, values)
			  : kvl_pushpull(key, values, values, BYTES, NULL);
	for (int i = 0; !status && i < COUNT; i++)
		CHECK_EQ(values[i], WORKERS * (i + turn));
	CHECK_OK(kvl_free(node, values));
	return status ? status : kvl_undeclare(key);
}

/* Every thread declares this key, and gets the same handle. */
static int add_to_tally(kvl_node *node, int32_t amount, int32_t *total)
{
	const struct kvl_key_spec *spec = KVL_KEY(.name = "tally", .count = 1, .dtype = KVL_I32,
						  .mode = KVL_MODE_ASYNC, .update = KVL_UPDATE_ADD);
	kvl_request request;
	kvl_key *key;
	int status = kvl_declare(node, spec, &key);

	if (!status)
		status = kvl_pushpull(key, &amount, total, sizeof(amount), &request);
	return status ? status : kvl_wait(node, request, -1);
}

static void answer(void *node, struct kvl_message *request)
{
	kvl_reply(node, request, request->parts, request->part_count); /* fails after an abort */
}

static void *make_calls(void *argument)
{
	struct caller *caller = argument;
	kvl_node *node = caller->process->node;
	struct kvl_link_counters counters = {.size = sizeof(counters)};
	const struct kvl_part part = {"hello", 5};
	int32_t total;

	for (int turn = 0; !caller->status && (caller->until_abort || turn < TURNS); turn++) {
		caller->status = sum_own_key(caller, turn);
		if (!caller->status)
			caller->status = add_to_tally(node, 1, &total);
		if (!caller->status)
			caller->status =
				kvl_send(node,
					 KVL_ENVELOPE(.roles = KVL_WORKERS, .rank = KVL_EVERY_RANK,
						      .parts = &part, .part_count = 1),
					 NULL);
		for (size_t link = 0; !kvl_counters(node, link, &counters);)
			link++;
		job_post(caller->process->job, "turns");
	}
	return NULL;
}

static void call_from_every_thread(struct process *self)
{
	bool aborts = self->argument;
	struct caller callers[THREADS];
	int32_t total;

	CHECK_OK(kvl_on_message(self->node, answer, self->node));
	for (int i = 0; i < THREADS; i++) {
		callers[i] = (struct caller){.process = self, .index = i, .until_abort = aborts};
		CHECK_OK(pthread_create(&callers[i].id, NULL, make_calls, &callers[i]));
	}
	if (aborts && self->rank == 0) {
		job_await(self->job, "turns", WORKERS * THREADS * 2);
		CHECK_OK(kvl_abort(self->node, "enough"));
	}
	for (int i = 0; i < THREADS; i++) {
		CHECK_OK(pthread_join(callers[i].id, NULL));
		CHECK_EQ(callers[i].status, !aborts ? 0 : self->rank ? -ECONNRESET : -ECANCELED);
	}
	if (aborts)
		return;
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(add_to_tally(self->node, 0, &total));
	CHECK_EQ(total, WORKERS * THREADS * TURNS);
}

TEST(threads_make_every_kind_of_call_at_once)
{
	for (int servers = 0; servers <= 1; servers++)
		run_job(JOB(.workers = WORKERS, .servers = servers, .options = "lanes=2",
			    .body = call_from_every_thread));
}

TEST(an_abort_ends_the_calls_of_every_thread)
{
	for (int servers = 0; servers <= 1; servers++)
		run_job(JOB(.workers = WORKERS, .servers = servers, .options = "lanes=2",
			    .body = call_from_every_thread, .argument = "abort",
			    .end_status = -ECONNRESET));
}
