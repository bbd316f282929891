/* Sizes and ranges at the points where a value changes its way: inline limits, chunks, stripes. */
#include "support.h"

static void exchange_around(struct process *self, size_t threshold, uint32_t mode)
{
	for (size_t count = threshold / sizeof(float) - 1; count <= threshold / sizeof(float) + 1;
	     count++) {
		int owner = mode == KVL_MODE_ASYNC ? self->rank : -1;
		struct model model =
			model_open(self->node, KVL_KEY(.name = formatted("%zu of %d", count, owner),
						       .count = count, .mode = mode));

		model_exchange(&model, EXCHANGE(.seed = 1));
		model_pull(&model, ALLOCATED);
		model_exchange(&model, EXCHANGE(.seed = 2, .src = PLAIN, .dst = PLAIN));
		model_close(&model);
	}
}

static void exchange_around_thresholds(struct process *self)
{
	for (const size_t *threshold = self->argument; *threshold; threshold++) {
		exchange_around(self, *threshold, KVL_MODE_SYNC);
		exchange_around(self, *threshold, KVL_MODE_ASYNC);
	}
}

TEST(sizes_around_the_inline_limits_a_chunk_and_a_stripe)
{
	static const size_t thresholds[] = {256,      4 * KiB,   8 * KiB,   16 * KiB, 32 * KiB,
					    64 * KiB, 128 * KiB, 512 * KiB, 1 * MiB,  0};

	run_job(JOB(.workers = 2, .servers = 2, .body = exchange_around_thresholds,
		    .argument = thresholds));
}

TEST(sizes_around_the_limits_of_the_smallest_ring_and_pool)
{
	static const size_t thresholds[] = {896, 1 * KiB, 4 * KiB, 16 * KiB, 0};

	run_job(JOB(.workers = 2, .servers = 1, .options = "ring_bytes=4K pool_bytes=1M",
		    .body = exchange_around_thresholds, .argument = thresholds));
}

static void exchange_ranges(struct process *self)
{
	const size_t stripe = 256 * KiB;
	const struct exchange ranges[] = {
		{.offset = 0, .bytes = 4},
		{.offset = 4 * stripe - 4, .bytes = 4},
		{.offset = stripe - 4, .bytes = 4},
		{.offset = stripe, .bytes = 4},
		{.offset = stripe - 4, .bytes = 8},
		{.offset = stripe, .bytes = stripe},
		{.offset = stripe - 4, .bytes = stripe + 8},
		{.offset = 2 * stripe - 100, .bytes = BULK_BYTES + 100},
		{.offset = 12, .bytes = 4 * stripe - 40},
	};
	struct model model = model_open(
		self->node, KVL_KEY(.name = "ranges", .count = 4 * stripe / sizeof(int32_t),
				    .dtype = KVL_I32, .update = KVL_UPDATE_ADD));

	for (size_t i = 0; i < ARRAY_SIZE(ranges); i++) {
		struct exchange exchange = ranges[i];
		struct buffer dst = buffer_open(self->node, ALLOCATED, exchange.bytes);

		exchange.seed = i;
		exchange.src = exchange.dst = (i + (size_t)self->rank) % MEMORY_KINDS;
		model_exchange(&model, &exchange);
		run_op(self->node, KVL_OP(.kind = KVL_OP_PULL, .key = model.key, .dst = dst.data,
					  .offset = exchange.offset, .bytes = exchange.bytes));
		CHECK_VALUE(&model, exchange.offset, dst.data, exchange.bytes);
		buffer_close(&dst);
	}
	model_pull(&model, ALLOCATED);
	model_close(&model);
}

TEST(ranges_cross_the_stripes_of_four_servers)
{
	run_job(JOB(.workers = 2, .servers = 4, .body = exchange_ranges));
}

TEST(ranges_cross_the_stripes_of_two_lanes_on_each_of_two_servers)
{
	run_job(JOB(.workers = 2, .servers = 2, .options = "lanes=2", .body = exchange_ranges));
}

TEST(ranges_cross_the_lanes_of_a_joint_job)
{
	run_job(JOB(.workers = 3, .options = "lanes=4", .body = exchange_ranges));
}

TEST(ranges_cross_the_lanes_of_a_process_alone)
{
	run_job(JOB(.workers = 1, .body = exchange_ranges,
		    .options =
			    "-role -rank -scheduler -workers -servers -transport -token lanes=4"));
}

static void exchange_odd_parts(struct process *self)
{
	for (uint32_t dtype = KVL_F32; dtype <= KVL_U8; dtype++) {
		size_t size = dtype_size(dtype), count = BULK_BYTES / size + 1;
		struct model one =
			model_open(self->node, KVL_KEY(.name = formatted("one %u", dtype),
						       .count = 1, .dtype = dtype));
		struct model odd =
			model_open(self->node, KVL_KEY(.name = formatted("odd %u", dtype),
						       .count = count + 8, .dtype = dtype));

		model_exchange(&one, EXCHANGE(.seed = 1));
		model_exchange(&odd,
			       EXCHANGE(.seed = 2, .offset = 3 * size, .bytes = count * size));
		model_exchange(&odd, EXCHANGE(.seed = 3, .offset = 5 * size, .bytes = 7 * size));
		model_pull(&odd, ALLOCATED);
		model_close(&one);
		model_close(&odd);
	}
}

TEST(one_element_and_odd_lengths_at_odd_offsets)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = exchange_odd_parts));
}

static void exchange_around_a_message(struct process *self)
{
	size_t limit = *(const size_t *)self->argument;
	const size_t sizes[] = {limit - 1, limit, limit + 4, 3 * limit};

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		struct model model =
			model_open(self->node, KVL_KEY(.name = formatted("%zu", sizes[i]),
						       .count = sizes[i], .dtype = KVL_U8));
		struct buffer buffer = buffer_open(self->node, REGISTERED, sizes[i]);

		/* The sum of one input is that input. */
		model_input(&model, &(struct pushes){.seed = i, .bytes = sizes[i]}, 0, model.value);
		memcpy(buffer.data, model.value, sizes[i]);
		CHECK_OK(kvl_push(model.key, buffer.data, sizes[i], NULL));
		buffer_close(&buffer);
		model_pull(&model, ALLOCATED);
		model_close(&model);
	}
}

TEST(values_around_the_devices_largest_message)
{
	size_t limit = test_is_on(ON_RDMA) ? device_limits().max_message : 8 * MiB;

	if (limit > 256 * MiB)
		SKIP("the device's largest message would take too much memory");
	note("around %zu bytes", limit);
	run_job(JOB(.workers = 1, .servers = 1, .body = exchange_around_a_message,
		    .argument = &limit));
}
