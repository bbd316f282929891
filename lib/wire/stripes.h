/* How a key is cut into stripes. The scheduler and the workers work it out alike. */
#pragma once

#include "wire/spec.h"

enum { MAX_STRIPES = 256, MAX_WEIGHT = 1 << 20 };

/* A table's stripe has the rows whose hashes lie in its span. */
#define ROW_HASHES (UINT64_C(1) << 32)

static inline uint64_t row_hash(uint64_t id)
{
	return mix_bits(id) >> 32;
}

/* Whether the key can have so many stripes, and each weight is from 1 to MAX_WEIGHT. */
bool kvi_stripes_valid(const struct spec *spec, const uint32_t *weights, unsigned count);
/* Divides a value's bytes, or a table's hashes, in proportion to the weights. No span is empty. */
void kvi_stripes_cut(const struct spec *spec, const uint32_t *weights, unsigned count,
		     struct span *spans);
