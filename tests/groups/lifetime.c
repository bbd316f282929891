/* Opening and closing groups, and the arguments of their calls. */
#include <limits.h>
#include <malloc.h>
#include <sys/wait.h>

#include "../chaos/usage.h"
#include "groups.h"

static void reopen_one_name(struct process *self)
{
	static const char *const lists[] = {"012", "21", "102", "02", "01"};

	for (uint64_t step = 0; step < 200; step++) {
		const char *list = lists[step % ARRAY_SIZE(lists)];

		if (!strchr(list, '0' + self->rank))
			continue;

		kvl_group *group = open_group(self, "again", list);
		struct call call = random_call(step, (int)strlen(list), 256 * KIB);

		if (step % 7) /* some are never used */
			exercise(group, &call);
		CHECK_OK(kvl_group_close(group));
	}
}

TEST_ON(ON_HOST, a_name_can_be_opened_again_with_other_members)
{
	run_job(JOB(.workers = 3, .body = reopen_one_name));
}

/* Each has a name of its own, and every third ends badly, with a message that nobody took. */
static void use_groups_briefly(struct process *self, int first, int count)
{
	for (int i = first; i < first + count; i++) {
		kvl_group *group = open_group(self, formatted("brief %d", i), NULL);

		if (i % 3 == 0)
			CHECK_OK(kvl_group_send(group, &i, sizeof(i), (self->rank + 1) % 3, 0,
						NULL));
		exercise(group, CALL(.count = i % 16 ? FEW : MANY));
		if (i % 3 == 0) {
			CHECK_OK(kvl_barrier(self->node));
			CHECK_OK(kvl_group_abort(group, "enough"));
		}
		CHECK_OK(kvl_group_close(group));
	}
	CHECK_OK(kvl_barrier(self->node));
}

static long heap_bytes(void)
{
	struct mallinfo2 heap = mallinfo2();

	return (long)(heap.uordblks + heap.hblkhd);
}

static void watch_what_is_held(struct process *self)
{
	enum { WARM_UP = 300, GROUPS = 1500, SLACK = 32 * GROUPS };

	use_groups_briefly(self, 0, WARM_UP);

	int descriptors = usage_of(self).descriptors;
	long bytes = heap_bytes();

	use_groups_briefly(self, WARM_UP, GROUPS);
	CHECK_EQ(usage_of(self).descriptors, descriptors);
	CHECK_BETWEEN(heap_bytes(), 0, bytes + SLACK);
	CHECK_OK(kvl_barrier(self->node));
}

TEST_ON(ON_HOST, groups_that_come_and_go_leave_no_memory_or_descriptor)
{
	run_job(JOB(.workers = 3, .servers = 1, .body = watch_what_is_held));
}

static void open_one_name_twice(struct process *self)
{
	if (self->rank) /* opening waits for nobody */
		job_await(self->job, "opened", 1);

	kvl_group *groups[] = {open_group(self, "twin", NULL), open_group(self, "twin", NULL)};
	struct exercise all[2];
	kvl_request requests[2];

	for (int turn = 0; turn < 2; turn++) {
		int i = turn ^ self->rank;

		exercise_open(&all[i], groups[i], CALL(.count = FEW, .seed = (uint64_t)i));
		CHECK_OK(exercise_start(&all[i], &requests[i]));
	}
	job_post(self->job, "opened");
	for (int i = 0; i < 2; i++) {
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
		exercise_check(&all[i]);
		exercise_close(&all[i]);
	}
}

TEST_ON(ON_HOST, groups_of_one_name_pair_up_in_the_order_opened)
{
	run_job(JOB(.workers = 2, .body = open_one_name_twice));
}

