/* A node's side of the start. Roles may start in any order, so the scheduler may not be up yet. */
#include <poll.h>
#include <sched.h>
#include <stdio.h>

#include "base/array.h"
#include "base/stall.h"
#include "cluster/control_client.h"
#include "cluster/local.h"
#include "cluster/rendezvous.h"

#define FIRST_PAUSE (1 * MILLISECOND)
#define LONGEST_PAUSE (250 * MILLISECOND)
#define ATTEMPT_TIME (10 * SECOND)
/* When we give up we tell the scheduler, whose answer says who was missing. */
#define VERDICT_TIME (1 * SECOND)
#define EXPLANATION_TIME (250 * MILLISECOND)

/* What users take themselves to be joining. */
static const char *host_kind(const struct options *options)
{
	return options->store ? "store" : "scheduler";
}

static uint64_t digest_nic_choice(const struct control_client *control)
{
	const struct options *options = control->options;
	const char *const settings[] = {options->device, options->interface,
					options->advertise.host,
					kvi_transport_name(options->transport)};
	uint64_t digest = 0;

	for (size_t i = 0; i < ARRAY_SIZE(settings); i++)
		digest = mix_bits(digest ^ kvi_identity_digest(&control->identity, settings[i]));
	return digest;
}

static void describe_self(const struct control_client *control, bool hosts_scheduler,
			  struct control_join *join)
{
	const struct options *options = control->options;
	cpu_set_t cpus;

	*join = (struct control_join){
		.identity = control->identity,
		.role = options->role,
		.rank = options->rank,
		.rank_wish = options->rank_wish,
		.workers = options->store ? 0 : (uint32_t)options->workers,
		.servers = options->store ? 0 : (uint32_t)options->servers,
		.observer = (uint8_t)options->observer,
		.hosts_scheduler = hosts_scheduler,
		.also_server = options->also_server,
		.peer_timeout_given = options->peer_timeout_given,
		.peer_timeout = options->peer_timeout,
		.nic_choice = digest_nic_choice(control),
	};
	_Static_assert(sizeof(cpus) == sizeof(join->cpus), "a cpu_set_t fits");
	if (sched_getaffinity(0, sizeof(cpus), &cpus) < 0) /* more CPUs than it has room for */
		memset(&cpus, 0xff, sizeof(cpus));
	memcpy(join->cpus, &cpus, sizeof(cpus));
}

/* A rendezvous file may be left from an earlier job, and name a port that another has now. */
static bool may_pass(const struct options *options, int status)
{
	if (status == -EACCES || status == -EPROTO)
		return options->rendezvous[0];
	return status != -EINVAL && status != -EMFILE && status != -ENOMEM && status != -EISDIR;
}

static uint64_t start_clock(const struct control_client *control)
{
	return kvi_stopwatch_read(control->stopwatch);
}

/* By clock_now: the start's deadline, or `reading` of its clock if that comes first. */
static uint64_t due_by(const struct control_client *control, uint64_t reading)
{
	return kvi_stopwatch_due(control->stopwatch, min_u64(control->deadline, reading));
}

static uint64_t attempt_deadline(const struct control_client *control)
{
	uint64_t now = clock_now();

	return clamp_u64(due_by(control, NEVER), now + LONGEST_PAUSE, now + ATTEMPT_TIME);
}

static int find_scheduler(const struct control_client *control, struct options *options,
			  bool hosts_scheduler, struct address_list *addresses)
{
	int status = 0;

	if (options->rendezvous[0] && !hosts_scheduler)
		status = kvi_rendezvous_read(options);
	if (options->local_job[0] && !hosts_scheduler)
		status = kvi_local_ask(options, attempt_deadline(control));
	return status ? status
		      : kvi_address_resolve(options->scheduler.host, options->scheduler.port,
					    addresses);
}

static int dial_once(struct control_client *control, struct options *options, bool hosts_scheduler)
{
	struct address_list addresses;
	struct control_join join;
	int fd = find_scheduler(control, options, hosts_scheduler, &addresses);

	kvi_secret_from_token(options, &control->lane_secret);
	/* Its tasks all have the same settings, so the scheduler's has failed for this reason. */
	if (!fd && options->origin)
		fd = kvi_auth_check_listener(options, &control->lane_secret, &addresses.items[0]);
	if (fd)
		return fd;
	for (unsigned i = 0; i == 0 || (fd < 0 && may_pass(options, fd) && i < addresses.count);
	     i++) {
		describe_self(control, hosts_scheduler, &join);
		fd = kvi_auth_dial(&addresses.items[i], &control->lane_secret, &join, sizeof(join),
				   attempt_deadline(control));
		snprintf(control->assign.scheduler, sizeof(control->assign.scheduler),
			 "the %s (at %s)", host_kind(options),
			 kvi_address_text(&addresses.items[i]).text);
	}
	return fd;
}

