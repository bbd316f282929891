/* Each test runs in an empty folder of its own, and names its files relative to that. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>

#include "base/error.h"

#include <cmocka.h>

#define scratch_test(test) cmocka_unit_test_setup_teardown(test, scratch_enter, scratch_leave)

int scratch_enter(void **state);
int scratch_leave(void **state);

#define assert_ok(call) assert_fails(call, 0, "")
/* The status, and a part of the message. */
#define assert_fails(call, status, part) check_status(call, status, part, __FILE__, __LINE__)
void check_status(int got, int wanted, const char *part, const char *file, int line);

/* Ends the test if memory runs out. */
void *zalloc(size_t bytes);

struct bytes {
	char *data; /* with a NUL after it; free it */
	size_t size;
};

struct bytes read_file(const char *path);
void write_file(const char *path, const void *data, size_t size);
void flip_byte(const char *path, size_t offset, int mask);
size_t file_size(const char *path);

/* `names` is the folder's entries, sorted, with a space between each two. */
void assert_listing(const char *folder, const char *names);
