/* One of the launcher's own outputs, on which many writers' lines are kept apart. */
#pragma once

#include "support/base.h"

struct sink {
	int fd;
	bool terminal;
	int error; /* the errno of the first failed write; what follows is dropped */

	const void *owner; /* the writer whose line is unfinished, if any */
	bool rewound;      /* that line ended in \r: it is a progress bar, about to be redrawn */

	size_t used;
	char buffer[64 * KiB];
};

void sink_init(struct sink *sink, int fd);

/* A piece is not empty, and holds no \n or \r but as its last byte. */
void sink_put(struct sink *sink, const void *writer, const char *prefix, const char *piece,
	      size_t length);

/* For a writer that has the terminal: any bytes, but not none. */
void sink_put_verbatim(struct sink *sink, const void *writer, const char *bytes, size_t length);

/* Ends the writer's line, if it is unfinished. */
void sink_end_line(struct sink *sink, const void *writer);

/* Blocks until all is written. */
void sink_flush(struct sink *sink);
