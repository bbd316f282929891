/* Many calls, groups and threads at once, and calls that go on without their caller. */
#include <pthread.h>

#include "groups.h"

static const char *const lists[] = {"0123", "3210", "20", "130", "12", "3"};
enum { LISTS = ARRAY_SIZE(lists) };

/* NULL for the groups that this worker isn't in. Each worker opens them in an order of its own. */
static void open_own_groups(struct process *self, kvl_group *groups[LISTS])
{
	for (int turn = 0; turn < LISTS; turn++) {
		int i = (turn + self->rank) % LISTS;
		const char *place = strchr(lists[i], '0' + self->rank);

		groups[i] = place ? open_group(self, lists[i], lists[i]) : NULL;
		if (!place)
			continue;
		CHECK_EQ(kvl_group_rank(groups[i]), place - lists[i]);
		CHECK_EQ(kvl_group_size(groups[i]), strlen(lists[i]));
	}
}

/* Waits in an order of this worker's own. Those with no request are left out. */
static void finish_all(struct process *self, struct exercise *all, kvl_request *requests,
		       size_t count)
{
	for (size_t turn = 0; turn < count; turn++) {
		size_t i = self->rank % 2 ? turn : count - 1 - turn;

		if (!requests[i])
			continue;
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
		exercise_check(&all[i]);
		exercise_close(&all[i]);
	}
}

static void drive_groups_in_own_order(struct process *self)
{
	kvl_group *groups[LISTS];

	open_own_groups(self, groups);
	for (uint64_t step = 0; step < scaled(60, 8); step++) {
		struct exercise all[LISTS];
		kvl_request requests[LISTS] = {0};

		for (int turn = 0; turn < LISTS; turn++) {
			int i = (int)((turn + step * self->rank) % LISTS);
			struct call call =
				random_call(step * LISTS + i, (int)strlen(lists[i]), MIB);

			if (!groups[i])
				continue;
			exercise_open(&all[i], groups[i], &call);
			CHECK_OK(exercise_start(&all[i], &requests[i]));
		}
		finish_all(self, all, requests, LISTS);
	}
}

TEST(overlapping_groups_are_driven_in_different_orders)
{
	run_job(JOB(.workers = 4, .body = drive_groups_in_own_order));
}

/* What member 0 has issued on the first group must not block the link for the second. */
static void overtake_a_group_that_waits(struct process *self)
{
	enum { AHEAD = 300 };
	kvl_group *first = open_group(self, "first", NULL),
		  *second = open_group(self, "next", NULL);
	static struct exercise all[AHEAD];
	kvl_request requests[AHEAD];

	if (self->rank)
		exercise_each_kind(second, CALL(.count = MANY));
	for (size_t i = 0; i < AHEAD; i++) {
		exercise_open(&all[i], first, CALL(.count = i % 100 ? 4 * i : MANY, .seed = i));
		CHECK_OK(exercise_start(&all[i], &requests[i]));
	}
	if (!self->rank)
		exercise_each_kind(second, CALL(.count = MANY));
	finish_all(self, all, requests, AHEAD);
}

TEST(a_group_that_waits_holds_up_no_other)
{
	run_job(JOB(.workers = 2, .body = overtake_a_group_that_waits));
	run_job(JOB(.workers = 3, .options = "ring_bytes=4K", .body = overtake_a_group_that_waits));
}

static void *drive_one_group(void *group)
{
	for (uint64_t step = 0; step < scaled(150, 15); step++) {
		struct call call = random_call(step, kvl_group_size(group), 512 * KIB);

		exercise(group, &call);
	}
	CHECK_OK(kvl_group_close(group));
	return NULL;
}

static void give_each_group_a_thread(struct process *self)
{
	kvl_group *groups[LISTS];
	pthread_t threads[LISTS];

	open_own_groups(self, groups);
	for (int i = 0; i < LISTS; i++)
		if (groups[i])
			CHECK_OK(pthread_create(&threads[i], NULL, drive_one_group, groups[i]));
	sum_once(self);
	for (int i = 0; i < LISTS; i++)
		if (groups[i])
			CHECK_OK(pthread_join(threads[i], NULL));
}

TEST(each_group_may_have_a_thread_of_its_own)
{
	run_job(JOB(.workers = 4, .body = give_each_group_a_thread));
}

