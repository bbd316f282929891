/* How a node's process ends, the same in every command. Both calls return the exit status. */
#pragma once

#include "base/error.h"

/* Closes the node, and then prints the first failure: the one given, or that of closing. */
int close_and_report(kvl_node *node, struct failure *failure, const char *program);

/* For a server or the scheduler: first serves until the job ends. */
int serve_and_close(kvl_node *node, const char *program);
