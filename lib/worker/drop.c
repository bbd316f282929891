/* SPDX-License-Identifier: Apache-2.0 */
/*
 * kvl_drop. The scheduler revokes the key everywhere, and the lanes refuse what waits on it. They
 * free it only when every worker has answered that it has no op on it, and will start none.
 */
#include <stdio.h>

#include "base/array.h"
#include "worker/state.h"

int kvi_key_drop(struct worker *worker, const char *name)
{
	struct control_message message = {.type = CONTROL_DROP_KEY};
	char purpose[KEY_NAME_MAX + 64];

	if (!kvi_text_is_name(name, sizeof(message.name)))
		return kvi_fail(-EINVAL,
				"kvl_drop: a key's name has 1 to %d bytes of printable UTF-8",
				KEY_NAME_MAX);
	kvi_text_copy(message.name, sizeof(message.name), name);
	snprintf(purpose, sizeof(purpose), "for the workers to let go of key \"%s\"", name);
	pthread_mutex_lock(&worker->declare_lock);

	int status = kvi_control_call(worker->control, &message, CONTROL_DROP_KEY, purpose);

	pthread_mutex_unlock(&worker->declare_lock);
	return status;
}

static void answer(struct worker *worker, uint32_t id)
{
	kvi_control_post(worker->control,
			 &(struct control_message){.type = CONTROL_REVOKE, .revoke.key = id});
}

/* The handle stays until it is undeclared, but its id may go to another key. */
void kvi_key_let_go(struct kvl_key *key)
{
	key->worker->keys_by_id[key->id] = NULL;
	answer(key->worker, key->id);
}

static void revoke_key(struct worker *worker, struct control_revoke order)
{
	struct kvl_key *key =
		order.key < worker->key_capacity ? worker->keys_by_id[order.key] : NULL;

	if (!key) {
		answer(worker, order.key);
		return;
	}
	key->is_dropped = true;
	key->dropper = order.dropper;
	kvi_ops_refuse_waiting(key, kvi_key_check_not_dropped(key));
	if (!key->active)
		kvi_key_let_go(key);
}

/* A declaration under way may have been given this very key, and not have its handle yet. */
void kvi_key_take_revocation(struct worker *worker, struct control_revoke order)
{
	if (!worker->declaring)
		revoke_key(worker, order);
	else if (array_reserve(worker->revocations, worker->revocation_capacity,
			       worker->revocation_count + 1))
		worker->revocations[worker->revocation_count++] = order;
	else
		kvi_control_abort(worker->control, -ENOMEM, "ran out of memory for dropping a key");
}

void kvi_keys_end_declaring(struct worker *worker)
{
	worker->declaring = false;
	while (worker->revocation_count)
		revoke_key(worker, worker->revocations[--worker->revocation_count]);
}

int kvi_key_check_not_dropped(const struct kvl_key *key)
{
	return key->is_dropped ? kvi_fail(-ENOENT, "key \"%s\" was dropped by worker %u",
					  key->spec.name, key->dropper)
			       : 0;
}
