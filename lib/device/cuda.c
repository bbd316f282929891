#include "device/cuda.h"

#include <dlfcn.h>

#define DRIVER "libcuda.so.1"

static int find_calls(struct cuda *cuda, void *library)
{
#define CUDA_LIST_CALL(name, suffix, parameters)                                                   \
	{#name #suffix, offsetof(struct cuda, name##suffix)},
	static const struct {
		const char *name;
		size_t offset;
	} calls[] = {CUDA_CALLS(CUDA_LIST_CALL)};

	for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
		void *call = dlsym(library, calls[i].name);

		if (!call)
			return kvi_fail(
				-ENODEV,
				"the CUDA driver has no %s; install one for CUDA 11 or later",
				calls[i].name);
		memcpy((char *)cuda + calls[i].offset, &call, sizeof(call));
	}
	return 0;
}

int kvi_cuda_load(struct cuda *cuda)
{
	void *library = dlopen(DRIVER, RTLD_NOW | RTLD_NODELETE);

	if (!library)
		return kvi_fail(-ENODEV,
				"device memory needs NVIDIA's driver, which can't be loaded: %s. "
				"Install it, or give the container its GPUs",
				dlerror()); /* NOLINT(concurrency-mt-unsafe): it is per thread */

	int status = find_calls(cuda, library);
	cu_result result = status ? CU_OK : cuda->cuInit(0);

	dlclose(library);
	if (!result)
		return status;
	return kvi_fail(-ENODEV, "the CUDA driver can't start (%s): %s",
			kvi_cuda_error(cuda, result),
			result == CU_NOT_INITIALIZED
				? "a process that was forked after its parent used CUDA can't use "
				  "it. Start workers by exec or spawn"
				: "check nvidia-smi and CUDA_VISIBLE_DEVICES");
}

const char *kvi_cuda_error(const struct cuda *cuda, cu_result result)
{
	const char *name = NULL;

	return cuda->cuGetErrorName(result, &name) || !name ? "an unknown error" : name;
}

/* Of memory that the driver doesn't know, the query succeeds and may leave the answers alone. */
static cu_result find_device(const struct cuda *cuda, cu_address address, int *ordinal)
{
	unsigned questions[] = {CU_ASK_MEMORY_TYPE, CU_ASK_DEVICE}, type = 0;
	void *answers[] = {&type, ordinal};
	cu_result result =
		cuda->cuPointerGetAttributes(ARRAY_SIZE(questions), questions, answers, address);

	if (type != CU_DEVICE_MEMORY)
		*ordinal = -1;
	return result;
}

/* Not by the allocation's size: a tensor may span several mappings. */
int kvi_cuda_locate(const struct cuda *cuda, const void *start, uint64_t bytes, int *ordinal)
{
	int last = -1;
	cu_result result = find_device(cuda, (uintptr_t)start, ordinal);

	if (!result)
		result = find_device(cuda, (uintptr_t)start + bytes - 1, &last);
	if (result)
		return kvi_fail(-EIO, "the CUDA driver has failed (%s)",
				kvi_cuda_error(cuda, result));
	if (*ordinal >= 0 && last != *ordinal)
		return kvi_fail(-EINVAL,
				"%" PRIu64 " bytes at %p run past the memory of CUDA device %d",
				bytes, start, *ordinal);
	return 0;
}

cu_result kvi_cuda_enter(const struct cuda *cuda, cu_context context, unsigned *capture_mode)
{
	cu_result result = cuda->cuCtxPushCurrent_v2(context);

	*capture_mode = CU_CAPTURE_RELAXED;
	if (result)
		return result;
	result = cuda->cuThreadExchangeStreamCaptureMode(capture_mode);
	if (result)
		cuda->cuCtxPopCurrent_v2(&context);
	return result;
}

void kvi_cuda_leave(const struct cuda *cuda, unsigned capture_mode)
{
	cu_context context;

	cuda->cuThreadExchangeStreamCaptureMode(&capture_mode);
	cuda->cuCtxPopCurrent_v2(&context);
}
