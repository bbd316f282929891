#include "net/acceptor.h"

#include <sodium.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/error.h"
#include "base/list.h"

enum { MAX_LISTENERS = 2, SPARE_CONNECTIONS = 64, LOUD_REFUSALS = 8, ACCEPTS_PER_RUN = 16 };

struct connection {
	struct list node;
	int fd;
	struct address from;
	struct challenge challenge;
	bool proved;
	size_t received;
	union {
		struct response response;
		_Alignas(8) char greeting[MAX_GREETING_BYTES];
	};
};

struct acceptor {
	struct acceptor_config config;
	int epoll;
	int listeners[MAX_LISTENERS];
	unsigned listener_count;
	struct list connections; /* oldest first */
	unsigned connection_count;
	unsigned refusals;
	void (*log)(void *owner, enum log_level level, const char *text);
};

int kvi_acceptor_open(const struct acceptor_config *config, struct acceptor **opened)
{
	struct acceptor *acceptor = calloc(1, sizeof(*acceptor));

	if (!acceptor)
		return kvi_fail_memory("a listener");
	acceptor->config = *config;
	list_init(&acceptor->connections);
	acceptor->epoll = epoll_create1(EPOLL_CLOEXEC);
	if (acceptor->epoll < 0) {
		int status = kvi_fail_errno("can't make an epoll descriptor");

		free(acceptor);
		return status;
	}
	*opened = acceptor;
	return 0;
}

void kvi_acceptor_divert_log(struct acceptor *acceptor,
			     void (*log)(void *owner, enum log_level level, const char *text))
{
	acceptor->log = log;
}

static void forget(struct acceptor *acceptor, struct connection *connection)
{
	epoll_ctl(acceptor->epoll, EPOLL_CTL_DEL, connection->fd, NULL);
	list_remove(&connection->node);
	acceptor->connection_count--;
	free(connection);
}

static void turn_away(struct acceptor *acceptor, struct connection *connection)
{
	int fd = connection->fd;

	forget(acceptor, connection);
	kvi_socket_close(fd);
}

void kvi_acceptor_close(struct acceptor *acceptor)
{
	if (!acceptor)
		return;
	list_drain(struct connection, connection, &acceptor->connections, node)
		turn_away(acceptor, connection);
	for (unsigned i = 0; i < acceptor->listener_count; i++)
		kvi_socket_close(acceptor->listeners[i]);
	close(acceptor->epoll);
	free(acceptor);
}

int kvi_acceptor_listen(struct acceptor *acceptor, struct address *address)
{
	struct epoll_event event = {.events = EPOLLIN}; /* no pointer: a listener */
	int fd = kvi_socket_listen(address);

	if (fd < 0)
		return fd;
	acceptor->listeners[acceptor->listener_count++] = fd;
	if (epoll_ctl(acceptor->epoll, EPOLL_CTL_ADD, fd, &event) < 0)
		return kvi_fail_errno("can't watch a listener");
	return 0;
}

int kvi_acceptor_fd(const struct acceptor *acceptor)
{
	return acceptor->epoll;
}

