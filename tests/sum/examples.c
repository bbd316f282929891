/* Sums whose results follow from the contract alone, and so also test the reference. */
#include <fenv.h>
#include <math.h>

#include "base/error.h"
#include "checks.h"
#include "trial.h"

/* Enough copies of an example to fill whole steps and a ragged end on every variant. */
enum { COPIES = 333, EXAMPLE_MAX_INPUTS = 9 };

/* A number in the member that suits the example's type. */
union value {
	double f;
	int64_t i;
};

struct example {
	const char *name;
	uint32_t dtype;
	unsigned input_count;
	union value inputs[EXAMPLE_MAX_INPUTS]; /* the last that is given repeats */
	unsigned given;
	union value result;
	enum { SUM, MEAN, MIN = KVL_REDUCE_MIN, MAX, PRODUCT, AND, OR, XOR } reduce;
	bool has_base;
	union value base;
};

#define INPUTS(count, ...)                                                                         \
	.input_count = (count), .inputs = {__VA_ARGS__},                                           \
	.given = ARRAY_SIZE(((union value[]){__VA_ARGS__}))
#define BASE(...) .has_base = true, .base = __VA_ARGS__

/* clang-format off */
static const struct example examples[] = {
	{"the fold goes left to right", KVL_F32, INPUTS(3, {1e8}, {1}, {-1e8}), .result = {0}},
	{"another order, another sum", KVL_F32, INPUTS(3, {1e8}, {-1e8}, {1}), .result = {1}},
	{"the fold goes on across passes", KVL_F32, INPUTS(9, {0x1p24}, {1}), .result = {0x1p24}},
	{"negative zero survives", KVL_F32, INPUTS(9, {-0.0}), .result = {-0.0}},
	{"negative zero survives widening", KVL_BF16, INPUTS(2, {-0.0}), .result = {-0.0}},
	{"opposite infinities", KVL_F16, INPUTS(2, {INFINITY}, {-INFINITY}), .result = {NAN}},
	{"f32 denormals", KVL_F32, INPUTS(3, {0x1p-149}), .result = {0x3p-149}},
	{"f64 denormals", KVL_F64, INPUTS(3, {0x1p-1074}), .result = {0x3p-1074}},
	{"f16 denormals", KVL_F16, INPUTS(3, {0x1p-24}), .result = {0x3p-24}},
	{"bf16 denormals", KVL_BF16, INPUTS(3, {0x1p-133}), .result = {0x3p-133}},
	{"f16 is rounded once", KVL_F16, INPUTS(8, {1}, {0x1p-11}), .result = {1.00390625}},
	{"bf16 is rounded once", KVL_BF16, INPUTS(9, {1}, {0x1p-9}), .result = {1.015625}},
	{"a tie goes down to even", KVL_F16, INPUTS(2, {2048}, {1}), .result = {2048}},
	{"a tie goes up to even", KVL_BF16, INPUTS(2, {258}, {1}), .result = {260}},
	{"an f16 sum overflows", KVL_F16, INPUTS(8, {60000}), .result = {INFINITY}},
	{"an f16 mean doesn't", KVL_F16, INPUTS(8, {60000}), .result = {60000}, MEAN},
	/* 5 times the f32 nearest to a third is one place higher. */
	{"a mean divides", KVL_F32, INPUTS(3, {5}, {0}), .result = {0x1.aaaaaap0}, MEAN},
	{"the base comes last", KVL_F32, INPUTS(2, {1}), .result = {0x1p24 + 2}, SUM,
	 BASE({0x1p24})},
	{"the base isn't divided", KVL_F64, INPUTS(2, {1}, {3}), .result = {12}, MEAN, BASE({10})},
	{"the base is added wide", KVL_F16, INPUTS(2, {60000}), .result = {60000}, SUM,
	 BASE({-60000})},

	{"i8 wraps", KVL_I8, INPUTS(2, {.i = 127}, {.i = 1}), .result.i = -128},
	{"u8 wraps", KVL_U8, INPUTS(9, {.i = 255}), .result.i = 247},
	{"i32 wraps", KVL_I32, INPUTS(2, {.i = INT32_MIN}, {.i = -1}), .result.i = INT32_MAX},
	{"i64 wraps", KVL_I64, INPUTS(2, {.i = INT64_MAX}, {.i = 1}), .result.i = INT64_MIN},
	{"an i8 mean is exact", KVL_I8, INPUTS(9, {.i = -128}), .result.i = -128, MEAN},
	{"a u8 mean is exact", KVL_U8, INPUTS(9, {.i = 0}, {.i = 255}), .result.i = 226, MEAN},
	{"an i32 mean is exact", KVL_I32, INPUTS(9, {.i = INT32_MAX}), .result.i = INT32_MAX, MEAN},
	{"an i64 mean is exact", KVL_I64, INPUTS(9, {.i = INT64_MIN}), .result.i = INT64_MIN, MEAN},
	{"a mean goes towards zero", KVL_I32, INPUTS(2, {.i = -3}, {.i = -4}), .result.i = -3, MEAN},
	{"a mean's base wraps", KVL_U8, INPUTS(2, {.i = 200}), .result.i = 44, MEAN,
	 BASE({.i = 100})},

	{"-0 is the lesser zero", KVL_F32, INPUTS(3, {0.0}, {-0.0}, {0.0}), .result = {-0.0}, MIN},
	{"+0 is the greater", KVL_F16, INPUTS(3, {-0.0}, {0.0}, {-0.0}), .result = {0.0}, MAX},
	{"a minimum keeps a NaN", KVL_F64, INPUTS(9, {1}, {NAN}, {-INFINITY}), .result = {NAN}, MIN},
	{"a maximum keeps a NaN", KVL_BF16, INPUTS(9, {NAN}, {INFINITY}), .result = {NAN}, MAX},
	{"denormals compare", KVL_F32, INPUTS(2, {0x2p-149}, {0x1p-149}), .result = {0x1p-149}, MIN},
	{"i8 has a sign", KVL_I8, INPUTS(2, {.i = -1}, {.i = 1}), .result.i = 1, MAX},
	{"u8 has none", KVL_U8, INPUTS(2, {.i = 255}, {.i = 1}), .result.i = 255, MAX},
	{"an f16 product is carried wide", KVL_F16, INPUTS(9, {0x1p15}, {0x1p15}, {0.125}),
	 .result = {512}, PRODUCT},
	{"a product wraps", KVL_I8, INPUTS(2, {.i = -100}, {.i = 3}), .result.i = -44, PRODUCT},
	{"and", KVL_I32, INPUTS(2, {.i = 12}, {.i = 10}), .result.i = 8, AND},
	{"or", KVL_I64, INPUTS(2, {.i = 12}, {.i = 10}), .result.i = 14, OR},
	{"xor", KVL_U8, INPUTS(9, {.i = 12}, {.i = 10}), .result.i = 12, XOR},
};
/* clang-format on */

