/* An address and port, chosen on its host before the process that will listen there starts. */
#pragma once

#include "net/socket.h"

/*
 * The address is `host` if that isn't empty, else that of `interface`, else the one that routes to
 * the peers, whose list ends in NULL. Port 0 is any. Returns a descriptor that holds the port.
 */
int reserve_address(struct address *address, const char *host, uint16_t port, const char *interface,
		    char *const *peers);
