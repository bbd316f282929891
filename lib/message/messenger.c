#include <stdio.h>

#include "message/state.h"

#define WINDOW_BUDGET (64 * MiB) /* for all of a node's peers */
#define MIN_WINDOW (256 * KiB)
#define MAX_WINDOW (4 * MiB)
enum { STREAMS_PER_PEER = 2 * 3 }; /* the program's and the system's, for each role of ours */

unsigned kvi_messenger_role_size(const struct messenger *messenger, enum kvl_role role)
{
	if (role == KVL_ROLE_WORKER)
		return messenger->control->assign.max_workers;
	return role == KVL_ROLE_SERVER ? messenger->control->assign.servers : 1;
}

/* Workers, then servers, then the scheduler. */
static size_t place_of(const struct messenger *messenger, enum kvl_role role, unsigned rank)
{
	for (enum kvl_role before = KVL_ROLE_WORKER; before < role; before++)
		rank += kvi_messenger_role_size(messenger, before);
	return rank;
}

static size_t channel_count(const struct messenger *messenger)
{
	return messenger->channels ? place_of(messenger, KVL_ROLE_SCHEDULER, 1) * STREAMS_PER_PEER
				   : 0;
}

struct message_channel *kvi_messenger_channel(struct messenger *messenger, enum kvl_role own_role,
					      enum kvl_role role, unsigned rank, bool system)
{
	struct message_channel **slot =
		&messenger->channels[place_of(messenger, role, rank) * STREAMS_PER_PEER +
				     2 * (own_role - KVL_ROLE_WORKER) + system];

	if (*slot || !(*slot = calloc(1, sizeof(**slot))))
		return *slot;

	struct message_channel *peer = *slot;

	*peer = (struct message_channel){
		.own_role = own_role, .role = role, .rank = rank, .system = system};
	if (role == KVL_ROLE_WORKER)
		peer->incarnation = messenger->incarnations[rank];
	list_init(&peer->unsent);
	list_init(&peer->unanswered);
	list_init(&peer->requests);
	list_init(&peer->turn_node);
	list_init(&peer->relay_queue);
	return peer;
}

struct phrase kvi_messenger_name(const struct messenger *messenger,
				 const struct message_channel *peer)
{
	const struct control_peer *known = peer->role == KVL_ROLE_WORKER
						   ? messenger->control->workers
						   : messenger->control->servers;
	struct phrase name = {"the scheduler"};

	if (peer->role == KVL_ROLE_SCHEDULER)
		return name;
	if (known &&
	    (peer->role == KVL_ROLE_SERVER ||
	     (peer->incarnation == 1 && (int)peer->rank < messenger->control->options->workers)))
		return kvi_node_name(peer->role, (int)peer->rank, &known[peer->rank].identity);
	snprintf(name.text, sizeof(name.text), "%s %u", kvi_role_name(peer->role), peer->rank);
	return name;
}

void kvi_messenger_break(struct messenger *messenger, int status)
{
	kvi_error_set("can't go on with its messages: %s", kvl_error());
	kvi_control_abort(messenger->control, status, kvl_error());
}

int kvi_messenger_open(struct control_client *control, const struct messenger_hooks *hooks,
		       void *owner, struct messenger **opened)
{
	struct messenger *messenger = *opened = calloc(1, sizeof(*messenger));

	if (!messenger)
		return kvi_fail_memory("messages");
	messenger->control = control;
	messenger->hooks = hooks;
	messenger->owner = owner;
	pthread_mutex_init(&messenger->transmit_lock, NULL);
	pthread_mutex_init(&messenger->lock, NULL);
	kvi_cond_init(&messenger->work);
	kvi_cond_init(&messenger->changed);
	kvi_slab_init(&messenger->calls, sizeof(struct call));
	kvi_slab_init(&messenger->outgoings, sizeof(struct outgoing));
	kvi_slab_init(&messenger->incomings, sizeof(struct incoming));
	list_init(&messenger->ready);
	list_init(&messenger->inbox);
	list_init(&messenger->turns);
	list_init(&messenger->deferred);
	list_init(&messenger->postponed);
	list_init(&messenger->finished);
	messenger->next_look = NEVER;

	size_t nodes = place_of(messenger, KVL_ROLE_SCHEDULER, 1);

	messenger->window = clamp_u64(WINDOW_BUDGET / nodes, MIN_WINDOW, MAX_WINDOW);
	messenger->channels = calloc(nodes * STREAMS_PER_PEER, sizeof(struct message_channel *));
	messenger->left = calloc(nodes, sizeof(bool));
	messenger->incarnations = calloc(control->assign.max_workers, sizeof(uint32_t));
	if (!messenger->channels || !messenger->left || !messenger->incarnations)
		return kvi_fail_memory("messages");
	for (unsigned rank = 0; rank < control->assign.max_workers; rank++) {
		messenger->left[rank] = (int)rank >= control->options->workers;
		messenger->incarnations[rank] = !messenger->left[rank];
	}
	return 0;
}