static void issue_thousands(struct process *self)
{
	size_t count = scaled(5000, 1000);
	kvl_group *group = open_group(self, "all", NULL);
	struct exercise *all = calloc(count, sizeof(*all));
	kvl_request *requests = calloc(count, sizeof(*requests));

	CHECK(all && requests);
	if (self->rank == 1) /* so that the others' calls arrive first */
		job_await(self->job, "issued", 2);
	for (size_t i = 0; i < count; i++) {
		struct call call = random_call(i, 3, i % 50 ? 8 * KIB : 512 * KIB);

		exercise_open(&all[i], group, &call);
		CHECK_OK(exercise_start(&all[i], &requests[i]));
	}
	job_post(self->job, "issued");
	finish_all(self, all, requests, count);
	free(requests);
	free(all);
}

TEST(thousands_of_collectives_are_in_flight)
{
	run_job(JOB(.workers = 3, .body = issue_thousands));
}

static void drain_queue(kvl_queue *queue, size_t count)
{
	bool seen[64] = {0};

	for (size_t i = 0; i < count; i++) {
		struct kvl_event event;

		CHECK_EQ(kvl_queue_poll(queue, &event, 1, -1), 1);
		if (event.status)
			FAIL("an op failed with %d: %s", event.status, kvl_queue_error(queue, 0));
		CHECK(event.user < count && !seen[event.user]);
		seen[event.user] = true;
	}
}

/* The members needn't issue a collective in the same way. */
static void mix_with_keys(struct process *self)
{
	enum { COLLECTIVES = 20, PUSH = COLLECTIVES, SEND, RECEIVE, BARRIER, OPS };
	kvl_group *group = open_group(self, "all", NULL);
	kvl_key *key = declare_words(self, "key", 256 * KIB, KVL_MODE_SYNC);
	kvl_queue *queue;

	CHECK_OK(kvl_queue_open(self->node, &queue));
	for (uint64_t step = 0; step < scaled(10, 2); step++) {
		uint32_t *words = alloc_words(self, 256 * KIB, (uint32_t)self->rank + 1);
		struct exercise all[COLLECTIVES];
		struct kvl_op ops[OPS];
		int left = -1;

		for (size_t i = 0; i < COLLECTIVES; i++) {
			struct call call = random_call(step * COLLECTIVES + i, 3, 256 * KIB);

			exercise_open(&all[i], group, &call);
			ops[i] = all[i].op;
		}
		ops[PUSH] = KVL_OP(.kind = KVL_OP_PUSHPULL, .key = key, .src = words, .dst = words,
				   .bytes = 256 * KIB);
		ops[SEND] = KVL_OP(.kind = KVL_OP_GROUP_SEND, .group = group, .src = &self->rank,
				   .bytes = sizeof(int), .peer = (self->rank + 1) % 3);
		ops[RECEIVE] = KVL_OP(.kind = KVL_OP_GROUP_RECEIVE, .group = group, .dst = &left,
				      .bytes = sizeof(int), .peer = KVL_ANY_MEMBER);
		ops[BARRIER] = KVL_OP(.kind = KVL_OP_BARRIER);
		for (size_t i = 0; i < OPS; i++)
			ops[i].user = i;
		if ((step + self->rank) % 2) {
			CHECK_OK(kvl_submit(self->node, ops, OPS, NULL));
		} else {
			CHECK_OK(kvl_queue_submit(queue, ops, OPS));
			drain_queue(queue, OPS);
		}
		for (size_t i = 0; i < COLLECTIVES; i++) {
			exercise_check(&all[i]);
			exercise_close(&all[i]);
		}
		check_words(words, 256 * KIB, step_of_sum(self));
		CHECK_EQ(left, (self->rank + 2) % 3);
		CHECK_OK(kvl_free(self->node, words));
	}
	CHECK_OK(kvl_queue_close(queue));
}

TEST(batches_and_queues_mix_collectives_with_ops_on_keys)
{
	run_job(JOB(.workers = 3, .servers = 1, .body = mix_with_keys));
}

