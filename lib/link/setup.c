/* The greeting on a new link's socket, which is the same for every kind of link. */
#include <poll.h>
#include <sodium.h>
#include <unistd.h>

#include "base/clock.h"
#include "link/driver.h"

#define RING_BUDGET (32 * MiB) /* for all of a poll group's links */
#define USUAL_RING_BYTES (256 * KiB)
#define CONNECT_TIME (20 * SECOND)
enum { LONGEST_REDIAL_MILLISECONDS = 512, PROBE_PAUSE_MICROSECONDS = 500 };

/* Links between workers have budgets of their own, with half as much locked memory. */
static uint32_t affordable_ring(const struct link_terms *terms)
{
	const struct poll_group *group = terms->group;
	const struct link_ops *ops = terms->ops;
	unsigned links = terms->between_workers ? group->peer_count : group->link_count;
	uint64_t bytes = group->options->ring_bytes;

	if (!bytes)
		bytes = min_u64(RING_BUDGET / 2 / links,
				terms->between_workers ? ops->peer_ring_bytes : USUAL_RING_BYTES);
	if (ops->limit_ring)
		bytes = min_u64(bytes, ops->limit_ring(group, links << terms->between_workers));
	bytes = max_u64(bytes, MIN_RING_BYTES);
	return UINT32_C(1) << (63 - __builtin_clzll(bytes));
}

static int agree(struct link_terms *terms, uint32_t ring_bytes, uint32_t queue_depth)
{
	if (ring_bytes < MIN_RING_BYTES || ring_bytes & (ring_bytes - 1) ||
	    queue_depth < MIN_QUEUE_DEPTH)
		return kvi_fail(-EPROTO, "rings of %u bytes with %u requests won't do", ring_bytes,
				queue_depth);
	terms->ring_bytes = min_u64(ring_bytes, affordable_ring(terms));
	terms->queue_depth = min_u64(queue_depth, link_queue_depth(terms->group));
	return 0;
}

static int watch_socket(struct link *link)
{
	if (!link->ops->within_host)
		kvi_socket_keep_alive(link->socket, link->group->peer_timeout);
	return kvi_reactor_watch(&link->group->reactor, link->socket, EPOLLIN,
				 &link->socket_poller);
}

/* Closes the link if there is one, and else its socket. */
static void abandon(struct link **link, int socket)
{
	if (*link)
		kvi_link_close(*link);
	else
		kvi_socket_close(socket);
	*link = NULL;
}

static void send_refusal(int socket, int status)
{
	struct link_welcome welcome = {.status = status};

	kvi_text_copy(welcome.reason, sizeof(welcome.reason), kvl_error());
	kvi_socket_send_fds(socket, &welcome, WELCOME_HEAD_BYTES, NULL, 0);
}

void kvi_link_refuse(int socket, int status)
{
	send_refusal(socket, status);
	kvi_socket_close(socket);
}

int kvi_link_answer(const struct link_ops *ops, struct poll_group *group, int socket,
		    const struct link_hello *hello, const struct link_offer *offer,
		    struct link **link)
{
	struct link_terms terms = {.ops = ops,
				   .group = group,
				   .socket = socket,
				   .at_lane = true,
				   .between_workers = offer->between_workers,
				   .same_process = offer->same_process,
				   .devices = offer->devices,
				   .device = offer->device};
	struct link_welcome welcome = {.inline_credit = offer->inline_credit};
	int fds[MAX_PASSED_FDS] = {-1, -1};
	int status = agree(&terms, hello->ring_bytes, hello->queue_depth);

	welcome.ring_bytes = terms.ring_bytes;
	welcome.queue_depth = terms.queue_depth;
	if (!status)
		status = ops->accept(&terms, &welcome, fds, link);
	if (!status)
		status = watch_socket(*link);
	if (!status &&
	    !kvi_socket_send_fds(socket, &welcome,
				 WELCOME_HEAD_BYTES + welcome.port_count * sizeof(*welcome.ports),
				 fds, (fds[0] >= 0) + (fds[1] >= 0)))
		status = kvi_fail_errno("can't send the welcome");
	if (status) {
		send_refusal(socket, status);
		abandon(link, socket);
		return status;
	}
	(*link)->inline_credit = offer->inline_credit;
	return 0;
}