int kvi_messenger_start(struct messenger *messenger)
{
	/* A latecomer must know who is there before it can send. */
	pthread_mutex_lock(&messenger->lock);
	while (messenger->control->assign.late && !list_empty(&messenger->inbox))
		kvi_incoming_take_arrival(messenger);
	pthread_mutex_unlock(&messenger->lock);
	return kvi_thread_start(&messenger->thread, "kvl-messages", kvi_incoming_main, messenger);
}

/* A link's lock comes before ours, since it calls us with that held. */
void kvi_messenger_unlock(struct messenger *messenger)
{
	bool any = !list_empty(&messenger->ready);
	struct list ready;

	pthread_mutex_unlock(&messenger->lock);
	if (!any)
		return;
	pthread_mutex_lock(&messenger->transmit_lock);
	pthread_mutex_lock(&messenger->lock);
	list_move_all(&ready, &messenger->ready);
	pthread_mutex_unlock(&messenger->lock);
	list_drain(struct segment, segment, &ready, node)
		messenger->hooks->transmit(messenger->owner, segment->message->to->role, segment);
	pthread_mutex_unlock(&messenger->transmit_lock);
}

void kvi_messenger_call_out(struct messenger *messenger)
{
	messenger->busy = true;
	kvi_messenger_unlock(messenger);
}

void kvi_messenger_come_back(struct messenger *messenger)
{
	pthread_mutex_lock(&messenger->lock);
	messenger->busy = false;
	if (messenger->paused)
		pthread_cond_broadcast(&messenger->changed);
}

static void add_arrival(struct messenger *messenger, struct arrival *arrival)
{
	if (!arrival) {
		kvi_messenger_break(messenger, kvi_fail_memory("a message"));
		return;
	}
	pthread_mutex_lock(&messenger->lock);
	list_append(&messenger->inbox, &arrival->node);
	pthread_cond_signal(&messenger->work);
	pthread_mutex_unlock(&messenger->lock);
}

void kvi_messenger_deliver(struct messenger *messenger, enum kvl_role from, unsigned rank,
			   uint32_t incarnation, char *data, size_t bytes)
{
	struct arrival *arrival = malloc(sizeof(*arrival));

	if (arrival)
		*arrival = (struct arrival){.from = from,
					    .rank = rank,
					    .incarnation = incarnation,
					    .data = data,
					    .bytes = bytes};
	else
		free(data);
	add_arrival(messenger, arrival);
}

void kvi_messenger_relayed(struct messenger *messenger, const struct control_message *message)
{
	struct arrival *arrival = malloc(sizeof(*arrival) + sizeof(*message));

	if (arrival) {
		arrival->data = NULL;
		arrival->bytes = 0;
		arrival->control[0] = *message;
	}
	add_arrival(messenger, arrival);
}

void kvi_messenger_sent(struct messenger *messenger, struct segment *segment)
{
	pthread_mutex_lock(&messenger->lock);
	kvi_outgoing_segment_sent(messenger, segment);
	pthread_mutex_unlock(&messenger->lock);
}

/* Links drop the segments that they hold for it by themselves. */
void kvi_messenger_worker_left(struct messenger *messenger, unsigned rank)
{
	messenger->left[rank] = true;
	for (size_t stream = 0; stream < STREAMS_PER_PEER; stream++) {
		struct message_channel *peer =
			messenger->channels[(size_t)rank * STREAMS_PER_PEER + stream];

		if (!peer)
			continue;
		list_drain(struct segment, segment, &peer->relay_queue, node)
			kvi_outgoing_segment_sent(messenger, segment);
		kvi_error_set("%s left without replying", kvi_messenger_name(messenger, peer).text);
		list_drain(struct outgoing, request, &peer->unanswered, node)
			kvi_outgoing_answered(messenger, request, -ENOTCONN);
		list_drain(struct outgoing, request, &peer->unsent, node)
			kvi_outgoing_answered(messenger, request, -ENOTCONN);
		peer->replies_out = 0;
		kvi_incoming_offer_turn(messenger, peer);
	}
}

void kvi_messenger_worker_came(struct messenger *messenger, unsigned rank, uint32_t incarnation)
{
	if (incarnation <= messenger->incarnations[rank])
		return;
	messenger->left[rank] = false;
	messenger->incarnations[rank] = incarnation;
	for (size_t stream = 0; stream < STREAMS_PER_PEER; stream++) {
		struct message_channel **slot =
			&messenger->channels[(size_t)rank * STREAMS_PER_PEER + stream];
		struct message_channel *peer = *slot;

		if (!peer)
			continue;
		if (peer->arriving)
			kvi_incoming_free(messenger, peer->arriving);
		free(peer->relay_segment);
		peer->next_retired = messenger->retired;
		messenger->retired = peer;
		*slot = NULL;
	}
}

