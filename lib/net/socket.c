#include "net/socket.h"

#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"

static void switch_on(int fd, int level, int option)
{
	int on = 1;

	setsockopt(fd, level, option, &on, sizeof(on));
}

static int open_socket(const struct address *address)
{
	int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return kvi_fail_errno("can't make a socket for %s", kvi_address_text(address).text);
	/* So that "::" means every address, of IPv4 too, whatever the host's default. */
	if (address->any.sa_family == AF_INET6)
		setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
	if (address->any.sa_family != AF_UNIX) {
		/* Accepted sockets inherit both. */
		switch_on(fd, IPPROTO_TCP, TCP_NODELAY);
		switch_on(fd, SOL_SOCKET, SO_REUSEADDR);
	}
	return fd;
}

/* A listener on "::" gives IPv4 addresses in the form ::ffff:10.0.0.1. */
static void unmap(struct address *address)
{
	const struct sockaddr_in6 mapped = address->v6;

	if (address->any.sa_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&mapped.sin6_addr))
		return;
	*address = (struct address){.v4 = {.sin_family = AF_INET, .sin_port = mapped.sin6_port},
				    .size = sizeof(address->v4)};
	memcpy(&address->v4.sin_addr, &mapped.sin6_addr.s6_addr[12], sizeof(struct in_addr));
}

int kvi_socket_address(int fd, struct address *address)
{
	*address = (struct address){.size = sizeof(address->local)};
	if (getsockname(fd, &address->any, &address->size) < 0)
		return kvi_fail_errno("can't read a socket's address");
	unmap(address);
	return 0;
}

pid_t kvi_socket_trusted_peer(int fd)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);

	if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0 || peer.uid != geteuid())
		return 0;
	return peer.pid ? peer.pid : -1; /* it is in another pid namespace */
}

/* Not TCP_USER_TIMEOUT: that also ends a connection whose peer is well, but isn't reading. */
void kvi_socket_keep_alive(int fd, uint64_t timeout)
{
	enum { MAX_SECONDS = 32767 }; /* the kernel's limit */
	const int probes = 5;         /* the first and the last are `timeout` apart */
	int seconds = (int)min_u64(div_up(timeout, (probes - 1) * SECOND), MAX_SECONDS);

	if (!timeout)
		return;
	setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &seconds, sizeof(seconds));
	setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &seconds, sizeof(seconds));
	setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &probes, sizeof(probes));
	switch_on(fd, SOL_SOCKET, SO_KEEPALIVE);
}

/* A peer that merely isn't reading answers each try, however far apart they have become. */
bool kvi_socket_is_unanswered(int fd, uint64_t timeout)
{
	enum { TRIES = 3, ANSWER_MILLISECONDS = 1000 };
	struct tcp_info info;
	socklen_t size = sizeof(info);

	if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) < 0 ||
	    info.tcpi_last_ack_recv * MILLISECOND < timeout)
		return false;
	return info.tcpi_probes >= TRIES ||
	       (info.tcpi_retransmits >= TRIES && info.tcpi_last_data_sent >= ANSWER_MILLISECONDS &&
		info.tcpi_last_data_sent + ANSWER_MILLISECONDS < info.tcpi_last_ack_recv);
}

int kvi_socket_listen(struct address *address)
{
	int fd = open_socket(address);
	int status;

	if (fd < 0)
		return fd;
	if (bind(fd, &address->any, address->size) < 0 || listen(fd, SOMAXCONN) < 0)
		status = kvi_fail_errno("can't listen on %s", kvi_address_text(address).text);
	else
		status = kvi_socket_address(fd, address);
	if (status)
		close(fd);
	return status ? status : fd;
}

int kvi_socket_accept(int listener, struct address *from)
{
	*from = (struct address){.size = sizeof(from->local)};

	int fd = accept4(listener, &from->any, &from->size, SOCK_NONBLOCK | SOCK_CLOEXEC);

	unmap(from);
	if (fd >= 0)
		return fd;
	/* Any other error is that of a connection which has gone again. */
	if (errno != EMFILE && errno != ENFILE && errno != ENOMEM && errno != ENOBUFS)
		return -EAGAIN;

	int status = kvi_fail_errno("can't accept a connection");

	/* The kernel looks for a free descriptor first, even when nobody is calling. */
	return poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, 0) ? status : -EAGAIN;
}

static _Thread_local int interrupter = -1;

void kvi_socket_interrupt_by(int fd)
{
	interrupter = fd;
}

int kvi_socket_wait(int fd, short events, uint64_t deadline)
{
	for (;;) {
		struct pollfd watched[] = {{.fd = fd, .events = events},
					   {.fd = interrupter, .events = POLLIN}};
		int ready = poll(watched, ARRAY_SIZE(watched), milliseconds_until(deadline));

		if (ready > 0)
			return watched[1].revents ? kvi_fail(-ECANCELED, "it was called off") : 0;
		if (ready < 0 && errno != EINTR)
			return kvi_fail_errno("can't wait for a socket");
		if (clock_now() >= deadline)
			return kvi_fail(-ETIMEDOUT, "no answer");
	}
}

