/* A key's declaration with its defaults filled in, as every role holds it and as it travels. */
#pragma once

#include "base/dtype.h"
#include "base/mix.h"
#include "base/text.h"
#include "wire/kind.h"
#include "wire/shape.h"
#include "wire/wire.h"

enum { KEY_NAME_MAX = 255, MAX_KEYS = 1 << 22 };
#define MAX_VALUE_BYTES (UINT64_C(1) << 46)
#define MAX_ROW_BYTES (256 * KiB)
#define MAX_OP_ROWS INT32_MAX
#define MAX_EXPIRE_AFTER (UINT32_C(1) << 30)

struct spec {
	uint64_t count;
	uint32_t flags, dtype, mode, reduce, update;
	uint32_t staleness, compression;
	float threshold;
	double init_range;
	uint64_t seed;
	uint32_t expire_after, admit_after; /* 0 for none */
	char name[KEY_NAME_MAX + 1];
	char shape[SHAPE_TEXT]; /* of the value, or of a row */
};
WIRE_SIZE(struct spec, 472);

/* -EINVAL, naming the key and the field. */
int kvi_spec_check(const struct spec *spec);
bool kvi_spec_equal(const struct spec *a, const struct spec *b);
/* "1000 x f32, sync, sum, assign" */
struct phrase kvi_spec_text(const struct spec *spec);

static inline bool spec_is_table(const struct spec *spec)
{
	return spec->flags & KVL_KEY_TABLE;
}

/* Of the value, or of a table's row. */
static inline uint64_t spec_bytes(const struct spec *spec)
{
	return spec->count * dtype_size(spec->dtype);
}

/* How long a push of `bytes` is on the wire. */
static inline uint64_t spec_packed_bytes(const struct spec *spec, uint64_t bytes)
{
	return packed_bytes(spec->compression, bytes);
}

/* How long the master copy, or a state of the updater, is for `bytes` of the value. */
static inline uint64_t spec_state_bytes(const struct spec *spec, uint64_t bytes)
{
	return spec->dtype == KVL_F64 ? bytes : dtype_count(spec->dtype, bytes) * sizeof(float);
}

/* Whether an op is in a round, and so waits for every member. */
static inline bool spec_is_round(const struct spec *spec, uint32_t kind)
{
	return spec->mode == KVL_MODE_SYNC && (op_is_push(kind) || kind == KVL_OP_BROADCAST ||
					       kind == OP_SET_UPDATER || kind == OP_VETO);
}

/* Whether an op releases a key that awaits its first value. Such an op goes to every stripe. */
static inline bool spec_initialises(const struct spec *spec, uint32_t kind)
{
	return spec->flags & KVL_KEY_NEEDS_INIT && (op_is_set(kind) || kind == KVL_OP_BROADCAST);
}

static inline bool spec_awaits_value(const struct spec *spec, uint32_t kind)
{
	return spec->flags & KVL_KEY_NEEDS_INIT && kind < OP_SET_UPDATER &&
	       !spec_initialises(spec, kind);
}

struct span {
	uint64_t offset, bytes;
};

/* The part of `range` that lies in `stripe`; empty, at the stripe's start, if there is none. */
static inline struct span span_clip(struct span range, struct span stripe)
{
	uint64_t start = max_u64(range.offset, stripe.offset);
	uint64_t end = min_u64(range.offset + range.bytes, stripe.offset + stripe.bytes);

	return start < end ? (struct span){start, end - start} : (struct span){stripe.offset, 0};
}

/* Whether a range is made of whole elements of the value, and of at least one. */
static inline bool spec_has_range(const struct spec *spec, struct span range)
{
	return range.bytes && range_fits(range.offset, range.bytes, spec_bytes(spec)) &&
	       !((range.offset | range.bytes) & (dtype_size(spec->dtype) - 1));
}
