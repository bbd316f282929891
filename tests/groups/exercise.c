#include "exercise.h"

#include <stdio.h>
#include <stdlib.h>

#include "../sum/reference.h"

enum { GAP_BYTES = 64, FILLER = 0xa5 };

/* ---- Inputs --------------------------------------------------------------------------------- */

/* Which bits of a word of elements are random, and which are set. */
struct pattern {
	uint64_t random, set;
};

static struct pattern pattern_of(const struct call *call)
{
	const uint64_t words = UINT64_C(0x100000001), halves = UINT64_C(0x1000100010001);
	/* A product of many stays in range if each lies from 1/2 to 1. */
	bool narrow = call->reduce == KVL_REDUCE_PRODUCT;

	switch (call->dtype ? call->dtype : KVL_F32) {
	case KVL_F32:
		if (call->denormal)
			return (struct pattern){0x807fffff * words, 0};
		return narrow ? (struct pattern){0x807fffff * words, 0x3f000000 * words}
			      : (struct pattern){0x87ffffff * words, 0x38000000 * words};
	case KVL_F64:
		return (struct pattern){UINT64_C(0x80ffffffffffffff), UINT64_C(0x3f00000000000000)};
	case KVL_F16:
		return narrow ? (struct pattern){0x83ff * halves, 0x3800 * halves}
			      : (struct pattern){0x9fff * halves, 0x2000 * halves};
	case KVL_BF16:
		return narrow ? (struct pattern){0x807f * halves, 0x3f00 * halves}
			      : (struct pattern){0x87ff * halves, 0x3800 * halves};
	default: /* odd, or a product of many would be 0 */
		return (struct pattern){UINT64_MAX, narrow ? UINT64_C(0x0101010101010101) : 0};
	}
}

static uint64_t seed_of(const struct call *call, int member, int block)
{
	return scramble((call->seed * MAX_MEMBERS + (uint64_t)member) * MAX_MEMBERS +
			(uint64_t)block);
}

void call_input(const struct call *call, int member, int block, void *input, size_t bytes)
{
	struct pattern pattern = pattern_of(call);
	uint64_t seed = seed_of(call, member, block);

	for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
		uint64_t word = (scramble(seed + at) & pattern.random) | pattern.set;

		if (bytes - at >= sizeof(word))
			memcpy((char *)input + at, &word, sizeof(word));
		else
			memcpy((char *)input + at, &word, bytes - at);
	}
}

/* Of an all-to-all. A quarter of the parts are empty. */
static size_t part_bytes(const struct call *call, int from, int to)
{
	uint64_t bits = seed_of(call, from, to);

	return bits % 4 ? bits / 4 % (2 * call->count + 1) : 0;
}

struct call random_call(uint64_t seed, int members, size_t max_bytes)
{
	static const uint32_t kinds[] = {
		KVL_OP_ALLREDUCE, KVL_OP_ALLREDUCE,       KVL_OP_ALLREDUCE, KVL_OP_REDUCE_SCATTER,
		KVL_OP_ALLGATHER, KVL_OP_GROUP_BROADCAST, KVL_OP_ALLTOALL,  KVL_OP_GROUP_BARRIER,
	};
	uint64_t state = seed;
	struct call call = {.seed = seed, .kind = kinds[next_random(&state) % ARRAY_SIZE(kinds)]};
	/* Every order of magnitude is as likely as the next. */
	size_t bytes = next_random(&state) % (max_bytes + 1);

	bytes >>= next_random(&state) % 8 * 2;
	call.dtype = KVL_F32 + (next_random(&state) % 2 ? next_random(&state) % DTYPE_COUNT : 0);

	uint32_t last = is_float(call.dtype) ? KVL_REDUCE_PRODUCT : KVL_REDUCE_XOR;

	call.reduce = KVL_REDUCE_SUM;
	if (next_random(&state) % 2)
		call.reduce += next_random(&state) % (last - KVL_REDUCE_SUM + 1);
	call.count = bytes / dtype_size(call.dtype);
	call.root = (int)(next_random(&state) % (uint64_t)members);
	return call;
}

