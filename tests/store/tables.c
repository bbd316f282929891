/* Sparse tables: rows under 64-bit ids. */
#include "store.h"

#include <math.h>

#define TABLE(text, width, ...)                                                                    \
	KVL_KEY(.name = (text), .count = (width), .flags = KVL_KEY_TABLE, __VA_ARGS__)

static void push_awkward_ids(struct process *self)
{
	/* As indices of row_id: unsorted, repeated, and none. */
	static const struct {
		size_t count, rows[6];
	} lists[] = {{6, {3, 0, 2, 3, 1, 3}}, {0, {0}}, {3, {2, 2, 0}}};
	kvl_key *table = declare(self->node, TABLE("rows", 2, .update = KVL_UPDATE_ADD));
	float dense[5][2] = {{0}}, rows[6][2];
	uint64_t ids[6];

	for (int round = 0; round < 3; round++) {
		size_t mine = (self->rank + round) % 3, count = lists[mine].count;

		for (size_t list = 0; list < ARRAY_SIZE(lists); list++) {
			for (size_t i = 0; i < lists[list].count; i++) {
				float row[2] = {(float)(1 + i + 10 * list), (float)round};

				dense[lists[list].rows[i]][0] += row[0];
				dense[lists[list].rows[i]][1] += row[1];
				if (list == mine) {
					ids[i] = row_id(lists[list].rows[i]);
					memcpy(rows[i], row, sizeof(row));
				}
			}
		}
		CHECK_OK(kvl_pushpull_rows(table, ids, count, rows, rows, count * sizeof(*rows),
					   NULL));
		for (size_t i = 0; i < count; i++)
			check_bytes(__FILE__, __LINE__, "rows", rows[i], dense[lists[mine].rows[i]],
				    sizeof(*rows));
	}
	for (size_t i = 0; i < ARRAY_SIZE(dense); i++)
		ids[i] = row_id(i);
	CHECK_OK(kvl_pull_rows(table, NULL, 0, NULL, 0, NULL));
	CHECK_OK(kvl_pull_rows(table, ids, ARRAY_SIZE(dense), rows, sizeof(dense), NULL));
	check_bytes(__FILE__, __LINE__, "rows", rows, dense, sizeof(dense));
}

TEST(extreme_repeated_and_no_ids_equal_a_dense_array_on_any_server_count)
{
	for (int servers = 1; servers <= (test_is_on(ON_RDMA) ? 3 : 7); servers = 2 * servers + 1)
		run_job(JOB(.workers = 3, .servers = servers, .body = push_awkward_ids));
}

static void push_cancelling_rows(struct process *self)
{
	/* In this order the first ones are lost against 2^24, and only the last two count. */
	static const float rows[2][4] = {{0x1p24f, 1, 1, 1}, {1, -0x1p24f, 1, 1}};
	static const uint64_t ids[4] = {9, 9, 9, 9};
	kvl_key *table = declare(self->node, TABLE("order", 1));
	float sums[4];
	kvl_request request;

	job_await(self->job, "issued", 1 - self->rank);
	CHECK_OK(kvl_pushpull_rows(table, ids, 4, rows[self->rank], sums, sizeof(sums), &request));
	job_post(self->job, "issued");
	CHECK_OK(kvl_wait(self->node, request, -1));
	CHECK_FLOATS(sums, 4, 2);
}

TEST_ON(ON_HOST, rows_are_summed_in_rank_order_and_then_list_order)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = push_cancelling_rows));
}

enum { SHARING_IDS = 6000, SHARED_ROWS = 50, SHARED_WIDTH = 8 };

