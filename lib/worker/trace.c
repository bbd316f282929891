/*
 * An op is a pair of asynchronous events, named after its key, so a viewer gives each key a track
 * and shows an op that never ended as such. There is no stdio stream here: a forked child would
 * write its buffer again.
 */
#include "worker/trace.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "wire/spec.h"

enum { BUFFER_BYTES = 256 * 1024, MAX_EVENT_BYTES = 2 * KEY_NAME_MAX + 256 };

static const char ending[] = "\n]\n";

struct trace {
	const struct logger *logger;
	char path[PATH_BYTES + 32];
	int fd; /* -1 after a write has failed */
	int rank;
	uint64_t epoch; /* makes the monotonic clock the wall clock, which hosts share */
	off_t written;  /* before the ending */
	size_t used;
	char buffer[BUFFER_BYTES];
};

static void append(struct trace *trace, const char *format, ...) PRINTF_LIKE(2, 3);

static void append(struct trace *trace, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	trace->used += (size_t)vsnprintf(trace->buffer + trace->used,
					 sizeof(trace->buffer) - trace->used, format, args);
	va_end(args);
}

void kvi_trace_flush(struct trace *trace)
{
	if (!trace || !trace->used)
		return;
	append(trace, "%s", ending);
	for (size_t done = 0; trace->fd >= 0 && done < trace->used;) {
		ssize_t count =
			kvi_file_write_at(trace->fd, trace->buffer + done, trace->used - done,
					  (uint64_t)trace->written + done);

		if (count < 0 && errno != EINTR) {
			kvi_error_set_errno("stops tracing: can't write %s", trace->path);
			kvi_log(trace->logger, LOG_WARN, "%s", kvl_error());
			close(trace->fd);
			trace->fd = -1;
		}
		done += count > 0 ? (size_t)count : 0;
	}
	trace->written += (off_t)(trace->used - strlen(ending));
	trace->used = 0;
}

/* Leaves the event open for its arguments. */
static void start_event(struct trace *trace, char phase, uint64_t id, const char *key)
{
	uint64_t now = trace->epoch + clock_now();

	if (sizeof(trace->buffer) - trace->used < MAX_EVENT_BYTES)
		kvi_trace_flush(trace);
	append(trace,
	       ",\n{\"ph\":\"%c\",\"cat\":\"op\",\"pid\":%d,\"tid\":0,\"ts\":%" PRIu64 ".%03" PRIu64
	       ",\"id2\":{\"local\":\"0x%" PRIx64 "\"},\"name\":\"",
	       phase, trace->rank + 1, now / MICROSECOND, now % MICROSECOND, id);
	for (; *key; key++) { /* a name is UTF-8 with no control characters */
		if (*key == '"' || *key == '\\')
			trace->buffer[trace->used++] = '\\';
		trace->buffer[trace->used++] = *key;
	}
}

void kvi_trace_begin(struct trace *trace, uint64_t id, const char *key, const char *op,
		     uint64_t bytes)
{
	start_event(trace, 'b', id, key);
	append(trace, "\",\"args\":{\"op\":\"%s\",\"bytes\":%" PRIu64 "}}", op, bytes);
}

void kvi_trace_end(struct trace *trace, uint64_t id, const char *key, int status)
{
	start_event(trace, 'e', id, key);
	append(trace, "\",\"args\":{\"status\":%d}}", status);
}

int kvi_trace_open(const char *folder, int rank, const struct logger *logger, struct trace **opened)
{
	if (mkdir(folder, 0777) < 0 && errno != EEXIST)
		return kvi_fail_errno("trace: can't make folder %s", folder);

	struct trace *trace = calloc(1, sizeof(*trace));

	if (!trace)
		return kvi_fail_memory("the trace");
	snprintf(trace->path, sizeof(trace->path), "%s/worker-%d.json", folder, rank);
	trace->fd = open(trace->path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
	if (trace->fd < 0) {
		int status = kvi_fail_errno("trace: can't create %s", trace->path);

		free(trace);
		return status;
	}
	trace->epoch = clock_read(CLOCK_REALTIME) - clock_now();
	trace->logger = logger;
	trace->rank = rank;
	/* Viewers take process 0 for the kernel's idle task. */
	append(trace,
	       "[\n{\"ph\":\"M\",\"pid\":%d,\"name\":\"process_name\","
	       "\"args\":{\"name\":\"worker %d\"}}",
	       rank + 1, rank);
	kvi_trace_flush(trace);
	*opened = trace;
	return 0;
}

void kvi_trace_close(struct trace *trace)
{
	kvi_trace_flush(trace);
	if (trace && trace->fd >= 0)
		close(trace->fd);
	free(trace);
}