/* Worker 2 is stopped, so the first group lacks a link that the second doesn't need. */
static void open_a_slow_twin_first(struct process *self)
{
	job_post(self->job, "started");
	job_await(self->job, "stopped", 1);

	kvl_group *all = open_group(self, "twin", NULL);
	kvl_group *pair = self->rank < 2 ? open_group(self, "twin", "01") : NULL;

	if (pair) {
		exercise(open_group(self, "unrelated", "01"), CALL(.count = FEW));
		job_post(self->job, "linked");
		exercise(pair, CALL(.count = FEW));
	}
	exercise(all, CALL(.count = FEW));
}

TEST_ON(ON_HOST, a_group_that_has_its_links_first_does_not_overtake_its_namesake)
{
	struct job *job = job_start(JOB(.workers = 3, .body = open_a_slow_twin_first));

	job_await(job, "started", 3);
	process_stop(job_process(job, KVL_ROLE_WORKER, 2));
	job_post(job, "stopped");
	job_await(job, "linked", 2);
	process_continue(job_process(job, KVL_ROLE_WORKER, 2));
	job_finish(job);
}

/* Each leaves as soon as it can, while the others may not have looked at their links yet. */
static void leave_after_one_call(struct process *self)
{
	const struct call *call = self->argument;
	kvl_group *group = open_group(self, "all", NULL);
	struct exercise one;

	exercise_open(&one, group, call);
	CHECK_OK(exercise_start(&one, NULL));
	if (call->seed % 2)
		CHECK_OK(kvl_group_close(group));
	CHECK_OK(kvl_close(self->node));
	self->node = NULL;
	exercise_check(&one);
	exercise_close(&one);
}

TEST(a_member_may_leave_right_after_its_last_call)
{
	for (uint32_t i = 0; i < scaled(24, 2); i++)
		run_job(JOB(.workers = 3, .body = leave_after_one_call,
			    .options = i % 4 == 3 ? "ring_bytes=4K" : NULL,
			    .argument = CALL(.kind = KVL_OP_ALLREDUCE + (i + 1) % 6, .root = 1,
					     .count = i / 6 % 2 ? FEW : 4 * MANY, .seed = i / 12)));
}

static void receive_from_one_who_left(struct process *self)
{
	kvl_group *group = open_group(self, "pair", NULL);
	kvl_request request;
	int number = 42;

	if (self->rank) {
		CHECK_OK(kvl_group_send(group, &number, sizeof(number), 0, 0, &request));

		int status = kvl_wait(self->node, request, 1000);

		if (status == -EAGAIN) { /* it may wait for its receive */
			job_post(self->job, "sent");
			status = kvl_wait(self->node, request, -1);
		}
		CHECK_OK(status);
		CHECK_OK(kvl_close(self->node));
		self->node = NULL;
		job_post(self->job, "sent");
		return;
	}
	number = 0;
	job_await(self->job, "sent", 1);
	usleep(50000);
	CHECK_OK(kvl_group_receive(group, &number, sizeof(number), 1, 0, NULL, NULL));
	CHECK_EQ(number, 42);
	CHECK_FAILS(kvl_group_receive(group, &number, sizeof(number), 1, 0, NULL, NULL), -ENOTCONN,
		    "worker 1");
}

TEST(a_send_that_is_complete_outlives_its_sender)
{
	run_job(JOB(.workers = 2, .body = receive_from_one_who_left));
}

enum departure {
	CLOSES_GROUP,
	CLOSES_NODE,
	CLOSES_GROUP_AT_ONCE,
	CLOSES_NODE_AT_ONCE,
	NEVER_OPENS
};

static void depart(struct process *self, enum departure departure)
{
	kvl_group *group = departure == NEVER_OPENS ? NULL : open_group(self, "all", NULL);

	if (departure <= CLOSES_NODE) {
		exercise(group, CALL(.count = FEW));
		job_await(self->job, "waiting", 2);
	}
	if (departure == CLOSES_GROUP || departure == CLOSES_GROUP_AT_ONCE) {
		CHECK_OK(kvl_group_close(group));
		job_await(self->job, "told", 2);
	}
}

