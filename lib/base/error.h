/* The calling thread's error message. A function that returns a negative errno has set it. */
#pragma once

#include "base/util.h"

enum { ERROR_MAX = 768 };

/* A failure kept for later, or for another thread. */
struct failure {
	int status; /* 0 until something fails */
	char message[ERROR_MAX];
};

/* The arguments may include kvl_error(), to put context around a callee's message. */
void kvi_error_set(const char *format, ...) PRINTF_LIKE(1, 2) COLD;
/* Appends ": " and the text of errno, and returns -errno. */
int kvi_error_set_errno(const char *format, ...) PRINTF_LIKE(1, 2);

/* Macros, so that compilers and analysers see the value. */
#define kvi_fail(status, ...) (kvi_error_set(__VA_ARGS__), (status))
#define kvi_fail_errno(...) kvi_negative(kvi_error_set_errno(__VA_ARGS__))
#define kvi_fail_memory(what) kvi_fail(-ENOMEM, "out of memory for %s", what)

static inline int kvi_negative(int status)
{
	return status < 0 ? status : -EIO;
}

/* Keeps the first failure only: later ones are its effects. */
void kvi_failure_set(struct failure *failure, int status, const char *format, ...)
	PRINTF_LIKE(3, 4);
/* Makes the failure this thread's error and returns its status; 0 if there is none. */
int kvi_failure_raise(const struct failure *failure);
