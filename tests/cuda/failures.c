/* Errors, faults, and what is left after them. */
#include <dlfcn.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "gpu.h"

#define LARGE (6 * PART_BYTES)

static bool driver_is_loaded(void)
{
	return dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
}

static void do_without_a_driver(struct process *self)
{
	int32_t word = 1;
	struct kvl_op op = KVL_OP(.kind = KVL_OP_PUSHPULL, .src = &word, .dst = &word, .bytes = 4,
				  .key = declare(self->node, INT_KEY("key", 4)));

	CHECK_OK(submit(self->node, op));
	CHECK_OK(kvl_allreduce(open_world(self->node), &word, &word, 1, KVL_I32, 0, NULL));
	CHECK(!driver_is_loaded());
	op.on_device = KVL_ON_DEVICE;

	int status = submit(self->node, op);

	if (!driver_is_loaded()) /* as it is on a host that has one */
		CHECK_FAILS(status, -ENODEV, "needs NVIDIA's driver, which can't be loaded");
	CHECK(status == -ENODEV || status == -EINVAL);
	CHECK_OK(kvl_push(op.key, &word, 4, NULL));
}

TEST(only_an_op_on_a_device_loads_the_driver_and_a_missing_one_is_named)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = do_without_a_driver));
}

static void make_mistakes(struct process *self)
{
	gpu_start();

	const size_t huge = 1UL << 40;
	kvl_node *node = self->node;
	kvl_key *key = declare(node, INT_KEY("key", 4));
	kvl_group *group = open_world(node);
	int32_t word = 0, *device = gpu_ints(4, 5);
	struct kvl_op ops[] = {ON_GPU(.key = key, .src = device, .bytes = 4),
			       ON_GPU(.key = key, .src = &word, .bytes = 4)};

	CHECK_FAILS(kvl_submit(node, ops, 2, NULL), -EINVAL,
		    "op 1: push of key \"key\": on_device is set, but");
	ops[0].on_device = 1;
	CHECK_FAILS(submit(node, ops[0]), -EINVAL, "on_device is 0x1, but must be made of");
	CHECK_FAILS(submit(node, ON_GPU(.kind = KVL_OP_GROUP_BROADCAST, .group = group,
					.dst = device, .bytes = huge)),
		    -EINVAL, "run past the memory of CUDA device 0");
	CHECK_FAILS(submit(node, ON_GPU(.kind = KVL_OP_GET_STEPS, .key = key, .dst = device)),
		    -EINVAL, "on_device must be 0");
	CHECK_FAILS(submit(node, ON_GPU(.kind = KVL_OP_BARRIER)), -EINVAL, "on_device must be 0");
	CHECK_FAILS(submit(node, ON_GPU(.kind = KVL_OP_ALLREDUCE, .group = group, .src = device,
					.dst = device, .bytes = 4, .tag = self->rank)),
		    -EINVAL, "the members disagree");
	CHECK_GPU_INTS(device, 4, 5);
	CHECK_OK(submit(node,
			ON_GPU(.kind = KVL_OP_PUSHPULL, .key = key, .dst = device, .bytes = 4)));
	CHECK_GPU_INTS(device, 4, 0);
}

GPU_TEST(bad_ops_are_named_and_change_nothing)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = make_mistakes));
}

