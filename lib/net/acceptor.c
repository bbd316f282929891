#include "net/acceptor.h"

#include <sodium.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"

enum { MAX_LISTENERS = 2, SPARE_CONNECTIONS = 64, LOUD_REFUSALS = 8, ACCEPTS_PER_TURN = 16 };

struct listener {
	struct fd_poller poller;
	struct acceptor *acceptor;
	int fd;
};

struct connection {
	struct fd_poller poller;
	struct acceptor *acceptor;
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
	struct listener listeners[MAX_LISTENERS];
	unsigned listener_count;
	struct list connections; /* oldest first */
	unsigned connection_count;
	unsigned refusals;
	int spare; /* a descriptor to give up for a moment, or -1 */
};

int kvi_acceptor_open(const struct acceptor_config *config, struct acceptor **opened)
{
	struct acceptor *acceptor = calloc(1, sizeof(*acceptor));

	if (!acceptor)
		return kvi_fail_memory("a listener");
	acceptor->config = *config;
	acceptor->spare = config->sheds ? eventfd(0, EFD_CLOEXEC) : -1;
	list_init(&acceptor->connections);
	*opened = acceptor;
	return 0;
}

static void forget(struct acceptor *acceptor, struct connection *connection)
{
	kvi_reactor_unwatch(acceptor->config.reactor, connection->fd, &connection->poller);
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
	for (unsigned i = 0; i < acceptor->listener_count; i++) {
		struct listener *listener = &acceptor->listeners[i];

		kvi_reactor_unwatch(acceptor->config.reactor, listener->fd, &listener->poller);
		kvi_socket_close(listener->fd);
	}
	if (acceptor->spare >= 0)
		close(acceptor->spare);
	free(acceptor);
}

/* The first messages of a connection always fit its empty socket buffer. */
static bool say(const struct connection *connection, const void *data, size_t bytes)
{
	return send(connection->fd, data, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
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

/* With this thread's error. */
static void log_refusal(struct acceptor *acceptor)
{
	enum log_level level = acceptor->refusals++ < LOUD_REFUSALS ? LOG_WARN : LOG_DEBUG;

	if (acceptor->config.log)
		acceptor->config.log(acceptor->config.owner, level, kvl_error());
	else
		kvi_log(acceptor->config.logger, level, "%s", kvl_error());
}

static void refuse(struct acceptor *acceptor, struct connection *connection)
{
	kvi_error_set("refused a connection from %s: %s", kvi_address_text(&connection->from).text,
		      kvl_error());
	log_refusal(acceptor);
	turn_away(acceptor, connection);
}

/* Returns whether the connection is still the acceptor's. */
static bool receive(struct acceptor *acceptor, struct connection *connection)
{
	size_t wanted =
		connection->proved ? acceptor->config.greeting_bytes : sizeof(connection->response);
	ssize_t got = recv(connection->fd, connection->greeting + connection->received,
			   wanted - connection->received, 0);
	int status = 0;

	if (got < 0 && (errno == EAGAIN || errno == EINTR))
		return true;
	if (got <= 0) {
		turn_away(acceptor, connection);
		return false;
	}
	connection->received += (size_t)got;
	if (connection->proved) {
		if (connection->received < wanted)
			return true;
		admit(acceptor, connection);
		return false;
	}
	if (connection->received >= sizeof(struct preamble))
		status = check_preamble(&connection->response.preamble);
	if (!status && connection->received == wanted)
		status = judge(acceptor, connection);
	if (status)
		refuse(acceptor, connection);
	return !status;
}

static void connection_ready(struct fd_poller *poller, uint32_t events)
{
	struct connection *connection = container_of(poller, struct connection, poller);

	(void)events;
	receive(connection->acceptor, connection);
}

static void challenge(struct acceptor *acceptor, int fd, const struct address *from)
{
	struct connection *connection = malloc(sizeof(*connection));

	if (!connection) {
		kvi_socket_close(fd);
		return;
	}
	*connection = (struct connection){.poller = {connection_ready},
					  .acceptor = acceptor,
					  .fd = fd,
					  .from = *from,
					  .challenge.preamble = {WIRE_MAGIC, WIRE_VERSION}};
	randombytes_buf(connection->challenge.nonce, NONCE_BYTES);
	list_append(&acceptor->connections, &connection->node);
	acceptor->connection_count++;
	if (kvi_reactor_watch(acceptor->config.reactor, fd, EPOLLIN, &connection->poller) ||
	    !say(connection, &connection->challenge, sizeof(connection->challenge)))
		turn_away(acceptor, connection);
}

static bool evict_oldest(struct acceptor *acceptor)
{
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): list_remove has unlinked what was freed */
	list_for_each(struct connection, connection, &acceptor->connections, node) {
		/* Its proof may have arrived, and be behind the listener among the events. */
		if (!connection->proved && !receive(acceptor, connection))
			return true;
		if (!connection->proved) {
			turn_away(acceptor, connection);
			return true;
		}
	}
	return false;
}

/* Takes the next connection only to close it, or its caller would wait and the listener spin. */
static void shed(struct acceptor *acceptor, int listener)
{
	struct address from;

	log_refusal(acceptor);
	if (acceptor->spare >= 0)
		close(acceptor->spare);
	kvi_socket_close(kvi_socket_accept(listener, &from));
	acceptor->spare = eventfd(0, EFD_CLOEXEC);
}

static void listener_ready(struct fd_poller *poller, uint32_t events)
{
	const struct listener *listener = container_of(poller, struct listener, poller);
	struct acceptor *acceptor = listener->acceptor;

	(void)events;
	for (unsigned i = 0; i < ACCEPTS_PER_TURN; i++) {
		struct address from;
		int fd = kvi_socket_accept(listener->fd, &from);

		if (fd < 0) {
			if (fd == -EAGAIN || evict_oldest(acceptor))
				return;
			if (acceptor->config.sheds)
				shed(acceptor, listener->fd);
			else
				acceptor->config.failed(acceptor->config.owner, fd);
			return;
		}
		if (acceptor->connection_count >= acceptor->config.expected + SPARE_CONNECTIONS)
			evict_oldest(acceptor);
		challenge(acceptor, fd, &from);
	}
}

int kvi_acceptor_listen(struct acceptor *acceptor, struct address *address)
{
	int fd = kvi_socket_listen(address);

	if (fd < 0)
		return fd;

	struct listener *listener = &acceptor->listeners[acceptor->listener_count++];

	*listener = (struct listener){{listener_ready}, acceptor, fd};
	return kvi_reactor_watch(acceptor->config.reactor, fd, EPOLLIN, &listener->poller);
}

int kvi_acceptor_listen_in(struct acceptor *acceptor, struct address *address,
			   struct port_range ports, const char *user)
{
	int status = -EADDRINUSE;

	for (unsigned port = ports.first; port <= ports.last && status == -EADDRINUSE; port++) {
		kvi_address_set_port(address, (uint16_t)port);
		status = kvi_acceptor_listen(acceptor, address);
	}
	if (status == -EADDRINUSE && ports.first)
		return kvi_fail(status, "no port of %u-%u is free for %s: %s", ports.first,
				ports.last, user, kvl_error());
	return status;
}
