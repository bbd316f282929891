/* Streams, their work, and events. */
#include <stdatomic.h>
#include <unistd.h>

#include "../../harness/random.h"
#include "internal.h"

enum { RUBBISH = 0xdb, MAX_DELAY = 4, EARLY_ODDS = 4 };
enum work_kind { COPY_TO_HOST, COPY_TO_DEVICE, FILL, WAIT };

struct work {
	struct list node;
	enum work_kind kind;
	uint64_t number; /* in the order of all streams' calls */
	void *to;
	const void *from;
	size_t bytes;
	uint32_t value;
	unsigned *pin_copies;
};

struct CUevent_st {
	struct list node;
	cu_context context;
	cu_stream stream; /* NULL once it is complete */
	uint64_t number;
	unsigned delay; /* queries that are still to fail */
};

static uint64_t last_number;
static struct list events = {&events, &events};

/* NULL for one of another context. A thread's default stream is modelled as the legacy one. */
static cu_stream find_stream(cu_stream stream)
{
	if ((uintptr_t)stream <= (uintptr_t)CU_THREAD_STREAM)
		return &current_context()->legacy;
	return stream->context == current_context() ? stream : NULL;
}

static bool run_work(const struct work *work)
{
	if (work->kind == WAIT)
		return atomic_load((const _Atomic uint32_t *)work->from) >= work->value;
	if (work->kind == FILL) {
		for (size_t i = 0; i < work->bytes; i += sizeof(work->value))
			memcpy((char *)work->to + i, &work->value, sizeof(work->value));
		return true;
	}
	if (work->kind == COPY_TO_DEVICE)
		driver.counts.bytes_to_device += work->bytes;
	else if (driver.counts.bytes_to_host + work->bytes <= driver.copy_limit)
		driver.counts.bytes_to_host += work->bytes;
	else
		return false;
	memcpy(work->to, work->from, work->bytes);
	--*work->pin_copies;
	driver.counts.copies_in_flight--;
	return true;
}

/* NULL unless it comes before that number. */
static struct work *oldest_work(cu_stream stream, uint64_t number)
{
	struct work *oldest = list_first(&stream->work, struct work, node);

	if (list_empty(&stream->work) || oldest->number >= number)
		return NULL;
	return oldest;
}

/* Runs what comes before that number on the stream. False if some of it can't run yet. */
static bool run_until(cu_stream stream, uint64_t number) /* NOLINT(misc-no-recursion) */
{
	cu_context context = stream->context;

	for (;;) {
		struct work *work = oldest_work(stream, number);
		uint64_t next = work ? work->number : number;

		if (stream->is_blocking && oldest_work(&context->legacy, next) &&
		    !run_until(&context->legacy, next))
			return false;
		list_for_each(struct CUstream_st, other, &context->streams, node)
			if (stream == &context->legacy && other->is_blocking &&
			    oldest_work(other, next) && !run_until(other, next))
				return false;
		if (!work)
			return true;
		if (!run_work(work))
			return false;
		free(container_of(list_shift(&stream->work), struct work, node));
	}
}

void finish_stream(cu_stream stream)
{
	for (uint64_t number = ++last_number; !driver.failure && !run_until(stream, number);) {
		end_call(CU_OK);
		usleep(100);
		if (begin_call(__func__, 0))
			violation("the driver shut down under a call that waits");
	}
}

void finish_context(cu_context context)
{
	finish_stream(&context->legacy);
	list_for_each(struct CUstream_st, stream, &context->streams, node)
		finish_stream(stream);
}

static cu_result enqueue(cu_stream handle, struct work work)
{
	cu_stream stream = find_stream(handle);
	struct work *queued = stream ? malloc(sizeof(*queued)) : NULL;

	if (!queued)
		return end_call(stream ? CU_OUT_OF_MEMORY : CU_INVALID_HANDLE);
	*queued = work;
	queued->number = ++last_number;
	list_append(&stream->work, &queued->node);
	if (!work.pin_copies)
		return end_call(CU_OK);
	++*work.pin_copies;
	driver.counts.copies_in_flight++;
	if (work.kind == COPY_TO_HOST)
		memset(work.to, RUBBISH, work.bytes);
	if (next_random(&driver.random) % EARLY_ODDS == 0)
		run_until(stream, ++last_number);
	return end_call(CU_OK);
}

cu_result cuMemcpyDtoHAsync_v2(void *to, cu_address from, size_t bytes, cu_stream stream)
{
	BEGIN_CALL(NEEDS_CONTEXT);
	return enqueue(stream, (struct work){.kind = COPY_TO_HOST,
					     .to = to,
					     .from = device_memory(from, bytes),
					     .bytes = bytes,
					     .pin_copies = pinned_memory(to, bytes)});
}

cu_result cuMemcpyHtoDAsync_v2(cu_address to, const void *from, size_t bytes, cu_stream stream)
{
	BEGIN_CALL(NEEDS_CONTEXT);
	return enqueue(stream, (struct work){.kind = COPY_TO_DEVICE,
					     .to = device_memory(to, bytes),
					     .from = from,
					     .bytes = bytes,
					     .pin_copies = pinned_memory(from, bytes)});
}