static void miss_worker_2(struct process *self)
{
	const enum departure *departure = self->argument;

	if (self->rank == 2) {
		depart(self, *departure);
		return;
	}

	kvl_group *group = open_group(self, "all", NULL);
	struct exercise one;
	kvl_request request;
	int number = 0;

	if (*departure <= CLOSES_NODE)
		exercise(group, CALL(.count = FEW));
	exercise_open(&one, group, CALL(.count = MANY));

	int status = exercise_start(&one, &request);

	job_post(self->job, "waiting");
	CHECK_FAILS(status ? status : kvl_wait(self->node, request, -1), -ENOTCONN, "worker 2");
	CHECK_FAILS(kvl_group_barrier(group, NULL), -ENOTCONN, "worker 2");
	CHECK_FAILS(kvl_group_receive(group, &number, sizeof(number), 2, 0, NULL, NULL), -ENOTCONN,
		    "worker 2");
	CHECK_FAILS(kvl_group_send(group, one.memory, one.bytes, 2, 0, NULL), -ENOTCONN,
		    "worker 2");
	exercise_close(&one);
	job_post(self->job, "told");

	/* Calls that don't need worker 2 go on. */
	if (self->rank)
		CHECK_OK(kvl_group_send(group, &self->rank, sizeof(int), 0, 0, NULL));
	else
		CHECK_OK(kvl_group_receive(group, &number, sizeof(int), KVL_ANY_MEMBER, 0, NULL,
					   NULL));
	CHECK_EQ(number, !self->rank);
	exercise(open_group(self, "rest", "01"), CALL(.count = MANY));
}

TEST(calls_that_need_a_member_who_has_closed_fail_by_name)
{
	for (enum departure departure = CLOSES_GROUP; departure <= NEVER_OPENS;
	     departure += scaled(1, 3))
		run_job(JOB(.workers = 3, .body = miss_worker_2, .argument = &departure));
}

/* The first leaves, the second follows when it notices, and worker 0 looks only after that. */
static void follow_the_first_to_leave(struct process *self)
{
	const int *first = self->argument;
	kvl_group *group = open_group(self, "all", NULL);

	CHECK_OK(kvl_group_barrier(group, NULL));
	CHECK_OK(kvl_barrier(self->node));
	if (!self->rank) {
		job_await(self->job, "closed", 2);
		CHECK_FAILS(kvl_group_barrier(group, NULL), -ENOTCONN,
			    formatted("worker %d", *first));
	} else if (self->rank != *first) {
		CHECK_EQ(kvl_group_receive(group, NULL, 0, *first, 0, NULL, NULL), -ENOTCONN);
	}
	CHECK_OK(kvl_group_close(group));
	job_post(self->job, "closed");
	job_await(self->job, "closed", 3);
}

TEST_ON(ON_HOST, the_member_that_closed_first_is_named_and_not_one_that_followed_it)
{
	for (int first = 1; first <= 2; first++)
		run_job(JOB(.workers = 3, .body = follow_the_first_to_leave, .argument = &first));
}

static void listen_to_nobody(struct process *self)
{
	kvl_group *group = open_group(self, "all", NULL);
	int number;

	CHECK_OK(kvl_group_barrier(group, NULL));
	if (!self->rank)
		CHECK_EQ(kvl_group_receive(group, &number, sizeof(number), KVL_ANY_MEMBER, 0, NULL,
					   NULL),
			 -ENOTCONN);
}

TEST_ON(ON_HOST, a_receive_from_any_member_fails_once_all_others_have_closed)
{
	run_job(JOB(.workers = 3, .body = listen_to_nobody));
}

