#include "message/post.h"

/* A part of this size is worth a transfer of its own, straight from the caller's memory. */
#define APART_BYTES (32 * KiB)

static bool has_link(const struct correspondent *peer)
{
	return !peer->system && peer->own_role + peer->role == KVL_ROLE_WORKER + KVL_ROLE_SERVER;
}

static void fail_call(struct call *call, int status)
{
	if (call->status || !status)
		return;
	call->status = status;
	call->failure = calloc(1, sizeof(*call->failure));
	if (call->failure)
		kvi_failure_set(call->failure, status, "%s", kvl_error());
}

static void finish_if_done(struct mail *mail, struct outgoing *message)
{
	if (!message->answered || message->segments_out)
		return;
	if (message->call)
		message->call->unfinished--;
	list_remove(&message->node);
	free(message->head);
	free(message->segments);
	kvi_slab_give(&mail->outgoings, message);
	pthread_cond_broadcast(&mail->changed);
}

void kvi_outgoing_segment_sent(struct mail *mail, struct segment *segment)
{
	struct outgoing *message = segment->message;

	message->segments_out--;
	finish_if_done(mail, message);
}

void kvi_outgoing_answered(struct mail *mail, struct outgoing *request, int status)
{
	if (request->call && !request->answered)
		fail_call(request->call, status);
	request->answered = true;
	list_remove(&request->node);
	finish_if_done(mail, request);
}

void kvi_outgoing_abandon_all(struct mail *mail)
{
	for (uint32_t i = 0; i < mail->outgoings.capacity; i++) {
		struct outgoing *message = kvi_slab_at(&mail->outgoings, i);

		if (message) {
			message->segments_out = 0;
			kvi_outgoing_answered(mail, message, kvi_failure_raise(&mail->end));
		}
	}
}

static struct outgoing *new_outgoing(struct mail *mail, struct correspondent *peer,
				     struct call *call)
{
	struct outgoing *message = kvi_slab_take(&mail->outgoings);

	if (!message)
		return NULL;
	*message = (struct outgoing){.to = peer, .call = call, .answered = !call};
	message->stall = stall_begin(clock_now(), mail->member->options->stall_warning);
	list_init(&message->node);
	return message;
}

/* A reply or a credit may be gone when this returns true. */
static bool launch(struct mail *mail, struct outgoing *message, const struct letter *letter,
		   const struct kvl_part *parts, size_t apart_from)
{
	struct correspondent *peer = message->to;
	size_t head_bytes;

	message->head = kvi_letter_encode(letter, parts, apart_from, &head_bytes);
	message->segments = calloc(letter->part_count + 1, sizeof(struct segment));
	if (!message->head || !message->segments)
		return false;
	for (uint32_t i = 0; i <= letter->part_count; i++) {
		struct kvl_part part =
			i ? parts[i - 1] : (struct kvl_part){message->head, head_bytes};
		struct segment *segment = &message->segments[message->segments_out];

		if (i && part.bytes < apart_from)
			continue;
		*segment = (struct segment){.data = part.data,
					    .bytes = part.bytes,
					    .rank = peer->rank,
					    .message = message};
		list_append(has_link(peer) ? &mail->ready : &peer->relay_queue, &segment->node);
		message->segments_out++;
	}
	kvi_relay_send(mail, peer);
	return true;
}

void kvi_outgoing_release(struct mail *mail, struct correspondent *peer)
{
	while (!mail->end.status && !list_empty(&peer->unsent) &&
	       peer->requests_out < mail->window) {
		struct outgoing *request =
			container_of(list_shift(&peer->unsent), struct outgoing, node);
		const struct kvl_envelope *envelope = &request->call->envelope;
		const struct letter letter = {.type = LETTER_REQUEST,
					      .id = kvi_slab_handle(request),
					      .tag = envelope->tag,
					      .part_count = envelope->part_count};

		list_append(&peer->unanswered, &request->node);
		if (launch(mail, request, &letter, envelope->parts, APART_BYTES))
			peer->requests_out += mail_charge(envelope->parts, envelope->part_count);
		else
			kvi_outgoing_answered(mail, request, kvi_fail_memory("a message"));
	}
}

int kvi_outgoing_post(struct mail *mail, struct correspondent *peer, const struct letter *letter,
		      const struct kvl_part *parts)
{
	if (mail->end.status || mail_has_left(mail, peer))
		return 0;

	struct outgoing *message = new_outgoing(mail, peer, NULL);

	if (message && launch(mail, message, letter, parts, SIZE_MAX)) {
		if (letter->type == LETTER_REPLY)
			peer->replies_out += mail_charge(parts, letter->part_count);
		return 0;
	}
	if (message)
		finish_if_done(mail, message);
	return kvi_fail_memory("a reply");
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
			return kvi_fail(-EINVAL, "part %zu of a message has %zu bytes at %p", i,
					parts[i].bytes, parts[i].data);
	return 0;
}

static int check_destination(const struct mail *mail, const struct kvl_envelope *envelope)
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

	if ((unsigned)envelope->rank >= kvi_mail_role_size(mail, role))
		return kvi_fail(-EINVAL, "there is no %s %d", kvi_role_name(role), envelope->rank);
	if (role == KVL_ROLE_WORKER && mail->left[envelope->rank])
		return kvi_fail(-ENOTCONN, "worker %d has left", envelope->rank);
	return 0;
}

static void address(struct mail *mail, struct call *call, enum kvl_role role, unsigned rank,
		    bool system)
{
	if (role == KVL_ROLE_WORKER && mail->left[rank])
		return;

	struct correspondent *peer =
		kvi_mail_correspondent(mail, mail->member->options->role, role, rank, system);
	struct outgoing *request = peer ? new_outgoing(mail, peer, call) : NULL;

	if (!request) {
		fail_call(call, kvi_fail_memory("a message"));
		return;
	}
	call->unfinished++;
	list_append(&peer->unsent, &request->node);
	kvi_outgoing_release(mail, peer);
}

