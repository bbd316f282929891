/*
 * An op on a table is a list of stages, and is applied in slices of about 100 microseconds, between
 * which the lane serves its other keys. A stage returns STORE_MORE when the slice is used up.
 */
#include "base/error.h"
#include "store/scan.h"
#include "store/table.h"
#include "store/update.h"

/* Effort is counted in bytes touched, and a look-up as so many. */
enum { SLICE_EFFORT = 1 << 20, LOOK_UP_EFFORT = 256 };
/* One request of a scan holds up the table's other ops for no more than this many stamps. */
enum { MOST_SCANNED = 1 << 20 };
/* What the lane needs to list each id of a push, at the most. */
enum { LISTING_BYTES = 40 };

typedef int stage(struct table *table);

static int64_t row_effort(const struct table *table)
{
	return LOOK_UP_EFFORT + (int64_t)kvi_rows_bytes_each(&table->rows);
}

/* Fewer where rows are very wide. */
static size_t batch_size(const struct table *table)
{
	return clamp_u64(SLICE_EFFORT / row_effort(table), 1, INDEX_BATCH);
}

static uint32_t kind_of(const struct table *table)
{
	return table->op.first->record->kind;
}

static enum plane plane_of(const struct table *table)
{
	return op_is_on_state(kind_of(table)) ? plane_of_state(table->op.first->record)
					      : PLANE_VALUE;
}

/* Rows that aren't in place follow the ids. A result goes where the rows are. */
static struct row_list list_of(const struct store_request *request, size_t first, size_t count)
{
	struct row_list list = {(const uint64_t *)request->input + first, request->result, count,
				NULL};

	if (request->places)
		list.places = request->places + first;
	else
		list.rows += first * (request->sizes.dst / request->record->bytes);
	return list;
}

static int visit_lists(struct table *table, int (*visit)(struct table *, struct row_list))
{
	struct table_op *op = &table->op;
	size_t batch = batch_size(table);
	int64_t effort = row_effort(table);

	for (; op->request; op->request = op->request->next, op->done = 0) {
		const struct store_request *request = op->request;
		size_t count = request->record->bytes;

		while (op->done < count) {
			const struct row_list list =
				list_of(request, op->done, min_u64(count - op->done, batch));
			int status = op->effort > 0 ? visit(table, list) : STORE_MORE;

			if (status)
				return status;
			op->done += list.count;
			op->effort -= (int64_t)list.count * effort;
		}
	}
	return 0;
}

static int read_list(struct table *table, struct row_list list)
{
	if (table->op.request->record->kind != KVL_OP_PUSH)
		kvi_rows_read(&table->rows, plane_of(table), list);
	return 0;
}

static int read_rows(struct table *table)
{
	for (const struct store_request *request = table->op.request; request;
	     request = request->next)
		if (request->record->kind != KVL_OP_PUSH)
			return visit_lists(table, read_list);
	return 0;
}

/*
 * Credit has nearly always made the room. But a request whose worker found that its rows exist has
 * claimed none for them, and they may have been deleted since.
 */
static int ensure_room(struct table *table, struct row_list list)
{
	struct rows *rows = &table->rows;
	uint32_t units[INDEX_BATCH];
	size_t missing = 0;

	if (rows->index.count + list.count <= rows->planes.capacity &&
	    (!rows_spec(rows)->admit_after ||
	     rows->candidates.count + list.count <= rows->candidate_capacity))
		return 0;
	kvi_rows_find(rows, list.ids, list.count, units);
	for (size_t i = 0; i < list.count; i++)
		missing += units[i] == NO_ROW;
	return kvi_rows_make_room(rows, missing, NULL);
}

static int note_list(struct table *table, struct row_list list)
{
	kvi_table_base_note_write(&table->base, list);
	return 0;
}

static int note_writes(struct table *table)
{
	return table_base_watches(&table->base, &table->rows) ? visit_lists(table, note_list) : 0;
}

static int write_list(struct table *table, struct row_list list)
{
	int status = ensure_room(table, list);

	if (!status)
		kvi_rows_write(&table->rows, plane_of(table), list);
	return status;
}

static int write_rows(struct table *table)
{
	int status = kvi_update_check_has(&table->rows.planes, plane_of(table));

	return status ? status : visit_lists(table, write_list);
}

static int begin_push(struct table *table)
{
	struct table_op *op = &table->op;
	bool is_mean = rows_spec(&table->rows)->reduce == KVL_REDUCE_MEAN && op->inputs > 1;
	size_t ids = 0;

	for (const struct store_request *request = op->first; request; request = request->next)
		ids += request->record->bytes;
	return kvi_push_begin(&op->push, &table->rows, ids, is_mean ? op->inputs : 0);
}

