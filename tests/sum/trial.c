#include "trial.h"

#include <math.h>

#include "base/error.h"

enum { GUARD_BYTES = 4 * CACHE_LINE, GUARD_VALUE = 0xa5 };

struct trial random_trial(uint32_t dtype, size_t count, uint64_t seed)
{
	struct trial trial = {.dtype = dtype, .count = count, .seed = seed};

	trial.inputs = 1 + next_random(&seed) % (next_random(&seed) % 2 ? 3 : TRIAL_MAX_INPUTS);
	trial.inputs_per_pass = 1 + next_random(&seed) % SUM_MAX_INPUTS;
	trial.outputs = 1 + next_random(&seed) % SUM_MAX_OUTPUTS;
	trial.streaming = next_random(&seed) % (1u << trial.outputs);
	trial.mean = next_random(&seed) % 2;
	trial.base = next_random(&seed) % 2;
	trial.aliasing = next_random(&seed) % 2 ? next_random(&seed) % (1u << trial.outputs) : 0;
	trial.placement = next_random(&seed) % PLACE_COUNT;
	return trial;
}

/* ---- Values --------------------------------------------------------------------------------- */

/* Zeros, denormals, the largest values, infinities, NaNs and integers' limits, of either sign. */
static uint64_t special_value(uint32_t dtype, uint64_t *random)
{
	uint64_t sign = UINT64_C(1) << (8 * dtype_size(dtype) - 1);
	uint64_t top = is_float(dtype) ? encode_float(dtype, INFINITY) : sign / 2;
	uint64_t magnitudes[] = {0, 1, 0x7f, top - 1, top, top + 1, sign - 1};
	uint64_t magnitude = magnitudes[next_random(random) % ARRAY_SIZE(magnitudes)];

	return next_random(random) % 2 ? magnitude | sign : magnitude;
}

/* The kind follows the index, or one NaN among the inputs would hide most sums' rounding. */
uint64_t random_value(uint32_t dtype, size_t index, uint64_t *random)
{
	if (index % 5 == 3)
		return special_value(dtype, random);
	if (index % 5 == 4 || !is_float(dtype))
		return next_random(random);
	return encode_float(dtype, (double)(int64_t)next_random(random) * 0x1p-60);
}

/* ---- Buffers -------------------------------------------------------------------------------- */

/* Every buffer of a trial, with guard bytes between them. */
struct arena {
	char *memory;
	size_t size, used;
	const void *inputs[TRIAL_MAX_INPUTS];
	void *base, *carry, *outputs[SUM_MAX_OUTPUTS];
};

static void *carve(struct arena *arena, const struct trial *trial, size_t bytes, uint64_t *random)
{
	size_t element = dtype_size(trial->dtype);
	size_t shifts[PLACE_COUNT] = {
		[PLACE_SHIFTED] = trial->seed * element,
		[PLACE_MIXED] = (trial->seed + next_random(random) % 3 * 4) * element,
		[PLACE_ANY_BYTE] = next_random(random),
	};
	size_t offset = arena->used + GUARD_BYTES + shifts[trial->placement] % CACHE_LINE;

	arena->used = round_up(offset + bytes, CACHE_LINE);
	return arena->memory + offset;
}

static void *carve_values(struct arena *arena, const struct trial *trial, uint64_t *random)
{
	void *values = carve(arena, trial, trial->count * dtype_size(trial->dtype), random);

	for (size_t i = 0; i < trial->count; i++)
		set_element_bits(trial->dtype, values, i, random_value(trial->dtype, i, random));
	return values;
}

static size_t carry_bytes(const struct trial *trial)
{
	return trial->count * kvi_sum_carry_size(trial->dtype, trial->mean);
}

static size_t arena_size(const struct trial *trial)
{
	size_t buffers = trial->inputs + trial->outputs + 2;
	size_t largest = round_up(carry_bytes(trial), CACHE_LINE) + CACHE_LINE;

	return buffers * (GUARD_BYTES + largest) + GUARD_BYTES;
}

static void fill_arena(struct arena *arena, const struct trial *trial)
{
	uint64_t random = ~trial->seed;

	memset(arena->memory, GUARD_VALUE, arena->size);
	for (unsigned i = 0; i < trial->inputs; i++)
		arena->inputs[i] = carve_values(arena, trial, &random);
	if (trial->base)
		arena->base = carve_values(arena, trial, &random);
	arena->carry = carve(arena, trial, carry_bytes(trial), &random);
	for (unsigned i = 0; i < trial->outputs; i++) {
		bool aliases = trial->aliasing >> i & 1;

		if (aliases && i == 0 && trial->base)
			arena->outputs[i] = arena->base;
		else if (aliases && i < trial->inputs)
			arena->outputs[i] = (void *)arena->inputs[trial->inputs - 1 - i];
		else
			arena->outputs[i] = carve_values(arena, trial, &random);
	}
}

/* ---- Running and comparing ------------------------------------------------------------------ */

