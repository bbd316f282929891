/* The launcher's end of the socket on which nodes say how their job ended. */
#pragma once

#include "base.h"
#include "cluster/verdict.h"

/* Returns a socket, and sets the variable to it for this process's children. */
int verdict_listen(void);
/* The next that a process of this user has sent; false when there is none. */
bool verdict_receive(int fd, struct job_verdict *verdict);
/* Copies and checks one. */
bool verdict_decode(const void *data, size_t bytes, struct job_verdict *verdict);
