#include "descendants.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/options.h"

#define KILL_PATIENCE (5 * SECOND)

struct kin {
	pid_t pid, parent;
};

/* 0 if the process has gone. */
static pid_t parent_of(pid_t pid)
{
	char path[32], stat[256];

	snprintf(path, sizeof(path), "/proc/%d/stat", pid);
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return 0;
	ssize_t length = read(fd, stat, sizeof(stat) - 1);
	close(fd);
	stat[length > 0 ? length : 0] = '\0';

	/* "PID (NAME) STATE PARENT ...", where the name may hold any character. */
	const char *name_end = strrchr(stat, ')');
	size_t skip = strlen(") S ");
	return name_end && strlen(name_end) > skip ? (pid_t)strtol(name_end + skip, NULL, 10) : 0;
}

/* The numbers in another pid namespace's /proc would name the wrong processes. */
static bool proc_is_ours(void)
{
	char self[16] = "";

	return readlink("/proc/self", self, sizeof(self) - 1) > 0 &&
	       strtol(self, NULL, 10) == getpid();
}

/* /proc/PID/task/TID/children would be shorter, but many kernels are built without it. */
static size_t list_processes(struct kin **list)
{
	DIR *proc = proc_is_ours() ? opendir("/proc") : NULL;
	size_t count = 0, capacity = 0;

	*list = NULL;
	if (!proc)
		return 0;
	for (const struct dirent *entry; (entry = readdir(proc));) {
		int pid;

		if (!kvi_parse_int(entry->d_name, 1, INT_MAX, &pid))
			continue;
		if (count == capacity) {
			capacity = 2 * capacity + 256;
			struct kin *grown = realloc(*list, capacity * sizeof(*grown));
			if (!grown)
				break;
			*list = grown;
		}
		(*list)[count++] = (struct kin){pid, parent_of(pid)};
	}
	closedir(proc);
	return count;
}

/* Moves the children of `parent` up to list[found], and returns the new count of those found. */
static size_t gather_children(struct kin *list, size_t count, size_t found, pid_t parent)
{
	for (size_t i = found; i < count; i++) {
		if (list[i].parent == parent) {
			struct kin child = list[i];

			list[i] = list[found];
			list[found++] = child;
		}
	}
	return found;
}

static void signal_each(const struct kin *list, size_t count, int signal_number)
{
	for (size_t i = 0; i < count; i++)
		kill(list[i].pid, signal_number);
}

void descendants_signal(int signal_number)
{
	struct kin *list;
	size_t count = list_processes(&list);
	size_t found = gather_children(list, count, 0, getpid());

	for (size_t i = 0; i < found; i++)
		found = gather_children(list, count, found, list[i].pid);

	/* All get it at one instant, so that none reports the others' end as a failure. */
	signal_each(list, found, SIGSTOP);
	signal_each(list, found, signal_number);
	if (signal_number != SIGSTOP)
		signal_each(list, found, SIGCONT);
	free(list);
}

void descendants_kill(void)
{
	uint64_t deadline = clock_now() + KILL_PATIENCE;

	/* One pass misses whatever is forked during it. */
	while (clock_now() < deadline) {
		pid_t reaped = waitpid(-1, NULL, WNOHANG);

		if (reaped < 0)
			return;
		if (reaped == 0) {
			descendants_signal(SIGKILL);
			nanosleep(&(struct timespec){.tv_nsec = 10 * MILLISECOND}, NULL);
		}
	}
}