/* NULL leaves it to the routing table. */
static const struct address *choose_source(const struct options *options,
					   const struct address *lane, struct address *source)
{
	if (!options->interface[0] || lane->any.sa_family == AF_UNIX ||
	    kvi_address_is_loopback(lane) ||
	    kvi_address_of_interface_like(options->interface, lane, source))
		return NULL;
	return source->any.sa_family == lane->any.sa_family ? source : NULL;
}

/* A lane that is short of descriptors hangs up on callers that have yet to prove the token. */
static int dial_address(const struct options *options, const struct address *address,
			const struct secret *secret, const struct link_hello *hello,
			uint64_t deadline)
{
	struct address chosen;
	const struct address *source = choose_source(options, address, &chosen);

	for (uint32_t pause = 1;; pause *= 2) {
		int socket = kvi_auth_dial_from(source, address, secret, hello, sizeof(*hello),
						deadline);

		if (socket != -ECONNRESET || pause > LONGEST_REDIAL_MILLISECONDS)
			return socket;
		poll(NULL, 0, (int)(pause + randombytes_uniform(pause)));
	}
}

static int dial(const struct link_terms *terms, const struct link_connector *connector,
		const struct control_lane *lane, uint64_t deadline)
{
	const struct link_ops *ops = terms->ops;
	const struct poll_group *group = terms->group;
	const struct link_hello hello = {connector->worker, connector->incarnation, ops->transport,
					 affordable_ring(terms), link_queue_depth(group)};
	struct address_list addresses = {.count = 1};
	int socket = 0;

	if (ops->within_host)
		kvi_address_unix(lane->socket_id, &addresses.items[0]);
	else
		socket = kvi_address_resolve(lane->host, (uint16_t)lane->port, &addresses);
	if (socket < 0)
		return socket;
	for (unsigned i = 0; i == 0 || (socket < 0 && i < addresses.count); i++)
		socket = dial_address(group->options, &addresses.items[i], connector->secret,
				      &hello, deadline);
	return socket;
}

static int receive_ports(int socket, struct link_welcome *welcome, uint64_t deadline)
{
	if (!welcome->port_count || welcome->port_count > MAX_PORTS_OFFERED)
		return kvi_fail(-EPROTO, "it offered %u ports", welcome->port_count);

	int status = kvi_socket_receive(socket, welcome->ports,
					welcome->port_count * sizeof(*welcome->ports), deadline);

	for (unsigned i = 0; !status && i < welcome->port_count; i++)
		if (!kvi_link_port_check(&welcome->ports[i]))
			status = kvi_fail(-EPROTO, "it described a port wrongly");
	return status;
}

static int receive_welcome(const struct link_terms *terms, struct link_welcome *welcome,
			   int fds[MAX_PASSED_FDS], uint64_t deadline)
{
	bool with_fds = terms->ops->within_host;
	int socket = terms->socket, status = 0;

	if (!with_fds)
		status = kvi_socket_receive(socket, welcome, WELCOME_HEAD_BYTES, deadline);
	while (with_fds && !status && !(status = kvi_socket_wait(socket, POLLIN, deadline)))
		status = kvi_socket_receive_fds(socket, welcome, WELCOME_HEAD_BYTES, fds);
	if (status < 0)
		return status;
	kvi_text_sanitize(welcome->reason, sizeof(welcome->reason));
	if (welcome->status)
		return kvi_fail(wire_status(welcome->status), "the %s says: %s",
				terms->between_workers ? "worker" : "server", welcome->reason);
	return terms->ops->find_devices ? receive_ports(socket, welcome, deadline) : 0;
}

