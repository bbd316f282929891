/* Passes on pieces of messages. Their senders pace themselves, so little ever waits here. */
#include "cluster/job.h"

static struct client *client_at(const struct scheduler *job, uint32_t role, uint32_t rank)
{
	if (role == KVL_ROLE_WORKER)
		return rank < (unsigned)job->options.workers ? job->workers[rank] : NULL;
	if (role == KVL_ROLE_SERVER)
		return rank < job->server_count ? job->servers[rank] : NULL;
	return rank ? NULL : job->host;
}

static void tell_of_leaving(struct scheduler *job, struct client *client,
			    const struct client *worker)
{
	kvi_client_send(job, client,
			&(struct control_message){.type = CONTROL_GONE,
						  .item.id = (uint32_t)worker->worker});
}

bool kvi_relay_forward(struct scheduler *job, struct client *client,
		       const struct control_message *message)
{
	const struct control_relay *relay = &message->relay;
	struct client *to = client_at(job, relay->to_role, relay->to_rank);
	const struct client *from = client_at(job, relay->from_role, relay->from_rank);

	if (!from || from != client || !to)
		return false;
	for (int rank = 0; !client->relays && client->server < 0 && rank < job->options.workers;
	     rank++)
		if (job->workers[rank]->left)
			tell_of_leaving(job, client, job->workers[rank]);
	client->relays = true;
	if (!(relay->to_role == KVL_ROLE_WORKER && to->left))
		kvi_client_send(job, to, message);
	return true;
}

void kvi_relay_worker_left(struct scheduler *job, const struct client *worker)
{
	list_for_each(struct client, client, &job->clients, node)
		if (client->server >= 0 || (client->relays && !client->left))
			tell_of_leaving(job, client, worker);
}
