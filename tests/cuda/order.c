/* Ops and streams: what waits for what, and what doesn't. */
#include <ftw.h>
#include <pthread.h>

#include "gpu.h"

#define LARGE (3 * PART_BYTES)
#define SMALL 64

static void check_pending(kvl_node *node, kvl_request request)
{
	CHECK_EQ(kvl_wait(node, request, 0), -EAGAIN);
}

/* A pushpull, and an all-reduce. */
static struct kvl_op sum_op(kvl_node *node, const char *name, bool in_group, size_t bytes)
{
	struct kvl_op op = ON_GPU(.kind = in_group ? KVL_OP_ALLREDUCE : KVL_OP_PUSHPULL,
				  .bytes = bytes, .dtype = KVL_I32);

	if (in_group)
		CHECK_OK(kvl_group_open(node, name, NULL, 0, &op.group));
	else
		op.key = declare(node, INT_KEY(name, bytes));
	op.src = op.dst = gpu_ints(bytes, 0);
	return op;
}

static void sum_behind_streams(struct process *self)
{
	gpu_start();

	cu_stream streams[] = {NULL, CU_THREAD_STREAM, gpu_stream()};

	for (int i = 0; i < 4; i++) {
		struct kvl_op op =
			sum_op(self->node, formatted("%d", i), i % 2, i / 2 ? LARGE : SMALL);

		for (int turn = 0; turn < 3; turn++) {
			op.stream = streams[turn];
			gpu_fill(op.dst, op.bytes, turn + self->rank, op.stream);
			CHECK_OK(submit(self->node, op));
			CHECK_GPU_INTS(op.dst, op.bytes, 2 * turn + 1);
		}
	}
}

GPU_TEST(a_source_is_read_after_the_work_on_its_stream)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = sum_behind_streams));
}

static void pull_behind_a_writer(struct process *self)
{
	gpu_start();

	kvl_key *key = declare(self->node, INT_KEY("key", LARGE));
	int32_t *host = alloc_ints(self->node, LARGE, 7);
	const struct kvl_op pull = ON_GPU(.kind = KVL_OP_PULL, .key = key, .bytes = LARGE,
					  .dst = gpu_alloc(LARGE), .stream = gpu_stream());

	CHECK_OK(submit(self->node, pull));
	CHECK_OK(kvl_set(key, host, LARGE, NULL));
	gate_shut(self->job, pull.stream);
	gpu_fill(pull.dst, LARGE, -1, pull.stream);

	kvl_request request = start(self->node, pull);

	job_await(self->job, "opened", 1);
	CHECK_OK(kvl_wait(self->node, request, -1));
	CHECK_OK(gpu.cuStreamSynchronize(pull.stream));
	CHECK_GPU_INTS(pull.dst, LARGE, 7);
}

GPU_TEST(a_result_is_written_after_the_work_on_its_stream_and_a_stall_says_so)
{
	struct job *job = job_start(JOB(.workers = 1, .servers = 1, .options = "stall_warning=0.1",
					.body = pull_behind_a_writer));

	job_await_log(job, "for the work on the CUDA stream of a pull of key \"key\"");
	gate_open(job);
	job_post(job, "opened");
	job_finish(job);
}

static void pass_a_busy_stream(struct process *self)
{
	gpu_start();
	for (int in_group = 0; in_group < 2; in_group++) {
		struct kvl_op held = sum_op(self->node, "held", in_group, LARGE), later = held;
		struct kvl_op other = sum_op(self->node, "other", in_group, LARGE);
		const struct kvl_op warm_up[] = {held, other};

		CHECK_OK(kvl_submit(self->node, warm_up, 2, NULL));
		other.stream = gpu_stream();
		later.src = later.dst = alloc_ints(self->node, LARGE, 5);
		later.on_device = 0;
		gate_shut(self->job, NULL);
		gpu_fill(held.dst, LARGE, 1, NULL);

		kvl_request requests[] = {start(self->node, held), start(self->node, later)};

		gpu_fill(other.dst, LARGE, 2, other.stream);
		CHECK_OK(submit(self->node, other));
		check_pending(self->node, requests[0]);
		check_pending(self->node, requests[1]);
		CHECK_OK(kvl_barrier(self->node));
		if (!self->rank)
			gate_open(self->job);
		for (int i = 0; i < 2; i++)
			CHECK_OK(kvl_wait(self->node, requests[i], -1));
		CHECK_GPU_INTS(held.dst, LARGE, 2);
		CHECK_GPU_INTS(other.dst, LARGE, 4);
		CHECK_INTS(later.dst, LARGE, 10);
	}
}

