/* A set that takes effect only on a key that was never written. */
#include "store.h"

enum { RACES = 4 };

static uint32_t set_once(kvl_node *node, kvl_key *key, const void *src, size_t bytes)
{
	return run_op(node, KVL_OP(.kind = KVL_OP_SET_ONCE, .key = key, .src = src, .bytes = bytes))
		.contributors;
}

static void race_to_set(struct process *self)
{
	const size_t bytes = 2 * STRIPED_BYTES;
	int32_t *mine = alloc_ints(self->node, bytes, self->rank + 1);
	int32_t *value = alloc_ints(self->node, bytes, 0);

	for (int race = 0; race < RACES; race++) {
		kvl_key *key = declare(self->node,
				       INT_KEY(formatted("model %d", race), bytes,
					       .mode = race % 2 ? KVL_MODE_ASYNC : KVL_MODE_SYNC,
					       .flags = race / 2 ? KVL_KEY_NEEDS_INIT : 0));

		CHECK_OK(kvl_barrier(self->node));

		bool won = set_once(self->node, key, mine, bytes);

		/* With no barrier: a loser too goes on to read the model. */
		CHECK_OK(kvl_pull(key, value, bytes, NULL));
		CHECK_BETWEEN(value[0], 1, 3);
		CHECK_INTS(value, bytes, value[0]);
		CHECK_EQ(won, value[0] == self->rank + 1);
		if (won)
			job_post(self->job, "wins");
	}
}

TEST(of_racing_sets_one_wins_on_every_stripe)
{
	struct job *job =
		run_job(JOB(.workers = 3, .servers = 2, .options = "lanes=2", .body = race_to_set));

	CHECK_EQ(job_count(job, "wins"), RACES);
}

static void set_and_push(struct process *self)
{
	const size_t bytes = 2 * STRIPED_BYTES;
	int32_t *model = alloc_ints(self->node, bytes, 100),
		*ones = alloc_ints(self->node, bytes, 1);
	int32_t *value = alloc_ints(self->node, bytes, 0);

	for (int race = 0; race < RACES; race++) {
		kvl_key *key = declare(self->node,
				       INT_KEY(formatted("model %d", race), bytes,
					       .mode = KVL_MODE_ASYNC, .update = KVL_UPDATE_ADD));

		CHECK_OK(kvl_barrier(self->node));
		CHECK_OK(kvl_set_once(key, model, bytes, NULL));
		CHECK_OK(kvl_push(key, ones, bytes, NULL));
		CHECK_OK(kvl_barrier(self->node));
		CHECK_OK(kvl_pull(key, value, bytes, NULL));
		CHECK_INTS(value, bytes, 103);
	}
}

TEST_ON(ON_HOST, a_losers_push_comes_after_the_winners_set_on_every_stripe)
{
	run_job(JOB(.workers = 3, .servers = 2, .options = "lanes=2", .body = set_and_push));
}

static void set_after_a_write(struct process *self)
{
	static const uint32_t kinds[] = {KVL_OP_PUSH, KVL_OP_SET};
	int32_t *nines = alloc_ints(self->node, STRIPED_BYTES, 9);
	int32_t *value = alloc_ints(self->node, STRIPED_BYTES, 0);
	const size_t last = STRIPED_BYTES / sizeof(int32_t) - 1;
	const int32_t five = 5;

	for (size_t i = 0; i < 2 * ARRAY_SIZE(kinds); i++) {
		kvl_key *key = declare(self->node, INT_KEY(formatted("key %zu", i), STRIPED_BYTES));
		size_t written = i % 2 ? last : 0;

		run_op(self->node, KVL_OP(.kind = kinds[i / 2], .key = key, .src = &five,
					  .offset = written * sizeof(five), .bytes = sizeof(five)));
		CHECK_EQ(set_once(self->node, key, nines, STRIPED_BYTES), 0);
		CHECK_OK(kvl_pull(key, value, STRIPED_BYTES, NULL));
		CHECK_EQ(value[written], five);
		value[written] = 0;
		CHECK_INTS(value, STRIPED_BYTES, 0);
	}
}

TEST_ON(ON_HOST, a_write_to_any_stripe_makes_a_set_once_do_nothing)
{
	run_job(JOB(.workers = 1, .servers = 2, .body = set_after_a_write));
}

static void set_after_what_writes_nothing(struct process *self)
{
	kvl_key *key = declare(self->node, KVL_KEY(.name = "w", .count = 1));
	float value, first = 3, second = 4;

	CHECK_OK(kvl_pull(key, &value, sizeof(value), NULL));
	CHECK_OK(kvl_set_updater(key, KVL_UPDATER(.learning_rate = 1), NULL));
	CHECK_EQ(kvl_set_once(key, &second, 2, NULL), -EINVAL);
	CHECK_OK(kvl_set_once(key, &first, sizeof(first), NULL));
	CHECK_OK(kvl_set_once(key, &second, sizeof(second), NULL));
	CHECK_OK(kvl_pull(key, &value, sizeof(value), NULL));
	CHECK_FLOATS(&value, 1, first);
}

TEST_ON(ON_HOST, a_pull_or_a_new_updater_leaves_a_key_unwritten)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = set_after_what_writes_nothing));
}

static void wait_for_the_chief(struct process *self)
{
	kvl_key *key =
		declare(self->node, INT_KEY("model", STRIPED_BYTES, .flags = KVL_KEY_NEEDS_INIT));
	int32_t *array = alloc_ints(self->node, STRIPED_BYTES, self->rank ? 0 : 7);
	kvl_request request;

	if (self->rank == 0) {
		job_await(self->job, "waiting", 1);
		CHECK_OK(kvl_set_once(key, array, STRIPED_BYTES, NULL));
		return;
	}
	CHECK_OK(kvl_pull(key, array, STRIPED_BYTES, &request));
	CHECK_EQ(kvl_wait(self->node, request, 30), -EAGAIN);
	job_post(self->job, "waiting");
	CHECK_OK(kvl_wait(self->node, request, -1));
	CHECK_INTS(array, STRIPED_BYTES, 7);
}

TEST_ON(ON_HOST, a_set_once_releases_a_key_that_needs_init)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = wait_for_the_chief));
}