/* TCP lets a socket connect to itself, when nobody listens on a port in the ephemeral range. */
static bool reached_itself(int fd, const struct address *target)
{
	struct address own;

	return target->any.sa_family != AF_UNIX && kvi_socket_address(fd, &own) == 0 &&
	       own.size == target->size && memcmp(&own, target, own.size) == 0;
}

/* Returns an errno. */
static int await_connection(int fd, const struct address *address, uint64_t deadline)
{
	socklen_t size = sizeof(int);
	int cause = connect(fd, &address->any, address->size) < 0 ? errno : 0;

	if (cause == EINPROGRESS && (kvi_socket_wait(fd, POLLOUT, deadline) ||
				     getsockopt(fd, SOL_SOCKET, SO_ERROR, &cause, &size) < 0))
		return ETIMEDOUT;
	return !cause && reached_itself(fd, address) ? ECONNREFUSED : cause;
}

int kvi_socket_connect_from(const struct address *source, const struct address *address,
			    uint64_t deadline)
{
	int fd = open_socket(address);
	int cause = 0;

	if (fd < 0)
		return fd;
	if (source) {
		switch_on(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT); /* connections may share one */
		cause = bind(fd, &source->any, source->size) < 0 ? errno : 0;
	}
	if (!cause)
		cause = await_connection(fd, address, deadline);
	if (!cause)
		return fd;
	close(fd);

	const struct phrase to = kvi_address_text(address);
	const struct phrase from = source ? kvi_address_host(source) : (struct phrase){""};

	errno = cause;
	return kvi_fail_errno("can't connect to %s%s%s", to.text, source ? " from " : "",
			      from.text);
}

int kvi_socket_connect(const struct address *address, uint64_t deadline)
{
	return kvi_socket_connect_from(NULL, address, deadline);
}

void kvi_socket_close(int fd)
{
	if (fd < 0)
		return;
	shutdown(fd, SHUT_RDWR);
	close(fd);
}

static int move_all(int fd, char *data, size_t bytes, short direction, uint64_t deadline)
{
	while (bytes) {
		ssize_t moved = direction == POLLOUT ? send(fd, data, bytes, MSG_NOSIGNAL)
						     : recv(fd, data, bytes, 0);

		if (moved == 0 || (moved < 0 && errno != EAGAIN && errno != EINTR))
			return kvi_fail(-ECONNRESET, "it closed the connection");
		if (moved > 0) {
			data += moved;
			bytes -= (size_t)moved;
			continue;
		}

		int status = kvi_socket_wait(fd, direction, deadline);

		if (status)
			return status;
	}
	return 0;
}

int kvi_socket_send(int fd, const void *data, size_t bytes, uint64_t deadline)
{
	return move_all(fd, (char *)data, bytes, POLLOUT, deadline);
}

int kvi_socket_receive(int fd, void *data, size_t bytes, uint64_t deadline)
{
	return move_all(fd, data, bytes, POLLIN, deadline);
}

union rights {
	struct cmsghdr header;
	char space[CMSG_SPACE(MAX_PASSED_FDS * sizeof(int))];
};

bool kvi_socket_send_fds(int fd, const void *data, size_t bytes, const int *fds, unsigned count)
{
	union rights rights = {.space = {0}};
	struct iovec part = {(void *)data, bytes};
	struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};

	if (count) {
		rights.header.cmsg_len = CMSG_LEN(count * sizeof(int));
		rights.header.cmsg_level = SOL_SOCKET;
		rights.header.cmsg_type = SCM_RIGHTS;
		memcpy(rights.space + CMSG_LEN(0), fds, count * sizeof(int));
		message.msg_control = &rights;
		message.msg_controllen = CMSG_SPACE(count * sizeof(int));
	}
	return sendmsg(fd, &message, MSG_NOSIGNAL) == (ssize_t)bytes;
}

int kvi_socket_receive_fds(int fd, void *data, size_t bytes, int fds[MAX_PASSED_FDS])
{
	union rights rights = {.space = {0}};
	struct iovec part = {data, bytes};
	struct msghdr message = {.msg_iov = &part,
				 .msg_iovlen = 1,
				 .msg_control = &rights,
				 .msg_controllen = sizeof(rights)};
	ssize_t received = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);

	memset(fds, -1, MAX_PASSED_FDS * sizeof(int));
	if (received < 0 && (errno == EAGAIN || errno == EINTR))
		return 0;
	if (received <= 0)
		return kvi_fail(-ECONNRESET, "it closed the connection");
	if (message.msg_controllen && rights.header.cmsg_type == SCM_RIGHTS)
		memcpy(fds, rights.space + CMSG_LEN(0), rights.header.cmsg_len - CMSG_LEN(0));
	if (received == (ssize_t)bytes && !(message.msg_flags & MSG_CTRUNC))
		return 1;

	kvi_socket_drop_fds(fds);
	if (received != (ssize_t)bytes)
		return kvi_fail(-EPROTO, "a message was cut short");
	errno = EMFILE;
	return kvi_fail_errno("can't take a descriptor");
}

void kvi_socket_drop_fds(int fds[MAX_PASSED_FDS])
{
	for (unsigned i = 0; i < MAX_PASSED_FDS; i++) {
		if (fds[i] >= 0)
			close(fds[i]);
		fds[i] = -1;
	}
}
