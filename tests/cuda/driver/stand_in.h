/*
 * A strict stand-in for libcuda.so.1, with two devices and no threads.
 *
 *   - The CPU faults on a device address.
 *   - A stream's work runs only when the host learns that it has, which is as late as the rules
 *     allow. Some copies run at once instead, as early as they allow. A copy to the host fills its
 *     destination with rubbish until then.
 *   - A call that a real driver refuses gets its error. One that it would accept, to go wrong or
 *     slow later, is printed after "cuda stand-in: ", and the process aborts.
 *
 * $CUDA_STAND_IN_SEED seeds its choices. The calls below are its own; those of the real driver are
 * in device/cuda.h and in TEST_CUDA_CALLS.
 */
#pragma once

#include "device/cuda.h"

/* A device address is that of the memory behind it, with a bit that no host address has. */
#define STAND_IN_DEVICE_BIT (1ULL << 54)

#define TEST_CUDA_CONSTANTS(X)                                                                     \
	X(CU_INVALID_VALUE, CUDA_ERROR_INVALID_VALUE, 1)                                           \
	X(CU_SHUTTING_DOWN, CUDA_ERROR_DEINITIALIZED, 4)                                           \
	X(CU_INVALID_DEVICE, CUDA_ERROR_INVALID_DEVICE, 101)                                       \
	X(CU_ILLEGAL_ADDRESS, CUDA_ERROR_ILLEGAL_ADDRESS, 700)                                     \
	X(CU_ALREADY_PINNED, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, 712)                       \
	X(CU_HOST_MEMORY, CU_MEMORYTYPE_HOST, 1)                                                   \
	X(CU_PIN_MAPPED, CU_MEMHOSTREGISTER_DEVICEMAP, 2)                                          \
	X(CU_CAPTURE_GLOBAL, CU_STREAM_CAPTURE_MODE_GLOBAL, 0)                                     \
	X(CU_WAIT_AT_LEAST, CU_STREAM_WAIT_VALUE_GEQ, 0)

#define TEST_CUDA_CALLS(X)                                                                         \
	X(cuCtxGetCurrent, , (cu_context *))                                                       \
	X(cuMemAlloc, _v2, (cu_address *, size_t))                                                 \
	X(cuMemFree, _v2, (cu_address))                                                            \
	X(cuMemcpyHtoD, _v2, (cu_address, const void *, size_t))                                   \
	X(cuMemcpyDtoH, _v2, (void *, cu_address, size_t))                                         \
	X(cuMemsetD32Async, , (cu_address, unsigned, size_t, cu_stream))                           \
	X(cuMemHostGetDevicePointer, _v2, (cu_address *, void *, unsigned))                        \
	X(cuStreamWaitValue32, _v2, (cu_stream, cu_address, uint32_t, unsigned))                   \
	X(cuStreamBeginCapture, _v2, (cu_stream, unsigned))                                        \
	X(cuStreamEndCapture, , (cu_stream, struct CUgraph_st **))

struct CUgraph_st;
enum { TEST_CUDA_CONSTANTS(CUDA_DECLARE_CONSTANT) };

struct stand_in_counts {
	uint64_t streams, events, pins, retains; /* that are held now */
	uint64_t creations;                      /* of all those, ever */
	uint64_t pinned_bytes;
	uint64_t copies_in_flight;
	uint64_t bytes_to_host, bytes_to_device; /* by asynchronous copies that have run */
};

#define STAND_IN_CALLS(X)                                                                          \
	/* From now on any host address, with the bit set, is memory of device 0. */               \
	X(cuda_stand_in_adopt_host_memory, , (void))                                               \
	/* Drops all work. Every later call fails, as after an illegal address. */                 \
	X(cuda_stand_in_fault, , (void))                                                           \
	/* Likewise, as when the process is exiting. */                                            \
	X(cuda_stand_in_shut_down, , (void))                                                       \
	/* Copies to the host stall where `bytes_to_host` would exceed this. */                    \
	X(cuda_stand_in_limit_copies, , (uint64_t))                                                \
	X(cuda_stand_in_limit_pinning, , (uint64_t))                                               \
	X(cuda_stand_in_count, , (struct stand_in_counts *))

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares */
#define STAND_IN_DECLARE(name, suffix, parameters) cu_result name##suffix parameters;

STAND_IN_CALLS(STAND_IN_DECLARE)