static void free_what_is_in_use(struct process *self)
{
	kvl_group *group = open_group(self, "pair", NULL);
	struct exercise all[KVL_OP_ALLTOALL - KVL_OP_ALLREDUCE + 1];
	kvl_request requests[ARRAY_SIZE(all)], receive;
	uint32_t *words = alloc_words(self, MIB, 1);

	if (self->rank)
		job_await(self->job, "refused", 1);
	for (uint32_t i = 0; i < ARRAY_SIZE(all); i++) {
		exercise_open(&all[i], group,
			      CALL(.kind = KVL_OP_ALLREDUCE + i, .count = MANY, .seed = 1,
				   .allocator = self->node));
		CHECK_OK(exercise_start(&all[i], &requests[i]));
		if (!self->rank)
			CHECK_EQ(kvl_free(self->node, all[i].memory), -EBUSY);
	}
	if (self->rank) {
		CHECK_OK(kvl_group_send(group, words, MIB, 0, 0, &receive));
	} else {
		CHECK_OK(kvl_group_receive(group, words, MIB, 1, 0, NULL, &receive));
		CHECK_EQ(kvl_free(self->node, words), -EBUSY);
		CHECK_FAILS(kvl_group_close(group), -EBUSY, "pending");
		job_post(self->job, "refused");
	}
	for (uint32_t i = 0; i < ARRAY_SIZE(all); i++) {
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
		exercise_check(&all[i]);
		exercise_close(&all[i]);
	}
	CHECK_OK(kvl_wait(self->node, receive, -1));
	CHECK_OK(kvl_free(self->node, words));
	CHECK_OK(kvl_group_close(group));
}

TEST_ON(ON_HOST, a_buffer_or_a_group_that_is_in_use_is_not_freed)
{
	run_job(JOB(.workers = 2, .body = free_what_is_in_use));
}

static void quit_with_a_call_pending(struct process *self)
{
	kvl_group *group = open_group(self, "pair", NULL);
	kvl_request request;

	CHECK_OK(kvl_group_barrier(group, NULL));
	job_post(self->job, "met");
	job_await(self->job, "met", 2);
	if (!self->rank) {
		CHECK_FAILS(kvl_group_receive(group, NULL, 0, 1, 0, NULL, NULL), -ECONNRESET,
			    "closed with 1 op pending");
		CHECK_FAILS(kvl_group_barrier(group, NULL), -ECONNRESET, "worker 1");
		CHECK_OK(kvl_group_close(group));
		CHECK_FAILS(kvl_group_open(self->node, "late", NULL, 0, &group), -ECONNRESET,
			    "worker 1");
		return;
	}
	CHECK_OK(kvl_group_barrier(group, &request));
	CHECK_FAILS(kvl_close(self->node), -EBUSY, "wait for every request first");
	self->node = NULL;
}

TEST_ON(ON_HOST, closing_a_node_with_a_collective_pending_fails_the_job)
{
	run_job(JOB(.workers = 2, .body = quit_with_a_call_pending));
}

static void fork_and_close_twice(struct process *self)
{
	kvl_group *group = open_group(self, "pair", NULL);
	int ending;

	exercise(group, CALL(.count = FEW));

	pid_t child = fork();

	if (!child)
		_exit(kvl_group_barrier(group, NULL) != -EPERM ||
		      kvl_group_abort(group, NULL) != -EPERM || kvl_group_close(group) != -EPERM);
	CHECK_EQ(waitpid(child, &ending, 0), child);
	CHECK_EQ(ending, 0);
	exercise(group, CALL(.count = MANY));
	CHECK_OK(kvl_group_close(group));
	CHECK_FAILS(kvl_group_barrier(group, NULL), -EINVAL, "closed");
	CHECK_FAILS(kvl_group_close(group), -EINVAL, "closed");
}

TEST_ON(ON_SHM, a_forked_child_and_a_closed_group_get_errors)
{
	run_job(JOB(.workers = 2, .body = fork_and_close_twice));
}

static void exercise_all_workers(struct process *self)
{
	exercise_each_kind(open_group(self, "all", NULL), CALL(.count = MANY));
}

