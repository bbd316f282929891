/* The arithmetic, through whole jobs: every type and updater, and the order of a sum. */
#include <fenv.h>
#include <unistd.h>

#include "support.h"

static void exchange_every_type(struct process *self, uint32_t mode, size_t count)
{
	int owner = mode == KVL_MODE_ASYNC ? self->rank : -1;

	for (uint32_t dtype = KVL_F32; dtype <= KVL_U8; dtype++) {
		for (unsigned variant = 0; variant < 4; variant++) {
			struct model model = model_open(
				self->node,
				KVL_KEY(.name = formatted("%s, variant %u, of %d",
							  dtype_name(dtype), variant, owner),
					.count = count, .dtype = dtype, .mode = mode,
					.reduce = variant & 1 ? KVL_REDUCE_MEAN : KVL_REDUCE_SUM,
					.update =
						variant & 2 ? KVL_UPDATE_ADD : KVL_UPDATE_ASSIGN));

			model_exchange(&model,
				       EXCHANGE(.seed = 1, .bytes = 37 * dtype_size(dtype)));
			model_exchange(&model, EXCHANGE(.seed = 2));
			model_pull(&model, PLAIN);
			model_close(&model);
		}
	}
}

static void exchange_sync_types(struct process *self)
{
	exchange_every_type(self, KVL_MODE_SYNC, 9001);
}

TEST(sync_keys_of_every_type_reducer_and_updater)
{
	run_job(JOB(.workers = 3, .servers = 2, .body = exchange_sync_types));
}

static void exchange_async_types(struct process *self)
{
	exchange_every_type(self, KVL_MODE_ASYNC, 9001);
}

TEST(async_keys_of_every_type_reducer_and_updater)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = exchange_async_types));
}

#define SWEEP_END (16 * MiB)

static void sweep_sizes(struct process *self)
{
	for (size_t bytes = sizeof(float); bytes <= SWEEP_END; bytes *= 2) {
		struct model model =
			model_open(self->node, KVL_KEY(.name = formatted("%zu", bytes),
						       .count = bytes / sizeof(float)));

		model_exchange(&model, EXCHANGE(.seed = bytes));
		model_close(&model);
	}
}

TEST(sums_from_4_bytes_to_16_mib_are_in_rank_order)
{
	const int workers = 3;
	uint64_t before = has_device_counters() ? device_counter("sent_pkts") : 0;

	run_job(JOB(.workers = workers, .servers = 2, .body = sweep_sizes));
	if (!has_device_counters())
		return;

	uint64_t packets = device_counter("sent_pkts") - before;
	size_t moved = (2 * SWEEP_END - sizeof(float)) * 2 * workers;
	size_t mtu = device_limits().mtu, full_packets = moved / mtu;

	note("%zu bytes fill %zu packets of %zu; the device sent %" PRIu64, moved, full_packets,
	     mtu, packets);
	/* The rest are requests, records and acknowledgements. */
	CHECK_BETWEEN(packets, full_packets, full_packets * 1.25);
}

/* In f32, 1e8 + 1 is 1e8: the sum is 1 only if the large numbers meet first. */
static void push_cancelling_numbers(struct process *self)
{
	static const float numbers[3][3] = {{1e8F, 1e8F, 1}, {1, -1e8F, 1e8F}, {-1e8F, 1, -1e8F}};
	static const float expected[3] = {0, 1, 0};
	kvl_key *key = declare(self->node, KVL_KEY(.name = "cancelling", .count = 3));
	uint64_t state = (uint64_t)self->rank;

	for (int round = 0; round < 100; round++) {
		float sum[3] = {-1, -1, -1};

		usleep(next_random(&state) % 2000);
		CHECK_OK(kvl_pushpull(key, numbers[self->rank], sum, sizeof(sum), NULL));
		check_bytes(__FILE__, __LINE__, "cancelling", sum, expected, sizeof(sum));
	}
}

TEST(the_order_of_arrival_does_not_change_a_sum)
{
	run_job(JOB(.workers = 3, .servers = 1, .body = push_cancelling_numbers));
}

static double reduce_half(kvl_node *node, uint32_t reduce, double number)
{
	kvl_key *key = declare(node, KVL_KEY(.name = formatted("half %u", reduce), .count = 1,
					     .dtype = KVL_F16, .reduce = reduce));
	uint16_t half = (uint16_t)encode_float(KVL_F16, number);

	CHECK_OK(kvl_pushpull(key, &half, &half, sizeof(half), NULL));
	return decode_float(KVL_F16, half);
}

