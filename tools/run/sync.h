/* The working directory on other hosts: ours on a shared disk, or a copy in --sync-dst-dir. */
#pragma once

#include "job.h"

/* Copies ours to each of the job's other hosts. */
int sync_directory(const struct job *job);
void sync_add_command(struct words *command, const struct plan *plan, const struct host *host);

void add_remote_directory(struct words *words, const struct plan *plan);

/* Where to look first for kvlane: in the copy if this one lies in what is copied. */
int find_remote_executable(char path[PATH_MAX], const struct plan *plan);
