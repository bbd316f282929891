/* Conversions and 2-bit compression, against their definitions. */
#include <math.h>

#include "base/error.h"
#include "checks.h"
#include "trial.h"

enum { SHORT_COUNTS = 150, LONG_COUNT = 2100, GUARD_VALUE = 0xa5 };

static void fill_randomly(uint32_t dtype, void *array, size_t count, uint64_t *random)
{
	for (size_t i = 0; i < count; i++)
		set_element_bits(dtype, array, i, random_value(dtype, i, random));
}

static int try_conversion(const struct sum_kernels *kernels, uint32_t to_dtype, uint32_t from_dtype,
			  size_t count)
{
	uint8_t source[(LONG_COUNT + 1) * sizeof(double)] = {0}, target[sizeof(source)];
	uint8_t *from = source + count % 3, *to = target + count % 5;
	uint64_t random = count;

	memset(target, GUARD_VALUE, sizeof(target));
	fill_randomly(from_dtype, from, count, &random);
	kvi_sum_convert(kernels, to, to_dtype, from, from_dtype, count);
	for (size_t i = 0; i < count; i++) {
		uint64_t given = element_bits(from_dtype, from, i);
		uint64_t got = element_bits(to_dtype, to, i);

		if (!same_element(to_dtype, got,
				  encode_float(to_dtype, decode_float(from_dtype, given))))
			return kvi_fail(-EDOM, "%s %#" PRIx64 " became %s %#" PRIx64,
					dtype_name(from_dtype), given, dtype_name(to_dtype), got);
	}
	if (to[count * dtype_size(to_dtype)] != GUARD_VALUE)
		return kvi_fail(-EDOM, "%zu x %s ran over", count, dtype_name(to_dtype));
	return 0;
}

int check_conversions(const struct sum_kernels *kernels)
{
	for (uint32_t dtype = KVL_F32; is_float(dtype); dtype++) {
		for (size_t i = 0; i <= SHORT_COUNTS; i++) {
			size_t count = i < SHORT_COUNTS ? i : LONG_COUNT;

			if (try_conversion(kernels, dtype, KVL_F32, count) ||
			    try_conversion(kernels, KVL_F32, dtype, count))
				return -EDOM;
		}
	}
	return 0;
}

static unsigned reference_code(float value, float threshold, float *residual)
{
	if (!isfinite(*residual + value))
		return isnan(value) ? 0 : value > 0 ? 1 : 2;
	*residual += value;
	if (*residual >= threshold) {
		*residual -= threshold;
		return 1;
	}
	if (*residual <= -threshold) {
		*residual += threshold;
		return 2;
	}
	return 0;
}

/* The arrays are compared whole, so that a write past `count` shows. */
static int expect_floats(const char *what, size_t count, const float *got, const float *expected)
{
	for (size_t i = 0; i < SHORT_COUNTS; i++) {
		if (!same_element(KVL_F32, element_bits(KVL_F32, got, i),
				  element_bits(KVL_F32, expected, i)))
			return kvi_fail(-EDOM, "%s %zu of %zu is %a, not %a", what, i, count,
					got[i], expected[i]);
	}
	return 0;
}

static int try_packing(const struct sum_kernels *kernels, size_t count, float threshold)
{
	float residual[SHORT_COUNTS] = {0}, expected_residual[SHORT_COUNTS] = {0};
	uint64_t random = count;
	int status = 0;

	residual[count] = expected_residual[count] = 2 * threshold;
	for (unsigned push = 0; push < 8 && !status; push++) {
		uint8_t packed[SHORT_COUNTS], expected[SHORT_COUNTS];
		char unaligned[(SHORT_COUNTS + 1) * sizeof(float)];
		float values[SHORT_COUNTS];
		size_t shift = push % 4;

		memset(packed, GUARD_VALUE, sizeof(packed));
		memset(expected, GUARD_VALUE, sizeof(expected));
		memset(expected + shift, 0, div_up(count, 4));
		fill_randomly(KVL_F32, values, SHORT_COUNTS, &random);
		for (size_t i = 0; i < count; i++) {
			if (i % 3 == 0) /* these often land exactly on the threshold */
				values[i] = threshold * ((float)(next_random(&random) % 5) - 2) / 2;
			expected[shift + i / 4] |=
				reference_code(values[i], threshold, &expected_residual[i])
				<< 2 * (i % 4);
		}
		memcpy(unaligned + shift, values, sizeof(values));
		kvi_sum_pack_2bit(kernels, packed + shift, unaligned + shift, residual, residual,
				  threshold, count);
		if (memcmp(packed, expected, sizeof(packed)) != 0)
			return kvi_fail(-EDOM, "wrong codes in push %u of %zu elements", push,
					count);
		status = expect_floats("residual", count, residual, expected_residual);
	}
	return status;
}

/* Random bytes, as a peer may send: with code 3, and with the unused bits set. */
static int try_unpacking(const struct sum_kernels *kernels, size_t count, float threshold)
{
	const float levels[4] = {0, threshold, -threshold, 0};
	float values[SHORT_COUNTS], expected[SHORT_COUNTS];
	uint8_t bytes[SHORT_COUNTS], *packed = bytes + count % 3;
	uint64_t random = count;

	for (size_t i = 0; i < SHORT_COUNTS; i++)
		bytes[i] = next_random(&random);
	for (size_t i = 0; i < SHORT_COUNTS; i++) {
		values[i] = 99;
		expected[i] = i < count ? levels[packed[i / 4] >> 2 * (i % 4) & 3] : 99;
	}
	kvi_sum_unpack_2bit(kernels, values, packed, threshold, count);
	return expect_floats("value", count, values, expected);
}

int check_two_bit(const struct sum_kernels *kernels)
{
	for (size_t count = 0; count < SHORT_COUNTS; count++) {
		float threshold = count % 3 ? 0.5f : 3.3f;

		if (try_packing(kernels, count, threshold) ||
		    try_unpacking(kernels, count, threshold))
			return -EDOM;
	}
	return 0;
}