/* One table is pushed with places, and the other with the rows that those name. */
static void push_shared_rows(struct process *self)
{
	static float spread[SHARING_IDS][SHARED_WIDTH], pulled[2][SHARING_IDS][SHARED_WIDTH];
	static uint64_t ids[SHARING_IDS];
	static uint32_t places[SHARING_IDS];
	kvl_key *tables[] = {declare(self->node, TABLE("shared", SHARED_WIDTH)),
			     declare(self->node, TABLE("spread", SHARED_WIDTH))};
	float plain[SHARED_ROWS][SHARED_WIDTH], (*rows)[SHARED_WIDTH] = plain;

	if (self->rank)
		CHECK_OK(kvl_alloc(self->node, sizeof(plain), (void **)&rows));
	for (size_t i = 0; i < (size_t)SHARED_ROWS * SHARED_WIDTH; i++)
		rows[i / SHARED_WIDTH][i % SHARED_WIDTH] = 1 / (float)(1 + i + self->rank);
	for (size_t i = 0; i < SHARING_IDS; i++) {
		ids[i] = row_id(i % 4000);
		places[i] = (i * 7 + i / 4000 + self->rank) % SHARED_ROWS;
		memcpy(spread[i], rows[places[i]], sizeof(*spread));
	}
	/* With fewer ids than rows, too. */
	for (size_t count = 6; count <= SHARING_IDS; count *= 1000) {
		size_t bytes = count * sizeof(*spread);

		run_op(self->node, KVL_OP(.key = tables[0], .ids = ids, .src = rows, .bytes = bytes,
					  .places = places, .src_rows = SHARED_ROWS));
		CHECK_OK(kvl_push_rows(tables[1], ids, count, spread, bytes, NULL));
		for (size_t i = 0; i < 2; i++)
			CHECK_OK(kvl_pull_rows(tables[i], ids, count, pulled[i], bytes, NULL));
		CHECK(pulled[0][0][0] > 0);
		check_bytes(__FILE__, __LINE__, "rows", pulled[0], pulled[1], bytes);
	}
}

TEST(ids_that_share_rows_get_the_bits_of_rows_of_their_own)
{
	run_job(JOB(.workers = 2, .servers = 1, .options = "lanes=1", .body = push_shared_rows));
	run_job(JOB(.workers = 2, .servers = 2, .body = push_shared_rows));
}

static void misuse_places(struct process *self)
{
	const uint32_t places[] = {0, 2};
	float rows[3] = {1, 2, 3};
	kvl_key *table = declare(self->node, TABLE("table", 1));
	struct kvl_op op = KVL_OP(.key = table, .src = rows, .bytes = 2 * sizeof(*rows),
				  .places = places, .src_rows = 2);
	uint64_t count;

	CHECK_FAILS(kvl_submit(self->node, &op, 1, NULL), -EINVAL, "places[1] is 2, but src has 2");
	op.src_rows = UINT64_MAX;
	CHECK_FAILS(kvl_submit(self->node, &op, 1, NULL), -EINVAL, "src_rows is");
	op.src_rows = 3;
	op.dst = rows;
	for (op.kind = KVL_OP_PULL; op.kind <= KVL_OP_SET; op.kind++)
		CHECK_FAILS(kvl_submit(self->node, &op, 1, NULL), -EINVAL, "only a push");
	op.kind = KVL_OP_PUSH;
	op.key = declare(self->node, KVL_KEY(.name = "dense", .count = 2));
	CHECK_FAILS(kvl_submit(self->node, &op, 1, NULL), -EINVAL, "it is no table");
	CHECK_OK(kvl_count_rows(table, &count));
	CHECK_EQ(count, 0);
}

TEST_ON(ON_SHM, bad_places_are_refused)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = misuse_places));
}

