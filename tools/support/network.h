/* Addresses, as text, and the ports that a job's processes will listen on. */
#pragma once

#include "base.h"

struct bracketed {
	char text[HOST_MAX + 2];
};

/* The host as it is written before ":PORT", where an IPv6 address needs brackets. */
struct bracketed bracketed(const char *host);

/* Whether it stands for every address, as 0.0.0.0 does. */
bool is_wildcard(const char *host);

/* The address of this host to which ssh has connected; empty outside a session of ssh. */
struct phrase ssh_address(void);
/* That of the interface, unless its name is empty; else ssh_address; else loopback. */
int find_own_address(const char *interface, char host[HOST_MAX]);
/* Replaces a loopback address with the one that routes to the peer, if there is one. */
void turn_address_toward(const char *peer, char host[HOST_MAX]);

/*
 * Holds a port before the process that will listen there starts, and completes the address. An
 * empty host becomes the address of `interface`, or else the one that routes to the peers, whose
 * list ends in NULL. Port 0 is any. Returns a descriptor that holds the port.
 */
int reserve_address(struct host_port *address, const char *interface, char *const *peers);
/* Holds the first free port on the way from `first` to `last`, upwards or downwards. */
int reserve_port(struct host_port *address, uint16_t first, uint16_t last);

/* One attempt to connect, where a node would try until start_timeout. */
int try_connect(const struct host_port *address, uint64_t deadline);
