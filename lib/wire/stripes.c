#include "wire/stripes.h"

#define STRIPE_ALIGNMENT (4 * KiB)

static uint64_t extent_of(const struct spec *spec)
{
	return spec_is_table(spec) ? ROW_HASHES : spec_bytes(spec);
}

bool kvi_stripes_valid(const struct spec *spec, const uint32_t *weights, unsigned count)
{
	if (!count || count > min_u64(MAX_STRIPES, div_up(extent_of(spec), STRIPE_ALIGNMENT)))
		return false;
	for (unsigned i = 0; i < count; i++)
		if (!weights[i] || weights[i] > MAX_WEIGHT)
			return false;
	return true;
}

void kvi_stripes_cut(const struct spec *spec, const uint32_t *weights, unsigned count,
		     struct span *spans)
{
	uint64_t extent = extent_of(spec), units = div_up(extent, STRIPE_ALIGNMENT);
	uint64_t total = 0, so_far = 0, end = 0;

	_Static_assert(MAX_VALUE_BYTES / STRIPE_ALIGNMENT < UINT64_MAX / MAX_STRIPES / MAX_WEIGHT,
		       "units times weights can't overflow");
	for (unsigned i = 0; i < count; i++)
		total += weights[i];
	for (unsigned i = 0; i < count; i++) {
		uint64_t offset = end * STRIPE_ALIGNMENT;

		so_far += weights[i];
		end = clamp_u64(div_up(units * so_far, total), end + 1, units - (count - 1 - i));
		spans[i] = (struct span){offset, min_u64(end * STRIPE_ALIGNMENT, extent) - offset};
	}
}