TEST_ON(ON_SHM, an_observer_can_be_in_a_group)
{
	struct job *job = job_create(JOB(.workers = 3, .body = exercise_all_workers));

	for (int rank = 0; rank < 3; rank++)
		job_spawn(job, PROCESS(.rank = rank, .options = rank == 1 ? "observer=on" : NULL));
	job_finish(job);
}

/* With a message, which an earlier failure can't have left behind. */
#define REFUSED(call)                                                                              \
	(CHECK_FAILS(kvl_wait(node, 12345, 0), -EINVAL, "request"), CHECK_EQ(call, -EINVAL),       \
	 CHECK(*kvl_error() && !strstr(kvl_error(), "12345")))

static void open_badly(kvl_node *node)
{
	char long_name[257] = "";
	kvl_group *group;

	memset(long_name, 'x', sizeof(long_name) - 1);
	CHECK_EQ(kvl_group_open(NULL, "g", NULL, 0, &group), -EINVAL);
	REFUSED(kvl_group_open(node, "g", NULL, 0, NULL));
	REFUSED(kvl_group_open(node, NULL, NULL, 0, &group));
	REFUSED(kvl_group_open(node, "", NULL, 0, &group));
	REFUSED(kvl_group_open(node, "a\nb", NULL, 0, &group));
	REFUSED(kvl_group_open(node, long_name, NULL, 0, &group));
	REFUSED(kvl_group_open(node, "g", (int[]){0}, 0, &group));
	REFUSED(kvl_group_open(node, "g", (int[]){1}, 1, &group));
	REFUSED(kvl_group_open(node, "g", (int[]){0, 0}, 2, &group));
	REFUSED(kvl_group_open(node, "g", (int[]){0, 2}, 2, &group));
	REFUSED(kvl_group_open(node, "g", (int[]){0, -1}, 2, &group));
	CHECK_OK(kvl_group_close(NULL));
	REFUSED(kvl_group_rank(NULL));
	REFUSED(kvl_group_size(NULL));
	REFUSED(kvl_group_abort(NULL, NULL));
	REFUSED(kvl_group_set_timeout(NULL, 1));
	REFUSED(kvl_group_barrier(NULL, NULL));
	CHECK(!kvl_group_transport(NULL, 0));
}

static void reduce_badly(kvl_node *node, kvl_group *group)
{
	const uint32_t f32 = KVL_F32, sum = KVL_REDUCE_SUM;
	float a[8] = {0}, b[8] = {0};

	REFUSED(kvl_allreduce(NULL, a, b, 4, f32, sum, NULL));
	REFUSED(kvl_allreduce(group, NULL, b, 4, f32, sum, NULL));
	REFUSED(kvl_allreduce(group, a, NULL, 4, f32, sum, NULL));
	REFUSED(kvl_allreduce(group, a, a + 1, 4, f32, sum, NULL));
	REFUSED(kvl_allreduce(group, a, b, 4, sum, f32, NULL));
	REFUSED(kvl_allreduce(group, a, b, 4, KVL_U8 + 1, sum, NULL));
	REFUSED(kvl_allreduce(group, a, b, 4, f32, KVL_REDUCE_XOR + 1, NULL));
	REFUSED(kvl_allreduce(group, a, b, 4, f32, KVL_REDUCE_XOR, NULL));
	REFUSED(kvl_allreduce(group, a, a, SIZE_MAX, f32, sum, NULL));
	REFUSED(kvl_allreduce(group, a, a, SIZE_MAX / 4 + 2, f32, sum,
			      NULL));                                    /* wraps to 4 bytes */
	REFUSED(kvl_reduce_scatter(group, a, a + 4, 4, f32, sum, NULL)); /* member 1's block */
	REFUSED(kvl_reduce_scatter(group, a, a, SIZE_MAX / 2 + 1, KVL_U8, sum, NULL));
	REFUSED(kvl_allgather(group, a + 4, a, 4, f32, NULL));
	REFUSED(kvl_allgather(group, a, a, SIZE_MAX / 2 + 1, KVL_U8, NULL));
	REFUSED(kvl_group_broadcast(group, NULL, 4, f32, 0, NULL));
	REFUSED(kvl_group_broadcast(group, a, 4, f32, 2, NULL));
	REFUSED(kvl_group_broadcast(group, a, 4, f32, -1, NULL));
	REFUSED(kvl_submit(
		node,
		&KVL_OP(.kind = KVL_OP_ALLREDUCE, .group = group, .src = a, .dst = b, .bytes = 6),
		1, NULL));

	/* The first isn't started either. */
	const struct kvl_op ops[] = {KVL_OP(.kind = KVL_OP_GROUP_BARRIER, .group = group),
				     KVL_OP(.kind = KVL_OP_GROUP_BARRIER)};

	REFUSED(kvl_submit(node, ops, 2, NULL));
}

