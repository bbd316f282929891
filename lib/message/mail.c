#include <stdio.h>

#include "message/post.h"

#define WINDOW_BUDGET (64 * MiB) /* for all of a node's peers */
#define MIN_WINDOW (256 * KiB)
#define MAX_WINDOW (4 * MiB)
enum { STREAMS_PER_PEER = 2 * 3 }; /* the program's and the system's, for each role of ours */

unsigned kvi_mail_role_size(const struct mail *mail, enum kvl_role role)
{
	if (role == KVL_ROLE_WORKER)
		return mail->control->assign.max_workers;
	return role == KVL_ROLE_SERVER ? mail->control->assign.servers : 1;
}

/* Workers, then servers, then the scheduler. */
static size_t place_of(const struct mail *mail, enum kvl_role role, unsigned rank)
{
	for (enum kvl_role before = KVL_ROLE_WORKER; before < role; before++)
		rank += kvi_mail_role_size(mail, before);
	return rank;
}

static size_t correspondent_count(const struct mail *mail)
{
	return mail->correspondents ? place_of(mail, KVL_ROLE_SCHEDULER, 1) * STREAMS_PER_PEER : 0;
}

struct correspondent *kvi_mail_correspondent(struct mail *mail, enum kvl_role own_role,
					     enum kvl_role role, unsigned rank, bool system)
{
	struct correspondent **slot =
		&mail->correspondents[place_of(mail, role, rank) * STREAMS_PER_PEER +
				      2 * (own_role - KVL_ROLE_WORKER) + system];

	if (*slot || !(*slot = calloc(1, sizeof(**slot))))
		return *slot;

	struct correspondent *peer = *slot;

	*peer = (struct correspondent){
		.own_role = own_role, .role = role, .rank = rank, .system = system};
	if (role == KVL_ROLE_WORKER)
		peer->incarnation = mail->incarnations[rank];
	list_init(&peer->unsent);
	list_init(&peer->unanswered);
	list_init(&peer->requests);
	list_init(&peer->turn_node);
	list_init(&peer->relay_queue);
	return peer;
}

struct phrase kvi_mail_name(const struct mail *mail, const struct correspondent *peer)
{
	const struct control_peer *known =
		peer->role == KVL_ROLE_WORKER ? mail->control->workers : mail->control->servers;
	struct phrase name = {"the scheduler"};

	if (peer->role == KVL_ROLE_SCHEDULER)
		return name;
	if (known &&
	    (peer->role == KVL_ROLE_SERVER ||
	     (peer->incarnation == 1 && (int)peer->rank < mail->control->options->workers)))
		return kvi_node_name(peer->role, (int)peer->rank, &known[peer->rank].identity);
	snprintf(name.text, sizeof(name.text), "%s %u", kvi_role_name(peer->role), peer->rank);
	return name;
}

void kvi_mail_break(struct mail *mail, int status)
{
	kvi_error_set("can't go on with its messages: %s", kvl_error());
	kvi_control_abort(mail->control, status, kvl_error());
}

int kvi_mail_open(struct control_client *control, const struct mail_hooks *hooks, void *owner,
		  struct mail **opened)
{
	struct mail *mail = *opened = calloc(1, sizeof(*mail));

	if (!mail)
		return kvi_fail_memory("messages");
	mail->control = control;
	mail->hooks = hooks;
	mail->owner = owner;
	pthread_mutex_init(&mail->carry_lock, NULL);
	pthread_mutex_init(&mail->lock, NULL);
	kvi_cond_init(&mail->work);
	kvi_cond_init(&mail->changed);
	kvi_slab_init(&mail->calls, sizeof(struct call));
	kvi_slab_init(&mail->outgoings, sizeof(struct outgoing));
	kvi_slab_init(&mail->incomings, sizeof(struct incoming));
	list_init(&mail->ready);
	list_init(&mail->inbox);
	list_init(&mail->turns);
	list_init(&mail->deferred);
	list_init(&mail->postponed);
	list_init(&mail->finished);
	mail->next_look = NEVER;

	size_t nodes = place_of(mail, KVL_ROLE_SCHEDULER, 1);

	mail->window = clamp_u64(WINDOW_BUDGET / nodes, MIN_WINDOW, MAX_WINDOW);
	mail->correspondents = calloc(nodes * STREAMS_PER_PEER, sizeof(struct correspondent *));
	mail->left = calloc(nodes, sizeof(bool));
	mail->incarnations = calloc(control->assign.max_workers, sizeof(uint32_t));
	if (!mail->correspondents || !mail->left || !mail->incarnations)
		return kvi_fail_memory("messages");
	for (unsigned rank = 0; rank < control->assign.max_workers; rank++) {
		mail->left[rank] = (int)rank >= control->options->workers;
		mail->incarnations[rank] = !mail->left[rank];
	}
	return 0;
}

