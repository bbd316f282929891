/* The arithmetic of a sum from its definition: slow, and sharing no code with the kernels. */
#pragma once

#include "base/dtype.h"

/* A whole sum of any number of inputs. */
struct whole_sum {
	uint32_t dtype;
	uint32_t reduce; /* as in a pass */
	size_t count;
	const void *const *inputs;
	unsigned input_count;
	uint32_t divisor; /* 0 for a sum */
	const void *base; /* or NULL */
};

void reference_sum(const struct whole_sum *sum, void *output);

/* Elements of any alignment, as bits. Setting drops those that don't fit. */
uint64_t element_bits(uint32_t dtype, const void *array, size_t index);
void set_element_bits(uint32_t dtype, void *array, size_t index, uint64_t bits);

/* For the four floating-point types. Encoding rounds to nearest even. */
bool is_float(uint32_t dtype);
double decode_float(uint32_t dtype, uint64_t bits);
uint64_t encode_float(uint32_t dtype, double value);

/* The same bits, or two NaNs. */
bool same_element(uint32_t dtype, uint64_t a, uint64_t b);