GPU_TEST(a_busy_default_stream_holds_up_only_its_own_key_or_group)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = pass_a_busy_stream));
}

static void send_behind_a_gate(struct process *self)
{
	gpu_start();

	kvl_group *group = open_world(self->node);
	int32_t word = 2, *device = gpu_ints(LARGE, 0);
	struct kvl_op op = ON_GPU(.kind = self->rank ? KVL_OP_GROUP_RECEIVE : KVL_OP_GROUP_SEND,
				  .group = group, .src = device, .dst = device, .bytes = LARGE,
				  .peer = !self->rank, .stream = gpu_stream());
	kvl_request later;

	CHECK_OK(submit(self->node, op));
	if (self->rank) {
		CHECK_OK(kvl_group_receive(group, &word, sizeof(word), 0, 1, NULL, NULL));
		gate_open(self->job);
		gate_shut(self->job, op.stream); /* which is open already */
		gate_shut(self->job, op.stream);

		kvl_request first = start(self->node, op);

		CHECK_OK(kvl_group_receive(group, &word, sizeof(word), 0, 0, NULL, NULL));
		CHECK_FAILS(kvl_group_barrier(group, NULL), -ENOTCONN, "has closed the group");
		gate_open(self->job);
		CHECK_OK(kvl_wait(self->node, first, -1));
		CHECK_GPU_INTS(device, LARGE, 1);
		return;
	}
	gate_shut(self->job, op.stream);
	gpu_fill(device, LARGE, 1, op.stream);

	kvl_request first = start(self->node, op);

	CHECK_OK(kvl_group_send(group, &word, sizeof(word), 1, 0, &later));
	CHECK_OK(kvl_group_send(group, &word, sizeof(word), 1, 1, NULL));
	CHECK_OK(kvl_wait(self->node, first, -1));
	CHECK_OK(kvl_wait(self->node, later, -1));
	CHECK_OK(kvl_group_close(group));
}

GPU_TEST(sends_keep_their_order_within_a_tag_and_a_receive_outlasts_its_sender)
{
	run_job(JOB(.workers = 2, .body = send_behind_a_gate));
}

enum { KEYS = 6 };

static void push_in_own_order(struct process *self)
{
	struct kvl_op ops[KEYS];
	struct kvl_event event;
	kvl_queue *queue;

	gpu_start();
	CHECK_OK(kvl_queue_open(self->node, &queue));
	for (int i = 0; i < KEYS; i++) {
		struct kvl_op *op = &ops[self->rank ? KEYS - 1 - i : i];

		*op = sum_op(self->node, formatted("%d", i), false, 4 * PART_BYTES);
		op->priority = self->rank ? i : -i;
		op->user = (uint64_t)i;
		gpu_fill(op->dst, op->bytes, i, NULL);
	}
	CHECK_OK(kvl_queue_submit(queue, ops, KEYS));
	for (int i = 0; i < KEYS; i++) {
		CHECK_EQ(kvl_queue_poll(queue, &event, 1, -1), 1);
		CHECK_OK(event.status);
		CHECK_EQ(event.contributors, 2);
		CHECK_GPU_INTS(ops[self->rank ? KEYS - 1 - event.user : event.user].dst,
			       4 * PART_BYTES, 2 * (int32_t)event.user);
	}
	CHECK_OK(kvl_queue_close(queue));
}

GPU_TEST(workers_push_in_opposite_orders_through_the_smallest_ring_and_pool)
{
	run_job(JOB(.workers = 2, .servers = 1, .options = "lanes=1 ring_bytes=16K pool_bytes=1M",
		    .body = push_in_own_order));
}

