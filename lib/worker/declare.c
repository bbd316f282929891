/* The calls on a key itself. The scheduler checks and counts each declaration. */
#include "worker/declare.h"

#include <stdio.h>

#include "base/array.h"
#include "base/sized.h"
#include "wire/message.h"

int kvi_key_make_spec(const struct kvl_key_spec *from_caller, struct spec *spec)
{
	struct kvl_key_spec given;
	int status = sized_copy(kvl_key_spec, &given, from_caller);

	if (status)
		return status;
	*spec = (struct spec){
		.count = given.count,
		.flags = given.flags,
		.dtype = given.dtype ? given.dtype : KVL_F32,
		.mode = given.mode ? given.mode : KVL_MODE_SYNC,
		.reduce = given.reduce ? given.reduce : KVL_REDUCE_SUM,
		.update = given.update ? given.update : KVL_UPDATE_ASSIGN,
		.staleness = given.staleness,
		.compression = given.compression ? given.compression : KVL_COMPRESS_NONE,
		.threshold = given.compression == KVL_COMPRESS_2BIT && given.threshold == 0
				     ? 0.5F
				     : (float)given.threshold + 0,
		.init_range = given.init_range + 0, /* -0 is 0 */
		.seed = given.seed,
		.expire_after = given.expire_after,
		.admit_after = given.admit_after > 1 ? given.admit_after : 0,
	};
	if (given.name) /* one that is too long is left with no end, and refused */
		memcpy(spec->name, given.name, strnlen(given.name, sizeof(spec->name)));
	status = kvi_spec_check(spec);
	if (status || (!given.shape && !given.dimensions))
		return status;
	if (!given.shape || !kvi_shape_format(given.shape, given.dimensions, spec->shape))
		return kvi_fail(
			-EINVAL,
			"key \"%s\": shape must point to at most %d sizes, whose product is count",
			spec->name, MAX_DIMENSIONS);
	return kvi_spec_check(spec);
}

/* A declaration under way may have been given this very key, and not have its handle yet. */
void kvi_key_take_revocation(struct worker *worker, struct control_revoke order)
{
	if (!worker->declaring)
		kvi_dispatcher_revoke(&worker->dispatcher, order);
	else if (array_reserve(worker->revocations, worker->revocation_capacity,
			       worker->revocation_count + 1))
		worker->revocations[worker->revocation_count++] = order;
	else
		kvi_control_abort(worker->control, -ENOMEM, "ran out of memory for dropping a key");
}

static void end_declaring(struct worker *worker)
{
	worker->declaring = false;
	while (worker->revocation_count)
		kvi_dispatcher_revoke(&worker->dispatcher,
				      worker->revocations[--worker->revocation_count]);
}

int kvi_key_declare(struct worker *worker, const struct spec *spec, kvl_key **key)
{
	struct control_message message = {.type = CONTROL_DECLARE, .declare = *spec};
	char purpose[KEY_NAME_MAX + 64];

	snprintf(purpose, sizeof(purpose), "for the scheduler and the servers to create key \"%s\"",
		 spec->name);
	pthread_mutex_lock(&worker->declare_lock);
	worker_lock(worker);
	worker->declaring = true;
	worker_unlock(worker);

	int status = kvi_control_call(worker->control, &message, CONTROL_PLACED, purpose);

	worker_lock(worker);
	if (!status)
		status = kvi_keys_add(&worker->keys, spec, layout_of_key(spec), &message.placed,
				      key);

	struct failure failure = {0};

	kvi_failure_set(&failure, status, "%s", kvl_error());
	end_declaring(worker);
	worker_unlock(worker);
	status = kvi_failure_raise(&failure);
	pthread_mutex_unlock(&worker->declare_lock);
	return status;
}

int kvi_key_undeclare(kvl_key *key)
{
	struct worker *worker = key->worker;

	pthread_mutex_lock(&worker->declare_lock);
	worker_lock(worker);

	int status = kvi_keys_remove(&worker->keys, key);

	worker_unlock(worker);
	pthread_mutex_unlock(&worker->declare_lock);
	return status;
}

/*
 * The scheduler revokes the key everywhere, and the lanes refuse what waits on it. They free it
 * only when every worker has answered that it has no op on it, and will start none.
 */