/* The first messages of a connection always fit its empty socket buffer. */
static bool say(const struct connection *connection, const void *data, size_t bytes)
{
	return send(connection->fd, data, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
}

static void greet(struct acceptor *acceptor, int fd, const struct address *from)
{
	struct connection *connection = calloc(1, sizeof(*connection));
	struct epoll_event event = {.events = EPOLLIN, .data.ptr = connection};

	if (!connection) {
		kvi_socket_close(fd);
		return;
	}
	connection->fd = fd;
	connection->from = *from;
	connection->challenge.preamble = (struct preamble){WIRE_MAGIC, WIRE_VERSION};
	randombytes_buf(connection->challenge.nonce, NONCE_BYTES);
	list_append(&acceptor->connections, &connection->node);
	acceptor->connection_count++;
	if (epoll_ctl(acceptor->epoll, EPOLL_CTL_ADD, fd, &event) < 0 ||
	    !say(connection, &connection->challenge, sizeof(connection->challenge)))
		turn_away(acceptor, connection);
}

static bool evict_oldest(struct acceptor *acceptor)
{
	list_for_each(struct connection, connection, &acceptor->connections, node) {
		if (!connection->proved) {
			turn_away(acceptor, connection);
			return true;
		}
	}
	return false;
}

static int accept_connections(struct acceptor *acceptor, int listener)
{
	for (unsigned i = 0; i < ACCEPTS_PER_RUN; i++) {
		struct address from;
		int fd = kvi_socket_accept(listener, &from);

		if (fd == -EAGAIN)
			break;
		if (fd < 0)
			return evict_oldest(acceptor) ? 0 : fd;
		if (acceptor->connection_count >= acceptor->config.expected + SPARE_CONNECTIONS)
			evict_oldest(acceptor);
		greet(acceptor, fd, &from);
	}
	return 0;
}

static int check_preamble(const struct preamble *preamble)
{
	if (preamble->magic != WIRE_MAGIC)
		return kvi_fail(-EPROTO, "it is not kvlane");
	if (preamble->version != WIRE_VERSION)
		return kvi_fail(-EPROTO, "it speaks protocol version %u, and this node %d",
				preamble->version, WIRE_VERSION);
	return 0;
}

static int judge(const struct acceptor *acceptor, struct connection *connection)
{
	struct verdict verdict = {0};
	uint8_t expected[PROOF_BYTES];

	kvi_auth_proof(acceptor->config.secret, PROVER_CALLER, &connection->challenge,
		       &connection->response, expected);
	verdict.accepted = sodium_memcmp(expected, connection->response.proof, PROOF_BYTES) == 0;
	if (verdict.accepted)
		kvi_auth_proof(acceptor->config.secret, PROVER_LISTENER, &connection->challenge,
			       &connection->response, verdict.proof);
	say(connection, &verdict, sizeof(verdict));
	connection->proved = verdict.accepted;
	connection->received = 0;
	return verdict.accepted ? 0 : kvi_fail(-EACCES, "its token is not this job's");
}

static void admit(struct acceptor *acceptor, struct connection *connection)
{
	struct connection admitted = *connection;

	forget(acceptor, connection);
	acceptor->config.admit(acceptor->config.owner, admitted.fd, &admitted.from,
			       admitted.greeting);
}

static void refuse(struct acceptor *acceptor, struct connection *connection)
{
	enum log_level level = acceptor->refusals++ < LOUD_REFUSALS ? LOG_WARN : LOG_DEBUG;

	kvi_error_set("refused a connection from %s: %s", kvi_address_text(&connection->from).text,
		      kvl_error());
	if (acceptor->log)
		acceptor->log(acceptor->config.owner, level, kvl_error());
	else
		kvi_log(acceptor->config.logger, level, "%s", kvl_error());
	turn_away(acceptor, connection);
}

static void hear(struct acceptor *acceptor, struct connection *connection)
{
	size_t wanted =
		connection->proved ? acceptor->config.greeting_bytes : sizeof(connection->response);
	ssize_t got = recv(connection->fd, connection->greeting + connection->received,
			   wanted - connection->received, 0);
	int status = 0;

	if (got <= 0) {
		if (got == 0 || (errno != EAGAIN && errno != EINTR))
			turn_away(acceptor, connection);
		return;
	}
	connection->received += (size_t)got;
	if (connection->proved) {
		if (connection->received == wanted)
			admit(acceptor, connection);
		return;
	}
	if (connection->received >= sizeof(struct preamble))
		status = check_preamble(&connection->response.preamble);
	if (!status && connection->received == wanted)
		status = judge(acceptor, connection);
	if (status)
		refuse(acceptor, connection);
}

int kvi_acceptor_run(struct acceptor *acceptor)
{
	struct epoll_event events[64];
	int count = epoll_wait(acceptor->epoll, events, ARRAY_SIZE(events), 0);
	bool knocked = false;
	int status = 0;

	/* Visitors first: accepting may evict one. */
	for (int i = 0; i < count; i++) {
		if (events[i].data.ptr)
			hear(acceptor, events[i].data.ptr);
		else
			knocked = true;
	}
	for (unsigned i = 0; knocked && !status && i < acceptor->listener_count; i++)
		status = accept_connections(acceptor, acceptor->listeners[i]);
	return status;
}
