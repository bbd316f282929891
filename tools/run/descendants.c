#include "descendants.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>

#include "support/process.h"

#define KILL_PATIENCE (5 * SECOND)

/* Empty if the process has gone. */
static void read_proc(const char *path, char *text, size_t size)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	ssize_t length = fd < 0 ? 0 : read(fd, text, size - 1);

	text[length > 0 ? length : 0] = '\0';
	close_fd(&fd);
}

/* Fields of /proc/PID/stat, as proc(5) numbers them. */
enum { STAT_STATE = 3, STAT_PARENT = 4, STAT_IGNORED_SIGNALS = 33, STAT_BYTES = 1024 };

static void read_stat(pid_t pid, char stat[STAT_BYTES])
{
	read_proc(phrase_of("/proc/%d/stat", pid).text, stat, STAT_BYTES);
}

/* "PID (NAME) STATE PARENT ...", where the name may hold any character. */
static const char *stat_field(const char *stat, int number)
{
	const char *at = strrchr(stat, ')');

	for (int field = 2; at && field < number; field++)
		at = strchr(at + 1, ' ');
	return at ? at + 1 : "";
}

static struct descendant describe(pid_t pid)
{
	char stat[STAT_BYTES];

	read_stat(pid, stat);
	return (struct descendant){
		.pid = pid,
		.parent = (pid_t)strtol(stat_field(stat, STAT_PARENT), NULL, 10),
		.shielded = is_shield(strtoull(stat_field(stat, STAT_IGNORED_SIGNALS), NULL, 10)),
	};
}

bool process_runs(pid_t pid)
{
	char stat[STAT_BYTES];

	read_stat(pid, stat);

	char state = *stat_field(stat, STAT_STATE);

	return state && state != 'Z' && state != 'X';
}

bool process_has_node(pid_t pid)
{
	static const char prefix[] = "kvl-";
	char name[sizeof(prefix)] = "";
	DIR *threads = opendir(phrase_of("/proc/%d/task", pid).text);

	if (!threads)
		return false;
	for (const struct dirent *entry; strcmp(name, prefix) != 0 && (entry = readdir(threads));)
		read_proc(phrase_of("/proc/%d/task/%s/comm", pid, entry->d_name).text, name,
			  sizeof(name));
	closedir(threads);
	return !strcmp(name, prefix);
}

/* The numbers in another pid namespace's /proc would name the wrong processes. */
static bool proc_is_ours(void)
{
	char self[16] = "";

	return readlink("/proc/self", self, sizeof(self) - 1) > 0 &&
	       strtol(self, NULL, 10) == getpid();
}

/* /proc/PID/task/TID/children would be shorter, but many kernels are built without it. */
static size_t list_processes(struct descendant **list)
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
		if (!array_reserve(*list, capacity, count + 1))
			break;
		(*list)[count++] = describe(pid);
	}
	closedir(proc);
	return count;
}

/*
 * Moves the children of list[above], or ours if that is SIZE_MAX, up to list[found]. Returns the
 * new count of those found.
 */
static size_t gather_children(struct descendant *list, size_t count, size_t found, size_t above)
{
	pid_t parent = above == SIZE_MAX ? getpid() : list[above].pid;

	for (size_t i = found; i < count; i++) {
		if (list[i].parent == parent) {
			struct descendant child = list[i];

			child.above = min_u64(above, found);
			list[i] = list[found];
			list[found++] = child;
		}
	}
	return found;
}

size_t descendants_list(struct descendant **list)
{
	size_t count = list_processes(list);
	size_t found = *list ? gather_children(*list, count, 0, SIZE_MAX) : 0;

	for (size_t i = 0; i < found; i++)
		found = gather_children(*list, count, found, i);
	return found;
}

static void signal_each(const struct descendant *list, size_t count, int signal_number)
{
	for (size_t i = 0; i < count; i++)
		kill(list[i].pid,
		     list[i].shielded && signal_preempts(signal_number) ? SIGKILL : signal_number);
}

void descendants_signal(int signal_number)
{
	struct descendant *list;
	size_t found = descendants_list(&list);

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
