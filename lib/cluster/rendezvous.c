#include "cluster/rendezvous.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/signals.h"

enum { TEXT_BYTES = HOST_MAX + TOKEN_MAX + 32 };

static bool parse(char text[TEXT_BYTES], struct host_port *scheduler, char token[TOKEN_MAX])
{
	kvi_text_trim(text, TEXT_BYTES, text);

	char *rest = text + strcspn(text, "\r\n");

	if (*rest)
		*rest++ = '\0';
	kvi_text_trim(text, TEXT_BYTES, text);
	return kvi_parse_host_port(text, scheduler) && scheduler->port &&
	       kvi_text_trim(token, TOKEN_MAX, rest) && *token && !strpbrk(token, "\r\n");
}

/* A mistaken path must not cost the user a file, or the host its /dev/null. */
static bool may_replace(const char *path)
{
	char text[TEXT_BYTES], token[TOKEN_MAX];
	struct host_port scheduler;
	struct stat file;

	if (stat(path, &file) < 0)
		return true;
	return S_ISREG(file.st_mode) &&
	       !kvi_file_read_text("rendezvous file", path, text, sizeof(text), &file) &&
	       (!*text || parse(text, &scheduler, token));
}

int kvi_rendezvous_write(const struct options *options, const struct address *scheduler)
{
	char draft[PATH_BYTES + 8];
	struct signal_guard guard;

	if (!may_replace(options->rendezvous))
		return kvi_fail(-EINVAL,
				"%s exists and is not a rendezvous file of yours: remove it, or "
				"set rendezvous to another path",
				options->rendezvous);
	snprintf(draft, sizeof(draft), "%s.XXXXXX", options->rendezvous);
	kvi_signals_block(&guard);

	int fd = mkostemp(draft, O_CLOEXEC);
	bool written = fd >= 0 && dprintf(fd, "%s\n%s\n", kvi_address_text(scheduler).text,
					  options->token) > 0;

	kvi_signals_restore(&guard, !written);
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
	char text[TEXT_BYTES];
	struct host_port scheduler;
	struct stat file;
	int status = kvi_file_read_text("rendezvous file", path, text, sizeof(text), &file);

	if (status)
		return status;
	if (!*text) /* as mktemp leaves it */
		return kvi_fail(-ENOENT, "rendezvous file %s is still empty", path);
	if (file.st_uid != geteuid() || file.st_mode & (S_IRWXG | S_IRWXO))
		return kvi_fail(-EINVAL, "rendezvous file %s must be yours, with mode 0600", path);
	if (!parse(text, &scheduler, options->token))
		return kvi_fail(
			-EINVAL,
			"rendezvous file %s must have HOST:PORT on one line and the token on "
			"the next; rank 0 or the scheduler writes it",
			path);
	options->scheduler = scheduler;
	return 0;
}
