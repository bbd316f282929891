#include "reference.h"

#include <math.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "elements are read as low bytes");

uint64_t element_bits(uint32_t dtype, const void *array, size_t index)
{
	uint64_t bits = 0;

	memcpy(&bits, (const char *)array + index * dtype_size(dtype), dtype_size(dtype));
	return bits;
}

void set_element_bits(uint32_t dtype, void *array, size_t index, uint64_t bits)
{
	memcpy((char *)array + index * dtype_size(dtype), &bits, dtype_size(dtype));
}

bool is_float(uint32_t dtype)
{
	return dtype == KVL_F32 || dtype == KVL_F64 || dtype == KVL_F16 || dtype == KVL_BF16;
}

/* A 16-bit format, in the terms of IEEE 754. */
struct format {
	int fraction_bits, bias;
	unsigned infinity;
};

static struct format half_format(uint32_t dtype)
{
	return dtype == KVL_F16 ? (struct format){10, 15, 0x7c00} : (struct format){7, 127, 0x7f80};
}

static double decode_half(struct format format, unsigned magnitude)
{
	int exponent = (int)(magnitude >> format.fraction_bits);
	unsigned one = 1u << format.fraction_bits, fraction = magnitude % one;

	if (magnitude >= format.infinity)
		return fraction ? NAN : INFINITY;
	if (exponent == 0)
		return ldexp(fraction, 1 - format.bias - format.fraction_bits);
	return ldexp(one + fraction, exponent - format.bias - format.fraction_bits);
}

static unsigned encode_half(struct format format, double magnitude)
{
	int least = 1 - format.bias;

	if (!isfinite(magnitude))
		return format.infinity + (isnan(magnitude) ? 1 : 0);

	int exponent = magnitude < ldexp(1, least) ? least : ilogb(magnitude);
	double significand = rint(ldexp(magnitude, format.fraction_bits - exponent));

	/* The significand's leading one, and any carry out of it, count into the exponent. */
	return (unsigned)fmin(ldexp(exponent - least, format.fraction_bits) + significand,
			      format.infinity);
}

union number {
	uint64_t bits;
	float f32;
	double f64;
};

double decode_float(uint32_t dtype, uint64_t bits)
{
	union number number = {.bits = bits};

	if (dtype == KVL_F32)
		return number.f32;
	if (dtype == KVL_F64)
		return number.f64;
	return copysign(decode_half(half_format(dtype), bits & 0x7fff), bits & 0x8000 ? -1 : 1);
}

uint64_t encode_float(uint32_t dtype, double value)
{
	union number number = {.bits = 0};

	if (dtype == KVL_F32)
		number.f32 = (float)value;
	else if (dtype == KVL_F64)
		number.f64 = value;
	else
		number.bits = encode_half(half_format(dtype), fabs(value)) +
			      (signbit(value) ? 0x8000 : 0);
	return number.bits;
}

bool same_element(uint32_t dtype, uint64_t a, uint64_t b)
{
	return a == b ||
	       (is_float(dtype) && isnan(decode_float(dtype, a)) && isnan(decode_float(dtype, b)));
}

static double float_at(uint32_t dtype, const void *array, size_t index)
{
	return decode_float(dtype, element_bits(dtype, array, index));
}

/* f64 has over twice the precision of f32, so rounding to it first never changes an f32 result. */
static double round_wide(uint32_t dtype, double value)
{
	return dtype == KVL_F64 ? value : (float)value;
}

static uint64_t float_result(const struct whole_sum *sum, size_t index)
{
	uint32_t dtype = sum->dtype;
	double result = float_at(dtype, sum->inputs[0], index);

	for (unsigned i = 1; i < sum->input_count; i++)
		result = round_wide(dtype, result + float_at(dtype, sum->inputs[i], index));
	if (sum->divisor)
		result = round_wide(dtype, result / sum->divisor);
	if (sum->base)
		result = round_wide(dtype, result + float_at(dtype, sum->base, index));
	return encode_float(dtype, result);
}

static __int128 integer_at(uint32_t dtype, const void *array, size_t index)
{
	__int128 range = (__int128)1 << 8 * dtype_size(dtype);
	__int128 value = element_bits(dtype, array, index);

	return dtype != KVL_U8 && value >= range / 2 ? value - range : value;
}

static uint64_t integer_result(const struct whole_sum *sum, size_t index)
{
	__int128 result = 0;

	for (unsigned i = 0; i < sum->input_count; i++)
		result += integer_at(sum->dtype, sum->inputs[i], index);
	if (sum->divisor)
		result /= sum->divisor;
	if (sum->base)
		result += integer_at(sum->dtype, sum->base, index);
	return (uint64_t)result;
}

static double reduce_floats(uint32_t reduce, double a, double b)
{
	if (reduce == KVL_REDUCE_PRODUCT)
		return a * b;
	if (isnan(a) || isnan(b))
		return NAN;

	bool a_is_lower = a == b ? signbit(a) : a < b;

	return a_is_lower == (reduce == KVL_REDUCE_MIN) ? a : b;
}

static uint64_t float_reduction(const struct whole_sum *sum, size_t index)
{
	static const uint64_t quiet_nans[] = {0x7fc00000, 0x7ff8000000000000, 0x7e00, 0x7fc0};
	uint32_t dtype = sum->dtype;
	double result = float_at(dtype, sum->inputs[0], index);

	for (unsigned i = 1; i < sum->input_count; i++)
		result = round_wide(dtype, reduce_floats(sum->reduce, result,
							 float_at(dtype, sum->inputs[i], index)));
	return isnan(result) ? quiet_nans[dtype - KVL_F32] : encode_float(dtype, result);
}

static __int128 reduce_integers(uint32_t reduce, __int128 a, __int128 b)
{
	switch (reduce) {
	case KVL_REDUCE_MIN:
		return a < b ? a : b;
	case KVL_REDUCE_MAX:
		return a > b ? a : b;
	case KVL_REDUCE_PRODUCT:
		return (uint64_t)(a * b);
	case KVL_REDUCE_AND:
		return a & b;
	case KVL_REDUCE_OR:
		return a | b;
	default:
		return a ^ b;
	}
}

static uint64_t integer_reduction(const struct whole_sum *sum, size_t index)
{
	__int128 result = integer_at(sum->dtype, sum->inputs[0], index);

	for (unsigned i = 1; i < sum->input_count; i++)
		result = reduce_integers(sum->reduce, result,
					 integer_at(sum->dtype, sum->inputs[i], index));
	return (uint64_t)result;
}

static uint64_t result_at(const struct whole_sum *sum, size_t index)
{
	if (is_float(sum->dtype))
		return sum->reduce ? float_reduction(sum, index) : float_result(sum, index);
	return sum->reduce ? integer_reduction(sum, index) : integer_result(sum, index);
}

void reference_sum(const struct whole_sum *sum, void *output)
{
	for (size_t i = 0; i < sum->count; i++)
		set_element_bits(sum->dtype, output, i, result_at(sum, i));
}