/* `last` gives the carry, and the outputs of the last pass. */
static void run_passes(const struct sum_kernels *kernels, const struct whole_sum *sum,
		       unsigned inputs_per_pass, const struct sum_pass *last)
{
	for (unsigned done = 0; done < sum->input_count; done += inputs_per_pass) {
		struct sum_pass pass = *last;

		pass.dtype = sum->dtype;
		pass.reduce = sum->reduce;
		pass.count = sum->count;
		pass.divisor = sum->divisor;
		pass.base = sum->base;
		pass.resume = done > 0;
		pass.input_count = min_u64(inputs_per_pass, sum->input_count - done);
		memcpy(pass.inputs, sum->inputs + done, pass.input_count * sizeof(pass.inputs[0]));
		if (done + pass.input_count < sum->input_count)
			pass.output_count = 0;
		kvi_sum_run(kernels, &pass);
	}
}

int sum_in_passes(const struct sum_kernels *kernels, const struct whole_sum *sum, void *output)
{
	void *carry = calloc(max_u64(sum->count, 1), kvi_sum_carry_size(sum->dtype, sum->divisor));

	if (!carry)
		return kvi_fail_memory("a carry");
	run_passes(kernels, sum, SUM_MAX_INPUTS,
		   &(struct sum_pass){.carry = carry, .outputs = {output}, .output_count = 1});
	free(carry);
	return 0;
}

static int ask_oracle(const struct sum_kernels *tested, const struct whole_sum *sum, void *expected)
{
	const struct sum_kernels *portable;

	if (kvi_sum_isa(tested) == ISA_PORTABLE || sum->reduce) {
		reference_sum(sum, expected);
		return 0;
	}

	int status = kvi_sum_select(ISA_PORTABLE, &portable);

	return status ? status : sum_in_passes(portable, sum, expected);
}

static int compare_output(const struct trial *trial, const void *output, const void *expected)
{
	for (size_t i = 0; i < trial->count; i++) {
		uint64_t got = element_bits(trial->dtype, output, i);
		uint64_t wanted = element_bits(trial->dtype, expected, i);

		/* Only a sum may give any NaN. */
		if (trial->reduce ? got != wanted : !same_element(trial->dtype, got, wanted))
			return kvi_fail(-EDOM, "element %zu is %#" PRIx64 ", not %#" PRIx64, i, got,
					wanted);
	}
	return 0;
}

static int run_and_compare(const struct sum_kernels *kernels, const struct trial *trial,
			   const struct arena *arena, char *before, void *expected)
{
	struct whole_sum sum = {.dtype = trial->dtype,
				.reduce = trial->reduce,
				.count = trial->count,
				.inputs = arena->inputs,
				.input_count = trial->inputs,
				.divisor = trial->mean ? trial->inputs : 0,
				.base = arena->base};
	struct sum_pass last = {.carry = arena->carry,
				.output_count = trial->outputs,
				.streaming = trial->streaming};
	int status = ask_oracle(kernels, &sum, expected);

	if (status)
		return status;
	memcpy(last.outputs, arena->outputs, sizeof(last.outputs));
	memcpy(before, arena->memory, arena->size);
	run_passes(kernels, &sum, trial->inputs_per_pass, &last);

	/* What may change is copied into `before`, which must then equal the whole arena. */
	for (unsigned i = 0; i < trial->outputs; i++) {
		const char *output = arena->outputs[i];

		if (compare_output(trial, output, expected))
			return kvi_fail(-EDOM, "output %u: %s", i, kvl_error());
		memcpy(before + (output - arena->memory), output,
		       trial->count * dtype_size(trial->dtype));
	}
	if (trial->inputs > trial->inputs_per_pass)
		memcpy(before + ((char *)arena->carry - arena->memory), arena->carry,
		       carry_bytes(trial));
	if (memcmp(before, arena->memory, arena->size) != 0)
		return kvi_fail(-EDOM, "an input or a guard byte changed");
	return 0;
}

int run_trial(const struct sum_kernels *kernels, const struct trial *trial)
{
	size_t size = arena_size(trial);
	/* The arena, its copy, and room for the expected result. */
	char *memory = aligned_alloc(CACHE_LINE, 3 * size);
	struct arena arena = {.memory = memory, .size = size};

	if (!memory)
		return kvi_fail_memory("a trial");
	fill_arena(&arena, trial);

	int status = run_and_compare(kernels, trial, &arena, memory + size, memory + 2 * size);

	free(memory);
	if (!status)
		return 0;
	return kvi_fail(status,
			"%zu x %s, reduce %#x, %u inputs by %u, mean %d, base %d, %u outputs, "
			"streaming %#x, "
			"aliasing %#x, placement %d, seed %" PRIu64 ": %s",
			trial->count, dtype_name(trial->dtype), trial->reduce, trial->inputs,
			trial->inputs_per_pass, trial->mean, trial->base, trial->outputs,
			trial->streaming, trial->aliasing, trial->placement, trial->seed,
			kvl_error());
}
