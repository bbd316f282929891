/*
 * What the cases share. They use a device only through the driver's API, so they run on the
 * stand-in that $CUDA_STAND_IN names, or without that on this host's GPU.
 */
#pragma once

#include "../conformance/support.h"
#include "driver/stand_in.h"

#define PART_BYTES (1 * MiB)

/* The stand-in's own calls are NULL on a GPU. */
extern struct gpu_calls {
	CUDA_CALLS(CUDA_DECLARE_CALL)
	TEST_CUDA_CALLS(CUDA_DECLARE_CALL)
	STAND_IN_CALLS(CUDA_DECLARE_CALL)
} gpu;

/* For a test's own process, which must not start the driver: its children couldn't use it. */
bool has_stand_in(void);
bool has_driver(void);

#define GPU_TEST_IF(condition, reason, name)                                                       \
	static void name##_body(void);                                                             \
	TEST(name)                                                                                 \
	{                                                                                          \
		if (!(condition))                                                                  \
			SKIP(reason);                                                              \
		name##_body();                                                                     \
	}                                                                                          \
	static void name##_body(void)
#define GPU_TEST(name) GPU_TEST_IF(has_driver(), "no GPU, and $CUDA_STAND_IN isn't set", name)
#define STAND_IN_TEST(name) GPU_TEST_IF(has_stand_in(), "only the stand-in can do this", name)

/* $CUDA_STAND_IN_SEED, or 1. */
uint64_t test_seed(void);

/* Loads and starts the driver, and gives this thread the context of device 0. */
void gpu_start(void);
cu_stream gpu_stream(void);
struct stand_in_counts gpu_counts(void);

/* Device memory lasts as long as the process. */
void *gpu_alloc(size_t bytes);
/* These are over when they return, and wait for no stream of gpu_stream's. */
void gpu_write(void *device, const void *host, size_t bytes);
void gpu_read(void *host, const void *device, size_t bytes);
int32_t *gpu_ints(size_t bytes, int32_t value);
#define CHECK_GPU_INTS(device, bytes, value)                                                       \
	check_gpu_ints(__FILE__, __LINE__, device, bytes, value)
void check_gpu_ints(const char *file, int line, const void *device, size_t bytes, int32_t value);

/* Work on a stream, as a kernel would be. */
void gpu_fill(void *device, size_t bytes, int32_t value, cu_stream stream);

/*
 * A gate holds a stream's later work back until any process of the job opens it. A GPU may wait for
 * all streams when it pins or allocates, so run an op once before it goes behind a gate.
 */
void gate_shut(struct job *job, cu_stream stream);
void gate_open(struct job *job);

#define ON_GPU(...) KVL_OP(.on_device = KVL_ON_DEVICE, __VA_ARGS__)

kvl_group *open_world(kvl_node *node);
int submit(kvl_node *node, struct kvl_op op);
kvl_request start(kvl_node *node, struct kvl_op op);
