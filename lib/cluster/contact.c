/* Passes on what two workers need to make a link, and tells them who comes and goes. */
#include "cluster/job.h"

static void tell(struct scheduler *job, struct client *client, struct control_contact contact)
{
	kvi_client_send(job, client,
			&(struct control_message){.type = CONTROL_CONTACT, .contact = contact});
}

static uint32_t incarnation_at(const struct scheduler *job, unsigned rank)
{
	return job_worker(job, rank) ? job->incarnations[rank] : 0;
}

static void subscribe(struct scheduler *job, struct client *client)
{
	if (client->has_peers)
		return;
	client->has_peers = true;
	for (unsigned rank = 0; rank < job->max_workers; rank++)
		if (incarnation_at(job, rank) != 1)
			tell(job, client,
			     (struct control_contact){.step = CONTACT_STANDING,
						      .rank = rank,
						      .incarnation = incarnation_at(job, rank)});
	tell(job, client, (struct control_contact){.step = CONTACT_SUBSCRIBE});
}

void kvi_contact_announce(struct scheduler *job, unsigned rank, uint32_t incarnation)
{
	list_for_each(struct client, client, &job->clients, node)
		if (client->has_peers && !client->left)
			tell(job, client,
			     (struct control_contact){.step = CONTACT_STANDING,
						      .rank = rank,
						      .incarnation = incarnation});
}

/* What is sent to a worker that has gone is dropped: the sender is about to hear of it. */
bool kvi_contact_forward(struct scheduler *job, struct client *client,
			 const struct control_message *message)
{
	const struct control_contact *contact = &message->contact;
	struct client *to = job_worker(job, contact->rank);
	struct control_message passed = *message;

	subscribe(job, client);
	if (contact->step == CONTACT_SUBSCRIBE)
		return true;
	if (contact->step == CONTACT_STANDING || contact->rank >= job->max_workers || to == client)
		return false;
	if (!to || contact->incarnation != job->incarnations[contact->rank])
		return true;
	passed.contact.rank = (uint32_t)client->worker;
	passed.contact.incarnation = job->incarnations[client->worker];
	passed.contact.identity = client->join.identity;
	subscribe(job, to);
	kvi_client_send(job, to, &passed);
	return true;
}
