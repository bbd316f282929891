/*
 * From when a row is first gathered until it is updated, its stamp holds its place among the
 * targets instead. That finds repeated ids with no further look-up. A real stamp can't be mistaken
 * for such a place, since the target there would be another row's.
 */
#include "store/push.h"

#include "base/error.h"
#include "store/update.h"
#include "sum/rows.h"

enum { AHEAD = 12, UPDATE_BATCH = 512 };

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
			   row_list_at(list, i, row_bytes));
	}
	kvi_rows_balance(rows);
}

void kvi_push_take_step(struct rows *rows)
{
	rows->step++;
	rows->planes.step++;
}

static void update_built_in(const struct push *push, const struct planes *planes, struct step step,
			    const struct row_target *targets, size_t count)
{
	const struct store *store = &planes->store;
	const struct sum_rows batch = {.dtype = store->spec.dtype,
				       .count = store->spec.count,
				       .carry = store->context->carry,
				       .divisor = push->divisor,
				       .update = step.fused,
				       .assigns = store->assigns};
	const struct column *first_state =
		&planes->data[planes_have(planes, PLANE_ROW_STATE) ? PLANE_ROW_STATE
								   : PLANE_STATE0];
	/* The fields of copies can stay in registers. */
	const struct column values = planes->data[PLANE_VALUE],
			    masters = planes->data[PLANE_MASTER];
	const struct column states[] = {*first_state, planes->data[PLANE_STATE1]};
	struct sum_row rows[UPDATE_BATCH];

	for (size_t i = 0; i < count; i++) {
		uint32_t unit = targets[i].unit;

		rows[i] = (struct sum_row){
			.inputs = targets[i].first,
			.value = column_at(&values, unit),
			.master = column_at_if_any(&masters, unit),
			.state = {column_at_if_any(&states[0], unit),
				  column_at_if_any(&states[1], unit)},
		};
	}
	kvi_sum_rows(store->context->kernels, &batch, rows, count);
}

static void update_custom(const struct push *push, const struct rows *rows, struct step step,
			  const struct row_target *targets, size_t count)
{
	const struct store_context *context = rows->planes.store.context;

	for (size_t i = 0; i < count; i++) {
		uint32_t unit = targets[i].unit;
		struct sum_pass pass = {.dtype = rows_spec(rows)->dtype,
					.count = rows_spec(rows)->count,
					.carry = context->carry,
					.divisor = push->divisor};

		for_each_plane(plane, i + AHEAD < count ? rows->planes.set : 0)
			kvi_rows_prefetch(rows, plane, targets[i + AHEAD].unit);
		sum_take_inputs(context->kernels, &pass, targets[i].first);
		kvi_update_aim(&rows->planes, step, unit, index_header(&rows->index, unit)->id,
			       &pass);
	}
}

static void update_batch(const struct push *push, struct rows *rows, struct step step,
			 const struct row_target *targets, size_t count)
{
	if (rows->planes.custom)
		update_custom(push, rows, step, targets, count);
	else
		update_built_in(push, &rows->planes, step, targets, count);
	for (size_t i = 0; i < count; i++)
		index_header(&rows->index, targets[i].unit)->stamp = (uint32_t)rows->step;
}

size_t kvi_push_update(struct push *push, struct rows *rows, size_t most)
{
	size_t count = min_u64(most, push->target_count - push->updated);
	struct update update;
	const struct step step = kvi_update_step(&rows->planes, rows->planes.step, &update);

	for (size_t done = 0; done < count; done += UPDATE_BATCH)
		update_batch(push, rows, step, &push->targets[push->updated + done],
			     min_u64(count - done, UPDATE_BATCH));
	push->updated += count;
	return count;
}
