/* What the stand-in's files share. One lock guards it all. */
#pragma once

#include "base/list.h"
#include "stand_in.h"

CUDA_CALLS(STAND_IN_DECLARE)
TEST_CUDA_CALLS(STAND_IN_DECLARE)

#pragma GCC visibility push(hidden)

enum { DEVICES = 2 };

struct CUstream_st {
	struct list node, work;
	cu_context context;
	bool is_blocking; /* it and the legacy default stream wait for each other */
	bool is_capturing;
};

struct CUctx_st {
	unsigned retains;
	unsigned objects; /* streams, events and pinned ranges */
	struct CUstream_st legacy;
	struct list streams;
};

extern struct driver {
	struct CUctx_st contexts[DEVICES];
	struct stand_in_counts counts;
	uint64_t copy_limit, pin_limit;
	unsigned global_captures;
	cu_result failure;
	uint64_t random;
} driver;

/* What a call needs of its thread. */
enum { NEEDS_CONTEXT = 1, SPOILS_CAPTURE = 2 };

/* Takes the lock, unless it returns an error. */
cu_result begin_call(const char *call, unsigned needs);
cu_result end_call(cu_result result);

#define BEGIN_CALL(needs)                                                                          \
	do {                                                                                       \
		cu_result refusal = begin_call(__func__, needs);                                   \
		if (refusal)                                                                       \
			return refusal;                                                            \
	} while (0)

__attribute__((noreturn)) void violation(const char *format, ...) PRINTF_LIKE(1, 2);
cu_context current_context(void);
/* Counts a new object of the current context, and gives it zeroed. */
void *new_object(size_t size, uint64_t *count);
void free_object(void *object, cu_context context, uint64_t *count);

/* ---- memory.c ------------------------------------------------------------------------------- */

/* The memory behind a range, which must be the current context's. */
char *device_memory(cu_address address, size_t bytes);
/* The range must be pinned for the current context. Returns its count of copies in flight. */
unsigned *pinned_memory(const void *start, size_t bytes);

/* ---- streams.c ------------------------------------------------------------------------------ */

/* These release the lock while they wait. */
void finish_stream(cu_stream stream);
void finish_context(cu_context context);

#pragma GCC visibility pop
