#include "relay.h"

#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/error.h"
#include "sink.h"

enum {
	READ_BYTES = 64 * KiB,
	/* A longer line goes out in parts, and is broken if another's comes between them. */
	HELD_MAX = 16 * MiB,
	/* On a terminal, an unfinished line that rests this long is a prompt, and is shown. */
	PROMPT_MS = 200,
	/* More than any pipe holds. It only ends the wait for a writer from outside the job. */
	LAST_READS = 256,
};

struct stream {
	enum channel channel;
	char prefix[32];
	struct sink *sink;
	struct tail *tail;
	char *held; /* the start of a line whose end hasn't come */
	size_t held_bytes, capacity;
};

struct relay {
	pthread_t thread;
	size_t count;
	struct stream *streams;
	struct pollfd *polls; /* one for each stream, then finish_fd */
	int finish_fd;
	struct tail *tails;
	struct sink sinks[CHANNEL_COUNT];
};

static bool ends_line(char c)
{
	return c == '\n' || c == '\r';
}

static void remember(struct stream *stream, const char *piece, size_t length)
{
	struct tail *tail = stream->tail;
	char last = piece[length - 1];
	size_t width = min_u64(length - ends_line(last), TAIL_WIDTH - 1);

	if (width) {
		tail->count += !tail->redrawn;
		char *line = tail->lines[(tail->count - 1) % TAIL_LINES];
		memcpy(line, piece, width);
		line[width] = '\0';
		if (stream->channel == CHANNEL_ERR)
			memcpy(tail->last_error, line, width + 1);
	}
	if (width || last == '\n')
		tail->redrawn = last == '\r';
}

static void emit(struct stream *stream, const char *piece, size_t length)
{
	if (length) {
		remember(stream, piece, length);
		sink_put(stream->sink, stream, stream->prefix, piece, length);
	}
}

static void emit_held(struct stream *stream)
{
	emit(stream, stream->held, stream->held_bytes);
	stream->held_bytes = 0;
}

static bool hold(struct stream *stream, const char *bytes, size_t length)
{
	size_t needed = stream->held_bytes + length;

	if (needed > stream->capacity) {
		size_t capacity = min_u64(2 * needed, HELD_MAX);
		char *grown = needed <= capacity ? realloc(stream->held, capacity) : NULL;

		if (!grown)
			return false;
		stream->held = grown;
		stream->capacity = capacity;
	}
	memcpy(stream->held + stream->held_bytes, bytes, length);
	stream->held_bytes = needed;
	return true;
}

static void split_lines(struct stream *stream, const char *bytes, size_t length)
{
	for (size_t start = 0, end = 0; start < length; start = end) {
		bool complete = false;

		while (end < length && !complete)
			complete = ends_line(bytes[end++]);
		bool held = (!complete || stream->held_bytes) &&
			    hold(stream, bytes + start, end - start);
		if (complete || !held)
			emit_held(stream);
		if (!held)
			emit(stream, bytes + start, end - start);
	}
}

static void close_stream(struct relay *relay, size_t index)
{
	struct stream *stream = &relay->streams[index];

	emit_held(stream);
	sink_end_line(stream->sink, stream);
	sink_flush(stream->sink);
	close(relay->polls[index].fd);
	relay->polls[index].fd = -1;
}

/* Returns whether it got anything. */
static bool read_stream(struct relay *relay, size_t index)
{
	struct stream *stream = &relay->streams[index];
	char bytes[READ_BYTES];

	if (relay->polls[index].fd < 0)
		return false;
	ssize_t length = read(relay->polls[index].fd, bytes, sizeof(bytes));
	if (length > 0) {
		split_lines(stream, bytes, length);
		sink_flush(stream->sink);
	} else if (length == 0 || (errno != EAGAIN && errno != EINTR)) {
		close_stream(relay, index);
	}
	return length > 0;
}

static bool holds_prompt(const struct stream *stream)
{
	return stream->held_bytes && stream->sink->terminal;
}

