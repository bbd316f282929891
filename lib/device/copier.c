#include "device/copier.h"

#include "base/reactor.h"

/* Covers a nap at any link's rate, and is all that a job of higher priority waits behind. */
#define WINDOW_BYTES (16 * COPY_PART_BYTES)
/*
 * Events are polled. The driver can wake a thread for only one of them, or by a function on the
 * stream, which would hold up the stream's later work.
 */
#define MIN_NAP (20 * MICROSECOND)
#define MAX_NAP (200 * MICROSECOND)

/* The jobs that wait for one stream of the program's. Only the first one's event is polled. */
struct watch {
	struct list node, jobs;
	cu_stream stream;
	pthread_t thread; /* whose default stream it is, if it is one of those */
};

/* ---- Under the mutex ------------------------------------------------------------------------ */

static void post_news(struct copier *copier, struct copy_job *job)
{
	if (job && list_empty(&job->news_node))
		list_append(&copier->news, &job->news_node);
	if (!atomic_exchange(&copier->has_news, true))
		kvi_doorbell_ring(copier->doorbell);
}

static void add_duty(struct copier *copier)
{
	copier->duties++;
	pthread_cond_signal(&copier->has_work);
}

/* A backlog is on its stream's queue while it has copies that can go. */
static void requeue(struct copy_job *job, enum direction direction)
{
	struct backlog *backlog = &job->backlogs[direction];
	struct tree *queue = &job->gpu->streams[direction].backlogs;
	bool can_go = job->has_passed && !list_empty(&backlog->due);

	if (can_go && !backlog->is_queued) {
		kvi_tree_insert(queue, &backlog->order);
		add_duty(job->gpu->copier);
	} else if (!can_go && backlog->is_queued) {
		kvi_tree_remove(queue, &backlog->order);
		job->gpu->copier->duties--;
	}
	backlog->is_queued = can_go;
}

/* Puts it last among its job's copies that are due, if it is one. */
static void reschedule(struct copy *copy)
{
	list_remove(&copy->node);
	if (copy->issued < copy->allowed)
		list_append(&copy->job->backlogs[copy->direction].due, &copy->node);
	requeue(copy->job, copy->direction);
}

static void stop_awaiting_stream(struct copy_job *job)
{
	job->gpu->copier->duties -= !list_empty(&job->stream_node);
	list_remove(&job->stream_node);
}

/* ---- The thread. These release the mutex for each call of the driver. ----------------------- */

static cu_result query(struct copier *copier, cu_event event)
{
	pthread_mutex_unlock(&copier->mutex);

	cu_result result = copier->cuda.cuEventQuery(event);

	pthread_mutex_lock(&copier->mutex);
	return result;
}

static cu_result poll_watch(struct copier *copier, struct watch *watch, bool *worked)
{
	while (!list_empty(&watch->jobs)) {
		struct copy_job *job = list_first(&watch->jobs, struct copy_job, stream_node);

		job->is_queried = true;

		cu_result result = query(copier, job->event);

		job->is_queried = false;
		pthread_cond_broadcast(&copier->settled);
		if (result)
			return result == CU_NOT_READY ? CU_OK : result;
		stop_awaiting_stream(job);
		job->has_passed = *worked = true;
		requeue(job, TO_HOST);
		requeue(job, TO_DEVICE);
		post_news(copier, job);
	}
	list_remove(&watch->node);
	slab_give(&copier->watches, watch);
	return CU_OK;
}

static struct part *oldest_part(struct copy_stream *stream)
{
	return &stream->parts[stream->finished % MAX_PARTS_IN_FLIGHT];
}

static void retire_part(struct copier *copier, struct copy_stream *stream)
{
	const struct part *part = oldest_part(stream);

	stream->finished++;
	stream->bytes_in_flight -= part->bytes;
	copier->duties--;
	if (!--part->copy->job->in_flight)
		pthread_cond_broadcast(&copier->settled);
}

