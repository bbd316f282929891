/*
 * From when a row is first gathered until it is updated, its stamp holds its place among the
 * targets instead. That finds repeated ids with no further look-up. A real stamp can't be mistaken
 * for such a place, since the target there would be another row's.
 */
#include "store/push.h"

#include "base/error.h"
#include "store/update.h"

enum { AHEAD = 12 };

struct row_input {
	const char *row;
	const struct row_input *next; /* of the same id */
};

struct row_target {
	const struct row_input *first;
	struct row_input *last;
	uint32_t unit;
};

static size_t scratch_bytes(size_t ids)
{
	return ids * (sizeof(struct row_input) + sizeof(struct row_target));
}

int kvi_push_begin(struct push *push, const struct rows *rows, size_t ids, uint32_t divisor)
{
	*push = (struct push){
		.inputs = kvi_buffer_cache_take(&rows->planes.store.context->batches,
						scratch_bytes(ids)),
		.capacity = ids,
		.divisor = divisor,
	};
	if (!push->inputs)
		return kvi_fail(-ENOMEM, "it can't list a push of %zu rows", ids);
	push->targets = (struct row_target *)(push->inputs + ids);
	return 0;
}

void kvi_push_end(struct push *push, const struct rows *rows)
{
	kvi_buffer_cache_give(&rows->planes.store.context->batches, push->inputs,
			      scratch_bytes(push->capacity));
	push->inputs = NULL;
}

static struct row_target *target_of(const struct push *push, const struct rows *rows, uint32_t unit)
{
	uint32_t place = index_header(&rows->index, unit)->stamp;

	return place < push->target_count && push->targets[place].unit == unit
		       ? &push->targets[place]
		       : NULL;
}

static void gather_row(struct push *push, struct rows *rows, uint64_t id, uint32_t unit,
		       const char *row)
{
	struct row_target *target = unit == NO_ROW ? NULL : target_of(push, rows, unit);
	struct row_input *input = &push->inputs[push->input_count++];

	*input = (struct row_input){row, NULL};
	if (target) {
		target->last->next = input;
		target->last = input;
		return;
	}
	if (unit == NO_ROW || rows_has_expired(rows, index_header(&rows->index, unit)->stamp)) {
		if (rows_spec(rows)->admit_after && !kvi_rows_admit(rows, id))
			return;
		unit = kvi_rows_create(rows, id, unit);
	}
	index_header(&rows->index, unit)->stamp = (uint32_t)push->target_count;
	push->targets[push->target_count++] = (struct row_target){input, input, unit};
}

static void prefetch_candidates(const struct rows *rows, struct row_list list,
				const uint32_t *units)
{
	uint64_t ids[INDEX_BATCH];
	uint32_t candidates[INDEX_BATCH];
	size_t count = 0;

	for (size_t i = 0; i < list.count; i++)
		if (units[i] == NO_ROW)
			ids[count++] = list.ids[i];
	if (count)
		kvi_index_find_batch(&rows->candidates, ids, count, candidates);
}

void kvi_push_gather(struct push *push, struct rows *rows, struct row_list list)
{
	size_t row_bytes = spec_bytes(rows_spec(rows));
	uint32_t units[INDEX_BATCH];

	kvi_index_find_batch(&rows->index, list.ids, list.count, units);
	if (rows->candidates.count)
		prefetch_candidates(rows, list, units);
	for (size_t i = 0; i < list.count; i++) {
		uint64_t id = list.ids[i];

		/* An id that the batch repeats may have been added since. */
		gather_row(push, rows, id,
			   units[i] == NO_ROW ? kvi_index_find(&rows->index, id) : units[i],
			   list.rows + i * row_bytes);
	}
	kvi_rows_balance(rows);
}

void kvi_push_take_step(struct rows *rows)
{
	rows->step++;
	rows->planes.step++;
}

static void prefetch_target(const struct push *push, const struct rows *rows, size_t at)
{
	if (at >= push->target_count)
		return;
	__builtin_prefetch(index_header(&rows->index, push->targets[at].unit));
	for_each_plane(plane, rows->planes.set)
		kvi_rows_prefetch(rows, plane, push->targets[at].unit);
}

static void update_row(const struct push *push, struct rows *rows, struct step step,
		       const struct row_target *target)
{
	const struct store_context *context = rows->planes.store.context;
	struct row_header *header = index_header(&rows->index, target->unit);
	struct sum_pass pass = {.dtype = rows_spec(rows)->dtype,
				.count = rows_spec(rows)->count,
				.carry = context->carry,
				.divisor = push->divisor};

	for (const struct row_input *input = target->first; input; input = input->next) {
		if (pass.input_count == SUM_MAX_INPUTS) {
			kvi_sum_run(context->kernels, &pass);
			pass.resume = true;
			pass.input_count = 0;
		}
		pass.inputs[pass.input_count++] = input->row;
	}
	kvi_update_aim(&rows->planes, step, target->unit, header->id, &pass);
	if (pass.output_count)
		kvi_sum_run(context->kernels, &pass);
	header->stamp = (uint32_t)rows->step;
}

size_t kvi_push_update(struct push *push, struct rows *rows, size_t most)
{
	size_t count = min_u64(most, push->target_count - push->updated);
	struct update update;
	const struct step step = kvi_update_step(&rows->planes, rows->planes.step, &update);

	for (size_t end = push->updated + count; push->updated < end; push->updated++) {
		prefetch_target(push, rows, push->updated + AHEAD);
		update_row(push, rows, step, &push->targets[push->updated]);
	}
	return count;
}
