/* From the first node's joining until every link is up. */
#include <sodium.h>
#include <stdio.h>

#include "cluster/job.h"

enum { HEARTBEATS_PER_TIMEOUT = 4 };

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

static uint32_t workers_before(const struct scheduler *job, const struct client *client)
{
	uint32_t count = 0;

	for (int rank = 0; rank < client->worker; rank++)
		count += job->workers[rank] &&
			 same_host(&job->workers[rank]->join.identity, &client->join.identity);
	return count;
}

static void count_neighbors(const struct scheduler *job, const struct client *server,
			    struct control_assign *assign)
{
	const struct control_join *own = &server->join;

	for (unsigned rank = 0; rank < job->server_count; rank++) {
		const struct control_join *other = &job->servers[rank]->join;

		if (!same_host(&other->identity, &own->identity))
			continue;

		bool is_before = (int)rank < server->server;
		bool is_alike = other->nic_choice == own->nic_choice &&
				memcmp(other->cpus, own->cpus, sizeof(own->cpus)) == 0;

		assign->servers_on_host++;
		assign->servers_before += is_before;
		assign->servers_alike += is_alike;
		assign->alike_before += is_alike && is_before;
	}
}

static void send_assignment(struct scheduler *job, struct client *client, const char *outward)
{
	struct control_message message = {
		.type = CONTROL_ASSIGN,
		.assign = {.worker = client->worker,
			   .server = client->server,
			   .servers = job->server_count,
			   .max_workers = job->max_workers,
			   .elastic = job->options.max_workers > 0,
			   .late = client_is_arriving(client),
			   .heartbeat = job->heartbeat},
	};
	struct control_assign *assign = &message.assign;

	memcpy(assign->job_id, job->id, ID_BYTES);
	kvi_text_copy(assign->scheduler, sizeof(assign->scheduler),
		      kvi_job_scheduler_name(job).text);
	if (client->worker >= 0) {
		assign->incarnation = job->incarnations[client->worker];
		assign->workers_before = workers_before(job, client);
	}
	if (client->server >= 0)
		count_neighbors(job, client, assign);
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
		job->incarnations[rank] = 1;
	list_for_each(struct client, client, &job->clients, node)
		send_assignment(job, client, outward.text);
}

void kvi_assembly_joined(struct scheduler *job, struct client *client)
{
	kvi_job_log(job, LOG_INFO, "%s has joined", kvi_client_name(client).text);
	if (client->join.hosts_scheduler)
		job->host = client;
	job->awaited -= 1U + client->join.also_server;
	if (job->awaited)
		return;
	kvi_job_close_local_socket(job); /* these ranks may go on to start another job */
	if (!kvi_ranks_assign(job))
		return;
	settle_timeouts(job);
	send_assignments(job);
	job->phase = PHASE_LISTENING;
	job->awaited = job->server_count;
	job->deadline = deadline_after(job->now, job->options.start_timeout);
}

static void send_lanes_to(struct scheduler *job, struct client *worker)
{
	struct control_message message = {.type = CONTROL_LANE};

	for (const struct lane_entry *at = job->lanes; at < job->lanes + job->lane_count; at++) {
		message.lane = at->server->lanes[at->index];
		message.lane.weight = at->weight;
		kvi_client_send(job, worker, &message);
	}
}

void kvi_assembly_send_place(struct scheduler *job, struct client *client)
{
	send_assignment(job, client, "");
	send_lanes_to(job, client);
}

static bool list_lanes(struct scheduler *job)
{
	struct lane_entry *entry = job->lanes = calloc(job->lane_count, sizeof(*job->lanes));

	if (!entry)
		return false;
	for (unsigned rank = 0; rank < job->server_count; rank++) {
		struct client *server = job->servers[rank];

		for (uint32_t index = 0; index < server->lane_count; index++)
			*entry++ = (struct lane_entry){.server = server,
						       .index = index,
						       .megabits = server->lanes[index].megabits,
						       .nic = server->lanes[index].nic};
	}
	return kvi_shares_weigh(job->lanes, job->lane_count);
}

