#include "model.h"

#include "checkpoint/base.h"
#include "checkpoint/read.h"
#include "wire/stripes.h"

#define TABLE .flags = KVL_KEY_TABLE
enum { READ_UNITS = 7 };

struct model varied_model(void)
{
	static const struct model_key keys[] = {
		{{.name = "../up/\"quoted\"\\", .dtype = KVL_U8, .count = 3}, .step = 0},
		{{.name = "a:value:0", .dtype = KVL_I8, .count = 1, .shape = "[]"}, .step = 1},
		{{.name = "a", .dtype = KVL_I64, .count = 9}, {.kind = KVL_UPDATE_ADD}, .step = 2},
		{{.name = "counts", .dtype = KVL_I32, .count = 33},
		 {.kind = KVL_UPDATE_CUSTOM,
		  .name = "d\xc3\xa9"
			  "cay",
		  .rescale = -0.5},
		 .step = INT64_MAX,
		 .extra_planes = STATES},
		{{.name = "double", .dtype = KVL_F64, .count = 50, .shape = "[5,2,5]"},
		 {KVL_UPDATE_ADAM, KVL_UPDATER_PYTORCH, 1.0 / 3, 1e-300, 1, 5, 0, 0.9, 0.999,
		  5e-324, .name = ""},
		 .step = 10,
		 .extra_planes = STATES},
		{{.name = "half", .dtype = KVL_F16, .count = 101},
		 {.kind = KVL_UPDATE_SGD, .learning_rate = 0.1, .rescale = 1, .momentum = 0.9},
		 .step = 5,
		 .extra_planes = MASTER | STATE0},
		{{.name = "\xe9\x87\x8d\xe3\x81\xbf", .dtype = KVL_F32, .count = 1000},
		 {.kind = KVL_UPDATE_ADAGRAD, .epsilon = 1e-7},
		 .step = 7,
		 .extra_planes = STATE0},
		{{.name = "rows",
		  TABLE,
		  .dtype = KVL_BF16,
		  .count = 3,
		  .shape = "[1,3]",
		  .seed = UINT64_MAX - 1,
		  .init_range = 0.01},
		 {.kind = KVL_UPDATE_ADAMW, .flags = KVL_UPDATER_PYTORCH, .beta1 = 0.8},
		 .step = 3,
		 .rows = 200,
		 .extra_planes = MASTER | STATES},
		{{.name = "one row", TABLE, .dtype = KVL_I8, .count = 1, .shape = "[]"},
		 .step = 1,
		 .rows = 1},
		{{.name = "no rows", TABLE, .dtype = KVL_F32, .count = 4}, .step = 0},
	};

	return MODEL(keys, "epoch 3");
}

struct model small_model(void)
{
	static const struct model_key keys[] = {
		{{.name = "t", TABLE, .dtype = KVL_F16, .count = 2, .seed = 9}, .rows = 3},
		{{.name = "w", .dtype = KVL_F32, .count = 6, .shape = "[2,3]"},
		 {.kind = KVL_UPDATE_SGD, .momentum = 0.5},
		 .step = 4,
		 .extra_planes = STATE0},
	};

	return MODEL(keys, "blob");
}

static bool is_table(const struct model_key *key)
{
	return key->spec.flags & KVL_KEY_TABLE;
}

static const struct updater *rule_of(const struct model_key *key)
{
	static const struct updater assign = {.kind = KVL_UPDATE_ASSIGN};

	return key->updater.kind ? &key->updater : &assign;
}

uint64_t model_units(const struct model_key *key)
{
	return is_table(key) ? key->rows : key->spec.count;
}

unsigned model_planes(const struct model_key *key)
{
	return 1U << PLANE_VALUE | (is_table(key) ? ROW_INDEX : 0) | key->extra_planes;
}

/* Ids rise with the row, and reach past 2^63. */
static uint64_t model_id(uint64_t row)
{
	return row < 100 ? row : UINT64_C(1) << 63 | row;
}

