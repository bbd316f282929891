/* Who is in a round: broadcasts, empty contributions, disagreements and observers. */
#include "support.h"

/* One that is inline on every link, and one of two stripes. */
static const size_t sizes[] = {100, STRIPED_BYTES};

static void broadcast_from_each(struct process *self)
{
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		size_t bytes = sizes[i];
		kvl_key *key = declare(self->node, INT_KEY(formatted("%zu", bytes), bytes,
							   .update = KVL_UPDATE_ADD));
		int32_t *ones = alloc_ints(self->node, bytes, 1);

		for (int root = 0; root < 3; root++) {
			struct buffer buffer = buffer_open(
				self->node, (root + 2 * self->rank) % MEMORY_KINDS, bytes);
			kvl_request push;

			fill_ints(buffer.data, bytes, 10 * (self->rank + 1));
			CHECK_OK(kvl_push(key, ones, bytes, &push));
			CHECK_OK(kvl_broadcast(key, buffer.data, bytes, root, NULL));
			CHECK_INTS(buffer.data, bytes, 10 * (root + 1));
			CHECK_OK(kvl_wait(self->node, push, 0));
			CHECK_OK(kvl_pushpull(key, ones, buffer.data, bytes, NULL));
			CHECK_INTS(buffer.data, bytes, 10 * (root + 1) + 3);
			buffer_close(&buffer);
		}
	}
}

TEST(a_broadcast_is_a_round_in_the_keys_sequence)
{
	run_job(JOB(.workers = 3, .servers = 2, .body = broadcast_from_each));
}

static void contribute_or_not(struct process *self)
{
	/* Every set of contributors, with the empty one after a round that left a value. */
	static const unsigned sets[] = {7, 0, 1, 2, 3, 4, 5, 6, 0};

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		struct model model =
			model_open(self->node, INT_KEY(formatted("%zu", sizes[i]), sizes[i],
						       .reduce = KVL_REDUCE_MEAN));
		int32_t *src = alloc_ints(self->node, model.bytes, 0);

		for (size_t turn = 0; turn < ARRAY_SIZE(sets); turn++) {
			const struct pushes pushes = {turn, sets[turn], 0, model.bytes};
			struct buffer dst = buffer_open(self->node, self->rank, model.bytes);

			model_input(&model, &pushes, self->rank, src);

			struct kvl_event event = run_op(
				self->node, KVL_OP(.kind = KVL_OP_PUSHPULL, .key = model.key,
						   .src = sets[turn] >> self->rank & 1 ? src : NULL,
						   .dst = dst.data, .bytes = model.bytes));

			CHECK_EQ(event.contributors, __builtin_popcount(sets[turn]));
			model_apply(&model, &pushes);
			CHECK_VALUE(&model, 0, dst.data, model.bytes);
			buffer_close(&dst);
		}
		model_close(&model);
	}
}

TEST(a_mean_divides_by_the_contributors_and_none_change_nothing)
{
	run_job(JOB(.workers = 3, .servers = 2, .body = contribute_or_not));
}

static void train_on_uneven_batches(struct process *self)
{
	static const int batches[] = {2, 7, 4};
	kvl_key *key = declare(self->node, INT_KEY("steps", 4, .update = KVL_UPDATE_ADD));
	int32_t one = 1, total;
	int rounds = 0;

	while (run_op(self->node, KVL_OP(.kind = KVL_OP_PUSH, .key = key, .bytes = sizeof(one),
					 .src = rounds < batches[self->rank] ? &one : NULL))
		       .contributors)
		rounds++;
	CHECK_EQ(rounds, 7);
	CHECK_OK(kvl_pull(key, &total, sizeof(total), NULL));
	CHECK_EQ(total, 13);
}

TEST(workers_with_uneven_batches_learn_when_all_are_done)
{
	run_job(JOB(.workers = 3, .servers = 1, .body = train_on_uneven_batches));
}

/* Worker 1 gives the odd op, and the others the usual one. */
static void disagree(struct model *model, struct kvl_op usual, struct kvl_op odd, const char *part)
{
	struct kvl_op op = kvl_rank(model->node) == 1 ? odd : usual;
	struct buffer buffer = buffer_open(model->node, ALLOCATED, op.bytes);

	op.key = model->key;
	op.src = op.dst = buffer.data;
	CHECK_FAILS(kvl_submit(model->node, &op, 1, NULL), -EINVAL, "disagree");
	CHECK_CONTAINS(kvl_error(), model->name);
	CHECK_CONTAINS(kvl_error(), part);
	buffer_close(&buffer);
	model_exchange(model, EXCHANGE(.seed = op.size + usual.bytes));
}

