/* Every worker works out by itself what a key must hold, and compares the bits. */
#include "support.h"

enum { MAX_RANKS = 64 };

int model_declare(struct model *model, kvl_node *node, const struct kvl_key_spec *spec)
{
	*model = (struct model){.node = node, .spec = *spec};

	int status = kvl_declare(node, spec, &model->key);

	if (status)
		return status;
	snprintf(model->name, sizeof(model->name), "%s", spec->name);
	model->spec.dtype = spec->dtype ? spec->dtype : KVL_F32;
	model->bytes = spec->count * dtype_size(model->spec.dtype);
	model->value = calloc(1, model->bytes);
	CHECK(model->value);
	return 0;
}

struct model model_open(kvl_node *node, const struct kvl_key_spec *spec)
{
	struct model model;

	CHECK_OK(model_declare(&model, node, spec));
	return model;
}

void model_close(struct model *model)
{
	CHECK_OK(kvl_undeclare(model->key));
	free(model->value);
}

/* Keeps each exponent in a word of elements to a range of 8 or 16, near that of 1. */
static uint64_t tame(uint32_t dtype, uint64_t bits)
{
	switch (dtype) {
	case KVL_F32:
		return (bits & UINT64_C(0x87ffffff87ffffff)) | UINT64_C(0x3800000038000000);
	case KVL_F64:
		return (bits & UINT64_C(0x80ffffffffffffff)) | UINT64_C(0x3f00000000000000);
	case KVL_F16:
		return (bits & UINT64_C(0x9fff9fff9fff9fff)) | UINT64_C(0x2000200020002000);
	case KVL_BF16:
		return (bits & UINT64_C(0x87ff87ff87ff87ff)) | UINT64_C(0x3800380038003800);
	default:
		return bits;
	}
}

void model_input(const struct model *model, const struct pushes *pushes, int rank, void *input)
{
	uint64_t state = pushes->seed * MAX_RANKS + (uint64_t)rank;

	for (size_t at = 0; at < pushes->bytes; at += sizeof(uint64_t)) {
		uint64_t word = tame(model->spec.dtype, next_random(&state));

		if (pushes->bytes - at >= sizeof(word))
			memcpy((char *)input + at, &word, sizeof(word));
		else
			memcpy((char *)input + at, &word, pushes->bytes - at);
	}
}

/* The general reference is too slow for the largest values on an emulated CPU. */
static void sum_floats(const struct whole_sum *sum, float *output)
{
	memcpy(output, sum->inputs[0], sum->count * sizeof(float));
	for (unsigned input = 1; input < sum->input_count; input++)
		for (size_t i = 0; i < sum->count; i++)
			output[i] += ((const float *)sum->inputs[input])[i];
}

void model_apply(struct model *model, const struct pushes *pushes)
{
	void *value = model->value + pushes->offset;
	unsigned count = (unsigned)__builtin_popcountll(pushes->ranks);
	const void *inputs[MAX_RANKS] = {0};
	struct whole_sum sum = {
		.dtype = model->spec.dtype,
		.count = pushes->bytes / dtype_size(model->spec.dtype),
		.inputs = inputs,
		.divisor = model->spec.reduce == KVL_REDUCE_MEAN ? count : 0,
		.base = model->spec.update == KVL_UPDATE_ADD ? value : NULL,
	};

	if (!count)
		return;

	char *numbers = malloc(count * pushes->bytes);

	CHECK(numbers);
	for (uint64_t ranks = pushes->ranks; sum.input_count < count; ranks &= ranks - 1) {
		char *input = numbers + sum.input_count * pushes->bytes;

		model_input(model, pushes, __builtin_ctzll(ranks), input);
		inputs[sum.input_count++] = input;
	}
	if (sum.dtype == KVL_F32 && !sum.divisor && !sum.base)
		sum_floats(&sum, value);
	else
		reference_sum(&sum, value);
	free(numbers);
}

void check_bytes(const char *file, int line, const char *key, const void *actual,
		 const void *expected, size_t bytes)
{
	const unsigned char *got = actual, *wanted = expected;
	size_t at = 0;

	if (memcmp(actual, expected, bytes) == 0)
		return;
	while (got[at] == wanted[at])
		at++;
	check_failed(file, line, "key \"%s\": byte %zu of %zu is %#x, not %#x", key, at, bytes,
		     got[at], wanted[at]);
}

void model_exchange(struct model *model, const struct exchange *exchange)
{
	int rank = kvl_rank(model->node);
	const struct pushes pushes = {
		.seed = exchange->seed,
		.ranks = model->spec.mode == KVL_MODE_ASYNC
				 ? UINT64_C(1) << rank
				 : (UINT64_C(1) << kvl_num_workers(model->node)) - 1,
		.offset = exchange->offset,
		.bytes = exchange->bytes ? exchange->bytes : model->bytes,
	};
	struct buffer src = buffer_open(model->node, exchange->src, pushes.bytes);
	struct buffer dst =
		exchange->in_place ? src : buffer_open(model->node, exchange->dst, pushes.bytes);

	model_input(model, &pushes, rank, src.data);
	if (exchange->bytes)
		CHECK_OK(kvl_submit(model->node,
				    &KVL_OP(.kind = KVL_OP_PUSHPULL, .key = model->key,
					    .src = src.data, .dst = dst.data,
					    .offset = pushes.offset, .bytes = pushes.bytes),
				    1, NULL));
	else
		CHECK_OK(kvl_pushpull(model->key, src.data, dst.data, pushes.bytes, NULL));
	model_apply(model, &pushes);
	CHECK_VALUE(model, pushes.offset, dst.data, pushes.bytes);
	if (!exchange->in_place) {
		model_input(model, &pushes, rank, dst.data);
		CHECK(memcmp(src.data, dst.data, pushes.bytes) == 0); /* src was only read */
		buffer_close(&dst);
	}
	buffer_close(&src);
}

void model_pull(const struct model *model, enum memory memory)
{
	struct buffer dst = buffer_open(model->node, memory, model->bytes);

	CHECK_OK(kvl_pull(model->key, dst.data, model->bytes, NULL));
	CHECK_VALUE(model, 0, dst.data, model->bytes);
	buffer_close(&dst);
}
