/* The message thread. It holds the lock except while the program's code runs. */
#include <stdio.h>

#include "message/post.h"

void kvi_incoming_free(struct mail *mail, struct incoming *message)
{
	kvi_contents_release(message->contents);
	message->handed_out = false;
	slab_give(&mail->incomings, message);
}

static void return_credit(struct mail *mail, struct correspondent *peer)
{
	const struct letter credit = {.type = LETTER_CREDIT,
				      .request_credit = peer->requests_owed,
				      .reply_credit = peer->replies_owed};

	if (max_u64(peer->requests_owed, peer->replies_owed) < mail->window / 2)
		return;
	peer->requests_owed = peer->replies_owed = 0;
	if (kvi_outgoing_post(mail, peer, &credit, NULL, NULL))
		kvi_mail_break(mail, -ENOMEM);
}

static bool is_paused(const struct mail *mail)
{
	return mail->paused && !mail->end.status;
}

static bool can_handle(const struct mail *mail, const struct correspondent *peer)
{
	return !list_empty(&peer->requests) && peer->replies_out < mail->window &&
	       (peer->system || (!is_paused(mail) && (mail->handler || mail->sealed)));
}

void kvi_incoming_offer_turn(struct mail *mail, struct correspondent *peer)
{
	if (!list_empty(&peer->turn_node) || !can_handle(mail, peer))
		return;
	list_append(&mail->turns, &peer->turn_node);
	pthread_cond_signal(&mail->work);
}

static int take_credit(struct mail *mail, struct correspondent *peer, const struct letter *letter)
{
	if (letter->request_credit > peer->requests_out || letter->reply_credit > peer->replies_out)
		return kvi_fail(-EPROTO, "it returned credit that it didn't have");
	peer->requests_out -= letter->request_credit;
	peer->replies_out -= letter->reply_credit;
	kvi_outgoing_release(mail, peer);
	kvi_incoming_offer_turn(mail, peer);
	return 0;
}

static uint64_t parts_bytes(const struct incoming *message)
{
	uint64_t bytes = 0;

	for (uint32_t i = 0; i < message->letter.part_count; i++)
		bytes += message->contents->parts[i].bytes;
	return bytes;
}

/* 0 if the reply is a good one. */
static int reply_status(const struct mail *mail, const struct incoming *reply)
{
	char reason[ERROR_MAX] = "";

	if (reply->too_big)
		return kvi_fail(-ENOMEM,
				"this node has no memory for the reply of %s from %s; ask for less "
				"at a time",
				kvi_bytes_text(parts_bytes(reply)).text,
				kvi_mail_name(mail, reply->from).text);
	if (!reply->letter.status)
		return 0;
	if (reply->letter.part_count)
		memcpy(reason, reply->contents->parts[0].data,
		       min_u64(reply->contents->parts[0].bytes, sizeof(reason) - 1));
	kvi_text_sanitize(reason, sizeof(reason));
	return kvi_fail(wire_status(reply->letter.status), "%s: %s",
			kvi_mail_name(mail, reply->from).text, reason);
}

/* Only this thread answers requests or abandons them, so the request outlives the callback. */
static void finish_reply(struct mail *mail, struct incoming *reply)
{
	struct outgoing *request = slab_find(&mail->outgoings, reply->letter.id);
	struct correspondent *peer = reply->from;
	const struct kvl_envelope *envelope = &request->call->envelope;

	if (envelope->on_reply && !reply->letter.status && !reply->too_big) {
		kvi_mail_call_out(mail);
		envelope->on_reply(envelope->context, &reply->message);
		kvi_mail_come_back(mail);
	}
	peer->replies_owed += reply->charge;
	return_credit(mail, peer);
	kvi_outgoing_answered(mail, request, reply_status(mail, reply));
	kvi_incoming_free(mail, reply);
}

static int take_reply(struct mail *mail, struct correspondent *peer, struct incoming *reply)
{
	struct outgoing *request = slab_find(&mail->outgoings, reply->letter.id);

	if (!request || request->to != peer || list_empty(&request->node) || !request->head) {
		kvi_incoming_free(mail, reply);
		return kvi_fail(-EPROTO, "it replied to no request");
	}
	list_remove(&request->node); /* from those that fail if the peer leaves */
	if (peer->system || !is_paused(mail))
		finish_reply(mail, reply);
	else
		list_append(&mail->postponed, &reply->node);
	return 0;
}

