/* A program's own reads and writes of an updater's state, and of which rows a table has. */
#include "store.h"

#define ADAM                                                                                       \
	KVL_UPDATER(.kind = KVL_UPDATE_ADAM, .learning_rate = 0.125, .beta1 = 0.5, .beta2 = 0.75)

enum { HALVES = 600001, ROWS = 3000, WIDTH = 3, F16_ONE = 0x3c00, F16_TWO = 0x4000 };

static int move(struct process *self, kvl_key *key, uint32_t kind, uint64_t flags, float *array,
		size_t first, size_t count)
{
	return kvl_submit(self->node,
			  &KVL_OP(.kind = kind, .key = key, .flags = flags, .src = array,
				  .dst = array, .offset = first * sizeof(float),
				  .bytes = count * sizeof(float)),
			  1, NULL);
}

static kvl_key *declare_halves(struct process *self, const char *name, uint32_t mode)
{
	kvl_key *key = declare(self->node, KVL_KEY(.name = name, .count = HALVES, .dtype = KVL_F16,
						   .mode = mode, .flags = KVL_KEY_MASTER_COPY));

	CHECK_OK(kvl_set_updater(key, ADAM, NULL));
	return key;
}

/* Worker 1 only makes the job one of several workers, whose writes take tickets. */
static void copy_a_key(struct process *self)
{
	static const uint64_t planes[] = {KVL_OP_MASTER_COPY, KVL_OP_STATE0, KVL_OP_STATE1};
	uint32_t mode = *(const uint32_t *)self->argument;

	if (self->rank)
		return;

	kvl_key *keys[] = {declare_halves(self, "from", mode), declare_halves(self, "to", mode)};
	uint16_t *gradient = malloc(HALVES * sizeof(uint16_t));
	uint16_t *results = malloc(sizeof(uint16_t) * 2 * HALVES);
	float *state = alloc_floats(self->node, HALVES, 0);
	uint64_t steps = 0;

	for (size_t i = 0; i < HALVES; i++)
		gradient[i] = i % 3 ? F16_ONE : F16_TWO;
	for (int push = 0; push < 2; push++)
		CHECK_OK(kvl_push(keys[0], gradient, HALVES * sizeof(uint16_t), NULL));
	CHECK_OK(move(self, keys[0], KVL_OP_PULL, KVL_OP_STATE0, state, HALVES - 2, 2));
	CHECK(state[0] == 0.75F && state[1] == 1.5F);
	for (size_t i = 0; i < ARRAY_SIZE(planes); i++) {
		CHECK_OK(move(self, keys[0], KVL_OP_PULL, planes[i], state, 0, HALVES));
		CHECK_OK(move(self, keys[1], KVL_OP_SET, planes[i], state, 0, 7));
		CHECK_OK(move(self, keys[1], KVL_OP_SET, planes[i], state + 7, 7, HALVES - 7));
	}
	CHECK_OK(kvl_get_steps(keys[0], &steps));
	CHECK_EQ(steps, 2);
	CHECK_OK(kvl_set_steps(keys[1], steps));
	for (size_t i = 0; i < HALVES; i++)
		gradient[i] = i % 5 ? F16_TWO : 0;
	for (size_t i = 0; i < 2; i++)
		CHECK_OK(kvl_pushpull(keys[i], gradient, results + i * HALVES,
				      HALVES * sizeof(uint16_t), NULL));
	CHECK(results[0] && memcmp(results, results + HALVES, HALVES * sizeof(uint16_t)) == 0);
	free(gradient);
	free(results);
}

TEST(a_key_that_was_given_anothers_state_takes_the_same_step)
{
	static const uint32_t modes[] = {KVL_MODE_SYNC, KVL_MODE_ASYNC};

	for (size_t i = 0; i < ARRAY_SIZE(modes); i++)
		run_job(JOB(.workers = 2, .servers = 2, .options = "lanes=2 max_workers=2",
			    .body = copy_a_key, .argument = &modes[i]));
}

static size_t scan(kvl_key *table, size_t page, bool *seen)
{
	uint64_t cursor = 0, ids[ROWS];
	size_t total = 0;

	for (size_t count = 1; count; total += count) {
		count = page;
		CHECK_OK(kvl_scan_rows(table, &cursor, ids, &count));
		CHECK(count <= page);
		for (size_t i = 0; i < count; i++) {
			CHECK(ids[i] < ROWS && !seen[ids[i]]);
			seen[ids[i]] = true;
		}
	}
	return total;
}

