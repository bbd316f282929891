/*
 * Workers that come and go while an elastic job runs. Each worker that takes a rank
 * has the next incarnation, by which lanes and messages tell it from the one before.
 *
 *   QUEUED      until the job runs and a rank is free
 *   ASSIGNING   until every lane expects it
 *   CONNECTING  until it has its links
 *   CONNECTED   until no checkpoint is under way, but for a store's; then kvl_open returns
 *   OUTSIDER    it may pull, and push to async keys
 *   CANDIDATE   it waits in kvl_barrier; barrier.c takes it on from here, to MEMBER
 *
 * A rank is free again only when every lane has said that it holds nothing of its last incarnation.
 * That is why no push counts twice, and why no complaint about the old worker can hit the new one.
 */
#include <stdarg.h>
#include <stdio.h>

#include "cluster/job.h"

/* Waiting costs them nothing, so there must be a limit on the descriptors that they hold. */
enum { MAX_QUEUED = 1024 };

void kvi_elastic_order(struct scheduler *job, struct client *client, enum rank_step step)
{
	const struct control_message order = {
		.type = CONTROL_RANK,
		.rank = {(uint32_t)client->worker, job->incarnations[client->worker], step,
			 client->join.observer &&
				 (step != RANK_CLEAR || client->lease < LEASE_HELD)},
	};

	for (unsigned rank = 0; rank < job->server_count; rank++)
		kvi_client_send(job, job->servers[rank], &order);
	client->answers_due += job->lane_count;
}

bool kvi_elastic_is_late(const struct scheduler *job, const struct control_join *join)
{
	unsigned joined = 0;

	if (!job->options.max_workers || join->role != KVL_ROLE_WORKER || join->hosts_scheduler ||
	    join->also_server)
		return false;
	if (job->options.store || job->phase != PHASE_JOINING || join->rank >= job->options.workers)
		return true;
	list_for_each(struct client, client, &job->clients, node)
		joined += client->join.role == KVL_ROLE_WORKER;
	return joined == (unsigned)job->options.workers;
}

int kvi_elastic_check(struct scheduler *job, const struct client *client)
{
	unsigned queued = 0;

	if (job->phase == PHASE_ENDED)
		return kvi_fail(-ECANCELED, "the job has ended");
	if (client->join.rank >= (int)job->max_workers)
		return kvi_fail(-EINVAL, "there is no worker %d: the job has max_workers=%u",
				client->join.rank, job->max_workers);
	list_for_each(struct client, other, &job->latecomers, node)
		queued += other->standing == STANDING_QUEUED;
	if (queued == MAX_QUEUED)
		return kvi_fail(-ENOSPC, "%d workers are waiting for a place already", MAX_QUEUED);
	return 0;
}

void kvi_elastic_joined(struct scheduler *job, struct client *client)
{
	client->standing = STANDING_QUEUED;
	client->deadline = NEVER;
	client->stall = stall_begin(job->now, job->options.stall_warning);
	list_append(&job->latecomers, &client->node);
}

static int free_rank(const struct scheduler *job, const struct control_join *join)
{
	if (join->rank >= 0)
		return job->workers[join->rank] ? -1 : join->rank;
	if (join->rank_wish >= 0 && join->rank_wish < (int)job->max_workers &&
	    !job->workers[join->rank_wish])
		return join->rank_wish;
	for (unsigned rank = 0; rank < job->max_workers; rank++)
		if (!job->workers[rank])
			return (int)rank;
	return -1;
}

static void describe_queue(const struct scheduler *job, const struct client *client, char *text,
			   size_t size)
{
	if (job->options.store)
		snprintf(text, size, "the store %s",
			 job->phase != PHASE_RUNNING    ? "waits for its other servers"
			 : job->store == STORE_STARTING ? "is restoring its checkpoint"
							: "has a server that doesn't answer");
	else if (job->phase != PHASE_RUNNING)
		snprintf(text, size, "the job hasn't started");
	else if (client->join.rank >= 0)
		snprintf(text, size, "its rank is taken by %s",
			 kvi_client_name(job->workers[client->join.rank]).text);
	else
		snprintf(text, size, "the job has all of its max_workers=%u", job->max_workers);
}

