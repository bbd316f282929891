#include "gpu.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

struct gpu_calls gpu;

bool has_stand_in(void)
{
	return getenv("CUDA_STAND_IN");
}

static bool load_driver(void)
{
	const char *stand_in = getenv("CUDA_STAND_IN");
	void *library = dlopen(stand_in ? stand_in : "libcuda.so.1", RTLD_NOW);

	if (!library)
		return false;
#define FIND_CALL(name, suffix, parameters)                                                        \
	memcpy((void *)&gpu.name##suffix, (void *)&(void *){dlsym(library, #name #suffix)},        \
	       sizeof(void *));
	CUDA_CALLS(FIND_CALL)
	TEST_CUDA_CALLS(FIND_CALL)
	STAND_IN_CALLS(FIND_CALL)
	return gpu.cuInit(0) == CU_OK;
}

bool has_driver(void)
{
	static int status = -1;

	if (has_stand_in())
		return true;
	if (status < 0) {
		pid_t child = fork();

		CHECK(child >= 0);
		if (!child)
			_exit(!load_driver());
		CHECK_EQ(waitpid(child, &status, 0), child);
	}
	return status == 0;
}

uint64_t test_seed(void)
{
	const char *seed = getenv("CUDA_STAND_IN_SEED");

	return seed ? strtoull(seed, NULL, 10) : 1;
}

void gpu_start(void)
{
	cu_context context;

	CHECK(load_driver());
	CHECK_OK(gpu.cuDevicePrimaryCtxRetain(&context, 0));
	CHECK_OK(gpu.cuCtxPushCurrent_v2(context));
}

cu_stream gpu_stream(void)
{
	cu_stream stream;

	CHECK_OK(gpu.cuStreamCreate(&stream, CU_NON_BLOCKING));
	return stream;
}

struct stand_in_counts gpu_counts(void)
{
	struct stand_in_counts counts;

	CHECK_OK(gpu.cuda_stand_in_count(&counts));
	return counts;
}

void *gpu_alloc(size_t bytes)
{
	cu_address address;

	CHECK_OK(gpu.cuMemAlloc_v2(&address, bytes));
	return (void *)(uintptr_t)address;
}

/* From pageable memory, the copy may return before the device has the bytes. */
void gpu_write(void *device, const void *host, size_t bytes)
{
	CHECK_OK(gpu.cuMemcpyHtoD_v2((uintptr_t)device, host, bytes));
	CHECK_OK(gpu.cuStreamSynchronize(NULL));
}

void gpu_read(void *host, const void *device, size_t bytes)
{
	CHECK_OK(gpu.cuMemcpyDtoH_v2(host, (uintptr_t)device, bytes));
}

void gpu_fill(void *device, size_t bytes, int32_t value, cu_stream stream)
{
	CHECK_OK(gpu.cuMemsetD32Async((uintptr_t)device, (unsigned)value, bytes / sizeof(value),
				      stream));
}

int32_t *gpu_ints(size_t bytes, int32_t value)
{
	int32_t *device = gpu_alloc(bytes);

	gpu_fill(device, bytes, value, NULL);
	CHECK_OK(gpu.cuStreamSynchronize(NULL));
	return device;
}

void check_gpu_ints(const char *file, int line, const void *device, size_t bytes, int32_t value)
{
	int32_t *host = malloc(bytes);

	CHECK(host);
	gpu_read(host, device, bytes);
	check_ints(file, line, host, bytes, value);
	free(host);
}

/* It counts the openings, in the first page of the job's shared memory. */
void gate_shut(struct job *job, cu_stream stream)
{
	static cu_address word;
	static uint32_t shuttings;

	if (!word) {
		CHECK_OK(gpu.cuMemHostRegister_v2(job->shared, (size_t)getpagesize(),
						  CU_PIN_MAPPED));
		CHECK_OK(gpu.cuMemHostGetDevicePointer_v2(&word, job->shared, 0));
	}
	CHECK_OK(gpu.cuStreamWaitValue32_v2(stream, word, ++shuttings, CU_WAIT_AT_LEAST));
}

void gate_open(struct job *job)
{
	atomic_fetch_add((_Atomic uint32_t *)job->shared, 1);
}

kvl_group *open_world(kvl_node *node)
{
	kvl_group *group;

	CHECK_OK(kvl_group_open(node, "world", NULL, 0, &group));
	return group;
}

int submit(kvl_node *node, struct kvl_op op)
{
	return kvl_submit(node, &op, 1, NULL);
}

kvl_request start(kvl_node *node, struct kvl_op op)
{
	kvl_request request;

	CHECK_OK(kvl_submit(node, &op, 1, &request));
	return request;
}
