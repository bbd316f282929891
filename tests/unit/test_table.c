/* A table's store with no lane: what it reserves for workers, and what no job is long enough for.
 */
#include "unit.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "store/table.h"

enum { WORKERS = 4, WIDTH = 256, ROW_BYTES = WIDTH * sizeof(float) };

struct bench {
	struct budget budget;
	struct place place;
	struct updaters updaters;
	struct store_context context;
	struct store *store;
	struct table *table;
	unsigned slices; /* of the last op */
};

static struct bench bench;

static void open_table(uint64_t limit, uint32_t expire_after, uint64_t width)
{
	const struct control_create order = {.spec = {.name = "t",
						      .count = width,
						      .flags = KVL_KEY_TABLE,
						      .dtype = KVL_F32,
						      .mode = KVL_MODE_ASYNC,
						      .reduce = KVL_REDUCE_SUM,
						      .update = KVL_UPDATE_ADD,
						      .expire_after = expire_after}};

	bench = (struct bench){.context = {.place = &bench.place,
					   .budget = &bench.budget,
					   .updaters = &bench.updaters,
					   .workers = WORKERS,
					   .lanes = 1}};
	kvi_budget_init(&bench.budget, (struct memory_limit){limit, "the limit", MEMORY_RESIDENT},
			0);
	kvi_updaters_init(&bench.updaters);
	assert_int_equal(kvi_sum_select(ISA_AUTO, &bench.context.kernels), 0);
	assert_int_equal(kvi_store_context_open(&bench.context), 0);
	assert_int_equal(kvi_store_create(&bench.context, &order, &bench.store), 0);
	bench.table = table_of(bench.store);
}

static void close_table(void)
{
	kvi_store_free(bench.store);
	kvi_store_context_close(&bench.context);
	kvi_updaters_destroy(&bench.updaters);
	assert_int_equal(bench.budget.held, 0);
	assert_int_equal(bench.budget.passing, 0);
}

/* Returns the reply's number, or an error. Its ids are consecutive, and its rows zeros. */
static int64_t run(unsigned rank, struct request_record record, uint64_t first, const void *source)
{
	const struct store_ops *ops = bench.store->ops;
	struct store_request request = {.record = &record, .rank = rank};
	int status;

	assert_int_equal(ops->check(bench.store, &request), 0);
	request.input = calloc(1, request.sizes.held + 1);
	assert_non_null(request.input);
	request.result = request.input + (request.sizes.held - request.sizes.dst);
	for (uint64_t i = 0; record.flags & REQUEST_ROWS && i < record.bytes; i++)
		((uint64_t *)request.input)[i] = first + i;
	if (source)
		memcpy(request.input, source, request.sizes.src);
	bench.slices = 1;
	while ((status = ops->apply(bench.store, &request, request.contributes)) == STORE_MORE)
		bench.slices++;
	ops->settle(bench.store, &request, !status);
	free(request.input);
	return status ? status : (int64_t)request.number;
}

#define RECORD(...) ((struct request_record){__VA_ARGS__})

static int64_t reserve(unsigned rank, uint64_t first, uint64_t count, uint32_t flags)
{
	return run(rank,
		   RECORD(.kind = OP_RESERVE_ROWS, .flags = REQUEST_ROWS | flags, .bytes = count),
		   first, NULL);
}

/* As a worker would that keeps no credit. */
static int64_t push(uint64_t first, uint64_t count)
{
	int64_t credit = reserve(0, first, count, REQUEST_FIRST);

	return credit < 0 ? credit
			  : run(0,
				RECORD(.kind = KVL_OP_PUSH, .flags = REQUEST_ROWS | REQUEST_VALUES,
				       .offset = min_u64((uint64_t)credit, count), .bytes = count),
				first, NULL);
}

static int64_t count_rows(void)
{
	return run(0, RECORD(.kind = OP_COUNT_ROWS), 0, NULL);
}

static void withdraw(unsigned rank)
{
	assert_int_equal(run(rank, RECORD(.kind = OP_WITHDRAW), 0, NULL), 0);
}

static void take_the_rest(void)
{
	assert_true(kvi_budget_try(&bench.budget, kvi_budget_left(&bench.budget)));
}

TEST(requests_that_a_round_would_hold_together_must_fit_together)
{
	enum { ROWS = 700 }; /* one such request fits the margin, and two don't */

	open_table(64 * MiB, 0, WIDTH);
	assert_true(push(0, ROWS) >= 0);

	uint64_t ballast = kvi_budget_left(&bench.budget);

	take_the_rest();
	assert_int_equal(reserve(1, 0, ROWS, 0), 0);
	assert_int_equal(reserve(2, 0, ROWS, 0), -ENOMEM);
	withdraw(2);
	withdraw(1);
	assert_int_equal(reserve(2, 0, ROWS, 0), 0);
	kvi_budget_give(&bench.budget, ballast);
	close_table();
}

TEST(state_stays_reserved_until_its_own_worker_is_done)
{
	struct updater adam;

	open_table(64 * MiB, 0, WIDTH);
	assert_true(push(0, 1000) >= 0);
	assert_int_equal(
		kvi_updater_make(KVL_UPDATER(.kind = KVL_UPDATE_ADAM), KVL_F32, true, &adam), 0);

	uint64_t before = bench.budget.held;

	assert_int_equal(run(1, RECORD(.kind = OP_RESERVE_STATE), 0, &adam), 0);

	uint64_t with_state = bench.budget.held;

	assert_true(with_state >= before + (uint64_t)2 * 1000 * ROW_BYTES);
	withdraw(2);
	bench.store->ops->forget(bench.store, 3);
	assert_int_equal(bench.budget.held, with_state);
	bench.store->ops->forget(bench.store, 1);
	assert_int_equal(bench.budget.held, before);
	close_table();
}

