/* Async keys on which no worker may run far ahead of the slowest. */
#include "store.h"

enum { BOUND = 2, WORKERS = 3 };

#define BOUNDED_KEY(text, bytes, ...)                                                              \
	INT_KEY(text, bytes, .mode = KVL_MODE_ASYNC, .update = KVL_UPDATE_ADD, .staleness = BOUND, \
		__VA_ARGS__)

static const int32_t one = 1;

static void check_held(struct process *self, kvl_request request)
{
	CHECK_EQ(kvl_wait(self->node, request, 30), -EAGAIN);
}

static void run_ahead(struct process *self, kvl_key *key)
{
	kvl_request requests[3];

	for (int i = 0; i < BOUND; i++)
		CHECK_OK(kvl_push(key, &one, sizeof(one), NULL));
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		CHECK_OK(kvl_push(key, &one, sizeof(one), &requests[i]));
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++) {
		check_held(self, requests[i]);
		job_post(self->job, "held");
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
	}
	for (int i = 0; i < 5 * BOUND; i++)
		CHECK_OK(kvl_push(key, &one, sizeof(one), NULL));
}

static void lag_and_leave(struct process *self, kvl_key *key)
{
	int32_t total;

	for (int pushes = 0; pushes < 3; pushes++) {
		job_await(self->job, "held", pushes + 1);
		CHECK_OK(kvl_pull(key, &total, sizeof(total), NULL));
		CHECK_EQ(total, BOUND + 2 * pushes);
		if (pushes < 2)
			CHECK_OK(kvl_push(key, &one, sizeof(one), NULL));
	}
}

static void lead_or_lag(struct process *self)
{
	kvl_key *key = declare(self->node, BOUNDED_KEY("total", 4));

	if (self->rank == 0)
		run_ahead(self, key);
	else
		lag_and_leave(self, key);
}

TEST(each_push_of_the_slowest_frees_one_push_and_its_leaving_frees_all)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = lead_or_lag));
}

static void check_lead(const int32_t *counts, int rank, int pushes)
{
	CHECK_EQ(counts[rank], pushes);
	for (int other = 0; other < WORKERS; other++)
		CHECK(counts[other] >= pushes - BOUND);
}

/* Each worker counts its pushes in an element of its own, at both ends of the value. */
static void race_on(struct process *self, const struct kvl_key_spec *spec, int total)
{
	kvl_key *key = declare(self->node, spec);
	size_t bytes = spec->count * sizeof(int32_t), last = spec->count - WORKERS;
	int32_t *mine = alloc_ints(self->node, bytes, 0),
		*counts = alloc_ints(self->node, bytes, 0);
	uint64_t id = 7;

	mine[self->rank] = mine[last + self->rank] = 1;
	for (int pushes = 1; pushes <= total; pushes++) {
		if (spec->flags & KVL_KEY_TABLE)
			CHECK_OK(kvl_pushpull_rows(key, &id, 1, mine, counts, bytes, NULL));
		else
			CHECK_OK(kvl_pushpull(key, mine, counts, bytes, NULL));
		check_lead(counts, self->rank, pushes);
		check_lead(counts + last, self->rank, pushes);
	}
	CHECK_OK(kvl_barrier(self->node));
}

static void race(struct process *self)
{
	race_on(self, BOUNDED_KEY("small", 4 * WORKERS), 60);
	race_on(self, BOUNDED_KEY("table", 4 * WORKERS, .flags = KVL_KEY_TABLE), 60);
	race_on(self, BOUNDED_KEY("striped", STRIPED_BYTES), 6);
}

TEST(racing_workers_never_see_themselves_past_the_bound)
{
	run_job(JOB(.workers = WORKERS, .servers = 2, .body = race));
}

static void push_apart(struct process *self)
{
	kvl_key *tensor = declare(self->node, BOUNDED_KEY("tensor", STRIPED_BYTES));
	kvl_key *table = declare(self->node, BOUNDED_KEY("table", 4, .flags = KVL_KEY_TABLE));
	size_t offset = self->rank ? STRIPED_BYTES - sizeof(one) : 0;
	int32_t total;

	for (int pushes = 1; pushes <= 5 * BOUND; pushes++) {
		uint64_t id = 100 * self->rank + pushes;

		run_op(self->node, KVL_OP(.kind = KVL_OP_PUSHPULL, .key = tensor, .src = &one,
					  .dst = &total, .offset = offset, .bytes = sizeof(one)));
		CHECK_EQ(total, pushes);
		CHECK_OK(kvl_pushpull_rows(table, &id, 1, &one, &total, sizeof(one), NULL));
		CHECK_EQ(total, 1);
	}
	CHECK_OK(kvl_barrier(self->node));
}

TEST_ON(ON_HOST, a_push_counts_on_the_lanes_that_it_does_not_touch)
{
	run_job(JOB(.workers = 2, .servers = 2, .options = "lanes=2", .body = push_apart));
}

static void push_in_turn(struct process *self)
{
	kvl_key *key = declare(self->node, BOUNDED_KEY("total", 4));
	int32_t total;

	for (int turn = 0; turn < 3; turn++) {
		for (int i = 0; i < 10 && self->rank == turn % 2; i++) {
			CHECK_OK(kvl_pushpull(key, &one, &total, sizeof(one), NULL));
			CHECK_EQ(total, 10 * turn + i + 1);
		}
		CHECK_OK(kvl_barrier(self->node));
	}
	CHECK_FAILS(kvl_declare(self->node, INT_KEY("sync", 4, .staleness = 1), &key), -EINVAL,
		    "staleness");
}

TEST_ON(ON_HOST, an_observer_is_neither_bound_nor_waited_for)
{
	struct job *job = job_create(JOB(.workers = 2, .servers = 1, .body = push_in_turn));

	job_spawn_services(job);
	job_spawn(job, PROCESS(.rank = 0));
	job_spawn(job, PROCESS(.rank = 1, .options = "observer=on"));
	job_finish(job);
}
