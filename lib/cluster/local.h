/*
 * How the ranks of a launcher find each other on one host, with no setting. Until all have joined,
 * rank 0 has a Unix socket that is named after the user and the job, and tells callers the
 * scheduler's port and the token. Both ends ask the kernel who the other is, and deal only with
 * their own user. The name is in the abstract namespace, so not even SIGKILL leaves it behind.
 */
#pragma once

#include "net/socket.h"

/* Returns the listening descriptor. */
int kvi_local_listen(const struct options *options);
/* Never blocks. Fails only for want of descriptors or memory. */
int kvi_local_answer(int listener, const struct options *options);
/* Fills in the options' scheduler and token. */
int kvi_local_ask(struct options *options, uint64_t deadline);