static void wait_in_queue(struct scheduler *job, struct client *client)
{
	struct control_message report = {.type = CONTROL_STALL};
	char cause[240];

	if (job->now < client->deadline && !stall_due(&client->stall, job->now))
		return;
	describe_queue(job, client, cause, sizeof(cause));
	if (job->now >= client->deadline) {
		kvi_elastic_drop(job, client, -ETIMEDOUT,
				 "%s found no place in %g s (start_timeout): %s",
				 kvi_client_name(client).text,
				 stall_seconds(&client->stall, job->now), cause);
		return;
	}
	snprintf(report.text, sizeof(report.text), "has waited %g s for a place: %s",
		 stall_seconds(&client->stall, job->now), cause);
	kvi_client_send(job, client, &report);
}

static void take_rank(struct scheduler *job, struct client *client, int rank)
{
	client->worker = rank;
	client->standing = STANDING_ASSIGNING;
	client->stall.due = NEVER;
	job->workers[rank] = client;
	job->incarnations[rank]++;
	kvi_elastic_order(job, client, RANK_OPEN);
}

/* Every node starts out believing that the workers of the start are there, and no others. */
static void tell_of_changes(struct scheduler *job, struct client *client)
{
	for (unsigned rank = 0; rank < job->max_workers; rank++) {
		uint32_t incarnation = job_worker(job, rank) ? job->incarnations[rank] : 0;

		if (incarnation != (rank < (unsigned)job->options.workers))
			kvi_relay_tell(job, client, rank, incarnation);
	}
}

static void let_in(struct scheduler *job, struct client *client)
{
	client->standing = STANDING_OUTSIDER;
	client->deadline = NEVER;
	client->heard = job->now;
	client->relays = !job->options.store;
	kvi_relay_announce(job, (unsigned)client->worker, job->incarnations[client->worker]);
	kvi_contact_announce(job, (unsigned)client->worker, job->incarnations[client->worker]);
	list_remove(&client->node);
	list_append(&job->clients, &client->node);
	job->workers_present++;
	job->next_silence = min_u64(job->next_silence, deadline_after(job->now, job->peer_timeout));
	kvi_job_report_worker(job, client, VERDICT_JOINED_LATE);
	tell_of_changes(job, client);
	client->next_save = job->result_count;
	kvi_barriers_number_members(job);
	kvi_assembly_send_go(job, client);
	kvi_barriers_recount(job);
	kvi_job_log(job, LOG_INFO, "%s has joined the running job", kvi_client_name(client).text);
}

bool kvi_elastic_handle(struct scheduler *job, struct client *client,
			const struct control_message *message)
{
	if (message->type == CONTROL_FAIL || message->type == CONTROL_SUSPECT)
		kvi_elastic_drop(
			job, client, -ECONNRESET, "%s %s%s", kvi_client_name(client).text,
			message->type == CONTROL_FAIL ? "" : "lost a link: ", message->text);
	else if (message->type == CONTROL_READY && client->standing == STANDING_CONNECTING)
		client->standing = STANDING_CONNECTED;
	else if (message->type == CONTROL_GIVE_UP)
		client->deadline = job->now;
	else
		return false;
	return true;
}

bool kvi_elastic_answered(struct scheduler *job, const struct control_rank *answer)
{
	struct client *client = answer->rank < job->max_workers ? job->workers[answer->rank] : NULL;

	if (!client || !client->answers_due)
		return false;
	if (--client->answers_due)
		return true;
	if (client->left) {
		kvi_directory_forget(job, client);
		job->workers[answer->rank] = NULL;
		job->next_sweep = job->now;
	} else if (client->standing == STANDING_ASSIGNING) {
		client->standing = STANDING_CONNECTING;
		client->deadline = deadline_after(job->now, job->options.start_timeout);
		kvi_assembly_send_place(job, client);
	}
	kvi_barriers_recount(job);
	return true;
}

bool kvi_elastic_can_spare(const struct scheduler *job, const struct client *client)
{
	if (client_is_arriving(client))
		return true;
	/* The servers work for a checkpoint's leader with no lock against other workers' ops. */
	return job->options.max_workers && job->phase == PHASE_RUNNING && client->server < 0 &&
	       client != job->host && client->worker != job->checkpoint_leader;
}

