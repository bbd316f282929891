/*
 * Proves deadlocks among the workers, and fails the job with who waits where.
 *
 * A worker is paused while it waits for a checkpoint to begin: only a handler can start an op.
 * It says that it is stuck when its only thread waits, and takes that back before it sends again.
 * A probe asks the lanes about the requests that wait for such workers, and there is a deadlock if
 *
 *   - any request waits for a paused worker, since the checkpoint waits for that request; or
 *   - every request of a stuck worker, and every barrier of either kind, waits for one of them.
 *
 * A worker with ops on groups may be waiting for any other. Then all must be stuck, with no record
 * on its way between them.
 *
 * An echo from each stuck worker then shows that none had taken its word back meanwhile. One
 * from a paused worker shows that no handler of its is about to end the wait.
 */
#include "cluster/job.h"

/* Most checkpoints have begun by then. */
#define FIRST_PROBE_DELAY (100 * MILLISECOND)
#define PROBE_PERIOD (1 * SECOND)

static bool is_paused(const struct scheduler *job, const struct client *client)
{
	return client->barrier.roles && barrier_is_checkpoint(client->barrier.purpose) &&
	       (job->checkpoint_leader < 0 || job->regathering);
}

/* A barrier's release may have crossed with the report. */
static bool is_stuck(const struct client *client)
{
	return client->stuck.is_stuck && !client->stuck.in_barrier == !client->barrier.roles;
}

void kvi_deadlock_note_change(struct scheduler *job, struct client *client)
{
	struct deadlock *search = &job->deadlock;

	search->spoilt |= client->probed;
	search->due = min_u64(search->due, job->now + FIRST_PROBE_DELAY);
}

void kvi_deadlock_take_report(struct scheduler *job, struct client *client,
			      const struct control_message *message)
{
	client->stuck = message->stuck;
	kvi_text_copy(client->stuck_where, sizeof(client->stuck_where), message->text);
	kvi_deadlock_note_change(job, client);
}

static void probe(struct scheduler *job)
{
	struct deadlock *search = &job->deadlock;
	struct control_message message = {.type = CONTROL_PROBE};
	unsigned count = 0;

	*search = (struct deadlock){.due = NEVER, .number = search->number + 1, .culprit = -1};
	for (unsigned rank = 0; rank < job->max_workers; rank++) {
		struct client *worker = job_worker(job, rank);

		if (!worker)
			continue;
		worker->probed = is_paused(job, worker) || is_stuck(worker);
		count += worker->probed;
		if (is_paused(job, worker))
			rank_set_add(&message.probe.paused, rank);
		else if (worker->probed)
			rank_set_add(&message.probe.stuck, rank);
	}
	if (!count)
		return;
	message.probe.number = search->number;
	message.probe.is_everyone = count == job->workers_present && !job->options.max_workers;
	search->answers_due = job->server_count;
	search->due = job->now + PROBE_PERIOD;
	for (unsigned rank = 0; rank < job->server_count; rank++)
		kvi_client_send(job, job->servers[rank], &message);
}

uint64_t kvi_deadlock_watch(struct scheduler *job)
{
	struct deadlock *search = &job->deadlock;

	/* A busy server isn't sent probe after probe, but a worker that was lost gives no echo. */
	if (search->answers_due || job->options.store) /* whose clients never wait for each other */
		return NEVER;
	if (job->now >= search->due)
		probe(job);
	return search->due;
}

static bool is_probed(const struct scheduler *job, unsigned rank)
{
	return job_worker(job, rank) && job->workers[rank]->probed;
}

static bool barrier_awaits_one(struct scheduler *job, uint32_t roles)
{
	for (unsigned rank = 0; rank < job->max_workers; rank++)
		if (is_probed(job, rank) && kvi_barrier_awaits(job, roles, job->workers[rank]))
			return true;
	return false;
}

static bool groups_may_move(const struct scheduler *job)
{
	bool in_groups = false, all_stuck = true;
	uint64_t balance = 0;

	for (unsigned rank = 0; rank < job->max_workers; rank++) {
		const struct client *worker = job_worker(job, rank);

		if (worker && worker->probed && is_stuck(worker)) {
			in_groups |= worker->stuck.in_groups != 0;
			balance += worker->stuck.balance;
		} else if (worker) {
			all_stuck = false;
		}
	}
	return in_groups && (!all_stuck || balance);
}

