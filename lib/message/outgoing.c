#include "mem/budget.h"
#include "message/state.h"

/* A part of this size is worth a transfer of its own, straight from the caller's memory. */
#define APART_BYTES (32 * KiB)
/* A receiver can skip any segment but the first, so that has no more than this of the parts. */
#define MAX_HEAD_BYTES MiB

static bool has_link(const struct message_channel *peer)
{
	return !peer->system && peer->own_role + peer->role == KVL_ROLE_WORKER + KVL_ROLE_SERVER;
}

static void finish_if_done(struct messenger *messenger, struct outgoing *message)
{
	if (!message->answered || message->segments_out)
		return;
	if (message->call)
		kvi_call_step_done(messenger, message->call);
	list_remove(&message->node);
	free(message->head);
	free(message->copy);
	free(message->segments);
	slab_give(&messenger->outgoings, message);
	pthread_cond_broadcast(&messenger->changed);
}

void kvi_outgoing_segment_sent(struct messenger *messenger, struct segment *segment)
{
	struct outgoing *message = segment->message;

	message->segments_out--;
	finish_if_done(messenger, message);
}

void kvi_outgoing_answered(struct messenger *messenger, struct outgoing *request, int status)
{
	if (request->call && !request->answered)
		kvi_call_fail(request->call, status);
	request->answered = true;
	list_remove(&request->node);
	finish_if_done(messenger, request);
}

void kvi_outgoing_abandon_all(struct messenger *messenger)
{
	for (uint32_t i = 0; i < messenger->outgoings.capacity; i++) {
		struct outgoing *message = slab_at(&messenger->outgoings, i);

		if (message) {
			message->segments_out = 0;
			kvi_outgoing_answered(messenger, message,
					      kvi_failure_raise(&messenger->end));
		}
	}
}

static struct outgoing *new_outgoing(struct messenger *messenger, struct message_channel *peer,
				     struct call *call)
{
	struct outgoing *message = slab_take(&messenger->outgoings);

	if (!message)
		return NULL;
	if (call)
		call->unfinished++;
	*message = (struct outgoing){.to = peer, .call = call};
	message->stall = stall_begin(clock_now(), messenger->control->options->stall_warning);
	list_init(&message->node);
	return message;
}

static uint64_t bytes_from(const struct kvl_part *parts, uint32_t count, size_t least)
{
	uint64_t bytes = 0;

	for (uint32_t i = 0; i < count; i++)
		bytes += parts[i].bytes >= least ? parts[i].bytes : 0;
	return bytes;
}

/* A reply or a credit may be gone when this returns true. */
static bool launch(struct messenger *messenger, struct outgoing *message,
		   const struct message_header *header, const struct kvl_part *parts)
{
	struct message_channel *peer = message->to;
	uint64_t small = bytes_from(parts, header->part_count, 0) -
			 bytes_from(parts, header->part_count, APART_BYTES);
	size_t apart_from = small <= MAX_HEAD_BYTES ? APART_BYTES : MAX_HEAD_BYTES / MAX_PARTS;
	uint64_t to_copy = message->call ? 0 : bytes_from(parts, header->part_count, apart_from);
	size_t head_bytes, copied = 0;

	if (to_copy && !(message->copy = kvi_memory_allocate(to_copy)))
		return false;
	message->head = kvi_message_encode(header, parts, apart_from, &head_bytes);
	message->segments = calloc(header->part_count + 1, sizeof(struct segment));
	if (!message->head || !message->segments)
		return false;
	for (uint32_t i = 0; i <= header->part_count; i++) {
		struct kvl_part part =
			i ? parts[i - 1] : (struct kvl_part){message->head, head_bytes};
		struct segment *segment = &message->segments[message->segments_out];

		if (i && part.bytes < apart_from)
			continue;
		if (i && to_copy) {
			part.data = memcpy(message->copy + copied, part.data, part.bytes);
			copied += part.bytes;
		}
		*segment = (struct segment){.data = part.data,
					    .bytes = part.bytes,
					    .rank = peer->rank,
					    .incarnation = peer->incarnation,
					    .message = message};
		list_append(has_link(peer) ? &messenger->ready : &peer->relay_queue,
			    &segment->node);
		message->segments_out++;
	}
	kvi_relay_send(messenger, peer);
	return true;
}

void kvi_outgoing_release(struct messenger *messenger, struct message_channel *peer)
{
	while (!messenger->end.status && !list_empty(&peer->unsent) &&
	       peer->requests_out < messenger->window) {
		struct outgoing *request =
			container_of(list_shift(&peer->unsent), struct outgoing, node);
		const struct kvl_envelope *envelope = &request->call->envelope;
		const struct message_header header = {.type = MESSAGE_REQUEST,
						      .id = slab_handle(request),
						      .tag = envelope->tag,
						      .part_count = envelope->part_count};

		list_append(&peer->unanswered, &request->node);
		if (launch(messenger, request, &header, envelope->parts))
			peer->requests_out += message_charge(envelope->parts, envelope->part_count);
		else
			kvi_outgoing_answered(messenger, request, kvi_fail_memory("a message"));
	}
}

static bool post(struct messenger *messenger, struct message_channel *peer,
		 const struct message_header *header, const struct kvl_part *parts,
		 struct call *in_place)
{
	struct outgoing *message = new_outgoing(messenger, peer, in_place);

	if (!message)
		return false;
	message->answered = true;
	if (!launch(messenger, message, header, parts)) {
		finish_if_done(messenger, message);
		return false;
	}
	if (header->type == MESSAGE_REPLY)
		peer->replies_out += message_charge(parts, header->part_count);
	return true;
}

