/* One job at a time saves to a folder: the one that has locked the file ".lock" in it. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "checkpoint/generation.h"

#define LOCK_NAME ".lock"
enum { RETRY_MICROSECONDS = 20000 };

/* Only for the message that another job gets, so a failure doesn't matter. */
static void sign(int fd)
{
	char host[HOST_NAME_MAX + 1] = "";
	struct phrase line;

	gethostname(host, sizeof(host) - 1);
	snprintf(line.text, sizeof(line.text), "process %d on %s\n", (int)getpid(), host);
	if (!ftruncate(fd, 0))
		kvi_file_write_at(fd, line.text, strlen(line.text), 0);
}

static int refuse(int fd, const char *folder)
{
	struct phrase holder = {""};

	if (pread(fd, holder.text, sizeof(holder.text) - 1, 0) <= 0)
		kvi_text_copy(holder.text, sizeof(holder.text), "unknown");
	holder.text[strcspn(holder.text, "\n")] = '\0';
	kvi_text_sanitize(holder.text, sizeof(holder.text));
	return kvi_fail(-EBUSY,
			"another job saves to %s (its first server is %s): end that job, or give "
			"this one a folder of its own",
			folder, holder.text);
}

int kvi_checkpoint_claim(const char *folder, uint64_t deadline, struct file_lock *claim)
{
	char tidy[PATH_BYTES];
	int status = kvi_generations_make_folder(folder, tidy);

	if (status)
		return status;

	struct path path = kvi_path_join(tidy, LOCK_NAME);
	int fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0666);

	if (fd < 0)
		return kvi_fail_errno("can't open %s", path.text);
	while ((status = kvi_lock_try(fd, true)) == -EBUSY && !kvi_lock_is_on(claim, fd) &&
	       clock_now() < deadline)
		usleep(RETRY_MICROSECONDS);
	if (!status) {
		sign(fd);
		kvi_lock_release(claim);
		kvi_lock_keep(claim, fd);
		return 0;
	}
	if (status == -EBUSY)
		status = kvi_lock_is_on(claim, fd) ? 0 : refuse(fd, tidy);
	else
		kvi_error_set(
			"the file system of %s has no locks, so a second job that saves there "
			"can't be refused; mount it with locks (on Lustre, -o flock)",
			tidy);
	close(fd);
	return status;
}
