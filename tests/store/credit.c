/* Room for rows that was promised to a worker is freed once that worker can't use it. */
#include "store.h"

#define ROW_BYTES KiB
#define PUSH_BYTES (4 * MiB)

/* What the server has promised, which a refusal tells. */
static double promised_bytes(kvl_node *node)
{
	static const char before[] = "its data has ";
	kvl_key *key;
	char *unit;

	CHECK_FAILS(
		kvl_declare(node, INT_KEY("vast", UINT64_C(1) << 43, .mode = KVL_MODE_ASYNC), &key),
		-ENOMEM, before);

	double number = strtod(strstr(kvl_error(), before) + strlen(before), &unit);

	CHECK(unit[1] == 'M');
	return number * MiB;
}

struct survivor {
	kvl_node *node;
	kvl_key *table;
};

/* A write frees what is no longer promised, even one that changes nothing. */
static bool has_room_only_for_its_rows(void *subject)
{
	const struct survivor *survivor = subject;

	CHECK_OK(kvl_delete_rows(survivor->table, &(uint64_t){UINT64_MAX}, 1, NULL));
	return promised_bytes(survivor->node) < 2 * PUSH_BYTES;
}

static void push_or_outlive(struct process *self)
{
	kvl_node *node = self->node;
	kvl_key *table = declare(
		node, INT_KEY("t", ROW_BYTES, .flags = KVL_KEY_TABLE, .mode = KVL_MODE_ASYNC));
	struct survivor survivor = {node, table};
	uint64_t rows;

	if (self->rank == 1) {
		CHECK_OK(kvl_submit(node,
				    &KVL_OP(.key = table, .src = alloc_ints(node, PUSH_BYTES, 1),
					    .bytes = PUSH_BYTES),
				    1, NULL));
		job_post(self->job, "pushed");
		job_await(self->job, "never", 1);
	}
	job_await(self->job, "pushed", 1);
	CHECK(!has_room_only_for_its_rows(&survivor));
	job_post(self->job, "seen");
	job_await_condition(self->job, has_room_only_for_its_rows, &survivor,
			    "the credit to be given back");
	CHECK_OK(kvl_count_rows(table, &rows));
	CHECK_EQ(rows, PUSH_BYTES / ROW_BYTES);
}

TEST_ON(ON_HOST, the_unused_credit_of_a_lost_worker_is_given_back)
{
	struct job *job =
		job_start(JOB(.workers = 2, .servers = 1, .options = "lanes=1 max_workers=2",
			      .body = push_or_outlive));

	job_await(job, "seen", 1);
	process_kill(job_process(job, KVL_ROLE_WORKER, 1));
	job_finish(job);
}