/* ---- The reference -------------------------------------------------------------------------- */

static double combine_floats(const struct call *call, double a, double b)
{
	if (call->reduce == KVL_REDUCE_PRODUCT)
		return call->dtype == KVL_F64 ? a * b : (float)(a * b);
	return (call->reduce == KVL_REDUCE_MIN) == (a < b) ? a : b;
}

static uint64_t combine_integers(const struct call *call, uint64_t a, uint64_t b)
{
	/* With the sign flipped, signed numbers compare as unsigned ones. */
	uint64_t sign =
		call->dtype == KVL_U8 ? 0 : UINT64_C(1) << (8 * dtype_size(call->dtype) - 1);

	switch (call->reduce) {
	case KVL_REDUCE_PRODUCT:
		return a * b;
	case KVL_REDUCE_AND:
		return a & b;
	case KVL_REDUCE_OR:
		return a | b;
	case KVL_REDUCE_XOR:
		return a ^ b;
	default:
		return (call->reduce == KVL_REDUCE_MIN) == ((a ^ sign) < (b ^ sign)) ? a : b;
	}
}

static uint64_t combine(const struct call *call, const struct whole_sum *all, size_t index)
{
	uint32_t dtype = call->dtype;
	uint64_t bits = element_bits(dtype, all->inputs[0], index);
	double number = is_float(dtype) ? decode_float(dtype, bits) : 0;

	for (unsigned input = 1; input < all->input_count; input++) {
		uint64_t next = element_bits(dtype, all->inputs[input], index);

		if (is_float(dtype))
			number = combine_floats(call, number, decode_float(dtype, next));
		else
			bits = combine_integers(call, bits, next);
	}
	return is_float(dtype) ? encode_float(dtype, number) : bits;
}

/* The general reference is too slow for the largest sums on an emulated CPU. */
static void sum_floats(const struct whole_sum *all, char *output)
{
	for (size_t i = 0; i < all->count; i++) {
		float sum = ((const float *)all->inputs[0])[i];

		for (unsigned input = 1; input < all->input_count; input++)
			sum += ((const float *)all->inputs[input])[i];
		memcpy(output + i * sizeof(sum), &sum, sizeof(sum));
	}
}

static void reduce_block(const struct exercise *exercise, int block, char *output)
{
	const struct call *call = &exercise->call;
	size_t bytes = exercise->op.bytes;
	char *numbers = calloc((size_t)exercise->size * bytes + 1, 1);
	const void *inputs[MAX_MEMBERS] = {numbers};
	const struct whole_sum all = {
		.dtype = call->dtype,
		.count = call->count,
		.inputs = inputs,
		.input_count = (unsigned)exercise->size,
		.divisor = call->reduce == KVL_REDUCE_MEAN ? (uint32_t)exercise->size : 0,
	};

	CHECK(numbers);
	for (unsigned member = 0; member < all.input_count; member++) {
		call_input(call, (int)member, block, numbers + member * bytes, bytes);
		inputs[member] = numbers + member * bytes;
	}
	if (call->reduce == KVL_REDUCE_SUM && call->dtype == KVL_F32)
		sum_floats(&all, output);
	else if (call->reduce <= KVL_REDUCE_MEAN)
		reference_sum(&all, output);
	else
		for (size_t i = 0; i < call->count; i++)
			set_element_bits(call->dtype, output, i, combine(call, &all, i));
	free(numbers);
}

