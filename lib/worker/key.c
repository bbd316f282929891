/* Declarations. The scheduler checks and counts each one, so all that is kept here is the place. */
#include <stdio.h>

#include "base/array.h"
#include "wire/message.h"
#include "worker/state.h"

static int make_spec(const struct kvl_key_spec *from_caller, struct spec *spec)
{
	struct kvl_key_spec given;
	int status = kvi_sized_copy(&given, sizeof(given), offsetof(struct kvl_key_spec, shape),
				    from_caller, "kvl_key_spec");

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

static bool placement_valid(const struct worker *worker, const struct spec *spec,
			    const struct control_placed *placed)
{
	if (!spec_is_table(spec) &&
	    (!placed->stripe_bytes || placed->stripe_bytes > MAX_VALUE_BYTES ||
	     placed->stripe_bytes % CACHE_LINE ||
	     div_up(spec_bytes(spec), placed->stripe_bytes) != placed->stripe_count))
		return false;
	for (unsigned i = 0; i < placed->stripe_count; i++)
		if (placed->lanes[i] >= worker->control->lane_count)
			return false;
	return true;
}

static struct kvl_key *new_key(struct worker *worker, const struct spec *spec,
			       const struct control_placed *placed)
{
	struct key_stripe *stripes = calloc(placed->stripe_count, sizeof(*stripes));
	struct kvl_key *key = stripes ? slab_take(&worker->keys) : NULL;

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
		if (!spec_is_table(spec))
			stripes[i].span = stripe_span(spec, key->stripe_bytes, i);
	}
	return key;
}

static void post_undeclare(struct worker *worker, uint32_t id, uint32_t round)
{
	kvi_control_post(worker->control,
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
	kvi_worker_lock(worker);
	worker->declaring = true;
	worker_unlock(worker);
	status = kvi_control_call(worker->control, &message, CONTROL_PLACED, purpose);
	kvi_worker_lock(worker);
	if (!status)
		status = adopt(worker, &spec, &message.placed, key);

	struct failure failure = {0};

	kvi_failure_set(&failure, status, "%s", kvl_error());
	kvi_keys_end_declaring(worker);
	worker_unlock(worker);
	status = kvi_failure_raise(&failure);
	pthread_mutex_unlock(&worker->declare_lock);
	return status;
}

static void free_key(struct worker *worker, struct kvl_key *key)
{
	free(key->stripes);
	free(key->residual);
	free(key->next_residual);
	slab_give(&worker->keys, key);
}

static int undeclare(struct worker *worker, struct kvl_key *key)
{
	if (!key->declarations)
		return kvi_fail(-EINVAL, "key \"%s\" was undeclared already", key->spec.name);
	if (key->declarations == 1 && (key->active || !list_empty(&key->waiting)))
		return kvi_fail(-EBUSY, "key \"%s\" has requests pending; wait for them",
				key->spec.name);
	/* Before the last, a round may be open that a later declarer has yet to join. */
	if (!key->is_dropped)
		post_undeclare(worker, key->id,
			       key->declarations == 1 ? key->next_round : key->placed_round);
	if (--key->declarations)
		return 0;
	/* The slab keeps the memory, so a stale handle is recognised until it is used again. */
	if (!key->is_dropped)
		worker->keys_by_id[key->id] = NULL;
	free_key(worker, key);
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

unsigned kvi_key_stripes(const kvl_key *key)
{
	return key->stripe_count;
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

/* Asking first means that a change never takes effect on only some of the servers. */
static int find_on_servers(struct worker *worker, const struct updater *updater)
{
	const struct kvl_envelope envelope = {.roles = KVL_SERVERS,
					      .rank = KVL_EVERY_RANK,
					      .part_count = 1,
					      .parts =
						      &(struct kvl_part){updater, sizeof(*updater)},
					      .tag = SYSTEM_FIND_UPDATER};

	for (size_t i = 0; i < worker->known_count; i++)
		if (strcmp(worker->known_updaters[i].name, updater->name) == 0)
			return 0;

	int status = kvi_messenger_send(worker->messenger, &envelope, true, NULL);

	if (!status &&
	    array_reserve(worker->known_updaters, worker->known_capacity, worker->known_count + 1))
		worker->known_updaters[worker->known_count++] = *updater;
	return status;
}

int kvi_key_set_updater(kvl_key *key, const struct kvl_updater *given, kvl_request *request)
{
	struct worker *worker = key->worker;
	struct updater updater;
	int status = kvi_updater_make(given, key->spec.dtype, &updater);

	if (!status && updater.kind == KVL_UPDATE_CUSTOM) {
		pthread_mutex_lock(&worker->declare_lock);
		status = find_on_servers(worker, &updater);
		pthread_mutex_unlock(&worker->declare_lock);
	}
	if (status)
		return kvi_fail(status, "key \"%s\": %s", key->spec.name, kvl_error());
	return kvi_submit(worker, &KVL_OP(.kind = OP_SET_UPDATER, .key = key, .src = &updater), 1,
			  FORM_OWN, request);
}

void kvi_keys_clear_residuals(struct worker *worker)
{
	kvi_worker_lock(worker);
	for (size_t id = 0; id < worker->key_capacity; id++) {
		const struct kvl_key *key = worker->keys_by_id[id];

		if (key && key->residual)
			memset(key->residual, 0, key->spec.count * sizeof(float));
	}
	worker_unlock(worker);
}

void kvi_keys_destroy(struct worker *worker)
{
	for (uint32_t index = 0; index < worker->keys.capacity; index++)
		if (slab_at(&worker->keys, index))
			free_key(worker, slab_at(&worker->keys, index));
	free(worker->keys_by_id);
	free(worker->known_updaters);
	free(worker->revocations);
}
