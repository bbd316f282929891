#include "device/stage.h"

#include "base/array.h"
#include "base/text.h"

static bool take_news(struct poller *poller)
{
	struct stager *stager = container_of(poller, struct stager, poller);

	if (!stager->copier.has_news)
		return false;
	for (struct copy_job *job; (job = kvi_copier_take_news(&stager->copier));) {
		struct stage *stage = container_of(job, struct stage, job);

		if (stage->advance)
			stage->advance(stage);
	}
	if (kvi_copier_has_fault(&stager->copier))
		stager->handler->fault(stager->owner);
	return true;
}

/* The copier rings whether anybody sleeps or not. */
static void arm(struct poller *poller)
{
	(void)poller;
}

void kvi_stager_init(struct stager *stager, uint64_t spin_time)
{
	stager->poller = (struct poller){.poll = take_news, .arm = arm};
	list_init(&stager->poller.node);
	list_init(&stager->spares);
	pthread_mutex_init(&stager->driver_lock, NULL);
	kvi_copier_init(&stager->copier, spin_time);
}

static void free_stage(struct stage *stage)
{
	const struct cuda *cuda = &stage->stager->copier.cuda;
	unsigned mode;

	if (stage->job.event && !kvi_cuda_enter(cuda, stage->job.gpu->context, &mode)) {
		cuda->cuEventDestroy_v2(stage->job.event);
		kvi_cuda_leave(cuda, mode);
	}
	free(stage->room);
	free(stage);
}

void kvi_stager_destroy(struct stager *stager)
{
	list_remove(&stager->poller.node);
	list_drain(struct stage, stage, &stager->spares, node)
		free_stage(stage);
	kvi_copier_destroy(&stager->copier);
	pthread_mutex_destroy(&stager->driver_lock);
}

int kvi_stager_pin(struct stager *stager, const struct region *region)
{
	const struct cuda *cuda = &stager->copier.cuda;
	unsigned mode;
	cu_result result = kvi_cuda_enter(cuda, stager->home->context, &mode);

	if (!result) {
		result = cuda->cuMemHostRegister_v2(region->base, region->size, CU_PIN_PORTABLE);
		kvi_cuda_leave(cuda, mode);
	}
	if (!result)
		return 0;
	return kvi_fail(-ENOMEM,
			"the CUDA driver can't pin %s more of host memory (%s); have fewer or "
			"smaller ops on device memory pending",
			kvi_bytes_text(region->size).text, kvi_cuda_error(cuda, result));
}

void kvi_stager_unpin(struct stager *stager, const struct region *region)
{
	const struct cuda *cuda = &stager->copier.cuda;
	unsigned mode;

	if (kvi_cuda_enter(cuda, stager->home->context, &mode))
		return;
	cuda->cuMemHostUnregister(region->base);
	kvi_cuda_leave(cuda, mode);
}

int kvi_check_on_device(const struct kvl_op *args, bool is_in_place)
{
	if (args->on_device & ~(uint64_t)KVL_ON_DEVICE)
		return kvi_fail(-EINVAL,
				"on_device is %#" PRIx64
				", but must be made of KVL_SRC_ON_DEVICE and KVL_DST_ON_DEVICE",
				args->on_device);
	if (is_in_place && args->on_device != KVL_ON_DEVICE)
		return kvi_fail(-EINVAL,
				"it works in place, but on_device says that only %s is on a "
				"device; use KVL_ON_DEVICE",
				args->on_device == KVL_SRC_ON_DEVICE ? "src" : "dst");
	return 0;
}

static int load_driver(struct stager *stager)
{
	pthread_mutex_lock(&stager->driver_lock);

	int status = stager->is_loaded ? 0 : kvi_cuda_load(&stager->copier.cuda);

	stager->is_loaded = !status;
	pthread_mutex_unlock(&stager->driver_lock);
	return status;
}

int kvi_stage_plan_add_any(struct stager *stager, struct stage_plan *plan, const void *start,
			   uint64_t bytes, bool *is_on_device)
{
	int ordinal, status = plan->has_device ? 0 : load_driver(stager);

	if (!status)
		status = kvi_cuda_locate(&stager->copier.cuda, start, bytes, &ordinal);
	*is_on_device = !status && ordinal >= 0;
	if (!*is_on_device)
		return status;
	if (plan->has_device && ordinal != plan->ordinal)
		return kvi_fail(-EINVAL,
				"its buffers are on CUDA devices %d and %d, and not on one",
				plan->ordinal, ordinal);
	plan->has_device = true;
	plan->ordinal = ordinal;
	plan->bytes += stage_room(bytes);
	return 0;
}

int kvi_stage_plan_add(struct stager *stager, struct stage_plan *plan, const void *start,
		       uint64_t bytes)
{
	bool is_on_device;
	int status = kvi_stage_plan_add_any(stager, plan, start, bytes, &is_on_device);

	if (!status && !is_on_device)
		return kvi_fail(-EINVAL, "on_device is set, but %p is not memory of a CUDA device",
				start);
	return status;
}

