/* SPDX-License-Identifier: Apache-2.0 */
/* The calls on a key's step count, and on which rows a table has. */
#include "node.h"
#include "wire/record.h"

static int run(struct kvl_op op, const char *call)
{
	int status = check_key(op.key, call);

	return status ? status : kvi_submit(kvi_key_node(op.key)->worker, &op, 1, FORM_OWN, NULL);
}

int kvl_get_steps(kvl_key *key, uint64_t *steps)
{
	int status = check_given(steps, "steps", __func__);

	return status ? status
		      : run(KVL_OP(.kind = OP_GET_STEPS, .key = key, .dst = steps), __func__);
}

int kvl_set_steps(kvl_key *key, uint64_t steps)
{
	if (steps > INT64_MAX)
		return kvi_fail(-EINVAL, "%s: steps must be below 2^63", __func__);
	return run(KVL_OP(.kind = OP_SET_STEPS, .key = key, .src = &steps), __func__);
}

int kvl_clear_rows(kvl_key *table)
{
	return run(KVL_OP(.kind = OP_CLEAR_ROWS, .key = table), __func__);
}

/* A cursor is a stripe in its high half, and a place among that stripe's rows in its low half. */
static int scan_page(kvl_key *table, uint64_t *cursor, uint64_t *page, size_t room)
{
	page[0] = 0;
	while (!page[0] && *cursor >> 32 < kvi_key_stripes(table)) {
		int status = run(KVL_OP(.kind = OP_SCAN_ROWS, .key = table, .dst = page,
					.offset = *cursor, .bytes = room),
				 "kvl_scan_rows");

		if (status)
			return status;
		if (page[0] > room)
			return kvi_fail(-EPROTO, "kvl_scan_rows: a server gave too many ids");
		*cursor = page[0] == room ? *cursor + room : ((*cursor >> 32) + 1) << 32;
	}
	return 0;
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
	uint64_t *page = malloc((1 + room) * sizeof(*page));

	if (!page)
		return kvi_fail_memory("a scan");
	status = scan_page(table, cursor, page, room);
	*count = status ? 0 : page[0];
	memcpy(ids, page + 1, *count * sizeof(*page));
	free(page);
	return status;
}