static void give_up(struct control_client *control)
{
	kvi_control_post(control, &(struct control_message){.type = CONTROL_GIVE_UP});
	control->gave_up = true;
	control->deadline = start_clock(control) + VERDICT_TIME;
}

static int await_message(struct control_client *control, struct control_message *message)
{
	struct stall stall = stall_begin(start_clock(control), 2 * control->options->stall_warning);
	int status;

	/* A launcher's scheduler keeps the time, which runs only once a worker has come. */
	if (control->launcher >= 0 && control->options->role != KVL_ROLE_WORKER &&
	    !control->assign.max_workers)
		control->deadline = stall.due = NEVER;
	while (!(status = kvi_channel_receive(&control->channel, message))) {
		uint64_t now = start_clock(control);

		if (now >= control->deadline && !control->gave_up)
			give_up(control);
		else if (now >= control->deadline)
			return kvi_fail(-ETIMEDOUT,
					"%s didn't start the job in %g s (start_timeout)",
					control->assign.scheduler,
					in_seconds(control->options->start_timeout));
		if (stall_due(&stall, now))
			kvi_log(control->logger, LOG_WARN,
				"has waited %g s for %s to start the job",
				stall_seconds(&stall, now), control->assign.scheduler);
		pthread_mutex_lock(&control->lock);
		kvi_channel_flush(&control->channel);

		short events = POLLIN | (channel_backlogged(&control->channel) ? POLLOUT : 0);

		pthread_mutex_unlock(&control->lock);
		kvi_socket_wait(control->channel.fd, events, due_by(control, stall.due));
	}
	return status < 0 ? kvi_control_lost_scheduler(control, status) : 0;
}

static int out_of_place(const struct control_client *control, const struct control_message *message)
{
	kvi_error_set("a message of type %u doesn't fit the start", message->type);
	return kvi_control_lost_scheduler(control, -EPROTO);
}

static int expect(struct control_client *control, enum control_type type,
		  struct control_message *message)
{
	int status;

	while (!(status = await_message(control, message))) {
		if (message->type == CONTROL_STALL)
			kvi_log(control->logger, LOG_WARN, "%s", message->text);
		else if (message->type == CONTROL_INCARNATION && type == CONTROL_GO)
			control->handler->relayed(control->owner, message);
		else
			break;
	}
	if (status)
		return status;
	if (message->type == CONTROL_FAIL)
		return kvi_fail(message->status, "%s", message->text);
	return message->type == type ? 0 : out_of_place(control, message);
}

static int meet_peers(struct control_client *control, enum kvl_role role, size_t count,
		      struct control_peer **peers)
{
	struct control_message message;

	*peers = calloc(count, sizeof(**peers));
	if (!*peers)
		return kvi_fail_memory("the list of peers");
	for (size_t rank = 0; rank < count; rank++) {
		int status = expect(control, CONTROL_PEER, &message);

		if (status)
			return status;
		if (message.peer.role != role || message.peer.rank != rank)
			return out_of_place(control, &message);
		(*peers)[rank] = message.peer;
	}
	return 0;
}

static int take_assignment(struct control_client *control)
{
	const struct options *options = control->options;
	struct control_assign *assign = &control->assign;
	struct control_message message;
	bool is_worker = options->role == KVL_ROLE_WORKER;
	int status = expect(control, CONTROL_ASSIGN, &message);

	if (status)
		return status;

	bool has_rank = options->role != KVL_ROLE_SCHEDULER;
	int rank = is_worker ? message.assign.worker : message.assign.server;

	if ((rank >= 0) != has_rank || (!is_worker && message.assign.worker >= 0) ||
	    message.assign.max_workers < (unsigned)options->workers)
		return out_of_place(control, &message);
	*assign = message.assign;
	if (has_rank && !(options->store && is_worker))
		snprintf(control->logger->name, sizeof(control->logger->name), "%s %d",
			 kvi_role_name(options->role), rank);
	if (options->rank_wish >= 0 && options->rank_wish != rank)
		kvi_log(control->logger, LOG_WARN,
			"the DMLC id %d is taken or out of range, so this node's rank is %d",
			options->rank_wish, rank);
	if (options->max_workers &&
	    (!assign->elastic || (int)assign->max_workers != options->max_workers))
		kvi_log(control->logger, LOG_WARN,
			"ignores max_workers=%d: the scheduler's setting holds, and it has %s",
			options->max_workers, assign->elastic ? "another" : "none");

	const struct secret token = control->lane_secret;

	kvi_secret_for_job(&token, assign->job_id, &control->lane_secret);
	/* Making the links has the same time again. */
	control->deadline = deadline_after(start_clock(control), options->start_timeout);
	control->gave_up = false;
	if (assign->worker >= 0)
		status = meet_peers(control, KVL_ROLE_SERVER, assign->servers, &control->servers);
	if (!status && assign->server >= 0)
		status = meet_peers(control, KVL_ROLE_WORKER, (size_t)options->workers,
				    &control->workers);
	return status;
}