static int take_message(struct mail *mail, struct correspondent *peer, struct incoming *message)
{
	const struct letter *letter = &message->letter;

	message->charge = mail_charge(message->contents->parts, letter->part_count);
	message->message =
		(struct kvl_message){peer->role,         (int32_t)peer->rank,      peer->own_role,
				     letter->part_count, message->contents->parts, letter->tag};
	if (letter->type == LETTER_REQUEST) {
		list_append(&peer->requests, &message->node);
		kvi_incoming_offer_turn(mail, peer);
		return 0;
	}

	bool written_off = mail_has_left(mail, peer);

	if (letter->type == LETTER_REPLY && !written_off)
		return take_reply(mail, peer, message);

	int status = written_off ? 0 : take_credit(mail, peer, letter);

	kvi_incoming_free(mail, message);
	return status;
}

static int begin_message(struct mail *mail, struct correspondent *peer, char *head, size_t bytes)
{
	struct letter letter;
	int status = head ? kvi_letter_decode(head, bytes, &letter) : kvi_fail_memory("a message");
	struct kvl_kept *contents =
		status ? NULL : kvi_contents_new(head, bytes, letter.part_count);
	struct incoming *message = contents ? slab_take(&mail->incomings) : NULL;

	if (!message) {
		free(contents);
		free(head);
		return status ? status : kvi_fail_memory("a message");
	}
	*message = (struct incoming){.from = peer, .letter = letter, .contents = contents};
	peer->arriving = message;
	return 0;
}

static int add_segment(struct mail *mail, struct correspondent *peer, char *data, size_t bytes)
{
	struct incoming *message = peer->arriving;
	int status = 0;

	if (!message) {
		status = begin_message(mail, peer, data, bytes);
		message = peer->arriving;
	} else if (message->contents->parts[message->next_part].bytes == bytes) {
		message->contents->parts[message->next_part++].data = data;
		message->too_big |= !data;
	} else {
		free(data);
		status = kvi_fail(-EPROTO, "a part has another length than its message says");
	}
	if (status || !message)
		return status;
	while (message->next_part < message->letter.part_count &&
	       message->contents->parts[message->next_part].data)
		message->next_part++;
	if (message->next_part < message->letter.part_count)
		return 0;
	peer->arriving = NULL;
	return take_message(mail, peer, message);
}

void kvi_incoming_segment(struct mail *mail, struct correspondent *peer, char *data, size_t bytes)
{
	int status = add_segment(mail, peer, data, bytes);

	if (status)
		kvi_mail_break(mail, kvi_fail(status, "from %s: %s", kvi_mail_name(mail, peer).text,
					      kvl_error()));
}

void kvi_incoming_take_arrival(struct mail *mail)
{
	struct arrival *arrival = container_of(list_shift(&mail->inbox), struct arrival, node);
	const struct control_message *control = arrival->control;

	/* A latecomer's link may be quicker than the scheduler's news of it. */
	if (arrival->bytes && arrival->from == KVL_ROLE_WORKER)
		kvi_mail_worker_came(mail, arrival->rank, arrival->incarnation);
	if (arrival->bytes) {
		enum kvl_role own_role =
			arrival->from == KVL_ROLE_WORKER ? KVL_ROLE_SERVER : KVL_ROLE_WORKER;
		struct correspondent *peer =
			kvi_mail_correspondent(mail, own_role, arrival->from, arrival->rank, false);

		if (peer) {
			kvi_incoming_segment(mail, peer, arrival->data, arrival->bytes);
		} else {
			free(arrival->data);
			kvi_mail_break(mail, kvi_fail_memory("a message"));
		}
	} else if (control->type == CONTROL_RELAY) {
		kvi_relay_receive(mail, &control->relay);
	} else if (control->item.id < kvi_mail_role_size(mail, KVL_ROLE_WORKER)) {
		if (control->item.round)
			kvi_mail_worker_came(mail, control->item.id, control->item.round);
		else
			kvi_mail_worker_left(mail, control->item.id);
	}
	free(arrival);
}