static bool all_wait_for_each_other(struct scheduler *job)
{
	uint64_t requests = 0;
	unsigned barriers = 0, count = 0;

	for (unsigned rank = 0; rank < job->max_workers; rank++) {
		if (!is_probed(job, rank))
			continue;

		const struct client *worker = job->workers[rank];

		if (!is_paused(job, worker) && !is_stuck(worker))
			return false;
		count++;
		requests += is_paused(job, worker) ? 0 : worker->stuck.requests;
		barriers |= 1U << worker->barrier.roles / KVL_WORKERS;
	}
	for (uint32_t roles = KVL_WORKERS; roles <= ALL_ROLES; roles += KVL_WORKERS)
		if (barriers >> roles / KVL_WORKERS & 1 && !barrier_awaits_one(job, roles))
			return false;
	return count && !job->deadlock.spoilt && requests == job->deadlock.parked &&
	       !groups_may_move(job);
}

static const char *whereabouts(const struct scheduler *job, const struct client *worker)
{
	if (is_paused(job, worker))
		return worker->barrier.purpose == BARRIER_SAVE ? "kvl_save" : "kvl_restore";
	return worker->barrier.roles ? "a barrier" : worker->stuck_where;
}

/* "worker 0 waits in a barrier; workers 1-3 wait in a push of key "w"" */
static void fail_with_all(struct scheduler *job)
{
	char text[REASON_MAX] = "";

	for (unsigned first = 0; first < job->max_workers && strlen(text) + 1 < sizeof(text);
	     first++) {
		if (!is_probed(job, first))
			continue;

		const char *where = whereabouts(job, job->workers[first]);
		unsigned count = 0;

		for (unsigned rank = 0; rank < job->max_workers; rank++) {
			job->marks[rank] = is_probed(job, rank) &&
					   strcmp(whereabouts(job, job->workers[rank]), where) == 0;
			count += job->marks[rank];
			if (job->marks[rank])
				job->workers[rank]->probed = false;
		}
		kvi_text_append(text, sizeof(text), "%s %s in %s; ",
				kvi_ranks_text("worker", job->marks, job->max_workers).text,
				count == 1 ? "waits" : "wait", where);
	}
	kvi_job_fail(job, -EDEADLK, "deadlock: %s%s", text,
		     job->deadlock.example[0]
			     ? job->deadlock.example
			     : "they need the same barriers and collectives, in one order");
}

/* The paused worker that a request waits for, or NULL. */
static struct client *paused_culprit(struct scheduler *job)
{
	const struct deadlock *search = &job->deadlock;
	struct client *paused = search->culprit < 0 ? NULL : job_worker(job, search->culprit);

	return paused && paused->probed && !search->spoilt && is_paused(job, paused) ? paused
										     : NULL;
}

static void judge(struct scheduler *job)
{
	struct deadlock *search = &job->deadlock;
	struct client *paused = paused_culprit(job);

	if (paused) {
		kvi_client_send(job, paused,
				&(struct control_message){.type = CONTROL_ECHO,
							  .item = {search->number, 1}});
		return;
	}
	if (!all_wait_for_each_other(job))
		return;
	for (unsigned rank = 0; rank < job->max_workers; rank++) {
		if (!is_probed(job, rank))
			continue;
		search->echoes_due++;
		kvi_client_send(
			job, job->workers[rank],
			&(struct control_message){.type = CONTROL_ECHO, .item.id = search->number});
	}
}

bool kvi_deadlock_take_findings(struct scheduler *job, const struct control_message *message)
{
	struct deadlock *search = &job->deadlock;
	const struct control_findings *findings = &message->findings;

	if (!search->answers_due || findings->number != search->number)
		return false;
	search->parked += findings->parked;
	if (search->culprit < 0 && (findings->paused >= 0 || !search->example[0])) {
		search->culprit = findings->paused;
		memcpy(search->example, message->text, sizeof(search->example));
	}
	if (!--search->answers_due)
		judge(job);
	return true;
}

void kvi_deadlock_take_echo(struct scheduler *job, struct control_item echo)
{
	struct deadlock *search = &job->deadlock;
	const struct client *paused = paused_culprit(job);

	if (echo.id != search->number)
		return;
	if (echo.round && paused)
		kvi_job_fail(job, -EDEADLK,
			     "deadlock: %s; but %s is in %s, which waits for the others' pending "
			     "ops. Every member must make the same pushes before a checkpoint",
			     search->example, kvi_client_name(paused).text,
			     whereabouts(job, paused));
	else if (!echo.round && search->echoes_due && !--search->echoes_due &&
		 all_wait_for_each_other(job))
		fail_with_all(job);
}
