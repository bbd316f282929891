#include "cluster/orders.h"

#include <stdio.h>

static bool answer_call(struct control_client *control, const struct control_message *message)
{
	pthread_mutex_lock(&control->lock);

	struct control_message *call = control->awaited[message->type];

	if (call)
		*call = *message;
	control->awaited[message->type] = NULL;
	pthread_cond_broadcast(&control->changed);
	pthread_mutex_unlock(&control->lock);
	return call;
}

static bool serve(struct control_client *control, const struct control_message *message)
{
	return control->assign.server >= 0 && control->handler->serve(control->owner, message);
}

static bool work(struct control_client *control, const struct control_message *message)
{
	return control->assign.worker >= 0 && control->handler->work(control->owner, message);
}

static bool take_leave(struct control_client *control, const struct control_message *message)
{
	if ((int)message->item.id != control->assign.worker)
		return serve(control, message);
	return (control->assign.server < 0 || serve(control, message)) &&
	       answer_call(control, message);
}

/* False if the message has no place here. */
static bool dispatch(struct control_client *control, const struct control_message *message)
{
	switch (message->type) {
	case CONTROL_STALL:
		kvi_log(control->logger, LOG_WARN, "%s", message->text);
		return true;
	case CONTROL_RELAY:
	case CONTROL_INCARNATION:
		control->handler->relayed(control->owner, message);
		return true;
	case CONTROL_QUERY:
		control->handler->queried(control->owner, message->item.id);
		return true;
	case CONTROL_BARRIER:
	case CONTROL_PLACED:
	case CONTROL_DROP_KEY:
		return answer_call(control, message);
	case CONTROL_ECHO:
		if (message->item.round) /* it asks whether the worker is paused */
			return work(control, message);
		kvi_control_post(control, message);
		return true;
	case CONTROL_REVOKE:
		return (control->assign.server < 0 || serve(control, message)) &&
		       (control->assign.worker < 0 || work(control, message));
	case CONTROL_LEASE:
	case CONTROL_CONTACT:
		return work(control, message);
	case CONTROL_PROBE:
	case CONTROL_CREATE:
	case CONTROL_DROP:
	case CONTROL_RANK:
	case CONTROL_ORPHAN:
		return serve(control, message);
	case CONTROL_LEAVE:
		return take_leave(control, message);
	default:
		return false;
	}
}

static void carry_out(struct control_client *control, const struct control_message *message)
{
	char what[REASON_MAX];

	if (dispatch(control, message))
		return;
	snprintf(what, sizeof(what),
		 "found that %s broke the protocol: a message of type %u is out of place",
		 control->assign.scheduler, message->type);
	kvi_control_abort(control, -EPROTO, what);
}

void kvi_orders_take(struct control_client *control, const struct control_message *message)
{
	bool is_answer = message->type == CONTROL_BARRIER || message->type == CONTROL_PLACED;
	char encoded[CONTROL_MAX_BYTES];

	/* It only wakes its caller, so it is spared the other thread if it overtakes nothing. */
	if (is_answer && !kvi_workqueue_backlog(&control->orders))
		carry_out(control, message);
	else if (!kvi_workqueue_post(&control->orders, encoded,
				     kvi_control_encode(message, encoded)))
		kvi_control_abort(control, -ENOMEM,
				  "ran out of memory for the scheduler's messages");
}

void kvi_orders_run(void *control, const char *encoded, size_t bytes)
{
	struct control_message message;

	if (kvi_control_decode(encoded, bytes, &message) > 0)
		carry_out(control, &message);
}