void model_fill(const struct model_key *key, enum plane plane, uint64_t unit, void *to)
{
	size_t bytes = plane_unit_bytes(&key->spec, plane);
	uint64_t word = unit * PLANE_COUNT + plane;

	for (const char *c = key->spec.name; *c; c++)
		word = word * 31 + (unsigned char)*c;
	for (size_t done = 0; done < bytes; done += sizeof(word)) {
		word = (word ^ word >> 29) * UINT64_C(0x9e3779b97f4a7c15) + 1;
		if (plane == PLANE_IDS)
			word = model_id(unit);
		if (plane == PLANE_STEPS)
			word = 1 + unit % (key->step + 1);
		memcpy((char *)to + done, &word, min_u64(sizeof(word), bytes - done));
	}
}

/* Tensors are cut into runs. Rows are dealt out in turn, and lie in a shard in falling order. */
static struct shard make_shard(const struct model_key *key, uint64_t index, uint64_t count)
{
	uint64_t total = model_units(key);
	struct shard shard = {.spec = &key->spec,
			      .updater = rule_of(key),
			      .step = key->step,
			      .written = key->step > 0,
			      .planes = model_planes(key),
			      .scope.hashes.bytes = ROW_HASHES,
			      .history.step = is_table(key) ? key->step : 0};

	shard.first = is_table(key) ? UINT64_MAX - index : total * index / count;
	shard.units = is_table(key) ? (total + count - 1 - index) / count
				    : total * (index + 1) / count - shard.first;
	for (enum plane plane = 0; plane < PLANE_COUNT; plane++) {
		if (!has_plane(shard.planes, plane) || !shard.units)
			continue;

		size_t unit_bytes = plane_unit_bytes(&key->spec, plane);
		char *data = zalloc(shard.units * unit_bytes);

		for (uint64_t i = 0; i < shard.units; i++)
			model_fill(key, plane,
				   is_table(key) ? index + (shard.units - 1 - i) * count
						 : shard.first + i,
				   data + i * unit_bytes);
		shard.data[plane] = data;
	}
	return shard;
}

int save_shards(struct save *save, const struct shard *shards, size_t count)
{
	char *report;
	int status = kvi_checkpoint_write(&save->draft, save->servers, shards, count,
					  &(struct base){0}, NULL, &report);

	if (status)
		return status;
	if (!save->reports)
		save->reports = zalloc(MAX_SERVERS * sizeof(*save->reports));
	save->reports[save->servers++] = (struct kvl_part){report, strlen(report)};
	return 0;
}

int model_write(struct model model, const char *folder, unsigned servers, unsigned lanes,
		struct save *save)
{
	struct shard *shards = zalloc(model.count * lanes * sizeof(*shards));

	*save = (struct save){0};

	int status = kvi_checkpoint_begin(folder, &save->draft);

	for (unsigned server = 0; server < servers && !status; server++) {
		size_t count = 0;

		for (size_t i = 0; i < model.count * lanes; i++) {
			const struct model_key *key = &model.keys[i / lanes];

			shards[count] =
				make_shard(key, i % lanes * servers + server, servers * lanes);
			count += shards[count].units || is_table(key);
		}
		status = save_shards(save, shards, count);
		for (size_t i = 0; i < count * PLANE_COUNT; i++)
			free((void *)shards[i / PLANE_COUNT].data[i % PLANE_COUNT]);
	}
	free(shards);
	return status;
}

int save_commit(const struct save *save, const char *blob)
{
	int status = kvi_checkpoint_commit(&save->draft, save->reports, save->servers,
					   (struct kvl_part){blob, blob ? strlen(blob) : 0});
	struct pruning pruning;

	if (status)
		return status;
	for (kvi_pruning_begin(&pruning, &save->draft); pruning.next[0];)
		kvi_pruning_advance(&pruning, load_status(pruning.next));
	return 0;
}