static void name_half_of_one_buffer(struct process *self)
{
	gpu_start();

	int32_t *device = gpu_ints(4, 5);
	const struct kvl_part send = {device, 4};
	struct kvl_room receive = {device, 4};
	kvl_group *group = open_world(self->node);
	struct kvl_op ops[] = {
		KVL_OP(.kind = KVL_OP_PUSHPULL, .key = declare(self->node, INT_KEY("key", 4))),
		KVL_OP(.kind = KVL_OP_ALLREDUCE, .group = group),
		KVL_OP(.kind = KVL_OP_REDUCE_SCATTER, .group = group),
		KVL_OP(.kind = KVL_OP_ALLGATHER, .group = group),
		KVL_OP(.kind = KVL_OP_ALLTOALL, .group = group, .src = &send, .dst = &receive),
	};

	for (struct kvl_op *op = ops; op < ops + ARRAY_SIZE(ops); op++) {
		if (!op->src) {
			op->src = op->dst = device;
			op->bytes = 4;
		}
		op->on_device = KVL_SRC_ON_DEVICE;
		CHECK_FAILS(submit(self->node, *op), -EINVAL, "only src is on a device");
		op->on_device = KVL_DST_ON_DEVICE;
		CHECK_FAILS(submit(self->node, *op), -EINVAL, "only dst is on a device");
		op->on_device = KVL_ON_DEVICE;
		CHECK_OK(submit(self->node, *op));
		CHECK_GPU_INTS(device, 4, 5);
	}
}

GPU_TEST(an_op_in_place_is_refused_if_only_one_side_is_said_to_be_on_the_device)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = name_half_of_one_buffer));
}

static struct kvl_op large_sum(kvl_node *node, bool in_group)
{
	int32_t *device = gpu_ints(LARGE, 1);

	return ON_GPU(.kind = in_group ? KVL_OP_ALLREDUCE : KVL_OP_PUSHPULL,
		      .group = in_group ? open_world(node) : NULL,
		      .key = in_group ? NULL : declare(node, INT_KEY("key", LARGE)), .src = device,
		      .dst = device, .bytes = LARGE, .dtype = KVL_I32, .stream = gpu_stream());
}

static void fail_behind_a_gate(struct process *self)
{
	gpu_start();

	const struct kvl_op on_key = large_sum(self->node, false);
	struct kvl_op on_group = large_sum(self->node, true);

	on_group.stream = on_key.stream;
	CHECK_OK(submit(self->node, on_key));
	gate_shut(self->job, on_key.stream);
	CHECK_OK(kvl_group_set_timeout(on_group.group, 50));
	CHECK_FAILS(submit(self->node, on_group), -ETIMEDOUT,
		    "for the work on the CUDA stream of an all-reduce");

	kvl_request request = start(self->node, on_key);

	CHECK_OK(kvl_abort(self->node, "enough"));
	CHECK_FAILS(kvl_wait(self->node, request, -1), -ECANCELED, "enough");
	gpu_fill(on_key.dst, LARGE, 3, on_key.stream);
	gate_open(self->job);
	CHECK_OK(gpu.cuStreamSynchronize(on_key.stream));
	CHECK_OK(kvl_close(self->node));
	self->node = NULL;
	CHECK_GPU_INTS(on_key.dst, LARGE, 3);
}

GPU_TEST(a_time_out_and_an_abort_neither_wait_for_the_stream_nor_hold_it)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = fail_behind_a_gate,
		    .end_status = -ECONNRESET));
}

/* ---- With copies stalled in the middle of an op --------------------------------------------- */

static bool has_result_bytes(void *subject)
{
	(void)subject;
	return gpu_counts().bytes_to_device > 0;
}

/* The result begins to reach the device while the end of the source is still there. */
static kvl_request stall_in_the_middle(struct process *self, struct kvl_op op)
{
	CHECK_OK(gpu.cuda_stand_in_limit_copies(LARGE - PART_BYTES));

	kvl_request request = start(self->node, op);

	job_await_condition(self->job, has_result_bytes, NULL, "a part of the result");
	CHECK_EQ(kvl_wait(self->node, request, 0), -EAGAIN);
	return request;
}

static void overlap(struct process *self)
{
	gpu_start();

	const struct kvl_op op = large_sum(self->node, self->argument);
	kvl_request request = stall_in_the_middle(self, op);

	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(gpu.cuda_stand_in_limit_copies(UINT64_MAX));
	CHECK_OK(kvl_wait(self->node, request, -1));
	CHECK_GPU_INTS(op.dst, LARGE, 2);
	CHECK_EQ(gpu_counts().bytes_to_host, LARGE);
	CHECK_EQ(gpu_counts().bytes_to_device, LARGE);
}