cu_result cuMemsetD32Async(cu_address to, unsigned value, size_t count, cu_stream stream)
{
	size_t bytes = count * sizeof(value);

	BEGIN_CALL(NEEDS_CONTEXT);
	return enqueue(stream, (struct work){.kind = FILL,
					     .to = device_memory(to, bytes),
					     .bytes = bytes,
					     .value = value});
}

cu_result cuStreamWaitValue32_v2(cu_stream stream, cu_address word, uint32_t value, unsigned flags)
{
	const void *host = (const void *)(uintptr_t)word;

	BEGIN_CALL(NEEDS_CONTEXT);
	pinned_memory(host, sizeof(value));
	if (flags != CU_WAIT_AT_LEAST)
		violation("a wait with the flags %#x isn't modelled", flags);
	return enqueue(stream, (struct work){.kind = WAIT, .from = host, .value = value});
}

cu_result cuStreamCreate(cu_stream *created, unsigned flags)
{
	BEGIN_CALL(NEEDS_CONTEXT);

	cu_stream stream = *created = new_object(sizeof(*stream), &driver.counts.streams);

	stream->context = current_context();
	stream->is_blocking = !(flags & CU_NON_BLOCKING);
	list_init(&stream->work);
	list_append(&stream->context->streams, &stream->node);
	return end_call(CU_OK);
}

cu_result cuStreamDestroy_v2(cu_stream stream)
{
	BEGIN_CALL(NEEDS_CONTEXT);
	list_for_each(struct work, work, &stream->work, node)
		if (work->pin_copies)
			violation("a stream is destroyed with copies in flight");
	finish_stream(stream);
	list_for_each(struct CUevent_st, event, &events, node)
		if (event->stream == stream)
			event->stream = NULL;
	list_remove(&stream->node);
	free_object(stream, stream->context, &driver.counts.streams);
	return end_call(CU_OK);
}

cu_result cuStreamSynchronize(cu_stream stream)
{
	BEGIN_CALL(NEEDS_CONTEXT | SPOILS_CAPTURE);
	if (!find_stream(stream))
		return end_call(CU_INVALID_HANDLE);
	finish_stream(find_stream(stream));
	return end_call(driver.failure);
}

cu_result cuStreamBeginCapture_v2(cu_stream stream, unsigned mode)
{
	BEGIN_CALL(NEEDS_CONTEXT);
	if (find_stream(stream) != stream || stream->is_capturing || mode != CU_CAPTURE_GLOBAL)
		violation("only one global capture of a created stream is modelled");
	stream->is_capturing = true;
	driver.global_captures++;
	return end_call(CU_OK);
}

cu_result cuStreamEndCapture(cu_stream stream, struct CUgraph_st **graph)
{
	BEGIN_CALL(NEEDS_CONTEXT);
	driver.global_captures -= stream->is_capturing;
	stream->is_capturing = false;
	*graph = NULL;
	return end_call(CU_OK);
}

cu_result cuStreamIsCapturing(cu_stream handle, unsigned *status)
{
	BEGIN_CALL(NEEDS_CONTEXT);

	cu_stream stream = find_stream(handle) ? find_stream(handle) : handle;

	list_for_each(struct CUstream_st, other, &stream->context->streams, node)
		if (stream == &stream->context->legacy && other->is_blocking && other->is_capturing)
			return end_call(CU_CAPTURE_IMPLICIT);
	*status = stream->is_capturing;
	return end_call(CU_OK);
}

cu_result cuEventCreate(cu_event *created, unsigned flags)
{
	BEGIN_CALL(NEEDS_CONTEXT);
	if (!(flags & CU_NO_TIMING))
		violation("an event keeps time, which slows its stream");

	cu_event event = *created = new_object(sizeof(*event), &driver.counts.events);

	event->context = current_context();
	list_append(&events, &event->node);
	return end_call(CU_OK);
}

cu_result cuEventDestroy_v2(cu_event event)
{
	BEGIN_CALL(NEEDS_CONTEXT);
	list_remove(&event->node);
	free_object(event, event->context, &driver.counts.events);
	return end_call(CU_OK);
}

cu_result cuEventRecord(cu_event event, cu_stream handle)
{
	BEGIN_CALL(NEEDS_CONTEXT);

	cu_stream stream = find_stream(handle);

	if (!stream || event->context != stream->context)
		return end_call(CU_INVALID_HANDLE);
	if (stream->is_capturing)
		violation("an event is recorded into a graph, and will never complete here");
	event->stream = stream;
	event->number = ++last_number;
	event->delay = next_random(&driver.random) % MAX_DELAY;
	return end_call(CU_OK);
}

cu_result cuEventQuery(cu_event event)
{
	BEGIN_CALL(NEEDS_CONTEXT | SPOILS_CAPTURE);
	if (!event->number)
		violation("an event is queried that was never recorded, and so seems complete");
	if (event->delay)
		event->delay--;
	else if (event->stream && run_until(event->stream, event->number))
		event->stream = NULL;
	return end_call(event->stream ? CU_NOT_READY : CU_OK);
}
