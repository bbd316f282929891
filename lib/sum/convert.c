/* Between f32 and the other forms in which values are stored or sent. */
#include "sum/kernels.h"

static void f32_to_f64(char *to, const char *from, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		float narrow;

		memcpy(&narrow, from + i * sizeof(float), sizeof(float));
		memcpy(to + i * sizeof(double), &(double){narrow}, sizeof(double));
	}
}

static void f64_to_f32(char *to, const char *from, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		double wide;

		memcpy(&wide, from + i * sizeof(double), sizeof(double));
		memcpy(to + i * sizeof(float), &(float){(float)wide}, sizeof(float));
	}
}

/* A 16-bit sum's carry is an array of f32, so a pass into it widens, and one out of it narrows. */
void kvi_sum_convert(const struct sum_kernels *kernels, void *to, uint32_t to_dtype,
		     const void *from, uint32_t from_dtype, size_t count)
{
	if (to_dtype == from_dtype) {
		if (count)
			memcpy(to, from, count * dtype_size(to_dtype));
	} else if (to_dtype == KVL_F64) {
		f32_to_f64(to, from, count);
	} else if (from_dtype == KVL_F64) {
		f64_to_f32(to, from, count);
	} else if (to_dtype == KVL_F32) {
		kvi_sum_run(kernels, &(struct sum_pass){.dtype = from_dtype,
							.count = count,
							.inputs = {from},
							.input_count = 1,
							.carry = to});
	} else {
		kvi_sum_run(kernels, &(struct sum_pass){.dtype = to_dtype,
							.count = count,
							.carry = (void *)from,
							.resume = true,
							.outputs = {to},
							.output_count = 1});
	}
}

void kvi_sum_pack_2bit(const struct sum_kernels *kernels, uint8_t *packed, const void *values,
		       const float *residual, float *next_residual, float threshold, size_t count)
{
	kernels->pack_2bit(packed, values, residual, next_residual, threshold, count);
}

void kvi_sum_unpack_2bit(const struct sum_kernels *kernels, float *values, const uint8_t *packed,
			 float threshold, size_t count)
{
	kernels->unpack_2bit(values, packed, threshold, count);
}
