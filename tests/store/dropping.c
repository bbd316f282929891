/* kvl_drop frees a key whoever declared it. */
#include "store.h"

#define DROPPED "key \"w\" was dropped by worker 0"

static void drop_under_others(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("w", STRIPED_BYTES));
	int32_t *array = alloc_ints(self->node, STRIPED_BYTES, 5);
	kvl_request requests[2];

	if (self->rank == 2) { /* its declaration is never undone */
		CHECK_OK(kvl_set(key, array, STRIPED_BYTES, NULL));
		return;
	}
	for (size_t i = 0; self->rank && i < ARRAY_SIZE(requests); i++)
		CHECK_OK(kvl_push(key, NULL, STRIPED_BYTES, &requests[i]));
	CHECK_OK(kvl_barrier(self->node));
	if (self->rank == 0) {
		CHECK_OK(kvl_drop(self->node, "w"));
		CHECK_FAILS(kvl_drop(self->node, "w"), -ENOENT, "no key \"w\"");
		CHECK_FAILS(kvl_drop(self->node, ""), -EINVAL, "name");
		CHECK_FAILS(kvl_drop(self->node, NULL), -EINVAL, "name");
	}
	for (size_t i = 0; self->rank && i < ARRAY_SIZE(requests); i++)
		CHECK_FAILS(kvl_wait(self->node, requests[i], -1), -ENOENT, DROPPED);
	CHECK_OK(kvl_barrier(self->node));

	/* The new key has the old one's number, which the old handle must not reach. */
	kvl_key *again = declare(self->node, INT_KEY("w", 4, .flags = KVL_KEY_UNEVEN));

	CHECK_FAILS(kvl_pull(key, array, STRIPED_BYTES, NULL), -ENOENT, DROPPED);
	CHECK_OK(kvl_undeclare(key));
	CHECK_OK(kvl_pushpull(again, NULL, array, 4, NULL));
	CHECK_EQ(array[0], 0);
}

TEST(a_drop_fails_the_ops_on_a_key_and_frees_its_name)
{
	run_job(JOB(.workers = 3, .servers = 2, .body = drop_under_others));
}

static void race_with_drops(struct process *self)
{
	int32_t *array = alloc_ints(self->node, STRIPED_BYTES, 1);

	for (int turn = 0; turn < 150; turn++) {
		kvl_key *key =
			declare(self->node, INT_KEY("w", STRIPED_BYTES, .mode = KVL_MODE_ASYNC));
		int status = turn % 3 == self->rank
				     ? kvl_drop(self->node, "w")
				     : kvl_pushpull(key, array, array, STRIPED_BYTES, NULL);

		CHECK(!status || status == -ENOENT);
		CHECK_INTS(array, STRIPED_BYTES, 1);
		CHECK_OK(kvl_undeclare(key));
	}
}

TEST_ON(ON_HOST, drops_may_race_with_declarations_and_ops)
{
	run_job(JOB(.workers = 3, .servers = 2, .body = race_with_drops));
	run_job(JOB(.workers = 3, .body = race_with_drops));
}

enum { BIG_BYTES = 64 << 20 };

static void inherit_a_key(struct process *self)
{
	if (self->rank) {
		kvl_key *key = declare(self->node, INT_KEY("w", BIG_BYTES));

		CHECK_OK(kvl_set(key, alloc_ints(self->node, BIG_BYTES, 1), BIG_BYTES, NULL));
		job_post(self->job, "set");
		job_await(self->job, "never", 1);
	}
	job_await(self->job, "killed", 1);
	CHECK_OK(kvl_drop(self->node, "w"));
	declare(self->node,
		INT_KEY("small", 4)); /* which the server makes after it frees the other */
	job_post(self->job, "dropped");
	job_await(self->job, "measured", 1);
}

TEST_ON(ON_TCP, a_drop_frees_the_memory_of_a_lost_workers_key)
{
	if (!MEMORY_IS_MEASURABLE)
		SKIP("a sanitizer's own memory hides the change");

	struct job *job = job_start(JOB(.workers = 2, .servers = 1, .body = inherit_a_key,
					.options = "max_workers=2 lanes=1"));
	const struct process *server = job_process(job, KVL_ROLE_SERVER, 0);

	job_await(job, "set", 1);

	long before = private_kib(server);

	process_kill(job_process(job, KVL_ROLE_WORKER, 1));
	job_post(job, "killed");
	job_await(job, "dropped", 1);
	CHECK_BETWEEN(before - private_kib(server), 60 * 1024, 80 * 1024);
	job_post(job, "measured");
	job_finish(job);
}
