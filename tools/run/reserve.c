#include "reserve.h"

#include <unistd.h>

#include "base/error.h"

static int resolve(struct address *address, const char *host)
{
	enum { DISCARD_PORT = 9 };
	struct address_list list;
	int status = kvi_address_resolve(host, DISCARD_PORT, &list);

	if (!status)
		*address = list.items[0];
	return status;
}

/* Connecting a datagram socket picks a route, and sends nothing. */
static int route_to(struct address *own, const char *peer)
{
	struct address address;
	int status = resolve(&address, peer);

	if (status)
		return status;
	int fd = socket(address.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	if (fd < 0 || connect(fd, &address.any, address.size))
		status = kvi_fail_errno("no route to %s", peer);
	else
		status = kvi_socket_address(fd, own);
	if (fd >= 0)
		close(fd);
	return status;
}

/* Loopback serves only if every peer is this host. */
static int choose_for_peers(struct address *address, const char *interface, char *const *peers)
{
	int status = 0;

	if (*peers && *interface && !kvi_address_of_interface(interface, address))
		return 0;
	for (; *peers; peers++) {
		int routing = route_to(address, *peers);

		if (routing)
			status = routing;
		else if (!kvi_address_is_loopback(address))
			return 0;
	}
	if (status)
		return kvi_fail(status,
				"can't tell at which address the other hosts reach the scheduler "
				"(%s); give --scheduler or --interface",
				kvl_error());
	return resolve(address, "127.0.0.1");
}

/*
 * A bound socket that never listens keeps the port out of the kernel's automatic choices, yet
 * SO_REUSEADDR on both sides lets its process bind it and listen.
 */
int reserve_address(struct address *address, const char *host, uint16_t port, const char *interface,
		    char *const *peers)
{
	int status = *host ? resolve(address, host) : choose_for_peers(address, interface, peers);
	int on = 1;

	if (status)
		return status;
	kvi_address_set_port(address, port);
	int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) ||
	    bind(fd, &address->any, address->size))
		status = kvi_fail_errno("can't reserve %s", kvi_address_text(address).text);
	else
		status = kvi_socket_address(fd, address);
	if (status && fd >= 0)
		close(fd);
	return status ? status : fd;
}
