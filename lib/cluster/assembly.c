/* From the first node's joining until every link is up. */
#include <sodium.h>
#include <stdio.h>

#include "cluster/job.h"

enum { HEARTBEATS_PER_TIMEOUT = 4 };

static unsigned declared(const struct scheduler *job, uint32_t role)
{
	if (role == KVL_ROLE_SCHEDULER)
		return job->options.role == role;
	return (unsigned)(role == KVL_ROLE_WORKER ? job->options.workers : job->options.servers);
}

static bool plays(const struct client *client, uint32_t role)
{
	return client->join.role == role || (role == KVL_ROLE_SERVER && client->join.also_server);
}

static bool is_full(const struct scheduler *job, uint32_t role)
{
	unsigned joined = 0;

	list_for_each(struct client, client, &job->clients, node)
		joined += plays(client, role);
	return joined == declared(job, role);
}

/* The node that runs the scheduler is rank 0. */
static int bound_rank(const struct client *client)
{
	return client->join.hosts_scheduler ? 0 : client->join.rank;
}

int kvi_assembly_check(struct scheduler *job, const struct client *client)
{
	const struct control_join *join = &client->join;
	const char *role = kvi_role_name(join->role);

	if (join->hosts_scheduler &&
	    memcmp(&join->identity, &job->identity, sizeof(job->identity)) != 0)
		return kvi_fail(-EINVAL, "the job has its scheduler already");
	/* A launcher's ranks may run one job after another, all at one address. */
	if (job->options.origin && !job->options.servers && job->phase != PHASE_JOINING &&
	    !job->failure.status && !job->options.max_workers)
		return kvi_fail(-EALREADY, "an earlier job is still running there");
	if (job->failure.status)
		return kvi_fail(job->failure.status, "the job has failed: %s",
				job->failure.message);
	if (join->workers != declared(job, KVL_ROLE_WORKER) ||
	    join->servers != declared(job, KVL_ROLE_SERVER))
		return kvi_fail(
			-EINVAL,
			"it has workers=%u and servers=%u, but the scheduler has workers=%d "
			"and servers=%d",
			join->workers, join->servers, job->options.workers, job->options.servers);
	if (kvi_elastic_is_late(job, join))
		return kvi_elastic_check(job, client);
	if (bound_rank(client) >= (int)declared(job, join->role))
		return kvi_fail(-EINVAL, "there is no %s %d", role, bound_rank(client));
	list_for_each(struct client, other, &job->clients, node) {
		if (other->join.role != join->role)
			continue;
		if (bound_rank(client) >= 0 && bound_rank(client) == bound_rank(other))
			return kvi_fail(-EINVAL, "rank %d is taken by %s", bound_rank(client),
					kvi_client_name(other).text);
	}
	for (uint32_t each = KVL_ROLE_WORKER; each <= KVL_ROLE_SCHEDULER; each++)
		if (plays(client, each) && is_full(job, each))
			return kvi_fail(-EINVAL, "the job has all of its %u %ss already",
					declared(job, each), kvi_role_name(each));
	return 0;
}

static int by_host_and_pid(const void *left, const void *right)
{
	const struct identity *a = &(*(struct client *const *)left)->join.identity;
	const struct identity *b = &(*(struct client *const *)right)->join.identity;
	int order = strverscmp(a->host, b->host);

	return order ? order : (a->pid > b->pid) - (a->pid < b->pid);
}

static int *rank_of(struct client *client)
{
	return client->join.role == KVL_ROLE_WORKER ? &client->worker : &client->server;
}

static bool seat(struct client **seats, unsigned count, struct client *client, int rank)
{
	if (*rank_of(client) >= 0 || rank < 0 || (unsigned)rank >= count || seats[rank])
		return false;
	seats[rank] = client;
	*rank_of(client) = rank;
	return true;
}

/* Bound ranks, then wishes, then the rest; by host and pid, so the order of joining is nothing. */
static void assign_ranks(struct scheduler *job, uint32_t role, struct client **seats,
			 struct client **queue)
{
	unsigned count = 0, seat_count = declared(job, role);

	list_for_each(struct client, client, &job->clients, node)
		if (client->join.role == role)
			queue[count++] = client;
	qsort(queue, count, sizeof(struct client *), by_host_and_pid);
	for (unsigned i = 0; i < count; i++)
		seat(seats, seat_count, queue[i], bound_rank(queue[i]));
	for (unsigned i = 0; i < count; i++)
		seat(seats, seat_count, queue[i], queue[i]->join.rank_wish);
	for (unsigned i = 0, rank = 0; i < count; i++)
		while (*rank_of(queue[i]) < 0)
			seat(seats, seat_count, queue[i], (int)rank++);
}

