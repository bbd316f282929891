#include "cluster/orders.h"

#include <stdio.h>

static bool answer_call(struct member *member, const struct control_message *message)
{
	pthread_mutex_lock(&member->lock);

	struct control_message *call = member->awaited[message->type];

	if (call)
		*call = *message;
	member->awaited[message->type] = NULL;
	pthread_cond_broadcast(&member->changed);
	pthread_mutex_unlock(&member->lock);
	return call;
}

static bool serve(struct member *member, const struct control_message *message)
{
	return member->assign.server >= 0 && member->handler->serve(member->owner, message);
}

static bool work(struct member *member, const struct control_message *message)
{
	return member->assign.worker >= 0 && member->handler->work(member->owner, message);
}

static bool take_leave(struct member *member, const struct control_message *message)
{
	if ((int)message->item.id != member->assign.worker)
		return serve(member, message);
	return (member->assign.server < 0 || serve(member, message)) &&
	       answer_call(member, message);
}

/* False if the message has no place here. */
static bool dispatch(struct member *member, const struct control_message *message)
{
	switch (message->type) {
	case CONTROL_STALL:
		kvi_log(member->logger, LOG_WARN, "%s", message->text);
		return true;
	case CONTROL_RELAY:
	case CONTROL_TENANT:
		member->handler->relayed(member->owner, message);
		return true;
	case CONTROL_QUERY:
		member->handler->queried(member->owner, message->item.id);
		return true;
	case CONTROL_BARRIER:
	case CONTROL_PLACED:
	case CONTROL_DROP_KEY:
		return answer_call(member, message);
	case CONTROL_ECHO:
		if (message->item.round) /* it asks whether the worker is paused */
			return work(member, message);
		kvi_member_post(member, message);
		return true;
	case CONTROL_REVOKE:
		return (member->assign.server < 0 || serve(member, message)) &&
		       (member->assign.worker < 0 || work(member, message));
	case CONTROL_LEASE:
		return work(member, message);
	case CONTROL_PROBE:
	case CONTROL_CREATE:
	case CONTROL_DROP:
	case CONTROL_SEAT:
		return serve(member, message);
	case CONTROL_LEAVE:
		return take_leave(member, message);
	default:
		return false;
	}
}

static void carry_out(struct member *member, const struct control_message *message)
{
	char what[REASON_MAX];

	if (dispatch(member, message))
		return;
	snprintf(what, sizeof(what),
		 "found that %s broke the protocol: a message of type %u is out of place",
		 member->assign.scheduler, message->type);
	kvi_member_abort(member, -EPROTO, what);
}

void kvi_orders_take(struct member *member, const struct control_message *message)
{
	bool is_answer = message->type == CONTROL_BARRIER || message->type == CONTROL_PLACED;
	char encoded[CONTROL_MAX_BYTES];

	/* It only wakes its caller, so it is spared the other thread if it overtakes nothing. */
	if (is_answer && !kvi_workqueue_backlog(&member->orders))
		carry_out(member, message);
	else if (!kvi_workqueue_post(&member->orders, encoded,
				     kvi_control_encode(message, encoded)))
		kvi_member_abort(member, -ENOMEM, "ran out of memory for the scheduler's messages");
}

void kvi_orders_run(void *member, const char *encoded, size_t bytes)
{
	struct control_message message;

	if (kvi_control_decode(encoded, bytes, &message) > 0)
		carry_out(member, &message);
}