static void work_on_rows(struct process *self)
{
	kvl_key *table =
		declare(self->node, KVL_KEY(.name = "t", .flags = KVL_KEY_TABLE, .count = WIDTH,
					    .mode = KVL_MODE_ASYNC, .init_range = 1));
	const size_t floats = (size_t)ROWS * WIDTH;
	float *initial = alloc_floats(self->node, floats, 0),
	      *rows = alloc_floats(self->node, floats, 9);

	if (self->rank)
		return;
	CHECK_OK(kvl_set_updater(table, ADAM, NULL));
	CHECK_OK(move(self, table, KVL_OP_PULL, 0, initial, 0, floats));
	CHECK_EQ(scan(table, 5, (bool[ROWS]){0}), 0);

	CHECK_OK(move(self, table, KVL_OP_SET, KVL_OP_STATE1, rows, 0, floats - WIDTH));
	CHECK_EQ(scan(table, 97, (bool[ROWS]){0}), ROWS - 1);
	CHECK_EQ(scan(table, ROWS, (bool[ROWS]){0}), ROWS - 1);
	CHECK_OK(move(self, table, KVL_OP_PULL, 0, rows, 0, floats));
	for (size_t i = 0; i < floats; i++)
		CHECK(rows[i] == initial[i]);
	CHECK_OK(move(self, table, KVL_OP_PULL, KVL_OP_STATE1, rows, 0, floats));
	CHECK_FLOATS(rows, floats - WIDTH, 9);
	CHECK_FLOATS(rows + floats - WIDTH, WIDTH, 0);

	CHECK_OK(kvl_clear_rows(table));
	CHECK_EQ(scan(table, 5, (bool[ROWS]){0}), 0);
	CHECK_OK(move(self, table, KVL_OP_PUSH, 0, rows, 0, floats));
	CHECK_OK(move(self, table, KVL_OP_PULL, KVL_OP_STATE1, rows, 0, floats));
	CHECK_FLOATS(rows, floats - WIDTH, 81 * 0.25F);
}

TEST(a_tables_rows_can_be_listed_given_state_and_cleared)
{
	run_job(JOB(.workers = 2, .servers = 2, .options = "lanes=2", .body = work_on_rows));
}

static void keep_a_number_for_each_row(struct process *self)
{
	kvl_key *table =
		declare(self->node, KVL_KEY(.name = "t", .flags = KVL_KEY_TABLE, .count = WIDTH));
	float *rows = alloc_floats(self->node, (size_t)ROWS * WIDTH, 2);
	float *state = alloc_floats(self->node, ROWS + 1, 12);

	CHECK_OK(kvl_set_updater(table,
				 KVL_UPDATER(.kind = KVL_UPDATE_ROWWISE_ADAGRAD, .learning_rate = 6,
					     .initial_accumulator = 5),
				 NULL));
	CHECK_OK(move(self, table, KVL_OP_SET, KVL_OP_ROW_STATE, state, 0, ROWS / 2));
	CHECK_OK(move(self, table, KVL_OP_PUSHPULL, 0, rows, 0, (size_t)ROWS * WIDTH));
	CHECK_OK(move(self, table, KVL_OP_PULL, KVL_OP_ROW_STATE, state, 0, ROWS + 1));
	for (size_t i = 0; i < ROWS; i++) {
		CHECK_FLOATS(rows + i * WIDTH, WIDTH, i < ROWS / 2 ? -3 : -4);
		CHECK_FLOATS(state + i, 1, i < ROWS / 2 ? 16 : 9);
	}
	CHECK_FLOATS(state + ROWS, 1, 5);
}

TEST(row_state_is_one_number_for_each_id)
{
	run_job(JOB(.workers = 1, .servers = 2, .body = keep_a_number_for_each_row));
}

static void misuse(struct process *self)
{
	kvl_key *key = declare(self->node, KVL_KEY(.name = "w", .count = 2, .dtype = KVL_BF16));
	float state[3] = {1, 1, 1};
	uint64_t cursor = 0, id;
	size_t count = 1;

	CHECK_OK(move(self, key, KVL_OP_PULL, KVL_OP_STATE0, state, 0, 2));
	CHECK_FLOATS(state, 2, 0);
	CHECK_FAILS(move(self, key, KVL_OP_SET, KVL_OP_STATE0, state, 0, 2), -EINVAL,
		    "set the updater first");
	CHECK_FAILS(move(self, key, KVL_OP_PULL, KVL_OP_STATE0, state, 0, 3), -EINVAL, "2 x f32");
	CHECK_FAILS(move(self, key, KVL_OP_PULL, KVL_OP_MASTER_COPY, state, 0, 2), -EINVAL,
		    "KVL_KEY_MASTER_COPY");
	CHECK_FAILS(move(self, key, KVL_OP_PUSH, KVL_OP_STATE0, state, 0, 1), -EINVAL, "flags");
	CHECK_FAILS(move(self, key, KVL_OP_PULL, KVL_OP_STATE0 | KVL_OP_STATE1, state, 0, 1),
		    -EINVAL, "flags");
	CHECK_FAILS(kvl_set_steps(key, UINT64_MAX), -EINVAL, "2^63");
	CHECK_FAILS(kvl_get_steps(key, NULL), -EINVAL, "steps");
	CHECK_FAILS(kvl_clear_rows(key), -EINVAL, "no table");
	CHECK_FAILS(kvl_scan_rows(key, &cursor, &id, &count), -EINVAL, "no table");
	CHECK_FAILS(kvl_scan_rows(key, &cursor, &id, NULL), -EINVAL, "room");
}

TEST_ON(ON_HOST, state_that_a_key_lacks_reads_as_zeros_and_can_not_be_set)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = misuse));
}