static void average_rows(struct process *self)
{
	kvl_key *table = declare(self->node, TABLE("mean", 1, .reduce = KVL_REDUCE_MEAN));
	const uint64_t id = 5;
	float row = 12;
	struct kvl_op op = KVL_OP(.kind = KVL_OP_PUSH, .key = table, .ids = &id,
				  .src = self->rank < 2 ? &row : NULL,
				  .bytes = self->rank == 0 ? sizeof(row) : 0);

	CHECK_EQ(run_op(self->node, op).contributors, 2);
	CHECK_OK(kvl_pull_rows(table, &id, 1, &row, sizeof(row), NULL));
	CHECK_FLOATS(&row, 1, 6);
	CHECK_EQ(run_op(self->node, KVL_OP(.kind = KVL_OP_PUSH, .key = table)).contributors, 0);
	CHECK_OK(kvl_pull_rows(table, &id, 1, &row, sizeof(row), NULL));
	CHECK_FLOATS(&row, 1, 6);
}

TEST_ON(ON_HOST, a_mean_counts_an_empty_list_but_not_a_member_with_no_value)
{
	run_job(JOB(.workers = 3, .servers = 2, .body = average_rows));
}

enum { SEEDED_ROWS = 500, SEEDED_WIDTH = 7, SEEDED_COUNT = SEEDED_ROWS * SEEDED_WIDTH };

static void pull_seeded_rows(struct process *self)
{
	float(*shared)[SEEDED_COUNT] = self->job->shared;
	size_t bytes = sizeof(*shared);

	for (uint64_t seed = 0; seed < 2; seed++) {
		kvl_key *table = declare(self->node, TABLE(formatted("seed %" PRIu64, seed),
							   SEEDED_WIDTH, .init_range = 0.25,
							   .seed = seed, .update = KVL_UPDATE_ADD));
		float zeros[SEEDED_WIDTH] = {0}, row[SEEDED_WIDTH];
		uint64_t id = 3;

		CHECK_OK(kvl_pull_row_range(table, 0, SEEDED_ROWS, shared[seed], bytes, NULL));
		CHECK_OK(kvl_pushpull_rows(table, &id, 1, zeros, row, sizeof(row), NULL));
		check_bytes(__FILE__, __LINE__, "seeded", row, &shared[seed][id * SEEDED_WIDTH],
			    sizeof(row));
	}
}

TEST_ON(ON_HOST, seeded_rows_are_uniform_and_the_same_on_any_server_count)
{
	const float *few =
		run_job(JOB(.workers = 1, .servers = 1, .body = pull_seeded_rows))->shared;
	struct job *many = run_job(
		JOB(.workers = 1, .servers = 3, .options = "lanes=2", .body = pull_seeded_rows));
	int quarters[4] = {0};

	check_bytes(__FILE__, __LINE__, "seeded", many->shared, few,
		    sizeof(float[2][SEEDED_COUNT]));
	for (size_t i = 0; i < SEEDED_COUNT - SEEDED_WIDTH; i++) {
		CHECK(few[i] >= -0.25f && few[i] < 0.25f);
		CHECK(few[i] != few[i + 1] && few[i] != few[i + SEEDED_WIDTH]);
		CHECK(few[i] != few[i + SEEDED_COUNT]);
		quarters[(int)floor(few[i] * 8.0) + 2]++;
	}
	for (size_t i = 0; i < ARRAY_SIZE(quarters); i++)
		CHECK_BETWEEN(quarters[i], 0.22 * SEEDED_COUNT, 0.28 * SEEDED_COUNT);
}