/* The seats that real servers have left, in the order of the workers' ranks. */
static void seat_workers_that_serve(struct scheduler *job)
{
	for (int rank = 0, vacant = 0; rank < job->options.workers; rank++) {
		if (!job->workers[rank]->join.also_server)
			continue;
		while (job->servers[vacant])
			vacant++;
		job->workers[rank]->server = vacant;
		job->servers[vacant] = job->workers[rank];
	}
}

static unsigned servers_on_host(const struct scheduler *job, const struct client *client,
				unsigned below_rank)
{
	unsigned count = 0;

	for (unsigned rank = 0; rank < below_rank; rank++)
		count += same_host(&job->servers[rank]->join.identity, &client->join.identity);
	return count;
}

static void appoint_joint_servers(struct scheduler *job)
{
	for (int rank = 0; rank < job->options.workers; rank++) {
		struct client *worker = job->workers[rank];

		if (!servers_on_host(job, worker, job->server_count)) {
			worker->server = (int)job->server_count;
			job->servers[job->server_count++] = worker;
		}
	}
}

/* The shortest time-out that anyone has set holds for all, so that each gets what it asked for. */
static void settle_timeouts(struct scheduler *job)
{
	uint64_t shortest = NEVER;

	if (job->options.peer_timeout_given && job->options.peer_timeout)
		shortest = job->options.peer_timeout;
	list_for_each(struct client, client, &job->clients, node)
		if (client->join.peer_timeout_given && client->join.peer_timeout)
			shortest = min_u64(shortest, client->join.peer_timeout);
	job->peer_timeout = shortest == NEVER ? job->options.peer_timeout : shortest;
	job->heartbeat = div_up(job->peer_timeout, HEARTBEATS_PER_TIMEOUT);
}

static void introduce(struct scheduler *job, struct client *to, uint32_t role,
		      struct client *const *peers, unsigned count)
{
	struct control_message message = {.type = CONTROL_PEER, .peer.role = role};

	for (unsigned rank = 0; rank < count; rank++) {
		message.peer.rank = rank;
		message.peer.identity = peers[rank]->join.identity;
		message.peer.observer = peers[rank]->join.observer;
		kvi_client_send(job, to, &message);
	}
}

/* The address at which a node of another host has reached ours; empty if none has. */
static struct phrase outward_address(const struct scheduler *job)
{
	struct address address;

	list_for_each(struct client, client, &job->clients, node)
		if (!same_host(&client->join.identity, &job->identity) &&
		    !kvi_socket_address(client->channel.fd, &address) &&
		    !kvi_address_is_loopback(&address))
			return kvi_address_host(&address);
	return (struct phrase){""};
}

static void send_assignment(struct scheduler *job, struct client *client, const char *outward)
{
	struct control_message message = {
		.type = CONTROL_ASSIGN,
		.assign = {.worker = client->worker,
			   .server = client->server,
			   .servers = job->server_count,
			   .seats = job->seats,
			   .elastic = job->options.max_workers > 0,
			   .late = client_is_arriving(client),
			   .heartbeat = job->heartbeat},
	};
	struct control_assign *assign = &message.assign;

	memcpy(assign->job_id, job->id, ID_BYTES);
	kvi_text_copy(assign->scheduler, sizeof(assign->scheduler),
		      kvi_job_scheduler_name(job).text);
	if (client->worker >= 0)
		assign->tenancy = job->tenancies[client->worker];
	if (client->server >= 0)
		assign->servers_before = servers_on_host(job, client, (unsigned)client->server);
	if (client->join.peer_timeout && job->options.peer_timeout)
		assign->peer_timeout = job->peer_timeout;
	if (same_host(&client->join.identity, &job->identity))
		kvi_text_copy(assign->outward, sizeof(assign->outward), outward);
	kvi_client_send(job, client, &message);
	if (client->worker >= 0)
		introduce(job, client, KVL_ROLE_SERVER, job->servers, job->server_count);
	if (client->server >= 0)
		introduce(job, client, KVL_ROLE_WORKER, job->workers,
			  (unsigned)job->options.workers);
}

static void send_assignments(struct scheduler *job)
{
	const struct phrase outward = outward_address(job);

	randombytes_buf(job->id, ID_BYTES);
	for (int rank = 0; rank < job->options.workers; rank++)
		job->tenancies[rank] = 1;
	list_for_each(struct client, client, &job->clients, node)
		send_assignment(job, client, outward.text);
}

