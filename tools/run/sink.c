#include "sink.h"

#include <poll.h>

void sink_init(struct sink *sink, int fd)
{
	*sink = (struct sink){.fd = fd, .terminal = isatty(fd)};
}

void sink_flush(struct sink *sink)
{
	for (size_t done = 0; done < sink->used && !sink->error;) {
		ssize_t written = write(sink->fd, sink->buffer + done, sink->used - done);

		if (written >= 0) {
			done += written;
		} else if (errno == EAGAIN) {
			poll(&(struct pollfd){.fd = sink->fd, .events = POLLOUT}, 1, -1);
		} else if (errno != EINTR) {
			sink->error = errno;
		}
	}
	sink->used = 0;
}

static void append(struct sink *sink, const char *bytes, size_t length)
{
	while (length) {
		size_t part = min_u64(length, sizeof(sink->buffer) - sink->used);

		memcpy(sink->buffer + sink->used, bytes, part);
		sink->used += part;
		bytes += part;
		length -= part;
		if (sink->used == sizeof(sink->buffer))
			sink_flush(sink);
	}
}

void sink_end_line(struct sink *sink, const void *writer)
{
	if (sink->owner == writer) {
		append(sink, "\n", 1);
		sink->owner = NULL;
	}
}

void sink_put_verbatim(struct sink *sink, const void *writer, const char *bytes, size_t length)
{
	if (sink->owner && sink->owner != writer)
		sink_end_line(sink, sink->owner);
	append(sink, bytes, length);
	sink->owner = bytes[length - 1] == '\n' ? NULL : writer;
	sink->rewound = false;
}

void sink_put(struct sink *sink, const void *writer, const char *prefix, const char *piece,
	      size_t length)
{
	char last = piece[length - 1];
	bool only_ending = length == 1 && (last == '\n' || last == '\r');
	bool continues = sink->owner == writer && (!sink->rewound || only_ending);

	if (!continues) {
		if (only_ending && last == '\r')
			return;
		/* Progress bars take turns on one line of a terminal, or they would fill it. */
		bool redraws = sink->rewound &&
			       (sink->owner == writer || (sink->terminal && last == '\r'));
		if (sink->owner && !redraws)
			sink_end_line(sink, sink->owner);
		append(sink, prefix, strlen(prefix));
	}
	append(sink, piece, length);
	sink->owner = last == '\n' ? NULL : writer;
	sink->rewound = last == '\r';
}