int kvi_outgoing_post(struct messenger *messenger, struct message_channel *peer,
		      const struct message_header *header, const struct kvl_part *parts,
		      const struct borrowed *borrowed)
{
	if (messenger->end.status)
		return 0;

	struct call *in_place =
		borrowed ? kvi_call_new(messenger, &(struct kvl_envelope){0}) : NULL;

	if (borrowed && !in_place)
		return kvi_fail_memory("a reply");
	if (!peer_has_left(messenger, peer) && !post(messenger, peer, header, parts, in_place)) {
		if (in_place)
			kvi_call_free(messenger, in_place);
		return kvi_fail(-ENOMEM,
				"out of memory for a reply of %s; reply in place, or with less",
				kvi_bytes_text(bytes_from(parts, header->part_count, 0)).text);
	}
	if (in_place) {
		in_place->borrowed = *borrowed;
		kvi_call_step_done(messenger, in_place);
	}
	return 0;
}

int kvi_parts_check(const struct kvl_part *parts, size_t count)
{
	if (count > MAX_PARTS)
		return kvi_fail(-EINVAL, "a message has %zu parts, and can have %d", count,
				MAX_PARTS);
	if (count && !parts)
		return kvi_fail(-EINVAL, "a message's parts is NULL");
	for (size_t i = 0; i < count; i++)
		if ((parts[i].bytes && !parts[i].data) || parts[i].bytes > MAX_VALUE_BYTES)
			return kvi_fail(-EINVAL, "part %zu of a message has %zu bytes%s", i,
					parts[i].bytes,
					parts[i].data ? ", and can have 64 TiB" : " at NULL");
	return 0;
}

static int check_destination(const struct messenger *messenger, const struct kvl_envelope *envelope)
{
	if (!roles_valid(envelope->roles))
		return kvi_fail(-EINVAL,
				"roles is %#x, but must be made of KVL_WORKERS, KVL_SERVERS and "
				"KVL_SCHEDULER",
				envelope->roles);
	if (envelope->rank == KVL_EVERY_RANK)
		return 0;
	if (envelope->roles & (envelope->roles - 1))
		return kvi_fail(-EINVAL,
				"a message to several roles needs the rank KVL_EVERY_RANK");

	enum kvl_role role = KVL_ROLE_WORKER + __builtin_ctz(envelope->roles / KVL_WORKERS);

	if ((unsigned)envelope->rank >= kvi_messenger_role_size(messenger, role))
		return kvi_fail(-EINVAL, "there is no %s %d", kvi_role_name(role), envelope->rank);
	if (role == KVL_ROLE_WORKER && messenger->left[envelope->rank])
		return kvi_fail(-ENOTCONN, "worker %d has left", envelope->rank);
	return 0;
}

static void address(struct messenger *messenger, struct call *call, enum kvl_role role,
		    unsigned rank, bool system)
{
	if (role == KVL_ROLE_WORKER && messenger->left[rank])
		return;

	struct message_channel *peer = kvi_messenger_channel(
		messenger, messenger->control->options->role, role, rank, system);
	struct outgoing *request = peer ? new_outgoing(messenger, peer, call) : NULL;

	if (!request) {
		kvi_call_fail(call, kvi_fail_memory("a message"));
		return;
	}
	list_append(&peer->unsent, &request->node);
	kvi_outgoing_release(messenger, peer);
}

static int start_call(struct messenger *messenger, const struct kvl_envelope *envelope, bool system,
		      struct call **started)
{
	struct call *call = *started = kvi_call_new(messenger, envelope);
	bool every = envelope->rank == KVL_EVERY_RANK;

	if (!call)
		return kvi_fail_memory("a message");
	call->is_system = system;
	for (enum kvl_role role = KVL_ROLE_WORKER; role <= KVL_ROLE_SCHEDULER; role++) {
		unsigned end = every ? kvi_messenger_role_size(messenger, role)
				     : (unsigned)envelope->rank + 1;

		for (unsigned rank = every ? 0 : end - 1;
		     envelope->roles & role_bit(role) && rank < end; rank++)
			address(messenger, call, role, rank, system);
	}
	kvi_call_step_done(messenger, call);
	return 0;
}

static int check_send(const struct messenger *messenger, const struct kvl_envelope *envelope)
{
	int status = kvi_parts_check(envelope->parts, envelope->part_count);

	if (!status)
		status = kvi_failure_raise(&messenger->end);
	return status ? status : check_destination(messenger, envelope);
}

int kvi_messenger_check(struct messenger *messenger, const struct kvl_envelope *envelope)
{
	pthread_mutex_lock(&messenger->lock);

	int status = check_send(messenger, envelope);

	pthread_mutex_unlock(&messenger->lock);
	return status;
}

int kvi_messenger_send(struct messenger *messenger, const struct kvl_envelope *envelope,
		       bool system)
{
	struct call *call = NULL;

	if (!envelope->on_done && kvi_messenger_is_own_thread(messenger))
		return kvi_fail(-EDEADLK, "a handler can't wait for a reply, which its own thread "
					  "would have to take");
	pthread_mutex_lock(&messenger->lock);

	int status = check_send(messenger, envelope);

	if (!status)
		status = start_call(messenger, envelope, system, &call);
	kvi_messenger_unlock(messenger);
	if (status || envelope->on_done)
		return status;
	pthread_mutex_lock(&messenger->lock);
	status = kvi_call_await(messenger, call);
	pthread_mutex_unlock(&messenger->lock);
	return status;
}
