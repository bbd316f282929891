#include "token.h"

#include <fcntl.h>

#include "support/settings.h"

/* What goes wrong here shows when the file is made. */
static void make_parents(char *path)
{
	for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
		*slash = '\0';
		mkdir(path, S_IRWXU);
		*slash = '/';
	}
}

/* It appears whole, and of two stores that start at once both get the first's. */
static int create(char *path)
{
	char draft[PATH_BYTES + 8], token[TOKEN_MAX];

	make_parents(path);
	make_token(token);
	snprintf(draft, sizeof(draft), "%s.XXXXXX", path);

	int fd = mkostemp(draft, O_CLOEXEC);
	bool made = fd >= 0 && dprintf(fd, "%s\n", token) > 0 && !fsync(fd) &&
		    (!link(draft, path) || errno == EEXIST || !rename(draft, path));
	int status = made ? 0 : kvi_fail_errno("can't make token file %s", path);

	if (fd >= 0)
		unlink(draft);
	close_fd(&fd);
	return status;
}

int token_provide(const struct options *options, char path[PATH_MAX])
{
	char given[PATH_BYTES];

	*path = '\0';
	if (!options->auth || options->token[0])
		return 0;

	int status = find_token_file(options, given);

	if (!status && access(given, F_OK) && errno == ENOENT)
		status = create(given);
	if (!status && !realpath(given, path))
		return kvi_fail_errno("can't read token file %s", given);
	return status;
}