static cu_result reap_parts(struct copier *copier, struct copy_stream *stream, bool *worked)
{
	while (stream->finished != stream->issued) {
		const struct part *part = oldest_part(stream);
		cu_result result = query(copier, part->event);

		if (result)
			return result == CU_NOT_READY ? CU_OK : result;
		part->copy->finished = part->end;
		post_news(copier, part->copy->job);
		retire_part(copier, stream);
		*worked = true;
	}
	return CU_OK;
}

static cu_result issue_part(struct copier *copier, struct copy_stream *stream, struct copy *copy)
{
	const struct cuda *cuda = &copier->cuda;
	struct part *part = &stream->parts[stream->issued++ % MAX_PARTS_IN_FLIGHT];
	char *host = copy->host + copy->issued;
	cu_address device = copy->device + copy->issued;

	part->copy = copy;
	part->bytes = min_u64(copy->allowed - copy->issued, COPY_PART_BYTES);
	part->end = copy->issued += part->bytes;
	stream->bytes_in_flight += part->bytes;
	copy->job->in_flight++;
	copier->duties++;
	reschedule(copy);
	pthread_mutex_unlock(&copier->mutex);

	cu_result result =
		copy->direction == TO_HOST
			? cuda->cuMemcpyDtoHAsync_v2(host, device, part->bytes, stream->handle)
			: cuda->cuMemcpyHtoDAsync_v2(device, host, part->bytes, stream->handle);

	if (!result)
		result = cuda->cuEventRecord(part->event, stream->handle);
	pthread_mutex_lock(&copier->mutex);
	return result;
}

static cu_result serve_stream(struct copier *copier, struct copy_stream *stream, bool *worked)
{
	cu_result result = reap_parts(copier, stream, worked);

	while (!result && stream->backlogs.root && stream->bytes_in_flight < WINDOW_BYTES &&
	       stream->issued - stream->finished < MAX_PARTS_IN_FLIGHT) {
		const struct backlog *first =
			container_of(tree_at_least(&stream->backlogs, 0), struct backlog, order);

		result = issue_part(copier, stream, list_first(&first->due, struct copy, node));
		*worked = true;
	}
	return result;
}

/* A fault has ended the device's work. After any other error, the waits here do. */
COLD static void fail(struct gpu *gpu, cu_result cause)
{
	struct copier *copier = gpu->copier;

	pthread_mutex_unlock(&copier->mutex);
	for (int i = 0; i < DIRECTIONS; i++)
		copier->cuda.cuStreamSynchronize(gpu->streams[i].handle);

	const char *name = kvi_cuda_error(&copier->cuda, cause);

	pthread_mutex_lock(&copier->mutex);
	for (struct copy_stream *at = gpu->streams; at < gpu->streams + DIRECTIONS; at++)
		while (at->finished != at->issued)
			retire_part(copier, at);
	gpu->has_failed = true;
	kvi_failure_set(&copier->fault, -EIO, "CUDA device %d has had a fault (%s)", gpu->ordinal,
			name);
	post_news(copier, NULL);
}

static bool has_duties(const struct gpu *gpu)
{
	for (const struct copy_stream *at = gpu->streams; at < gpu->streams + DIRECTIONS; at++)
		if (at->backlogs.root || at->finished != at->issued)
			return true;
	return !list_empty(&gpu->watched);
}

/* The thread keeps the context of the device that it last served. */
struct current {
	const struct gpu *gpu;
	unsigned capture_mode;
};

static cu_result switch_to(struct copier *copier, struct current *current, const struct gpu *gpu)
{
	cu_result result = CU_OK;

	if (current->gpu == gpu)
		return result;
	pthread_mutex_unlock(&copier->mutex);
	if (current->gpu)
		kvi_cuda_leave(&copier->cuda, current->capture_mode);
	if (gpu)
		result = kvi_cuda_enter(&copier->cuda, gpu->context, &current->capture_mode);
	current->gpu = result ? NULL : gpu;
	pthread_mutex_lock(&copier->mutex);
	return result;
}

