/* How a call ends: a thread waits for it, or the message thread announces it. */
#include "message/state.h"

struct call *kvi_call_new(struct messenger *messenger, const struct kvl_envelope *envelope)
{
	struct kvl_part *parts = calloc(envelope->part_count + 1, sizeof(*parts));
	struct call *call = parts ? slab_take(&messenger->calls) : NULL;

	if (!call) {
		free(parts);
		return NULL;
	}
	for (uint32_t i = 0; i < envelope->part_count; i++)
		parts[i] = envelope->parts[i];
	*call = (struct call){.envelope = *envelope, .unfinished = 1};
	call->envelope.parts = parts;
	if (envelope->on_done && messenger->next_look == NEVER) {
		messenger->next_look =
			deadline_after(clock_now(), messenger->control->options->stall_warning);
		if (messenger->next_look != NEVER)
			pthread_cond_signal(&messenger->work);
	}
	return call;
}

void kvi_call_free(struct messenger *messenger, struct call *call)
{
	free((void *)call->envelope.parts);
	free(call->failure);
	slab_give(&messenger->calls, call);
}

void kvi_call_fail(struct call *call, int status)
{
	if (call->status || !status)
		return;
	call->status = status;
	call->failure = calloc(1, sizeof(*call->failure));
	if (call->failure)
		kvi_failure_set(call->failure, status, "%s", kvl_error());
}

void kvi_call_step_done(struct messenger *messenger, struct call *call)
{
	if (--call->unfinished || !(call->envelope.on_done || call->borrowed.release))
		return;
	list_append(&messenger->finished, &call->node);
	pthread_cond_signal(&messenger->work);
}

/* Frees the call, and makes its failure this thread's error. */
static int take_result(struct messenger *messenger, struct call *call)
{
	int status = call->status;

	if (status)
		kvi_error_set("%s", call->failure ? call->failure->message : "a message failed");
	kvi_call_free(messenger, call);
	return status;
}

void kvi_calls_announce(struct messenger *messenger)
{
	struct call *call = container_of(list_shift(&messenger->finished), struct call, node);
	const struct call copy = *call;
	int status = take_result(messenger, call);

	kvi_messenger_call_out(messenger);
	if (copy.borrowed.release)
		copy.borrowed.release(copy.borrowed.context);
	else
		copy.envelope.on_done(copy.envelope.context, status);
	kvi_messenger_come_back(messenger);
}

static void report_if_due(struct messenger *messenger, struct outgoing *message, uint64_t now)
{
	if (stall_due(&message->stall, now))
		kvi_log(messenger->control->logger, LOG_WARN, "has waited %g s for %s to %s",
			stall_seconds(&message->stall, now),
			kvi_messenger_name(messenger, message->to).text,
			message->to->system ? "finish with a checkpoint or register an updater"
			: message->answered ? "take a reply"
					    : "reply to a message");
}

/* Names a destination that keeps the call, or with none any message, waiting. */
static void report_stall(struct messenger *messenger, const struct call *call, uint64_t now)
{
	for (uint32_t i = 0; i < messenger->outgoings.capacity; i++) {
		struct outgoing *message = slab_at(&messenger->outgoings, i);

		if (message && (!call || message->call == call)) {
			report_if_due(messenger, message, now);
			return;
		}
	}
}

/* The oldest speaks for all, since a program may have thousands behind it. */
void kvi_calls_watch(struct messenger *messenger)
{
	struct outgoing *oldest = NULL;
	uint64_t now = messenger->next_look == NEVER ? 0 : clock_now();

	if (now < messenger->next_look)
		return;
	for (uint32_t i = 0; i < messenger->outgoings.capacity; i++) {
		struct outgoing *message = slab_at(&messenger->outgoings, i);

		if (message && message->call && message->call->envelope.on_done &&
		    (!oldest || message->stall.since < oldest->stall.since))
			oldest = message;
	}
	messenger->next_look = NEVER;
	if (!oldest)
		return;
	report_if_due(messenger, oldest, now);
	messenger->next_look = min_u64(
		oldest->stall.due, deadline_after(now, messenger->control->options->stall_warning));
}

static void await_change(struct messenger *messenger, const struct call *call, uint64_t *next_look)
{
	uint64_t now = clock_now();

	if (now >= *next_look) {
		report_stall(messenger, call, now);
		*next_look = deadline_after(now, messenger->control->options->stall_warning);
	}
	kvi_cond_wait_until(&messenger->changed, &messenger->lock, *next_look);
}

int kvi_call_await(struct messenger *messenger, struct call *call)
{
	uint64_t next_look =
		deadline_after(clock_now(), messenger->control->options->stall_warning);

	while (call->unfinished)
		await_change(messenger, call, &next_look);
	return take_result(messenger, call);
}

/* The library's own requests don't count: one may outlast the op that it was for. */
static bool has_outgoing(const struct messenger *messenger)
{
	for (uint32_t i = 0; i < messenger->outgoings.capacity; i++) {
		const struct outgoing *message = slab_at(&messenger->outgoings, i);

		if (message && !(message->call && message->call->is_system))
			return true;
	}
	return false;
}

unsigned kvi_messenger_drain(struct messenger *messenger)
{
	uint64_t next_look =
		deadline_after(clock_now(), messenger->control->options->stall_warning);
	unsigned pending = 0;

	pthread_mutex_lock(&messenger->lock);
	for (uint32_t i = 0; i < messenger->calls.capacity; i++) {
		const struct call *call = slab_at(&messenger->calls, i);

		pending += call && call->unfinished && !call->borrowed.release && !call->is_system;
	}
	while (!pending && has_outgoing(messenger))
		await_change(messenger, NULL, &next_look);
	pthread_mutex_unlock(&messenger->lock);
	return pending;
}