void kvi_assembly_joined(struct scheduler *job, struct client *client)
{
	kvi_log(&job->logger, LOG_INFO, "%s has joined", kvi_client_name(client).text);
	/* Whoever gives up first should still hear who was missing. */
	job->deadline =
		min_u64(job->deadline, deadline_after(job->now, client->join.start_patience));
	if (client->join.hosts_scheduler)
		job->host = client;
	job->awaited -= 1U + client->join.also_server;
	if (job->awaited)
		return;
	kvi_job_close_local_socket(job); /* these ranks may go on to start another job */

	struct client **queue = calloc((size_t)job->options.workers + (size_t)job->options.servers,
				       sizeof(struct client *));

	if (!queue) {
		kvi_job_fail(job, -ENOMEM, "the scheduler is out of memory");
		return;
	}
	assign_ranks(job, KVL_ROLE_WORKER, job->workers, queue);
	assign_ranks(job, KVL_ROLE_SERVER, job->servers, queue);
	free(queue);
	seat_workers_that_serve(job);
	job->server_count = (unsigned)job->options.servers;
	if (!job->server_count)
		appoint_joint_servers(job);
	settle_timeouts(job);
	send_assignments(job);
	job->phase = PHASE_LISTENING;
	job->awaited = job->server_count;
	job->deadline = deadline_after(job->now, job->options.start_timeout);
}

static void send_lanes_to(struct scheduler *job, struct client *worker)
{
	struct control_message message = {.type = CONTROL_LANE};

	for (unsigned rank = 0; rank < job->server_count; rank++) {
		for (uint32_t index = 0; index < job->servers[rank]->lane_count; index++) {
			message.lane = job->servers[rank]->lanes[index];
			kvi_client_send(job, worker, &message);
		}
	}
}

void kvi_assembly_send_place(struct scheduler *job, struct client *client)
{
	send_assignment(job, client, "");
	send_lanes_to(job, client);
}

static void send_lanes(struct scheduler *job)
{
	job->phase = PHASE_CONNECTING;
	job->awaited = 0;
	job->lanes = calloc(job->lane_count, sizeof(*job->lanes));
	if (!job->lanes) {
		kvi_job_fail(job, -ENOMEM, "the scheduler is out of memory");
		return;
	}

	struct lane_entry *entry = job->lanes;

	for (unsigned rank = 0; rank < job->server_count; rank++)
		for (uint32_t index = 0; index < job->servers[rank]->lane_count; index++)
			*entry++ =
				(struct lane_entry){.server = job->servers[rank], .index = index};
	for (int rank = 0; rank < job->options.workers; rank++)
		send_lanes_to(job, job->workers[rank]);
	list_for_each(struct client, client, &job->clients, node)
		job->awaited += !client->ready;
}

static bool has_all_lanes(const struct client *server)
{
	return server->lanes && server->lane_count == server->lanes[0].count;
}

bool kvi_assembly_lane(struct scheduler *job, struct client *client,
		       const struct control_lane *lane)
{
	if (job->phase != PHASE_LISTENING || (int)lane->server != client->server ||
	    client->server < 0 || lane->index != client->lane_count ||
	    (client->lanes && lane->count != client->lanes[0].count))
		return false;
	if (!client->lanes)
		client->lanes = calloc(lane->count, sizeof(*lane));
	if (!client->lanes) {
		kvi_job_fail(job, -ENOMEM, "the scheduler is out of memory");
		return true;
	}
	client->lanes[client->lane_count++] = *lane;
	job->lane_count++;
	if (has_all_lanes(client) && !--job->awaited)
		send_lanes(job);
	return true;
}

/* Spinning pays only if every lane and every waiting worker can have a CPU to itself. */
static bool is_crowded(const struct scheduler *job, const struct client *client)
{
	uint8_t cpus[CPU_MASK_BYTES] = {0};
	int spare = 0;

	list_for_each(struct client, other, &job->clients, node) {
		if (other->join.role == KVL_ROLE_SCHEDULER ||
		    !same_host(&other->join.identity, &client->join.identity))
			continue;
		spare -= (int)other->lane_count + (other->worker >= 0);
		for (size_t i = 0; i < sizeof(cpus); i++)
			cpus[i] |= other->join.cpus[i];
	}
	for (size_t i = 0; i < sizeof(cpus); i++)
		spare += __builtin_popcount(cpus[i]);
	return spare < 0;
}

