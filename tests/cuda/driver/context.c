/* Starting, contexts, threads and failures. */
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "internal.h"

enum { MAX_DEPTH = 8 };

struct driver driver = {.copy_limit = UINT64_MAX, .pin_limit = UINT64_MAX};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic pid_t starter;
static _Thread_local cu_context stack[MAX_DEPTH];
static _Thread_local unsigned depth, capture_mode = CU_CAPTURE_GLOBAL;

void violation(const char *format, ...)
{
	char text[256];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	fprintf(stderr, "cuda stand-in: %s\n", text);
	abort();
}

cu_context current_context(void)
{
	return depth ? stack[depth - 1] : NULL;
}

cu_result begin_call(const char *call, unsigned needs)
{
	if (starter != getpid())
		return CU_NOT_INITIALIZED;
	pthread_mutex_lock(&lock);
	if (driver.failure == CU_SHUTTING_DOWN || (driver.failure && needs))
		return end_call(driver.failure);
	if (needs & NEEDS_CONTEXT && (!depth || !current_context()->retains))
		violation("%s on a thread with no context", call);
	if (needs & SPOILS_CAPTURE && driver.global_captures && capture_mode != CU_CAPTURE_RELAXED)
		violation("%s spoils the capture of a graph", call);
	return CU_OK;
}

cu_result end_call(cu_result result)
{
	pthread_mutex_unlock(&lock);
	return result;
}

void *new_object(size_t size, uint64_t *count)
{
	void *object = calloc(1, size);

	if (!object)
		violation("out of memory");
	current_context()->objects++;
	driver.counts.creations++;
	++*count;
	return object;
}

void free_object(void *object, cu_context context, uint64_t *count)
{
	context->objects--;
	--*count;
	free(object);
}

cu_result cuInit(unsigned flags)
{
	if (starter && starter != getpid())
		return CU_NOT_INITIALIZED;
	pthread_mutex_lock(&lock);
	if (!starter) {
		const char *seed = getenv("CUDA_STAND_IN_SEED");

		driver.random = seed ? strtoull(seed, NULL, 10) : 1;
		for (cu_context at = driver.contexts; at < driver.contexts + DEVICES; at++) {
			at->legacy.context = at;
			list_init(&at->legacy.work);
			list_init(&at->streams);
		}
		starter = getpid();
	}
	return end_call(flags ? CU_INVALID_VALUE : CU_OK);
}

cu_result cuGetErrorName(cu_result result, const char **name)
{
#define NAME_IF_ERROR(ours, theirs, value)                                                         \
	if (result == (value) && strncmp(#theirs, "CUDA_", 5) == 0)                                \
		*name = #theirs;
	*name = NULL;
	CUDA_CONSTANTS(NAME_IF_ERROR)
	TEST_CUDA_CONSTANTS(NAME_IF_ERROR)
	return *name ? CU_OK : CU_INVALID_VALUE;
}

cu_result cuDeviceGet(int *device, int ordinal)
{
	BEGIN_CALL(0);
	*device = ordinal;
	return end_call((unsigned)ordinal < DEVICES ? CU_OK : CU_INVALID_DEVICE);
}

cu_result cuDevicePrimaryCtxRetain(cu_context *context, int device)
{
	BEGIN_CALL(0);
	if ((unsigned)device >= DEVICES)
		return end_call(CU_INVALID_DEVICE);
	*context = &driver.contexts[device];
	(*context)->retains++;
	driver.counts.retains++;
	return end_call(CU_OK);
}

cu_result cuDevicePrimaryCtxRelease_v2(int device)
{
	BEGIN_CALL(0);

	cu_context context = &driver.contexts[device];

	if (!context->retains)
		violation("a context is released more often than it was retained");
	driver.counts.retains--;
	if (!--context->retains && context->objects && !driver.failure)
		violation("a context's last release leaks %u objects", context->objects);
	return end_call(CU_OK);
}

cu_result cuCtxPushCurrent_v2(cu_context context)
{
	BEGIN_CALL(0);
	if (!context->retains || depth == MAX_DEPTH)
		violation("a context is pushed that isn't retained, or contexts are never popped");
	stack[depth++] = context;
	return end_call(CU_OK);
}

cu_result cuCtxPopCurrent_v2(cu_context *context)
{
	BEGIN_CALL(0);
	if (!depth)
		violation("a context is popped that wasn't pushed");
	*context = stack[--depth];
	return end_call(CU_OK);
}

cu_result cuCtxGetCurrent(cu_context *context)
{
	BEGIN_CALL(0);
	*context = current_context();
	return end_call(CU_OK);
}

cu_result cuThreadExchangeStreamCaptureMode(unsigned *mode)
{
	unsigned before = capture_mode;

	BEGIN_CALL(0);
	capture_mode = *mode;
	*mode = before;
	return end_call(CU_OK);
}

cu_result cuda_stand_in_fault(void)
{
	BEGIN_CALL(0);
	driver.failure = CU_ILLEGAL_ADDRESS;
	return end_call(CU_OK);
}

cu_result cuda_stand_in_shut_down(void)
{
	BEGIN_CALL(0);
	driver.failure = CU_SHUTTING_DOWN;
	return end_call(CU_OK);
}

cu_result cuda_stand_in_limit_copies(uint64_t bytes)
{
	BEGIN_CALL(0);
	driver.copy_limit = bytes;
	return end_call(CU_OK);
}

cu_result cuda_stand_in_limit_pinning(uint64_t bytes)
{
	BEGIN_CALL(0);
	driver.pin_limit = bytes;
	return end_call(CU_OK);
}

cu_result cuda_stand_in_count(struct stand_in_counts *counts)
{
	BEGIN_CALL(0);
	*counts = driver.counts;
	return end_call(CU_OK);
}