void save_free(struct save *save)
{
	for (unsigned i = 0; i < save->servers; i++)
		free((void *)save->reports[i].data);
	free(save->reports);
}

int model_save(struct model model, const char *folder, unsigned servers, unsigned lanes)
{
	struct save save;
	int status = model_write(model, folder, servers, lanes, &save);

	if (!status)
		status = save_commit(&save, model.blob);
	save_free(&save);
	return status;
}

int load_status(const char *folder)
{
	struct checkpoint *checkpoint;
	int status = kvi_checkpoint_open(folder, &checkpoint);

	if (!status)
		status = kvi_checkpoint_verify(checkpoint, 0, 1, NULL);
	kvi_checkpoint_close(checkpoint);
	return status;
}

int read_units(const struct checkpoint *checkpoint, const struct saved_key *key,
	       const struct saved_shard *shard, enum plane plane, uint64_t first, uint64_t units,
	       void *to)
{
	struct reader reader;

	kvi_reader_open(&reader, checkpoint);

	int status = kvi_reader_read(&reader, key, shard, plane, first, units, to);

	kvi_reader_close(&reader);
	return status;
}

static void check_piece(const struct checkpoint *checkpoint, const struct saved_key *saved,
			const struct saved_shard *shard, uint64_t first,
			const struct model_key *key)
{
	uint64_t count = min_u64(READ_UNITS, shard->units - first), ids[READ_UNITS] = {0};

	if (is_table(key))
		assert_ok(read_units(checkpoint, saved, shard, PLANE_IDS, first, count, ids));
	for (enum plane plane = 0; plane < PLANE_COUNT; plane++) {
		if (!has_plane(shard->planes, plane))
			continue;

		size_t unit_bytes = plane_unit_bytes(&key->spec, plane);
		char *got = zalloc(count * unit_bytes), *wanted = zalloc(count * unit_bytes);

		assert_ok(read_units(checkpoint, saved, shard, plane, first, count, got));
		for (uint64_t i = 0; i < count; i++)
			model_fill(key, plane,
				   is_table(key) ? ids[i] & INT64_MAX : shard->first + first + i,
				   wanted + i * unit_bytes);
		assert_memory_equal(got, wanted, count * unit_bytes);
		free(got);
		free(wanted);
	}
}

static void check_key(const struct checkpoint *checkpoint, const struct model_key *key)
{
	const struct saved_key *saved = kvi_saved_key_find(checkpoint, key->spec.name);
	uint64_t units = 0;

	assert_non_null(saved);
	assert_memory_equal(&saved->spec, &key->spec, sizeof(key->spec));
	assert_memory_equal(&saved->updater, rule_of(key), sizeof(key->updater));
	assert_int_equal(saved->step, key->step);
	assert_int_equal(saved->written, key->step > 0);
	for (size_t i = 0; i < saved->shard_count; i++) {
		const struct saved_shard *shard = &saved->shards[i];

		assert_int_equal(shard->planes, model_planes(key));
		for (uint64_t first = 0; first < shard->units; first += READ_UNITS)
			check_piece(checkpoint, saved, shard, first, key);
		units += shard->units;
	}
	assert_int_equal(units, model_units(key));
}

void assert_holds(const char *folder, struct model model)
{
	struct checkpoint *checkpoint;

	assert_ok(kvi_checkpoint_open(folder, &checkpoint));
	assert_ok(kvi_checkpoint_verify(checkpoint, 0, 1, NULL));
	assert_int_equal(checkpoint->key_count, model.count);
	for (size_t i = 0; i < model.count; i++)
		check_key(checkpoint, &model.keys[i]);

	char *blob = zalloc(checkpoint->blob_bytes);

	assert_ok(kvi_checkpoint_read_blob(checkpoint, blob));
	assert_string_equal(blob, model.blob ? model.blob : "");
	free(blob);
	kvi_checkpoint_close(checkpoint);
}
