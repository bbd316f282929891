/*
 * The mean of integers is that of their true sum, rounded towards zero. Vector units don't divide
 * integers, so every variant shares this scalar loop.
 */
#include "sum/kernels.h"

typedef __int128 exact;

union integer {
	int8_t i8;
	int32_t i32;
	int64_t i64;
	exact i128;
};

ALWAYS_INLINE exact load_signed(const char *array, size_t index, size_t size)
{
	union integer value;

	memcpy(&value, array + index * size, size);
	return size == 1 ? value.i8 : size == 4 ? value.i32 : size == 8 ? value.i64 : value.i128;
}

ALWAYS_INLINE exact load_element(uint32_t dtype, const void *array, size_t index)
{
	if (dtype == KVL_U8)
		return ((const uint8_t *)array)[index];
	return load_signed(array, index, dtype_size(dtype));
}

ALWAYS_INLINE void store_wrapped(char *array, size_t index, size_t size, exact number)
{
	union integer value;

	if (size == 1)
		value.i8 = (int8_t)number;
	else if (size == 4)
		value.i32 = (int32_t)number;
	else if (size == 8)
		value.i64 = (int64_t)number;
	else
		value.i128 = number;
	memcpy(array + index * size, &value, size);
}

ALWAYS_INLINE void average(uint32_t dtype, const struct sum_pass *restrict pass)
{
	size_t carry_size = exact_sum_size(dtype);

	for (size_t at = 0; at < pass->count; at++) {
		exact sum = pass->resume ? load_signed(pass->carry, at, carry_size) : 0;

		for (unsigned i = 0; i < pass->input_count; i++)
			sum += load_element(dtype, pass->inputs[i], at);
		if (!pass->output_count) {
			store_wrapped(pass->carry, at, carry_size, sum);
			continue;
		}

		/* A 128-bit division is a library call, which only i64 needs. */
		exact result =
			dtype == KVL_I64 ? sum / pass->divisor : (int64_t)sum / pass->divisor;

		if (pass->base)
			result += load_element(dtype, pass->base, at);
		for (unsigned i = 0; i < pass->output_count; i++)
			store_wrapped(pass->outputs[i], at, dtype_size(dtype), result);
	}
}

void kvi_sum_integer_mean(const struct sum_pass *pass, struct store_plan plan)
{
	(void)plan;
	switch (pass->dtype) {
	case KVL_I32:
		average(KVL_I32, pass);
		break;
	case KVL_I64:
		average(KVL_I64, pass);
		break;
	case KVL_I8:
		average(KVL_I8, pass);
		break;
	default:
		average(KVL_U8, pass);
	}
}
