#include "checkpoint/key.h"

#include <math.h>

#include "wire/stripes.h"

/* Keeps every size in bytes within a JSON integer and an off_t. */
#define MAX_SHARD_ELEMENTS (UINT64_C(1) << 56)

static const char *const holding_names[HOLDING_COUNT] = {"rows", "candidates", "deletions"};

const char *kvi_plane_name(enum plane plane)
{
	static const char *const names[PLANE_COUNT] = {"value",     "master", "state0", "state1",
						       "row_state", "ids",    "steps",  "counts"};

	return names[plane];
}

enum plane kvi_plane_named(const char *name)
{
	enum plane plane = 0;

	while (plane < PLANE_COUNT && strcmp(name, kvi_plane_name(plane)) != 0)
		plane++;
	return plane;
}

/* Readers of JSON lose the low bits of large numbers, and jansson has none above 2^63. */
static json_t *decimal_to_json(uint64_t number)
{
	return json_sprintf("%" PRIu64, number);
}

/* Gives the container, or releases it if filling it failed. */
static json_t *unless_failed(json_t *container, int failed)
{
	if (!failed)
		return container;
	json_decref(container);
	return NULL;
}

static json_t *true_or_absent(bool flag)
{
	return flag ? json_true() : NULL;
}

json_t *kvi_saved_updater_to_json(const struct updater *updater)
{
	struct updater copy = *updater;
	json_t *settings = json_object();
	int failed = 0;

	for (unsigned i = 0; kvi_updater_setting_name(i); i++)
		if (*kvi_updater_setting(&copy, i) != 0)
			failed |= json_object_set_new(settings, kvi_updater_setting_name(i),
						      json_real(*kvi_updater_setting(&copy, i)));
	return json_pack("{s:s, s:s*, s:b, s:o*, s:o*, s:o}", "kind",
			 kvi_update_name(updater->kind), "name",
			 updater->name[0] ? updater->name : NULL, "pytorch",
			 !!(updater->flags & KVL_UPDATER_PYTORCH), "nesterov",
			 true_or_absent(updater->flags & KVL_UPDATER_NESTEROV), "decoupled_decay",
			 true_or_absent(updater->flags & KVL_UPDATER_DECOUPLED_DECAY), "settings",
			 unless_failed(settings, failed));
}

static json_t *scope_to_json(const struct scope *scope)
{
	uint64_t end = scope->hashes.offset + scope->hashes.bytes;

	return json_pack("{s:s, s:[II], s:b}", "holds", holding_names[scope->holds], "hashes",
			 (json_int_t)scope->hashes.offset, (json_int_t)end, "base", scope->in_base);
}

static json_t *shard_to_json(const struct saved_shard *shard, bool of_table)
{
	json_t *planes = json_array();
	int failed = 0;

	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		if (has_plane(shard->planes, plane))
			failed |= json_array_append_new(planes, json_string(kvi_plane_name(plane)));

	json_t *record =
		json_pack("{s:I, s:o, s:I, s:o}", "server", (json_int_t)shard->server, "first",
			  decimal_to_json(shard->first), "units", (json_int_t)shard->units,
			  "planes", unless_failed(planes, failed));

	return of_table ? kvi_json_extend(record, scope_to_json(&shard->scope)) : record;
}

static json_t *history_to_json(const struct history *history)
{
	json_t *record = json_pack("{s:I, s:I, s:I}", "step", (json_int_t)history->step, "horizon",
				   (json_int_t)history->horizon, "expire_after",
				   (json_int_t)history->expire_after);

	if (history->lag)
		record = kvi_json_extend(record,
					 json_pack("{s:I}", "lag", (json_int_t)history->lag));
	return json_pack("{s:o}", "history", record);
}

/* A shape's text is JSON. */
static json_t *shape_to_json(const struct spec *spec)
{
	return spec->shape[0] ? json_loads(spec->shape, 0, NULL) : json_null();
}

json_t *kvi_saved_key_to_json(const struct saved_key *key)
{
	const struct spec *spec = &key->spec;
	json_t *shards = json_array();
	int failed = 0;

	for (size_t i = 0; i < key->shard_count; i++)
		failed |= json_array_append_new(
			shards, shard_to_json(&key->shards[i], spec_is_table(spec)));

	json_t *record = json_pack(
		"{s:s, s:s, s:I, s:o, s:b, s:o, s:f, s:o, s:I, s:b, s:o}", "name", spec->name,
		"dtype", dtype_name(spec->dtype), "count", (json_int_t)spec->count, "shape",
		shape_to_json(spec), "table", !!(spec->flags & KVL_KEY_TABLE), "seed",
		decimal_to_json(spec->seed), "init_range", spec->init_range, "updater",
		kvi_saved_updater_to_json(&key->updater), "step", (json_int_t)key->step, "written",
		key->written, "shards", unless_failed(shards, failed));

	return spec_is_table(spec) ? kvi_json_extend(record, history_to_json(&key->history))
				   : record;
}

