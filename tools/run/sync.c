#include "sync.h"

#include <poll.h>
#include <sys/wait.h>

#include "support/network.h"
#include "support/process.h"

enum { COPIES_AT_ONCE = 8 };

/* rsync starts in the home directory, and no shell is there to expand a tilde. */
static const char *destination(const struct plan *plan)
{
	const char *directory = plan->sync_dir;

	if (directory[0] == '~' && (directory[1] == '/' || !directory[1]))
		directory += 1 + strspn(directory + 1, "/");
	return *directory ? directory : ".";
}

void add_remote_directory(struct words *words, const struct plan *plan)
{
	/* By the name that the user knows: where its links lead may differ between hosts. */
	char *ours = get_current_dir_name();

	words_add(words, "%s", plan->sync_dir ? destination(plan) : ours ? ours : ".");
	free(ours);
}

int find_remote_executable(char path[PATH_MAX], const struct plan *plan)
{
	const char *self = find_self();
	char directory[PATH_MAX];

	if (!self)
		return -ENOENT;
	size_t length = plan->sync_dir && getcwd(directory, PATH_MAX) ? strlen(directory) : 0;
	if (length && !strncmp(self, directory, length) && self[length] == '/')
		snprintf(path, PATH_MAX, "%s%s%s", *destination(plan) == '/' ? "" : "./",
			 destination(plan), self + length);
	else
		kvi_text_copy(path, PATH_MAX, self);
	return 0;
}

/* --protect-args keeps the directory's name from the remote shell. Nothing there is deleted. */
void sync_add_command(struct words *command, const struct plan *plan, const struct host *host)
{
	const char *directory = destination(plan);
	struct words ssh = {0};
	char shell[512] = "";

	ssh_add_command(&ssh, host);
	for (size_t i = 0; i < ssh.count; i++)
		kvi_text_append(shell, sizeof(shell), "%s%s", i ? " " : "", ssh.items[i]);
	command->incomplete |= ssh.incomplete;
	words_free(&ssh);

	words_add_all(command, "rsync", "--archive", "--compress", "--protect-args", "--rsh", shell,
		      "./");
	words_add(command, "%s:%s%s/", bracketed(host->name).text, *directory == '/' ? "" : "./",
		  directory);
}

static int start_copy(struct subprocess *copy, const struct plan *plan, const struct host *host)
{
	struct words command = {0};

	sync_add_command(&command, plan, host);
	int status = subprocess_start(copy, &command, NULL, (int[]){-1, -1}, SUBPROCESS_DETACHED);
	words_free(&command);
	return status;
}

static int finish_copy(struct subprocess *copy)
{
	while (copy->errors_fd >= 0) {
		poll(&(struct pollfd){copy->errors_fd, POLLIN, 0}, 1, -1);
		subprocess_read_errors(copy);
	}
	subprocess_finish(copy, NEVER);
	return copy->wait_status ? remote_explain("rsync", copy) : 0;
}

int sync_directory(const struct job *job)
{
	struct subprocess copies[COPIES_AT_ONCE];
	struct failure failure = {0};
	int started = site_is_local(job->sites), finished = started;

	while (finished < (failure.status ? started : job->site_count)) {
		bool starts = !failure.status && started < job->site_count &&
			      started - finished < COPIES_AT_ONCE;
		int index = starts ? started : finished++, status;
		struct subprocess *copy = &copies[index % COPIES_AT_ONCE];

		if (starts) {
			status = start_copy(copy, job->plan, job->sites[index].host);
			started += !status;
		} else {
			if (failure.status)
				subprocess_stop(copy);
			status = finish_copy(copy);
		}
		if (status)
			kvi_failure_set(&failure, status, "can't copy this directory to %s: %s",
					site_name(&job->sites[index]), kvl_error());
	}
	return kvi_failure_raise(&failure);
}