static bool serve_gpu(struct gpu *gpu, struct current *current)
{
	struct copier *copier = gpu->copier;
	cu_result result = switch_to(copier, current, gpu);
	bool worked = false;

	list_for_each(struct watch, watch, &gpu->watched, node)
		result = result ? result : poll_watch(copier, watch, &worked);
	for (int i = 0; !result && i < DIRECTIONS; i++)
		result = serve_stream(copier, &gpu->streams[i], &worked);
	if (result)
		fail(gpu, result);
	return worked;
}

static void pause_polling(struct copier *copier)
{
	uint64_t now = clock_now(), quiet = now - copier->spin.last_work;

	if (!spin_goes_on(&copier->spin, now)) {
		kvi_cond_wait_until(&copier->has_work, &copier->mutex,
				    now + clamp_u64(quiet / 8, MIN_NAP, MAX_NAP));
		return;
	}
	pthread_mutex_unlock(&copier->mutex);
	spin_relax(&copier->spin, now);
	pthread_mutex_lock(&copier->mutex);
}

static void *copier_main(void *argument)
{
	struct copier *copier = argument;
	struct current current = {0};

	pthread_mutex_lock(&copier->mutex);
	while (!copier->is_stopping) {
		bool worked = false;

		list_for_each(struct gpu, gpu, &copier->gpus, node)
			if (!gpu->has_failed && has_duties(gpu))
				worked |= serve_gpu(gpu, &current);
		if (copier->duties && !worked) {
			pause_polling(copier);
			continue;
		}
		while (!copier->duties && !copier->is_stopping)
			pthread_cond_wait(&copier->has_work, &copier->mutex);
		spin_note_work(&copier->spin, clock_now());
	}
	switch_to(copier, &current, NULL);
	pthread_mutex_unlock(&copier->mutex);
	return NULL;
}

/* ---- Devices -------------------------------------------------------------------------------- */

/* Errors are of no use here: the device may have had a fault, or the process may be exiting. */
static void close_gpu(struct gpu *gpu)
{
	const struct cuda *cuda = &gpu->copier->cuda;
	unsigned mode;

	if (gpu->context && !kvi_cuda_enter(cuda, gpu->context, &mode)) {
		for (struct copy_stream *at = gpu->streams; at < gpu->streams + DIRECTIONS; at++) {
			for (int i = 0; i < MAX_PARTS_IN_FLIGHT && at->parts[i].event; i++)
				cuda->cuEventDestroy_v2(at->parts[i].event);
			if (at->handle)
				cuda->cuStreamDestroy_v2(at->handle);
		}
		kvi_cuda_leave(cuda, mode);
	}
	if (gpu->context)
		cuda->cuDevicePrimaryCtxRelease_v2(gpu->device);
	free(gpu);
}

/* A blocking stream would wait for the legacy default one, which most programs compute on. */
static cu_result open_gpu(struct gpu *gpu)
{
	const struct cuda *cuda = &gpu->copier->cuda;
	cu_result result = cuda->cuDeviceGet(&gpu->device, gpu->ordinal);
	unsigned mode;

	if (!result)
		result = cuda->cuDevicePrimaryCtxRetain(&gpu->context, gpu->device);
	if (!result)
		result = kvi_cuda_enter(cuda, gpu->context, &mode);
	if (result)
		return result;
	for (struct copy_stream *at = gpu->streams; !result && at < gpu->streams + DIRECTIONS;
	     at++) {
		result = cuda->cuStreamCreate(&at->handle, CU_NON_BLOCKING);
		for (int i = 0; !result && i < MAX_PARTS_IN_FLIGHT; i++)
			result = cuda->cuEventCreate(&at->parts[i].event, CU_NO_TIMING);
	}
	kvi_cuda_leave(cuda, mode);
	return result;
}

static int fail_call(const struct gpu *gpu, cu_result result)
{
	return kvi_fail(result == CU_OUT_OF_MEMORY ? -ENOMEM : -EIO, "CUDA device %d %s (%s)",
			gpu->ordinal,
			result == CU_OUT_OF_MEMORY ? "is out of memory" : "has had a fault",
			kvi_cuda_error(&gpu->copier->cuda, result));
}