/* Member 0's call can end only if member 1 sums its share, and member 1 makes no call meanwhile. */
static void leave_it_to_the_library(struct process *self)
{
	kvl_group *group = open_group(self, "all", NULL);

	for (uint32_t kind = KVL_OP_ALLREDUCE; kind <= KVL_OP_GROUP_BARRIER; kind++) {
		struct exercise one;
		kvl_request request;

		exercise_open(&one, group, CALL(.kind = kind, .count = 8 * MANY, .root = 1));
		CHECK_OK(exercise_start(&one, self->rank ? &request : NULL));
		if (self->rank) {
			job_await(self->job, "done", (int)(kind - KVL_OP_ALLREDUCE) + 1);
			CHECK_OK(kvl_wait(self->node, request, -1));
		} else {
			job_post(self->job, "done");
		}
		exercise_check(&one);
		exercise_close(&one);
	}
}

TEST(the_progress_thread_goes_on_with_a_call_while_its_caller_is_away)
{
	run_job(JOB(.workers = 2, .body = leave_it_to_the_library));
}

static void submit_and_look_up(struct process *self)
{
	float value = 1;
	struct kvl_op op = KVL_OP(.kind = KVL_OP_ALLREDUCE, .group = open_group(self, "all", NULL),
				  .src = &value, .dst = &value, .bytes = sizeof(value) - 1);
	kvl_request request = 1;

	CHECK_FAILS(kvl_submit_and_wait(self->node, &op, 1, &request, -1), -EINVAL, "3 bytes");
	CHECK_EQ(request, 0);
	op.bytes++;
	CHECK_FAILS(kvl_submit_and_wait(self->node, &op, 1, NULL, -1), -EINVAL, "request");
	CHECK_FAILS(kvl_submit_and_wait(self->node, &op, 1, &request, -2), -EINVAL, "timeout");
	if (self->rank) {
		CHECK_EQ(kvl_submit_and_wait(self->node, &op, 1, &request, 1), -EAGAIN);
		job_post(self->job, "timed out");
		job_await(self->job, "done", 1); /* the op goes on meanwhile */
		CHECK_OK(kvl_wait(self->node, request, -1));
	} else {
		job_await(self->job, "timed out", 1);
		CHECK_OK(kvl_submit_and_wait(self->node, &op, 1, &request, -1));
		job_post(self->job, "done");
	}
	CHECK(value == 2);
	CHECK_EQ(kvl_wait(self->node, request, 0), -EINVAL);
	CHECK_OK(kvl_submit_and_wait(self->node, &KVL_OP(.kind = KVL_OP_BARRIER), 1, &request, -1));
}

TEST(submitting_and_waiting_in_one_call_may_time_out)
{
	run_job(JOB(.workers = 2, .body = submit_and_look_up));
}

/* A call that has returned owes the others nothing, so its caller may stay away for long. */
static void go_away_after_each_call(struct process *self)
{
	kvl_group *group = open_group(self, "all", NULL);

	for (int step = 0; step < (int)scaled(60, 12); step++) {
		struct call call = random_call((uint64_t)step, 3, MIB);

		exercise(group, &call);
		job_post(self->job, "returned");
		job_await(self->job, "returned", 3 * (step + 1));
	}
}

TEST(a_member_whose_call_has_returned_holds_nobody_up)
{
	run_job(JOB(.workers = 3, .body = go_away_after_each_call));
	run_job(JOB(.workers = 3, .options = "ring_bytes=4K", .body = go_away_after_each_call));
}

static void arrive_last(struct process *self)
{
	kvl_group *group = open_group(self, "all", NULL);

	CHECK_OK(kvl_group_barrier(group, NULL));
	for (uint32_t kind = KVL_OP_ALLREDUCE; kind <= KVL_OP_GROUP_BARRIER; kind++) {
		struct exercise one;
		kvl_request request;

		exercise_open(&one, group, CALL(.kind = kind, .count = FEW));
		if (self->rank == 2)
			job_await(self->job, "waited", 2 * (int)(kind - KVL_OP_ALLREDUCE + 1));
		CHECK_OK(exercise_start(&one, &request));
		if (self->rank != 2) {
			CHECK_EQ(kvl_wait(self->node, request, 20), -EAGAIN);
			job_post(self->job, "waited");
		}
		CHECK_OK(kvl_wait(self->node, request, -1));
		exercise_check(&one);
		exercise_close(&one);
	}
}

TEST_ON(ON_HOST, every_collective_waits_for_every_member)
{
	run_job(JOB(.workers = 3, .body = arrive_last));
}