static int gather_list(struct table *table, struct row_list list)
{
	int status = ensure_room(table, list);

	if (!status)
		kvi_push_gather(&table->op.push, &table->rows, list);
	return status;
}

static int gather(struct table *table)
{
	int status = visit_lists(table, gather_list);

	if (!status)
		kvi_push_take_step(&table->rows);
	return status;
}

static int update(struct table *table)
{
	struct table_op *op = &table->op;
	int64_t effort = row_effort(table);

	if (op->effort > 0)
		op->effort -= effort * (int64_t)kvi_push_update(&op->push, &table->rows,
								(size_t)(op->effort / effort) + 1);
	if (op->push.updated < op->push.target_count)
		return STORE_MORE;
	kvi_sweep_plan_step(&table->sweep, &table->rows, op->push.input_count);
	return 0;
}

static int sweep(struct table *table)
{
	while (table->op.effort > 0) {
		struct swept swept = kvi_sweep_run(&table->sweep, &table->rows, batch_size(table));

		if (!swept.seen)
			return 0;
		table->op.effort -= (int64_t)(swept.seen * sizeof(struct row_header)) +
				    (int64_t)swept.removed * 2 * row_effort(table);
	}
	return STORE_MORE;
}

static int trim(struct table *table)
{
	return kvi_rows_trim(&table->rows, table->credit.promised) ? STORE_MORE : 0;
}

static int delete_list(struct table *table, struct row_list list)
{
	uint64_t candidates = table->rows.candidates.count;

	kvi_rows_delete(&table->rows, list.ids, list.count);
	kvi_rows_delete_candidates(&table->rows, list.ids, list.count);
	table->base.lost_candidates |= table->rows.candidates.count != candidates;
	return 0;
}

static int delete_rows(struct table *table)
{
	return visit_lists(table, delete_list);
}

static int clear(struct table *table)
{
	kvi_rows_clear(&table->rows);
	kvi_table_base_forget(&table->base);
	return 0;
}

static int count(struct table *table)
{
	struct table_op *op = &table->op;
	uint64_t units = table->rows.index.count;
	uint64_t end = min_u64(op->done + SLICE_EFFORT / sizeof(struct row_header), units);

	if (!rows_spec(&table->rows)->expire_after) {
		op->first->number = units;
		return 0;
	}
	op->first->number += kvi_scan_count(&table->rows, op->done, end);
	op->done = end;
	return end < units ? STORE_MORE : 0;
}

static int get_step(struct table *table)
{
	table->op.first->number = table->rows.step;
	return 0;
}

static int begin_scan(struct table *table)
{
	const struct store_request *request = table->op.first;

	*(struct scan_page *)request->result = (struct scan_page){request->record->offset, 0};
	return kind_of(table) == OP_SCAN_DELETIONS
		       ? kvi_scan_check_since(&table->rows, request->record->since)
		       : 0;
}

static int scan(struct table *table)
{
	struct table_op *op = &table->op;
	const struct request_record *record = op->first->record;
	struct scan_page *page = (struct scan_page *)op->first->result;

	do {
		if (op->effort <= 0)
			return STORE_MORE;

		size_t seen = kvi_scan_run(&table->rows, record, page);

		op->done += seen;
		op->effort -= (int64_t)(seen * sizeof(struct row_header));
	} while (page->place && page->count < record->bytes && op->done < MOST_SCANNED);
	memset(page->ids + page->count, 0, (record->bytes - page->count) * sizeof(*page->ids));
	return 0;
}

/* The worker hands in its unused credit. If there is plenty, it gets some for all of its ids. */
static int offer_credit(struct table *table)
{
	struct store_request *request = table->op.first;
	uint64_t ids = request->record->bytes;

	kvi_credit_take_back(&table->credit, request->rank,
			     request->record->flags & REQUEST_FIRST ? UINT64_MAX : request->claim);
	request->claim = 0;
	request->number =
		kvi_credit_offer(&table->credit, &table->rows, request->rank, ids, 2 * ids);
	table->op.is_granted = request->number;
	return 0;
}

