/* A file that takes its name once it is whole, and leaves nothing if the process ends first. */
#pragma once

#include "checkpoint/io.h"
#include "support/base.h"

/* A process has one at a time, since it takes over the signals that would end it. */
void draft_open(struct output *output, int folder_fd, const char *folder, const char *name);
/* Closes the output, and unless that has failed, puts it in the place of `name`. */
int draft_close(struct output *output, const char *folder, const char *name);
