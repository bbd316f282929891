/* Each op runs twice: on host memory, and with buffers on the device. The bits must be the same. */
#include "gpu.h"

#define MAX_BYTES (5 * PART_BYTES)
#define ROOM (MAX_BYTES + 256)
enum { WORKERS = 3, ROW_WIDTH = 24, MAX_ROWS = 20000 };

/* src is in the first half of the memory, and dst in the second unless the op is in place. */
struct twins {
	kvl_node *node;
	uint64_t common, own; /* random states: every worker's, and this one's */
	cu_stream streams[2];
	char *device, *host, *expected, *read;
};

static struct twins open_twins(struct process *self)
{
	gpu_start();

	struct twins twins = {.node = self->node,
			      .common = test_seed(),
			      .own = test_seed() * WORKERS + self->rank,
			      .streams = {NULL, gpu_stream()},
			      .device = gpu_alloc(2 * ROOM),
			      .host = malloc(6 * ROOM)};

	CHECK(twins.host);
	twins.expected = twins.host + 2 * ROOM;
	twins.read = twins.expected + 2 * ROOM;
	return twins;
}

/* Whole floats, of any order of magnitude up to `most`, and often near that. */
static size_t random_bytes(uint64_t *random, size_t most)
{
	uint64_t bits = next_random(random);

	most = max_u64(most / sizeof(float) >> (bits % 2 ? 0 : bits / 2 % 20), 1);
	return (most - next_random(random) % (most / 2 + 1)) * sizeof(float);
}

static void fill_floats(char *start, size_t bytes, uint64_t *random)
{
	uint32_t bits = (uint32_t)next_random(random);

	for (size_t i = 0; i < bytes / sizeof(bits); i++) {
		bits = bits * 1664525 + 1013904223;
		((uint32_t *)start)[i] = (bits & 0x83ffffff) | 0x3c000000;
	}
}

struct places {
	size_t src, dst;  /* offsets in the memory */
	size_t span;      /* of each half, that the op may use */
	bool is_in_place; /* so both are in one kind of memory */
	uint64_t on_device;
};

/* Gives all three copies of the memory the same new contents, and chooses where the buffers are. */
static struct places prepare(struct twins *twins, size_t span, bool may_be_in_place)
{
	static const uint64_t choices[] = {KVL_ON_DEVICE, KVL_ON_DEVICE, KVL_SRC_ON_DEVICE,
					   KVL_DST_ON_DEVICE, 0};
	uint64_t bits = next_random(&twins->own);
	struct places places = {.src = bits % 16 * sizeof(float),
				.span = span + 128,
				.is_in_place = may_be_in_place && bits >> 8 & 1};

	places.dst = places.is_in_place ? places.src : ROOM + (bits >> 4) % 16 * sizeof(float);
	places.on_device =
		places.is_in_place ? KVL_ON_DEVICE : choices[(bits >> 16) % ARRAY_SIZE(choices)];
	for (size_t half = 0; half < 2 * ROOM; half += ROOM) {
		fill_floats(twins->host + half, places.span, &twins->own);
		memcpy(twins->expected + half, twins->host + half, places.span);
		gpu_write(twins->device + half, twins->host + half, places.span);
	}
	return places;
}

static char *base_of(const struct twins *twins, const struct places *places, uint64_t flag)
{
	return places->on_device & flag ? twins->device : twins->host;
}

static void run_on_device(struct twins *twins, const struct places *places, struct kvl_op op)
{
	op.on_device = places->on_device;
	op.stream = twins->streams[next_random(&twins->own) % 2];
	CHECK_OK(submit(twins->node, op));
	for (size_t half = 0; half < 2 * ROOM; half += ROOM) {
		bool is_on_device = op.on_device & (half ? KVL_DST_ON_DEVICE : KVL_SRC_ON_DEVICE);

		if (is_on_device)
			gpu_read(twins->read, twins->device + half, places->span);
		check_bytes(__FILE__, __LINE__,
			    formatted("kind %#x, on_device %#" PRIx64, op.kind, op.on_device),
			    is_on_device ? twins->read : twins->host + half, twins->expected + half,
			    places->span);
	}
}

/* `keys` are the host's and the device's, or NULL for an op on a group. */
static void run_twice(struct twins *twins, const struct places *places, struct kvl_op op,
		      kvl_key *const *keys)
{
	op.key = keys ? keys[0] : NULL;
	op.src = twins->expected + places->src;
	op.dst = twins->expected + places->dst;
	CHECK_OK(submit(twins->node, op));
	op.key = keys ? keys[1] : NULL;
	op.src = base_of(twins, places, KVL_SRC_ON_DEVICE) + places->src;
	op.dst = base_of(twins, places, KVL_DST_ON_DEVICE) + places->dst;
	run_on_device(twins, places, op);
}

/* ---- Keys ----------------------------------------------------------------------------------- */