int kvi_mail_start(struct mail *mail)
{
	/* A latecomer must know who is there before it can send. */
	pthread_mutex_lock(&mail->lock);
	while (mail->control->assign.late && !list_empty(&mail->inbox))
		kvi_incoming_take_arrival(mail);
	pthread_mutex_unlock(&mail->lock);
	return kvi_thread_start(&mail->thread, "kvl-messages", kvi_incoming_main, mail);
}

/* A link's lock comes before ours, since it calls us with that held. */
void kvi_mail_unlock(struct mail *mail)
{
	bool any = !list_empty(&mail->ready);
	struct list ready;

	pthread_mutex_unlock(&mail->lock);
	if (!any)
		return;
	pthread_mutex_lock(&mail->carry_lock);
	pthread_mutex_lock(&mail->lock);
	list_move_all(&ready, &mail->ready);
	pthread_mutex_unlock(&mail->lock);
	list_drain(struct segment, segment, &ready, node)
		mail->hooks->carry(mail->owner, segment->message->to->role, segment);
	pthread_mutex_unlock(&mail->carry_lock);
}

void kvi_mail_call_out(struct mail *mail)
{
	mail->busy = true;
	kvi_mail_unlock(mail);
}

void kvi_mail_come_back(struct mail *mail)
{
	pthread_mutex_lock(&mail->lock);
	mail->busy = false;
	if (mail->paused)
		pthread_cond_broadcast(&mail->changed);
}

static void add_arrival(struct mail *mail, struct arrival *arrival)
{
	if (!arrival) {
		kvi_mail_break(mail, kvi_fail_memory("a message"));
		return;
	}
	pthread_mutex_lock(&mail->lock);
	list_append(&mail->inbox, &arrival->node);
	pthread_cond_signal(&mail->work);
	pthread_mutex_unlock(&mail->lock);
}

void kvi_mail_deliver(struct mail *mail, enum kvl_role from, unsigned rank, uint32_t incarnation,
		      char *data, size_t bytes)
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
	add_arrival(mail, arrival);
}

void kvi_mail_relayed(struct mail *mail, const struct control_message *message)
{
	struct arrival *arrival = malloc(sizeof(*arrival) + sizeof(*message));

	if (arrival) {
		arrival->data = NULL;
		arrival->bytes = 0;
		arrival->control[0] = *message;
	}
	add_arrival(mail, arrival);
}

void kvi_mail_sent(struct mail *mail, struct segment *segment)
{
	pthread_mutex_lock(&mail->lock);
	kvi_outgoing_segment_sent(mail, segment);
	pthread_mutex_unlock(&mail->lock);
}

/* Links drop the segments that they hold for it by themselves. */
void kvi_mail_worker_left(struct mail *mail, unsigned rank)
{
	mail->left[rank] = true;
	for (size_t stream = 0; stream < STREAMS_PER_PEER; stream++) {
		struct correspondent *peer =
			mail->correspondents[(size_t)rank * STREAMS_PER_PEER + stream];

		if (!peer)
			continue;
		list_drain(struct segment, segment, &peer->relay_queue, node)
			kvi_outgoing_segment_sent(mail, segment);
		kvi_error_set("%s left without replying", kvi_mail_name(mail, peer).text);
		list_drain(struct outgoing, request, &peer->unanswered, node)
			kvi_outgoing_answered(mail, request, -ENOTCONN);
		list_drain(struct outgoing, request, &peer->unsent, node)
			kvi_outgoing_answered(mail, request, -ENOTCONN);
		peer->replies_out = 0;
		kvi_incoming_offer_turn(mail, peer);
	}
}

void kvi_mail_worker_came(struct mail *mail, unsigned rank, uint32_t incarnation)
{
	if (incarnation <= mail->incarnations[rank])
		return;
	mail->left[rank] = false;
	mail->incarnations[rank] = incarnation;
	for (size_t stream = 0; stream < STREAMS_PER_PEER; stream++) {
		struct correspondent **slot =
			&mail->correspondents[(size_t)rank * STREAMS_PER_PEER + stream];
		struct correspondent *peer = *slot;

		if (!peer)
			continue;
		if (peer->arriving)
			kvi_incoming_free(mail, peer->arriving);
		free(peer->relay_segment);
		peer->next_retired = mail->retired;
		mail->retired = peer;
		*slot = NULL;
	}
}