static int setting_from_json(const char *name, const json_t *value, struct updater *updater)
{
	for (unsigned i = 0; kvi_updater_setting_name(i); i++) {
		if (json_is_number(value) && !strcmp(name, kvi_updater_setting_name(i))) {
			*kvi_updater_setting(updater, i) = json_number_value(value);
			return 0;
		}
	}
	return kvi_malformed("the setting \"%.64s\" is unknown or not a number", name);
}

static int updater_from_json(json_t *record, struct updater *updater)
{
	const char *kind, *name = "";
	json_t *settings;
	int pytorch, nesterov = 0, decoupled_decay = 0;
	int status = kvi_json_unpack(record, "{s:s, s?s, s:b, s?b, s?b, s:o}", "kind", &kind,
				     "name", &name, "pytorch", &pytorch, "nesterov", &nesterov,
				     "decoupled_decay", &decoupled_decay, "settings", &settings);

	if (status)
		return status;
	updater->flags = (pytorch ? KVL_UPDATER_PYTORCH : 0) |
			 (nesterov ? KVL_UPDATER_NESTEROV : 0) |
			 (decoupled_decay ? KVL_UPDATER_DECOUPLED_DECAY : 0);
	updater->kind = KVL_UPDATE_ASSIGN;
	while (kvi_update_name(updater->kind) && strcmp(kind, kvi_update_name(updater->kind)) != 0)
		updater->kind++;
	if (!kvi_update_name(updater->kind))
		return kvi_malformed("the updater \"%.64s\" is unknown", kind);
	/* A name that is too long is left with no end, which kvi_updater_check refuses. */
	memcpy(updater->name, name, strnlen(name, sizeof(updater->name)));
	if (!json_is_object(settings))
		return kvi_malformed("the updater's settings are not an object");
	for (void *at = json_object_iter(settings); at && !status;
	     at = json_object_iter_next(settings, at))
		status = setting_from_json(json_object_iter_key(at), json_object_iter_value(at),
					   updater);
	return status;
}

/* Takes its members out of the record. */
static int scope_from_json(json_t *record, struct scope *scope)
{
	json_int_t start, end;
	int in_base;
	const char *holds;
	int status = kvi_json_unpack(record, "{s:s, s:[II], s:b *}", "holds", &holds, "hashes",
				     &start, &end, "base", &in_base);

	if (status)
		return status;
	while (scope->holds < HOLDING_COUNT && strcmp(holds, holding_names[scope->holds]) != 0)
		scope->holds++;
	scope->hashes = (struct span){(uint64_t)start, (uint64_t)end - (uint64_t)start};
	scope->in_base = in_base;
	json_object_del(record, "base");
	json_object_del(record, "hashes");
	json_object_del(record, "holds");
	return 0;
}

static int shard_from_json(json_t *record, bool has_scope, struct saved_shard *shard)
{
	json_int_t server, units;
	const char *first;
	json_t *planes;
	int status = has_scope ? scope_from_json(record, &shard->scope) : 0;

	if (!has_scope)
		shard->scope.hashes.bytes = ROW_HASHES;
	if (!status)
		status = kvi_json_unpack(record, "{s:I, s:s, s:I, s:o}", "server", &server, "first",
					 &first, "units", &units, "planes", &planes);
	if (status)
		return status;
	if (server < 0 || server >= MAX_SERVERS || !kvi_decimal_parse(first, &shard->first) ||
	    !json_is_array(planes))
		return kvi_malformed("a shard has a bad server, first or planes");
	shard->server = (unsigned)server;
	shard->units = (uint64_t)units;
	for (size_t i = 0; i < json_array_size(planes); i++) {
		const char *name = json_string_value(json_array_get(planes, i));
		enum plane plane = kvi_plane_named(name ? name : "");

		if (plane == PLANE_COUNT || has_plane(shard->planes, plane))
			return kvi_malformed("a shard has an unknown or repeated plane");
		shard->planes |= 1U << plane;
	}
	if (shard->units && has_plane(shard->planes, PLANE_STEPS) != has_scope)
		return kvi_malformed("shard %" PRIu64 " has the wrong planes", shard->first);
	return 0;
}