static void declare_twins(kvl_node *node, struct kvl_key_spec spec, kvl_key **keys)
{
	static int count;

	for (int i = 0; i < 2; i++) {
		spec.name = formatted("%d of worker %d", count++,
				      spec.mode == KVL_MODE_ASYNC ? kvl_rank(node) : 0);
		keys[i] = declare(node, &spec);
		CHECK_OK(kvl_set_updater(
			keys[i], KVL_UPDATER(.kind = KVL_UPDATE_ADAM, .learning_rate = 0.1), NULL));
	}
}

static void check_steps(kvl_key *const *keys)
{
	uint64_t steps[2];

	for (int i = 0; i < 2; i++)
		CHECK_OK(kvl_get_steps(keys[i], &steps[i]));
	CHECK_EQ(steps[1], steps[0]);
	CHECK(steps[0] > 0);
}

static void exercise_key(struct twins *twins, const struct kvl_key_spec *spec)
{
	const struct kvl_op ops[] = {
		KVL_OP(.kind = KVL_OP_SET_ONCE),
		KVL_OP(.kind = KVL_OP_PUSHPULL),
		KVL_OP(.kind = KVL_OP_PUSH),
		KVL_OP(.kind = KVL_OP_PULL),
		KVL_OP(.kind = KVL_OP_SET),
		KVL_OP(.kind = KVL_OP_SET, .flags = KVL_OP_STATE0),
		KVL_OP(.kind = KVL_OP_PUSHPULL),
		KVL_OP(.kind = KVL_OP_PULL, .flags = KVL_OP_STATE0),
		KVL_OP(.kind = KVL_OP_BROADCAST),
		KVL_OP(.kind = KVL_OP_PULL),
	};
	size_t whole = spec->count * sizeof(float);
	bool is_sync = spec->mode != KVL_MODE_ASYNC;
	kvl_key *keys[2];

	declare_twins(twins->node, *spec, keys);
	for (size_t i = 0; i < ARRAY_SIZE(ops); i++) {
		struct kvl_op op = ops[i];
		bool is_set = op.kind == KVL_OP_SET || op.kind == KVL_OP_SET_ONCE;

		op.root = (int)(next_random(&twins->common) % WORKERS);
		op.bytes = i < 2 || spec->compression ? whole : random_bytes(&twins->common, whole);
		op.offset = next_random(&twins->common) % (whole - op.bytes + 1) / 4 * 4;

		struct places places = prepare(twins, op.bytes, true);

		if (is_sync ? !is_set || op.root == kvl_rank(twins->node)
			    : op.kind != KVL_OP_BROADCAST)
			run_twice(twins, &places, op, keys);
		CHECK_OK(kvl_barrier(twins->node));
	}
	check_steps(keys);
}

static void exercise_keys(struct process *self)
{
	struct twins twins = open_twins(self);
	size_t count = MAX_BYTES / sizeof(float);

	exercise_key(&twins, KVL_KEY(.count = count - 1));
	exercise_key(&twins, KVL_KEY(.count = 100));
	exercise_key(&twins, KVL_KEY(.count = count / 2, .mode = KVL_MODE_ASYNC));
	exercise_key(&twins, KVL_KEY(.count = count / 4,
				     .compression = test_seed() % 2 ? KVL_COMPRESS_2BIT
								    : KVL_COMPRESS_BF16));
	free(twins.host);
}

GPU_TEST(ops_on_values_give_the_hosts_bits_and_steps)
{
	run_job(JOB(.workers = WORKERS, .servers = 1, .options = "lanes=2", .body = exercise_keys));
}

static void broadcast_from_dst(struct process *self)
{
	gpu_start();

	int32_t *host = alloc_ints(self->node, 64, 2), *device = gpu_ints(64, self->rank + 1);
	struct kvl_op op = KVL_OP(.kind = KVL_OP_BROADCAST, .dst = device, .bytes = 64,
				  .key = declare(self->node, INT_KEY("key", 64)),
				  .on_device = KVL_DST_ON_DEVICE);

	CHECK_OK(submit(self->node, op));
	CHECK_GPU_INTS(device, 64, 1);
	op.dst = host;
	op.on_device = KVL_SRC_ON_DEVICE;
	CHECK_OK(submit(self->node, op));
}

GPU_TEST(a_broadcasts_root_sends_dst_from_where_dst_is)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = broadcast_from_dst));
}

static void exercise_tables(struct process *self)
{
	static const uint32_t kinds[] = {KVL_OP_PUSH, KVL_OP_PUSHPULL, KVL_OP_PULL, KVL_OP_SET,
					 KVL_OP_PULL};
	static uint64_t ids[MAX_ROWS];
	struct twins twins = open_twins(self);
	kvl_key *keys[2];

	for (int is_sync = 0; is_sync < 2; is_sync++) {
		declare_twins(self->node,
			      *KVL_KEY(.count = ROW_WIDTH, .flags = KVL_KEY_TABLE,
				       .mode = is_sync ? KVL_MODE_SYNC : KVL_MODE_ASYNC),
			      keys);
		for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
			size_t rows = random_bytes(&twins.own, MAX_ROWS * 4UL) / 4;
			size_t bytes = rows * ROW_WIDTH * sizeof(float);
			struct places places = prepare(&twins, bytes, true);

			for (size_t row = 0; row < rows; row++)
				ids[row] = next_random(&twins.own) % MAX_ROWS;
			if (!is_sync || kinds[i] != KVL_OP_SET || !self->rank)
				run_twice(&twins, &places,
					  KVL_OP(.kind = kinds[i], .ids = ids, .bytes = bytes),
					  keys);
			CHECK_OK(kvl_barrier(self->node));
		}
		check_steps(keys);
	}
	free(twins.host);
}