static void relay_once(struct relay *relay)
{
	bool prompts = false;

	for (size_t i = 0; i < relay->count; i++)
		prompts |= holds_prompt(&relay->streams[i]);
	int ready = poll(relay->polls, relay->count + 1, prompts ? PROMPT_MS : -1);

	for (size_t i = 0; i < relay->count; i++) {
		struct stream *stream = &relay->streams[i];

		if (ready > 0 && relay->polls[i].revents) {
			read_stream(relay, i);
		} else if (ready == 0 && holds_prompt(stream)) {
			emit_held(stream);
			sink_flush(stream->sink);
		}
	}
}

static void *relay_thread(void *argument)
{
	struct relay *relay = argument;

	while (!relay->polls[relay->count].revents)
		relay_once(relay);
	for (size_t i = 0; i < relay->count; i++) {
		for (int reads = 0; reads < LAST_READS && read_stream(relay, i);)
			reads++;
		if (relay->polls[i].fd >= 0)
			close_stream(relay, i);
	}
	return NULL;
}

static bool outputs_are_one_file(void)
{
	struct stat out, err;

	return !fstat(STDOUT_FILENO, &out) && !fstat(STDERR_FILENO, &err) &&
	       out.st_dev == err.st_dev && out.st_ino == err.st_ino;
}

static void connect_streams(struct relay *relay, const struct job *job)
{
	/* One file has one unfinished line, whichever descriptor reaches it. */
	bool one_file = outputs_are_one_file();

	sink_init(&relay->sinks[CHANNEL_OUT], STDOUT_FILENO);
	sink_init(&relay->sinks[CHANNEL_ERR], STDERR_FILENO);
	for (int i = 0; i < job->count; i++) {
		const struct process *process = &job->processes[i];

		for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
			struct stream *stream = &relay->streams[relay->count];

			stream->channel = channel;
			stream->sink = &relay->sinks[one_file ? CHANNEL_OUT : channel];
			stream->tail = &relay->tails[i];
			if (channel == CHANNEL_ERR || !job->plan->bare_stdout)
				snprintf(stream->prefix, sizeof(stream->prefix), "[%s] ",
					 process->name);
			relay->polls[relay->count++] =
				(struct pollfd){.fd = process->read_fds[channel], .events = POLLIN};
		}
	}
	relay->polls[relay->count] = (struct pollfd){.fd = relay->finish_fd, .events = POLLIN};
}

static int set_up(struct relay *relay, const struct job *job)
{
	size_t streams = (size_t)job->count * CHANNEL_COUNT;

	relay->finish_fd = eventfd(0, EFD_CLOEXEC);
	if (relay->finish_fd < 0)
		return kvi_fail_errno("can't relay the job's output");
	relay->streams = calloc(streams, sizeof(*relay->streams));
	relay->polls = calloc(streams + 1, sizeof(*relay->polls));
	relay->tails = calloc(job->count, sizeof(*relay->tails));
	if (!relay->streams || !relay->polls || !relay->tails)
		return kvi_fail_memory("the job's output");
	connect_streams(relay, job);
	errno = pthread_create(&relay->thread, NULL, relay_thread, relay);
	return errno ? kvi_fail_errno("can't start a thread for the job's output") : 0;
}

int relay_start(struct relay **relay, const struct job *job)
{
	*relay = calloc(1, sizeof(**relay));
	if (!*relay)
		return kvi_fail_memory("the job's output");
	int status = set_up(*relay, job);
	if (status)
		relay_free(*relay);
	return status;
}

bool relay_finish(struct relay *relay, int timeout_seconds)
{
	struct timespec deadline;

	eventfd_write(relay->finish_fd, 1);
	if (!timeout_seconds)
		return !pthread_join(relay->thread, NULL);
	clock_gettime(CLOCK_REALTIME, &deadline);
	deadline.tv_sec += timeout_seconds;
	return !pthread_timedjoin_np(relay->thread, NULL, &deadline);
}

const struct tail *relay_tails(const struct relay *relay)
{
	return relay->tails;
}

int relay_error(const struct relay *relay)
{
	int error = relay->sinks[CHANNEL_OUT].error;

	return error ? error : relay->sinks[CHANNEL_ERR].error;
}

void relay_free(struct relay *relay)
{
	for (size_t i = 0; i < relay->count; i++)
		free(relay->streams[i].held);
	if (relay->finish_fd >= 0)
		close(relay->finish_fd);
	free(relay->streams);
	free(relay->polls);
	free(relay->tails);
	free(relay);
}
