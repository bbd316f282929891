/*
 * Listens, and lets through those that prove the secret. It never blocks, and strangers hold a
 * bounded number of descriptors: when they are many, the oldest makes way.
 */
#pragma once

#include "net/auth.h"

enum { MAX_GREETING_BYTES = 256 };

struct acceptor;

struct acceptor_config {
	const struct secret *secret;
	const struct logger *logger;
	size_t greeting_bytes;
	unsigned expected; /* real callers that may come at once */
	/* Takes over the socket. */
	void (*admit)(void *owner, int fd, const struct address *from, const void *greeting);
	void *owner;
};

int kvi_acceptor_open(const struct acceptor_config *config, struct acceptor **opened);
/* Harmless on NULL. */
void kvi_acceptor_close(struct acceptor *acceptor);

/* For an owner that can't wait for stderr: refusals go to this, and not to the logger. */
void kvi_acceptor_divert_log(struct acceptor *acceptor,
			     void (*log)(void *owner, enum log_level level, const char *text));

/* At most twice. Fills in the port if it was 0. */
int kvi_acceptor_listen(struct acceptor *acceptor, struct address *address);

/* Readable when kvi_acceptor_run has work. */
int kvi_acceptor_fd(const struct acceptor *acceptor);
/* Fails only when this process has run out of descriptors or memory. */
int kvi_acceptor_run(struct acceptor *acceptor);
