/* Declarations, the life of a key, its first value and its place on the servers. */
#include <limits.h>

#include "support.h"

static void declare_in_own_order(struct process *self)
{
	kvl_key *keys[20];

	for (size_t turn = 0; turn < ARRAY_SIZE(keys); turn++) {
		size_t i = self->rank ? ARRAY_SIZE(keys) - 1 - turn : turn;

		keys[i] = declare(self->node, INT_KEY(formatted("layer %zu", i), 4));
	}
	for (int32_t i = 0; i < (int32_t)ARRAY_SIZE(keys); i++) {
		int32_t value = -1;

		CHECK_OK(kvl_pull(keys[i], &value, sizeof(value), NULL));
		CHECK_EQ(value, 0);
		CHECK_OK(kvl_pushpull(keys[i], &i, &value, sizeof(value), NULL));
		CHECK_EQ(value, 2 * i);
	}
}

TEST(keys_start_as_zeros_and_may_be_declared_in_any_order)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = declare_in_own_order));
}

static void declare_otherwise(struct process *self)
{
	const struct {
		const struct kvl_key_spec *spec;
		const char *difference;
	} others[] = {
		{KVL_KEY(.name = "w", .count = 11), "11 x f32"},
		{KVL_KEY(.name = "w", .count = 10, .dtype = KVL_I32), "10 x i32"},
		{KVL_KEY(.name = "w", .count = 10, .mode = KVL_MODE_ASYNC), "async"},
		{KVL_KEY(.name = "w", .count = 10, .reduce = KVL_REDUCE_MEAN), "mean"},
		{KVL_KEY(.name = "w", .count = 10, .update = KVL_UPDATE_ADD), "add"},
		{KVL_KEY(.name = "w", .count = 10, .flags = KVL_KEY_NEEDS_INIT), "needs init"},
	};
	kvl_key *key;

	if (self->rank == 1) {
		job_await(self->job, "declared", 1);
		for (size_t i = 0; i < ARRAY_SIZE(others); i++) {
			CHECK_FAILS(kvl_declare(self->node, others[i].spec, &key), -EINVAL,
				    "\"w\"");
			CHECK_CONTAINS(kvl_error(), others[i].difference);
			CHECK_CONTAINS(kvl_error(), "worker 0 declared it as 10 x f32, sync, sum");
		}
	}

	/* The defaults, spelled out, are the same declaration. */
	struct model model = model_open(
		self->node, self->rank ? KVL_KEY(.name = "w", .count = 10, .dtype = KVL_F32,
						 .mode = KVL_MODE_SYNC, .reduce = KVL_REDUCE_SUM,
						 .update = KVL_UPDATE_ASSIGN)
				       : KVL_KEY(.name = "w", .count = 10));

	job_post(self->job, "declared");
	model_exchange(&model, EXCHANGE(.seed = 1));
	model_close(&model);
}

TEST(a_declaration_that_differs_is_refused_with_both)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = declare_otherwise));
}

static void declare_twice(struct process *self)
{
	char name[256] = {0};
	int32_t value = 7;

	memset(name, 'n', sizeof(name) - 1);

	kvl_key *key = declare(self->node, INT_KEY(name, 4));

	CHECK(declare(self->node, INT_KEY(name, 4)) == key);
	name[sizeof(name) - 2] = 'm';
	CHECK(declare(self->node, INT_KEY(name, 4)) != key);
	CHECK_OK(kvl_set(key, &value, sizeof(value), NULL));
	CHECK_OK(kvl_undeclare(key));
	value = 0;
	CHECK_OK(kvl_pull(key, &value, sizeof(value), NULL));
	CHECK_EQ(value, 7);
	CHECK_OK(kvl_undeclare(key));
}

TEST(a_second_declaration_gives_the_same_handle_and_is_counted)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = declare_twice));
}

static void redeclare_alone(struct process *self)
{
	const struct kvl_key_spec *spec = INT_KEY("kept", STRIPED_BYTES, .update = KVL_UPDATE_ADD);
	struct model model = model_open(self->node, spec);

	for (int turn = 0; turn < 4; turn++) {
		model_exchange(&model, EXCHANGE(.seed = turn));
		if (self->rank == turn % 2) {
			CHECK_OK(kvl_undeclare(model.key));
			model.key = declare(self->node, spec);
			model_pull(&model, ALLOCATED);
		}
	}
	model_exchange(&model, EXCHANGE(.seed = 9));
	model_close(&model);
}

TEST(a_key_keeps_its_value_and_its_rounds_while_another_worker_holds_it)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = redeclare_alone));
}

