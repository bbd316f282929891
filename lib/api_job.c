/* The calls that involve other nodes rather than a key: barriers, messages and checkpoints. */
#include "node.h"

int kvl_barrier_among(kvl_node *node, uint32_t roles)
{
	if (node && !roles) /* which in an op is the default */
		return kvi_check_roles(roles, __func__);
	return kvi_node_call(node, KVL_OP(.kind = KVL_OP_BARRIER, .flags = roles));
}

int kvl_barrier(kvl_node *node)
{
	int status = check_worker(node, __func__);

	return status ? status : kvl_barrier_among(node, KVL_WORKERS);
}

int kvl_send(kvl_node *node, const struct kvl_envelope *envelope, kvl_request *request)
{
	struct kvl_envelope own;
	int status = node_check(node, __func__);

	if (request)
		*request = 0;
	if (!status && request)
		return kvi_node_submit(node, &KVL_OP(.kind = KVL_OP_SEND, .src = envelope), 1, NULL,
				       request);
	if (!status)
		status = kvi_node_read_envelope(node, envelope, &own);
	return status ? status
		      : node_returns(node, kvi_messenger_send(node->messenger, &own, false));
}

int kvl_on_message(kvl_node *node, void (*handler)(void *context, struct kvl_message *request),
		   void *context)
{
	int status = node_check(node, __func__);

	if (status)
		return status;
	if (!handler)
		return check_given(NULL, "handler", __func__);
	if (node->worker)
		kvi_worker_listen(node->worker);
	return kvi_messenger_set_handler(node->messenger, handler, context);
}

int kvl_reply(kvl_node *node, struct kvl_message *request, const struct kvl_part *parts,
	      size_t count)
{
	int status = node_check(node, __func__);

	if (!status)
		status = check_given(request, "request", __func__);
	return status ? status : kvi_messenger_reply(node->messenger, request, parts, count);
}

int kvl_reply_in_place(kvl_node *node, struct kvl_message *request, const struct kvl_part *parts,
		       size_t count, void (*release)(void *context), void *context)
{
	int status = node_check(node, __func__);

	if (!status)
		status = check_given(request, "request", __func__);
	if (!status && !release)
		status = check_given(NULL, "release", __func__);
	return status ? status
		      : kvi_messenger_reply_in_place(node->messenger, request, parts, count,
						     &(struct borrowed){release, context});
}

int kvl_keep(const struct kvl_message *message, kvl_kept **kept)
{
	if (!kept)
		return check_given(NULL, "kept", __func__);
	*kept = message ? kvi_contents_keep(message) : NULL;
	return check_given(message, "message", __func__);
}

void kvl_release(kvl_kept *kept)
{
	if (kept)
		kvi_contents_release(kept);
}

int kvl_register_updater(kvl_node *node, const char *name, unsigned states,
			 void (*update)(void *context, const struct kvl_update_call *call),
			 void *context)
{
	struct custom_updater updater = {.states = states, .update = update, .context = context};
	int status = node_check(node, __func__);

	if (status)
		return status;
	if (!node->server && (!node->worker || node->options.servers))
		return kvi_fail(-EPERM, "%s: %s runs no server", __func__, node->logger.name);
	if (!name || !kvi_text_is_name(name, sizeof(updater.name)))
		return kvi_fail(-EINVAL, "%s: the name must have 1 to %d bytes of printable UTF-8",
				__func__, UPDATER_NAME_MAX);
	if (states > MAX_STATES)
		return kvi_fail(-EINVAL, "%s: states is %u, but must be 0 to %d", __func__, states,
				MAX_STATES);
	if (!update)
		return check_given(NULL, "update", __func__);
	kvi_text_copy(updater.name, sizeof(updater.name), name);
	/* In a joint job every worker runs one program, and can't know whether it has a server. */
	return node->server ? kvi_service_register(&node->server->service, &updater) : 0;
}

int kvl_save(kvl_node *node, const char *folder, const void *blob, size_t bytes)
{
	return kvi_node_call(
		node, KVL_OP(.kind = KVL_OP_SAVE, .name = folder, .src = blob, .bytes = bytes));
}

int kvl_save_changes(kvl_node *node, const char *folder, const void *blob, size_t bytes)
{
	return kvi_node_call(node, KVL_OP(.kind = KVL_OP_SAVE, .name = folder, .src = blob,
					  .bytes = bytes, .flags = KVL_OP_CHANGES));
}

int kvl_restore(kvl_node *node, const char *folder, void *blob, size_t *bytes)
{
	return kvi_node_call(
		node, KVL_OP(.kind = KVL_OP_RESTORE, .name = folder, .dst = blob, .length = bytes));
}

int kvl_restore_key(kvl_node *node, const char *folder, const char *name)
{
	/* With no name, the op would load every key. */
	return kvi_node_call(
		node, KVL_OP(.kind = KVL_OP_RESTORE, .name = folder, .src = name ? name : ""));
}

int kvl_read_blob(kvl_node *node, const char *folder, void *blob, size_t *bytes)
{
	return kvi_node_call(node, KVL_OP(.kind = KVL_OP_READ_BLOB, .name = folder, .dst = blob,
					  .length = bytes));
}
