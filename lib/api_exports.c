/* Looking rows up in an exported file, and in the exports of changes that lie over it. */
#include <fenv.h>
#include <stdatomic.h>

#include "base/sized.h"
#include "checkpoint/digest.h"
#include "checkpoint/exported.h"
#include "node.h"
#include "sum/initial.h"

/* Ids are looked up so many at a time, which bounds the stack. */
enum { BATCH_IDS = 1024 };

/* It never changes once it is in the list, so readers take no lock. */
struct layer {
	struct exported_table file;
	struct layer *older;
};

struct kvl_export {
	struct layer base;
	struct layer *_Atomic newest;
	const struct sum_kernels *kernels;
};

int kvl_export_open(const char *path, const char *name, kvl_export **table)
{
	int status = check_given(table, "table", __func__);

	if (status)
		return status;
	*table = NULL;
	status = check_given(path, "path", __func__);
	if (status)
		return status;

	kvl_export *opened = calloc(1, sizeof(*opened));

	if (!opened)
		return kvi_fail_memory(path);
	opened->newest = &opened->base;
	status = kvi_exported_open(&opened->base.file, path, name);
	if (!status && opened->base.file.holds_changes)
		status = kvi_fail(-EINVAL,
				  "%s has only the changes since step %" PRIu64
				  ": open a full export, and apply this to it",
				  path, opened->base.file.since);
	if (!status)
		status = kvi_sum_select(ISA_AUTO, &opened->kernels);
	if (status)
		kvl_export_close(opened);
	else
		*table = opened;
	return status;
}

static int read_layers(const struct layer *newest, const uint64_t *ids, size_t count, char *rows,
		       uint8_t *fates)
{
	int status = 0;

	for (const struct layer *layer = newest; layer && !status; layer = layer->older)
		status = kvi_exported_read(&layer->file, ids, count, rows, fates);
	return status;
}

/* Adds the digest of the rows that the layers have under the ids of one of a file's lists. */
static int add_digest(const struct layer *newest, const struct exported_table *file,
		      const struct id_list *list, uint64_t *digest)
{
	size_t row_bytes = spec_bytes(&file->spec);
	size_t capacity = clamp_u64(MiB / row_bytes, 1, BATCH_IDS);
	char *rows = malloc(capacity * row_bytes);
	int status = rows ? 0 : kvi_fail_memory(file->input.path.text);

	for (uint64_t done = 0; done < list->count && !status; done += capacity) {
		size_t count = min_u64(list->count - done, capacity);
		uint64_t ids[BATCH_IDS];
		uint8_t fates[BATCH_IDS] = {ROW_UNMENTIONED};

		status = kvi_input_read(&file->input, list->offset + done * sizeof(*ids),
					count * sizeof(*ids), ids);
		if (!status)
			status = read_layers(newest, ids, count, rows, fates);
		for (size_t i = 0; i < count && !status; i++)
			if (fates[i] == ROW_STORED)
				*digest += row_digest(ids[i], rows + i * row_bytes, row_bytes);
	}
	free(rows);
	return status;
}

/* Steps can't tell whether the changes fit, since a restored table takes the same ones again. */
static int check_digest(const struct layer *next)
{
	const struct exported_table *file = &next->file, *last = &next->older->file;
	uint64_t before = last->digest, gone = 0, come = 0;
	int status = last->holds_changes ? 0 : add_digest(next->older, last, &last->ids, &before);

	if (!status)
		status = add_digest(next->older, file, &file->ids, &gone);
	if (!status)
		status = add_digest(next->older, file, &file->deleted, &gone);
	if (!status)
		status = add_digest(next, file, &file->ids, &come);
	if (status || before - gone + come == file->digest)
		return status;
	return kvi_fail(-ESTALE,
			"the changes in %s don't lead from %s to the rows that were saved: table "
			"\"%s\" was restored or declared anew in between, or a file is damaged; "
			"export the table whole, and open that",
			file->input.path.text, last->input.path.text, file->spec.name);
}

