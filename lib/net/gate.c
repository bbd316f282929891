#include "net/gate.h"

#include <sodium.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/error.h"
#include "base/list.h"

enum { MAX_LISTENERS = 2, SPARE_VISITORS = 64, LOUD_REFUSALS = 8, ACCEPTS_PER_RUN = 16 };

struct visitor {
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

struct gate {
	struct gate_config config;
	int epoll;
	int listeners[MAX_LISTENERS];
	unsigned listener_count;
	struct list visitors; /* oldest first */
	unsigned visitor_count;
	unsigned refusals;
	void (*log)(void *owner, enum log_level level, const char *text);
};

int kvi_gate_open(const struct gate_config *config, struct gate **opened)
{
	struct gate *gate = calloc(1, sizeof(*gate));

	if (!gate)
		return kvi_fail_memory("a listener");
	gate->config = *config;
	list_init(&gate->visitors);
	gate->epoll = epoll_create1(EPOLL_CLOEXEC);
	if (gate->epoll < 0) {
		int status = kvi_fail_errno("can't make an epoll descriptor");

		free(gate);
		return status;
	}
	*opened = gate;
	return 0;
}

void kvi_gate_divert_log(struct gate *gate,
			 void (*log)(void *owner, enum log_level level, const char *text))
{
	gate->log = log;
}

static void forget(struct gate *gate, struct visitor *visitor)
{
	epoll_ctl(gate->epoll, EPOLL_CTL_DEL, visitor->fd, NULL);
	list_remove(&visitor->node);
	gate->visitor_count--;
	free(visitor);
}

static void turn_away(struct gate *gate, struct visitor *visitor)
{
	int fd = visitor->fd;

	forget(gate, visitor);
	kvi_socket_close(fd);
}

void kvi_gate_close(struct gate *gate)
{
	if (!gate)
		return;
	list_drain(struct visitor, visitor, &gate->visitors, node)
		turn_away(gate, visitor);
	for (unsigned i = 0; i < gate->listener_count; i++)
		kvi_socket_close(gate->listeners[i]);
	close(gate->epoll);
	free(gate);
}

int kvi_gate_listen(struct gate *gate, struct address *address)
{
	struct epoll_event event = {.events = EPOLLIN}; /* no pointer: a listener */
	int fd = kvi_socket_listen(address);

	if (fd < 0)
		return fd;
	gate->listeners[gate->listener_count++] = fd;
	if (epoll_ctl(gate->epoll, EPOLL_CTL_ADD, fd, &event) < 0)
		return kvi_fail_errno("can't watch a listener");
	return 0;
}

int kvi_gate_fd(const struct gate *gate)
{
	return gate->epoll;
}

/* The first messages of a connection always fit its empty socket buffer. */
static bool say(const struct visitor *visitor, const void *data, size_t bytes)
{
	return send(visitor->fd, data, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
}

static void greet(struct gate *gate, int fd, const struct address *from)
{
	struct visitor *visitor = calloc(1, sizeof(*visitor));
	struct epoll_event event = {.events = EPOLLIN, .data.ptr = visitor};

	if (!visitor) {
		kvi_socket_close(fd);
		return;
	}
	visitor->fd = fd;
	visitor->from = *from;
	visitor->challenge.preamble = (struct preamble){WIRE_MAGIC, WIRE_VERSION};
	randombytes_buf(visitor->challenge.nonce, NONCE_BYTES);
	list_append(&gate->visitors, &visitor->node);
	gate->visitor_count++;
	if (epoll_ctl(gate->epoll, EPOLL_CTL_ADD, fd, &event) < 0 ||
	    !say(visitor, &visitor->challenge, sizeof(visitor->challenge)))
		turn_away(gate, visitor);
}

static bool evict_oldest_stranger(struct gate *gate)
{
	list_for_each(struct visitor, visitor, &gate->visitors, node) {
		if (!visitor->proved) {
			turn_away(gate, visitor);
			return true;
		}
	}
	return false;
}

static int accept_visitors(struct gate *gate, int listener)
{
	for (unsigned i = 0; i < ACCEPTS_PER_RUN; i++) {
		struct address from;
		int fd = kvi_socket_accept(listener, &from);

		if (fd == -EAGAIN)
			break;
		if (fd < 0)
			return evict_oldest_stranger(gate) ? 0 : fd;
		if (gate->visitor_count >= gate->config.expected + SPARE_VISITORS)
			evict_oldest_stranger(gate);
		greet(gate, fd, &from);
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

static int judge(const struct gate *gate, struct visitor *visitor)
{
	struct verdict verdict = {0};
	uint8_t expected[PROOF_BYTES];

	kvi_auth_proof(gate->config.secret, PROVER_CALLER, &visitor->challenge, &visitor->response,
		       expected);
	verdict.accepted = sodium_memcmp(expected, visitor->response.proof, PROOF_BYTES) == 0;
	if (verdict.accepted)
		kvi_auth_proof(gate->config.secret, PROVER_LISTENER, &visitor->challenge,
			       &visitor->response, verdict.proof);
	say(visitor, &verdict, sizeof(verdict));
	visitor->proved = verdict.accepted;
	visitor->received = 0;
	return verdict.accepted ? 0 : kvi_fail(-EACCES, "its token is not this job's");
}

static void admit(struct gate *gate, struct visitor *visitor)
{
	struct visitor admitted = *visitor;

	forget(gate, visitor);
	gate->config.admit(gate->config.owner, admitted.fd, &admitted.from, admitted.greeting);
}

static void refuse(struct gate *gate, struct visitor *visitor)
{
	enum log_level level = gate->refusals++ < LOUD_REFUSALS ? LOG_WARN : LOG_DEBUG;

	kvi_error_set("refused a connection from %s: %s", kvi_address_text(&visitor->from).text,
		      kvl_error());
	if (gate->log)
		gate->log(gate->config.owner, level, kvl_error());
	else
		kvi_log(gate->config.logger, level, "%s", kvl_error());
	turn_away(gate, visitor);
}

static void hear(struct gate *gate, struct visitor *visitor)
{
	size_t wanted = visitor->proved ? gate->config.greeting_bytes : sizeof(visitor->response);
	ssize_t got = recv(visitor->fd, visitor->greeting + visitor->received,
			   wanted - visitor->received, 0);
	int status = 0;

	if (got <= 0) {
		if (got == 0 || (errno != EAGAIN && errno != EINTR))
			turn_away(gate, visitor);
		return;
	}
	visitor->received += (size_t)got;
	if (visitor->proved) {
		if (visitor->received == wanted)
			admit(gate, visitor);
		return;
	}
	if (visitor->received >= sizeof(struct preamble))
		status = check_preamble(&visitor->response.preamble);
	if (!status && visitor->received == wanted)
		status = judge(gate, visitor);
	if (status)
		refuse(gate, visitor);
}

int kvi_gate_run(struct gate *gate)
{
	struct epoll_event events[64];
	int count = epoll_wait(gate->epoll, events, ARRAY_SIZE(events), 0);
	bool knocked = false;
	int status = 0;

	/* Visitors first: accepting may evict one. */
	for (int i = 0; i < count; i++) {
		if (events[i].data.ptr)
			hear(gate, events[i].data.ptr);
		else
			knocked = true;
	}
	for (unsigned i = 0; knocked && !status && i < gate->listener_count; i++)
		status = accept_visitors(gate, gate->listeners[i]);
	return status;
}