int kvi_key_drop(struct worker *worker, const char *name)
{
	struct control_message message = {.type = CONTROL_DROP_KEY};
	char purpose[KEY_NAME_MAX + 64];

	kvi_text_copy(message.name, sizeof(message.name), name);
	snprintf(purpose, sizeof(purpose), "for the workers to let go of key \"%s\"", name);
	pthread_mutex_lock(&worker->declare_lock);

	int status = kvi_control_call(worker->control, &message, CONTROL_DROP_KEY, purpose);

	pthread_mutex_unlock(&worker->declare_lock);
	return status;
}

kvl_node *kvi_key_node(const kvl_key *key)
{
	return key->worker->node;
}

int kvi_key_check_rows(const kvl_key *key, size_t count, size_t bytes, const char *call)
{
	const struct spec *spec = &key->spec;

	if (!spec_is_table(spec))
		return kvi_fail(-EINVAL,
				"%s: key \"%s\" is no table: declare it with KVL_KEY_TABLE", call,
				spec->name);
	if (count > MAX_OP_ROWS || bytes != count * spec_bytes(spec))
		return kvi_fail(-EINVAL,
				"%s: the length is %zu bytes for %zu ids, but a row of table "
				"\"%s\" has %" PRIu64 " bytes, and an op at most %d rows",
				call, bytes, count, spec->name, spec_bytes(spec), MAX_OP_ROWS);
	return 0;
}

static bool servers_have(const struct worker *worker, const struct updater *updater)
{
	for (size_t i = 0; i < worker->known_count; i++)
		if (strcmp(worker->known_updaters[i].name, updater->name) == 0)
			return true;
	return updater->kind != KVL_UPDATE_CUSTOM;
}

/* Asking first means that a change never takes effect on only some of the servers. */
static int find_on_servers(struct worker *worker, const struct updater *updater)
{
	const struct kvl_part part = {updater, sizeof(*updater)};
	const struct kvl_envelope envelope = {.roles = KVL_SERVERS,
					      .rank = KVL_EVERY_RANK,
					      .part_count = 1,
					      .parts = &part,
					      .tag = SYSTEM_FIND_UPDATER};

	if (servers_have(worker, updater))
		return 0;
	worker_unlock(worker);

	int status = kvi_messenger_send(worker->messenger, &envelope, true);

	worker_lock(worker);
	if (!status &&
	    array_reserve(worker->known_updaters, worker->known_capacity, worker->known_count + 1))
		worker->known_updaters[worker->known_count++] = *updater;
	return status;
}

int kvi_key_find_updater(kvl_key *key, const struct kvl_updater *given)
{
	struct updater updater;
	int status =
		kvi_updater_make(given, key->spec.dtype, key->spec.flags & KVL_KEY_TABLE, &updater);

	worker_lock(key->worker);
	if (!status)
		status = find_on_servers(key->worker, &updater);
	worker_unlock(key->worker);
	return status ? kvi_fail(status, "key \"%s\": %s", key->spec.name, kvl_error()) : 0;
}

struct lookup {
	struct work work;
	struct worker *worker;
	uint64_t op; /* a handle, since a drop or the job's failure may end the op first */
	struct updater updater;
};

static int run_lookup(struct work *work)
{
	const struct lookup *lookup = container_of(work, struct lookup, work);
	struct worker *worker = lookup->worker;

	worker_lock(worker);
	kvi_dispatcher_end_lookup(&worker->dispatcher, lookup->op,
				  find_on_servers(worker, &lookup->updater));
	kvi_progress_wake(&worker->progress);
	worker_leave(worker);
	return 0;
}

int kvi_key_plan_lookup(struct worker *worker, struct op *op, const struct updater *updater,
			struct list *items)
{
	if (servers_have(worker, updater))
		return 0;
	if (kvi_messenger_is_own_thread(worker->messenger))
		return kvi_fail(-EDEADLK,
				"a handler can't be the first to use updater \"%s\", "
				"since its own thread would have to take the servers' replies",
				updater->name);

	int status = kvi_strands_reserve(worker->strands, STRAND_QUERIES);
	struct lookup *lookup = status ? NULL : malloc(sizeof(*lookup));

	if (!lookup)
		return status ? status : kvi_fail_memory("an op");
	*lookup = (struct lookup){
		.work = {.run = run_lookup, .strand = STRAND_QUERIES, .is_allocated = true},
		.worker = worker,
		.op = slab_handle(op),
		.updater = *updater};
	list_append(items, &lookup->work.node);
	op->needs_lookup = true;
	return 0;
}