static void disagree_in_every_way(struct process *self)
{
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		size_t bytes = sizes[i];
		struct model model =
			model_open(self->node, INT_KEY(formatted("disputed %zu", bytes), bytes,
						       .update = KVL_UPDATE_ADD));
		const struct kvl_op push = KVL_OP(.kind = KVL_OP_PUSHPULL, .bytes = bytes);
		const struct kvl_op broadcast = KVL_OP(.kind = KVL_OP_BROADCAST, .bytes = bytes);

		disagree(&model, push, broadcast, "worker 1 broadcasts");
		disagree(&model, broadcast,
			 KVL_OP(.kind = KVL_OP_BROADCAST, .bytes = bytes, .root = 1), "root 1");
		disagree(&model, push, KVL_OP(.kind = KVL_OP_PUSH, .bytes = 8), "pushes 8 bytes");
		disagree(&model, KVL_OP(.kind = KVL_OP_PUSH, .offset = bytes - 8, .bytes = 8), push,
			 "pushes 8 bytes");
		disagree(&model, KVL_OP(.kind = KVL_OP_PUSH, .bytes = 8),
			 KVL_OP(.kind = KVL_OP_PUSH, .offset = 4, .bytes = 8), "at offset 4");
		/* In a large value, these two ranges share no stripe. */
		disagree(&model, KVL_OP(.kind = KVL_OP_PUSH, .bytes = 4),
			 KVL_OP(.kind = KVL_OP_PUSH, .offset = bytes - 4, .bytes = 4),
			 "pushes 4 bytes");
		model_close(&model);
	}
}

TEST(members_that_disagree_all_get_an_error_and_the_key_goes_on)
{
	run_job(JOB(.workers = 3, .servers = 2, .body = disagree_in_every_way));
}

static void pull_between_rounds(struct process *self)
{
	kvl_key *key =
		declare(self->node, INT_KEY("whole", STRIPED_BYTES, .update = KVL_UPDATE_ADD));
	int32_t *ones = alloc_ints(self->node, STRIPED_BYTES, 1);
	int32_t *value = alloc_ints(self->node, STRIPED_BYTES, -1);

	for (int round = 1; round <= 10; round++) {
		CHECK_OK(kvl_push(key, ones, STRIPED_BYTES, NULL));
		/* The other worker is already in the next round. */
		for (int pull = 0; pull < 2 && self->rank == round % 2; pull++) {
			CHECK_OK(kvl_pull(key, value, STRIPED_BYTES, NULL));
			CHECK_INTS(value, STRIPED_BYTES, 2 * round);
		}
	}
}

TEST(a_members_pull_sees_a_whole_round)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = pull_between_rounds));
}

enum { SETS = 40 };

static void pull_beside_sets(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("generations", STRIPED_BYTES));
	int32_t *value = alloc_ints(self->node, STRIPED_BYTES, 0);

	for (int32_t set = 1; self->rank == 0 && set <= SETS; set++) {
		fill_ints(value, STRIPED_BYTES, set);
		/* Some sets come after a quiet spell, in which the pulls have become one-sided. */
		job_await(self->job, "pulls", job_count(self->job, "pulls") + set % 3);
		CHECK_OK(kvl_set(key, value, STRIPED_BYTES, NULL));
		job_post(self->job, "sets");
	}
	for (int finished = 0; self->rank == 1 && finished < SETS;) {
		finished = job_count(self->job, "sets");
		CHECK_OK(kvl_pull(key, value, STRIPED_BYTES, NULL));
		CHECK_BETWEEN(value[0], finished, job_count(self->job, "sets") + 1);
		CHECK_INTS(value, STRIPED_BYTES, value[0]);
		job_post(self->job, "pulls");
	}
}

TEST(a_pull_of_a_stripe_is_neither_torn_nor_stale_beside_another_workers_sets)
{
	run_job(JOB(.workers = 2, .servers = 1, .options = "lanes=1", .body = pull_beside_sets));
}

static void train_under_observation(struct process *self)
{
	kvl_key *key =
		declare(self->node, INT_KEY("observed", STRIPED_BYTES, .reduce = KVL_REDUCE_MEAN));
	int32_t *array = alloc_ints(self->node, STRIPED_BYTES, 10 + 10 * self->rank);

	CHECK_EQ(kvl_num_workers(self->node), 3);
	if (self->rank == 1) {
		CHECK_FAILS(kvl_push(key, array, STRIPED_BYTES, NULL), -EPERM, "observer");
		CHECK_FAILS(kvl_broadcast(key, array, STRIPED_BYTES, 0, NULL), -EPERM, "observer");
		job_await(self->job, "round done", 2);
	} else {
		CHECK_FAILS(kvl_broadcast(key, array, STRIPED_BYTES, 1, NULL), -EINVAL, "observer");
		fill_ints(array, STRIPED_BYTES, 10 + 30 * self->rank);
		CHECK_OK(kvl_push(key, array, STRIPED_BYTES, NULL));
		job_post(self->job, "round done");
	}
	CHECK_OK(kvl_pull(key, array, STRIPED_BYTES, NULL));
	CHECK_INTS(array, STRIPED_BYTES, 40);

	CHECK_OK(kvl_barrier(self->node));
	fill_ints(array, STRIPED_BYTES, self->rank);
	if (self->rank == 1)
		CHECK_OK(kvl_set(key, array, STRIPED_BYTES, NULL));
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_pull(key, array, STRIPED_BYTES, NULL));
	CHECK_INTS(array, STRIPED_BYTES, 1);
}

TEST(an_observer_pulls_and_sets_but_is_in_no_round)
{
	struct job *job =
		job_create(JOB(.workers = 3, .servers = 2, .body = train_under_observation));

	job_spawn_services(job);
	for (int rank = 0; rank < 3; rank++)
		job_spawn(job, PROCESS(.rank = rank, .options = rank == 1 ? "observer=1" : NULL));
	job_finish(job);
}