static void use_id_ranges(struct process *self)
{
	static const uint64_t firsts[] = {0, (UINT64_C(1) << 32) - 2, UINT64_MAX - 4};
	static const int32_t given[] = {1, 2, 3, 4}, expected[] = {1, 3, 5, 3, 0};
	kvl_key *table =
		declare(self->node, TABLE("ranges", 1, .dtype = KVL_I32, .update = KVL_UPDATE_ADD));
	int32_t rows[5];

	for (size_t i = 0; i < ARRAY_SIZE(firsts); i++) {
		uint64_t first = firsts[i], ids[] = {first + 2, first, first + 1, first + 2};

		run_op(self->node, KVL_OP(.kind = KVL_OP_SET, .key = table, .ids = ids,
					  .src = (int32_t[]){9, 1, 2, 3}, .bytes = sizeof(given)));
		run_op(self->node, KVL_OP(.kind = KVL_OP_PUSH, .key = table, .offset = first + 1,
					  .src = given, .bytes = 3 * sizeof(*given)));
		CHECK_OK(kvl_pull_row_range(table, first, 5, rows, sizeof(rows), NULL));
		check_bytes(__FILE__, __LINE__, "ranges", rows, expected, sizeof(rows));
	}
	CHECK_OK(kvl_pull_row_range(table, UINT64_MAX, 0, NULL, 0, NULL));
	CHECK_EQ(kvl_pull_row_range(table, UINT64_MAX, 2, rows, 2 * sizeof(*rows), NULL), -EINVAL);
}

TEST_ON(ON_HOST, ranges_of_ids_reach_the_last_id_and_the_last_set_of_a_row_wins)
{
	run_job(JOB(.workers = 1, .servers = 3, .body = use_id_ranges));
}

static void update_rows(struct process *self)
{
	const struct kvl_key_spec specs[] = {
		*TABLE("sync", 5, .init_range = 1, .seed = 4),
		*TABLE("async", 17, .mode = KVL_MODE_ASYNC),
		*TABLE("f64", 3, .dtype = KVL_F64, .reduce = KVL_REDUCE_MEAN),
		*TABLE("f16", 1, .dtype = KVL_F16),
		*KVL_KEY(.name = "master", .count = 9, .dtype = KVL_BF16, .init_range = 1,
			 .flags = KVL_KEY_TABLE | KVL_KEY_MASTER_COPY),
	};

	for (size_t i = 0; i < (test_is_on(ON_RDMA) ? 2 : ARRAY_SIZE(specs)); i++) {
		struct mirror mirror = mirror_open(self->node, &specs[i], 24);

		for (unsigned form = 0; form < TABLE_UPDATER_FORMS; form++) {
			struct kvl_updater updater = updater_form(form, form + i);

			mirror_set(&mirror, CHANGE(.seed = 1000 + form, .units = 4));
			mirror_set_updater(&mirror, &updater);
			/*
			 * A list of one misses most lanes, which must count the step all the same.
			 */
			for (size_t units = 1; units <= 16; units *= 4)
				mirror_push(&mirror,
					    CHANGE(.seed = 20 * form + units, .units = units));
			mirror_check(&mirror);
		}
		mirror_close(&mirror);
	}
}

TEST(every_updater_changes_only_the_rows_that_a_push_names)
{
	run_with_drift(JOB(.workers = 2, .servers = 2, .options = "lanes=2", .body = update_rows));
}

static void push_long_lists(struct process *self)
{
	const size_t scale = test_is_on(ON_RDMA) ? 1 : 4;
	const struct {
		struct kvl_key_spec spec;
		size_t rows;
	} cases[] = {
		{*TABLE("narrow", 1), 12000 * scale},
		{*TABLE("async", 33, .mode = KVL_MODE_ASYNC), 1000 * scale},
		{*TABLE("wide", 35001), 2 * scale},
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct mirror mirror = mirror_open(self->node, &cases[i].spec, cases[i].rows);

		mirror_set_updater(&mirror, KVL_UPDATER(.learning_rate = 0.25, .momentum = 0.5));
		mirror_set(&mirror, CHANGE(.seed = 9, .memory = i % MEMORY_KINDS));
		for (enum memory memory = 0; memory < MEMORY_KINDS; memory++)
			mirror_push(&mirror, CHANGE(.seed = memory, .memory = memory));
		mirror_check(&mirror);
		mirror_close(&mirror);
	}
}

TEST(long_lists_and_wide_rows_travel_from_every_kind_of_memory)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = push_long_lists));
}

