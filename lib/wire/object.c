#include <sodium.h>

#include "base/error.h"
#include "wire/record.h"

/* A stripe costs two more round trips, so a smaller one would gain nothing. */
#define MIN_OBJECT_STRIPE (1 * MiB)
#define STRIPE_ALIGNMENT (4 * KiB)

static bool has_right_parts(const struct object_request *request, size_t following)
{
	bool has_buffer = step_has_source(request->step) || step_has_destination(request->step);
	bool is_inline = step_has_source(request->step) && request->access == ACCESS_INLINE;

	if (request->step != OBJECT_LIST &&
	    (request->after_bytes || step_has_name(request->step) != (request->name_bytes > 0)))
		return false;
	if (request->access > ACCESS_DIRECT ||
	    (request->access != ACCESS_NONE) != (has_buffer && request->bytes))
		return false;
	return following ==
	       request->name_bytes + request->after_bytes + (is_inline ? request->bytes : 0);
}

static bool has_right_numbers(const struct object_request *request)
{
	if (request->bytes > MAX_VALUE_BYTES ||
	    (request->access == ACCESS_INLINE && request->bytes > MAX_INLINE_BYTES))
		return false;
	switch (request->step) {
	case OBJECT_PUT:
		return !request->offset && request->stripe_bytes == request->bytes;
	case OBJECT_BEGIN:
		return request->stripe_bytes <= request->bytes;
	case OBJECT_WRITE:
		return request->bytes && request->stripe_bytes <= MAX_VALUE_BYTES;
	case OBJECT_GET:
		return !request->offset || request->flags & OBJECT_RANGE;
	case OBJECT_AWAIT:
		return request->timeout_ms >= -1;
	default:
		return true;
	}
}

int kvi_object_request_check(const struct object_request *request, size_t following)
{
	if (request->step < OBJECT_PUT || request->step > OBJECT_USAGE ||
	    request->flags & ~OBJECT_ALL_FLAGS ||
	    (request->flags & (OBJECT_ONE_WAY | OBJECT_DROPPED) &&
	     request->step != OBJECT_RELEASE) ||
	    !has_right_numbers(request) || !has_right_parts(request, following))
		return kvi_fail(-EPROTO, "a request for step %u of an object has impossible fields",
				request->step);
	return 0;
}

bool kvi_object_name_read(char *name, const char *from, size_t bytes)
{
	memcpy(name, from, bytes);
	name[bytes] = '\0';
	return strlen(name) == bytes && kvi_text_is_name(name, bytes + 1);
}

uint64_t kvi_object_hash(const uint8_t job_id[ID_BYTES], const char *name, size_t bytes)
{
	uint64_t hash;

	_Static_assert(crypto_shorthash_KEYBYTES == ID_BYTES, "the id is the key");
	crypto_shorthash((unsigned char *)&hash, (const unsigned char *)name, bytes, job_id);
	return hash;
}

bool kvi_object_map_init(struct object_map *map, const uint32_t *weights, unsigned lanes)
{
	*map = (struct object_map){lanes, calloc(2 * (size_t)lanes + 1, sizeof(uint64_t))};
	for (unsigned i = 0; map->sums && i < 2 * lanes; i++)
		map->sums[i + 1] = map->sums[i] + weights[i % lanes];
	return map->sums;
}

void kvi_object_map_destroy(struct object_map *map)
{
	free(map->sums);
}

/* By the hash's high bits, as a lane's own table goes by the low ones. */
unsigned kvi_object_home(const struct object_map *map, uint64_t hash)
{
	uint64_t place = (hash >> 24) % map->sums[map->lanes];
	unsigned low = 0, high = map->lanes;

	while (high - low > 1) {
		unsigned middle = (low + high) / 2;

		if (map->sums[middle] <= place)
			low = middle;
		else
			high = middle;
	}
	return low;
}

unsigned kvi_object_stripe_count(const struct object_map *map, uint64_t bytes)
{
	return clamp_u64(bytes / MIN_OBJECT_STRIPE, 1, min_u64(map->lanes, MAX_STRIPES));
}

static uint64_t stripe_start(const struct object_map *map, unsigned home, uint64_t bytes,
			     unsigned index)
{
	const uint64_t *sums = map->sums + home;
	uint64_t units = div_up(bytes, STRIPE_ALIGNMENT);
	uint64_t total = sums[kvi_object_stripe_count(map, bytes)] - sums[0];

	return min_u64(div_up(units * (sums[index] - sums[0]), total) * STRIPE_ALIGNMENT, bytes);
}

struct span kvi_object_stripe(const struct object_map *map, unsigned home, uint64_t bytes,
			      unsigned index)
{
	uint64_t start = stripe_start(map, home, bytes, index);

	return (struct span){start, stripe_start(map, home, bytes, index + 1) - start};
}