static int shards_from_json(const json_t *list, bool have_scopes, struct saved_key *key)
{
	int status = 0;

	key->shard_count = json_array_size(list);
	if (!key->shard_count)
		return kvi_malformed("it has no shards");
	key->shards = calloc(key->shard_count, sizeof(*key->shards));
	if (!key->shards)
		return kvi_fail_memory("its shards");
	for (size_t i = 0; i < key->shard_count && !status; i++)
		status = shard_from_json(json_array_get(list, i), have_scopes, &key->shards[i]);
	return status;
}

static int shape_from_json(const json_t *list, struct spec *spec)
{
	size_t dimensions = json_array_size(list);
	bool valid = json_is_array(list) && dimensions <= MAX_DIMENSIONS;
	uint64_t sizes[MAX_DIMENSIONS];

	if (!list || json_is_null(list))
		return 0;
	for (size_t i = 0; valid && i < dimensions; i++) {
		sizes[i] = (uint64_t)json_integer_value(json_array_get(list, i));
		valid = (json_int_t)sizes[i] > 0;
	}
	if (!valid || !kvi_shape_format(sizes, dimensions, spec->shape))
		return kvi_malformed("its shape is not a list of sizes");
	return 0;
}

/* Without a record, the rows count as written at the updater's step. */
static int history_from_json(json_t *record, struct saved_key *key)
{
	json_int_t step = (json_int_t)key->step, horizon = step, expire_after = 0, lag = 0;
	int status =
		record ? kvi_json_unpack(record, "{s:I, s:I, s:I, s?I}", "step", &step, "horizon",
					 &horizon, "expire_after", &expire_after, "lag", &lag)
		       : 0;

	key->history = (struct history){(uint64_t)step, (uint64_t)horizon, (uint32_t)expire_after,
					(uint64_t)lag};
	if (!status && expire_after != key->history.expire_after)
		return kvi_malformed("its expire_after is out of range");
	return status;
}

static int about_key(int status, const struct saved_key *key)
{
	if (status)
		kvi_error_set("key \"%.*s\": %s", KEY_NAME_MAX, key->spec.name, kvl_error());
	return status;
}

int kvi_saved_key_from_json(json_t *record, unsigned version, struct saved_key *key)
{
	struct spec *spec = &key->spec;
	const char *name, *dtype, *seed;
	json_t *updater, *shards, *shape = NULL, *history = NULL;
	json_int_t count, step;
	int table, written;

	*key = (struct saved_key){0};

	int status = kvi_json_unpack(
		record, "{s:s, s:s, s:I, s?o, s:b, s:s, s:F, s:o, s:I, s:b, s:o, s?o}", "name",
		&name, "dtype", &dtype, "count", &count, "shape", &shape, "table", &table, "seed",
		&seed, "init_range", &spec->init_range, "updater", &updater, "step", &step,
		"written", &written, "shards", &shards, "history", &history);

	if (status)
		return status;
	memcpy(spec->name, name, strnlen(name, sizeof(spec->name)));
	spec->dtype = KVL_F32;
	while (dtype_valid(spec->dtype) && strcmp(dtype, dtype_name(spec->dtype)) != 0)
		spec->dtype++;
	spec->count = (uint64_t)count;
	spec->flags = table ? KVL_KEY_TABLE : 0;
	key->step = (uint64_t)step;
	key->written = written;
	if (!kvi_decimal_parse(seed, &spec->seed))
		status = kvi_malformed("its seed is not a 64-bit number");
	if (!status && (shape != NULL) != (version >= 2))
		status = kvi_malformed("it %s a shape, in version %u", shape ? "has" : "lacks",
				       version);
	if (!status && (history != NULL) != (table && version >= 3))
		status = kvi_malformed("it %s a history, in version %u", history ? "has" : "lacks",
				       version);
	if (!status && table)
		status = history_from_json(history, key);
	if (!status)
		status = shape_from_json(shape, spec);
	if (!status)
		status = updater_from_json(updater, &key->updater);
	if (!status)
		status = shards_from_json(shards, history != NULL, key);
	return status ? about_key(status, key) : kvi_saved_key_check(key);
}

static unsigned needed_planes(const struct spec *spec, enum holding holds)
{
	static const unsigned of_tables[HOLDING_COUNT] = {
		[HOLDS_ROWS] = 1U << PLANE_VALUE,
		[HOLDS_CANDIDATES] = 1U << PLANE_STEPS | 1U << PLANE_COUNTS,
		[HOLDS_DELETIONS] = 1U << PLANE_STEPS,
	};

	return spec_is_table(spec) ? 1U << PLANE_IDS | of_tables[holds] : 1U << PLANE_VALUE;
}

