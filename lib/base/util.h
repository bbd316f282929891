/* What nearly every file needs. */
#pragma once

#include <errno.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "kvlane.h"

#define KiB ((size_t)1 << 10)
#define MiB ((size_t)1 << 20)
#define GiB ((size_t)1 << 30)
#define CACHE_LINE 64

#define PRINTF_LIKE(format_index, first_arg)                                                       \
	__attribute__((format(printf, format_index, first_arg)))
/* A path that calls such a function is rare, and is compiled out of the way of the others. */
#define COLD __attribute__((cold, noinline))
#define NOINLINE __attribute__((noinline))
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define container_of(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* GCC takes a function that only prefetches for one with no effect, and drops the calls to it. */
static inline void prefetch(const void *address)
{
	__builtin_prefetch(address);
	__asm__ volatile("");
}

static inline void prefetch_bytes(const void *start, size_t bytes)
{
	uintptr_t end = (uintptr_t)start + bytes;

	for (uintptr_t line = (uintptr_t)start & -(uintptr_t)CACHE_LINE; line < end;
	     line += CACHE_LINE)
		prefetch((const void *)line);
}

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
	return a > b ? a : b;
}

static inline uint64_t clamp_u64(uint64_t value, uint64_t low, uint64_t high)
{
	return min_u64(max_u64(value, low), high);
}

static inline uint64_t div_up(uint64_t value, uint64_t unit)
{
	return (value + unit - 1) / unit;
}

static inline uint64_t round_up(uint64_t value, uint64_t unit)
{
	return div_up(value, unit) * unit;
}

/* Whether [offset, offset + bytes) lies in [0, size), with no overflow on a peer's numbers. */
static inline bool range_fits(uint64_t offset, uint64_t bytes, uint64_t size)
{
	return offset <= size && bytes <= size - offset;
}
