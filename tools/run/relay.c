#include "relay.h"

#include <sys/eventfd.h>
#include <sys/stat.h>

#define BACKLOG_MAX MiB
/* On a terminal, an unfinished line that rests this long is a prompt, and is shown. */
#define PROMPT_TIME (200 * MILLISECOND)

struct relay {
	pthread_t thread;
	int change_fd;

	pthread_mutex_t lock;
	pthread_cond_t work;
	struct queue backlog;
	bool finishing, reader_gone;
	int lost; /* an errno */

	/* The thread's own, while it runs. */
	size_t count;
	struct stream *streams;
	struct tail *tails;
	struct sink sinks[CHANNEL_COUNT];
	int log_error;
};

static void flush(struct relay *relay, struct stream *stream)
{
	if (stream->log && fflush(stream->log) && !relay->log_error)
		relay->log_error = errno;
	sink_flush(stream->sink);
}

static void pass_on(struct relay *relay, struct queue *batch)
{
	struct packet output;

	while (queue_take_packet(batch, &output) > 0) {
		struct stream *stream =
			&relay->streams[output.process * CHANNEL_COUNT + output.value];

		if (output.length)
			stream_put(stream, output.data, output.length);
		else
			stream_end(stream);
		flush(relay, stream);
	}
}

static bool holds_prompt(const struct stream *stream)
{
	return stream->held_bytes && stream->sink->terminal && !stream->verbatim;
}

static void show_prompts(struct relay *relay)
{
	for (size_t i = 0; i < relay->count; i++) {
		if (holds_prompt(&relay->streams[i])) {
			stream_release(&relay->streams[i]);
			flush(relay, &relay->streams[i]);
		}
	}
}

/* Trades the empty batch for the backlog; it stays empty when it is time for prompts, or to end. */
static bool await_batch(struct relay *relay, struct queue *batch)
{
	uint64_t deadline = NEVER;

	for (size_t i = 0; i < relay->count && deadline == NEVER; i++)
		if (holds_prompt(&relay->streams[i]))
			deadline = clock_now() + PROMPT_TIME;

	pthread_mutex_lock(&relay->lock);
	if (!relay->reader_gone && relay_error(relay) == EPIPE) {
		relay->reader_gone = true;
		eventfd_write(relay->change_fd, 1);
	}
	while (!queue_length(&relay->backlog) && !relay->finishing && clock_now() < deadline)
		kvi_cond_wait_until(&relay->work, &relay->lock, deadline);

	struct queue taken = relay->backlog;
	bool more = queue_length(&taken) || !relay->finishing;

	relay->backlog = *batch;
	*batch = taken;
	if (queue_length(batch) > BACKLOG_MAX)
		eventfd_write(relay->change_fd, 1);
	pthread_mutex_unlock(&relay->lock);
	return more;
}

static void *relay_thread(void *argument)
{
	struct relay *relay = argument;
	struct queue batch = {0};

	while (await_batch(relay, &batch)) {
		if (queue_length(&batch))
			pass_on(relay, &batch);
		else
			show_prompts(relay);
	}
	for (size_t i = 0; i < relay->count; i++) {
		stream_end(&relay->streams[i]);
		flush(relay, &relay->streams[i]);
	}
	queue_free(&batch);
	return NULL;
}

static bool outputs_are_one_file(void)
{
	struct stat out, err;

	return !fstat(STDOUT_FILENO, &out) && !fstat(STDERR_FILENO, &err) &&
	       out.st_dev == err.st_dev && out.st_ino == err.st_ino;
}

/* The path's last part is a file. What fails here shows when that is opened. */
static void make_parents(char *path)
{
	for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
		*slash = '\0';
		mkdir(path, 0777);
		*slash = '/';
	}
}

/* Makes the directory if need be. The first attempt replaces a file, and later ones add to it. */
static int log_open(FILE **log, const struct job *job, const struct process *process)
{
	const char *directory = job->plan->log_dir, *role = kvi_role_name(process->role);
	char *path;
	int length = process->role == KVL_ROLE_SCHEDULER
			     ? asprintf(&path, "%s/%s.log", directory, role)
			     : asprintf(&path, "%s/%s-%d.log", directory, role, process->rank);

	if (length < 0)
		return kvi_fail_memory("a log's name");
	if (process == job->processes)
		make_parents(path);
	*log = fopen(path, job->attempt > 1 ? "ae" : "we");
	int status = *log ? 0 : kvi_fail_errno("can't write the log %s", path);
	free(path);
	if (*log && job->attempt > 1) {
		fprintf(*log, "%s: attempt %d\n", job->plan->program, job->attempt);
		fflush(*log);
	}
	return status;
}

