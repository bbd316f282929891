#include "upkeep.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* So many ids that the longest lists and pages aren't inline on any link. */
enum { ROWS = 10000, WIDTH = 2, PAGE_IDS = 16384, LIFE = 4 };

struct table {
	kvl_key *key;
	bool is_shared;
	uint64_t step;    /* counts this process's pushes only */
	uint64_t cleared; /* the step, before which its changes are unknown */
	struct row {
		int32_t pushes; /* 0 if there is no row */
		uint64_t written;
	} rows[ROWS];
};

struct upkeep {
	uint64_t random;
	unsigned owner;
	struct table tables[2];
	uint64_t ids[PAGE_IDS];
	int32_t values[ROWS][WIDTH];
};

static uint64_t draw(struct upkeep *upkeep, uint64_t below)
{
	return next_random(&upkeep->random) % below;
}

/* Consecutive rows from a random one on, so none is repeated. */
static size_t draw_ids(struct upkeep *upkeep)
{
	size_t count = 1 + draw(upkeep, ROWS >> 3 * draw(upkeep, 4)), first = draw(upkeep, ROWS);

	for (size_t i = 0; i < count; i++)
		upkeep->ids[i] = (first + i) % ROWS * MAX_UPKEEP_OWNERS + upkeep->owner;
	return count;
}

static struct row *row_of(struct table *table, uint64_t id)
{
	CHECK(id / MAX_UPKEEP_OWNERS < ROWS);
	return &table->rows[id / MAX_UPKEEP_OWNERS];
}

static int push(struct upkeep *upkeep, struct table *table)
{
	size_t count = draw_ids(upkeep);

	table->step++;
	for (size_t i = 0; i < count; i++) {
		struct row *row = row_of(table, upkeep->ids[i]);

		*row = (struct row){row->pushes + 1, table->step};
		upkeep->values[i][0] = 1;
		upkeep->values[i][1] = (int32_t)upkeep->ids[i];
	}
	for (struct row *row = table->rows; !table->is_shared && row < table->rows + ROWS; row++)
		if (table->step - row->written >= LIFE)
			row->pushes = 0;
	return kvl_push_rows(table->key, upkeep->ids, count, upkeep->values,
			     count * sizeof(*upkeep->values), NULL);
}

static int pull(struct upkeep *upkeep, struct table *table)
{
	size_t count = draw_ids(upkeep);
	int status = kvl_pull_rows(table->key, upkeep->ids, count, upkeep->values,
				   count * sizeof(*upkeep->values), NULL);

	for (size_t i = 0; !status && i < count; i++) {
		int32_t pushes = row_of(table, upkeep->ids[i])->pushes;

		if (upkeep->values[i][0] != pushes ||
		    upkeep->values[i][1] != pushes * (int32_t)upkeep->ids[i])
			FAIL("wrong row: id %" PRIu64 " has %d pushes, not %d", upkeep->ids[i],
			     upkeep->values[i][0], pushes);
	}
	return status;
}

static int delete_some(struct upkeep *upkeep, struct table *table)
{
	if (!table->is_shared && !draw(upkeep, 8)) {
		memset(table->rows, 0, sizeof(table->rows));
		table->cleared = table->step + 1;
		return kvl_clear_rows(table->key);
	}

	size_t count = draw_ids(upkeep);

	for (size_t i = 0; i < count; i++)
		row_of(table, upkeep->ids[i])->pushes = 0;
	return kvl_delete_rows(table->key, upkeep->ids, count, NULL);
}

static int count_rows(struct upkeep *upkeep, struct table *table)
{
	uint64_t counted, step, own = 0;
	int status = kvl_count_rows(table->key, &counted);

	(void)upkeep;
	if (status || (status = kvl_get_table_step(table->key, &step)))
		return status;
	for (const struct row *row = table->rows; row < table->rows + ROWS; row++)
		own += row->pushes > 0;
	if (table->is_shared ? counted < own || step < table->step
			     : counted != own || step != table->step)
		FAIL("wrong count: %" PRIu64 " rows in step %" PRIu64 ", of which %" PRIu64
		     " and %" PRIu64 " should be ours",
		     counted, step, own, table->step);
	return 0;
}

/* Of all rows, or of the latest changes. Only others' deletions can make it repeat an id. */
static int scan(struct upkeep *upkeep, struct table *table)
{
	uint64_t since = table->is_shared || table->step <= table->cleared || draw(upkeep, 2)
				 ? 0
				 : table->step - 1;
	size_t room = PAGE_IDS >> 2 * draw(upkeep, 3);
	bool seen[ROWS] = {false};
	uint64_t cursor = 0;

	for (size_t count = 1; count;) {
		count = room;

		int status =
			since ? kvl_scan_changes(table->key, since, &cursor, upkeep->ids, &count)
			      : kvl_scan_rows(table->key, &cursor, upkeep->ids, &count);

		if (status)
			return status;
		for (const uint64_t *id = upkeep->ids; id < upkeep->ids + count; id++) {
			bool is_ours = *id % MAX_UPKEEP_OWNERS == upkeep->owner;
			bool *is_seen = &seen[row_of(table, *id) - table->rows];

			CHECK(table->is_shared || (is_ours && !*is_seen));
			*is_seen |= is_ours;
		}
	}
	for (size_t i = 0; i < ROWS; i++)
		if (seen[i] != (table->rows[i].pushes && table->rows[i].written > since))
			FAIL("wrong scan: row %zu is %s", i, seen[i] ? "still there" : "missing");
	return 0;
}

int upkeep_step(struct upkeep *upkeep)
{
	static int (*const calls[])(struct upkeep *, struct table *) = {
		push, push, push, delete_some, pull, count_rows, scan};
	struct table *table = &upkeep->tables[draw(upkeep, 2)];

	return calls[draw(upkeep, sizeof(calls) / sizeof(*calls))](upkeep, table);
}

int upkeep_open(struct upkeep **opened, kvl_node *node, uint64_t seed, unsigned owner)
{
	struct upkeep *upkeep = *opened = calloc(1, sizeof(*upkeep));
	char name[32];
	int status = 0;

	CHECK(upkeep && owner < MAX_UPKEEP_OWNERS);
	upkeep->random = seed * MAX_UPKEEP_OWNERS + owner;
	upkeep->owner = owner;
	upkeep->tables[0].is_shared = true;
	snprintf(name, sizeof(name), "rows of %u", owner);
	for (struct table *table = upkeep->tables; !status && table < upkeep->tables + 2; table++)
		status = kvl_declare(node,
				     KVL_KEY(.name = table->is_shared ? "rows of all" : name,
					     .flags = KVL_KEY_TABLE, .dtype = KVL_I32,
					     .count = WIDTH, .mode = KVL_MODE_ASYNC,
					     .update = KVL_UPDATE_ADD,
					     .expire_after = table->is_shared ? 0 : LIFE),
				     &table->key);
	return status;
}

void upkeep_close(struct upkeep *upkeep)
{
	free(upkeep);
}
