#include "base/file.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/error.h"
#include "base/signals.h"
#include "base/text.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* The number of the first line with a zero or malformed UTF-8, or 0. A zero follows the text. */
static size_t first_bad_line(char *text, size_t length)
{
	for (size_t at = 0, line = 1; at < length; at++) {
		size_t start = at;

		while (text[at] & 0x80)
			at++;

		char ascii = text[at];

		text[at] = '\0';
		if ((at > start && !kvi_text_is_name(text + start, length - start + 1)) ||
		    (!ascii && at < length))
			return line;
		text[at] = ascii;
		line += ascii == '\n' || (ascii == '\r' && text[at + 1] != '\n');
	}
	return 0;
}

int kvi_file_take_text(const char *what, const char *path, int fd, char *text, size_t size)
{
	ssize_t got = fd < 0 || fcntl(fd, F_SETFL, 0) < 0 ? -1 : 1;
	size_t used = 0, mark = strlen(BYTE_ORDER_MARK);

	while (got > 0 && used < size && (got = read(fd, text + used, size - used)) > 0)
		used += (size_t)got;

	int status = got < 0 ? kvi_fail_errno("can't read %s %s", what, path) : 0;

	if (fd >= 0)
		close(fd);
	if (status)
		return status;
	if (used == size)
		return kvi_fail(-EINVAL, "%s %s is longer than %zu bytes", what, path, size - 1);
	text[used] = '\0';

	size_t line = first_bad_line(text, used);

	if (line)
		return kvi_fail(
			-EINVAL,
			"%s %s is not UTF-8 text, at line %zu: save it as UTF-8, or convert "
			"it with iconv",
			what, path, line);
	if (!strncmp(text, BYTE_ORDER_MARK, mark))
		memmove(text, text + mark, used - mark + 1);
	return 0;
}

int kvi_file_read_text(const char *what, const char *path, char *text, size_t size,
		       struct stat *file)
{
	/* Opening a FIFO that has no writer would otherwise wait for ever. */
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);

	if (fd >= 0 && file && fstat(fd, file) < 0) {
		int status = kvi_fail_errno("can't read %s %s", what, path);

		close(fd);
		return status;
	}
	return kvi_file_take_text(what, path, fd, text, size);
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
