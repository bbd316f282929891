/*
 * Checkpoints go on without the observers.
 *
 * One that writes holds a lease, which a checkpoint recalls: its library then finishes the writes
 * that it has begun, whatever its program is doing. An idle lease comes back unasked, so one that
 * only reads, or hasn't written of late, is never asked anything.
 *
 * An observer may call kvl_save or kvl_restore all the same, as every worker of a script does. Its
 * nth call on a folder waits apart for the members' nth, and gets their result. An observer in a
 * plain barrier waits apart too, for as long as a checkpoint has the workers' barrier.
 */
#include "base/array.h"
#include "cluster/job.h"

static void send_lease(struct scheduler *job, struct client *client, enum lease lease)
{
	client->lease = lease;
	kvi_client_send(
		job, client,
		&(struct control_message){.type = CONTROL_LEASE, .item.id = lease == LEASE_HELD});
}

bool kvi_observer_lease(struct scheduler *job, struct client *client, bool wanted)
{
	bool has_one = client->lease == LEASE_HELD || client->lease == LEASE_RECALLED;

	if (!client->join.observer || (wanted ? client->lease != LEASE_NONE : !has_one))
		return false;
	if (client->lease == LEASE_HELD)
		kvi_job_log(job, LOG_DEBUG, "%s gave back its idle lease",
			    kvi_client_name(client).text);
	client->lease = wanted ? LEASE_WANTED : LEASE_NONE;
	if (!wanted)
		kvi_barriers_recount(job);
	else if (!job->frozen)
		send_lease(job, client, LEASE_HELD);
	return true;
}

bool kvi_observers_recall_leases(struct scheduler *job)
{
	bool any_out = false;

	for (unsigned rank = 0; rank < job->max_workers; rank++) {
		struct client *worker = job_worker(job, rank);

		if (worker && worker->lease == LEASE_HELD)
			send_lease(job, worker, LEASE_RECALLED);
		any_out |= worker && worker->lease == LEASE_RECALLED;
	}
	return any_out;
}

void kvi_observers_grant_leases(struct scheduler *job)
{
	for (unsigned rank = 0; rank < job->max_workers; rank++)
		if (job_worker(job, rank) && job->workers[rank]->lease == LEASE_WANTED)
			send_lease(job, job->workers[rank], LEASE_HELD);
}

bool kvi_observers_are_alone(const struct scheduler *job)
{
	for (unsigned rank = 0; rank < job->max_workers; rank++)
		if (job_worker(job, rank) && !job->workers[rank]->join.observer)
			return false;
	return true;
}

static size_t *next_result(struct client *client, uint32_t purpose)
{
	return purpose == BARRIER_SAVE ? &client->next_save : &client->next_restore;
}

void kvi_observers_note_result(struct scheduler *job, const struct control_barrier *call,
			       const struct control_message *release)
{
	bool wanted = job->options.max_workers;

	list_for_each(struct client, client, &job->clients, node)
		wanted |= client->join.observer && !client->left;
	if (!wanted || job->options.store) /* whose clients can't ask */
		return;
	if (!array_reserve(job->results, job->result_capacity, job->result_count + 1)) {
		kvi_job_blame(job, NULL, -ENOMEM, "the scheduler is out of memory");
		return;
	}
	job->results[job->result_count++] =
		(struct checkpoint_result){call->terms, call->purpose, release->status,
					   release->status ? strdup(release->text) : NULL};
	list_for_each(struct client, client, &job->clients, node)
		if (client->barrier.roles == KVL_WORKERS)
			*next_result(client, call->purpose) = job->result_count;
}

bool kvi_observer_give_result(struct scheduler *job, struct client *client,
			      const struct control_barrier *call)
{
	for (size_t at = *next_result(client, call->purpose); at < job->result_count; at++) {
		const struct checkpoint_result *result = &job->results[at];

		if (result->purpose != call->purpose || result->terms != call->terms)
			continue;

		struct control_message release = {
			.type = CONTROL_BARRIER,
			.status = result->status,
			.barrier = {.roles = KVL_WORKERS, .leader = -1, .flags = BARRIER_LAST},
		};

		kvi_text_copy(release.text, sizeof(release.text), result->text ? result->text : "");
		kvi_client_send(job, client, &release);
		*next_result(client, call->purpose) = at + 1;
		return true;
	}
	return false;
}

void kvi_observers_free_results(struct scheduler *job)
{
	while (job->result_count)
		free(job->results[--job->result_count].text);
	free(job->results);
}
