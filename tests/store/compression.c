/* Pushes that travel as 2-bit codes or as bf16. */
#include "store.h"

#include <math.h>

enum { WORKERS = 2 };

/* A key that adds what it is sent, with every worker's residuals. */
struct lossy {
	struct process *self;
	struct kvl_key_spec spec;
	kvl_key *key;
	float *value, *residuals[WORKERS];
	uint64_t round;
};

/* In [-1, 1), with more digits than bf16 holds, and some exactly at a threshold. */
static float gradient(const struct lossy *lossy, int rank, size_t index)
{
	uint64_t state = lossy->round << 40 ^ (uint64_t)rank << 32 ^ index;
	uint64_t bits = next_random(&state);

	return bits >> 62 ? (float)(bits % 8192) / 4096 - 1 : (float)(bits % 8) / 4 - 1;
}

static float as_sent(const struct lossy *lossy, int rank, size_t index)
{
	float threshold = lossy->spec.threshold != 0 ? (float)lossy->spec.threshold : 0.5f;
	float *residual = &lossy->residuals[rank][index], given = gradient(lossy, rank, index);

	if (lossy->spec.compression == KVL_COMPRESS_BF16)
		return (float)decode_float(KVL_BF16, encode_float(KVL_BF16, given));
	*residual += given;

	float sent = fabsf(*residual) >= threshold ? copysignf(threshold, *residual) : 0;

	*residual -= sent;
	return sent;
}

/* The sums are exact, so the order of async pushes doesn't show. */
static void push_range(struct lossy *lossy, size_t first, size_t count)
{
	kvl_node *node = lossy->self->node;
	size_t bytes = count * sizeof(float);
	struct buffer src = buffer_open(node, lossy->round % MEMORY_KINDS, bytes);
	struct buffer dst = buffer_open(node, lossy->round / 2 % MEMORY_KINDS, bytes);
	struct kvl_op op = KVL_OP(.kind = KVL_OP_PUSHPULL, .key = lossy->key, .src = src.data,
				  .dst = dst.data, .offset = first * sizeof(float), .bytes = bytes);
	float *given = src.data;

	for (size_t i = 0; i < count; i++) {
		given[i] = gradient(lossy, lossy->self->rank, first + i);
		for (int rank = 0; rank < WORKERS; rank++)
			lossy->value[first + i] += as_sent(lossy, rank, first + i);
	}
	run_op(node, op);
	if (lossy->spec.mode == KVL_MODE_ASYNC) {
		CHECK_OK(kvl_barrier(node));
		op.kind = KVL_OP_PULL;
		op.src = NULL;
		run_op(node, op);
		CHECK_OK(kvl_barrier(node));
	}
	for (size_t i = 0; i < count; i++) {
		float got = ((const float *)dst.data)[i];

		if (got != lossy->value[first + i])
			FAIL("\"%s\", round %" PRIu64 ": element %zu is %.9g, not %.9g",
			     lossy->spec.name, lossy->round, first + i, got,
			     lossy->value[first + i]);
		CHECK(given[i] == gradient(lossy, lossy->self->rank, first + i));
	}
	buffer_close(&src);
	buffer_close(&dst);
	lossy->round++;
}

static void push_lossily(struct process *self, const struct kvl_key_spec *spec)
{
	size_t count = spec->count;
	struct lossy lossy = {self, *spec, .value = alloc_floats(self->node, count, 1 + 0x1p-12f)};

	lossy.spec.update = KVL_UPDATE_ADD;
	lossy.key = declare(self->node, &lossy.spec);
	for (int rank = 0; rank < WORKERS; rank++)
		lossy.residuals[rank] = alloc_floats(self->node, count, 0);
	/* Neither kind could carry this value: sets and pulls are not compressed. */
	CHECK_OK(kvl_set(lossy.key, lossy.value, count * sizeof(float), NULL));
	CHECK_OK(kvl_barrier(self->node));
	push_range(&lossy, 0, count);
	push_range(&lossy, 1, 2);
	push_range(&lossy, count / 3 | 1, count / 2);
	push_range(&lossy, count - 1, 1);
	push_range(&lossy, count / 2 - 3, 7);
	push_range(&lossy, 0, count);
}

static void compress_keys(struct process *self)
{
	uint32_t kind = *(const uint32_t *)self->argument;

	push_lossily(self, KVL_KEY(.name = "tiny", .count = 7, .compression = kind));
	push_lossily(self, KVL_KEY(.name = "small", .count = 1001, .compression = kind,
				   .mode = KVL_MODE_ASYNC,
				   .threshold = kind == KVL_COMPRESS_2BIT ? 0.25 : 0));
	push_lossily(self, KVL_KEY(.name = "bulk", .count = BULK_BYTES / 2 + 1, .compression = kind,
				   .mode = KVL_MODE_ASYNC));
	push_lossily(self, KVL_KEY(.name = "striped", .compression = kind,
				   .count = (test_is_on(ON_RDMA) ? 1 : 3) * STRIPED_FLOATS + 3));
}

TEST(two_bit_pushes_carry_their_error_over)
{
	run_job(JOB(.workers = WORKERS, .servers = 2, .body = compress_keys,
		    .argument = &(uint32_t){KVL_COMPRESS_2BIT}));
}

