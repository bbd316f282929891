#include "sum/initial.h"

#include "base/dtype.h"
#include "base/mix.h"

void kvi_initial_row(const struct sum_kernels *kernels, const struct initial_rows *initial,
		     uint64_t id, void *row)
{
	const uint64_t golden = UINT64_C(0x9e3779b97f4a7c15);
	size_t size = dtype_size(initial->dtype);
	float floats[256];

	if (initial->init_range == 0) {
		memset(row, 0, initial->count * size);
		return;
	}

	uint64_t counter = mix_bits(mix_bits(initial->seed + golden) ^ id);

	for (size_t first = 0; first < initial->count; first += ARRAY_SIZE(floats)) {
		size_t count = min_u64(initial->count - first, ARRAY_SIZE(floats));
		char *to = (char *)row + first * size;

		for (size_t i = 0; i < count; i++) {
			double unit = (double)(mix_bits(counter += golden) >> 40) * 0x1p-23 - 1;

			floats[i] = (float)(unit * initial->init_range);
		}
		if (initial->dtype == KVL_F32)
			memcpy(to, floats, count * size);
		else
			kvi_sum_convert(kernels, to, initial->dtype, floats, KVL_F32, count);
	}
}