/* Does to a copy of the exercise's memory what the collective should have done to the memory. */
static void predict(const struct exercise *exercise, char *copy)
{
	const struct call *call = &exercise->call;
	size_t bytes = exercise->op.bytes;

	if (call->kind == KVL_OP_ALLTOALL) {
		for (int from = 0; from < exercise->size; from++) {
			const struct kvl_room *room = &exercise->receives[from];

			call_input(call, from, exercise->rank,
				   copy + ((char *)room->data - exercise->memory), room->bytes);
		}
		return;
	}
	if (!bytes)
		return;

	char *dst = copy + ((char *)exercise->op.dst - exercise->memory);

	if (call->kind == KVL_OP_GROUP_BROADCAST)
		call_input(call, call->root, 0, dst, bytes);
	else if (call->kind == KVL_OP_ALLGATHER)
		for (int member = 0; member < exercise->size; member++)
			call_input(call, member, 0, dst + member * bytes, bytes);
	else
		reduce_block(exercise, call->kind == KVL_OP_ALLREDUCE ? 0 : exercise->rank, dst);
}

/* ---- Buffers -------------------------------------------------------------------------------- */

/* Makes room for two buffers, and returns the second. The first is at `*first`. */
static char *allocate(struct exercise *exercise, size_t first_bytes, size_t second_bytes,
		      char **first)
{
	const struct call *call = &exercise->call;
	size_t start = GAP_BYTES + call->misalignment;
	void *memory = NULL;

	exercise->bytes = start + first_bytes + GAP_BYTES + second_bytes + GAP_BYTES;
	if (call->allocator)
		CHECK_OK(kvl_alloc(call->allocator, exercise->bytes, &memory));
	else
		memory = malloc(exercise->bytes);
	exercise->memory = memory;
	exercise->before = malloc(exercise->bytes);
	CHECK(exercise->memory && exercise->before);
	memset(memory, FILLER, exercise->bytes);
	*first = exercise->memory + start;
	return *first + first_bytes + GAP_BYTES;
}

static void lay_out_parts(struct exercise *exercise)
{
	const struct call *call = &exercise->call;
	size_t sent = 0, received = 0;
	int rank = exercise->rank;
	char *src;

	for (int member = 0; member < exercise->size; member++) {
		sent += part_bytes(call, rank, member);
		received += part_bytes(call, member, rank);
	}

	char *dst = allocate(exercise, sent, received, &src);

	for (int member = 0; member < exercise->size; member++) {
		size_t out = part_bytes(call, rank, member), in = part_bytes(call, member, rank);

		call_input(call, rank, member, src, out);
		exercise->sends[member] = (struct kvl_part){src, out};
		exercise->receives[member] =
			(struct kvl_room){member == rank && call->in_place ? src : dst, in};
		src += out;
		dst += in;
	}
	exercise->op.src = exercise->sends;
	exercise->op.dst = exercise->receives;
}

static void lay_out_blocks(struct exercise *exercise)
{
	const struct call *call = &exercise->call;
	size_t bytes = call->count * dtype_size(call->dtype), own = exercise->rank * bytes;
	int src_blocks = call->kind == KVL_OP_REDUCE_SCATTER ? exercise->size : 1;
	int dst_blocks = call->kind == KVL_OP_ALLGATHER ? exercise->size : 1;
	char *src, *dst = allocate(exercise, src_blocks * bytes, dst_blocks * bytes, &src);
	bool is_broadcast = call->kind == KVL_OP_GROUP_BROADCAST;

	if (call->in_place && call->kind == KVL_OP_ALLGATHER)
		src = dst + own;
	else if (call->in_place || is_broadcast)
		dst = src + (call->kind == KVL_OP_REDUCE_SCATTER ? own : 0);
	for (int block = 0; block < src_blocks; block++)
		call_input(call, exercise->rank, block, src + block * bytes, bytes);
	exercise->op.bytes = bytes;
	exercise->op.src = bytes && !is_broadcast ? src : NULL;
	exercise->op.dst = bytes ? dst : NULL;
	if (call->kind != KVL_OP_GROUP_BARRIER)
		exercise->op.dtype = call->dtype;
	if (is_broadcast)
		exercise->op.root = call->root;
	if (call->kind == KVL_OP_ALLREDUCE || call->kind == KVL_OP_REDUCE_SCATTER)
		exercise->op.reduce = call->reduce;
}

