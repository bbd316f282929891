/*
 * Sorts a table by id without holding it in memory. The output is made a window at a time, and a
 * window's rows are fetched in the order in which they were saved, neighbours in one read.
 */
#include "checkpoint/digest.h"
#include "checkpoint/key.h"
#include "export.h"

#define WINDOW_BYTES (32 * MiB)

/* A row's place is counted through the shards in turn. Its tag is its id, or its index here. */
struct window {
	struct pick *rows;
	size_t count;
	char *data;
	size_t row_bytes;
};

static int compare_ids(const void *left, const void *right)
{
	uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;

	return (a > b) - (a < b);
}

static int compare_tags(const void *a, const void *b)
{
	return compare_ids(&((const struct pick *)a)->tag, &((const struct pick *)b)->tag);
}

static int compare_places(const void *a, const void *b)
{
	return compare_ids(&((const struct pick *)a)->place, &((const struct pick *)b)->place);
}

static int walk_rows(struct merger *merger, const struct merged_key *key,
		     int (*visit)(void *, const struct entries *), void *context)
{
	const struct walk walk = {.needs_steps = key->since, .visit = visit, .context = context};

	return kvi_entries_walk(&merger->reader, key->saved, &walk);
}

struct survey {
	struct merged_key *key;
	size_t capacity;
	bool *is_back; /* for each deleted id: it has a row again */
};

static int note_deletions(void *context, const struct entries *entries)
{
	struct survey *survey = context;
	struct merged_key *key = survey->key;

	if (!array_reserve(key->deleted, survey->capacity, key->deleted_count + entries->count))
		return kvi_fail_memory("the deleted ids");
	for (size_t i = 0; i < entries->count; i++)
		if (entries->steps[i] > key->since)
			key->deleted[key->deleted_count++] = entries->ids[i];
	return 0;
}

static int list_deletions(struct merger *merger, struct survey *survey)
{
	const struct walk walk = {HOLDS_DELETIONS, .visit = note_deletions, .context = survey};
	struct merged_key *key = survey->key;
	size_t distinct = 0;

	if (!array_reserve(key->deleted, survey->capacity, 1))
		return kvi_fail_memory("the deleted ids");

	int status = kvi_entries_walk(&merger->reader, key->saved, &walk);

	if (status)
		return status;
	qsort(key->deleted, key->deleted_count, sizeof(*key->deleted), compare_ids);
	for (size_t i = 0; i < key->deleted_count; i++)
		if (!distinct || key->deleted[i] != key->deleted[distinct - 1])
			key->deleted[distinct++] = key->deleted[i];
	key->deleted_count = distinct;
	survey->is_back = calloc(distinct + 1, sizeof(*survey->is_back));
	return survey->is_back ? 0 : kvi_fail_memory("the deleted ids");
}

static int note_rows(void *context, const struct entries *entries)
{
	const struct survey *survey = context;
	struct merged_key *key = survey->key;

	for (size_t i = 0; i < entries->count; i++) {
		if (entries->steps[i] <= key->since)
			continue;
		key->units++;
		/* Whether there are other shards depends on the sharding, so they have no say. */
		key->planes |= entries->shard->planes;
		if (!survey->is_back)
			continue;

		const uint64_t *deleted =
			bsearch(&entries->ids[i], key->deleted, key->deleted_count,
				sizeof(*deleted), compare_ids);

		if (deleted)
			survey->is_back[deleted - key->deleted] = true;
	}
	return 0;
}

struct digester {
	struct merger *merger;
	struct merged_key *key;
	size_t first; /* the entry whose row begins the merger's block */
};

static void *row_in_block(void *context, uint64_t index)
{
	const struct digester *digester = context;

	return digester->merger->block +
	       (index - digester->first) * spec_bytes(&digester->key->saved->spec);
}

static int digest_rows(void *context, const struct entries *entries)
{
	struct digester *digester = context;
	const struct saved_key *saved = digester->key->saved;
	size_t row_bytes = spec_bytes(&saved->spec);
	struct picks picks = {entries->shard, .destination = row_in_block, .context = digester};
	int status = 0;

	for (size_t first = 0; first < entries->count && !status; first += picks.count) {
		digester->first = first;
		picks.list = entries->picks + first;
		picks.count = min_u64(entries->count - first, EXPORT_BLOCK_BYTES / row_bytes);
		status = kvi_reader_gather(&digester->merger->reader, saved, PLANE_VALUE, &picks);
		for (size_t i = first; i < first + picks.count && !status; i++)
			digester->key->digest +=
				row_digest(entries->ids[i], row_in_block(digester, i), row_bytes);
	}
	return status;
}

