/* Rounds after a member has closed: a sum fails unless the key is for uneven work. */
#include "store.h"

#define LACKS "lacks worker 1, which has closed"

static void go_on_without_worker_1(struct process *self)
{
	kvl_key *sum = declare(self->node, INT_KEY("sum", STRIPED_BYTES));
	kvl_key *uneven = declare(self->node, INT_KEY("uneven", 4, .flags = KVL_KEY_UNEVEN));
	kvl_key *mean = declare(self->node, INT_KEY("mean", 4, .reduce = KVL_REDUCE_MEAN));
	kvl_key *table = declare(self->node, INT_KEY("table", 4, .flags = KVL_KEY_TABLE));
	int32_t *ones = alloc_ints(self->node, STRIPED_BYTES, 1);
	int32_t *value = alloc_ints(self->node, STRIPED_BYTES, 0);
	const uint64_t id = 7;

	CHECK_OK(kvl_push(sum, ones, STRIPED_BYTES, NULL));
	if (self->rank == 1)
		return;
	/* The first is open when the worker leaves, or opens after; the second opens after. */
	for (int round = 0; round < 2; round++)
		CHECK_FAILS(kvl_pushpull(sum, ones, value, STRIPED_BYTES, NULL), -ENOTCONN, LACKS);
	CHECK_CONTAINS(kvl_error(), "KVL_KEY_UNEVEN");
	CHECK_FAILS(kvl_push(sum, self->rank ? ones : NULL, STRIPED_BYTES, NULL), -ENOTCONN, LACKS);
	CHECK_FAILS(kvl_push_rows(table, &id, 1, ones, 4, NULL), -ENOTCONN, LACKS);
	CHECK_FAILS(kvl_push(declare(self->node, INT_KEY("later", 4)), ones, 4, NULL), -ENOTCONN,
		    LACKS);

	CHECK_OK(kvl_pushpull(sum, NULL, value, STRIPED_BYTES, NULL));
	CHECK_INTS(value, STRIPED_BYTES, 3);
	CHECK_OK(kvl_pushpull(uneven, ones, value, 4, NULL));
	CHECK_EQ(value[0], 2);
	CHECK_OK(kvl_pushpull(mean, ones, value, 4, NULL));
	CHECK_EQ(value[0], 1);
	CHECK_OK(kvl_broadcast(sum, self->rank ? value : ones, STRIPED_BYTES, 0, NULL));
	CHECK_OK(kvl_set_updater(sum, KVL_UPDATER(.kind = KVL_UPDATE_ADD), NULL));
}

TEST(a_sum_that_lacks_a_closed_member_fails_by_name_and_other_rounds_go_on)
{
	run_job(JOB(.workers = 3, .servers = 2, .body = go_on_without_worker_1));
}

static void sum_two(struct process *self)
{
	int32_t one = 1, sum = 0;

	if (self->rank == 1)
		return;
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_pushpull(declare(self->node, INT_KEY("sum", 4)), &one, &sum, 4, NULL));
	CHECK_EQ(sum, 2);
}

TEST_ON(ON_HOST, an_elastic_job_sums_the_members_that_it_has)
{
	run_job(JOB(.workers = 3, .servers = 1, .options = "max_workers=3", .body = sum_two));
}

TEST_ON(ON_HOST, a_sum_does_not_miss_an_observer_that_has_closed)
{
	struct job *job = job_create(JOB(.workers = 3, .servers = 1, .body = sum_two));

	job_spawn_services(job);
	for (int rank = 0; rank < 3; rank++)
		job_spawn(job, PROCESS(.rank = rank, .options = rank == 1 ? "observer=on" : NULL));
	job_finish(job);
}
