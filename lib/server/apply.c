/* SPDX-License-Identifier: Apache-2.0 */
/* What parcels do to a stripe, once they are here whole and their turn has come. */
#include "server/lane.h"
#include "store/state.h"

static struct row_list rows_of(const struct request *request)
{
	return (struct row_list){(const uint64_t *)request->input, request->result,
				 request->record.flags & REQUEST_ROWS ? request->record.bytes : 0};
}

static struct state_access state_of(const struct request *request)
{
	const struct request_record *record = &request->record;

	return (struct state_access){
		record->flags & KVL_OP_MASTER_COPY ? PLANE_MASTER
		: record->flags & KVL_OP_STATE0    ? PLANE_STATE0
						   : PLANE_STATE1,
		span_clip((struct span){record->offset, record->bytes},
			  request->stripe->tensor.span),
		rows_of(request),
	};
}

static bool push_rows(struct lane *lane, const struct task *task)
{
	struct tensor *table = &task->stripe->tensor;
	struct step step;
	size_t rows = 0;

	for_each_request(request, task)
		rows += request->record.bytes;
	if (!kvi_table_begin_push(table, &lane->row_batch, rows))
		return false;
	for_each_request(request, task)
		kvi_table_gather(table, &lane->scratch, &lane->row_batch, rows_of(request));
	kvi_tensor_prepare_step(table, task->step, &step);
	kvi_table_apply(table, &lane->scratch, &lane->row_batch, &step, task->reduction.divisor);
	return true;
}

static bool change_updater(struct lane *lane, const struct task *task,
			   const struct updater *updater)
{
	const struct custom_updater *custom;

	if (task->has_ticket && !kvi_sequencer_take_updater(&task->stripe->sequencer, task->ticket))
		return true;
	if (kvi_updaters_find(lane->config.updaters, updater,
			      &custom)) { /* the worker didn't ask first */
		kvi_control_abort(lane->config.control, -EPROTO, kvl_error());
		return false;
	}
	return kvi_tensor_set_updater(&task->stripe->tensor, updater, custom);
}

static void scan(const struct tensor *table, const struct request *request)
{
	uint64_t *page = (uint64_t *)request->result;

	memset(page, 0, request->sizes.dst);
	page[0] = kvi_table_scan(table, request->record.offset, page + 1, request->record.bytes);
}

/* False if memory ran out. */
static bool apply(struct lane *lane, struct task *task)
{
	const struct request *first = list_first(&task->requests, struct request, seat.node);
	struct tensor *tensor = &task->stripe->tensor;
	struct state_access state;

	switch (task->kind) {
	case OP_SET_UPDATER:
		return change_updater(lane, task, first->seat.updater);
	case KVL_OP_SET:
		return kvi_table_set(tensor, &lane->scratch, rows_of(first));
	case OP_SET_STATE:
		state = state_of(first);
		task->refusal = kvi_state_set(tensor, &lane->scratch, &state);
		return task->refusal != -ENOMEM;
	case OP_PULL_STATE:
		state = state_of(first);
		kvi_state_pull(tensor, &lane->scratch, &state);
		return true;
	case OP_GET_STEPS:
		memcpy(first->result, &tensor->step, sizeof(tensor->step));
		return true;
	case OP_SET_STEPS:
		tensor->step = *(const uint64_t *)first->input & INT64_MAX;
		return true;
	case OP_SCAN_ROWS:
		scan(tensor, first);
		return true;
	case OP_CLEAR_ROWS:
		kvi_table_clear(tensor);
		return true;
	default:
		return !task->reduction.inputs || push_rows(lane, task);
	}
}

bool kvi_parcels_apply(struct lane *lane, struct task *task)
{
	const struct tensor *tensor = &task->stripe->tensor;

	if (!apply(lane, task)) {
		kvi_error_set("ran out of memory for key \"%s\": %s", tensor->spec.name,
			      kvl_error());
		kvi_control_abort(lane->config.control, -ENOMEM, kvl_error());
		lane->exhausted = true;
		return false;
	}
	for_each_request(request, task)
		if (request->record.kind == KVL_OP_PULL || request->record.kind == KVL_OP_PUSHPULL)
			kvi_table_pull(tensor, &lane->scratch, rows_of(request));
	return true;
}