/* One with an event of that device, or else a new one. NULL when memory runs out. */
static struct stage *take_stage(struct stager *stager, int ordinal)
{
	list_for_each(struct stage, spare, &stager->spares, node) {
		if (!spare->job.event || spare->job.gpu->ordinal == ordinal) {
			list_remove(&spare->node);
			return spare;
		}
	}

	struct stage *stage = calloc(1, sizeof(*stage));

	if (stage)
		stage->stager = stager;
	return stage;
}

static void keep_stage(struct stage *stage)
{
	list_append(stage->stager->spares.next, &stage->node);
}

/* Without the lock. */
static int begin_job(struct stage *stage, int ordinal, void *stream, int32_t priority)
{
	struct stager *stager = stage->stager;

	pthread_mutex_lock(&stager->driver_lock);

	int status = kvi_copier_find_gpu(&stager->copier, ordinal, &stage->job.gpu);

	if (!status && !stager->home)
		stager->home = stage->job.gpu;
	if (!status)
		status = kvi_job_begin(&stage->job, stream, priority);
	pthread_mutex_unlock(&stager->driver_lock);
	return status;
}

int kvi_stage_open(struct stager *stager, const struct stage_plan *plan, void *stream,
		   int32_t priority, struct stage **opened)
{
	struct stage *stage = take_stage(stager, plan->ordinal);
	int status = 0;

	if (!stage)
		return kvi_fail_memory("an op");
	if (!stager->is_polled) {
		stager->copier.doorbell = stager->reactor->doorbell;
		list_append(&stager->reactor->pollers, &stager->poller.node);
		stager->is_polled = true;
	}
	stage->advance = NULL;
	if (!array_reserve(stage->room, stage->capacity,
			   plan->copies[TO_HOST] + plan->copies[TO_DEVICE])) {
		keep_stage(stage);
		return kvi_fail_memory("an op");
	}
	lock_release(stager->lock);
	status = begin_job(stage, plan->ordinal, stream, priority);
	kvi_lock(stager->lock);
	if (!status && (status = stager->handler->alloc(stager->owner, plan->bytes, &stage->block)))
		kvi_job_end(&stage->job);
	if (status) {
		keep_stage(stage);
		return status;
	}
	stage->job.copies[TO_HOST] = stage->room;
	stage->job.copies[TO_DEVICE] = stage->room + plan->copies[TO_HOST];
	*opened = stage;
	return 0;
}

void kvi_stage_close(struct stage *stage)
{
	kvi_job_end(&stage->job);
	stage->stager->handler->free(stage->stager->owner, &stage->block);
	keep_stage(stage);
}

struct copy *kvi_stage_add_copy(struct stage *stage, enum direction direction, char *host,
				const void *device, uint64_t bytes)
{
	struct copy *copy = &stage->job.copies[direction][stage->job.counts[direction]++];

	*copy = (struct copy){.job = &stage->job,
			      .direction = direction,
			      .host = host,
			      .device = (uintptr_t)device,
			      .bytes = bytes};
	list_init(&copy->node);
	return copy;
}

void kvi_stage_repeat_copy(struct copy *copy, const void *device, uint64_t bytes)
{
	copy->device = (uintptr_t)device;
	copy->bytes = bytes;
	copy->done = copy->allowed = copy->issued = copy->finished = 0;
	kvi_copy_allow(copy, bytes);
}

static int compare_with_copy(const void *host, const void *copy)
{
	uintptr_t left = (uintptr_t)host, right = (uintptr_t)((const struct copy *)copy)->host;

	return (left > right) - (left < right);
}

struct copy *kvi_stage_find_copy(const struct stage *stage, enum direction direction,
				 const char *host, uint64_t bytes)
{
	struct copy *copy =
		!host ? NULL
		      : bsearch(host, stage->job.copies[direction], stage->job.counts[direction],
				sizeof(*copy), compare_with_copy);

	return copy && copy->bytes == bytes ? copy : NULL;
}

void kvi_stage_allow(struct stage *stage, enum direction direction)
{
	stage_for_each_copy(copy, stage, direction)
		kvi_copy_allow(copy, copy->bytes);
}

static bool has_loaded(const struct stage *stage, uint64_t bytes)
{
	stage_for_each_copy(copy, stage, TO_HOST)
		if (copy->done < min_u64(copy->bytes, bytes))
			return false;
	return stage->job.is_clear;
}

bool kvi_stage_has_begun(const struct stage *stage)
{
	return has_loaded(stage, COPY_PART_BYTES);
}

bool kvi_stage_is_loaded(const struct stage *stage)
{
	return has_loaded(stage, UINT64_MAX);
}