TEST(a_new_handle_does_not_add_to_the_credit_of_the_last)
{
	open_table(GiB, 0, 1);
	for (int handle = 0; handle < 10; handle++)
		assert_int_equal(reserve(1, 0, 100, REQUEST_FIRST), 200);
	assert_int_equal(bench.table->credit.promised, 200);
	close_table();
}

TEST(a_full_table_sweeps_all_of_its_rows_only_when_that_may_help)
{
	enum { ROWS = 1 << 19, LIFE = 1600 };

	open_table(GiB, LIFE, 1);
	assert_true(push(0, ROWS) >= 0);

	uint64_t ballast = kvi_budget_left(&bench.budget);

	take_the_rest();
	assert_int_equal(reserve(0, 0, 10, REQUEST_FIRST), 0);
	assert_int_equal(bench.slices, 1);
	withdraw(0);
	for (int step = 0; step < LIFE; step++)
		assert_true(push(0, 1) >= 0);
	assert_true(bench.table->rows.index.count > ROWS / 2); /* which have all expired */
	assert_true(push(ROWS, ROWS / 4) >= 0);
	assert_int_equal(count_rows(), 1 + ROWS / 4);
	kvi_budget_give(&bench.budget, ballast);
	close_table();
}

TEST(a_stream_of_new_ids_leaves_few_dead_rows)
{
	enum { EACH = 100, LIFE = 1500 };
	const struct rows *rows;

	open_table(GiB, LIFE, 1);
	rows = &bench.table->rows;
	for (uint64_t step = 0; step < 3 * (uint64_t)LIFE; step++) {
		/* Some ids come again, so that neighbours have all ages. */
		assert_true(push(step % 3 ? step * EACH : step * EACH / 4 * 3, EACH) >= 0);
		if (step % 100 == 99)
			assert_in_range(rows->index.count - (uint64_t)count_rows(), 0,
					rows->index.count / 200);
	}
	assert_true(rows->deletions.total > (uint64_t)LIFE * EACH);
	close_table();
}

TEST(rows_that_expire_together_are_freed_over_many_steps)
{
	enum { ROWS = 1 << 16, LIFE = 1600 };
	const struct rows *rows;

	open_table(GiB, LIFE, 1);
	rows = &bench.table->rows;
	assert_true(push(0, ROWS) >= 0);
	for (int step = 0; step < 2 * LIFE; step++) {
		uint64_t before = rows->index.count;

		assert_true(push(0, 1) >= 0);
		assert_in_range(before - rows->index.count, 0, ROWS / 50);
	}
	assert_int_equal(rows->index.count, 1);
	close_table();
}

TEST(rows_expire_on_time_while_their_stamps_wrap)
{
	enum { LIFE = 5 };

	open_table(GiB, LIFE, 1);
	bench.table->rows.step = UINT32_MAX - 8;
	for (uint64_t step = 1; step <= 20; step++) {
		assert_true(push(10 * step, 10) >= 0);
		assert_int_equal(count_rows(), 10 * min_u64(step, LIFE));
	}
	close_table();
}

TEST(a_row_that_is_never_written_again_never_looks_new)
{
	const struct rows *rows;

	open_table(GiB, 0, 1);
	rows = &bench.table->rows;
	assert_true(push(0, 1) >= 0);
	/* The sweep takes a lap in far fewer steps than each of these leaps. */
	for (int leap = 1; leap <= 12; leap++) {
		bench.table->rows.step += MAX_AGE / 4;
		assert_true(push(1, 1) >= 0 && push(1, 1) >= 0);
		assert_true(rows_age(rows, index_header(&rows->index, 0)->stamp) >=
			    min_u64((uint64_t)leap * (MAX_AGE / 4), MAX_AGE));
	}
	close_table();
}

/* Or every row that is written afterwards would be copied, outside the budget. */
TEST(a_forked_child_has_no_share_in_a_large_table)
{
	unsigned char resident;
	int ending;

	open_table(GiB, 0, WIDTH);
	assert_true(push(0, 8192) >= 0);

	pid_t child = fork();

	if (!child)
		_exit(mincore(plane_at(&bench.table->rows.planes, PLANE_VALUE, 0), 1, &resident) ==
		      0);
	assert_int_equal(waitpid(child, &ending, 0), child);
	assert_int_equal(ending, 0);
	close_table();
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(requests_that_a_round_would_hold_together_must_fit_together),
		cmocka_unit_test(state_stays_reserved_until_its_own_worker_is_done),
		cmocka_unit_test(a_new_handle_does_not_add_to_the_credit_of_the_last),
		cmocka_unit_test(a_full_table_sweeps_all_of_its_rows_only_when_that_may_help),
		cmocka_unit_test(a_stream_of_new_ids_leaves_few_dead_rows),
		cmocka_unit_test(rows_that_expire_together_are_freed_over_many_steps),
		cmocka_unit_test(rows_expire_on_time_while_their_stamps_wrap),
		cmocka_unit_test(a_row_that_is_never_written_again_never_looks_new),
		cmocka_unit_test(a_forked_child_has_no_share_in_a_large_table),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