/* The part that blocks. It leaves the poll group alone. */
static int greet(struct link_terms *terms, const struct link_connector *connector,
		 const struct control_lane *lane, struct link_welcome *welcome,
		 int fds[MAX_PASSED_FDS], uint64_t deadline)
{
	struct link_guard *guard = connector->guard;

	if (guard)
		guard->release(guard);
	terms->socket = dial(terms, connector, lane, deadline);

	int status =
		terms->socket < 0 ? terms->socket : receive_welcome(terms, welcome, fds, deadline);
	int cancelled = guard ? guard->acquire(guard) : 0;

	return cancelled ? cancelled : status;
}

static int choose_ports(struct link_terms *terms, struct link_connector *connector,
			const struct link_welcome *welcome)
{
	terms->pair = kvi_pairing_choose(connector->pairing, connector->devices, welcome->ports,
					 welcome->port_count);
	if (!terms->pair)
		return -EHOSTUNREACH;

	const struct link_port *own = &connector->devices->items[terms->pair->own].offered;
	const struct link_port *peer = &welcome->ports[terms->pair->peer];

	connector->is_by_spare = own->spare || peer->spare;
	connector->ports = (struct phrase){""};
	kvi_text_append(connector->ports.text, sizeof(connector->ports.text), ", from %s to %s",
			own->name, peer->name);
	return 0;
}

static int open_at_worker(struct link_terms *terms, struct link_connector *connector,
			  const struct control_lane *lane, uint64_t deadline, struct link **link)
{
	struct link_welcome welcome = {0};
	int fds[MAX_PASSED_FDS] = {-1, -1};
	int status = greet(terms, connector, lane, &welcome, fds, deadline);

	if (!status)
		status = agree(terms, welcome.ring_bytes, welcome.queue_depth);
	if (!status && terms->ops->find_devices)
		status = choose_ports(terms, connector, &welcome);
	if (!status)
		status = terms->ops->connect(terms, &welcome, fds, link);
	kvi_socket_drop_fds(fds);
	if (status)
		return status;
	(*link)->inline_credit = welcome.inline_credit;
	(*link)->stream.answers = calloc(FETCH_WINDOW, sizeof(struct transfer));
	return (*link)->stream.answers ? watch_socket(*link) : kvi_fail_memory("a link");
}

/* The thread that drives may have gone to sleep before the link was there. */
static int leave_to_driver(struct poll_group *group, struct link_guard *guard)
{
	poll_group_wake(group);
	guard->release(guard);
	usleep(PROBE_PAUSE_MICROSECONDS);
	return guard->acquire(guard);
}

/* A network can carry the set-up and still drop the data, so a link counts only after an echo. */
static int probe(struct link *link, struct link_guard *guard, uint64_t deadline)
{
	link->probe_due = true;
	link_wake(link);
	for (;;) {
		kvi_poll_group_flush(link->group);
		if (link->ops->find_devices)
			kvi_link_check_path(link);
		if (link->failure.status)
			return kvi_failure_raise(&link->failure);
		if (link->proven)
			return 0;
		if (clock_now() >= deadline)
			return kvi_fail(-ETIMEDOUT, "no data got through in %g s",
					in_seconds(CONNECT_TIME));
		if (!guard)
			kvi_poll_group_sleep(link->group, min_u64(deadline, clock_now() + SECOND));
		else if (leave_to_driver(link->group, guard))
			return -ECANCELED;
	}
}

int kvi_link_dial(const struct link_ops *ops, struct link_connector *connector,
		  const struct link_target *target, struct link **link)
{
	uint64_t deadline = clock_now() + CONNECT_TIME;
	struct link_terms terms = {.ops = ops,
				   .group = connector->group,
				   .between_workers = target->is_worker,
				   .same_process = target->same_process,
				   .devices = connector->devices};

	*link = NULL;

	int status = open_at_worker(&terms, connector, target->lane, deadline, link);

	if (!status)
		status = probe(*link, connector->guard, deadline);
	if (status && terms.socket >= 0)
		abandon(link, terms.socket);
	return status;
}
