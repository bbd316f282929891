/* What the unit tests share. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/util.h"

#include <cmocka.h>

#define TEST(name) static void name(void **state __attribute__((unused)))
#define STRINGS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* The call returns this status, and its message has each of the words. */
#define assert_refused(call, status, ...)                                                          \
	do {                                                                                       \
		assert_int_equal(call, status);                                                    \
		assert_message_has(STRINGS(__VA_ARGS__));                                          \
	} while (0)

static inline void assert_message_has(const char *const *words)
{
	for (; *words; words++)
		if (!strstr(kvl_error(), *words))
			fail_msg("\"%s\" is not in: %s", *words, kvl_error());
}

/* The same sequence on every machine, so that a failure can be repeated. */
static inline uint32_t random_below(uint64_t *seed, uint64_t limit)
{
	*seed = *seed * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
	return (*seed >> 32) % limit;
}
