/* The element types. */
#pragma once

#include "base/util.h"

enum { DTYPE_COUNT = KVL_U8 - KVL_F32 + 1 };

static inline bool dtype_valid(uint32_t dtype)
{
	return dtype >= KVL_F32 && dtype <= KVL_U8;
}

static inline size_t dtype_size(uint32_t dtype)
{
	static const uint8_t sizes[DTYPE_COUNT] = {4, 8, 2, 2, 4, 8, 1, 1};

	return sizes[dtype - KVL_F32];
}

/* How many elements are in so many bytes, without a division. */
static inline uint64_t dtype_count(uint32_t dtype, uint64_t bytes)
{
	return bytes >> __builtin_ctzll(dtype_size(dtype));
}

static inline bool is_packed(uint32_t compression)
{
	return compression > KVL_COMPRESS_NONE;
}

/* How long so many bytes of f32 are when they are compressed. */
static inline uint64_t packed_bytes(uint32_t compression, uint64_t bytes)
{
	if (!is_packed(compression))
		return bytes;
	return compression == KVL_COMPRESS_2BIT ? div_up(bytes / sizeof(float), 4) : bytes / 2;
}

static inline const char *dtype_name(uint32_t dtype)
{
	static const char *const names[DTYPE_COUNT] = {"f32", "f64", "f16", "bf16",
						       "i32", "i64", "i8",  "u8"};

	return names[dtype - KVL_F32];
}

static inline bool dtype_is_float(uint32_t dtype)
{
	return dtype <= KVL_BF16;
}