static void send_lanes(struct scheduler *job)
{
	job->phase = PHASE_CONNECTING;
	job->awaited = 0;
	if (!list_lanes(job)) {
		kvi_job_blame(job, NULL, -ENOMEM, "the scheduler is out of memory");
		return;
	}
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
		kvi_job_blame(job, NULL, -ENOMEM, "the scheduler is out of memory");
		return true;
	}
	client->lanes[client->lane_count++] = *lane;
	job->lane_count++;
	if (has_all_lanes(client) && !--job->awaited)
		send_lanes(job);
	return true;
}

/* Spinning pays only if every lane and every waiting worker can have a CPU to itself. */
static enum crowding crowding_of(const struct scheduler *job, const struct client *client)
{
	uint8_t cpus[CPU_MASK_BYTES] = {0};
	int spare = 0, lanes = 0;

	list_for_each(struct client, other, &job->clients, node) {
		if (other->join.role == KVL_ROLE_SCHEDULER ||
		    !same_host(&other->join.identity, &client->join.identity))
			continue;
		spare -= other->worker >= 0;
		lanes += (int)other->lane_count;
		for (size_t i = 0; i < sizeof(cpus); i++)
			cpus[i] |= other->join.cpus[i];
	}
	for (size_t i = 0; i < sizeof(cpus); i++)
		spare += __builtin_popcount(cpus[i]);
	if (spare < 0)
		return CROWDED_BY_WORKERS;
	return spare < lanes ? CROWDED_WITH_LANES : CROWDED_NEVER;
}

static bool has_lane_on(const struct client *client, uint64_t nic)
{
	for (unsigned i = 0; i < client->lane_count; i++)
		if (client->lanes[i].nic == nic)
			return true;
	return false;
}

static struct port_users port_users_of(const struct scheduler *job, const struct client *client)
{
	struct port_users users = {0};
	unsigned servers[MAX_LANES] = {0};
	bool has_workers = false, has_servers = false;

	list_for_each(struct client, other, &job->clients, node) {
		if (!same_host(&other->join.identity, &client->join.identity))
			continue;
		has_workers |= other->worker >= 0;
		has_servers |= other->server >= 0;
		users.workers +=
			other->worker >= 0 && other->join.nic_choice == client->join.nic_choice;
		for (unsigned i = 0; i < client->lane_count; i++) {
			servers[i] += has_lane_on(other, client->lanes[i].nic);
			users.servers = max_u64(users.servers, servers[i]);
		}
	}
	users.roles = has_workers && has_servers ? 2 : 1;
	return users;
}

void kvi_assembly_send_go(struct scheduler *job, struct client *client)
{
	const struct control_go go = {{job->members, client->place},
				      crowding_of(job, client),
				      port_users_of(job, client)};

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
	kvi_job_report_start(job);
	kvi_barriers_number_members(job);
	list_for_each(struct client, each, &job->clients, node)
		kvi_assembly_send_go(job, each);
	kvi_job_log(job, LOG_INFO, "the job has started: workers=%d, servers=%u, lanes=%u",
		    job->options.workers, job->server_count, job->lane_count);
	kvi_job_started(job);
	return true;
}

void kvi_assembly_describe_wait(struct scheduler *job, char *text, size_t size)
{
	if (job->phase == PHASE_JOINING) {
		kvi_ranks_describe_missing(job, text, size);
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

/* A launcher's workers may never come: PyTorch's backend, for one, makes a job of its own. */
static bool is_unused(const struct scheduler *job)
{
	if (job->launcher < 0 || job->options.role != KVL_ROLE_SCHEDULER ||
	    job->phase != PHASE_JOINING || job->awaited != (unsigned)job->options.workers)
		return false;
	list_for_each(struct client, client, &job->clients, node)
		if (client->join.role == KVL_ROLE_WORKER)
			return false;
	return true;
}

void kvi_assembly_tick(struct scheduler *job)
{
	struct control_message report = {.type = CONTROL_STALL};
	char who[REASON_MAX - 80] = "";

	if (is_unused(job)) {
		job->deadline = deadline_after(job->now, job->options.start_timeout);
		job->start_stall = stall_begin(job->now, job->options.stall_warning);
		return;
	}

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
	kvi_job_log(job, LOG_WARN, "%s", report.text);
	list_for_each(struct client, client, &job->clients, node)
		if (!client->join.hosts_scheduler)
			kvi_client_send(job, client, &report);
}