static void send_badly(kvl_node *node, kvl_group *group)
{
	char a[8] = "", b[8] = "";
	const struct kvl_part sends[] = {{a, 4}, {a + 4, 4}};
	const struct kvl_room receives[] = {{b, 4}, {b + 4, 4}};

	REFUSED(kvl_alltoall(group, NULL, receives, NULL));
	REFUSED(kvl_alltoall(group, sends, NULL, NULL));
	REFUSED(kvl_alltoall(group, (struct kvl_part[]){{a, 4}, {NULL, 4}}, receives, NULL));
	REFUSED(kvl_alltoall(group, sends, (struct kvl_room[]){{b, 4}, {NULL, 4}}, NULL));
	REFUSED(kvl_alltoall(group, sends, (struct kvl_room[]){{b, 4}, {b + 3, 4}}, NULL));
	REFUSED(kvl_alltoall(group, sends, (struct kvl_room[]){{b, 4}, {a + 4, 4}}, NULL));
	REFUSED(kvl_alltoall(group, sends, (struct kvl_room[]){{b, 3}, {b + 4, 4}}, NULL));
	REFUSED(kvl_group_send(group, NULL, 4, 1, 0, NULL));
	REFUSED(kvl_group_send(group, a, 4, 2, 0, NULL));
	REFUSED(kvl_group_send(group, a, 4, KVL_ANY_MEMBER, 0, NULL));
	REFUSED(kvl_group_send(group, a, SIZE_MAX, 1, 0, NULL));
	REFUSED(kvl_group_receive(group, NULL, 4, 1, 0, NULL, NULL));
	REFUSED(kvl_group_receive(group, b, 4, 2, 0, NULL, NULL));
	REFUSED(kvl_group_receive(group, b, 4, INT_MIN, 0, NULL, NULL));
	REFUSED(kvl_group_set_timeout(group, -2));
	CHECK(!kvl_group_transport(group, 2));
	CHECK(!kvl_group_transport(group, -1));
}

/* Only worker 0 errs, so the last calls pair up only if none of its mistakes counted as one. */
static void make_mistakes(struct process *self)
{
	if (!self->rank)
		open_badly(self->node);

	kvl_group *group = open_group(self, "g", NULL);

	if (!self->rank) {
		reduce_badly(self->node, group);
		send_badly(self->node, group);
	}
	CHECK_OK(kvl_group_set_timeout(group, INT64_MAX));
	exercise_each_kind(group, CALL(.count = FEW));
}

static void open_on_a_server(struct process *self)
{
	kvl_group *group;

	CHECK_FAILS(kvl_group_open(self->node, "g", NULL, 0, &group), -EPERM, "worker");
}

TEST_ON(ON_SHM, bad_arguments_are_refused_and_count_as_no_call)
{
	struct job *job = job_create(JOB(.workers = 2, .servers = 1, .body = make_mistakes));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .body = open_on_a_server));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .body = open_on_a_server));
	job_spawn(job, PROCESS(.rank = 0));
	job_spawn(job, PROCESS(.rank = 1));
	job_finish(job);
}
