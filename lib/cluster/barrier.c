#include <stdio.h>

#include "cluster/job.h"

static struct barrier *barrier_of(struct scheduler *job, uint32_t roles)
{
	return &job->barriers[roles / KVL_WORKERS - 1];
}

/* A latecomer holds up only a checkpoint, and not even that once it has paused in kvl_barrier. */
static bool worker_belongs(struct scheduler *job, const struct client *client, uint32_t roles)
{
	if (client_visits_store(job, client))
		return false;
	if (client->join.observer && client->barrier.roles != roles &&
	    barrier_is_checkpoint(barrier_of(job, roles)->purpose))
		return !barrier_of(job, roles)->has_members &&
		       client->standing != STANDING_CANDIDATE;
	if (client->standing == STANDING_OUTSIDER)
		return client->barrier.roles == roles ||
		       barrier_is_checkpoint(barrier_of(job, roles)->purpose);
	return client->worker >= 0 && client->standing != STANDING_CANDIDATE;
}

static bool belongs(struct scheduler *job, const struct client *client, uint32_t roles)
{
	return !client->left && ((roles & KVL_WORKERS && worker_belongs(job, client, roles)) ||
				 (roles & KVL_SERVERS && client->server >= 0) ||
				 (roles & KVL_SCHEDULER && client == job->host));
}

bool kvi_barrier_awaits(struct scheduler *job, uint32_t roles, const struct client *client)
{
	return client->barrier.roles != roles && belongs(job, client, roles);
}

static unsigned count_members(struct scheduler *job, uint32_t roles)
{
	unsigned count = 0;

	list_for_each(struct client, client, &job->clients, node)
		count += belongs(job, client, roles);
	return count;
}

static void check_agreement(const struct client *first, const struct client *other,
			    struct control_message *release)
{
	static const char *const calls[] = {"a barrier", "kvl_save", "kvl_restore", "a barrier"};
	bool same_call = other->barrier.purpose == first->barrier.purpose;

	if (same_call && other->barrier.terms == first->barrier.terms)
		return;
	release->status = -EINVAL;
	snprintf(release->text, sizeof(release->text),
		 "the workers disagree: %s is in %s, but %s is in %s%s",
		 kvi_client_name(first).text, calls[first->barrier.purpose],
		 kvi_client_name(other).text, calls[other->barrier.purpose],
		 same_call ? " with another folder or key" : "");
}

void kvi_barriers_number_members(struct scheduler *job)
{
	job->members = 0;
	for (unsigned rank = 0; rank < job->max_workers; rank++) {
		struct client *worker = job_worker(job, rank);

		if (worker)
			worker->place =
				worker->standing == STANDING_MEMBER && !worker->join.observer
					? (int)job->members++
					: -1;
	}
}

/* Returns how many workers it moved on. */
static unsigned move_all(struct scheduler *job, enum client_standing from, enum client_standing to)
{
	unsigned count = 0;

	for (unsigned rank = 0; job->options.max_workers && rank < job->max_workers; rank++) {
		struct client *worker = job_worker(job, rank);

		if (!worker || worker->standing != from)
			continue;
		worker->standing = to;
		if (to == STANDING_ADMITTED)
			kvi_elastic_order(job, worker, RANK_ADMIT);
		else if (to != STANDING_MEMBER)
			worker->barrier = (struct control_barrier){
				.roles = to == STANDING_ENTRANT ? KVL_WORKERS : 0};
		count++;
	}
	return count;
}

/* A checkpoint of keys needs lanes that are idle, and new members need lanes that know them. */
static bool awaits_lanes(const struct scheduler *job, const struct barrier *barrier)
{
	if (job->options.store)
		return false;
	for (unsigned rank = 0; barrier->purpose != BARRIER_PLAIN && rank < job->max_workers;
	     rank++)
		if (job->workers[rank] && job->workers[rank]->answers_due)
			return true;
	return false;
}

/* A checkpoint begins once nothing that an observer has started can change a key. */
static bool awaits_observers(struct scheduler *job, const struct barrier *barrier)
{
	if (!barrier_is_checkpoint(barrier->purpose) || barrier->flags & BARRIER_BUSY)
		return false;
	job->frozen = true;
	return kvi_observers_recall_leases(job) || job->directory.creating;
}

static void thaw_unless_checkpointing(struct scheduler *job)
{
	const struct barrier *barrier = barrier_of(job, KVL_WORKERS);

	if (!job->frozen || (job->checkpoint_leader >= 0 && !job->regathering) ||
	    (barrier->arrived && barrier->arrived >= barrier->expected))
		return;
	job->frozen = false;
	kvi_directory_thaw(job);
	kvi_observers_grant_leases(job);
}