static void keep_many_in_flight(struct process *self)
{
	enum { OPS = 300, SHORT_LIST = 8, LONG_LIST = 8000 };
	kvl_key *table =
		declare(self->node, TABLE("counts", 1, .dtype = KVL_I32, .mode = KVL_MODE_ASYNC,
					  .update = KVL_UPDATE_ADD));
	int32_t *ones = alloc_ints(self->node, sizeof(int32_t[LONG_LIST]), 1), *counts[OPS];
	static uint64_t ids[LONG_LIST];
	kvl_request requests[OPS];

	for (size_t op = 0; op < OPS; op++) {
		/* A short op must not overtake a long one. */
		size_t count = op % 50 ? SHORT_LIST : LONG_LIST, bytes = count * sizeof(*ones);

		for (size_t i = 0; i < count; i++)
			ids[i] = 2 * i + self->rank;
		counts[op] = alloc_ints(self->node, bytes, 0);
		CHECK_OK(kvl_pushpull_rows(table, ids, count, ones, counts[op], bytes,
					   &requests[op]));
		memset(ids, 0xff, count * sizeof(*ids));
	}
	for (size_t op = OPS; op-- > 0;) {
		CHECK_OK(kvl_wait(self->node, requests[op], -1));
		CHECK_INTS(counts[op], SHORT_LIST * sizeof(*ones), op + 1);
	}
}

TEST(many_async_ops_take_effect_in_the_order_issued)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = keep_many_in_flight));
}

enum { SPREAD_SERVERS = 4, SPREAD_ROWS = 2000 };

static void count_row(void *context, const struct kvl_update_call *call)
{
	struct process *server = context;

	*(float *)call->value = (float)server->rank;
}

static void register_row_counter(struct process *self)
{
	CHECK_OK(kvl_register_updater(self->node, "whose", 0, count_row, self));
}

static void find_the_rows_servers(struct process *self)
{
	static const uint64_t steps[] = {1, SPREAD_SERVERS, 1000, UINT64_C(1) << 32,
					 UINT64_C(1) << 53};
	kvl_key *table = declare(self->node, TABLE("spread", 1));
	static uint64_t ids[SPREAD_ROWS];
	static float servers[SPREAD_ROWS];

	CHECK_OK(kvl_set_updater(table, KVL_UPDATER(.kind = KVL_UPDATE_CUSTOM, .name = "whose"),
				 NULL));
	for (size_t pattern = 0; pattern < ARRAY_SIZE(steps); pattern++) {
		int rows[SPREAD_SERVERS] = {0};

		for (size_t i = 0; i < SPREAD_ROWS; i++)
			ids[i] = i * steps[pattern];
		CHECK_OK(kvl_pushpull_rows(table, ids, SPREAD_ROWS, servers, servers,
					   sizeof(servers), NULL));
		for (size_t i = 0; i < SPREAD_ROWS; i++)
			rows[(int)servers[i]]++;
		for (int server = 0; server < SPREAD_SERVERS; server++)
			CHECK_BETWEEN(rows[server] * SPREAD_SERVERS, 0.85 * SPREAD_ROWS,
				      1.15 * SPREAD_ROWS);
	}
}

TEST_ON(ON_HOST, patterned_ids_spread_evenly_over_the_servers)
{
	job_finish(start_with_servers(
		JOB(.workers = 1, .servers = SPREAD_SERVERS, .body = find_the_rows_servers),
		PROCESS(.body = register_row_counter)));
}

static void pull_untouched_rows(struct process *self)
{
	enum { WIDTH = 256, ROWS = 1024, PULLS = 64 };
	kvl_key *table = declare(self->node, TABLE("untouched", WIDTH, .init_range = 1));
	const struct process *server = job_process(self->job, KVL_ROLE_SERVER, 0);
	float *rows = alloc_floats(self->node, WIDTH * ROWS, 0);
	long before = private_kib(server);

	for (uint64_t i = 0; i < PULLS; i++)
		CHECK_OK(kvl_pull_row_range(table, i << 40, ROWS, rows, MiB, NULL));
	CHECK(private_kib(server) - before < PULLS * 1024 / 2);
}

