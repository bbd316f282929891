/* Members that differ on a call or on the list all get an error that shows how. */
#include "groups.h"

/* One member makes the odd call. Each word must be in every member's message. */
static const struct dispute {
	struct call usual, odd;
	const char *words[2];
} disputes[] = {
	{{.count = 7}, {.count = 9}, {"of 7 f32", "of 9 f32"}},
	{{.count = 7}, {.count = 0}, {"of 7 f32", "of 0 f32"}},
	{{.count = 7}, {.count = MANY}, {"of 7 f32", "of 75001 f32"}},
	{{.count = MANY}, {.count = 7}, {"of 7 f32", "of 75001 f32"}},
	{{.count = MANY}, {.count = MANY + 1}, {"of 75001 f32", "of 75002 f32"}},
	{{.count = 7}, {.count = 7, .dtype = KVL_I32}, {"f32", "i32"}},
	{{.count = MANY}, {.count = 2 * MANY, .dtype = KVL_BF16}, {"f32", "bf16"}},
	{{.count = 7}, {.count = 7, .reduce = KVL_REDUCE_MEAN}, {"sum", "mean"}},
	{{.count = MANY}, {.count = MANY, .reduce = KVL_REDUCE_MAX}, {"sum", "max"}},
	{{.count = 7},
	 {.kind = KVL_OP_REDUCE_SCATTER, .count = 7},
	 {"all-reduce", "reduce-scatter"}},
	{{.count = MANY}, {.kind = KVL_OP_ALLGATHER, .count = MANY}, {"all-reduce", "all-gather"}},
	{{.kind = KVL_OP_GROUP_BARRIER}, {.count = 0}, {"barrier", "all-reduce"}},
	{{.kind = KVL_OP_ALLTOALL, .count = MANY},
	 {.kind = KVL_OP_GROUP_BARRIER},
	 {"all-to-all", "barrier"}},
	{{.kind = KVL_OP_ALLGATHER, .count = 7},
	 {.kind = KVL_OP_ALLGATHER, .count = 8},
	 {"of 7 f32", "of 8 f32"}},
	{{.kind = KVL_OP_GROUP_BROADCAST, .count = 7},
	 {.kind = KVL_OP_GROUP_BROADCAST, .count = 7, .root = 1},
	 {"from rank 0", "from rank 1"}},
	{{.kind = KVL_OP_GROUP_BROADCAST, .count = MANY},
	 {.kind = KVL_OP_GROUP_BROADCAST, .count = MANY, .root = 1},
	 {"from rank 0", "from rank 1"}},
};

/* The calls before and after the dispute are in flight with it. */
static void have_dispute(struct process *self, kvl_group *group, const struct dispute *dispute,
			 int outsider)
{
	struct call call = self->rank == outsider ? dispute->odd : dispute->usual;
	struct exercise all[3];
	kvl_request requests[3];

	call.in_place = outsider % 2;
	exercise_open(&all[0], group, CALL(.count = MANY, .seed = 1));
	exercise_open(&all[1], group, &call);
	exercise_open(&all[2], group, CALL(.count = outsider ? FEW : MANY, .seed = 2));
	for (int i = 0; i < 3; i++)
		CHECK_OK(exercise_start(&all[i], &requests[i]));
	CHECK_FAILS(kvl_wait(self->node, requests[1], -1), -EINVAL, "\"quarrel\"");
	CHECK_CONTAINS(kvl_error(), dispute->words[0]);
	CHECK_CONTAINS(kvl_error(), dispute->words[1]);
	CHECK_CONTAINS(kvl_error(), formatted("worker %d", outsider));
	for (int i = 0; i < 3; i += 2) {
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
		exercise_check(&all[i]);
	}
	exercise_check_unchanged(&all[1]);
	for (int i = 0; i < 3; i++)
		exercise_close(&all[i]);
}

static void have_every_dispute(struct process *self)
{
	kvl_group *group = open_group(self, "quarrel", NULL);
	int size = kvl_group_size(group);

	for (int i = 0; i < (int)ARRAY_SIZE(disputes); i++)
		for (int turn = 0; turn < (int)scaled(size, 1); turn++)
			have_dispute(self, group, &disputes[i], (i + turn) % size);
}

TEST(members_that_disagree_all_see_both_calls_and_go_on)
{
	run_job(JOB(.workers = 3, .body = have_every_dispute));
	if (!test_is_on(ON_HOST))
		return;
	run_job(JOB(.workers = 2, .body = have_every_dispute));
	run_job(JOB(.workers = 4, .options = "ring_bytes=4K", .body = have_every_dispute));
}

/* Only two members can see the difference for themselves. */
static void mistake_a_part(struct process *self)
{
	kvl_group *group = open_group(self, "all", NULL);

	for (int i = 0; i < 2 * 6; i++) {
		int from = i % 3, to = (from + 1 + i / 3 % 2) % 3;
		size_t bytes = i / 6 ? 200000 : 200;
		char *memory = malloc(6 * bytes);
		struct kvl_part sends[3];
		struct kvl_room receives[3];

		CHECK(memory);
		memset(memory, self->rank, 6 * bytes);
		for (int member = 0; member < 3; member++) {
			sends[member] = (struct kvl_part){memory + member * bytes, bytes};
			receives[member] = (struct kvl_room){memory + (3 + member) * bytes, bytes};
		}
		if (self->rank == to)
			receives[from].bytes--;
		CHECK_FAILS(kvl_alltoall(group, sends, receives, NULL), -EINVAL, "all-to-all");
		if (self->rank == to || self->rank == from) {
			CHECK_CONTAINS(kvl_error(), formatted("%zu", bytes));
			CHECK_CONTAINS(kvl_error(), formatted("%zu", bytes - 1));
		}
		for (size_t at = 0; at < 6 * bytes; at++)
			CHECK_EQ(memory[at], self->rank);
		free(memory);
		exercise(group, CALL(.kind = KVL_OP_ALLTOALL, .count = bytes, .seed = (uint64_t)i));
	}
}

TEST_ON(ON_HOST, one_wrong_size_in_an_all_to_all_fails_it_for_all)
{
	run_job(JOB(.workers = 3, .body = mistake_a_part));
}

static void open_own_list(struct process *self)
{
	const char *const *lists = self->argument;
	kvl_group *group = open_group(self, "muddle", lists[self->rank]);
	struct exercise one;

	exercise_open(&one, group, CALL(.count = FEW));
	CHECK_FAILS(exercise_start(&one, NULL), -EINVAL, "\"muddle\"");
	exercise_check_unchanged(&one);
	exercise_close(&one);
	CHECK_EQ(kvl_group_barrier(group, NULL), -EINVAL);
	exercise(open_group(self, "all", NULL), CALL(.count = FEW));
	CHECK_OK(kvl_group_close(group));
}

TEST_ON(ON_HOST, lists_that_differ_fail_the_calls_of_all)
{
	static const char *const lists[][3] = {
		{"012", "012", "021"},
		{"210", NULL, NULL},
		{"01", "012", "012"}, /* worker 0 doesn't know of worker 2 */
		{"01", "012", "12"},
	};

	for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
		run_job(JOB(.workers = 3, .body = open_own_list, .argument = lists[i]));
}