/* Takes latecomers a step further, at a full barrier of the workers. False if it must wait. */
static bool admit(struct scheduler *job, struct barrier *barrier)
{
	if (barrier->purpose == BARRIER_ADMIT && barrier->flags & BARRIER_BUSY) {
		/* They aren't released, or the members might pass their next barrier first. */
		unsigned waiting_on = move_all(job, STANDING_ENTRANT, STANDING_CANDIDATE);

		barrier->arrived -= waiting_on;
		barrier->expected -= waiting_on;
		return true;
	}
	if (barrier->purpose == BARRIER_ADMIT)
		move_all(job, STANDING_ENTRANT, STANDING_ADMITTED);
	if (awaits_lanes(job, barrier) || awaits_observers(job, barrier))
		return false;
	if (barrier->purpose == BARRIER_ADMIT) {
		move_all(job, STANDING_ADMITTED, STANDING_MEMBER);
		kvi_directory_restart_rounds(&job->directory);
	}
	return true;
}

static void release(struct scheduler *job, uint32_t roles)
{
	struct barrier *barrier = barrier_of(job, roles);
	const struct client *first = NULL;
	bool admits = false;
	struct control_message message = {
		.type = CONTROL_BARRIER,
		.status = barrier->status,
		.barrier = {.roles = roles, .leader = INT32_MAX, .flags = barrier->flags}};

	memcpy(message.text, barrier->text, sizeof(message.text));
	list_for_each(struct client, client, &job->clients, node) {
		if (client->barrier.roles != roles)
			continue;
		first = first ? first : client;
		check_agreement(first, client, &message);
		if (client->worker >= 0 && client->worker < message.barrier.leader)
			message.barrier.leader = client->worker;
		admits |= client->barrier.purpose == BARRIER_ADMIT;
	}
	if (admits && message.status) { /* they would no longer agree on who is a member */
		kvi_job_fail(job, message.status, "%s", message.text);
		return;
	}
	if (roles == KVL_WORKERS) {
		bool goes_on = first && !message.status && !(barrier->flags & BARRIER_LAST);

		job->checkpoint_leader = goes_on && barrier_is_checkpoint(barrier->purpose)
						 ? message.barrier.leader
						 : -1;
		job->regathering = job->checkpoint_leader >= 0 && barrier->flags & BARRIER_BUSY;
		if (first && !goes_on && barrier_is_checkpoint(first->barrier.purpose))
			kvi_observers_note_result(job, &first->barrier, &message);
		if (!message.status && barrier->purpose == BARRIER_PLAIN &&
		    move_all(job, STANDING_CANDIDATE, STANDING_ENTRANT))
			message.barrier.flags |= BARRIER_AGAIN;
		kvi_barriers_number_members(job);
	}
	list_for_each(struct client, client, &job->clients, node) {
		if (client->barrier.roles == roles) {
			client->barrier.roles = 0;
			message.barrier.standing = (struct standing){job->members, client->place};
			kvi_client_send(job, client, &message);
		}
	}
	*barrier = (struct barrier){0};
}

static void release_if_full(struct scheduler *job, uint32_t roles)
{
	struct barrier *barrier = barrier_of(job, roles);

	if (barrier->arrived >= barrier->expected && (roles != KVL_WORKERS || admit(job, barrier)))
		release(job, roles);
}

static void recount(struct scheduler *job, uint32_t roles)
{
	struct barrier *barrier = barrier_of(job, roles);

	/* With no member left to call it, the workers' barrier lets the candidates in by itself. */
	if (!barrier->arrived &&
	    (roles != KVL_WORKERS || !job->options.max_workers || job->checkpoint_leader >= 0))
		return;
	barrier->expected = count_members(job, roles);
	release_if_full(job, roles);
}

static void enter(struct scheduler *job, struct client *client,
		  const struct control_message *message)
{
	uint32_t roles = message->barrier.roles;
	struct barrier *barrier = barrier_of(job, roles);
	bool is_outsider = client->standing == STANDING_OUTSIDER;

	if (is_outsider && job->checkpoint_leader < 0) /* or it has waited since that began */
		kvi_elastic_order(job, client, RANK_WAIT);
	if (is_outsider && message->barrier.purpose == BARRIER_PLAIN) {
		client->standing = STANDING_CANDIDATE;
		recount(job, roles);
		return;
	}
	client->barrier = message->barrier;
	if (barrier_is_checkpoint(client->barrier.purpose) &&
	    (job->checkpoint_leader < 0 || job->regathering))
		kvi_deadlock_note_change(job, client);
	if (!barrier->arrived)
		*barrier =
			(struct barrier){.purpose = message->barrier.purpose,
					 .stall = stall_begin(job->now, job->options.stall_warning),
					 .speaker = INT_MAX};

	bool had_members = barrier->has_members;

	barrier->flags |= message->barrier.flags & (BARRIER_LAST | BARRIER_BUSY);
	if ((message->status || message->text[0]) && client->worker < barrier->speaker) {
		barrier->speaker = client->worker;
		barrier->status = message->status;
		memcpy(barrier->text, message->text, sizeof(barrier->text));
	}
	barrier->has_members |= !client->join.observer;
	if (!barrier->arrived++ || is_outsider || client->join.observer || !had_members)
		recount(job, roles);
	else
		release_if_full(job, roles);
}