int kvi_copier_find_gpu(struct copier *copier, int ordinal, struct gpu **found)
{
	list_for_each(struct gpu, gpu, &copier->gpus, node) {
		*found = gpu;
		if (gpu->ordinal == ordinal)
			return 0;
	}

	struct gpu *gpu = *found = calloc(1, sizeof(*gpu));

	if (!gpu)
		return kvi_fail_memory("a device");
	gpu->copier = copier;
	gpu->ordinal = ordinal;
	list_init(&gpu->watched);

	cu_result result = open_gpu(gpu);
	int status = result ? fail_call(gpu, result) : 0;

	if (!status && !copier->thread.running)
		status = kvi_thread_start(&copier->thread, "kvl-device", copier_main, copier);
	if (status) {
		close_gpu(gpu);
		return status;
	}
	pthread_mutex_lock(&copier->mutex);
	list_append(&copier->gpus, &gpu->node);
	pthread_mutex_unlock(&copier->mutex);
	return 0;
}

/* ---- Jobs ----------------------------------------------------------------------------------- */

static int record_event(struct copy_job *job, cu_stream stream)
{
	const struct gpu *gpu = job->gpu;
	const struct cuda *cuda = &gpu->copier->cuda;
	unsigned mode, captures = 0;
	cu_result result = kvi_cuda_enter(cuda, gpu->context, &mode);

	if (result)
		return fail_call(gpu, result);
	result = cuda->cuStreamIsCapturing(stream, &captures);
	if (!result && !job->event)
		result = cuda->cuEventCreate(&job->event, CU_NO_TIMING);
	if (!result && !captures)
		result = cuda->cuEventRecord(job->event, stream);
	kvi_cuda_leave(cuda, mode);
	if (captures || result == CU_CAPTURE_IMPLICIT)
		return kvi_fail(-EINVAL, "the stream is capturing a CUDA graph, which can't hold "
					 "kvlane's ops; issue them outside the capture");
	if (result == CU_INVALID_HANDLE || result == CU_INVALID_CONTEXT)
		return kvi_fail(-EINVAL,
				"the buffers are on CUDA device %d, but the stream is not one of "
				"that device's primary context",
				gpu->ordinal);
	return result ? fail_call(gpu, result) : 0;
}

/* Under the mutex. NULL when memory runs out. */
static struct watch *find_watch(struct gpu *gpu, cu_stream stream)
{
	list_for_each(struct watch, watch, &gpu->watched, node)
		if (watch->stream == stream &&
		    (stream != CU_THREAD_STREAM || pthread_equal(watch->thread, pthread_self())))
			return watch;

	struct watch *watch = slab_take(&gpu->copier->watches);

	if (!watch)
		return NULL;
	*watch = (struct watch){.stream = stream, .thread = pthread_self()};
	list_init(&watch->jobs);
	list_append(&gpu->watched, &watch->node);
	return watch;
}

int kvi_job_begin(struct copy_job *job, cu_stream stream, int32_t priority)
{
	struct copier *copier = job->gpu->copier;
	uint64_t order = (uint64_t)((int64_t)INT32_MAX - priority) << 32 | copier->sequence++;
	int status = record_event(job, stream);

	if (status)
		return status;
	*job = (struct copy_job){.gpu = job->gpu, .event = job->event, .is_idle = true};
	list_init(&job->news_node);
	for (int i = 0; i < DIRECTIONS; i++) {
		list_init(&job->backlogs[i].due);
		job->backlogs[i].order.key = order;
	}
	pthread_mutex_lock(&copier->mutex);

	struct watch *watch = find_watch(job->gpu, stream);

	if (watch) {
		list_append(&watch->jobs, &job->stream_node);
		add_duty(copier);
	}
	pthread_mutex_unlock(&copier->mutex);
	return watch ? 0 : kvi_fail_memory("an op");
}

