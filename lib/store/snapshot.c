#include "store/snapshot.h"

#include <stdio.h>

#include "base/error.h"
#include "store/table.h"

#define BATCH_BYTES (4 * MiB)

struct shard kvi_tensor_shard(const struct tensor *tensor)
{
	struct shard shard = {
		.spec = &tensor->spec,
		.updater = &tensor->updater,
		.step = tensor->step,
		.written = tensor->written,
		.first = tensor->span.offset /
			 (spec_is_table(&tensor->spec) ? 1 : dtype_size(tensor->spec.dtype)),
		.units = tensor->units,
		.planes = tensor->plane_set,
	};

	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		shard.data[plane] = tensor->planes[plane];
	return shard;
}

static struct phrase type_text(const struct spec *spec)
{
	struct phrase phrase;

	snprintf(phrase.text, sizeof(phrase.text), "%" PRIu64 " x %s", spec->count,
		 dtype_name(spec->dtype));
	if (spec_is_table(spec))
		kvi_text_append(phrase.text, sizeof(phrase.text),
				" a row, init_range %g, seed %" PRIu64, spec->init_range,
				spec->seed);
	return phrase;
}

int kvi_tensor_check_saved(const struct tensor *tensor, const struct saved_key *saved)
{
	const struct spec *a = &tensor->spec, *b = &saved->spec;

	if (spec_is_table(a) == spec_is_table(b) && !kvi_shapes_agree(a->shape, b->shape))
		return kvi_fail(-EINVAL, "key \"%s\" is declared with %s %s, but was saved with %s",
				a->name, spec_is_table(a) ? "rows of shape" : "shape", a->shape,
				b->shape);
	if (a->dtype == b->dtype && a->count == b->count && spec_is_table(a) == spec_is_table(b) &&
	    a->init_range == b->init_range && a->seed == b->seed)
		return 0;
	return kvi_fail(-EINVAL, "key \"%s\" is declared as %s, but was saved as %s", a->name,
			type_text(a).text, type_text(b).text);
}

struct loader {
	struct tensor *tensor;
	const struct sum_kernels *kernels;
	const struct checkpoint *checkpoint;
	const struct saved_key *saved;
	const struct saved_shard *shard;

	/* A table's rows come in batches. */
	size_t batch;
	uint64_t *ids;
	uint64_t *units; /* where each row goes; UINT64_MAX if to another stripe */
	char *rows;
};

static bool loads(const struct loader *loader, enum plane plane)
{
	return (loader->shard->planes & loader->tensor->plane_set) >> plane & 1;
}

static int read_plane(const struct loader *loader, enum plane plane, uint64_t first, uint64_t units,
		      void *to)
{
	return kvi_checkpoint_read(loader->checkpoint, loader->saved, loader->shard, plane, first,
				   units, to);
}

static int load_elements(const struct loader *loader)
{
	struct tensor *tensor = loader->tensor;
	const struct span own = {kvi_tensor_shard(tensor).first, tensor->units};
	const struct span part =
		span_clip((struct span){loader->shard->first, loader->shard->units}, own);
	int status = 0;

	for (enum plane plane = 0; part.bytes && !status && plane < PLANE_IDS; plane++)
		if (loads(loader, plane))
			status = read_plane(loader, plane, part.offset - loader->shard->first,
					    part.bytes,
					    tensor_unit(tensor, plane, part.offset - own.offset));
	if (!loads(loader, PLANE_MASTER))
		kvi_tensor_refresh_master(tensor, loader->kernels, part.offset - own.offset,
					  part.bytes);
	return status;
}

