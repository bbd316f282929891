/* What each of a job's processes is given. A variable is NAME=VALUE, or a NAME to remove. */
#pragma once

#include "job.h"

#define TOKEN_VARIABLE "KVLANE_TOKEN"

/* Ours that go to other hosts or are named by --env. Their values may be secret. */
void add_forwarded_variables(struct words *variables, const struct plan *plan, bool remote);

/* Those that override them: given as flags, or decided by the launcher. */
void add_process_variables(struct words *variables, const struct job *job,
			   const struct process *process);

/* `kvlane` is the executable on the process's host. */
void add_process_command(struct words *command, const struct job *job,
			 const struct process *process, const char *kvlane);
