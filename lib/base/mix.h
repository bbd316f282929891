#pragma once

#include <stdint.h>

/* The finaliser of SplitMix64: every bit of the result depends on every bit given. */
static inline uint64_t mix_bits(uint64_t bits)
{
	bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
	return bits ^ bits >> 31;
}