/* We may have reached the scheduler on loopback, where other hosts couldn't reach our lanes. */
static int face_outward(struct control_client *control)
{
	struct address_list outward;

	if (!control->assign.outward[0] || !kvi_address_is_loopback(&control->local))
		return 0;

	int status = kvi_address_resolve(control->assign.outward, 0, &outward);

	if (!status)
		control->local = outward.items[0];
	return status;
}

/* An earlier job's scheduler may end between taking our proof and reading our join. */
static bool hangs_up_at_once(const struct control_client *control, int fd)
{
	char first;

	return !kvi_socket_wait(fd, POLLIN, due_by(control, start_clock(control) + 2 * SECOND)) &&
	       recv(fd, &first, 1, MSG_PEEK) <= 0;
}

/* Sets `again` if the scheduler may just not be up yet. */
static int try_joining(struct control_client *control, struct options *options,
		       bool hosts_scheduler, bool *again)
{
	int fd = dial_once(control, options, hosts_scheduler);

	if (fd >= 0 && options->origin && !hosts_scheduler && hangs_up_at_once(control, fd)) {
		kvi_socket_close(fd);
		fd = kvi_fail(-ECONNRESET, "%s closed the connection", control->assign.scheduler);
	}
	if (fd < 0) {
		*again = may_pass(options, fd) && !(hosts_scheduler && fd == -ECONNREFUSED);
		return *again ? fd
			      : kvi_fail(fd, "can't join the %s: %s", host_kind(options),
					 kvl_error());
	}
	kvi_channel_init(&control->channel, fd);

	int status = kvi_socket_address(fd, &control->local);

	if (!status)
		status = take_assignment(control);
	*again = status == -EALREADY && options->origin;
	if (*again)
		kvi_channel_close(&control->channel);
	return status ? status : face_outward(control);
}

int kvi_control_join(struct control_client *control, struct options *options, bool hosts_scheduler)
{
	struct stall stall = stall_begin(start_clock(control), options->stall_warning);
	int status = kvi_reactor_open(&control->reactor);

	if (status)
		return status;
	control->deadline = deadline_after(start_clock(control), options->start_timeout);
	for (uint64_t pause = FIRST_PAUSE;; pause = min_u64(pause + pause / 2, LONGEST_PAUSE)) {
		bool again;

		status = try_joining(control, options, hosts_scheduler, &again);

		uint64_t now = start_clock(control);

		if (!again)
			return status;
		if (now >= control->deadline || control->gave_up)
			return kvi_fail(-ETIMEDOUT, "found no %s in %g s (start_timeout): %s",
					host_kind(options), in_seconds(options->start_timeout),
					kvl_error());
		if (pause == FIRST_PAUSE)
			kvi_log(control->logger, LOG_INFO, "waits for the scheduler: %s",
				kvl_error());
		if (stall_due(&stall, now))
			kvi_log(control->logger, LOG_WARN, "has found no %s in %g s: %s",
				host_kind(options), stall_seconds(&stall, now), kvl_error());
		poll(NULL, 0, milliseconds_until(due_by(control, now + pause)));
	}
}

int kvi_control_await_lanes(struct control_client *control)
{
	struct control_message message;

	for (uint32_t server = 0, index = 0; server < control->assign.servers;) {
		int status = expect(control, CONTROL_LANE, &message);

		if (status)
			return status;
		if (message.lane.server != server || message.lane.index != index ||
		    !message.lane.weight || message.lane.weight > MAX_WEIGHT)
			return out_of_place(control, &message);
		if (!array_reserve(control->lanes, control->lane_capacity, control->lane_count + 1))
			return kvi_fail_memory("the list of lanes");
		control->lanes[control->lane_count++] = message.lane;
		index = (index + 1) % message.lane.count;
		server += !index;
	}
	return 0;
}

int kvi_control_await_start(struct control_client *control, const struct control_handler *handler,
			    void *owner)
{
	struct control_message message = {.type = CONTROL_READY};

	control->handler = handler;
	control->owner = owner;
	kvi_control_post(control, &message);

	int status = expect(control, CONTROL_GO, &message);

	if (status)
		return status;
	control->crowding = message.go.crowding;
	control->port_users = message.go.port_users;
	control_set_standing(control, message.go.standing);
	return 0;
}

int kvi_control_explain_start(struct control_client *control, int status)
{
	uint64_t deadline = clock_now() + EXPLANATION_TIME;
	struct control_message message;
	struct failure own = {0};
	int received;

	if (status != -ECONNREFUSED && status != -ECONNRESET && status != -EPIPE)
		return status;
	kvi_failure_set(&own, status, "%s", kvl_error());
	while ((received = kvi_channel_receive(&control->channel, &message)) >= 0) {
		if (received && message.type == CONTROL_FAIL)
			return kvi_fail(message.status, "%s", message.text);
		if (!received && kvi_socket_wait(control->channel.fd, POLLIN, deadline))
			break;
	}
	return kvi_failure_raise(&own);
}
