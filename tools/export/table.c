/*
 * Sorts a table by id without holding it in memory. The output is made a window at a time, and a
 * window's rows are fetched in the order in which they were saved, neighbours in one read.
 */
#include "checkpoint/key.h"
#include "export.h"

#define WINDOW_BYTES (32 * MiB)
/* Reading this much more costs about as much as another read. */
#define GAP_BYTES (4 * KiB)

struct row {
	uint64_t order; /* its id; within a window, its index there */
	uint64_t place; /* counted through the shards in turn */
};

struct window {
	struct row *rows;
	size_t count;
	char *data;
};

static int compare_order(const void *left, const void *right)
{
	const struct row *a = left, *b = right;

	return (a->order > b->order) - (a->order < b->order);
}

static int compare_place(const void *left, const void *right)
{
	const struct row *a = left, *b = right;

	return (a->place > b->place) - (a->place < b->place);
}

static int load_ids(struct merger *merger, const struct saved_key *key, struct row *rows)
{
	uint64_t *ids = (uint64_t *)merger->block;
	uint64_t place = 0;

	for (size_t i = 0; i < key->shard_count; i++) {
		const struct saved_shard *shard = &key->shards[i];

		for (uint64_t done = 0, count; done < shard->units; done += count) {
			count = min_u64(shard->units - done, EXPORT_BLOCK_BYTES / sizeof(*ids));

			int status = export_read(merger, key, shard, PLANE_IDS, done, count, ids);

			if (status)
				return status;
			for (size_t j = 0; j < count; j++, place++)
				rows[place] = (struct row){ids[j], place};
		}
	}
	return 0;
}

static int write_ids(struct merger *merger, const struct merged_key *key, struct row *rows)
{
	qsort(rows, key->units, sizeof(*rows), compare_order);
	kvi_output_seek(&merger->output, merger->data_start + key->offsets[PLANE_IDS]);
	for (uint64_t i = 0; i < key->units; i++) {
		if (i && rows[i].order == rows[i - 1].order)
			return kvi_blame(kvi_malformed("table \"%s\" has the id %" PRIu64 " twice",
						       key->saved->spec.name, rows[i].order),
					 merger->reader.checkpoint->path);
		kvi_output_write(&merger->output, &rows[i].order, sizeof(rows[i].order));
	}
	return 0;
}

/* How many rows, from this one on, are worth one read. None lies at or past the place `limit`. */
static size_t run_length(const struct row *rows, size_t count, uint64_t limit, size_t row_bytes)
{
	size_t length = 1;

	limit = min_u64(limit, rows[0].place + EXPORT_BLOCK_BYTES / row_bytes);
	while (length < count && rows[length].place < limit &&
	       (rows[length].place - rows[length - 1].place - 1) * row_bytes <= GAP_BYTES)
		length++;
	return length;
}

static int fill_window(struct merger *merger, const struct saved_key *key, enum plane plane,
		       struct window window)
{
	size_t row_bytes = plane_unit_bytes(&key->spec, plane);
	const struct saved_shard *shard = key->shards;
	uint64_t shard_place = 0;

	for (size_t done = 0, length; done < window.count; done += length) {
		const struct row *run = window.rows + done;

		while (run->place >= shard_place + shard->units)
			shard_place += shard++->units;
		length =
			run_length(run, window.count - done, shard_place + shard->units, row_bytes);

		/* A row that is alone may be larger than the block. */
		char *to = length == 1 ? window.data + run->order * row_bytes : merger->block;
		int status = export_read(merger, key, shard, plane, run->place - shard_place,
					 run[length - 1].place - run->place + 1, to);

		if (status)
			return status;
		for (size_t i = 0; i < length && length > 1; i++)
			memcpy(window.data + run[i].order * row_bytes,
			       to + (run[i].place - run->place) * row_bytes, row_bytes);
	}
	return 0;
}

static int write_window(struct merger *merger, const struct merged_key *key, uint64_t first,
			struct window window)
{
	for (size_t i = 0; i < window.count; i++)
		window.rows[i].order = i;
	qsort(window.rows, window.count, sizeof(*window.rows), compare_place);
	for (enum plane plane = 0; plane < PLANE_COUNT; plane++) {
		if (plane == PLANE_IDS || !has_plane(key->planes, plane))
			continue;

		size_t row_bytes = plane_unit_bytes(&key->saved->spec, plane);
		int status = fill_window(merger, key->saved, plane, window);

		if (status)
			return status;
		kvi_output_seek(&merger->output,
				merger->data_start + key->offsets[plane] + first * row_bytes);
		kvi_output_write(&merger->output, window.data, window.count * row_bytes);
	}
	return 0;
}

int export_table(struct merger *merger, const struct merged_key *key)
{
	if (!key->units)
		return 0;

	const struct spec *spec = &key->saved->spec;
	size_t widest_row =
		max_u64(plane_unit_bytes(spec, PLANE_VALUE), plane_unit_bytes(spec, PLANE_STATE0));
	size_t capacity = clamp_u64(WINDOW_BYTES / widest_row, 1, key->units);
	struct row *rows = calloc(key->units, sizeof(*rows));
	char *data = malloc(capacity * widest_row);
	int status =
		rows && data ? load_ids(merger, key->saved, rows) : kvi_fail_memory(spec->name);

	if (!status)
		status = write_ids(merger, key, rows);
	for (uint64_t first = 0; first < key->units && !status; first += capacity) {
		struct window window = {rows + first, min_u64(capacity, key->units - first), data};

		status = write_window(merger, key, first, window);
	}
	free(rows);
	free(data);
	return status;
}
