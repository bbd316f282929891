/* Passes on pieces of messages. Their senders pace themselves, so little ever waits here. */
#include "cluster/job.h"

static struct client *client_at(const struct scheduler *job, uint32_t role, uint32_t rank)
{
	if (role == KVL_ROLE_WORKER)
		return rank < job->max_workers ? job->workers[rank] : NULL;
	if (role == KVL_ROLE_SERVER)
		return rank < job->server_count ? job->servers[rank] : NULL;
	return rank ? NULL : job->host;
}

void kvi_relay_tell(struct scheduler *job, struct client *client, unsigned rank,
		    uint32_t incarnation)
{
	kvi_client_send(job, client,
			&(struct control_message){.type = CONTROL_INCARNATION,
						  .item = {rank, incarnation}});
}

void kvi_relay_announce(struct scheduler *job, unsigned rank, uint32_t incarnation)
{
	list_for_each(struct client, client, &job->clients, node)
		if (client->server >= 0 || (client->relays && !client->left))
			kvi_relay_tell(job, client, rank, incarnation);
}

/* What is sent to a worker that has gone is dropped: the sender is about to hear of it. */
static bool forward_to_worker(struct scheduler *job, const struct control_message *message)
{
	const struct control_relay *relay = &message->relay;
	struct client *to = job_worker(job, relay->to_rank);

	if (to && relay->to_incarnation == job->incarnations[relay->to_rank])
		kvi_client_send(job, to, message);
	return relay->to_rank < job->max_workers;
}

bool kvi_relay_forward(struct scheduler *job, struct client *client,
		       const struct control_message *message)
{
	const struct control_relay *relay = &message->relay;
	struct client *to = client_at(job, relay->to_role, relay->to_rank);
	const struct client *from = client_at(job, relay->from_role, relay->from_rank);

	if (!from || from != client)
		return false;
	for (unsigned rank = 0; !client->relays && client->server < 0 && rank < job->max_workers;
	     rank++)
		if (!job_worker(job, rank))
			kvi_relay_tell(job, client, rank, 0);
	client->relays = true;
	if (relay->to_role == KVL_ROLE_WORKER)
		return forward_to_worker(job, message);
	if (to)
		kvi_client_send(job, to, message);
	return to;
}