GPU_TEST(ops_on_rows_give_the_hosts_bits_and_steps)
{
	run_job(JOB(.workers = WORKERS, .servers = 1, .options = "lanes=2",
		    .body = exercise_tables));
}

/* ---- Groups --------------------------------------------------------------------------------- */

static void exercise_collective(struct twins *twins, kvl_group *group, uint32_t kind, size_t bytes)
{
	bool has_blocks = kind == KVL_OP_REDUCE_SCATTER || kind == KVL_OP_ALLGATHER;
	struct places places = prepare(twins, bytes * (has_blocks ? WORKERS : 1), true);
	size_t own = has_blocks && places.is_in_place ? kvl_group_rank(group) * bytes : 0;
	int root = (int)(next_random(&twins->common) % kvl_group_size(group));

	*(kind == KVL_OP_ALLGATHER ? &places.src : &places.dst) += own;
	run_twice(twins, &places,
		  KVL_OP(.kind = kind, .group = group, .bytes = bytes, .root = root), NULL);
}

static void exercise_alltoall(struct twins *twins, kvl_group *group)
{
	const size_t stride = MAX_BYTES / WORKERS / 4 * 4;
	struct places places = prepare(twins, MAX_BYTES, false);
	struct kvl_part sends[WORKERS];
	struct kvl_room receives[WORKERS];
	struct kvl_op op =
		KVL_OP(.kind = KVL_OP_ALLTOALL, .group = group, .src = sends, .dst = receives);
	int rank = kvl_group_rank(group), size = kvl_group_size(group);

	for (int pair = 0; pair < size * size; pair++) {
		size_t bytes = random_bytes(&twins->common, stride) - sizeof(float);

		if (pair / size == rank)
			sends[pair % size].bytes = bytes;
		if (pair % size == rank)
			receives[pair / size].bytes = bytes;
	}
	for (int twin = 0; twin < 2; twin++) {
		char *src = twin ? base_of(twins, &places, KVL_SRC_ON_DEVICE) : twins->expected;
		char *dst = twin ? base_of(twins, &places, KVL_DST_ON_DEVICE) : twins->expected;

		for (int i = 0; i < size; i++) {
			sends[i].data = src + places.src + i * stride;
			receives[i].data = dst + places.dst + i * stride;
		}
		if (twin)
			run_on_device(twins, &places, op);
		else
			CHECK_OK(submit(twins->node, op));
	}
}

/* Into a buffer that is longer, and whose rest must stay. */
static void exercise_message(struct twins *twins, kvl_group *group, size_t bytes)
{
	struct places places = prepare(twins, bytes + 32, false);
	int rank = kvl_group_rank(group), size = kvl_group_size(group);
	struct kvl_received received;
	struct kvl_op send = KVL_OP(.kind = KVL_OP_GROUP_SEND, .group = group, .bytes = bytes,
				    .peer = (rank + 1) % size, .src = twins->expected + places.src);
	kvl_request sends[2] = {start(twins->node, send)};

	send.src = base_of(twins, &places, KVL_SRC_ON_DEVICE) + places.src;
	send.on_device = places.on_device;
	sends[1] = start(twins->node, send);
	run_twice(twins, &places,
		  KVL_OP(.kind = KVL_OP_GROUP_RECEIVE, .group = group, .bytes = bytes + 32,
			 .peer = (rank + size - 1) % size, .received = &received),
		  NULL);
	CHECK_EQ(received.bytes, bytes);
	for (int i = 0; i < 2; i++)
		CHECK_OK(kvl_wait(twins->node, sends[i], -1));
}

static void exercise_groups(struct process *self)
{
	struct twins twins = open_twins(self);
	kvl_group *groups[2] = {open_world(self->node)};

	CHECK_OK(kvl_group_open(self->node, "alone", &self->rank, 1, &groups[1]));
	for (int i = 0; i < 3; i++) {
		kvl_group *group = groups[i == 2];
		size_t most = MAX_BYTES / WORKERS / 4 * 4;
		size_t bytes = i == 1 ? random_bytes(&twins.common, PART_BYTES) : most;

		exercise_collective(&twins, group, KVL_OP_ALLREDUCE, WORKERS * bytes);
		for (uint32_t kind = KVL_OP_REDUCE_SCATTER; kind < KVL_OP_ALLTOALL; kind++)
			exercise_collective(&twins, group, kind, bytes);
		exercise_alltoall(&twins, group);
		exercise_message(&twins, group, bytes);
	}
	free(twins.host);
}

GPU_TEST(ops_on_groups_give_the_hosts_bits)
{
	run_job(JOB(.workers = WORKERS, .options = "lanes=1", .body = exercise_groups));
}