static void fill(uint32_t dtype, void *array, union value value)
{
	uint64_t bits = is_float(dtype) ? encode_float(dtype, value.f) : (uint64_t)value.i;

	for (size_t i = 0; i < COPIES; i++)
		set_element_bits(dtype, array, i, bits);
}

static int expect(const struct example *example, const void *output, const char *source)
{
	uint32_t dtype = example->dtype;
	uint64_t expected[COPIES];

	fill(dtype, expected, example->result);
	for (size_t i = 0; i < COPIES; i++) {
		uint64_t got = element_bits(dtype, output, i);

		if (!same_element(dtype, got, element_bits(dtype, expected, i)))
			return kvi_fail(-EDOM, "%s: %s gave %#" PRIx64 " at element %zu",
					example->name, source, got, i);
	}
	return 0;
}

static int check_example(const struct sum_kernels *kernels, const struct example *example)
{
	uint64_t values[EXAMPLE_MAX_INPUTS][COPIES], base[COPIES];
	uint64_t output[COPIES] = {0}, reference[COPIES];
	const void *inputs[EXAMPLE_MAX_INPUTS];
	struct whole_sum sum = {.dtype = example->dtype,
				.reduce = example->reduce > MEAN ? example->reduce : 0,
				.count = COPIES,
				.inputs = inputs,
				.input_count = example->input_count,
				.divisor = example->reduce == MEAN ? example->input_count : 0,
				.base = example->has_base ? base : NULL};

	for (unsigned i = 0; i < example->input_count; i++) {
		fill(example->dtype, values[i], example->inputs[min_u64(i, example->given - 1)]);
		inputs[i] = values[i];
	}
	fill(example->dtype, base, example->base);
	reference_sum(&sum, reference);

	int status = sum_in_passes(kernels, &sum, output);

	if (!status)
		status = expect(example, output, "the kernel");
	return status ? status : expect(example, reference, "the reference");
}