bool kvi_elastic_survives(const struct scheduler *job, const struct client *client)
{
	return kvi_elastic_can_spare(job, client) &&
	       (client_is_arriving(client) || job->workers_present > 1);
}

void kvi_elastic_dismiss(struct scheduler *job, struct client *client,
			 const struct control_message *farewell)
{
	kvi_client_send(job, client, farewell);
	kvi_client_hang_up(job, client);
	list_remove(&client->declare_node);
	kvi_barrier_withdraw(job, client);
	if (!client_is_arriving(client)) {
		kvi_job_report_worker(job, client, VERDICT_DROPPED);
		kvi_job_worker_gone(job, client);
		return;
	}
	client->left = true;
	if (client->worker >= 0)
		kvi_elastic_order(job, client, RANK_CLEAR);
}

void kvi_elastic_drop(struct scheduler *job, struct client *client, int status, const char *format,
		      ...)
{
	struct control_message farewell = {.type = CONTROL_FAIL, .status = status};
	va_list args;

	va_start(args, format);
	vsnprintf(farewell.text, sizeof(farewell.text), format, args);
	va_end(args);
	if (!kvi_elastic_survives(job, client)) {
		kvi_job_blame(job, client, status, "%s", farewell.text);
		return;
	}
	kvi_text_append(farewell.text, sizeof(farewell.text), "; the %s goes on without it",
			job->options.store ? "store" : "job");
	kvi_job_log(job, LOG_WARN, "%s", farewell.text);
	kvi_elastic_dismiss(job, client, &farewell);
}

void kvi_elastic_suspect(struct scheduler *job, struct client *worker, const char *reason)
{
	if (worker->suspicion[0])
		return;
	kvi_text_copy(worker->suspicion, sizeof(worker->suspicion), reason);
	worker->deadline = job->now + SUSPICION_TIME;
	job->next_sweep = min_u64(job->next_sweep, worker->deadline);
}

static bool is_done_with(const struct client *client)
{
	return client->left && client->channel.fd < 0 && !client->answers_due;
}

static uint64_t advance_latecomer(struct scheduler *job, struct client *client)
{
	bool running =
		job->phase == PHASE_RUNNING && (!job->options.store || job->store == STORE_SERVING);
	bool is_shut = job->checkpoint_leader >= 0 && !job->options.store;

	if (client->left)
		return NEVER;
	if (client->standing == STANDING_QUEUED) {
		int rank = running ? free_rank(job, &client->join) : -1;

		if (rank >= 0)
			take_rank(job, client, rank);
		else
			wait_in_queue(job, client);
	} else if (client->standing == STANDING_CONNECTED && !is_shut) {
		let_in(job, client);
	} else if (job->now >= client->deadline) {
		kvi_elastic_drop(job, client, -ETIMEDOUT, "%s didn't get in within start_timeout%s",
				 kvi_client_name(client).text,
				 is_shut ? ": a checkpoint is under way" : "");
	}
	return client->left ? job->now : min_u64(client->deadline, client->stall.due);
}

/* Clients are freed only here, where no event can still name them. */
static void sweep(struct scheduler *job)
{
	job->next_sweep = NEVER;
	list_for_each(struct client, client, &job->clients, node) {
		if (client->suspicion[0] && !client->left && job->now >= client->deadline)
			kvi_elastic_drop(job, client, -ECONNRESET, "%s", client->suspicion);
		else if (client->suspicion[0] && !client->left)
			job->next_sweep = min_u64(job->next_sweep, client->deadline);
		if (is_done_with(client) && job->workers[client->worker] != client)
			kvi_client_free(job, client);
	}
}

uint64_t kvi_elastic_tick(struct scheduler *job)
{
	if (job->now >= job->next_sweep)
		sweep(job);

	uint64_t next = kvi_cuts_judge(job);

	list_for_each(struct client, client, &job->latecomers, node) {
		if (job->phase == PHASE_ENDED)
			break;
		if (is_done_with(client))
			kvi_client_free(job, client);
		else
			next = min_u64(next, advance_latecomer(job, client));
	}
	return min_u64(next, job->next_sweep);
}
