/* The ordering of a lane's requests, with no link, engine or memory behind them. */
#include "server/ordering.h"
#include "unit.h"

enum { WORKERS = 2, KEY = 0 };

struct rig {
	struct ordering ordering;
	struct store store;
	struct request requests[4];
	size_t request_count;
};

static void open_rig(struct rig *rig, enum kvl_mode mode)
{
	*rig = (struct rig){.store.spec = {.mode = mode, .name = "key"}};
	assert_int_equal(kvi_ordering_open(&rig->ordering, WORKERS, SECOND), 0);
	for (unsigned rank = 0; rank < WORKERS; rank++)
		kvi_ordering_add_member(&rig->ordering, rank);
	assert_int_equal(kvi_ordering_add_stripe(&rig->ordering, KEY, &rig->store), 0);
}

static void close_rig(struct rig *rig)
{
	struct store *store;

	assert_true(kvi_ordering_remove_stripe(&rig->ordering, KEY, &store));
	kvi_ordering_close(&rig->ordering);
}

/* Returns the op that may start as a result, or NULL. */
static struct op *admit(struct rig *rig, unsigned rank, uint8_t kind)
{
	struct request *request = &rig->requests[rig->request_count++];

	request->rank = rank;
	request->stripe = find_stripe(&rig->ordering, KEY);
	request->record.kind = kind;
	request->body.contributes = op_writes(kind);
	kvi_ordering_admit(&rig->ordering, request);
	return kvi_turn_next(&rig->ordering);
}

/* For the first op: the slab is empty, and can't grow while it seems to be at its limit. */
static void admit_with_no_memory(struct rig *rig, unsigned rank, uint8_t kind)
{
	rig->ordering.ops.capacity = UINT32_MAX;
	assert_null(admit(rig, rank, kind));
	rig->ordering.ops.capacity = 0;
	assert_true(rig->ordering.exhausted);
}

/* The pull would succeed, and lack its own worker's push. */
TEST(no_op_overtakes_one_that_had_no_memory)
{
	struct rig rig;

	open_rig(&rig, KVL_MODE_ASYNC);
	admit_with_no_memory(&rig, 0, KVL_OP_PUSH);
	assert_null(admit(&rig, 0, KVL_OP_PULL));
	close_rig(&rig);
}

/* A report of a stall names the first waiting request, and there would be none. */
TEST(a_round_that_had_no_memory_is_no_stall)
{
	struct rig rig;

	open_rig(&rig, KVL_MODE_SYNC);
	assert_null(admit(&rig, 0, KVL_OP_PUSH));
	assert_false(list_empty(&rig.ordering.stalls));
	admit_with_no_memory(&rig, 1, KVL_OP_PUSH);
	assert_true(list_empty(&rig.ordering.stalls));
	close_rig(&rig);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(no_op_overtakes_one_that_had_no_memory),
		cmocka_unit_test(a_round_that_had_no_memory_is_no_stall),
	};

	return cmocka_run_group_tests_name("ordering", tests, NULL, NULL);
}