STAND_IN_TEST(copies_transfers_and_sums_overlap_within_one_op)
{
	run_job(JOB(.workers = 2, .servers = 1, .options = "lanes=1", .body = overlap));
	run_job(JOB(.workers = 2, .body = overlap, .argument = "in a group"));
}

static void *lift_limit(void *job)
{
	job_await(job, "aborting", 1);
	CHECK_OK(gpu.cuda_stand_in_limit_copies(UINT64_MAX));
	return NULL;
}

static void abort_in_the_middle(struct process *self)
{
	gpu_start();

	const struct kvl_op op = large_sum(self->node, self->argument);
	const struct stand_in_counts before = gpu_counts();
	kvl_request request = stall_in_the_middle(self, op);
	pthread_t thread;

	CHECK_OK(pthread_create(&thread, NULL, lift_limit, self->job));
	job_post(self->job, "aborting");
	CHECK_OK(kvl_abort(self->node, "enough"));

	int status = kvl_wait(self->node, request, -1);

	CHECK(status == 0 || status == -ECANCELED);
	CHECK_EQ(gpu_counts().copies_in_flight, 0);
	CHECK_OK(pthread_join(thread, NULL));
	kvl_close(self->node);
	self->node = NULL;

	const struct stand_in_counts after = gpu_counts();

	CHECK_EQ(after.streams + after.events + after.pins + after.retains,
		 before.streams + before.events + before.pins + before.retains);
}

STAND_IN_TEST(a_failed_job_leaves_no_copy_in_flight_and_its_close_frees_all)
{
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=1", .body = abort_in_the_middle,
		    .end_status = -ECONNRESET));
}

static void be_lost_in_the_middle(struct process *self)
{
	gpu_start();

	const struct kvl_op op = large_sum(self->node, false);

	if (self->rank) {
		stall_in_the_middle(self, op);
		job_post(self->job, "stalled");
		job_await(self->job, "never", 1);
	}
	CHECK_OK(submit(self->node, op));
	CHECK_GPU_INTS(op.dst, PART_BYTES, 2);
	CHECK_GPU_INTS((char *)op.dst + LARGE - PART_BYTES, PART_BYTES, 1);
}

STAND_IN_TEST(an_elastic_round_goes_on_without_the_rest_of_a_lost_source)
{
	struct job *job =
		job_start(JOB(.workers = 2, .servers = 1, .options = "lanes=1 max_workers=3",
			      .body = be_lost_in_the_middle));

	job_await(job, "stalled", 1);
	process_kill(job_process(job, KVL_ROLE_WORKER, 1));
	job_finish(job);
}

static void have_a_fault(struct process *self)
{
	gpu_start();

	const struct kvl_op op = large_sum(self->node, false);
	const char *error =
		self->argument ? "CUDA_ERROR_DEINITIALIZED" : "CUDA_ERROR_ILLEGAL_ADDRESS";

	if (self->rank) {
		CHECK_FAILS(submit(self->node, op), -ECONNRESET, error);
		return;
	}

	kvl_request request = stall_in_the_middle(self, op);

	CHECK_OK(self->argument ? gpu.cuda_stand_in_shut_down() : gpu.cuda_stand_in_fault());
	CHECK_FAILS(kvl_wait(self->node, request, -1), -EIO, "CUDA device 0 has had a fault");
}

STAND_IN_TEST(a_fault_or_the_drivers_end_under_an_op_fails_the_job)
{
	for (int exits = 0; exits < 2; exits++)
		run_job(JOB(.workers = 2, .servers = 1, .options = "lanes=1", .body = have_a_fault,
			    .argument = exits ? "" : NULL, .end_status = -ECONNRESET));
}

/* ---- The driver's own limits ---------------------------------------------------------------- */

