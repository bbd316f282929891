/* A table as a store. */
#include "base/error.h"
#include "store/table.h"
#include "store/update.h"

static int table_init(struct store *store)
{
	struct table *table = table_of(store);
	int status = kvi_rows_init(&table->rows);

	kvi_index_init(&table->op.missing);
	return status ? status : kvi_credit_init(&table->credit, store->context);
}

static void table_free(struct store *store)
{
	struct table *table = table_of(store);

	kvi_table_end_op(table);
	kvi_credit_free(&table->credit);
	kvi_table_base_forget(&table->base);
	kvi_rows_free(&table->rows);
}

static int check_rows(const struct request_record *record)
{
	if (!(record->flags & REQUEST_ROWS))
		return kvi_fail(-EPROTO, "it mistakes a table for a value");
	if (record->bytes > MAX_OP_ROWS)
		return kvi_fail(-EPROTO, "its range is not within the value");
	if (record->bytes && op_adds_rows(record->kind) && !(record->flags & REQUEST_VALUES))
		return kvi_fail(-EPROTO, "it has no value");
	return 0;
}

static int table_check(const struct store *store, struct store_request *request)
{
	const struct request_record *record = request->record;

	if (op_is_scan(record->kind)) {
		if (!record->bytes || record->bytes > MAX_SCAN_ROWS ||
		    record->offset >= SCAN_PLACES)
			return kvi_fail(-EPROTO, "its page is impossible");
	} else if (record->offset > table_of(store)->credit.by_rank[request->rank].rows) {
		return kvi_fail(-EPROTO, "it claims more credit for rows than it has");
	} else {
		request->claim = record->offset;
		if (is_rangeless(record))
			return kvi_update_check_rangeless(store, request);
		if (check_rows(record))
			return -EPROTO;
	}
	request->sizes = request_sizes(&store->spec, record->kind, record->flags, record->bytes);
	request->contributes = record->flags & REQUEST_VALUES || record->kind == OP_DELETE_ROWS;
	request->buffered = true;
	return 0;
}

static void table_settle(struct store *store, struct store_request *request, bool was_applied)
{
	struct table *table = table_of(store);
	uint64_t claim = min_u64(request->claim, table->credit.by_rank[request->rank].rows);

	if (!was_applied)
		request->number = 0;
	kvi_update_settle(planes_of(store), request);
	if (op_adds_rows(request->record->kind) || op_withdraws(request->record->kind))
		kvi_credit_expect_nothing(&table->credit, request->rank);
	if (!claim)
		return;
	kvi_credit_take_back(&table->credit, request->rank, claim);
	if (was_applied && op_adds_rows(request->record->kind))
		request->number =
			kvi_credit_offer(&table->credit, &table->rows, request->rank, 1, claim);
	/* That memory was never touched, so freeing it is quick. */
	while (request->number < claim && !table->op.first &&
	       kvi_rows_trim(&table->rows, table->credit.promised))
		continue;
}

/* The next write frees the room. */
static void table_forget(struct store *store, unsigned rank)
{
	kvi_credit_take_back(&table_of(store)->credit, rank, UINT64_MAX);
	kvi_credit_expect_nothing(&table_of(store)->credit, rank);
	kvi_update_forget(planes_of(store), rank);
}

const struct store_ops kvi_table_store = {
	.size = sizeof(struct table),
	.init = table_init,
	.free = table_free,
	.check = table_check,
	.apply = kvi_table_apply,
	.settle = table_settle,
	.forget = table_forget,
	.snapshot = kvi_table_snapshot,
	.rebase = kvi_table_rebase,
	.measure = kvi_table_measure,
	.vacate = kvi_table_vacate,
	.restore = kvi_table_restore,
};