int check_examples(const struct sum_kernels *kernels)
{
	int status = 0;

	for (size_t i = 0; i < ARRAY_SIZE(examples) && !status; i++)
		status = check_example(kernels, &examples[i]);
	return status;
}

/* What a library built with -ffast-math leaves behind, and worse. */
static void spoil_fp_environment(void)
{
#if defined(__x86_64__)
	enum { FLUSH_TO_ZERO = 1 << 15, DENORMALS_ARE_ZERO = 1 << 6 };

	__builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | FLUSH_TO_ZERO | DENORMALS_ARE_ZERO);
#elif defined(__aarch64__)
	enum { FLUSH_TO_ZERO = 1 << 24, ALTERNATIVE_F16 = 1 << 26 };

	__asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)(FLUSH_TO_ZERO | ALTERNATIVE_F16)));
#endif
	fesetround(FE_UPWARD);
}

int check_fp_environment_reset(const struct sum_kernels *kernels)
{
	fenv_t saved;

	fegetenv(&saved);
	spoil_fp_environment();
	bool spoiled = check_examples(kernels) != 0;

	kvi_sum_reset_fp_environment();
	int status = check_examples(kernels);

	fesetenv(&saved);
	return spoiled ? status : kvi_fail(-EDOM, "a spoiled environment changed no result");
}

/* The control bits, without the sticky flags. */
static uint64_t fp_mode(void)
{
#if defined(__x86_64__)
	return __builtin_ia32_stmxcsr() & ~0x3fu;
#elif defined(__aarch64__)
	uint64_t mode;

	__asm__ volatile("mrs %0, fpcr" : "=r"(mode));
	return mode;
#else
	return fegetround();
#endif
}

/* Denormals, an inexact sum and an overflow, as the bits of f32. */
static int sum_as_guest(const struct sum_kernels *kernels)
{
	static const uint32_t a[] = {1, 0x3f800000, 0x7f7fffff}, b[] = {2, 0x30000000, 0x7f7fffff};
	static const uint32_t expected[] = {3, 0x3f800000, 0x7f800000};
	uint32_t sums[ARRAY_SIZE(a)] = {0};
	uint64_t mode = fp_mode();

	kvi_sum_run_as_guest(kernels, &(struct sum_pass){.dtype = KVL_F32,
							 .count = ARRAY_SIZE(a),
							 .inputs = {a, b},
							 .input_count = 2,
							 .outputs = {sums},
							 .output_count = 1});
	if (fp_mode() != mode)
		return kvi_fail(-EDOM, "mode %#" PRIx64 " became %#" PRIx64, mode, fp_mode());
	if (memcmp(sums, expected, sizeof(sums)) != 0)
		return kvi_fail(-EDOM, "mode %#" PRIx64 " gave %#x, %#x and %#x", mode, sums[0],
				sums[1], sums[2]);
	return 0;
}

int check_guest(const struct sum_kernels *kernels)
{
	int status = sum_as_guest(kernels);
	fenv_t saved;

	fegetenv(&saved);
	spoil_fp_environment();
	if (!status)
		status = sum_as_guest(kernels);
	fesetenv(&saved);

	feclearexcept(FE_ALL_EXCEPT);
	feenableexcept(FE_ALL_EXCEPT); /* where the processor can trap */
	if (!status)
		status = sum_as_guest(kernels);
	fesetenv(&saved);
	return status;
}
