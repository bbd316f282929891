/* The calls on which rows a table has. */
#include "node.h"
#include "wire/record.h"

static int submit(struct kvl_op op, kvl_request *request, const char *call)
{
	int status = check_key(op.key, call);

	return status ? status
		      : kvi_submit(kvi_key_node(op.key)->worker, &op, 1, FORM_GENERAL, request);
}

int kvl_delete_rows(kvl_key *table, const uint64_t *ids, size_t count, kvl_request *request)
{
	if (request)
		*request = 0;
	if (count && check_given(ids, "ids", __func__))
		return -EINVAL;
	if (count > MAX_OP_ROWS)
		return kvi_fail(-EINVAL, "%s: it has %zu ids, but an op can have at most %d",
				__func__, count, MAX_OP_ROWS);
	return submit(KVL_OP(.kind = KVL_OP_DELETE_ROWS, .key = table, .ids = ids,
			     .bytes = count * sizeof(*ids)),
		      request, __func__);
}

int kvl_clear_rows(kvl_key *table)
{
	return submit(KVL_OP(.kind = KVL_OP_CLEAR_ROWS, .key = table), NULL, __func__);
}

static int get_number(uint32_t kind, kvl_key *table, uint64_t *number, const char *call)
{
	int status = check_given(number, "the result's address", call);

	return status ? status
		      : submit(KVL_OP(.kind = kind, .key = table, .dst = number), NULL, call);
}

int kvl_count_rows(kvl_key *table, uint64_t *rows)
{
	return get_number(KVL_OP_COUNT_ROWS, table, rows, __func__);
}

int kvl_get_table_step(kvl_key *table, uint64_t *step)
{
	return get_number(KVL_OP_GET_TABLE_STEP, table, step, __func__);
}

static int scan(struct kvl_op op, uint64_t *cursor, uint64_t *ids, size_t *count, const char *call)
{
	int status = check_key(op.key, call);

	if (status)
		return status;
	if (!cursor || !ids || !count || !*count)
		return kvi_fail(-EINVAL, "%s: it needs a cursor, and room for one id or more",
				call);

	size_t room = min_u64(*count, MAX_SCAN_ROWS);
	uint64_t *page = calloc(2 + room, sizeof(*page));

	if (!page)
		return kvi_fail_memory("a scan");
	op.dst = page;
	op.bytes = (2 + room) * sizeof(*page);
	while (!status && !page[1] && *cursor != KVL_SCAN_END) {
		op.offset = *cursor;
		status = submit(op, NULL, call);
		*cursor = status ? *cursor : page[0];
	}
	*count = status ? 0 : page[1];
	memcpy(ids, page + 2, *count * sizeof(*page));
	free(page);
	return status;
}

int kvl_scan_rows(kvl_key *table, uint64_t *cursor, uint64_t *ids, size_t *count)
{
	return scan(KVL_OP(.kind = KVL_OP_SCAN_ROWS, .key = table), cursor, ids, count, __func__);
}

int kvl_scan_changes(kvl_key *table, uint64_t since, uint64_t *cursor, uint64_t *ids, size_t *count)
{
	return scan(KVL_OP(.kind = KVL_OP_SCAN_CHANGES, .key = table, .src = &since), cursor, ids,
		    count, __func__);
}

int kvl_scan_deletions(kvl_key *table, uint64_t since, uint64_t *cursor, uint64_t *ids,
		       size_t *count)
{
	return scan(KVL_OP(.kind = KVL_OP_SCAN_DELETIONS, .key = table, .src = &since), cursor, ids,
		    count, __func__);
}