void exercise_open(struct exercise *exercise, kvl_group *group, const struct call *call)
{
	*exercise = (struct exercise){
		.call = *call,
		.rank = kvl_group_rank(group),
		.size = kvl_group_size(group),
		.op = KVL_OP(.kind = call->kind ? call->kind : KVL_OP_ALLREDUCE, .group = group),
	};
	CHECK_BETWEEN(exercise->size, 1, MAX_MEMBERS);
	exercise->call.kind = exercise->op.kind;
	exercise->call.dtype = call->dtype ? call->dtype : KVL_F32;
	exercise->call.reduce = call->reduce ? call->reduce : KVL_REDUCE_SUM;
	if (call->kind == KVL_OP_GROUP_BARRIER)
		exercise->call.count = 0;
	if (call->kind == KVL_OP_ALLTOALL)
		lay_out_parts(exercise);
	else
		lay_out_blocks(exercise);
	exercise_remember(exercise);
}

void exercise_close(struct exercise *exercise)
{
	if (exercise->call.allocator)
		CHECK_OK(kvl_free(exercise->call.allocator, exercise->memory));
	else
		free(exercise->memory);
	free(exercise->before);
}

/* ---- Running -------------------------------------------------------------------------------- */

int exercise_start(struct exercise *exercise, kvl_request *request)
{
	const struct kvl_op *op = &exercise->op;
	size_t count = exercise->call.count;

	switch (op->kind) {
	case KVL_OP_ALLREDUCE:
		return kvl_allreduce(op->group, op->src, op->dst, count, op->dtype, op->reduce,
				     request);
	case KVL_OP_REDUCE_SCATTER:
		return kvl_reduce_scatter(op->group, op->src, op->dst, count, op->dtype, op->reduce,
					  request);
	case KVL_OP_ALLGATHER:
		return kvl_allgather(op->group, op->src, op->dst, count, op->dtype, request);
	case KVL_OP_GROUP_BROADCAST:
		return kvl_group_broadcast(op->group, op->dst, count, op->dtype, op->root, request);
	case KVL_OP_ALLTOALL:
		return kvl_alltoall(op->group, exercise->sends, exercise->receives, request);
	default:
		return kvl_group_barrier(op->group, request);
	}
}

static void compare(const struct exercise *exercise, const char *expected, const char *what)
{
	const struct call *call = &exercise->call;
	size_t at = 0;

	if (memcmp(exercise->memory, expected, exercise->bytes) == 0)
		return;
	while (exercise->memory[at] == expected[at])
		at++;
	FAIL("%s on member %d of %d: op %#x, %zu x %s, reduction %#x, root %d, seed %llu%s: "
	     "byte %zu of %zu is %#hhx, not %#hhx, and was %#hhx",
	     what, exercise->rank, exercise->size, call->kind, call->count, dtype_name(call->dtype),
	     call->reduce, call->root, (unsigned long long)call->seed,
	     call->in_place ? ", in place" : "", at, exercise->bytes, exercise->memory[at],
	     expected[at], exercise->before[at]);
}

void exercise_check(const struct exercise *exercise)
{
	char *expected = malloc(exercise->bytes);

	CHECK(expected);
	memcpy(expected, exercise->before, exercise->bytes);
	predict(exercise, expected);
	compare(exercise, expected, "a wrong result");
	free(expected);
}

void exercise_check_unchanged(const struct exercise *exercise)
{
	compare(exercise, exercise->before, "a buffer has changed");
}

void exercise_remember(struct exercise *exercise)
{
	memcpy(exercise->before, exercise->memory, exercise->bytes);
}

void exercise(kvl_group *group, const struct call *call)
{
	struct exercise one;

	exercise_open(&one, group, call);
	CHECK_OK(exercise_start(&one, NULL));
	exercise_check(&one);
	exercise_close(&one);
}