/* The bulk's copies stall behind the 16 parts that may be in flight, so only a jump gets through.
 */
static void overtake(struct process *self)
{
	gpu_start();

	const struct kvl_op bulk = sum_op(self->node, "bulk", false, 20 * PART_BYTES);
	struct kvl_op urgent = sum_op(self->node, "urgent", false, SMALL);
	struct kvl_op marker = sum_op(self->node, "marker", false, SMALL);

	urgent.priority = 1;
	marker.kind = KVL_OP_PULL;
	CHECK_OK(gpu.cuda_stand_in_limit_copies(0));

	kvl_request requests[] = {start(self->node, bulk), start(self->node, urgent)};

	CHECK_OK(submit(self->node, marker)); /* so the stream has passed both */
	CHECK_OK(gpu.cuda_stand_in_limit_copies(16 * PART_BYTES + SMALL));
	CHECK_OK(kvl_wait(self->node, requests[1], -1));
	CHECK_OK(gpu.cuda_stand_in_limit_copies(UINT64_MAX));
	CHECK_OK(kvl_wait(self->node, requests[0], -1));
}

STAND_IN_TEST(copies_of_a_higher_priority_go_first)
{
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=1", .body = overtake));
}

static void save_between_ops(struct process *self)
{
	gpu_start();

	const struct kvl_op sum = sum_op(self->node, "key", false, LARGE);
	struct kvl_op ops[] = {sum, KVL_OP(.kind = KVL_OP_SAVE, .name = self->argument), sum};
	kvl_request request;

	ops[0].stream = gpu_stream();
	ops[2].src = ops[2].dst = gpu_ints(LARGE, 9);
	gpu_fill(sum.dst, LARGE, 4, ops[0].stream);
	CHECK_OK(kvl_submit(self->node, ops, ARRAY_SIZE(ops), &request));
	CHECK_OK(kvl_wait(self->node, request, -1));
	CHECK_GPU_INTS(ops[2].dst, LARGE, 18);
	CHECK_OK(kvl_restore(self->node, self->argument, NULL, NULL));
	ops[2].kind = KVL_OP_PULL;
	CHECK_OK(submit(self->node, ops[2]));
	CHECK_GPU_INTS(ops[2].dst, LARGE, 8);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
	(void)status, (void)type, (void)place;
	return remove(path);
}

GPU_TEST(a_checkpoint_falls_between_ops_on_the_device)
{
	char folder[] = "/tmp/kvlane-cuda-XXXXXX";

	CHECK(mkdtemp(folder));
	run_job(JOB(.workers = 2, .servers = 1, .body = save_between_ops, .argument = folder));
	CHECK_OK(nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS));
}

/* Each waits for a key that the other hasn't pushed. But worker 0's stream will push that. */
static void seem_deadlocked(struct process *self)
{
	gpu_start();

	struct kvl_op ops[] = {sum_op(self->node, "a", self->argument, SMALL),
			       sum_op(self->node, "b", false, SMALL)};

	CHECK_OK(kvl_submit(self->node, ops, 2, NULL));
	CHECK_OK(kvl_set_sole_caller(self->node, 1));
	if (self->rank) {
		CHECK_OK(submit(self->node, ops[0]));
		CHECK_OK(submit(self->node, ops[1]));
	} else {
		ops[0].stream = gpu_stream();
		gate_shut(self->job, ops[0].stream);
		CHECK_OK(kvl_submit(self->node, ops, 2, NULL));
	}
	CHECK_FAILS(submit(self->node, ops[self->rank]), -EDEADLK, "");
}

GPU_TEST(a_busy_stream_is_no_deadlock_but_a_real_one_is_proved)
{
	for (int in_group = 0; in_group < 2; in_group++) {
		struct job *job =
			job_start(JOB(.workers = 2, .servers = 1, .options = "stall_warning=1",
				      .body = seem_deadlocked, .argument = in_group ? "" : NULL,
				      .end_status = -EDEADLK));

		job_await_log(job, "for the work on the CUDA stream");
		gate_open(job);
		job_finish(job);
	}
}

