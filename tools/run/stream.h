/* One process's stdout or stderr, cut into lines. */
#pragma once

#include "packet.h"
#include "sink.h"

enum { TAIL_LINES = 10, TAIL_WIDTH = 1024 };

/* A process's last lines that weren't empty, cut to the width. */
struct tail {
	char lines[TAIL_LINES][TAIL_WIDTH]; /* a ring */
	size_t count;                       /* of all lines so far */
	bool redrawn;                       /* the newest is a progress bar; the next replaces it */
};

struct stream {
	enum channel channel;
	char prefix[32];
	bool verbatim; /* its process has our terminal, and its bytes go there as they come */
	struct sink *sink;
	struct tail *tail;
	FILE *log; /* or NULL */
	bool unfinished;
	char *held; /* the start of a line whose end hasn't come */
	size_t held_bytes, capacity;
};

void stream_put(struct stream *stream, const char *bytes, size_t length);
/* Passes on what is held. */
void stream_release(struct stream *stream);
void stream_end(struct stream *stream);
