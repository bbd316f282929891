/* The message thread. It holds the lock except while the program's code runs. */
#include <stdio.h>

#include "message/state.h"

void kvi_incoming_free(struct messenger *messenger, struct incoming *message)
{
	kvi_contents_release(message->contents);
	message->handed_out = false;
	slab_give(&messenger->incomings, message);
}

static void return_credit(struct messenger *messenger, struct message_channel *peer)
{
	const struct message_header credit = {.type = MESSAGE_CREDIT,
					      .request_credit = peer->requests_owed,
					      .reply_credit = peer->replies_owed};

	if (max_u64(peer->requests_owed, peer->replies_owed) < messenger->window / 2)
		return;
	peer->requests_owed = peer->replies_owed = 0;
	if (kvi_outgoing_post(messenger, peer, &credit, NULL, NULL))
		kvi_messenger_break(messenger, -ENOMEM);
}

static bool is_paused(const struct messenger *messenger)
{
	return messenger->paused && !messenger->end.status;
}

static bool can_handle(const struct messenger *messenger, const struct message_channel *peer)
{
	return !list_empty(&peer->requests) && peer->replies_out < messenger->window &&
	       (peer->system ||
		(!is_paused(messenger) && (messenger->handler || messenger->sealed)));
}

void kvi_incoming_offer_turn(struct messenger *messenger, struct message_channel *peer)
{
	if (!list_empty(&peer->turn_node) || !can_handle(messenger, peer))
		return;
	list_append(&messenger->turns, &peer->turn_node);
	pthread_cond_signal(&messenger->work);
}

static int take_credit(struct messenger *messenger, struct message_channel *peer,
		       const struct message_header *header)
{
	if (header->request_credit > peer->requests_out || header->reply_credit > peer->replies_out)
		return kvi_fail(-EPROTO, "it returned credit that it didn't have");
	peer->requests_out -= header->request_credit;
	peer->replies_out -= header->reply_credit;
	kvi_outgoing_release(messenger, peer);
	kvi_incoming_offer_turn(messenger, peer);
	return 0;
}

static uint64_t parts_bytes(const struct incoming *message)
{
	uint64_t bytes = 0;

	for (uint32_t i = 0; i < message->header.part_count; i++)
		bytes += message->contents->parts[i].bytes;
	return bytes;
}

/* 0 if the reply is a good one. */
static int reply_status(const struct messenger *messenger, const struct incoming *reply)
{
	char reason[ERROR_MAX] = "";

	if (reply->too_big)
		return kvi_fail(-ENOMEM,
				"this node has no memory for the reply of %s from %s; ask for less "
				"at a time",
				kvi_bytes_text(parts_bytes(reply)).text,
				kvi_messenger_name(messenger, reply->from).text);
	if (!reply->header.status)
		return 0;
	if (reply->header.part_count)
		memcpy(reason, reply->contents->parts[0].data,
		       min_u64(reply->contents->parts[0].bytes, sizeof(reason) - 1));
	kvi_text_sanitize(reason, sizeof(reason));
	return kvi_fail(wire_status(reply->header.status), "%s: %s",
			kvi_messenger_name(messenger, reply->from).text, reason);
}

/* Only this thread answers requests or abandons them, so the request outlives the callback. */
static void finish_reply(struct messenger *messenger, struct incoming *reply)
{
	struct outgoing *request = slab_find(&messenger->outgoings, reply->header.id);
	struct message_channel *peer = reply->from;
	const struct kvl_envelope *envelope = &request->call->envelope;

	if (envelope->on_reply && !reply->header.status && !reply->too_big) {
		kvi_messenger_call_out(messenger);
		envelope->on_reply(envelope->context, &reply->message);
		kvi_messenger_come_back(messenger);
	}
	peer->replies_owed += reply->charge;
	return_credit(messenger, peer);
	kvi_outgoing_answered(messenger, request, reply_status(messenger, reply));
	kvi_incoming_free(messenger, reply);
}

static int take_reply(struct messenger *messenger, struct message_channel *peer,
		      struct incoming *reply)
{
	struct outgoing *request = slab_find(&messenger->outgoings, reply->header.id);

	if (!request || request->to != peer || list_empty(&request->node) || !request->head) {
		kvi_incoming_free(messenger, reply);
		return kvi_fail(-EPROTO, "it replied to no request");
	}
	list_remove(&request->node); /* from those that fail if the peer leaves */
	if (peer->system || !is_paused(messenger))
		finish_reply(messenger, reply);
	else
		list_append(&messenger->postponed, &reply->node);
	return 0;
}

