/* Watches a job from any of its processes: counters, logs and /proc. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "internal.h"

enum { MAX_LOG_BYTES = 1 << 18, FIRST_PAUSE_US = 100, LONGEST_PAUSE_US = 10000 };

static time_t seconds_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec;
}

void job_await_condition(struct job *job, bool (*holds)(void *), void *subject, const char *what)
{
	time_t deadline = seconds_now() + job->plan.hang_seconds;

	for (useconds_t pause = FIRST_PAUSE_US; !holds(subject);) {
		if (in_test_process())
			jobs_check_processes();
		if (seconds_now() > deadline)
			FAIL("waited %d s for %s", job->plan.hang_seconds, what);
		usleep(pause);
		if (pause < LONGEST_PAUSE_US)
			pause += pause / 4;
	}
}

/* No lock, since a process may be stopped or killed at any point. */
static struct counter *find_counter(struct job *job, const char *name)
{
	uint64_t hash = UINT64_C(0xcbf29ce484222325);

	for (const char *at = name; *at; at++)
		hash = (hash ^ (unsigned char)*at) * UINT64_C(0x100000001b3);
	for (struct counter *at = job->counters; at < job->counters + MAX_COUNTERS; at++) {
		uint64_t found = 0;

		if (atomic_compare_exchange_strong(&at->name_hash, &found, hash) || found == hash)
			return at;
	}
	FAIL("no room for the counter \"%s\"", name);
}

void job_post(struct job *job, const char *counter)
{
	atomic_fetch_add(&find_counter(job, counter)->value, 1);
}

int job_count(struct job *job, const char *counter)
{
	return atomic_load(&find_counter(job, counter)->value);
}

struct goal {
	struct job *job;
	struct process *process; /* NULL for any */
	const char *text;
	int count;
};

static bool count_reached(void *subject)
{
	const struct goal *goal = subject;

	return job_count(goal->job, goal->text) >= goal->count;
}

void job_await(struct job *job, const char *counter, int at_least)
{
	struct goal goal = {.job = job, .text = counter, .count = at_least};

	job_await_condition(job, count_reached, &goal, counter);
}

const char *process_log(const struct process *process)
{
	static char text[MAX_LOG_BYTES];
	ssize_t length = pread(process->log_fd, text, sizeof(text) - 1, 0);

	text[length < 0 ? 0 : length] = '\0';
	return text;
}

static bool is_logged(void *subject)
{
	const struct goal *goal = subject;

	for (int i = 0; i < goal->job->process_count; i++) {
		const struct process *process = &goal->job->processes[i];

		if ((!goal->process || goal->process == process) &&
		    strstr(process_log(process), goal->text))
			return true;
	}
	return false;
}

void process_await_log(struct process *process, const char *part)
{
	struct goal goal = {.job = process->job, .process = process, .text = part};

	job_await_condition(process->job, is_logged, &goal, part);
}

void job_await_log(struct job *job, const char *part)
{
	struct goal goal = {.job = job, .text = part};

	job_await_condition(job, is_logged, &goal, part);
}

long process_status_kib(pid_t pid, const char *field)
{
	char line[256];
	size_t length = strlen(field);
	long kib = -1;

	snprintf(line, sizeof(line), "/proc/%d/status", (int)pid);

	FILE *file = fopen(line, "re");

	CHECK(file);
	while (kib < 0 && fgets(line, sizeof(line), file))
		if (strncmp(line, field, length) == 0 && line[length] == ':')
			kib = strtol(line + length + 1, NULL, 10);
	fclose(file);
	CHECK(kib >= 0);
	return kib;
}
