#include "stream.h"

/* A longer line goes out in parts, and is broken if another's comes between them. */
enum { HELD_MAX = 16 * MiB };

static bool ends_line(char c)
{
	return c == '\n' || c == '\r';
}

static void remember(struct stream *stream, const char *piece, size_t length)
{
	struct tail *tail = stream->tail;
	char last = piece[length - 1];
	size_t width = min_u64(length - ends_line(last), TAIL_WIDTH - 1);

	if (width) {
		tail->count += !tail->redrawn;
		char *line = tail->lines[(tail->count - 1) % TAIL_LINES];
		memcpy(line, piece, width);
		line[width] = '\0';
	}
	if (width || last == '\n')
		tail->redrawn = last == '\r';
}

static void emit(struct stream *stream, const char *piece, size_t length)
{
	if (length) {
		remember(stream, piece, length);
		if (stream->log)
			fwrite(piece, 1, length, stream->log);
		stream->unfinished = piece[length - 1] != '\n';
		if (!stream->verbatim)
			sink_put(stream->sink, stream, stream->prefix, piece, length);
	}
}

void stream_release(struct stream *stream)
{
	emit(stream, stream->held, stream->held_bytes);
	stream->held_bytes = 0;
}

static bool hold(struct stream *stream, const char *bytes, size_t length)
{
	size_t needed = stream->held_bytes + length;

	if (needed > HELD_MAX || !array_reserve(stream->held, stream->capacity, needed))
		return false;
	memcpy(stream->held + stream->held_bytes, bytes, length);
	stream->held_bytes = needed;
	return true;
}

void stream_put(struct stream *stream, const char *bytes, size_t length)
{
	if (stream->verbatim)
		sink_put_verbatim(stream->sink, stream, bytes, length);
	for (size_t start = 0, end = 0; start < length; start = end) {
		bool complete = false;

		while (end < length && !complete)
			complete = ends_line(bytes[end++]);
		bool held = (!complete || stream->held_bytes) &&
			    hold(stream, bytes + start, end - start);
		if (complete || !held)
			stream_release(stream);
		if (!held)
			emit(stream, bytes + start, end - start);
	}
}

void stream_end(struct stream *stream)
{
	stream_release(stream);
	sink_end_line(stream->sink, stream);
	if (stream->log && stream->unfinished)
		fputc('\n', stream->log);
	stream->unfinished = false;
}