static int connect_streams(struct relay *relay, const struct job *job)
{
	/* One file has one unfinished line, whichever descriptor reaches it. */
	bool one_file = outputs_are_one_file();

	sink_init(&relay->sinks[CHANNEL_OUT], STDOUT_FILENO);
	sink_init(&relay->sinks[CHANNEL_ERR], STDERR_FILENO);
	for (int i = 0; i < job->count; i++) {
		const struct process *process = &job->processes[i];
		FILE *log = NULL;
		int status = job->plan->log_dir ? log_open(&log, job, process) : 0;

		if (status)
			return status;
		for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
			struct stream *stream = &relay->streams[relay->count++];

			stream->channel = channel;
			stream->verbatim = job->lends_terminal && process == job->reader;
			stream->sink = &relay->sinks[one_file ? CHANNEL_OUT : channel];
			stream->tail = &relay->tails[i];
			stream->log = log;
			if (channel == CHANNEL_ERR || !job->plan->bare_stdout)
				snprintf(stream->prefix, sizeof(stream->prefix), "[%s] ",
					 process->name);
		}
	}
	return 0;
}

static int set_up(struct relay *relay, const struct job *job)
{
	pthread_mutex_init(&relay->lock, NULL);
	kvi_cond_init(&relay->work);
	relay->change_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (relay->change_fd < 0)
		return kvi_fail_errno("can't relay the job's output");
	relay->streams = calloc((size_t)job->count * CHANNEL_COUNT, sizeof(*relay->streams));
	relay->tails = calloc(job->count, sizeof(*relay->tails));
	if (!relay->streams || !relay->tails)
		return kvi_fail_memory("the job's output");
	return connect_streams(relay, job);
}

int relay_new(struct relay **relay, const struct job *job)
{
	*relay = calloc(1, sizeof(**relay));
	if (!*relay)
		return kvi_fail_memory("the job's output");
	int status = set_up(*relay, job);
	if (status)
		relay_free(*relay);
	return status;
}

int relay_start(struct relay *relay)
{
	errno = pthread_create(&relay->thread, NULL, relay_thread, relay);
	return errno ? kvi_fail_errno("can't start a thread for the job's output") : 0;
}

void relay_put(struct relay *relay, const struct packet *output)
{
	pthread_mutex_lock(&relay->lock);
	if (!queue_add_packet(&relay->backlog, output))
		relay->lost = ENOMEM;
	pthread_cond_signal(&relay->work);
	pthread_mutex_unlock(&relay->lock);
}

enum relay_state relay_state(struct relay *relay)
{
	eventfd_t changes;

	eventfd_read(relay->change_fd, &changes);
	pthread_mutex_lock(&relay->lock);
	bool behind = queue_length(&relay->backlog) > BACKLOG_MAX, gone = relay->reader_gone;
	pthread_mutex_unlock(&relay->lock);
	return gone ? RELAY_READER_GONE : behind ? RELAY_BEHIND : RELAY_FLOWING;
}

int relay_fd(const struct relay *relay)
{
	return relay->change_fd;
}

bool relay_finish(struct relay *relay, int timeout_seconds)
{
	struct timespec deadline;

	pthread_mutex_lock(&relay->lock);
	relay->finishing = true;
	pthread_cond_signal(&relay->work);
	pthread_mutex_unlock(&relay->lock);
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
	const int errors[] = {relay->sinks[CHANNEL_OUT].error, relay->sinks[CHANNEL_ERR].error,
			      relay->log_error};

	for (size_t i = 0; i < ARRAY_SIZE(errors); i++)
		if (errors[i])
			return errors[i];
	return relay->lost;
}

void relay_free(struct relay *relay)
{
	for (size_t i = 0; i < relay->count; i++) {
		free(relay->streams[i].held);
		if (relay->streams[i].log && relay->streams[i].channel == CHANNEL_OUT)
			fclose(relay->streams[i].log);
	}
	close_fd(&relay->change_fd);
	queue_free(&relay->backlog);
	free(relay->streams);
	free(relay->tails);
	free(relay);
}