TEST_ON(ON_HOST, rows_that_are_only_pulled_take_no_memory)
{
	if (!MEMORY_IS_MEASURABLE)
		SKIP("the sanitizer holds freed memory back");
	job_finish(start_job_with_small_pages(
		JOB(.workers = 1, .servers = 1, .body = pull_untouched_rows)));
}

static void give_bad_lists(struct process *self)
{
	kvl_node *node = self->node;
	struct mirror mirror = mirror_open(node, TABLE("rows", 2, .update = KVL_UPDATE_ADD), 4);
	kvl_key *table = mirror.key, *tensor = declare(node, KVL_KEY(.name = "tensor", .count = 4));
	const uint64_t ids[2] = {row_id(0), row_id(1)};
	float rows[6] = {1, 2, 3, 4, 5, 6};
	const size_t bytes = sizeof(float[4]);
	const struct kvl_op ops[] = {
		KVL_OP(.kind = KVL_OP_PUSH, .key = table, .ids = ids, .src = rows, .bytes = bytes),
		KVL_OP(.kind = KVL_OP_PUSH, .key = table, .ids = ids, .src = rows, .bytes = 12),
	};

	mirror_push(&mirror, CHANGE(.seed = 1));
	CHECK_FAILS(kvl_push_rows(table, ids, 2, rows, bytes / 2, NULL), -EINVAL, "\"rows\"");
	CHECK_EQ(kvl_push_rows(table, ids, 1, rows, bytes, NULL), -EINVAL);
	CHECK_EQ(kvl_push_rows(table, NULL, 2, rows, bytes, NULL), -EINVAL);
	CHECK_EQ(kvl_push_rows(table, ids, 2, NULL, bytes, NULL), -EINVAL);
	CHECK_EQ(kvl_push_rows(table, ids, SIZE_MAX / 8 + 3, rows, bytes, NULL), -EINVAL);
	CHECK_EQ(kvl_pull_rows(table, ids, 2, NULL, bytes, NULL), -EINVAL);
	CHECK_EQ(kvl_pushpull_rows(table, ids, 2, rows, rows + 1, bytes, NULL), -EINVAL);
	CHECK_EQ(kvl_push_rows(NULL, ids, 2, rows, bytes, NULL), -EINVAL);
	CHECK_EQ(kvl_submit(node, ops, ARRAY_SIZE(ops), NULL), -EINVAL);
	CHECK_FAILS(kvl_push(table, rows, bytes / 2, NULL), -EINVAL, "table");
	CHECK_FAILS(kvl_set_once(table, rows, bytes / 2, NULL), -EINVAL, "table");
	CHECK_FAILS(kvl_broadcast(table, rows, bytes / 2, 0, NULL), -EINVAL, "table");
	CHECK_FAILS(kvl_push_rows(tensor, ids, 1, rows, bytes, NULL), -EINVAL, "table");
	CHECK_FAILS(kvl_submit(node,
			       &KVL_OP(.key = tensor, .ids = ids, .src = rows, .bytes = bytes), 1,
			       NULL),
		    -EINVAL, "table");
	CHECK_FAILS(kvl_declare(node, TABLE("bad", 1, .init_range = -1), &tensor), -EINVAL,
		    "init_range");
	CHECK_FAILS(kvl_declare(node, KVL_KEY(.name = "bad", .count = 1, .init_range = 1), &tensor),
		    -EINVAL, "init_range");
	mirror_check(&mirror);
	mirror_push(&mirror, CHANGE(.seed = 2));
	mirror_close(&mirror);
}

TEST_ON(ON_HOST, a_bad_list_is_refused_and_changes_nothing)
{
	run_job(JOB(.workers = 1, .servers = 2, .body = give_bad_lists));
}
