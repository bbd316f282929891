/*
 * A draft has no name while it is written, so even SIGKILL leaves nothing. Where the file system
 * lacks O_TMPFILE, as NFS does, it has a name that a signal handler removes.
 */
#include "draft.h"

#include <fcntl.h>
#include <signal.h>

static struct {
	int folder_fd;
	int unnamed_fd; /* or -1 */
	char name[256], unnamed_path[32];
} draft;

static void remove_and_end(int signal_number)
{
	unlinkat(draft.folder_fd, draft.name, 0);
	raise(signal_number);
}

static void catch_signals(void)
{
	static const int endings[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
	const struct sigaction action = {.sa_handler = remove_and_end, .sa_flags = SA_RESETHAND};
	struct sigaction old;

	for (size_t i = 0; i < ARRAY_SIZE(endings); i++)
		if (!sigaction(endings[i], NULL, &old) && old.sa_handler == SIG_DFL)
			sigaction(endings[i], &action, NULL);
}

/* -1 unless it can be given a name later, which takes /proc. */
static int open_unnamed(void)
{
	int fd = openat(draft.folder_fd, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);

	snprintf(draft.unnamed_path, sizeof(draft.unnamed_path), "/proc/self/fd/%d", fd);
	if (fd < 0 || !access(draft.unnamed_path, F_OK))
		return fd;
	close(fd);
	return -1;
}

void draft_open(struct output *output, int folder_fd, const char *folder, const char *name)
{
	draft.folder_fd = folder_fd;
	snprintf(draft.name, sizeof(draft.name), "%.200s.%08" PRIx32 ".partial", name,
		 randombytes_random());
	catch_signals();
	draft.unnamed_fd = open_unnamed();
	if (draft.unnamed_fd < 0)
		kvi_output_open(output, folder_fd, folder, draft.name, 0);
	else
		kvi_output_adopt(output, fcntl(draft.unnamed_fd, F_DUPFD_CLOEXEC, 0),
				 kvi_path_join(folder, name), 0);
}

/* A link can't replace a file, so an unnamed draft too has its name for a moment. */
static bool publish(const char *name)
{
	if (draft.unnamed_fd >= 0 &&
	    linkat(AT_FDCWD, draft.unnamed_path, draft.folder_fd, draft.name, AT_SYMLINK_FOLLOW))
		return false;
	return renameat(draft.folder_fd, draft.name, draft.folder_fd, name) == 0;
}

int draft_close(struct output *output, const char *folder, const char *name)
{
	int status = kvi_output_close(output, NULL);

	if (!status && !publish(name))
		status = kvi_fail_errno("can't make %s", kvi_path_join(folder, name).text);
	if (status && output->fd >= 0)
		unlinkat(draft.folder_fd, draft.name, 0);
	if (draft.unnamed_fd >= 0)
		close(draft.unnamed_fd);
	return status;
}
