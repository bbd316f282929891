/* Declarations. The scheduler checks and counts each one, so all that is kept here is the place. */
#include <stdio.h>

#include "base/array.h"
#include "worker/state.h"

static int make_spec(const struct kvl_key_spec *from_caller, struct spec *spec)
{
	struct kvl_key_spec given;
	int status = kvi_sized_copy(&given, sizeof(given), from_caller, "kvl_key_spec");

	if (status)
		return status;
	*spec = (struct spec){
		.count = given.count,
		.flags = given.flags,
		.dtype = given.dtype ? given.dtype : KVL_F32,
		.mode = given.mode ? given.mode : KVL_MODE_SYNC,
		.reduce = given.reduce ? given.reduce : KVL_REDUCE_SUM,
		.update = given.update ? given.update : KVL_UPDATE_ASSIGN,
	};
	if (given.name) /* one that is too long is left with no end, and refused */
		memcpy(spec->name, given.name, strnlen(given.name, sizeof(spec->name)));
	return kvi_spec_check(spec);
}

static bool placement_valid(const struct worker *worker, const struct spec *spec,
			    const struct control_placed *placed)
{
	if (!placed->stripe_bytes || placed->stripe_bytes > MAX_VALUE_BYTES ||
	    placed->stripe_bytes % dtype_size(spec->dtype) ||
	    div_up(spec_bytes(spec), placed->stripe_bytes) != placed->stripe_count)
		return false;
	for (unsigned i = 0; i < placed->stripe_count; i++)
		if (placed->lanes[i] >= worker->member->lane_count)
			return false;
	return true;
}

static struct kvl_key *new_key(struct worker *worker, const struct spec *spec,
			       const struct control_placed *placed)
{
	struct key_stripe *stripes = calloc(placed->stripe_count, sizeof(*stripes));
	struct kvl_key *key = stripes ? kvi_slab_take(&worker->keys) : NULL;

	if (!key) {
		free(stripes);
		return NULL;
	}
	*key = (struct kvl_key){
		.worker = worker,
		.id = placed->key,
		.spec = *spec,
		.stripe_bytes = placed->stripe_bytes,
		.stripe_count = placed->stripe_count,
		.stripes = stripes,
		.next_round = placed->round,
	};
	list_init(&key->waiting);
	for (unsigned i = 0; i < key->stripe_count; i++) {
		stripes[i].route = &worker->routes[placed->lanes[i]];
		stripes[i].span = stripe_span(spec, key->stripe_bytes, i);
	}
	return key;
}

static void post_undeclare(struct worker *worker, uint32_t id, uint32_t round)
{
	kvi_member_post(worker->member,
			&(struct control_message){.type = CONTROL_UNDECLARE, .item = {id, round}});
}

static int adopt(struct worker *worker, const struct spec *spec,
		 const struct control_placed *placed, kvl_key **adopted)
{
	struct kvl_key *key = NULL;

	if (!placement_valid(worker, spec, placed))
		return kvi_fail(-EPROTO, "key \"%s\": the scheduler's placement is impossible",
				spec->name);
	if (array_reserve(worker->keys_by_id, worker->key_capacity, placed->key + 1)) {
		key = worker->keys_by_id[placed->key];
		worker->keys_by_id[placed->key] = key = key ? key : new_key(worker, spec, placed);
	}
	if (!key) {
		post_undeclare(worker, placed->key, placed->round);
		return kvi_fail_memory("a key");
	}
	key->declarations++;
	key->placed_round = placed->round;
	*adopted = key;
	return 0;
}

int kvi_key_declare(struct worker *worker, const struct kvl_key_spec *given, kvl_key **key)
{
	struct control_message message = {.type = CONTROL_DECLARE};
	char purpose[KEY_NAME_MAX + 64];
	struct spec spec;
	int status = make_spec(given, &spec);

	if (status)
		return status;
	message.declare = spec;
	snprintf(purpose, sizeof(purpose), "for the scheduler and the servers to create key \"%s\"",
		 spec.name);
	pthread_mutex_lock(&worker->declare_lock);
	status = kvi_member_call(worker->member, &message, CONTROL_PLACED, purpose);
	if (!status) {
		kvi_worker_lock(worker);
		status = adopt(worker, &spec, &message.placed, key);
		worker_unlock(worker);
	}
	pthread_mutex_unlock(&worker->declare_lock);
	return status;
}

static int undeclare(struct worker *worker, struct kvl_key *key)
{
	if (!key->declarations)
		return kvi_fail(-EINVAL, "key \"%s\" was undeclared already", key->spec.name);
	if (key->declarations == 1 && (key->active || !list_empty(&key->waiting)))
		return kvi_fail(-EBUSY, "key \"%s\" has requests pending; wait for them",
				key->spec.name);
	/* Before the last, a round may be open that a later declarer has yet to join. */
	post_undeclare(worker, key->id,
		       key->declarations == 1 ? key->next_round : key->placed_round);
	if (--key->declarations)
		return 0;
	/* The slab keeps the memory, so a stale handle is recognised until it is used again. */
	worker->keys_by_id[key->id] = NULL;
	free(key->stripes);
	kvi_slab_give(&worker->keys, key);
	return 0;
}

int kvi_key_undeclare(kvl_key *key)
{
	struct worker *worker = key->worker;

	pthread_mutex_lock(&worker->declare_lock);
	kvi_worker_lock(worker);

	int status = undeclare(worker, key);

	worker_unlock(worker);
	pthread_mutex_unlock(&worker->declare_lock);
	return status;
}

kvl_node *kvi_key_node(const kvl_key *key)
{
	return key->worker->node;
}

void kvi_keys_destroy(struct worker *worker)
{
	for (size_t id = 0; id < worker->key_capacity; id++)
		if (worker->keys_by_id[id])
			free(worker->keys_by_id[id]->stripes);
	free(worker->keys_by_id);
}