static int take_message(struct messenger *messenger, struct message_channel *peer,
			struct incoming *message)
{
	const struct message_header *header = &message->header;

	message->charge = message_charge(message->contents->parts, header->part_count);
	message->message =
		(struct kvl_message){peer->role,         (int32_t)peer->rank,      peer->own_role,
				     header->part_count, message->contents->parts, header->tag};
	if (header->type == MESSAGE_REQUEST) {
		list_append(&peer->requests, &message->node);
		kvi_incoming_offer_turn(messenger, peer);
		return 0;
	}

	bool written_off = peer_has_left(messenger, peer);

	if (header->type == MESSAGE_REPLY && !written_off)
		return take_reply(messenger, peer, message);

	int status = written_off ? 0 : take_credit(messenger, peer, header);

	kvi_incoming_free(messenger, message);
	return status;
}

static int begin_message(struct messenger *messenger, struct message_channel *peer, char *head,
			 size_t bytes)
{
	struct message_header header;
	int status = head ? kvi_message_decode(head, bytes, &header) : kvi_fail_memory("a message");
	struct kvl_kept *contents =
		status ? NULL : kvi_contents_new(head, bytes, header.part_count);
	struct incoming *message = contents ? slab_take(&messenger->incomings) : NULL;

	if (!message) {
		free(contents);
		free(head);
		return status ? status : kvi_fail_memory("a message");
	}
	*message = (struct incoming){.from = peer, .header = header, .contents = contents};
	peer->arriving = message;
	return 0;
}

