#include "cluster/rendezvous.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"

int kvi_rendezvous_write(const struct options *options, const struct address *scheduler)
{
	char draft[PATH_BYTES + 8];

	snprintf(draft, sizeof(draft), "%s.XXXXXX", options->rendezvous);

	int fd = mkostemp(draft, O_CLOEXEC);
	bool written = fd >= 0 && dprintf(fd, "%s\n%s\n", kvi_address_text(scheduler).text,
					  options->token) > 0;

	if (fd >= 0 && close(fd) == 0 && written && rename(draft, options->rendezvous) == 0)
		return 0;

	int status = kvi_fail_errno("can't write rendezvous file %s", options->rendezvous);

	if (fd >= 0)
		unlink(draft);
	return status;
}

int kvi_rendezvous_read(struct options *options)
{
	const char *path = options->rendezvous;
	char text[HOST_MAX + TOKEN_MAX + 32];
	struct host_port scheduler;
	struct stat file;
	int status = kvi_file_read_text("rendezvous file", path, text, sizeof(text), &file);

	if (status)
		return status;
	if (file.st_uid != geteuid() || file.st_mode & (S_IRWXG | S_IRWXO))
		return kvi_fail(-EINVAL, "rendezvous file %s must be yours, with mode 0600", path);

	char *token = text + strcspn(text, "\n");

	if (*token)
		*token++ = '\0';
	kvi_text_trim(text, sizeof(text), text);
	if (!kvi_parse_host_port(text, &scheduler) || !scheduler.port ||
	    !kvi_text_trim(options->token, sizeof(options->token), token))
		return kvi_fail(
			-EINVAL,
			"rendezvous file %s must have HOST:PORT on one line and the token on "
			"the next; rank 0 or the scheduler writes it",
			path);
	options->scheduler = scheduler;
	return 0;
}
