/*
 * What makes an elastic job a store, which no client can end or hold up.
 *
 * Its only first worker is the founder, in the scheduler's process. That never leaves while the
 * store serves, and alone saves and restores. Every client is a latecomer and an observer, so
 * nothing waits for one, and it may come and go during a save. Whatever would be a verdict on the
 * job is one on the client, which is dropped.
 */
#include <stdio.h>

#include "cluster/job.h"

static unsigned count_present(const struct scheduler *job, const struct list *clients)
{
	unsigned count = 0;

	list_for_each(struct client, client, clients, node)
		count += client_visits_store(job, client) && !client->left;
	return count;
}

int kvi_job_store_check(const struct scheduler *job, const struct client *client)
{
	const struct control_join *join = &client->join;

	if (!job->options.store)
		return join->workers ? 0
				     : kvi_fail(-EINVAL, "it is a job's, and no store's: give the "
							 "address that kvlane store prints");
	if (join->workers)
		return kvi_fail(-EINVAL,
				"it is a store's, and no job's: reach it with kvl_connect, "
				"kvlane.connect or kvlane store --join");
	if (!client_visits_store(job, client))
		return 0;
	if (!join->observer || join->also_server || join->rank >= 0)
		return kvi_fail(-EPROTO, "its request to join has impossible fields");
	if (job->store == STORE_STOPPING || job->phase == PHASE_ENDED)
		return kvi_fail(-ECANCELED, "the store is stopping");
	/* Otherwise it waits only until the lanes have forgotten one that has gone. */
	if (count_present(job, &job->clients) + count_present(job, &job->latecomers) >=
	    job->max_workers - 1)
		return kvi_fail(-ENOSPC,
				"the store has all of its %u clients already (--max-clients)",
				job->max_workers - 1);
	return 0;
}

bool kvi_job_store_takes(const struct control_message *message)
{
	switch (message->type) {
	case CONTROL_RELAY:
	case CONTROL_CONTACT:
	case CONTROL_BARRIER:
	case CONTROL_DECLARE:
	case CONTROL_DROP_KEY:
	case CONTROL_LEASE:
		return false;
	case CONTROL_SUSPECT:
		return message->suspect.role == KVL_ROLE_SERVER;
	default:
		return true;
	}
}

static void dismiss(struct scheduler *job, struct list *clients)
{
	struct control_message farewell = {.type = CONTROL_FAIL, .status = -ECANCELED};

	snprintf(farewell.text, sizeof(farewell.text), "the store (host %s, pid %u) was stopped",
		 job->identity.host, job->identity.pid);
	list_for_each(struct client, client, clients, node)
		if (client_visits_store(job, client) && !client->left)
			kvi_elastic_dismiss(job, client, &farewell);
}

bool kvi_job_store_order(struct scheduler *job, const struct client *server, uint32_t order)
{
	if (!job->options.store || order > STORE_ORDER_RESUME ||
	    (order != STORE_ORDER_STOP && server != job->host))
		return false;
	if (order == STORE_ORDER_STOP && job->store != STORE_STOPPING) {
		job->store = STORE_STOPPING;
		dismiss(job, &job->latecomers);
		dismiss(job, &job->clients);
		kvi_job_announce(job, &job->stop_due);
	} else if (order != STORE_ORDER_STOP &&
		   job->store == (order == STORE_ORDER_OPEN ? STORE_STARTING : STORE_STOPPING)) {
		job->store = STORE_SERVING;
	}
	return true;
}
