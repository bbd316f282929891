/* 2-bit compression, in groups of 16 elements: one 32-bit word of codes. */
#pragma once

#include "sum/step.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a word's low bits are its first byte");

enum {
	CODES_PER_BYTE = 4,
	GROUP = 16,
	GROUP_BYTES = GROUP * sizeof(float),
};

#define F32_EXPONENT 0x7f800000U

/* Each element's code for +threshold, in its place in the word. That for -threshold is twice it. */
ALWAYS_INLINE vector plus_codes(size_t offset)
{
	static const uint32_t codes[GROUP] = {
		1 << 0,  1 << 2,  1 << 4,  1 << 6,  1 << 8,  1 << 10, 1 << 12, 1 << 14,
		1 << 16, 1 << 18, 1 << 20, 1 << 22, 1 << 24, 1 << 26, 1 << 28, 1 << 30,
	};

	return load((const char *)codes + offset, VECTOR_BYTES);
}

ALWAYS_INLINE vector levels(vector is_plus, vector is_minus, float threshold)
{
	vector magnitude = (vector)(threshold - (vector_f32){0});

	return ((is_plus | is_minus) & magnitude) | is_minus << 31;
}

ALWAYS_INLINE uint32_t merge_elements(vector codes)
{
	typedef uint64_t part __attribute__((vector_size(16)));
	union {
		vector whole;
		part parts[VECTOR_BYTES / sizeof(part)];
	} split = {codes};

#pragma GCC unroll 4
	for (size_t i = 1; i < ARRAY_SIZE(split.parts); i++)
		split.parts[0] |= split.parts[i];

	uint64_t pair = split.parts[0][0] | split.parts[0][1];

	return (uint32_t)(pair | pair >> 32);
}

ALWAYS_INLINE uint32_t pack_group(const char *values, const char *residual, char *next_residual,
				  float threshold)
{
	vector codes = {0};

#pragma GCC unroll 4
	for (size_t at = 0; at < GROUP_BYTES; at += VECTOR_BYTES) {
		vector before = load(residual + at, VECTOR_BYTES);
		vector_f32 owed = (vector_f32)before + (vector_f32)load(values + at, VECTOR_BYTES);
		vector is_finite = (vector)(((vector)owed & F32_EXPONENT) != F32_EXPONENT);
		vector is_plus = (vector)(owed >= threshold);
		vector is_minus = (vector)(owed <= -threshold);

		owed -= (vector_f32)levels(is_plus, is_minus, threshold);
		store(next_residual + at, (is_finite & (vector)owed) | (~is_finite & before),
		      VECTOR_BYTES);
		codes |= (is_plus & plus_codes(at)) | (is_minus & 2 * plus_codes(at));
	}
	return merge_elements(codes);
}

ALWAYS_INLINE void unpack_group(char *values, uint32_t word, float threshold)
{
#pragma GCC unroll 4
	for (size_t at = 0; at < GROUP_BYTES; at += VECTOR_BYTES) {
		vector plus = plus_codes(at), codes = word & 3 * plus;

		store(values + at,
		      levels((vector)(codes == plus), (vector)(codes == 2 * plus), threshold),
		      VECTOR_BYTES);
	}
}

static void pack_2bit(uint8_t *packed, const char *values, const float *residual,
		      float *next_residual, float threshold, size_t count)
{
	size_t rest = count % GROUP, whole = count - rest;
	uint32_t word;

	for (size_t i = 0; i < whole; i += GROUP) {
		word = pack_group(values + i * sizeof(float), (const char *)(residual + i),
				  (char *)(next_residual + i), threshold);
		memcpy(packed + i / CODES_PER_BYTE, &word, sizeof(word));
	}
	if (!rest)
		return;

	char last_values[GROUP_BYTES] = {0}, last_residual[GROUP_BYTES] = {0};

	memcpy(last_values, values + whole * sizeof(float), rest * sizeof(float));
	memcpy(last_residual, residual + whole, rest * sizeof(float));
	word = pack_group(last_values, last_residual, last_residual, threshold);
	memcpy(next_residual + whole, last_residual, rest * sizeof(float));
	memcpy(packed + whole / CODES_PER_BYTE, &word, div_up(rest, CODES_PER_BYTE));
}

static void unpack_2bit(float *values, const uint8_t *packed, float threshold, size_t count)
{
	size_t rest = count % GROUP, whole = count - rest;
	uint32_t word = 0;

	for (size_t i = 0; i < whole; i += GROUP) {
		memcpy(&word, packed + i / CODES_PER_BYTE, sizeof(word));
		unpack_group((char *)(values + i), word, threshold);
	}
	if (!rest)
		return;

	char last_values[GROUP_BYTES];

	memcpy(&word, packed + whole / CODES_PER_BYTE, div_up(rest, CODES_PER_BYTE));
	unpack_group(last_values, word, threshold);
	memcpy(values + whole, last_values, rest * sizeof(float));
}