static void handle_request(struct mail *mail, struct correspondent *peer)
{
	struct incoming *request = container_of(list_shift(&peer->requests), struct incoming, node);
	void (*handler)(void *, struct kvl_message *) = mail->handler;
	uint64_t charge = request->charge, retries = mail->retries;
	bool taken = true;

	request->handed_out = true;
	kvi_mail_call_out(mail);
	if (request->too_big)
		kvi_mail_refuse(
			mail, &request->message,
			kvi_fail(-ENOMEM,
				 "it has no memory for a message of %s; send less at a time",
				 kvi_bytes_text(parts_bytes(request)).text));
	else if (peer->system)
		taken = mail->hooks->serve(mail->owner, &request->message);
	else if (handler)
		handler(mail->handler_context, &request->message);
	else
		kvi_mail_refuse(mail, &request->message,
				kvi_fail(-ENOSYS, "it has no message handler: see kvl_on_message"));
	kvi_mail_come_back(mail);
	if (taken) {
		peer->requests_owed += charge;
		return_credit(mail, peer);
	} else {
		list_append(retries == mail->retries ? &mail->deferred : &peer->requests,
			    &request->node);
	}
	kvi_incoming_offer_turn(mail, peer);
}

/* Replies that came before the job's end still count. */
void *kvi_incoming_main(void *argument)
{
	struct mail *mail = argument;

	pthread_mutex_lock(&mail->lock);
	while (!mail->stopping) {
		kvi_calls_watch(mail);
		if (!list_empty(&mail->ready)) {
			kvi_mail_unlock(mail);
			pthread_mutex_lock(&mail->lock);
		} else if (!list_empty(&mail->postponed) && !is_paused(mail)) {
			finish_reply(mail, container_of(list_shift(&mail->postponed),
							struct incoming, node));
		} else if (!list_empty(&mail->finished) && !is_paused(mail)) {
			kvi_calls_announce(mail);
		} else if (!list_empty(&mail->inbox)) {
			kvi_incoming_take_arrival(mail);
		} else if (mail->end.status) {
			break;
		} else if (!list_empty(&mail->turns)) {
			struct correspondent *peer = container_of(list_shift(&mail->turns),
								  struct correspondent, turn_node);

			if (can_handle(mail, peer))
				handle_request(mail, peer);
		} else {
			kvi_cond_wait_until(&mail->work, &mail->lock, mail->next_look);
		}
	}
	kvi_outgoing_abandon_all(mail);
	while (!list_empty(&mail->finished))
		kvi_calls_announce(mail);
	pthread_mutex_unlock(&mail->lock);
	return NULL;
}

/* The requester would wait for ever for a reply that can't be sent. Keeps this thread's error. */
static void refuse_instead(struct mail *mail, const struct incoming *request, struct letter reply,
			   int status)
{
	const struct kvl_part reason = {kvl_error(), strlen(kvl_error())};

	reply.status = status;
	reply.part_count = 1;
	if (kvi_outgoing_post(mail, request->from, &reply, &reason, NULL))
		kvi_mail_break(mail, status);
}

static int answer(struct mail *mail, struct kvl_message *given, int status,
		  const struct kvl_part *parts, size_t count, const struct loan *loan)
{
	struct incoming *request = container_of(given, struct incoming, message);

	pthread_mutex_lock(&mail->lock);
	if (!request->handed_out || slab_find(&mail->incomings, slab_handle(request)) != request) {
		pthread_mutex_unlock(&mail->lock);
		return kvi_fail(-EINVAL,
				"the message is no request of this node's, or has been answered");
	}

	const struct letter reply = {.type = LETTER_REPLY,
				     .status = status,
				     .id = request->letter.id,
				     .tag = request->letter.tag,
				     .part_count = (uint32_t)count};

	status = kvi_outgoing_post(mail, request->from, &reply, parts, loan);
	if (status)
		refuse_instead(mail, request, reply, status);
	else
		status = kvi_failure_raise(&mail->end);
	kvi_incoming_free(mail, request);
	kvi_mail_unlock(mail);
	return status;
}

int kvi_mail_lend(struct mail *mail, struct kvl_message *request, const struct kvl_part *parts,
		  size_t count, const struct loan *loan)
{
	int status = kvi_parts_check(parts, count);

	return status ? status : answer(mail, request, 0, parts, count, loan);
}

int kvi_mail_reply(struct mail *mail, struct kvl_message *request, const struct kvl_part *parts,
		   size_t count)
{
	return kvi_mail_lend(mail, request, parts, count, NULL);
}

void kvi_mail_refuse(struct mail *mail, struct kvl_message *request, int status)
{
	answer(mail, request, status, &(struct kvl_part){kvl_error(), strlen(kvl_error())}, 1,
	       NULL);
}
