/* Objects whose parts are on a device. */
#include "gpu.h"

/* Each int has its place, so that bytes which land elsewhere show. */
static void fill_places(int32_t *ints, size_t bytes, int32_t first)
{
	for (size_t i = 0; i < bytes / sizeof(*ints); i++)
		ints[i] = first + (int32_t)i;
}

static void put_and_get(kvl_node *node, size_t bytes, int32_t first)
{
	enum { HEAD = 24 };
	int32_t *expected = malloc(bytes), *got = calloc(1, bytes);
	char *src = gpu_alloc(bytes), *dst = gpu_alloc(bytes);
	size_t cut = bytes / 3 + 1;
	const struct kvl_part parts[] = {
		{expected, HEAD}, {src + HEAD, cut - HEAD}, {src + cut, bytes - cut}};
	const struct kvl_room rooms[] = {{dst, bytes - HEAD}, {(char *)got + bytes - HEAD, HEAD}};
	size_t length = 0;

	CHECK(expected && got);
	fill_places(expected, bytes, first);
	gpu_write(src, expected, bytes);
	CHECK_OK(submit(node,
			ON_GPU(.kind = KVL_OP_PUT, .name = "x", .src = parts, .part_count = 3)));
	CHECK_OK(submit(node, ON_GPU(.kind = KVL_OP_GET, .name = "x", .dst = (void *)rooms,
				     .part_count = 2, .length = &length)));
	CHECK_EQ(length, bytes);
	gpu_read(got, dst, bytes - HEAD);
	CHECK(memcmp(got, expected, bytes) == 0);

	CHECK_OK(
		submit(node, ON_GPU(.kind = KVL_OP_GET, .name = "x", .flags = KVL_OP_RANGE,
				    .offset = cut, .dst = dst, .bytes = bytes, .length = &length)));
	CHECK_EQ(length, bytes - cut);
	gpu_read(got, dst, length);
	CHECK(memcmp(got, (char *)expected + cut, length) == 0);
	CHECK_EQ(submit(node, ON_GPU(.kind = KVL_OP_GET, .name = "x", .dst = dst, .bytes = cut)),
		 -ERANGE);
	free(expected);
	free(got);
}

static void put_and_get_each_size(struct process *self)
{
	gpu_start();
	put_and_get(self->node, 200, 1);
	put_and_get(self->node, 3 * PART_BYTES + 4, 2);
	put_and_get(self->node, 37 * PART_BYTES + 8, 3); /* more than all the slots hold */
}

GPU_TEST(an_object_goes_from_and_to_a_device_and_the_host_at_once)
{
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=3",
		    .body = put_and_get_each_size));
}

static void use_a_busy_stream(struct process *self)
{
	gpu_start();

	const size_t bytes = 3 * PART_BYTES;
	cu_stream stream = gpu_stream();
	void *ints = gpu_ints(bytes, 1);
	struct kvl_op op = ON_GPU(.kind = KVL_OP_PUT, .name = "x", .src = ints, .bytes = bytes,
				  .stream = stream);
	kvl_object *object;

	CHECK_OK(submit(self->node, op));
	gate_shut(self->job, stream);
	gpu_fill(ints, bytes, 2, stream);

	kvl_request put = start(self->node, op);

	CHECK_EQ(kvl_wait(self->node, put, 20), -EAGAIN);
	gate_open(self->job);
	CHECK_OK(kvl_wait(self->node, put, -1));
	CHECK_OK(kvl_object_open(self->node, "x", &object, NULL, NULL));
	gpu_fill(ints, bytes, 3, stream);
	CHECK_OK(submit(self->node, ON_GPU(.kind = KVL_OP_OBJECT_READ, .object = object,
					   .dst = ints, .bytes = bytes, .stream = stream)));
	CHECK_GPU_INTS(ints, bytes, 2);
	CHECK_FAILS(submit(self->node, ON_GPU(.kind = KVL_OP_STAT, .name = "x")), -EINVAL,
		    "on_device must be 0");
}

GPU_TEST(an_object_is_copied_after_the_work_on_its_stream)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = use_a_busy_stream));
}

static void lose_the_server(struct process *self)
{
	gpu_start();

	struct kvl_op op = ON_GPU(.kind = KVL_OP_PUT, .name = "x", .src = gpu_ints(PART_BYTES, 1),
				  .bytes = PART_BYTES, .stream = gpu_stream());

	CHECK_OK(submit(self->node, op));
	gate_shut(self->job, op.stream);

	kvl_request put = start(self->node, op);

	job_post(self->job, "started");
	CHECK(kvl_wait(self->node, put, -1) < 0);
	CHECK_CONTAINS(kvl_error(), "put of object \"x\": server 0");
	gate_open(self->job);
}

GPU_TEST(a_put_behind_a_busy_stream_ends_with_its_job)
{
	struct job *job = job_start(
		JOB(.workers = 1, .servers = 1, .body = lose_the_server, .end_status = ANY_ERROR));

	job_await(job, "started", 1);
	process_kill(job_process(job, KVL_ROLE_SERVER, 0));
	job_finish(job);
}