static void push_halves(struct process *self)
{
	CHECK(reduce_half(self->node, KVL_REDUCE_SUM, self->rank ? 0x1p-11 : 1) == 1.00390625);
	CHECK(reduce_half(self->node, KVL_REDUCE_MEAN, 60000) == 60000);
}

TEST(halves_are_summed_in_f32_and_rounded_once)
{
	run_job(JOB(.workers = 8, .servers = 1, .body = push_halves));
}

static void exchange_in_a_crowd(struct process *self)
{
	static const uint32_t dtypes[] = {KVL_F32, KVL_F16, KVL_I8, KVL_I64};

	for (size_t i = 0; i < ARRAY_SIZE(dtypes); i++) {
		/* With the smallest pool this is several chunks, which the carry makes shorter. */
		struct model model = model_open(
			self->node, KVL_KEY(.name = dtype_name(dtypes[i]), .dtype = dtypes[i],
					    .count = BULK_BYTES / dtype_size(dtypes[i]) + 1,
					    .reduce = i ? KVL_REDUCE_MEAN : KVL_REDUCE_SUM,
					    .update = i % 2 ? KVL_UPDATE_ADD : KVL_UPDATE_ASSIGN));

		model_exchange(&model, EXCHANGE(.seed = 1, .bytes = 200));
		model_exchange(&model, EXCHANGE(.seed = 2, .bytes = 8000, .src = PLAIN));
		model_exchange(&model, EXCHANGE(.seed = 3, .in_place = true));
		model_exchange(&model, EXCHANGE(.seed = 4, .src = self->rank % MEMORY_KINDS,
						.dst = self->rank / 4 % MEMORY_KINDS));
		model_close(&model);
	}
}

/* A pass takes 8 inputs and gives 9 outputs, so 17 need a first, a middle and a last. */
TEST(more_workers_than_one_pass_takes)
{
	run_job(JOB(.workers = 17, .servers = 1, .options = "pool_bytes=1M",
		    .body = exchange_in_a_crowd));
}

enum { SHARERS = 9, SHARED_KEYS = 24, LONGEST_SHARE = 8200 };

/*
 * A slot has 16 KiB here, and none of these is inline. A mean of bytes has the widest carry, and
 * with all the keys in flight, one that overran its slot would spoil a neighbour.
 */
static void exchange_parts_of_a_slot(struct process *self)
{
	static const size_t sizes[] = {1024, 1025, 1364, 1792, 2048, 2049, 4096, LONGEST_SHARE};
	static uint8_t values[SHARED_KEYS][LONGEST_SHARE];
	struct kvl_op ops[SHARED_KEYS];

	for (size_t key = 0; key < SHARED_KEYS; key++) {
		size_t bytes = sizes[key % ARRAY_SIZE(sizes)];

		for (size_t i = 0; i < bytes; i++)
			values[key][i] = (uint8_t)(key + i % 101 + 2 * (size_t)self->rank);
		ops[key] =
			KVL_OP(.kind = KVL_OP_PUSHPULL, .src = values[key], .dst = values[key],
			       .bytes = bytes,
			       .key = declare(self->node,
					      KVL_KEY(.name = formatted("%zu", key), .count = bytes,
						      .dtype = KVL_U8, .reduce = KVL_REDUCE_MEAN)));
	}
	CHECK_OK(kvl_submit(self->node, ops, SHARED_KEYS, NULL));
	for (size_t key = 0; key < SHARED_KEYS; key++)
		for (size_t i = 0; i < ops[key].bytes; i++)
			CHECK_EQ(values[key][i], key + i % 101 + SHARERS - 1);
}

TEST(small_inputs_and_their_carry_share_slots)
{
	run_job(JOB(.workers = SHARERS, .servers = 1,
		    .options = "lanes=1 pool_bytes=1M ring_bytes=4K",
		    .body = exchange_parts_of_a_slot));
}

static void round_upwards(struct process *self)
{
	(void)self;
	CHECK_OK(fesetround(FE_UPWARD));
}

static void exchange_floats(struct process *self)
{
	struct model model = model_open(self->node, KVL_KEY(.name = "floats", .count = 1000));

	model_exchange(&model, EXCHANGE(.seed = 1));
	model_close(&model);
}

TEST(a_servers_rounding_mode_does_not_reach_its_lanes)
{
	struct job *job = job_create(JOB(.workers = 2, .servers = 1, .body = exchange_floats));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .before_open = round_upwards));
	job_spawn(job, PROCESS(.rank = 0));
	job_spawn(job, PROCESS(.rank = 1));
	job_finish(job);
}