static int start_call(struct mail *mail, const struct kvl_envelope *envelope, bool system,
		      kvl_request *request)
{
	struct kvl_part *parts = calloc(envelope->part_count + 1, sizeof(*parts));
	struct call *call = parts ? kvi_slab_take(&mail->calls) : NULL;
	bool every = envelope->rank == KVL_EVERY_RANK;

	if (!call) {
		free(parts);
		return kvi_fail_memory("a message");
	}
	for (uint32_t i = 0; i < envelope->part_count; i++)
		parts[i] = envelope->parts[i];
	*call = (struct call){.envelope = *envelope};
	call->envelope.parts = parts;
	*request = kvi_slab_handle(call) | MAIL_REQUEST;
	for (enum kvl_role role = KVL_ROLE_WORKER; role <= KVL_ROLE_SCHEDULER; role++) {
		unsigned end =
			every ? kvi_mail_role_size(mail, role) : (unsigned)envelope->rank + 1;

		for (unsigned rank = every ? 0 : end - 1;
		     envelope->roles & role_bit(role) && rank < end; rank++)
			address(mail, call, role, rank, system);
	}
	return 0;
}

static int check_may_block(const struct mail *mail)
{
	if (!pthread_equal(pthread_self(), mail->thread.id))
		return 0;
	return kvi_fail(
		-EDEADLK,
		"a handler can't wait for a reply, which its own thread would have to take");
}

int kvi_mail_send(struct mail *mail, const struct kvl_envelope *envelope, bool system,
		  kvl_request *request)
{
	kvl_request own;
	int status = request ? 0 : check_may_block(mail);

	if (!status)
		status = kvi_parts_check(envelope->parts, envelope->part_count);
	if (status)
		return status;
	pthread_mutex_lock(&mail->lock);
	status = kvi_failure_raise(&mail->end);
	if (!status)
		status = check_destination(mail, envelope);
	if (!status)
		status = start_call(mail, envelope, system, request ? request : &own);
	kvi_mail_unlock(mail);
	return status || request ? status : kvi_mail_wait(mail, own, -1);
}

/* Names a destination that keeps the call, or with none any message, waiting. */
static void report_stall(struct mail *mail, const struct call *call, uint64_t now)
{
	for (uint32_t i = 0; i < mail->outgoings.capacity; i++) {
		struct outgoing *message = kvi_slab_at(&mail->outgoings, i);

		if (!message || (call && message->call != call))
			continue;
		if (stall_due(&message->stall, now))
			kvi_log(mail->member->logger, LOG_WARN, "has waited %g s for %s to %s",
				stall_seconds(&message->stall, now),
				kvi_mail_name(mail, message->to).text,
				message->to->system
					? "finish with a checkpoint or register an updater"
				: message->call ? "reply to a message"
						: "take a reply");
		return;
	}
}

static void await_change(struct mail *mail, const struct call *call, uint64_t deadline,
			 uint64_t *next_look)
{
	uint64_t now = clock_now();

	if (now >= *next_look) {
		report_stall(mail, call, now);
		*next_look = deadline_after(now, mail->member->options->stall_warning);
	}
	kvi_cond_wait_until(&mail->changed, &mail->lock, min_u64(deadline, *next_look));
}

static int finish_call(struct mail *mail, struct call *call, int timeout_ms)
{
	uint64_t now = clock_now();
	uint64_t deadline = timeout_ms < 0 ? NEVER : now + (uint64_t)timeout_ms * MILLISECOND;
	/* A caller that waits in short steps must hear of a stall too. */
	uint64_t next_look =
		timeout_ms > 0 ? now : deadline_after(now, mail->member->options->stall_warning);

	if (call->unfinished && timeout_ms && check_may_block(mail))
		return -EDEADLK;
	call->awaited = true;
	while (call->unfinished && clock_now() < deadline)
		await_change(mail, call, deadline, &next_look);
	call->awaited = false;
	if (call->unfinished)
		return kvi_fail(-EAGAIN, "the request is still pending");

	int status = call->status;

	if (status)
		kvi_error_set("%s", call->failure ? call->failure->message : "a message failed");
	free((void *)call->envelope.parts);
	free(call->failure);
	kvi_slab_give(&mail->calls, call);
	return status;
}

int kvi_mail_wait(struct mail *mail, kvl_request request, int timeout_ms)
{
	int status;

	pthread_mutex_lock(&mail->lock);

	struct call *call = request & MAIL_REQUEST
				    ? kvi_slab_find(&mail->calls, request & ~MAIL_REQUEST)
				    : NULL;

	if (!call)
		status = kvi_fail(
			-EINVAL, "request %#" PRIx64 " is not this node's, or its result was taken",
			request);
	else if (call->awaited)
		status = kvi_fail(-EBUSY, "another thread is waiting for request %#" PRIx64,
				  request);
	else
		status = finish_call(mail, call, timeout_ms);
	pthread_mutex_unlock(&mail->lock);
	return status;
}

unsigned kvi_mail_drain(struct mail *mail)
{
	uint64_t next_look = deadline_after(clock_now(), mail->member->options->stall_warning);
	unsigned pending = 0;

	pthread_mutex_lock(&mail->lock);
	for (uint32_t i = 0; i < mail->calls.capacity; i++) {
		const struct call *call = kvi_slab_at(&mail->calls, i);

		pending += call && call->unfinished;
	}
	while (!pending && mail->outgoings.used)
		await_change(mail, NULL, NEVER, &next_look);
	pthread_mutex_unlock(&mail->lock);
	return pending;
}