static int add_segment(struct messenger *messenger, struct message_channel *peer, char *data,
		       size_t bytes)
{
	struct incoming *message = peer->arriving;
	int status = 0;

	if (!message) {
		status = begin_message(messenger, peer, data, bytes);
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
	while (message->next_part < message->header.part_count &&
	       message->contents->parts[message->next_part].data)
		message->next_part++;
	if (message->next_part < message->header.part_count)
		return 0;
	peer->arriving = NULL;
	return take_message(messenger, peer, message);
}

void kvi_incoming_segment(struct messenger *messenger, struct message_channel *peer, char *data,
			  size_t bytes)
{
	int status = add_segment(messenger, peer, data, bytes);

	if (status)
		kvi_messenger_break(messenger, kvi_fail(status, "from %s: %s",
							kvi_messenger_name(messenger, peer).text,
							kvl_error()));
}

void kvi_incoming_take_arrival(struct messenger *messenger)
{
	struct arrival *arrival = container_of(list_shift(&messenger->inbox), struct arrival, node);
	const struct control_message *control = arrival->control;

	/* A latecomer's link may be quicker than the scheduler's news of it. */
	if (arrival->bytes && arrival->from == KVL_ROLE_WORKER)
		kvi_messenger_worker_came(messenger, arrival->rank, arrival->incarnation);
	if (arrival->bytes) {
		enum kvl_role own_role =
			arrival->from == KVL_ROLE_WORKER ? KVL_ROLE_SERVER : KVL_ROLE_WORKER;
		struct message_channel *peer = kvi_messenger_channel(
			messenger, own_role, arrival->from, arrival->rank, false);

		if (peer) {
			kvi_incoming_segment(messenger, peer, arrival->data, arrival->bytes);
		} else {
			free(arrival->data);
			kvi_messenger_break(messenger, kvi_fail_memory("a message"));
		}
	} else if (control->type == CONTROL_RELAY) {
		kvi_relay_receive(messenger, &control->relay);
	} else if (control->item.id < kvi_messenger_role_size(messenger, KVL_ROLE_WORKER)) {
		if (control->item.round)
			kvi_messenger_worker_came(messenger, control->item.id, control->item.round);
		else
			kvi_messenger_worker_left(messenger, control->item.id);
	}
	free(arrival);
}

static void handle_request(struct messenger *messenger, struct message_channel *peer)
{
	struct incoming *request = container_of(list_shift(&peer->requests), struct incoming, node);
	void (*handler)(void *, struct kvl_message *) = messenger->handler;
	uint64_t charge = request->charge, retries = messenger->retries;
	bool taken = true;

	request->handed_out = true;
	kvi_messenger_call_out(messenger);
	if (request->too_big)
		kvi_messenger_refuse(
			messenger, &request->message,
			kvi_fail(-ENOMEM,
				 "it has no memory for a message of %s; send less at a time",
				 kvi_bytes_text(parts_bytes(request)).text));
	else if (peer->system)
		taken = messenger->hooks->serve(messenger->owner, &request->message);
	else if (handler)
		handler(messenger->handler_context, &request->message);
	else
		kvi_messenger_refuse(
			messenger, &request->message,
			kvi_fail(-ENOSYS, "it has no message handler: see kvl_on_message"));
	kvi_messenger_come_back(messenger);
	if (taken) {
		peer->requests_owed += charge;
		return_credit(messenger, peer);
	} else {
		list_append(retries == messenger->retries ? &messenger->deferred : &peer->requests,
			    &request->node);
	}
	kvi_incoming_offer_turn(messenger, peer);
}

/* Replies that came before the job's end still count. */
void *kvi_incoming_main(void *argument)
{
	struct messenger *messenger = argument;

	pthread_mutex_lock(&messenger->lock);
	while (!messenger->stopping) {
		kvi_calls_watch(messenger);
		if (!list_empty(&messenger->ready)) {
			kvi_messenger_unlock(messenger);
			pthread_mutex_lock(&messenger->lock);
		} else if (!list_empty(&messenger->postponed) && !is_paused(messenger)) {
			finish_reply(messenger, container_of(list_shift(&messenger->postponed),
							     struct incoming, node));
		} else if (!list_empty(&messenger->finished) && !is_paused(messenger)) {
			kvi_calls_announce(messenger);
		} else if (!list_empty(&messenger->inbox)) {
			kvi_incoming_take_arrival(messenger);
		} else if (messenger->end.status) {
			break;
		} else if (!list_empty(&messenger->turns)) {
			struct message_channel *peer = container_of(
				list_shift(&messenger->turns), struct message_channel, turn_node);

			if (can_handle(messenger, peer))
				handle_request(messenger, peer);
		} else {
			kvi_cond_wait_until(&messenger->work, &messenger->lock,
					    messenger->next_look);
		}
	}
	kvi_outgoing_abandon_all(messenger);
	while (!list_empty(&messenger->finished))
		kvi_calls_announce(messenger);
	pthread_mutex_unlock(&messenger->lock);
	return NULL;
}

/* The requester would wait for ever for a reply that can't be sent. Keeps this thread's error. */
static void refuse_instead(struct messenger *messenger, const struct incoming *request,
			   struct message_header reply, int status)
{
	const struct kvl_part reason = {kvl_error(), strlen(kvl_error())};

	reply.status = status;
	reply.part_count = 1;
	if (kvi_outgoing_post(messenger, request->from, &reply, &reason, NULL))
		kvi_messenger_break(messenger, status);
}

static int answer(struct messenger *messenger, struct kvl_message *given, int status,
		  const struct kvl_part *parts, size_t count, const struct borrowed *borrowed)
{
	struct incoming *request = container_of(given, struct incoming, message);

	pthread_mutex_lock(&messenger->lock);
	if (!request->handed_out ||
	    slab_find(&messenger->incomings, slab_handle(request)) != request) {
		pthread_mutex_unlock(&messenger->lock);
		return kvi_fail(-EINVAL,
				"the message is no request of this node's, or has been answered");
	}

	const struct message_header reply = {.type = MESSAGE_REPLY,
					     .status = status,
					     .id = request->header.id,
					     .tag = request->header.tag,
					     .part_count = (uint32_t)count};

	status = kvi_outgoing_post(messenger, request->from, &reply, parts, borrowed);
	if (status)
		refuse_instead(messenger, request, reply, status);
	else
		status = kvi_failure_raise(&messenger->end);
	kvi_incoming_free(messenger, request);
	kvi_messenger_unlock(messenger);
	return status;
}

int kvi_messenger_reply_in_place(struct messenger *messenger, struct kvl_message *request,
				 const struct kvl_part *parts, size_t count,
				 const struct borrowed *borrowed)
{
	int status = kvi_parts_check(parts, count);

	return status ? status : answer(messenger, request, 0, parts, count, borrowed);
}

int kvi_messenger_reply(struct messenger *messenger, struct kvl_message *request,
			const struct kvl_part *parts, size_t count)
{
	return kvi_messenger_reply_in_place(messenger, request, parts, count, NULL);
}

void kvi_messenger_refuse(struct messenger *messenger, struct kvl_message *request, int status)
{
	answer(messenger, request, status, &(struct kvl_part){kvl_error(), strlen(kvl_error())}, 1,
	       NULL);
}