static void meet_limits(struct process *self)
{
	gpu_start();

	struct kvl_op op = large_sum(self->node, false);

	CHECK_OK(gpu.cuda_stand_in_limit_pinning(0));
	CHECK_FAILS(submit(self->node, op), -ENOMEM, "the CUDA driver can't pin");
	CHECK_OK(gpu.cuda_stand_in_limit_pinning(UINT64_MAX));
	CHECK_OK(submit(self->node, op));
	CHECK_OK(gpu.cuda_stand_in_fault());
	CHECK_FAILS(submit(self->node, op), -EIO, "has had a fault (CUDA_ERROR_ILLEGAL_ADDRESS)");
	CHECK_OK(kvl_pull(op.key, alloc_ints(self->node, LARGE, 0), LARGE, NULL));
}

STAND_IN_TEST(an_op_that_the_driver_refuses_does_not_fail_the_job)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = meet_limits));
}

static void use_two_devices(struct process *self)
{
	cu_context second, current;

	gpu_start();

	struct kvl_op first = large_sum(self->node, false), other = first;

	CHECK_OK(submit(self->node, first));
	CHECK_OK(gpu.cuDevicePrimaryCtxRetain(&second, 1));
	CHECK_OK(gpu.cuCtxPushCurrent_v2(second));
	other.dst = gpu_ints(LARGE, 2);
	CHECK_FAILS(submit(self->node, other), -EINVAL, "on CUDA devices 0 and 1");
	other.src = other.dst;
	CHECK_FAILS(submit(self->node, other), -EINVAL, "not one of that device's primary context");
	other.stream = NULL;
	first.kind = KVL_OP_PULL;
	CHECK_OK(kvl_submit(self->node, (struct kvl_op[]){other, first}, 2, NULL));
	CHECK_OK(gpu.cuCtxPopCurrent_v2(&current));
	CHECK(current == second);
	CHECK_GPU_INTS(first.dst, LARGE, 2);
}

STAND_IN_TEST(a_worker_may_use_two_devices_but_an_op_only_one)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = use_two_devices));
}

static void push_in_a_child(struct process *self)
{
	CHECK_FAILS(submit(self->node, ON_GPU(.key = declare(self->node, INT_KEY("key", 4)),
					      .src = self->argument, .bytes = 4)),
		    -ENODEV, "forked after its parent used CUDA");
}

static void fork_a_job(struct process *self)
{
	gpu_start();

	void *device = gpu_alloc(4);
	pid_t child = fork();
	int status;

	CHECK(child >= 0);
	if (!child) {
		self->argument = device;
		CHECK_OK(job_open_node(self->job, &self->plan, &self->node));
		push_in_a_child(self);
		_exit(kvl_close(self->node) != 0);
	}
	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK_OK(status);
}

GPU_TEST(a_worker_that_was_forked_after_cuda_started_is_told_why)
{
	struct job *job = job_create(JOB(.workers = 1, .servers = 1));

	job_spawn_services(job);
	job_spawn(job, PROCESS(.main = fork_a_job));
	job_finish(job);
}

static void repeat_ops(struct process *self)
{
	const size_t huge = 65 * MiB;

	gpu_start();

	struct kvl_op ops[] = {
		large_sum(self->node, false), large_sum(self->node, true),
		ON_GPU(.kind = KVL_OP_GROUP_BROADCAST, .dst = gpu_alloc(2 * huge), .bytes = huge)};

	ops[2].group = ops[1].group;
	CHECK_OK(kvl_submit(self->node, ops, ARRAY_SIZE(ops), NULL));

	const struct stand_in_counts warm = gpu_counts();

	CHECK_OK(kvl_submit(self->node, ops, ARRAY_SIZE(ops), NULL));
	CHECK_EQ(gpu_counts().creations, warm.creations);
	ops[2].bytes += MiB;
	CHECK_OK(submit(self->node, ops[2]));
	CHECK_EQ(gpu_counts().pinned_bytes, warm.pinned_bytes + MiB);
}

STAND_IN_TEST(a_steady_state_pins_nothing_and_a_larger_op_replaces_a_huge_region)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = repeat_ops));
}