void kvi_copy_allow(struct copy *copy, uint64_t bytes)
{
	struct copier *copier = copy->job->gpu->copier;

	if (bytes < copy->bytes)
		bytes -= bytes % COPY_PART_BYTES;
	if (bytes <= copy->allowed)
		return;
	copy->job->is_idle = false;
	pthread_mutex_lock(&copier->mutex);
	copy->allowed = bytes;
	reschedule(copy);
	pthread_mutex_unlock(&copier->mutex);
}

/* The parts in flight are ahead on the same stream, so the later ones overwrite them. */
void kvi_copy_rewind(struct copy *copy)
{
	struct copier *copier = copy->job->gpu->copier;

	pthread_mutex_lock(&copier->mutex);
	copy->allowed = copy->issued = 0;
	reschedule(copy);
	pthread_mutex_unlock(&copier->mutex);
}

void kvi_job_end(struct copy_job *job)
{
	struct copier *copier = job->gpu->copier;

	pthread_mutex_lock(&copier->mutex);
	stop_awaiting_stream(job);
	for (int i = 0; i < DIRECTIONS; i++) {
		list_init(&job->backlogs[i].due);
		requeue(job, i);
	}
	while (job->in_flight || job->is_queried)
		pthread_cond_wait(&copier->settled, &copier->mutex);
	list_remove(&job->news_node);
	pthread_mutex_unlock(&copier->mutex);
}

struct copy_job *kvi_copier_take_news(struct copier *copier)
{
	struct copy_job *job = NULL;

	pthread_mutex_lock(&copier->mutex);
	if (list_empty(&copier->news)) {
		copier->has_news = false;
	} else {
		job = container_of(list_shift(&copier->news), struct copy_job, news_node);
		job->is_clear = job->has_passed;
		job->is_idle = !job->in_flight && !job->gpu->has_failed &&
			       list_empty(&job->backlogs[TO_HOST].due) &&
			       list_empty(&job->backlogs[TO_DEVICE].due);
		for (int way = 0; way < DIRECTIONS; way++)
			for (size_t i = 0; i < job->counts[way]; i++)
				job->copies[way][i].done = job->copies[way][i].finished;
	}
	pthread_mutex_unlock(&copier->mutex);
	return job;
}

bool kvi_copier_has_fault(struct copier *copier)
{
	pthread_mutex_lock(&copier->mutex);

	bool has_fault = kvi_failure_raise(&copier->fault);

	pthread_mutex_unlock(&copier->mutex);
	return has_fault;
}

bool kvi_copier_is_busy(struct copier *copier)
{
	pthread_mutex_lock(&copier->mutex);

	/* Not by `has_news`: a job that has ended leaves that set, and then nobody need poll. */
	bool is_busy = copier->duties || !list_empty(&copier->news) || copier->fault.status;

	pthread_mutex_unlock(&copier->mutex);
	return is_busy;
}

void kvi_copier_init(struct copier *copier, uint64_t spin_time)
{
	/* It always yields, as nobody has counted a CPU for it. */
	*copier = (struct copier){.spin = {.budget = spin_time, .patience = 0}};
	pthread_mutex_init(&copier->mutex, NULL);
	kvi_cond_init(&copier->has_work);
	kvi_cond_init(&copier->settled);
	list_init(&copier->gpus);
	list_init(&copier->news);
	kvi_slab_init(&copier->watches, sizeof(struct watch));
}

void kvi_copier_destroy(struct copier *copier)
{
	pthread_mutex_lock(&copier->mutex);
	copier->is_stopping = true;
	pthread_cond_signal(&copier->has_work);
	pthread_mutex_unlock(&copier->mutex);
	kvi_thread_join(&copier->thread);
	list_drain(struct gpu, gpu, &copier->gpus, node)
		close_gpu(gpu);
	kvi_slab_destroy(&copier->watches);
	pthread_cond_destroy(&copier->settled);
	pthread_cond_destroy(&copier->has_work);
	pthread_mutex_destroy(&copier->mutex);
}
