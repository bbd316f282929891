#include "worker/stuck.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

/* Threads come and go slowly, and counting them takes system calls. */
#define RECOUNT_PERIOD (2 * SECOND)

static bool is_ours(DIR *threads, const char *id)
{
	char path[NAME_MAX + 8], name[4];

	snprintf(path, sizeof(path), "%s/comm", id);

	int fd = openat(dirfd(threads), path, O_RDONLY | O_CLOEXEC);
	bool ours = fd >= 0 && read(fd, name, sizeof(name)) == sizeof(name) &&
		    memcmp(name, "kvl-", sizeof(name)) == 0;

	if (fd >= 0)
		close(fd);
	return ours;
}

/* A thread inherits its name, so if the caller's looks like ours, the others' prove nothing. */
static bool is_only_thread(void)
{
	DIR *threads = opendir("/proc/self/task");
	unsigned count = 0;
	bool has_caller = false;

	if (!threads)
		return false;
	/* NOLINTNEXTLINE(concurrency-mt-unsafe): the stream is this thread's own */
	for (const struct dirent *entry; count < 2 && (entry = readdir(threads));) {
		if (entry->d_name[0] == '.' || is_ours(threads, entry->d_name))
			continue;
		count++;
		has_caller |= strtol(entry->d_name, NULL, 10) == gettid();
	}
	closedir(threads);
	return count == 1 && has_caller;
}

bool kvi_stuck_caller_is_alone(struct stuck *stuck, uint64_t now)
{
	if (stuck->has_sole_caller || is_only_thread())
		return true;
	stuck->next_look = now + RECOUNT_PERIOD;
	return false;
}

void kvi_stuck_report(struct stuck *stuck, struct control_stuck report, const char *where)
{
	struct control_message message = {.type = CONTROL_STUCK, .stuck = report};

	kvi_text_copy(message.text, sizeof(message.text), where);
	stuck->is_reported = true;
	kvi_control_post(stuck->control, &message);
}

void kvi_stuck_retract(struct stuck *stuck)
{
	stuck->is_reported = false;
	kvi_control_post(stuck->control, &(struct control_message){.type = CONTROL_STUCK});
}