void kvi_messenger_end(struct messenger *messenger, const struct failure *failure)
{
	pthread_mutex_lock(&messenger->transmit_lock);
	pthread_mutex_lock(&messenger->lock);
	if (failure->status)
		messenger->end = *failure;
	else
		kvi_failure_set(&messenger->end, -ECANCELED,
				"the job has ended: every worker has left");
	list_init(&messenger->ready);
	for (size_t i = 0; i < channel_count(messenger); i++)
		if (messenger->channels[i])
			list_init(&messenger->channels[i]->relay_queue);
	pthread_cond_signal(&messenger->work);
	pthread_mutex_unlock(&messenger->lock);
	pthread_mutex_unlock(&messenger->transmit_lock);
}

static void offer_every_turn(struct messenger *messenger)
{
	for (size_t i = 0; i < channel_count(messenger); i++)
		if (messenger->channels[i])
			kvi_incoming_offer_turn(messenger, messenger->channels[i]);
}

int kvi_messenger_set_handler(struct messenger *messenger,
			      void (*handler)(void *, struct kvl_message *), void *context)
{
	int status = 0;

	pthread_mutex_lock(&messenger->lock);
	if (messenger->handler) {
		status = kvi_fail(-EEXIST, "this node has a message handler already");
	} else {
		messenger->handler = handler;
		messenger->handler_context = context;
		offer_every_turn(messenger);
	}
	pthread_mutex_unlock(&messenger->lock);
	return status;
}

void kvi_messenger_seal(struct messenger *messenger)
{
	pthread_mutex_lock(&messenger->lock);
	messenger->sealed = true;
	offer_every_turn(messenger);
	pthread_mutex_unlock(&messenger->lock);
}

void kvi_messenger_retry_system(struct messenger *messenger)
{
	pthread_mutex_lock(&messenger->lock);
	messenger->retries++;
	list_drain(struct incoming, request, &messenger->deferred, node) {
		list_append(&request->from->requests, &request->node);
		kvi_incoming_offer_turn(messenger, request->from);
	}
	pthread_mutex_unlock(&messenger->lock);
}

bool kvi_messenger_is_own_thread(const struct messenger *messenger)
{
	return pthread_equal(pthread_self(), messenger->thread.id);
}

bool kvi_messenger_is_busy(struct messenger *messenger)
{
	pthread_mutex_lock(&messenger->lock);

	bool is_busy = messenger->busy;

	pthread_mutex_unlock(&messenger->lock);
	return is_busy;
}

bool kvi_messenger_pause(struct messenger *messenger, uint64_t patience)
{
	uint64_t deadline = clock_now() + patience;
	bool is_free;

	pthread_mutex_lock(&messenger->lock);
	messenger->paused = true;
	while (!(is_free = !messenger->busy || kvi_messenger_is_own_thread(messenger)) &&
	       clock_now() < deadline)
		kvi_cond_wait_until(&messenger->changed, &messenger->lock, deadline);
	pthread_mutex_unlock(&messenger->lock);
	return is_free;
}

void kvi_messenger_resume(struct messenger *messenger)
{
	pthread_mutex_lock(&messenger->lock);
	messenger->paused = false;
	offer_every_turn(messenger);
	pthread_cond_signal(&messenger->work);
	pthread_mutex_unlock(&messenger->lock);
}

void kvi_messenger_stop(struct messenger *messenger)
{
	if (!messenger)
		return;
	pthread_mutex_lock(&messenger->lock);
	messenger->stopping = true;
	pthread_cond_signal(&messenger->work);
	pthread_mutex_unlock(&messenger->lock);
	kvi_thread_join(&messenger->thread);
}

void kvi_messenger_close(struct messenger *messenger)
{
	if (!messenger)
		return;
	list_drain(struct arrival, arrival, &messenger->inbox, node) {
		free(arrival->data);
		free(arrival);
	}
	kvi_outgoing_abandon_all(messenger);
	for (uint32_t i = 0; i < messenger->incomings.capacity; i++)
		if (slab_at(&messenger->incomings, i))
			kvi_incoming_free(messenger, slab_at(&messenger->incomings, i));
	for (uint32_t i = 0; i < messenger->calls.capacity; i++)
		if (slab_at(&messenger->calls, i))
			kvi_call_free(messenger, slab_at(&messenger->calls, i));
	for (size_t i = 0; i < channel_count(messenger); i++) {
		if (messenger->channels[i])
			free(messenger->channels[i]->relay_segment);
		free(messenger->channels[i]);
	}
	while (messenger->retired) {
		struct message_channel *next = messenger->retired->next_retired;

		free(messenger->retired);
		messenger->retired = next;
	}
	kvi_slab_destroy(&messenger->calls);
	kvi_slab_destroy(&messenger->outgoings);
	kvi_slab_destroy(&messenger->incomings);
	pthread_cond_destroy(&messenger->changed);
	pthread_cond_destroy(&messenger->work);
	pthread_mutex_destroy(&messenger->lock);
	pthread_mutex_destroy(&messenger->transmit_lock);
	free(messenger->channels);
	free(messenger->left);
	free(messenger->incarnations);
	free(messenger);
}
