#include "worker/key.h"

#include "base/array.h"

void kvi_keys_init(struct keys *keys, struct worker *worker, struct routes *routes)
{
	*keys = (struct keys){.worker = worker, .routes = routes};
	kvi_slab_init(&keys->slab, sizeof(struct kvl_key));
}

/* The slab keeps the memory, so a stale handle is recognised until it is used again. */
static void free_key(struct keys *keys, struct kvl_key *key)
{
	free(key->stripes);
	free(key->residual);
	free(key->next_residual);
	slab_give(&keys->slab, key);
}

void kvi_keys_destroy(struct keys *keys)
{
	slab_for_each(struct kvl_key, key, &keys->slab)
		free_key(keys, key);
	kvi_slab_destroy(&keys->slab);
	free(keys->by_id);
}

static bool placement_valid(const struct keys *keys, const struct spec *spec,
			    const struct control_placed *placed)
{
	if (!kvi_stripes_valid(spec, placed->weights, placed->stripe_count))
		return false;
	for (unsigned i = 0; i < placed->stripe_count; i++)
		if (placed->lanes[i] >= keys->routes->count)
			return false;
	return true;
}

static struct kvl_key *new_key(struct keys *keys, const struct spec *spec,
			       const struct layout *layout, const struct control_placed *placed)
{
	struct key_stripe *stripes = calloc(placed->stripe_count, sizeof(*stripes));
	struct kvl_key *key = stripes ? slab_take(&keys->slab) : NULL;
	struct span spans[MAX_STRIPES];

	if (!key) {
		free(stripes);
		return NULL;
	}
	*key = (struct kvl_key){
		.worker = keys->worker,
		.layout = layout,
		.id = placed->key,
		.stripe_count = placed->stripe_count,
		.stripes = stripes,
		.is_shared_out =
			placed->stripe_count > 1 && keys->routes->control->assign.max_workers > 1,
		.next_round = placed->round,
		.spec = *spec,
	};
	list_init(&key->waiting);
	list_init(&key->in_place);
	kvi_stripes_cut(spec, placed->weights, key->stripe_count, spans);
	for (unsigned i = 0; i < key->stripe_count; i++) {
		stripes[i].route = &keys->routes->to[placed->lanes[i]];
		stripes[i].span = spans[i];
	}
	return key;
}

static void post_undeclare(const struct keys *keys, uint32_t id, uint32_t round)
{
	kvi_control_post(keys->routes->control,
			 &(struct control_message){.type = CONTROL_UNDECLARE, .item = {id, round}});
}

int kvi_keys_add(struct keys *keys, const struct spec *spec, const struct layout *layout,
		 const struct control_placed *placed, struct kvl_key **added)
{
	struct kvl_key *key = keys_find(keys, placed->key);

	if (!placement_valid(keys, spec, placed))
		return kvi_fail(-EPROTO, "key \"%s\": the scheduler's placement is impossible",
				spec->name);
	if (!key && array_reserve(keys->by_id, keys->capacity, placed->key + 1))
		key = keys->by_id[placed->key] = new_key(keys, spec, layout, placed);
	if (!key) {
		post_undeclare(keys, placed->key, placed->round);
		return kvi_fail_memory("a key");
	}
	key->declarations++;
	key->placed_round = placed->round;
	*added = key;
	return 0;
}

int kvi_keys_remove(struct keys *keys, struct kvl_key *key)
{
	if (!key->declarations)
		return kvi_fail(-EINVAL, "key \"%s\" was undeclared already", key->spec.name);
	if (key->declarations == 1 && key->users)
		return kvi_fail(-EBUSY, "key \"%s\" has requests pending; wait for them",
				key->spec.name);
	/* Before the last, a round may be open that a later declarer has yet to join. */
	if (!key->is_dropped)
		post_undeclare(keys, key->id,
			       key->declarations == 1 ? key->next_round : key->placed_round);
	if (--key->declarations)
		return 0;
	if (!key->is_dropped)
		keys->by_id[key->id] = NULL;
	free_key(keys, key);
	return 0;
}

void kvi_keys_let_go(struct keys *keys, uint32_t id)
{
	if (id < keys->capacity)
		keys->by_id[id] = NULL;
	kvi_control_post(keys->routes->control,
			 &(struct control_message){.type = CONTROL_REVOKE, .revoke.key = id});
}

void kvi_keys_restart_rounds(struct keys *keys)
{
	slab_for_each(struct kvl_key, key, &keys->slab)
		key->next_round = key->placed_round = 0;
}

void kvi_keys_note_restore(struct keys *keys, const char *only)
{
	slab_for_each(struct kvl_key, key, &keys->slab) {
		if (*only && strcmp(key->spec.name, only) != 0)
			continue;
		key->state_tag = 0;
		if (key->residual && !key->is_dropped)
			memset(key->residual, 0, key->spec.count * sizeof(float));
	}
}