TEST(bf16_pushes_are_rounded_to_nearest_even)
{
	run_job(JOB(.workers = WORKERS, .servers = 2, .body = compress_keys,
		    .argument = &(uint32_t){KVL_COMPRESS_BF16}));
}

static void queue_compressed_steps(struct process *self)
{
	static const float expected[] = {0, -1, -1, -2, -3, -3};
	const size_t count = BULK_BYTES, bytes = count * sizeof(float);
	kvl_key *key =
		declare(self->node, KVL_KEY(.name = "w", .count = count, .reduce = KVL_REDUCE_MEAN,
					    .compression = KVL_COMPRESS_2BIT));
	float *arrays[ARRAY_SIZE(expected)];
	kvl_request requests[ARRAY_SIZE(expected)];

	CHECK_OK(kvl_set_updater(key, KVL_UPDATER(.learning_rate = 2), NULL));
	for (size_t i = 0; i < ARRAY_SIZE(expected); i++) {
		arrays[i] = alloc_floats(self->node, count, 0.3125f);
		CHECK_OK(kvl_pushpull(key, arrays[i], arrays[i], bytes, &requests[i]));
	}
	for (size_t i = 0; i < ARRAY_SIZE(expected); i++) {
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
		CHECK_FLOATS(arrays[i], count, expected[i]);
	}
}

TEST_ON(ON_HOST, queued_compressed_pushes_reach_the_updater_in_order)
{
	run_job(JOB(.workers = 3, .servers = 1, .body = queue_compressed_steps));
}

static void declare_bad_compression(struct process *self)
{
	const struct kvl_key_spec *const specs[] = {
		KVL_KEY(.compression = 1),
		KVL_KEY(.compression = KVL_COMPRESS_2BIT, .dtype = KVL_F16),
		KVL_KEY(.compression = KVL_COMPRESS_BF16, .dtype = KVL_I32),
		KVL_KEY(.compression = KVL_COMPRESS_BF16, .flags = KVL_KEY_TABLE),
		KVL_KEY(.compression = KVL_COMPRESS_2BIT, .threshold = -1),
		KVL_KEY(.compression = KVL_COMPRESS_2BIT, .threshold = NAN),
		KVL_KEY(.threshold = 1),
	};
	kvl_key *key;

	for (size_t i = 0; i < ARRAY_SIZE(specs); i++) {
		struct kvl_key_spec spec = *specs[i];

		spec.name = "w";
		spec.count = 8;
		CHECK_FAILS(kvl_declare(self->node, &spec, &key), -EINVAL,
			    spec.threshold != 0 ? "threshold" : "compress");
	}
	declare(self->node, KVL_KEY(.name = "w", .count = 8, .compression = KVL_COMPRESS_2BIT));
	CHECK_EQ(kvl_declare(self->node, KVL_KEY(.name = "w", .count = 8), &key), -EINVAL);
}

TEST_ON(ON_HOST, compression_is_refused_where_it_does_not_apply)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = declare_bad_compression));
}

static kvl_key *declare_two_bit(struct process *self, uint32_t mode)
{
	return declare(self->node,
		       KVL_KEY(.name = "g", .count = STRIPED_FLOATS, .mode = mode,
			       .update = KVL_UPDATE_ADD, .compression = KVL_COMPRESS_2BIT));
}

static void retry_a_refused_round(struct process *self)
{
	kvl_key *key = declare_two_bit(self, KVL_MODE_SYNC);
	float *gradient = alloc_floats(self->node, STRIPED_FLOATS, 0.125F);
	float *value = alloc_floats(self->node, STRIPED_FLOATS, 0);
	/* The ranges differ, so each round is refused: a whole push on one worker, a part on the
	 * other. */
	const struct kvl_op refused =
		KVL_OP(.key = key, .src = gradient, .bytes = self->rank ? STRIPED_BYTES : 400);

	for (int push = 1; push <= 4; push++) {
		CHECK_FAILS(kvl_submit(self->node, &refused, 1, NULL), -EINVAL, "disagree");
		CHECK_OK(kvl_pushpull(key, gradient, value, STRIPED_BYTES, NULL));
		CHECK_FLOATS(value, STRIPED_FLOATS, push == 4 ? 1 : 0);
	}
}

TEST_ON(ON_HOST, a_refused_round_leaves_the_residual_as_it_was)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = retry_a_refused_round));
}

static void overflow_once(struct process *self)
{
	kvl_key *key = declare_two_bit(self, KVL_MODE_ASYNC);
	float *quarter = alloc_floats(self->node, STRIPED_FLOATS, -0.25F);
	float *value = alloc_floats(self->node, STRIPED_FLOATS, 0);

	CHECK_OK(kvl_push(key, quarter, STRIPED_BYTES, NULL));
	value[0] = NAN;
	value[1] = INFINITY;
	value[2] = -INFINITY;
	CHECK_OK(kvl_push(key, value, STRIPED_BYTES, NULL));
	CHECK_OK(kvl_pushpull(key, quarter, value, STRIPED_BYTES, NULL));
	CHECK_FLOATS(&value[0], 1, -0.5F);
	CHECK_FLOATS(&value[1], 1, 0);
	CHECK_FLOATS(&value[2], 1, -1);
	CHECK_FLOATS(&value[3], STRIPED_FLOATS - 3, -0.5F);
}

TEST_ON(ON_HOST, a_gradient_that_is_not_finite_stays_out_of_the_residual)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = overflow_once));
}