static int check_follows(const struct layer *layer)
{
	const struct exported_table *next = &layer->file, *last = &layer->older->file;
	const char *path = next->input.path.text, *before = last->input.path.text;
	const struct spec *a = &next->spec, *b = &last->spec;

	if (!next->holds_changes)
		return kvi_fail(-EINVAL, "%s has all of table \"%s\", not changes: open it instead",
				path, a->name);
	if (a->dtype != b->dtype || a->count != b->count || a->seed != b->seed ||
	    a->init_range != b->init_range)
		return kvi_fail(-EINVAL,
				"table \"%s\" has another type, width, seed or init_range in %s "
				"than in %s",
				a->name, path, before);
	if (next->since > last->step || next->step < last->step)
		return kvi_fail(-ERANGE,
				"%s has the changes of table \"%s\" from step %" PRIu64
				" to %" PRIu64 ", but the table is at step %" PRIu64
				": export the changes since that step",
				path, a->name, next->since, next->step, last->step);
	return check_digest(layer);
}

int kvl_export_apply(kvl_export *table, const char *path)
{
	if (!table || !path)
		return kvi_fail(-EINVAL, "%s: it needs a table and a path", __func__);

	struct layer *layer = malloc(sizeof(*layer));

	if (!layer)
		return kvi_fail_memory(path);
	layer->older = table->newest;

	int status = kvi_exported_open(&layer->file, path, table->base.file.spec.name);

	while (!status && !(status = check_follows(layer)))
		if (atomic_compare_exchange_strong(&table->newest, &layer->older, layer))
			return 0;
	kvi_exported_close(&layer->file);
	free(layer);
	return status;
}

/* In the floating-point mode of a lane, whatever the caller's is. */
static void fill_initial_rows(const kvl_export *table, const uint64_t *ids, size_t count,
			      char *rows, const uint8_t *fates)
{
	const struct spec *spec = &table->base.file.spec;
	const struct initial_rows initial = {spec->dtype, spec->count, spec->init_range,
					     spec->seed};
	fenv_t callers;

	fegetenv(&callers);
	kvi_sum_reset_fp_environment();
	for (size_t i = 0; i < count; i++)
		if (fates[i] != ROW_STORED)
			kvi_initial_row(table->kernels, &initial, ids[i],
					rows + i * spec_bytes(spec));
	fesetenv(&callers);
}

int kvl_export_pull(kvl_export *table, const uint64_t *ids, size_t count, void *dst, size_t bytes,
		    uint8_t *stored)
{
	if (!table || (count && (!ids || !dst)))
		return kvi_fail(-EINVAL, "%s: it needs a table, ids and dst", __func__);

	const struct layer *newest = table->newest;
	size_t row_bytes = spec_bytes(&newest->file.spec);

	if (bytes % row_bytes || bytes / row_bytes != count)
		return kvi_fail(-EINVAL,
				"%s: dst has %zu bytes, but must have %zu rows of %zu for table "
				"\"%s\"",
				__func__, bytes, count, row_bytes, newest->file.spec.name);
	for (size_t done = 0; done < count; done += BATCH_IDS) {
		size_t batch = min_u64(count - done, BATCH_IDS);
		char *rows = (char *)dst + done * row_bytes;
		uint8_t fates[BATCH_IDS] = {ROW_UNMENTIONED};
		int status = read_layers(newest, ids + done, batch, rows, fates);

		if (status)
			return status;
		fill_initial_rows(table, ids + done, batch, rows, fates);
		for (size_t i = 0; stored && i < batch; i++)
			stored[done + i] = fates[i] == ROW_STORED;
	}
	return 0;
}

int kvl_export_describe(kvl_export *table, struct kvl_export_info *info)
{
	if (!table || !info)
		return kvi_fail(-EINVAL, "%s: it needs a table and a struct", __func__);

	int status = sized_check(kvl_export_info, info->size);

	if (status)
		return status;

	const struct exported_table *base = &table->base.file;
	const struct layer *newest = table->newest;
	const struct kvl_export_info own = {
		.size = info->size,
		.dtype = base->spec.dtype,
		.name = base->spec.name,
		.count = base->spec.count,
		.shape = base->shape,
		.dimensions = base->dimensions,
		.step = newest->file.step,
	};

	memcpy(info, &own, min_u64(own.size, sizeof(own)));
	return 0;
}

void kvl_export_close(kvl_export *table)
{
	if (!table)
		return;
	for (struct layer *layer = table->newest, *older; layer != &table->base; layer = older) {
		older = layer->older;
		kvi_exported_close(&layer->file);
		free(layer);
	}
	kvi_exported_close(&table->base.file);
	free(table);
}