static unsigned optional_planes(const struct spec *spec)
{
	return 1U << PLANE_STATE0 | 1U << PLANE_STATE1 |
	       (dtype_size(spec->dtype) == 2 ? 1U << PLANE_MASTER : 0) |
	       (spec_is_table(spec) ? 1U << PLANE_ROW_STATE | 1U << PLANE_STEPS : 0);
}

static bool scope_is_valid(const struct scope *scope)
{
	return scope->holds < HOLDING_COUNT && scope->hashes.bytes &&
	       range_fits(scope->hashes.offset, scope->hashes.bytes, ROW_HASHES);
}

static int check_shard(const struct saved_key *key, const struct saved_shard *shard)
{
	const struct spec *spec = &key->spec;
	bool table = spec_is_table(spec);

	if (table && !scope_is_valid(&shard->scope))
		return kvi_malformed("shard %" PRIu64 " has a bad \"holds\" or \"hashes\"",
				     shard->first);

	unsigned needed = needed_planes(spec, shard->scope.holds);
	unsigned allowed = needed | (holds_rows(shard) ? optional_planes(spec) : 0);

	if (table ? shard->units > MAX_SHARD_ELEMENTS / spec->count
		  : !shard->units || !range_fits(shard->first, shard->units, spec->count))
		return kvi_malformed("shard %" PRIu64 " can't have %" PRIu64 " units", shard->first,
				     shard->units);
	if (shard->planes & ~allowed || (shard->units && needed & ~shard->planes))
		return kvi_malformed("shard %" PRIu64 " has the wrong planes", shard->first);
	return 0;
}

static int check_fields(const struct saved_key *key)
{
	const struct spec *spec = &key->spec;

	if (!kvi_text_is_name(spec->name, sizeof(spec->name)))
		return kvi_malformed("a name must have 1 to %d bytes of printable UTF-8",
				     KEY_NAME_MAX);
	if (!dtype_valid(spec->dtype))
		return kvi_malformed("its dtype is unknown");
	if (!spec->count || spec->count > MAX_VALUE_BYTES / dtype_size(spec->dtype))
		return kvi_malformed("its count is out of range");
	if (!kvi_shape_holds(spec->shape, spec->count))
		return kvi_malformed("its shape doesn't fit its count");
	if (!isfinite(spec->init_range) || spec->init_range < 0)
		return kvi_malformed("its init_range is out of range");
	if (key->step > INT64_MAX || key->history.step > INT64_MAX)
		return kvi_malformed("its step is out of range");
	if (key->history.horizon > key->history.step + 1)
		return kvi_malformed("its horizon is past its next step");
	if (key->history.lag > key->history.step)
		return kvi_malformed("its lag is more than its step");
	return kvi_updater_check(&key->updater, spec->dtype, spec_is_table(spec)) ? -EBADMSG : 0;
}

int kvi_saved_key_check(const struct saved_key *key)
{
	int status = check_fields(key);

	for (size_t i = 0; i < key->shard_count && !status; i++)
		status = check_shard(key, &key->shards[i]);
	return about_key(status, key);
}

static int check_cover(const struct saved_key *key)
{
	bool table = key->spec.flags & KVL_KEY_TABLE;
	bool with_master = false, without_master = false;
	uint64_t covered = 0;

	for (size_t i = 0; i < key->shard_count; i++) {
		const struct saved_shard *shard = &key->shards[i];

		if (i && shard->first <= shard[-1].first)
			return kvi_malformed("its shards are repeated or out of order");
		if (!table && shard->first != covered)
			return kvi_malformed(
				"its shards overlap or leave a gap at element %" PRIu64,
				min_u64(shard->first, covered));
		covered += shard->units;
		if (!shard->units || !holds_rows(shard))
			continue;
		with_master |= has_plane(shard->planes, PLANE_MASTER);
		without_master |= !has_plane(shard->planes, PLANE_MASTER);
	}
	if (!table && covered != key->spec.count)
		return kvi_malformed("its shards leave a gap at element %" PRIu64, covered);
	if (with_master && without_master)
		return kvi_malformed("only some of its shards have a master copy");
	return 0;
}

int kvi_saved_key_check_whole(const struct saved_key *key)
{
	return about_key(check_cover(key), key);
}

static int compare_name_to_key(const void *name, const void *key)
{
	return strcmp(name, ((const struct saved_key *)key)->spec.name);
}

struct saved_key *kvi_saved_key_find(const struct checkpoint *checkpoint, const char *name)
{
	if (!checkpoint->key_count)
		return NULL;
	return bsearch(name, checkpoint->keys, checkpoint->key_count, sizeof(*checkpoint->keys),
		       compare_name_to_key);
}
