/*
 * Listens, and admits the connections that prove the secret. It never blocks, and unauthenticated
 * connections hold a bounded number of descriptors: when they are many, the oldest is closed.
 */
#pragma once

#include "base/reactor.h"
#include "net/auth.h"

enum { MAX_GREETING_BYTES = 256 };

struct acceptor;

struct acceptor_config {
	struct reactor *reactor; /* whose thread makes the calls below */
	const struct secret *secret;
	const struct logger *logger;
	size_t greeting_bytes;
	unsigned expected; /* real callers that may come at once */
	bool sheds;        /* with no descriptor free it turns callers away, and never fails */
	/* Takes over the socket. */
	void (*admit)(void *owner, int fd, const struct address *from, const void *greeting);
	/* The process is out of descriptors or memory, as this thread's error says. Close it. */
	void (*failed)(void *owner, int status);
	void *owner;
	/* Optional: takes the refusals from the logger, for an owner that mustn't block. */
	void (*log)(void *owner, enum log_level level, const char *text);
};

int kvi_acceptor_open(const struct acceptor_config *config, struct acceptor **opened);
/* Before its reactor. Harmless on NULL. */
void kvi_acceptor_close(struct acceptor *acceptor);

/* At most twice. Fills in the port if it was 0. */
int kvi_acceptor_listen(struct acceptor *acceptor, struct address *address);
/* Likewise, on the first free port of the range. `user` is for the message. */
int kvi_acceptor_listen_in(struct acceptor *acceptor, struct address *address,
			   struct port_range ports, const char *user);