int export_survey_table(struct merger *merger, struct merged_key *key)
{
	struct survey survey = {.key = key};
	int status = merger->options->has_since ? list_deletions(merger, &survey) : 0;
	size_t absent = 0;

	if (!status)
		status = walk_rows(merger, key, note_rows, &survey);
	if (!status && merger->options->has_since)
		status = walk_rows(merger, key, digest_rows, &(struct digester){merger, key, 0});
	for (size_t i = 0; survey.is_back && i < key->deleted_count; i++)
		if (!survey.is_back[i])
			key->deleted[absent++] = key->deleted[i];
	key->deleted_count = absent;
	free(survey.is_back);
	return status;
}

struct listing {
	const struct merged_key *key;
	struct pick *rows;
	uint64_t count;
	const struct saved_shard *shard;
	uint64_t origin; /* the place of its first row */
};

static int list_rows(void *context, const struct entries *entries)
{
	struct listing *listing = context;

	while (listing->shard < entries->shard)
		listing->origin += listing->shard++->units;
	for (size_t i = 0; i < entries->count; i++)
		if (entries->steps[i] > listing->key->since &&
		    listing->count++ < listing->key->units)
			listing->rows[listing->count - 1] = (struct pick){
				listing->origin + entries->picks[i].place, entries->ids[i]};
	return 0;
}

static int write_ids(struct merger *merger, const struct merged_key *key, struct pick *rows)
{
	struct listing listing = {key, rows, .shard = key->saved->shards};
	const char *path = merger->reader.checkpoint->path;
	int status = walk_rows(merger, key, list_rows, &listing);

	if (status)
		return status;
	if (listing.count != key->units)
		return kvi_fail(-ESTALE, "%s changed while it was being read", path);
	qsort(rows, key->units, sizeof(*rows), compare_tags);
	kvi_output_seek(&merger->output, merger->data_start + key->offsets[PLANE_IDS]);
	for (uint64_t i = 0; i < key->units; i++) {
		if (i && rows[i].tag == rows[i - 1].tag)
			return kvi_blame(kvi_malformed("table \"%s\" has the id %" PRIu64 " twice",
						       key->saved->spec.name, rows[i].tag),
					 path);
		kvi_output_write(&merger->output, &rows[i].tag, sizeof(rows[i].tag));
	}
	return 0;
}

static void *row_in_window(void *context, uint64_t index)
{
	const struct window *window = context;

	return window->data + index * window->row_bytes;
}

static int fill_window(struct merger *merger, const struct saved_key *key, enum plane plane,
		       struct window *window)
{
	struct picks picks = {key->shards, window->rows, .destination = row_in_window,
			      .context = window};
	const struct pick *end = window->rows + window->count;
	/* Nothing more is worth reading once a write has failed. */
	int status = kvi_failure_raise(&merger->output.failure);

	for (; picks.list < end && !status; picks.origin += picks.shard++->units) {
		picks.count = 0;
		while (picks.list + picks.count < end &&
		       picks.list[picks.count].place < picks.origin + picks.shard->units)
			picks.count++;
		status = kvi_reader_gather(&merger->reader, key, plane, &picks);
		picks.list += picks.count;
	}
	return status;
}

static int write_window(struct merger *merger, const struct merged_key *key, uint64_t first,
			struct window window)
{
	for (size_t i = 0; i < window.count; i++)
		window.rows[i].tag = i;
	qsort(window.rows, window.count, sizeof(*window.rows), compare_places);
	for (enum plane plane = 0; plane < PLANE_IDS; plane++) {
		if (!has_plane(key->planes, plane))
			continue;
		window.row_bytes = plane_unit_bytes(&key->saved->spec, plane);

		int status = fill_window(merger, key->saved, plane, &window);

		if (status)
			return status;
		kvi_updater_reveal_initial(&key->saved->updater, plane - PLANE_STATE0,
					   key->saved->spec.dtype, window.data,
					   window.count * window.row_bytes);
		kvi_output_seek(&merger->output, merger->data_start + key->offsets[plane] +
							 first * window.row_bytes);
		kvi_output_write(&merger->output, window.data, window.count * window.row_bytes);
	}
	return 0;
}

int export_table(struct merger *merger, const struct merged_key *key)
{
	if (key->deleted_count) {
		kvi_output_seek(&merger->output, merger->data_start + key->deleted_offset);
		kvi_output_write(&merger->output, key->deleted,
				 key->deleted_count * sizeof(*key->deleted));
	}
	if (!key->units)
		return 0;

	const struct spec *spec = &key->saved->spec;
	size_t widest_row =
		max_u64(plane_unit_bytes(spec, PLANE_VALUE), plane_unit_bytes(spec, PLANE_STATE0));
	size_t capacity = clamp_u64(WINDOW_BYTES / widest_row, 1, key->units);
	struct pick *rows = calloc(key->units, sizeof(*rows));
	char *data = malloc(capacity * widest_row);
	int status = rows && data ? write_ids(merger, key, rows) : kvi_fail_memory(spec->name);

	for (uint64_t first = 0; first < key->units && !status; first += capacity) {
		struct window window = {rows + first, min_u64(capacity, key->units - first), data,
					0};

		status = write_window(merger, key, first, window);
	}
	free(rows);
	free(data);
	return status;
}