void kvi_mail_end(struct mail *mail, const struct failure *failure)
{
	pthread_mutex_lock(&mail->carry_lock);
	pthread_mutex_lock(&mail->lock);
	if (failure->status)
		mail->end = *failure;
	else
		kvi_failure_set(&mail->end, -ECANCELED, "the job has ended: every worker has left");
	list_init(&mail->ready);
	for (size_t i = 0; i < correspondent_count(mail); i++)
		if (mail->correspondents[i])
			list_init(&mail->correspondents[i]->relay_queue);
	pthread_cond_signal(&mail->work);
	pthread_mutex_unlock(&mail->lock);
	pthread_mutex_unlock(&mail->carry_lock);
}

static void offer_every_turn(struct mail *mail)
{
	for (size_t i = 0; i < correspondent_count(mail); i++)
		if (mail->correspondents[i])
			kvi_incoming_offer_turn(mail, mail->correspondents[i]);
}

int kvi_mail_set_handler(struct mail *mail, void (*handler)(void *, struct kvl_message *),
			 void *context)
{
	int status = 0;

	pthread_mutex_lock(&mail->lock);
	if (mail->handler) {
		status = kvi_fail(-EEXIST, "this node has a message handler already");
	} else {
		mail->handler = handler;
		mail->handler_context = context;
		offer_every_turn(mail);
	}
	pthread_mutex_unlock(&mail->lock);
	return status;
}

void kvi_mail_seal(struct mail *mail)
{
	pthread_mutex_lock(&mail->lock);
	mail->sealed = true;
	offer_every_turn(mail);
	pthread_mutex_unlock(&mail->lock);
}

void kvi_mail_retry_system(struct mail *mail)
{
	pthread_mutex_lock(&mail->lock);
	mail->retries++;
	list_drain(struct incoming, request, &mail->deferred, node) {
		list_append(&request->from->requests, &request->node);
		kvi_incoming_offer_turn(mail, request->from);
	}
	pthread_mutex_unlock(&mail->lock);
}

bool kvi_mail_is_own_thread(const struct mail *mail)
{
	return pthread_equal(pthread_self(), mail->thread.id);
}

bool kvi_mail_is_busy(struct mail *mail)
{
	pthread_mutex_lock(&mail->lock);

	bool is_busy = mail->busy;

	pthread_mutex_unlock(&mail->lock);
	return is_busy;
}

bool kvi_mail_pause(struct mail *mail, uint64_t patience)
{
	uint64_t deadline = clock_now() + patience;
	bool is_free;

	pthread_mutex_lock(&mail->lock);
	mail->paused = true;
	while (!(is_free = !mail->busy || kvi_mail_is_own_thread(mail)) && clock_now() < deadline)
		kvi_cond_wait_until(&mail->changed, &mail->lock, deadline);
	pthread_mutex_unlock(&mail->lock);
	return is_free;
}

void kvi_mail_resume(struct mail *mail)
{
	pthread_mutex_lock(&mail->lock);
	mail->paused = false;
	offer_every_turn(mail);
	pthread_cond_signal(&mail->work);
	pthread_mutex_unlock(&mail->lock);
}

void kvi_mail_stop(struct mail *mail)
{
	if (!mail)
		return;
	pthread_mutex_lock(&mail->lock);
	mail->stopping = true;
	pthread_cond_signal(&mail->work);
	pthread_mutex_unlock(&mail->lock);
	kvi_thread_join(&mail->thread);
}

void kvi_mail_close(struct mail *mail)
{
	if (!mail)
		return;
	list_drain(struct arrival, arrival, &mail->inbox, node) {
		free(arrival->data);
		free(arrival);
	}
	kvi_outgoing_abandon_all(mail);
	for (uint32_t i = 0; i < mail->incomings.capacity; i++)
		if (slab_at(&mail->incomings, i))
			kvi_incoming_free(mail, slab_at(&mail->incomings, i));
	for (uint32_t i = 0; i < mail->calls.capacity; i++)
		if (slab_at(&mail->calls, i))
			kvi_call_free(mail, slab_at(&mail->calls, i));
	for (size_t i = 0; i < correspondent_count(mail); i++) {
		if (mail->correspondents[i])
			free(mail->correspondents[i]->relay_segment);
		free(mail->correspondents[i]);
	}
	while (mail->retired) {
		struct correspondent *next = mail->retired->next_retired;

		free(mail->retired);
		mail->retired = next;
	}
	kvi_slab_destroy(&mail->calls);
	kvi_slab_destroy(&mail->outgoings);
	kvi_slab_destroy(&mail->incomings);
	pthread_cond_destroy(&mail->changed);
	pthread_cond_destroy(&mail->work);
	pthread_mutex_destroy(&mail->lock);
	pthread_mutex_destroy(&mail->carry_lock);
	free(mail->correspondents);
	free(mail->left);
	free(mail->incarnations);
	free(mail);
}
