#include "network.h"

#include "net/socket.h"

struct bracketed bracketed(const char *host)
{
	struct bracketed result;

	snprintf(result.text, sizeof(result.text), strchr(host, ':') ? "[%s]" : "%s", host);
	return result;
}

/* SSH_CONNECTION is "CLIENT PORT SERVER PORT". */
struct phrase ssh_address(void)
{
	const char *connection = getenv("SSH_CONNECTION");
	struct phrase own = {""};

	if (connection)
		sscanf(connection, "%*s %*s %127s", own.text);
	return own;
}

static int resolve(struct address *address, const char *host)
{
	enum { DISCARD_PORT = 9 };
	struct address_list list;
	int status = kvi_address_resolve(host, DISCARD_PORT, &list);

	if (!status)
		*address = list.items[0];
	return status;
}

bool is_wildcard(const char *host)
{
	struct address address;

	if (!*host || resolve(&address, host))
		return false;
	return address.any.sa_family == AF_INET6 ? IN6_IS_ADDR_UNSPECIFIED(&address.v6.sin6_addr)
						 : address.v4.sin_addr.s_addr == INADDR_ANY;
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
	close_fd(&fd);
	return status;
}

int find_own_address(const char *interface, char host[HOST_MAX])
{
	struct phrase reached = ssh_address();
	struct address address;
	int status = *interface ? kvi_address_of_interface(interface, &address)
				: resolve(&address, *reached.text ? reached.text : "127.0.0.1");

	if (!status)
		kvi_text_copy(host, HOST_MAX, kvi_address_host(&address).text);
	return status;
}

void turn_address_toward(const char *peer, char host[HOST_MAX])
{
	struct address address;

	if (!resolve(&address, host) && kvi_address_is_loopback(&address) &&
	    !route_to(&address, peer) && !kvi_address_is_loopback(&address))
		kvi_text_copy(host, HOST_MAX, kvi_address_host(&address).text);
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
int reserve_address(struct host_port *address, const char *interface, char *const *peers)
{
	struct address own;
	int status = *address->host ? resolve(&own, address->host)
				    : choose_for_peers(&own, interface, peers);

	if (status)
		return status;
	kvi_address_set_port(&own, address->port);
	int fd = socket(own.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
	    bind(fd, &own.any, own.size))
		status = kvi_fail_errno("can't reserve %s", kvi_address_text(&own).text);
	else
		status = kvi_socket_address(fd, &own);
	if (status) {
		close_fd(&fd);
		return status;
	}
	kvi_text_copy(address->host, HOST_MAX, kvi_address_host(&own).text);
	address->port = kvi_address_port(&own);
	return fd;
}

int reserve_port(struct host_port *address, uint16_t first, uint16_t last)
{
	for (address->port = first;; address->port += first < last ? 1 : -1) {
		int fd = reserve_address(address, "", (char *[]){NULL});

		if (fd != -EADDRINUSE || address->port == last)
			return fd;
	}
}

int try_connect(const struct host_port *address, uint64_t deadline)
{
	struct address_list list;
	int fd = kvi_address_resolve(address->host, address->port, &list);

	if (!fd)
		fd = kvi_socket_connect(&list.items[0], deadline);
	kvi_socket_close(fd);
	return fd < 0 ? fd : 0;
}