static void redeclare_together(struct process *self)
{
	static const size_t sizes[] = {STRIPED_BYTES, 100, STRIPED_BYTES + 4, BULK_BYTES, 100};

	/* It keeps the servers' memory mapped, so that the others get it second-hand. */
	declare(self->node, INT_KEY("neighbour", 4));
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		struct model model = model_open(self->node, INT_KEY("reborn", sizes[i]));

		model_pull(&model, ALLOCATED);
		model_exchange(&model, EXCHANGE(.seed = i));
		model_close(&model);
		CHECK_OK(kvl_barrier(self->node));
	}
}

TEST(a_key_that_all_have_undeclared_comes_back_new)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = redeclare_together));
}

static void declare_too_much(struct process *self)
{
	kvl_key *key;

	CHECK_FAILS(kvl_declare(self->node, INT_KEY("vast", UINT64_C(1) << 45), &key), -ENOMEM,
		    "\"vast\"");
	CHECK_CONTAINS(kvl_error(), "server ");

	struct model model = model_open(self->node, INT_KEY("vast", 100));

	model_exchange(&model, EXCHANGE(.seed = 1));
	model_close(&model);
}

TEST(a_value_that_no_server_can_hold_is_refused)
{
	run_job(JOB(.workers = 1, .servers = 2, .body = declare_too_much));
}

static void set_and_pull(struct process *self)
{
	/* A signalling NaN, which any arithmetic would change. */
	const int32_t bits = 0x7f800001;
	int32_t *array = alloc_ints(self->node, STRIPED_BYTES, 0);

	for (uint32_t mode = KVL_MODE_SYNC; mode <= KVL_MODE_ASYNC; mode++) {
		kvl_key *key = declare(
			self->node, KVL_KEY(.name = formatted("set %u", mode), .mode = mode,
					    .count = STRIPED_BYTES / sizeof(float),
					    .reduce = KVL_REDUCE_MEAN, .update = KVL_UPDATE_ADD));

		for (int setter = 0; setter < 2; setter++) {
			fill_ints(array, STRIPED_BYTES, self->rank == setter ? bits + setter : 0);
			if (self->rank == setter)
				CHECK_OK(kvl_set(key, array, STRIPED_BYTES, NULL));
			CHECK_OK(kvl_barrier(self->node));
			CHECK_OK(kvl_pull(key, array, STRIPED_BYTES, NULL));
			CHECK_INTS(array, STRIPED_BYTES, bits + setter);
			CHECK_OK(kvl_barrier(self->node));
		}
	}
}

TEST(a_set_takes_no_round_and_no_updater)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = set_and_pull));
}

static void use_before_the_first_set(struct process *self, uint32_t mode, size_t bytes)
{
	kvl_key *key = declare(self->node,
			       INT_KEY(formatted("late %u %zu", mode, bytes), bytes, .mode = mode,
				       .update = KVL_UPDATE_ADD, .flags = KVL_KEY_NEEDS_INIT));
	int32_t *pulled = alloc_ints(self->node, bytes, 100);
	int32_t *pushed = alloc_ints(self->node, bytes, 1);
	kvl_request pull, pushpull;

	if (self->rank == 0) {
		CHECK_OK(kvl_barrier(self->node));
		CHECK_OK(kvl_set(key, pulled, bytes, NULL));
		if (mode == KVL_MODE_SYNC)
			CHECK_OK(kvl_push(key, NULL, bytes, NULL));
		return;
	}
	CHECK_OK(kvl_pull(key, pulled, bytes, &pull));
	CHECK_OK(kvl_pushpull(key, pushed, pushed, bytes, &pushpull));
	CHECK_EQ(kvl_wait(self->node, pull, 50), -EAGAIN);
	CHECK_EQ(kvl_wait(self->node, pushpull, 0), -EAGAIN);
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_wait(self->node, pull, -1));
	CHECK_OK(kvl_wait(self->node, pushpull, -1));
	CHECK_INTS(pulled, bytes, 100);
	CHECK_INTS(pushed, bytes, 101);
}

static void use_keys_before_their_first_set(struct process *self)
{
	for (uint32_t mode = KVL_MODE_SYNC; mode <= KVL_MODE_ASYNC; mode++) {
		use_before_the_first_set(self, mode, 100);
		use_before_the_first_set(self, mode, STRIPED_BYTES);
	}
}

TEST(needs_init_holds_ops_until_the_first_set)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = use_keys_before_their_first_set));
}

