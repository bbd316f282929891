/* A file on a shared disk with two lines: the scheduler's address, and the token. */
#pragma once

#include "net/socket.h"

/* Replaces the file in one step, readable by its owner alone. */
int kvi_rendezvous_write(const struct options *options, const struct address *scheduler);
/* Fills in the options' scheduler and token. -ENOENT until the file is written. */
int kvi_rendezvous_read(struct options *options);
