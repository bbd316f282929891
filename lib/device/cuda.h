/*
 * The part of the CUDA driver's API that staging uses. It is declared here and loaded at run time,
 * so that building needs no toolkit. tests/cuda/declarations.c compares it with the toolkit's.
 */
#pragma once

#include "base/error.h"

typedef unsigned cu_result;
typedef unsigned long long cu_address;
typedef struct CUctx_st *cu_context;
typedef struct CUstream_st *cu_stream;
typedef struct CUevent_st *cu_event;

/* X(our name, the toolkit's, value) */
#define CUDA_CONSTANTS(X)                                                                          \
	X(CU_OK, CUDA_SUCCESS, 0)                                                                  \
	X(CU_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY, 2)                                           \
	X(CU_NOT_INITIALIZED, CUDA_ERROR_NOT_INITIALIZED, 3)                                       \
	X(CU_INVALID_CONTEXT, CUDA_ERROR_INVALID_CONTEXT, 201)                                     \
	X(CU_INVALID_HANDLE, CUDA_ERROR_INVALID_HANDLE, 400)                                       \
	X(CU_NOT_READY, CUDA_ERROR_NOT_READY, 600)                                                 \
	X(CU_CAPTURE_IMPLICIT, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906)                            \
	X(CU_ASK_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                 \
	X(CU_ASK_DEVICE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                                   \
	X(CU_DEVICE_MEMORY, CU_MEMORYTYPE_DEVICE, 2)                                               \
	X(CU_NON_BLOCKING, CU_STREAM_NON_BLOCKING, 1)                                              \
	X(CU_NO_TIMING, CU_EVENT_DISABLE_TIMING, 2)                                                \
	X(CU_PIN_PORTABLE, CU_MEMHOSTREGISTER_PORTABLE, 1)                                         \
	X(CU_CAPTURE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED, 2)

/* The handle of the calling thread's own default stream. */
#define CU_THREAD_STREAM ((cu_stream)2)

/* X(name, suffix, parameters). Where there is a suffix, the bare name is an older ABI. */
#define CUDA_CALLS(X)                                                                              \
	X(cuInit, , (unsigned))                                                                    \
	X(cuGetErrorName, , (cu_result, const char **))                                            \
	X(cuPointerGetAttributes, , (unsigned, unsigned *, void **, cu_address))                   \
	X(cuDeviceGet, , (int *, int))                                                             \
	X(cuDevicePrimaryCtxRetain, , (cu_context *, int))                                         \
	X(cuDevicePrimaryCtxRelease, _v2, (int))                                                   \
	X(cuCtxPushCurrent, _v2, (cu_context))                                                     \
	X(cuCtxPopCurrent, _v2, (cu_context *))                                                    \
	X(cuThreadExchangeStreamCaptureMode, , (unsigned *))                                       \
	X(cuMemHostRegister, _v2, (void *, size_t, unsigned))                                      \
	X(cuMemHostUnregister, , (void *))                                                         \
	X(cuMemcpyDtoHAsync, _v2, (void *, cu_address, size_t, cu_stream))                         \
	X(cuMemcpyHtoDAsync, _v2, (cu_address, const void *, size_t, cu_stream))                   \
	X(cuStreamCreate, , (cu_stream *, unsigned))                                               \
	X(cuStreamDestroy, _v2, (cu_stream))                                                       \
	X(cuStreamSynchronize, , (cu_stream))                                                      \
	X(cuStreamIsCapturing, , (cu_stream, unsigned *))                                          \
	X(cuEventCreate, , (cu_event *, unsigned))                                                 \
	X(cuEventDestroy, _v2, (cu_event))                                                         \
	X(cuEventRecord, , (cu_event, cu_stream))                                                  \
	X(cuEventQuery, , (cu_event))

/* NOLINTBEGIN(bugprone-macro-parentheses): they declare */
#define CUDA_DECLARE_CONSTANT(name, theirs, value) name = value,
#define CUDA_DECLARE_CALL(name, suffix, parameters) cu_result(*name##suffix) parameters;
/* NOLINTEND(bugprone-macro-parentheses) */

enum { CUDA_CONSTANTS(CUDA_DECLARE_CONSTANT) };

struct cuda {
	CUDA_CALLS(CUDA_DECLARE_CALL)
};

/* Loads and starts the driver, or gives -ENODEV. It stays loaded, as it has threads of its own. */
int kvi_cuda_load(struct cuda *cuda);

/* "CUDA_ERROR_ILLEGAL_ADDRESS" */
const char *kvi_cuda_error(const struct cuda *cuda, cu_result result);

/* The number of the device that has the first and the last of these bytes; -1 for the host. */
int kvi_cuda_locate(const struct cuda *cuda, const void *start, uint64_t bytes, int *ordinal);

/*
 * Between these, the thread has that context, and its calls don't spoil a graph that the program is
 * capturing. Leaving puts back what the thread had. Leave only if entering succeeded.
 */
cu_result kvi_cuda_enter(const struct cuda *cuda, cu_context context, unsigned *capture_mode);
void kvi_cuda_leave(const struct cuda *cuda, unsigned capture_mode);
