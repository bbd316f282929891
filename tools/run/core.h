/* Where the kernel put a crashed process's core. */
#pragma once

#include <time.h>

#include "support/words.h"

/* Adds one sentence if the status is that of a crash. Files older than `since` are another's. */
void core_describe(struct words *note, pid_t pid, int wait_status, time_t since);
