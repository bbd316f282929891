/* The calls on a key's step count, and on which rows a table has. */
#include "node.h"
#include "wire/record.h"

static int run(struct kvl_op op, const char *call)
{
	int status = check_key(op.key, call);

	return status ? status
		      : kvi_submit(kvi_key_node(op.key)->worker, &op, 1, FORM_GENERAL, NULL);
}

int kvl_get_steps(kvl_key *key, uint64_t *steps)
{
	int status = check_given(steps, "steps", __func__);

	return status ? status
		      : run(KVL_OP(.kind = KVL_OP_GET_STEPS, .key = key, .dst = steps), __func__);
}

int kvl_set_steps(kvl_key *key, uint64_t steps)
{
	return run(KVL_OP(.kind = KVL_OP_SET_STEPS, .key = key, .src = &steps), __func__);
}

int kvl_clear_rows(kvl_key *table)
{
	return run(KVL_OP(.kind = KVL_OP_CLEAR_ROWS, .key = table), __func__);
}

int kvl_scan_rows(kvl_key *table, uint64_t *cursor, uint64_t *ids, size_t *count)
{
	int status = check_key(table, __func__);

	if (status)
		return status;
	if (!cursor || !ids || !count || !*count)
		return kvi_fail(-EINVAL, "%s: it needs a cursor, and room for one id or more",
				__func__);

	size_t room = min_u64(*count, MAX_SCAN_ROWS);
	uint64_t *page = calloc(2 + room, sizeof(*page));

	if (!page)
		return kvi_fail_memory("a scan");
	while (!status && !page[1] && *cursor != KVL_SCAN_END) {
		status = run(KVL_OP(.kind = KVL_OP_SCAN_ROWS, .key = table, .offset = *cursor,
				    .dst = page, .bytes = (2 + room) * sizeof(*page)),
			     __func__);
		*cursor = status ? *cursor : page[0];
	}
	*count = status ? 0 : page[1];
	memcpy(ids, page + 2, *count * sizeof(*page));
	free(page);
	return status;
}
