#include "checks.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "trial.h"

enum { WIDEST_STEP = 512, BATCH = 4096 };

static int for_each_dtype(const struct sum_kernels *kernels,
			  int (*check)(const struct sum_kernels *kernels, uint32_t dtype))
{
	int status = 0;

	for (uint32_t dtype = KVL_F32; dtype_valid(dtype) && !status; dtype++)
		status = check(kernels, dtype);
	return status;
}

/* ---- Conversions, seen through the carry: an array of f32 ------------------------------------ */

static int widen_all(const struct sum_kernels *kernels, uint32_t dtype)
{
	for (uint32_t first = 0; first <= UINT16_MAX; first += BATCH) {
		uint16_t halves[BATCH];
		uint32_t floats[BATCH] = {0};

		for (uint32_t i = 0; i < BATCH; i++)
			halves[i] = first + i;
		kvi_sum_run(kernels, &(struct sum_pass){.dtype = dtype,
							.count = BATCH,
							.inputs = {halves},
							.input_count = 1,
							.carry = floats});
		for (uint32_t i = 0; i < BATCH; i++) {
			uint64_t expected = encode_float(KVL_F32, decode_float(dtype, halves[i]));

			if (!same_element(KVL_F32, floats[i], expected))
				return kvi_fail(-EDOM, "%s %#x became %#x", dtype_name(dtype),
						halves[i], floats[i]);
		}
	}
	return 0;
}

static int check_widening(const struct sum_kernels *kernels)
{
	int status = widen_all(kernels, KVL_F16);

	return status ? status : widen_all(kernels, KVL_BF16);
}

/* Tries every f32 that is a half or a tie between two, and its neighbour on either side. */
static int narrow_all(const struct sum_kernels *kernels, uint32_t dtype)
{
	unsigned clear_bits = dtype == KVL_F16 ? 12 : 15; /* the low bits of all of those */
	uint16_t negative_zeros[BATCH];                   /* adding these changes nothing */

	for (uint32_t i = 0; i < BATCH; i++)
		negative_zeros[i] = 0x8000;
	for (uint32_t first = 0; first < 3u << (32 - clear_bits); first += BATCH) {
		uint32_t floats[BATCH];
		uint16_t halves[BATCH] = {0};

		for (uint32_t i = 0; i < BATCH; i++)
			floats[i] = ((first + i) / 3 << clear_bits) + (first + i) % 3 - 1;
		kvi_sum_run(kernels, &(struct sum_pass){.dtype = dtype,
							.count = BATCH,
							.inputs = {negative_zeros},
							.input_count = 1,
							.carry = floats,
							.resume = true,
							.outputs = {halves},
							.output_count = 1});
		for (uint32_t i = 0; i < BATCH; i++) {
			uint64_t expected = encode_float(dtype, decode_float(KVL_F32, floats[i]));

			if (!same_element(dtype, halves[i], expected))
				return kvi_fail(-EDOM, "%#x became %s %#x", floats[i],
						dtype_name(dtype), halves[i]);
		}
	}
	return 0;
}

static int check_narrowing(const struct sum_kernels *kernels)
{
	int status = narrow_all(kernels, KVL_F16);

	return status ? status : narrow_all(kernels, KVL_BF16);
}

/* ---- Random trials -------------------------------------------------------------------------- */

static int try_short_lengths(const struct sum_kernels *kernels, uint32_t dtype)
{
	size_t counts = (2 * WIDEST_STEP + CACHE_LINE) / dtype_size(dtype);
	int status = 0;

	for (uint64_t seed = 0; seed < 3 * counts && !status; seed++) {
		struct trial trial = random_trial(dtype, seed % counts, seed);

		status = run_trial(kernels, &trial);
	}
	return status;
}

static int check_short_lengths(const struct sum_kernels *kernels)
{
	return for_each_dtype(kernels, try_short_lengths);
}

/* Long enough that stores are aligned and may stream, at every shift of every placement. */
static int try_long_passes(const struct sum_kernels *kernels, uint32_t dtype)
{
	size_t shifts = CACHE_LINE / dtype_size(dtype);
	int status = 0;

	for (uint64_t seed = 0; seed < shifts * PLACE_COUNT && !status; seed++) {
		uint64_t random = seed;
		size_t bytes = 4 * KiB + next_random(&random) % (2 * WIDEST_STEP);
		struct trial trial = random_trial(dtype, bytes / dtype_size(dtype), seed);

		trial.placement = seed / shifts;
		status = run_trial(kernels, &trial);
	}
	return status;
}

static int check_long_passes(const struct sum_kernels *kernels)
{
	return for_each_dtype(kernels, try_long_passes);
}