void kvi_assembly_send_go(struct scheduler *job, struct client *client)
{
	const struct control_go go = {{job->members, client->place}, is_crowded(job, client)};

	kvi_client_send(job, client, &(struct control_message){.type = CONTROL_GO, .go = go});
}

bool kvi_assembly_ready(struct scheduler *job, struct client *client)
{
	bool in_time = job->phase == PHASE_CONNECTING ||
		       (job->phase == PHASE_LISTENING && client->worker < 0 &&
			(client->server < 0 || has_all_lanes(client)));

	if (!in_time || client->ready)
		return false;
	client->ready = true;
	if (job->phase != PHASE_CONNECTING || --job->awaited)
		return true;
	kvi_barriers_number_members(job);
	list_for_each(struct client, each, &job->clients, node)
		kvi_assembly_send_go(job, each);
	kvi_log(&job->logger, LOG_INFO, "the job has started: workers=%d, servers=%u, lanes=%u",
		job->options.workers, job->server_count, job->lane_count);
	kvi_job_started(job);
	return true;
}

/* "1 of 2 workers joined (worker 0 on gpu3), missing worker 1" */
static void describe_joiners(struct scheduler *job, uint32_t role, char *text, size_t size)
{
	unsigned expected = declared(job, role);
	unsigned joined = 0, ranked = 0;
	char who[160] = "";

	memset(job->marks, true, expected);
	list_for_each(struct client, client, &job->clients, node) {
		int rank = bound_rank(client) >= 0 ? bound_rank(client) : client->join.rank_wish;

		if (!plays(client, role))
			continue;
		if (client->join.role == role && rank >= 0 && (unsigned)rank < expected &&
		    job->marks[rank]) {
			job->marks[rank] = false;
			ranked++;
		}
		if (joined++ < 3)
			kvi_text_append(
				who, sizeof(who), "%s%s", who[0] ? ", " : ": ",
				kvi_node_name(client->join.role, rank, &client->join.identity)
					.text);
	}
	if (joined == expected)
		return;
	if (text[0])
		kvi_text_append(text, size, "; ");
	if (ranked == joined)
		kvi_text_append(text, size, "missing %s",
				kvi_ranks_text(kvi_role_name(role), job->marks, expected).text);
	else
		kvi_text_append(text, size, "missing %u %s%s", expected - joined,
				kvi_role_name(role), expected - joined == 1 ? "" : "s");
	kvi_text_append(text, size, ", with %u of %u %ss joined%s%s", joined, expected,
			kvi_role_name(role), who, joined > 3 ? " and others" : "");
}

void kvi_assembly_describe_wait(struct scheduler *job, char *text, size_t size)
{
	if (job->phase == PHASE_JOINING) {
		char hint[240] = "";

		if (job->loopback_by_name)
			snprintf(hint, sizeof(hint),
				 "; the scheduler listens on loopback only, as its host resolves "
				 "its name to %s: for other hosts to join, give the job a token",
				 job->options.scheduler.host);
		else if (job->options.origin)
			snprintf(hint, sizeof(hint), "; the counts are from %s",
				 job->options.origin);
		describe_joiners(job, KVL_ROLE_WORKER, text, size - strlen(hint));
		describe_joiners(job, KVL_ROLE_SERVER, text, size - strlen(hint));
		kvi_text_append(text, size, "%s", hint);
		return;
	}
	list_for_each(struct client, client, &job->clients, node) {
		if (job->phase == PHASE_LISTENING ? client->server >= 0 && !has_all_lanes(client)
						  : !client->ready) {
			snprintf(text, size, "%s hasn't %s", kvi_client_name(client).text,
				 job->phase == PHASE_LISTENING ? "started its lanes"
							       : "made its links");
			return;
		}
	}
}

void kvi_assembly_tick(struct scheduler *job)
{
	struct control_message report = {.type = CONTROL_STALL};
	char who[REASON_MAX - 80] = "";
	double waited = stall_seconds(&job->start_stall, job->now);

	if (job->now < job->deadline && !stall_due(&job->start_stall, job->now))
		return;
	kvi_assembly_describe_wait(job, who, sizeof(who));
	if (job->now >= job->deadline) {
		kvi_job_fail(job, -ETIMEDOUT, "the job didn't start in %g s (start_timeout): %s",
			     waited, who);
		return;
	}
	snprintf(report.text, sizeof(report.text), "the job hasn't started after %g s: %s", waited,
		 who);
	kvi_log(&job->logger, LOG_WARN, "%s", report.text);
	list_for_each(struct client, client, &job->clients, node)
		if (!client->join.hosts_scheduler)
			kvi_client_send(job, client, &report);
}
