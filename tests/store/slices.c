/* A lane serves its other keys in the middle of a large op on a table. */
#include "store.h"

#include <stdatomic.h>
#include <unistd.h>

enum { ROWS = 1 << 18 };

/* Until the other key has been served it goes ever slower, so a lane that never turns away fails.
 */
static void dawdle(void *context, const struct kvl_update_call *call)
{
	struct process *server = context;
	atomic_int *updated = server->job->shared;
	int before = (*updated)++;

	*(float *)call->value += *(const float *)call->sum;
	if (!before)
		job_post(server->job, "begun");
	if (before % 64 == 0 && !job_count(server->job, "served"))
		usleep((useconds_t)before / 8);
}

static void register_dawdling(struct process *self)
{
	CHECK_OK(kvl_register_updater(self->node, "dawdle", 0, dawdle, self));
}

static void overtake_a_large_push(struct process *self)
{
	const uint32_t mode = *(const uint32_t *)self->argument;
	kvl_key *table = declare(self->node, KVL_KEY(.name = "table", .flags = KVL_KEY_TABLE,
						     .count = 1, .mode = mode));
	kvl_key *other = declare(self->node, KVL_KEY(.name = "other", .count = 1));
	float *rows = alloc_floats(self->node, ROWS, 2), one = 1;
	atomic_int *updated = self->job->shared;
	kvl_request large;

	CHECK_OK(kvl_set_updater(table, KVL_UPDATER(.kind = KVL_UPDATE_CUSTOM, .name = "dawdle"),
				 NULL));
	CHECK_OK(kvl_submit(self->node,
			    &KVL_OP(.key = table, .src = rows, .bytes = ROWS * sizeof(*rows)), 1,
			    &large));
	job_await(self->job, "begun", 1);
	CHECK_OK(kvl_pushpull(other, &one, &one, sizeof(one), NULL));
	CHECK(*updated < ROWS);
	job_post(self->job, "served");
	/* The table's own next op does wait. */
	CHECK_OK(kvl_pull_row_range(table, ROWS - 1, 1, &one, sizeof(one), NULL));
	CHECK_FLOATS(&one, 1, 2);
	CHECK_OK(kvl_wait(self->node, large, -1));
}

TEST_ON(ON_HOST, another_key_is_served_in_the_middle_of_a_large_push)
{
	for (uint32_t mode = KVL_MODE_SYNC; mode <= KVL_MODE_ASYNC; mode++)
		job_finish(start_with_servers(JOB(.workers = 1, .servers = 1, .options = "lanes=1",
						  .body = overtake_a_large_push, .argument = &mode),
					      PROCESS(.body = register_dawdling)));
}