static void initialise_in_part(struct process *self)
{
	for (uint32_t kind = KVL_OP_SET; kind <= KVL_OP_BROADCAST; kind++) {
		kvl_key *key =
			declare(self->node, INT_KEY(formatted("part %u", kind), STRIPED_BYTES,
						    .flags = KVL_KEY_NEEDS_INIT));
		int32_t *array = alloc_ints(self->node, STRIPED_BYTES, -1);
		int32_t first = self->rank ? -1 : 5;

		if (kind == KVL_OP_BROADCAST || self->rank == 0)
			run_op(self->node, KVL_OP(.kind = kind, .key = key, .src = &first,
						  .dst = &first, .bytes = sizeof(first)));
		CHECK_OK(kvl_pull(key, array, STRIPED_BYTES, NULL));
		CHECK_EQ(array[0], 5);
		CHECK_INTS(array + 1, STRIPED_BYTES - sizeof(first), 0);
	}
}

TEST(a_set_or_broadcast_of_a_range_releases_every_stripe)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = initialise_in_part));
}

static void wait_for_a_first_set(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("unset", 4, .flags = KVL_KEY_NEEDS_INIT));
	int32_t value = self->rank ? 0 : 8;

	if (self->rank == 0) {
		job_await(self->job, "logged", 1);
		CHECK_OK(kvl_set(key, &value, sizeof(value), NULL));
	}
	CHECK_OK(kvl_pull(key, &value, sizeof(value), NULL));
	CHECK_EQ(value, 8);
}

TEST(a_wait_for_the_first_set_is_logged)
{
	struct job *job = job_start(JOB(.workers = 2, .servers = 1, .options = "stall_warning=0.1",
					.body = wait_for_a_first_set));
	struct process *waiter = job_process(job, KVL_ROLE_WORKER, 1);

	process_await_log(waiter, "for its first set");
	CHECK_CONTAINS(process_log(waiter), "a pull of key \"unset\" has waited");
	job_post(job, "logged");
	job_finish(job);
}

#define LARGE_VALUE_BYTES (64 * MiB)
enum { SMALL_KEYS = 1000, BALANCED_SERVERS = 4 };

/* Every fourth is much the largest, so that taking the servers in turn would be uneven. */
static size_t small_key_bytes(int index)
{
	return index % BALANCED_SERVERS ? 1 * KiB : 32 * KiB;
}

static void fill_servers(struct process *self)
{
	int32_t *ones = alloc_ints(self->node, LARGE_VALUE_BYTES, 1);

	/* A table goes on every lane, so after this no server is still starting. */
	CHECK_OK(kvl_undeclare(
		declare(self->node, KVL_KEY(.name = "table", .count = 1, .flags = KVL_KEY_TABLE))));
	job_post(self->job, "open");
	job_await(self->job, "measured", 1);
	for (int i = 0; i <= SMALL_KEYS; i++) {
		size_t bytes = i == SMALL_KEYS / 2 ? LARGE_VALUE_BYTES : small_key_bytes(i);

		CHECK_OK(kvl_push(declare(self->node, INT_KEY(formatted("%d", i), bytes)), ones,
				  bytes, NULL));
	}
	job_post(self->job, "filled");
	job_await(self->job, "measured", 2);
}

TEST(one_large_value_and_many_small_ones_load_the_servers_evenly)
{
	long grown[BALANCED_SERVERS], least = LONG_MAX, most = 0;
	struct job *job =
		start_job_with_small_pages(JOB(.workers = 1, .servers = BALANCED_SERVERS,
					       .options = "pool_bytes=1M", .body = fill_servers));

	job_await(job, "open", 1);
	for (int rank = 0; rank < BALANCED_SERVERS; rank++)
		grown[rank] = -private_kib(job_process(job, KVL_ROLE_SERVER, rank));
	job_post(job, "measured");
	job_await(job, "filled", 1);
	for (int rank = 0; rank < BALANCED_SERVERS; rank++) {
		grown[rank] += private_kib(job_process(job, KVL_ROLE_SERVER, rank));
		least = grown[rank] < least ? grown[rank] : least;
		most = grown[rank] > most ? grown[rank] : most;
	}
	job_post(job, "measured");
	job_finish(job);
	note("the servers grew by %ld, %ld, %ld and %ld KiB", grown[0], grown[1], grown[2],
	     grown[3]);
	CHECK(least > (long)(LARGE_VALUE_BYTES / BALANCED_SERVERS / KiB));
	CHECK_BETWEEN(most, least, least * 1.1);
}
