#include <stdio.h>

#include "cluster/job.h"

static struct barrier *barrier_of(struct scheduler *job, uint32_t roles)
{
	return &job->barriers[roles / KVL_WORKERS - 1];
}

static bool belongs(const struct scheduler *job, const struct client *client, uint32_t roles)
{
	return !client->left && ((roles & KVL_WORKERS && client->worker >= 0) ||
				 (roles & KVL_SERVERS && client->server >= 0) ||
				 (roles & KVL_SCHEDULER && client == job->host));
}

static unsigned count_members(const struct scheduler *job, uint32_t roles)
{
	unsigned count = 0;

	list_for_each(struct client, client, &job->clients, node)
		count += belongs(job, client, roles);
	return count;
}

static void check_agreement(const struct client *first, const struct client *other,
			    struct control_message *release)
{
	static const char *const calls[] = {"a barrier", "kvl_save", "kvl_restore"};
	bool same_call = other->barrier.purpose == first->barrier.purpose;

	if (same_call && other->barrier.terms == first->barrier.terms)
		return;
	release->status = -EINVAL;
	snprintf(release->text, sizeof(release->text),
		 "the workers disagree: %s is in %s, but %s is in %s%s",
		 kvi_client_name(first).text, calls[first->barrier.purpose],
		 kvi_client_name(other).text, calls[other->barrier.purpose],
		 same_call ? " with another folder" : "");
}

static void release_if_full(struct scheduler *job, uint32_t roles)
{
	struct barrier *barrier = barrier_of(job, roles);
	const struct client *first = NULL;

	if (!barrier->arrived || barrier->arrived < barrier->expected)
		return;

	struct control_message release = {.type = CONTROL_BARRIER,
					  .status = barrier->status,
					  .barrier = {.roles = roles, .leader = INT32_MAX}};

	memcpy(release.text, barrier->text, sizeof(release.text));
	list_for_each(struct client, client, &job->clients, node) {
		if (client->barrier.roles != roles)
			continue;
		first = first ? first : client;
		check_agreement(first, client, &release);
		if (client->worker >= 0 && client->worker < release.barrier.leader)
			release.barrier.leader = client->worker;
	}
	list_for_each(struct client, client, &job->clients, node) {
		if (client->barrier.roles == roles) {
			client->barrier.roles = 0;
			kvi_client_send(job, client, &release);
		}
	}
	barrier->arrived = 0;
}

bool kvi_barrier_enter(struct scheduler *job, struct client *client,
		       const struct control_message *message)
{
	uint32_t roles = message->barrier.roles;
	struct barrier *barrier = barrier_of(job, roles);

	if (client->barrier.roles || !belongs(job, client, roles))
		return false;
	client->barrier = message->barrier;
	if (!barrier->arrived)
		*barrier =
			(struct barrier){.expected = count_members(job, roles),
					 .stall = stall_begin(job->now, job->options.stall_warning),
					 .speaker = INT_MAX};
	barrier->arrived++;
	if ((message->status || message->text[0]) && client->worker < barrier->speaker) {
		barrier->speaker = client->worker;
		barrier->status = message->status;
		memcpy(barrier->text, message->text, sizeof(barrier->text));
	}
	release_if_full(job, roles);
	return true;
}

void kvi_barriers_worker_left(struct scheduler *job)
{
	for (uint32_t roles = KVL_WORKERS; roles <= ALL_ROLES; roles += KVL_WORKERS) {
		if (!barrier_of(job, roles)->arrived)
			continue;
		barrier_of(job, roles)->expected = count_members(job, roles);
		release_if_full(job, roles);
	}
}

/* "workers 0, 2 and the scheduler": those of a barrier that are in it, or that are not. */
static struct phrase nodes_text(struct scheduler *job, uint32_t roles, bool inside)
{
	struct phrase phrase = {""};

	for (enum kvl_role role = KVL_ROLE_WORKER; role <= KVL_ROLE_SCHEDULER; role++) {
		size_t count = max_u64((size_t)job->options.workers, job->server_count);
		bool any = false;

		memset(job->marks, 0, count);
		list_for_each(struct client, client, &job->clients, node) {
			int rank = role == KVL_ROLE_WORKER ? client->worker : client->server;

			if (client->join.role == role && belongs(job, client, roles) &&
			    (client->barrier.roles == roles) == inside)
				any = job->marks[rank < 0 ? 0 : rank] = true;
		}
		if (any)
			kvi_text_append(
				phrase.text, sizeof(phrase.text), "%s%s",
				phrase.text[0] ? " and " : "",
				role == KVL_ROLE_SCHEDULER
					? "the scheduler"
					: kvi_ranks_text(kvi_role_name(role), job->marks, count)
						  .text);
	}
	return phrase;
}

/* People watch their workers' output, so one of those that wait logs it too. */
static void report(struct scheduler *job, struct client *waiting, struct control_message *message)
{
	kvi_log(&job->logger, LOG_WARN, "%s", message->text);
	if (waiting && waiting != job->host)
		kvi_client_send(job, waiting, message);
}

bool kvi_barrier_describe(struct scheduler *job, uint32_t roles, struct report_wait *wait,
			  char text[REASON_MAX])
{
	const struct barrier *barrier = barrier_of(job, roles);

	if (!barrier->arrived)
		return false;
	*wait = (struct report_wait){WAIT_BARRIER, -1, job->now - barrier->stall.since, ""};
	for (int rank = job->options.workers; rank-- > 0;)
		if (belongs(job, job->workers[rank], roles) &&
		    job->workers[rank]->barrier.roles != roles)
			wait->missing = rank;
	snprintf(text, REASON_MAX, "for %s; in it: %s", nodes_text(job, roles, false).text,
		 nodes_text(job, roles, true).text);
	return true;
}

static void report_barrier(struct scheduler *job, uint32_t roles)
{
	struct control_message message = {.type = CONTROL_STALL};
	struct client *waiting = NULL;
	struct report_wait wait;
	char cause[REASON_MAX];

	for (int rank = job->options.workers; rank-- > 0;)
		if (job->workers[rank]->barrier.roles == roles)
			waiting = job->workers[rank];
	kvi_barrier_describe(job, roles, &wait, cause);
	snprintf(message.text, sizeof(message.text), "a barrier has waited %g s %s",
		 stall_seconds(&barrier_of(job, roles)->stall, job->now), cause);
	report(job, waiting, &message);
}

uint64_t kvi_barriers_watch(struct scheduler *job)
{
	uint64_t next = NEVER;

	for (uint32_t roles = KVL_WORKERS; roles <= ALL_ROLES; roles += KVL_WORKERS) {
		struct barrier *barrier = barrier_of(job, roles);

		if (!barrier->arrived)
			continue;
		if (stall_due(&barrier->stall, job->now))
			report_barrier(job, roles);
		next = min_u64(next, barrier->stall.due);
	}
	return next;
}

/* A lane knows who is missing from a round, and the scheduler where they are instead. */
bool kvi_barrier_explain_stall(struct scheduler *job, const struct control_message *report_of_lane)
{
	struct control_message message = *report_of_lane;
	int missing = message.stall.missing;

	if (message.stall.waiting >= (unsigned)job->options.workers ||
	    missing >= job->options.workers)
		return false;
	if (missing >= 0)
		kvi_text_append(message.text, sizeof(message.text), "; %s is %s",
				kvi_client_name(job->workers[missing]).text,
				job->workers[missing]->barrier.roles
					? "in a barrier"
					: "busy, or waiting on another key or range");
	report(job, job->workers[message.stall.waiting], &message);
	return true;
}