/* A batch's first op may have news by the time its last is refused, and nothing then takes that. */
static void deadlock_after_refusals(struct process *self)
{
	gpu_start();

	struct kvl_op ops[64];

	ops[0] = sum_op(self->node, "key", false, LARGE);
	CHECK_OK(kvl_set_sole_caller(self->node, 1));
	if (self->rank) {
		CHECK_FAILS(submit(self->node, ops[0]), -EDEADLK, "");
		return;
	}
	ops[0].bytes = SMALL;
	for (size_t i = 1; i < ARRAY_SIZE(ops); i++)
		ops[i] = ops[0];
	ops[ARRAY_SIZE(ops) - 1].key = NULL;
	for (int i = 0; i < 100; i++)
		CHECK_FAILS(kvl_submit(self->node, ops, ARRAY_SIZE(ops), NULL), -EINVAL, "is NULL");
	CHECK_FAILS(kvl_barrier(self->node), -EDEADLK, "");
}

GPU_TEST(a_refused_batch_does_not_hide_a_later_deadlock)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = deadlock_after_refusals,
		    .end_status = -EDEADLK));
}

static void *sum_without_a_context(void *argument)
{
	const struct process *self = argument;
	cu_context context;

	CHECK_OK(submit(self->node, *(const struct kvl_op *)self->argument));
	CHECK_OK(gpu.cuCtxGetCurrent(&context));
	CHECK(!context);
	return NULL;
}

static void capture_meanwhile(struct process *self)
{
	gpu_start();

	struct kvl_op op = sum_op(self->node, "key", false, LARGE), captured = op;
	struct CUgraph_st *graph;
	pthread_t thread;

	op.stream = gpu_stream();
	captured.stream = gpu_stream();
	gpu_fill(op.dst, LARGE, 3, op.stream);
	self->argument = &op;
	CHECK_OK(gpu.cuStreamBeginCapture_v2(captured.stream, CU_CAPTURE_GLOBAL));
	CHECK_OK(pthread_create(&thread, NULL, sum_without_a_context, self));
	CHECK_OK(pthread_join(thread, NULL));
	CHECK_FAILS(submit(self->node, captured), -EINVAL, "is capturing a CUDA graph");
	CHECK_OK(gpu.cuStreamEndCapture(captured.stream, &graph));
	CHECK_OK(submit(self->node, captured));
	CHECK_GPU_INTS(op.dst, LARGE, 3);
}

GPU_TEST(a_capturing_stream_is_refused_and_no_thread_has_its_capture_or_context_disturbed)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = capture_meanwhile));
}

static void pull_beside_rounds(struct process *self)
{
	const size_t bytes = 6 * PART_BYTES;
	kvl_key *key = declare(self->node, INT_KEY("key", bytes));
	int32_t *host = alloc_ints(self->node, bytes, 0), first;

	if (!self->rank) {
		for (int32_t round = 1; !job_count(self->job, "read"); round++) {
			fill_ints(host, bytes, round);
			CHECK_OK(kvl_push(key, host, bytes, NULL));
		}
		return;
	}
	gpu_start();

	void *device = gpu_alloc(bytes);

	for (int i = 0; i < 8; i++) {
		CHECK_OK(submit(self->node, ON_GPU(.kind = KVL_OP_PULL, .key = key, .dst = device,
						   .bytes = bytes)));
		gpu_read(&first, device, sizeof(first));
		CHECK_GPU_INTS(device, bytes, first);
	}
	job_post(self->job, "read");
}

GPU_TEST(a_pull_that_is_repeated_leaves_one_round_on_the_device)
{
	struct job *job = job_create(
		JOB(.workers = 2, .servers = 1, .options = "lanes=2", .body = pull_beside_rounds));

	job_spawn_services(job);
	job_spawn(job, PROCESS(.rank = 0));
	job_spawn(job, PROCESS(.rank = 1, .options = "observer=on"));
	job_finish(job);
}
