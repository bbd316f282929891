#include "sync.h"

#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/text.h"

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
	char self[PATH_MAX], directory[PATH_MAX];
	int status = find_self(self);

	if (status)
		return status;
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
	bool brackets = strchr(host->name, ':');
	struct words ssh = {0};
	char shell[512] = "";

	ssh_add_command(&ssh, host);
	for (size_t i = 0; i < ssh.count; i++)
		kvi_text_append(shell, sizeof(shell), "%s%s", i ? " " : "", ssh.items[i]);
	command->incomplete |= ssh.incomplete;
	words_free(&ssh);

	words_add_all(command, "rsync", "--archive", "--compress", "--protect-args", "--rsh", shell,
		      "./");
	words_add(command, "%s%s%s:%s%s/", brackets ? "[" : "", host->name, brackets ? "]" : "",
		  *directory == '/' ? "" : "./", directory);
}

static int start_copy(struct remote *copy, const struct plan *plan, const struct host *host)
{
	struct words command = {0};

	sync_add_command(&command, plan, host);
	int status = remote_spawn(copy, &command);
	words_free(&command);
	return status;
}

/* rsync names the cause first, and then its effects. */
static int finish_copy(const struct remote *copy)
{
	char errors[ERROR_MAX] = "", bytes[ERROR_MAX];
	int wait_status = 0;

	for (ssize_t length; (length = read(copy->errors, bytes, sizeof(bytes))) > 0;)
		kvi_text_append(errors, sizeof(errors), "%.*s", (int)length, bytes);
	close(copy->input);
	close(copy->output);
	close(copy->errors);
	waitpid(copy->pid, &wait_status, 0);
	return wait_status ? remote_explain("rsync", wait_status, errors) : 0;
}

int sync_directory(const struct job *job)
{
	struct remote copies[COPIES_AT_ONCE];
	struct failure failure = {0};
	int started = site_is_local(job->sites), finished = started;

	while (finished < (failure.status ? started : job->site_count)) {
		bool starts = !failure.status && started < job->site_count &&
			      started - finished < COPIES_AT_ONCE;
		int index = starts ? started : finished++, status;
		struct remote *copy = &copies[index % COPIES_AT_ONCE];

		if (starts) {
			status = start_copy(copy, job->plan, job->sites[index].host);
			started += !status;
		} else {
			if (failure.status)
				kill(copy->pid, SIGTERM);
			status = finish_copy(copy);
		}
		if (status)
			kvi_failure_set(&failure, status, "can't copy this directory to %s: %s",
					site_name(&job->sites[index]), kvl_error());
	}
	return kvi_failure_raise(&failure);
}
