/* How an inspector on the scheduler's host finds it, with no address and no token. */
#pragma once

#include <stdio.h>
#include <unistd.h>

#include "net/socket.h"

/* Followed by the user's id, a hyphen and a random number. */
#define INSPECTION_SOCKET_PREFIX "kvlane-status-"

/* An abstract name, so that a job which is killed leaves no file behind. */
static inline struct address inspection_address(const char *name)
{
	struct address address = {.local.sun_family = AF_UNIX};
	size_t length = strnlen(name, sizeof(address.local.sun_path) - 1);

	memcpy(address.local.sun_path + 1, name, length);
	address.size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
	return address;
}