/* Their index is scratch, so it may overdraw the budget. */
static int note_missing(struct table *table, struct row_list list)
{
	const struct store_context *context = table->rows.planes.store.context;
	struct row_index *missing = &table->op.missing;
	const struct column_demand demands[] = {{&missing->headers, missing->count + list.count},
						{&missing->heads, missing->count + list.count}};
	uint32_t units[INDEX_BATCH], noted[INDEX_BATCH];

	if (kvi_columns_grow(context, demands, ARRAY_SIZE(demands), NULL))
		return -ENOMEM;
	kvi_rows_find(&table->rows, list.ids, list.count, units);
	kvi_index_find_batch(missing, list.ids, list.count, noted);
	for (size_t i = 0; i < list.count; i++)
		if (units[i] == NO_ROW && noted[i] == NO_ROW &&
		    kvi_index_find(missing, list.ids[i]) == NO_ROW)
			kvi_index_add(missing, list.ids[i], 0);
	kvi_index_balance(missing);
	return 0;
}

static int find_missing(struct table *table)
{
	return table->op.is_granted ? 0 : visit_lists(table, note_missing);
}

static void forget_missing(struct table *table)
{
	const struct store_context *context = table->rows.planes.store.context;

	index_clear(&table->op.missing);
	kvi_column_free(context, &table->op.missing.headers);
	kvi_column_free(context, &table->op.missing.heads);
}

static int try_to_grant(struct table *table)
{
	struct table_op *op = &table->op;

	op->needed = op->missing.count;
	forget_missing(table);
	table->sweep.rows.due = table->sweep.candidates.due = 0;
	if (op->is_granted)
		return 0;
	op->is_granted =
		!kvi_credit_grant(&table->credit, &table->rows, op->first->rank, op->needed);
	op->first->number = op->needed;
	/* Steps drive the sweep, and a table that refuses every push would take none. */
	if (!op->is_granted && rows_spec(&table->rows)->expire_after &&
	    table->swept_at != table->rows.step + 1) {
		kvi_sweep_plan_lap(&table->sweep, &table->rows);
		table->swept_at = table->rows.step + 1;
	}
	return 0;
}

static int grant(struct table *table)
{
	struct store_request *request = table->op.first;
	uint64_t each = sizeof(uint64_t) + spec_bytes(rows_spec(&table->rows)) + LISTING_BYTES;
	int status = table->op.is_granted ? 0
					  : kvi_credit_grant(&table->credit, &table->rows,
							     request->rank, table->op.needed);

	if (status)
		return status;
	status = kvi_credit_expect(&table->credit, request->rank, request->record->bytes * each);
	if (status)
		request->claim = request->number; /* which is taken back as it is settled */
	return status;
}

static int apply_setting(struct table *table)
{
	return kvi_update_apply_setting(&table->rows.planes, table->op.first);
}

#define STAGES(...)                                                                                \
	do {                                                                                       \
		static stage *const stages[] = {__VA_ARGS__, NULL};                                \
		return stages;                                                                     \
	} while (0)

static stage *const *stages_of(uint32_t kind, uint32_t inputs)
{
	if (op_is_push(kind) && inputs)
		STAGES(note_writes, begin_push, gather, update, read_rows, sweep, trim);
	if (op_is_push(kind) || op_is_pull(kind))
		STAGES(read_rows);
	if (op_is_scan(kind))
		STAGES(begin_scan, scan);
	switch (kind) {
	case KVL_OP_SET:
	case OP_SET_STATE:
		STAGES(note_writes, write_rows);
	case OP_DELETE_ROWS:
		STAGES(delete_rows, trim);
	case OP_CLEAR_ROWS:
		STAGES(clear, trim);
	case OP_COUNT_ROWS:
		STAGES(count);
	case OP_GET_TABLE_STEP:
		STAGES(get_step);
	case OP_RESERVE_ROWS:
		STAGES(offer_credit, find_missing, try_to_grant, sweep, trim, grant);
	default:
		STAGES(apply_setting);
	}
}

void kvi_table_end_op(struct table *table)
{
	kvi_push_end(&table->op.push, &table->rows);
	forget_missing(table);
	table->op.first = NULL;
}

static void enter_stage(struct table_op *op, unsigned number)
{
	op->stage = number;
	op->request = op->first;
	op->done = 0;
}

int kvi_table_apply(struct store *store, struct store_request *first, uint32_t inputs)
{
	struct table *table = table_of(store);
	struct table_op *op = &table->op;
	stage *const *stages = stages_of(first->record->kind, inputs);
	int status = 0;

	if (!op->first) {
		op->first = first;
		op->inputs = inputs;
		enter_stage(op, 0);
	}
	op->effort = SLICE_EFFORT;
	while (stages[op->stage] && !(status = stages[op->stage](table)))
		enter_stage(op, op->stage + 1);
	if (status != STORE_MORE)
		kvi_table_end_op(table);
	return status;
}