/* One in a checkpoint's call goes into a plain barrier that waits for it, and all hear of that. */
static bool waits_apart(struct scheduler *job, const struct client *observer, uint32_t purpose)
{
	const struct barrier *barrier = barrier_of(job, KVL_WORKERS);
	bool has_members = barrier->arrived && barrier->has_members;

	if (!barrier_is_checkpoint(purpose))
		return job->checkpoint_leader >= 0 ||
		       (has_members && barrier_is_checkpoint(barrier->purpose));
	if (job->checkpoint_leader >= 0) /* it is among the callers only if they all observe */
		return !job->workers[job->checkpoint_leader]->join.observer;
	if (has_members && barrier->purpose == BARRIER_PLAIN)
		return observer->standing == STANDING_OUTSIDER;
	return !kvi_observers_are_alone(job);
}

static void set_apart(struct scheduler *job, struct client *observer, struct control_barrier call)
{
	job->observers_apart += (unsigned)(call.roles != 0) - (observer->apart.roles != 0);
	observer->apart = call;
}

static void route_observer(struct scheduler *job, struct client *observer,
			   const struct control_message *message)
{
	uint32_t purpose = message->barrier.purpose;

	set_apart(job, observer, (struct control_barrier){0});
	if (barrier_is_checkpoint(purpose) &&
	    kvi_observer_give_result(job, observer, &message->barrier))
		return;
	if (waits_apart(job, observer, purpose))
		set_apart(job, observer, message->barrier);
	else
		enter(job, observer, message);
}

static void after_change(struct scheduler *job)
{
	thaw_unless_checkpointing(job);
	for (unsigned rank = 0; job->observers_apart && rank < job->max_workers; rank++) {
		struct client *worker = job_worker(job, rank);

		if (worker && worker->apart.roles)
			route_observer(job, worker,
				       &(struct control_message){.barrier = worker->apart});
	}
}

void kvi_barriers_recount(struct scheduler *job)
{
	for (uint32_t roles = KVL_WORKERS; roles <= ALL_ROLES; roles += KVL_WORKERS)
		recount(job, roles);
	after_change(job);
}

/* The first member of a checkpoint takes the workers' barrier from the observers that are in it. */
static void make_way(struct scheduler *job)
{
	const struct barrier *barrier = barrier_of(job, KVL_WORKERS);

	for (unsigned rank = 0;
	     barrier->arrived && !barrier->has_members && rank < job->max_workers; rank++) {
		struct client *worker = job_worker(job, rank);

		if (worker && worker->barrier.roles == KVL_WORKERS) {
			const struct control_barrier call = worker->barrier;

			kvi_barrier_withdraw(job, worker);
			set_apart(job, worker, call);
		}
	}
}

bool kvi_barrier_enter(struct scheduler *job, struct client *client,
		       const struct control_message *message)
{
	uint32_t roles = message->barrier.roles;
	bool observes = client->worker >= 0 && client->join.observer && roles == KVL_WORKERS;

	if (client->barrier.roles || client->apart.roles || client->left ||
	    !(client->standing == STANDING_OUTSIDER ? roles == KVL_WORKERS
						    : observes || belongs(job, client, roles)))
		return false;
	if (!observes && barrier_is_checkpoint(message->barrier.purpose))
		make_way(job);
	if (observes)
		route_observer(job, client, message);
	else
		enter(job, client, message);
	after_change(job);
	return true;
}

void kvi_barrier_withdraw(struct scheduler *job, struct client *client)
{
	if (client->barrier.roles && !--barrier_of(job, client->barrier.roles)->arrived)
		*barrier_of(job, client->barrier.roles) = (struct barrier){0};
	client->barrier.roles = 0;
	set_apart(job, client, (struct control_barrier){0});
}

/* "workers 0, 2 and the scheduler": those of a barrier that are in it, or that are not. */
static struct phrase nodes_text(struct scheduler *job, uint32_t roles, bool inside)
{
	struct phrase phrase = {""};

	for (enum kvl_role role = KVL_ROLE_WORKER; role <= KVL_ROLE_SCHEDULER; role++) {
		size_t count = max_u64(job->max_workers, job->server_count);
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
	kvi_job_log(job, LOG_WARN, "%s", message->text);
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
	for (unsigned rank = job->max_workers; rank-- > 0;)
		if (job_worker(job, rank) && belongs(job, job->workers[rank], roles) &&
		    job->workers[rank]->barrier.roles != roles)
			wait->missing = (int)rank;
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

	for (unsigned rank = job->max_workers; rank-- > 0;)
		if (job_worker(job, rank) && job->workers[rank]->barrier.roles == roles)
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

	if (message.stall.waiting >= job->max_workers || missing >= (int)job->max_workers)
		return false;
	if (missing >= 0 && job_worker(job, (unsigned)missing))
		kvi_text_append(message.text, sizeof(message.text), "; %s is %s",
				kvi_client_name(job->workers[missing]).text,
				job->workers[missing]->barrier.roles
					? "in a barrier"
					: "busy, or waiting on another key or range");
	report(job, job_worker(job, message.stall.waiting), &message);
	return true;
}