static int load_rows(const struct loader *loader, uint64_t first, size_t count)
{
	struct tensor *table = loader->tensor;
	uint64_t *units = loader->units;
	bool any = false;
	int status = read_plane(loader, PLANE_IDS, first, count, loader->ids);

	if (!status && !kvi_table_reserve(table, count))
		status = kvi_fail(-ENOMEM, "key \"%s\": %s", table->spec.name, kvl_error());
	for (size_t i = 0; !status && i < count; i++) {
		bool ours = stripe_of_row(loader->ids[i], (unsigned)table->span.bytes) ==
			    table->span.offset;

		units[i] = ours ? kvi_table_add(table, loader->ids[i]) : UINT64_MAX;
		any |= ours;
	}
	for (enum plane plane = 0; any && !status && plane < PLANE_IDS; plane++) {
		size_t bytes = plane_unit_bytes(&table->spec, plane);

		if (loads(loader, plane))
			status = read_plane(loader, plane, first, count, loader->rows);
		for (size_t i = 0; !status && i < count; i++) {
			if (units[i] == UINT64_MAX)
				continue;
			if (loads(loader, plane))
				memcpy(tensor_unit(table, plane, units[i]),
				       loader->rows + i * bytes, bytes);
			else if (plane == PLANE_MASTER)
				kvi_tensor_refresh_master(table, loader->kernels, units[i], 1);
		}
	}
	return status;
}

static int load_table(struct loader *loader)
{
	size_t widest =
		max_u64(plane_unit_bytes(&loader->tensor->spec, PLANE_STATE0), sizeof(uint64_t));
	int status = 0;

	kvi_table_clear(loader->tensor);
	loader->batch = BATCH_BYTES / (2 * widest);
	loader->ids = calloc(loader->batch, sizeof(uint64_t));
	loader->units = calloc(loader->batch, sizeof(uint64_t));
	loader->rows = malloc(BATCH_BYTES); /* an i64 row is twice as wide as its states */
	if (!loader->ids || !loader->units || !loader->rows)
		status = kvi_fail_memory("reading a table");
	for (size_t i = 0; i < loader->saved->shard_count; i++) {
		loader->shard = &loader->saved->shards[i];
		for (uint64_t first = 0; !status && first < loader->shard->units;
		     first += loader->batch)
			status = load_rows(loader, first,
					   min_u64(loader->batch, loader->shard->units - first));
	}
	free(loader->ids);
	free(loader->units);
	free(loader->rows);
	return status;
}

static bool adopt_updater(struct tensor *tensor, const struct saved_key *saved,
			  const struct custom_updater *custom)
{
	bool complete;

	kvi_tensor_drop_plane(tensor, PLANE_STATE0);
	kvi_tensor_drop_plane(tensor, PLANE_STATE1);
	tensor->updater.kind = KVL_UPDATE_ASSIGN;
	complete = kvi_tensor_set_updater(tensor, &saved->updater, custom);
	/* Momentum that is switched off for now still has its state. */
	for (size_t i = 0; complete && !custom && i < saved->shard_count; i++)
		if (saved->updater.kind == KVL_UPDATE_SGD &&
		    saved->shards[i].planes >> PLANE_STATE0 & 1)
			complete = kvi_tensor_add_plane(tensor, PLANE_STATE0);
	tensor->step = saved->step;
	tensor->written = saved->written;
	return complete;
}

int kvi_tensor_load(struct tensor *tensor, const struct sum_kernels *kernels,
		    const struct checkpoint *checkpoint, const struct saved_key *saved,
		    const struct custom_updater *custom)
{
	struct loader loader = {
		.tensor = tensor, .kernels = kernels, .checkpoint = checkpoint, .saved = saved};
	int status = 0;

	if (!adopt_updater(tensor, saved, custom))
		return kvi_fail(-ENOMEM, "key \"%s\": %s", tensor->spec.name, kvl_error());
	if (spec_is_table(&tensor->spec))
		return load_table(&loader);
	*tensor->version += 1;
	for (size_t i = 0; !status && i < saved->shard_count; i++) {
		loader.shard = &saved->shards[i];
		status = load_elements(&loader);
	}
	return status;
}