/* The data stay the same, and so does the oracle's answer. */
static int try_groupings(const struct sum_kernels *kernels, uint32_t dtype)
{
	struct trial trial = random_trial(dtype, 333, dtype);
	int status = 0;

	trial.inputs = TRIAL_MAX_INPUTS;
	for (unsigned i = 0; i < 2 * SUM_MAX_INPUTS && !status; i++) {
		trial.mean = i / SUM_MAX_INPUTS;
		trial.inputs_per_pass = 1 + i % SUM_MAX_INPUTS;
		status = run_trial(kernels, &trial);
	}
	return status;
}

static int check_groupings(const struct sum_kernels *kernels)
{
	return for_each_dtype(kernels, try_groupings);
}

/* As a lane sums a chunk: in place, and out to other buffers that may all stream. */
static int try_chunk(const struct sum_kernels *kernels, uint32_t dtype)
{
	struct trial trial = {.dtype = dtype,
			      .count = 256 * KiB / dtype_size(dtype),
			      .inputs = 3,
			      .inputs_per_pass = SUM_MAX_INPUTS,
			      .outputs = 4,
			      .streaming = 0xf,
			      .aliasing = 0x6};

	return run_trial(kernels, &trial);
}

static int check_chunks(const struct sum_kernels *kernels)
{
	return for_each_dtype(kernels, try_chunk);
}

/* Short and long, so that there are ragged ends, whole steps and streaming stores. */
static int try_reductions(const struct sum_kernels *kernels, uint32_t dtype)
{
	uint32_t last = is_float(dtype) ? KVL_REDUCE_PRODUCT : KVL_REDUCE_XOR;
	uint64_t random = dtype;
	int status = 0;

	for (uint32_t reduce = KVL_REDUCE_MIN; reduce <= last; reduce++) {
		for (unsigned i = 0; i < 48 && !status; i++) {
			size_t bytes = (i % 12 ? 0 : 4 * KiB) + next_random(&random) % WIDEST_STEP;
			struct trial trial = random_trial(dtype, bytes / dtype_size(dtype),
							  next_random(&random));

			trial.reduce = reduce;
			trial.mean = trial.base = false;
			status = run_trial(kernels, &trial);
		}
	}
	return status;
}

static int check_reductions(const struct sum_kernels *kernels)
{
	return for_each_dtype(kernels, try_reductions);
}

/* ---- Reads past the end, which guard bytes can't see ---------------------------------------- */

/* Sums zeros in place, through a carry; both buffers end where access does. */
static int sum_up_to(const struct sum_kernels *kernels, uint32_t dtype, size_t count,
		     char *values_end, char *carry_end)
{
	size_t bytes = count * dtype_size(dtype);
	char *values = values_end - bytes;
	struct sum_pass pass = {.dtype = dtype,
				.count = count,
				.inputs = {values},
				.input_count = 1,
				.carry = carry_end - count * kvi_sum_carry_size(dtype, false),
				.base = values,
				.outputs = {values}};

	kvi_sum_run(kernels, &pass);
	pass.resume = true;
	pass.output_count = 1;
	kvi_sum_run(kernels, &pass);
	for (size_t i = 0; i < bytes; i++) {
		if (values[i])
			return kvi_fail(-EDOM, "%zu zeros of %s didn't sum to zero", count,
					dtype_name(dtype));
	}
	return 0;
}

static int try_page_ends(const struct sum_kernels *kernels, uint32_t dtype)
{
	size_t page = sysconf(_SC_PAGESIZE);
	char *pages =
		mmap(NULL, 4 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int status = 0;

	if (pages == MAP_FAILED)
		return kvi_fail_errno("mmap");
	if (mprotect(pages + page, page, PROT_NONE) || mprotect(pages + 3 * page, page, PROT_NONE))
		status = kvi_fail_errno("mprotect");
	for (size_t count = 1; count <= WIDEST_STEP && !status; count++)
		status = sum_up_to(kernels, dtype, count, pages + page, pages + 3 * page);
	munmap(pages, 4 * page);
	return status;
}

static int check_page_ends(const struct sum_kernels *kernels)
{
	return for_each_dtype(kernels, try_page_ends);
}

const struct check checks[] = {
	{"worked examples", check_examples},
	{"every f16 and bf16 widens exactly", check_widening},
	{"narrowing rounds to nearest even at every tie", check_narrowing},
	{"every short length", check_short_lengths},
	{"long passes at every alignment", check_long_passes},
	{"the grouping into passes changes no bit", check_groupings},
	{"a lane's chunk", check_chunks},
	{"minima, maxima, products and bitwise reductions", check_reductions},
	{"buffers that end at an unreadable page", check_page_ends},
	{"an inherited floating-point mode is reset", check_fp_environment_reset},
	{"a guest neither uses nor changes its thread's mode", check_guest},
	{"updaters follow the reference as their settings change", check_training},
	{"a NaN gradient survives the clip", check_nan_gradients},
	{"a master copy keeps small updates", check_small_updates},
	{"updates have the same bits at every length and alignment", check_update_bits},
	{"batches of rows, and row-wise Adagrad's order", check_rows},
	{"conversions to and from f32", check_conversions},
	{"2-bit compression", check_two_bit},
};
