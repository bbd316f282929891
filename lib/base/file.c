#include "base/file.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/error.h"
#include "base/signals.h"

int kvi_file_read_text(const char *what, const char *path, char *text, size_t size,
		       struct stat *file)
{
	/* Opening a FIFO that has no writer would otherwise wait for ever. */
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	ssize_t got = fd < 0 || fcntl(fd, F_SETFL, 0) < 0 || fstat(fd, file) < 0 ? -1 : 1;
	size_t used = 0;

	while (got > 0 && used < size && (got = read(fd, text + used, size - used)) > 0)
		used += (size_t)got;

	int status = got < 0 ? kvi_fail_errno("can't read %s %s", what, path) : 0;

	if (fd >= 0)
		close(fd);
	if (status)
		return status;
	if (used == size)
		return kvi_fail(-EINVAL, "%s %s is longer than %zu bytes", what, path, size - 1);
	if (memchr(text, 0, used))
		return kvi_fail(-EINVAL, "%s %s is not plain text: save it as ASCII or UTF-8", what,
				path);
	text[used] = '\0';
	return 0;
}

ssize_t kvi_file_write_at(int fd, const void *data, size_t bytes, uint64_t offset)
{
	struct signal_guard guard;

	kvi_signals_block(&guard);

	ssize_t written = pwrite(fd, data, bytes, (off_t)offset);

	kvi_signals_restore(&guard, written < 0);
	return written;
}

int kvi_file_resize(int fd, uint64_t bytes)
{
	struct signal_guard guard;

	kvi_signals_block(&guard);

	int result = ftruncate(fd, (off_t)bytes);

	kvi_signals_restore(&guard, result < 0);
	return result;
}
