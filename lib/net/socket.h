/* Addresses and stream sockets. Every descriptor is non-blocking and closes on exec. */
#pragma once

#include <net/if.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "base/options.h"
#include "base/text.h"
#include "wire/port.h"

struct address {
	union {
		struct sockaddr any;
		struct sockaddr_in v4;
		struct sockaddr_in6 v6;
		struct sockaddr_un local;
	};
	socklen_t size;
};

enum { MAX_ADDRESSES = 8 };

struct address_list {
	struct address items[MAX_ADDRESSES];
	unsigned count;
};

/* IPv4 addresses come first. */
int kvi_address_resolve(const char *host, uint16_t port, struct address_list *list);
/* False unless it is IPv4 or IPv6. */
bool kvi_address_from(const struct sockaddr *from, struct address *address);
/* In the abstract namespace, which leaves no file behind. */
void kvi_address_unix(const uint8_t id[ID_BYTES], struct address *address);

struct interface {
	char name[IF_NAMESIZE];
	struct address address;
	uint8_t prefix_bits; /* of its struct ip */
	/* Of an IPoIB interface; otherwise the partition is 0. */
	uint8_t port_guid[GUID_BYTES];
	uint16_t partition;
};

/* One entry for each address that is up, IPv4 first. Returns how many; the caller frees them. */
int kvi_interfaces_list(struct interface **list);
/* Of the first in a list of names that is up. The error lists the interfaces that there are. */
int kvi_address_of_interface(const char *name, struct address *address);
/* Of several, `like` itself, or else one of its family. */
int kvi_address_of_interface_like(const char *name, const struct address *like,
				  struct address *address);
/* False unless `advertise` is a non-loopback address of this host (of `interface`, if set). */
bool kvi_address_advertised(const struct options *options, struct address *address);
/* By default, the address that routes to the scheduler is taken to reach the workers too. */
int kvi_address_for_lanes(const struct options *options, const struct address *to_scheduler,
			  struct address *address);
/* "lo 127.0.0.1, eth0 10.0.0.7" */
struct phrase kvi_interfaces_text(void);

uint16_t kvi_address_port(const struct address *address);
void kvi_address_set_port(struct address *address, uint16_t port);
bool kvi_address_is_loopback(const struct address *address);
/* Whatever their ports. */
bool kvi_address_same_host(const struct address *a, const struct address *b);
/* "::1", and "[::1]:9000" */
struct phrase kvi_address_host(const struct address *address);
struct phrase kvi_address_text(const struct address *address);

struct ip kvi_ip_of(const struct address *address);
struct address kvi_ip_address(const struct ip *ip);
struct phrase kvi_ip_text(const struct ip *ip);

/* These return a descriptor or a negative errno. Listening on port 0 fills in the real one. */
int kvi_socket_listen(struct address *address);
int kvi_socket_accept(int listener, struct address *from);
int kvi_socket_connect(const struct address *address, uint64_t deadline);
/* With `source` NULL, the routing table chooses. */
int kvi_socket_connect_from(const struct address *source, const struct address *address,
			    uint64_t deadline);

int kvi_socket_address(int fd, struct address *address);
/* The pid at the other end, or 0 if it is another user's: anyone can use an abstract name. */
pid_t kvi_socket_trusted_peer(int fd);
/* Has an idle TCP connection fail once its peer's kernel is unheard for `timeout`; 0 is never. */
void kvi_socket_keep_alive(int fd, uint64_t timeout);
/* For what keepalive can't see: data has been sent again and again, and nothing acknowledged. */
bool kvi_socket_is_unanswered(int fd, uint64_t timeout);
/* Ends the connection even if a forked child holds the descriptor too. Harmless on -1. */
void kvi_socket_close(int fd);

/* For setting up: these wait until all has moved. */
int kvi_socket_send(int fd, const void *data, size_t bytes, uint64_t deadline);
int kvi_socket_receive(int fd, void *data, size_t bytes, uint64_t deadline);
int kvi_socket_wait(int fd, short events, uint64_t deadline);
/* From now on this thread's waits end with an error while that descriptor is readable. */
void kvi_socket_interrupt_by(int fd);

enum { MAX_PASSED_FDS = 2 };

/* One small message with descriptors, on a Unix socket, without waiting. False if it didn't go. */
bool kvi_socket_send_fds(int fd, const void *data, size_t bytes, const int *fds, unsigned count);
/* Returns 1, 0 if there is no message yet, or an error. Unused `fds` are -1. */
int kvi_socket_receive_fds(int fd, void *data, size_t bytes, int fds[MAX_PASSED_FDS]);
void kvi_socket_drop_fds(int fds[MAX_PASSED_FDS]);
