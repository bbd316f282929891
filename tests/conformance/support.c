#include "support.h"

#include <stdarg.h>
#include <sys/prctl.h>

enum { GUARD_BYTES = 64, FILLER = 0xa5 };

struct buffer buffer_open(kvl_node *node, enum memory memory, size_t bytes)
{
	size_t total = GUARD_BYTES + bytes + GUARD_BYTES;
	void *start = NULL;

	if (memory == ALLOCATED)
		CHECK_OK(kvl_alloc(node, total, &start));
	else
		start = malloc(total);
	CHECK(start);
	memset(start, FILLER, total);
	if (memory == REGISTERED)
		CHECK_OK(kvl_register(node, start, total, 0));
	return (struct buffer){node, memory, (char *)start + GUARD_BYTES, bytes};
}

void buffer_close(struct buffer *buffer)
{
	unsigned char *start = (unsigned char *)buffer->data - GUARD_BYTES;

	for (size_t i = 0; i < GUARD_BYTES; i++) {
		CHECK_EQ(start[i], FILLER);
		CHECK_EQ(start[GUARD_BYTES + buffer->bytes + i], FILLER);
	}
	if (buffer->memory == REGISTERED)
		CHECK_OK(kvl_unregister(buffer->node, start));
	if (buffer->memory == ALLOCATED)
		CHECK_OK(kvl_free(buffer->node, start));
	else
		free(start);
}

kvl_key *declare(kvl_node *node, const struct kvl_key_spec *spec)
{
	kvl_key *key;

	CHECK_OK(kvl_declare(node, spec, &key));
	return key;
}

const char *formatted(const char *format, ...)
{
	static _Thread_local char text[256];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	return text;
}

int32_t *alloc_ints(kvl_node *node, size_t bytes, int32_t value)
{
	void *array;

	CHECK_OK(kvl_alloc(node, bytes, &array));
	fill_ints(array, bytes, value);
	return array;
}

void fill_ints(int32_t *array, size_t bytes, int32_t value)
{
	for (size_t i = 0; i < bytes / sizeof(*array); i++)
		array[i] = value;
}

void check_ints(const char *file, int line, const int32_t *array, size_t bytes, int32_t value)
{
	for (size_t i = 0; i < bytes / sizeof(*array); i++)
		if (array[i] != value)
			check_failed(file, line, "element %zu of %zu is %d, not %d", i,
				     bytes / sizeof(*array), array[i], value);
}

struct kvl_event run_op(kvl_node *node, struct kvl_op op)
{
	struct kvl_event event;
	kvl_queue *queue;

	CHECK_OK(kvl_queue_open(node, &queue));
	CHECK_OK(kvl_queue_submit(queue, &op, 1));
	CHECK_EQ(kvl_queue_poll(queue, &event, 1, -1), 1);
	if (event.status)
		FAIL("the op failed with %d: %s", event.status, kvl_queue_error(queue, 0));
	CHECK_OK(kvl_queue_close(queue));
	return event;
}

void ask_for_stop(struct process *self)
{
	int stops = job_count(self->job, "stopped");

	job_post(self->job, "stop wanted");
	job_await(self->job, "stopped", stops + 1);
}

void stop_when_asked(struct process *process)
{
	job_await(process->job, "stop wanted", job_count(process->job, "stopped") + 1);
	process_stop(process);
	job_post(process->job, "stopped");
}

struct job *start_job_with_small_pages(const struct job_plan *plan)
{
	CHECK_OK(prctl(PR_SET_THP_DISABLE, 1UL, 0UL, 0UL, 0UL));

	struct job *job = job_start(plan);

	CHECK_OK(prctl(PR_SET_THP_DISABLE, 0UL, 0UL, 0UL, 0UL));
	return job;
}

long private_kib(const struct process *process)
{
	return process_status_kib(process->pid, "RssAnon");
}
