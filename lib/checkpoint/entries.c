#include "checkpoint/entries.h"

#include "checkpoint/key.h"
#include "wire/stripes.h"

/* Open addressing, at most half full. 0 marks a free slot, so that id is kept apart. */
struct id_set {
	uint64_t *slots, mask, salt;
	bool has_zero;
};

struct walker {
	struct reader *reader;
	const struct saved_key *table;
	struct id_set newer; /* than the base that is being read */
	struct pick picks[MAX_ENTRIES];
	uint64_t ids[MAX_ENTRIES], steps[MAX_ENTRIES];
};

static uint64_t *slot_of(const struct id_set *set, uint64_t id)
{
	uint64_t at = mix_bits(id ^ set->salt) & set->mask;

	while (set->slots[at] && set->slots[at] != id)
		at = (at + 1) & set->mask;
	return &set->slots[at];
}

static bool set_has(const struct id_set *set, uint64_t id)
{
	return id ? *slot_of(set, id) != 0 : set->has_zero;
}

static int read_block(struct walker *walker, const struct saved_shard *shard, struct span units,
		      bool with_steps)
{
	const struct saved_key *table = walker->table;
	int status = kvi_reader_read(walker->reader, table, shard, PLANE_IDS, units.offset,
				     units.bytes, walker->ids);

	if (!status && with_steps && has_plane(shard->planes, PLANE_STEPS))
		return kvi_reader_read(walker->reader, table, shard, PLANE_STEPS, units.offset,
				       units.bytes, walker->steps);
	/* As in the older formats. Rows that were set before any push belong to step 1. */
	for (size_t i = 0; i < units.bytes; i++)
		walker->steps[i] = max_u64(table->history.step, 1);
	return status;
}

static struct span block_at(const struct saved_shard *shard, uint64_t first)
{
	return (struct span){first, min_u64(shard->units - first, MAX_ENTRIES)};
}

static bool overrides(const struct saved_shard *shard, const struct saved_shard *base)
{
	return !shard->scope.in_base && shard->scope.hashes.offset == base->scope.hashes.offset &&
	       shard->scope.hashes.bytes == base->scope.hashes.bytes;
}

static int add_newer(struct walker *walker, const struct saved_shard *shard)
{
	for (uint64_t first = 0; first < shard->units; first += MAX_ENTRIES) {
		struct span units = block_at(shard, first);
		int status = read_block(walker, shard, units, false);

		if (status)
			return status;
		for (size_t i = 0; i < units.bytes; i++) {
			*slot_of(&walker->newer, walker->ids[i]) = walker->ids[i];
			walker->newer.has_zero |= !walker->ids[i];
		}
	}
	return 0;
}

static int collect_newer(struct walker *walker, const struct saved_shard *base)
{
	const struct saved_shard *shards = walker->table->shards;
	const struct saved_shard *end = shards + walker->table->shard_count;
	uint64_t count = 0, size = 1;
	int status = 0;

	for (const struct saved_shard *shard = shards; shard < end; shard++)
		count += overrides(shard, base) ? shard->units : 0;
	while (size < 2 * count)
		size *= 2;
	free(walker->newer.slots);
	walker->newer = (struct id_set){.slots = calloc(size, sizeof(uint64_t)), .mask = size - 1};
	if (!walker->newer.slots)
		return kvi_fail_memory("the changes of a table");
	randombytes_buf(&walker->newer.salt, sizeof(walker->newer.salt));
	for (const struct saved_shard *shard = shards; shard < end && !status; shard++)
		status = overrides(shard, base) ? add_newer(walker, shard) : 0;
	return status;
}

static bool counts(const struct walker *walker, const struct scope *scope, uint64_t id,
		   uint64_t step)
{
	const struct history *history = &walker->table->history;

	if (scope->holds == HOLDS_DELETIONS)
		return step > history->horizon;
	if (!scope->in_base)
		return true;
	/* Unlike a row, a candidate that expires leaves no deletion. */
	if (scope->holds == HOLDS_CANDIDATES && history->expire_after &&
	    step + history->expire_after <= history->step)
		return false;
	return !set_has(&walker->newer, id);
}

static int visit_block(struct walker *walker, const struct saved_shard *shard, struct span units,
		       const struct walk *walk)
{
	struct entries entries = {shard, 0, walker->picks, walker->ids, walker->steps};
	const struct scope *scope = &shard->scope;
	int status = read_block(walker, shard, units, walk->needs_steps || !holds_rows(shard));

	for (size_t i = 0; i < units.bytes && !status; i++) {
		uint64_t id = walker->ids[i], step = walker->steps[i];

		if (row_hash(id) - scope->hashes.offset >= scope->hashes.bytes || !step ||
		    step > walker->table->history.step + 1)
			return kvi_blame(kvi_malformed("table \"%s\" has the id %" PRIu64
						       " in the wrong shard, or with a bad step",
						       walker->table->spec.name, id),
					 walker->reader->input.path.text);
		if (!counts(walker, scope, id, step))
			continue;
		entries.picks[entries.count] = (struct pick){units.offset + i, entries.count};
		entries.ids[entries.count] = id;
		entries.steps[entries.count++] = step;
	}
	return status || !entries.count ? status : walk->visit(walk->context, &entries);
}

static int visit_shard(struct walker *walker, const struct saved_shard *shard,
		       const struct walk *walk)
{
	int status = 0;

	if (shard->scope.in_base && walk->holds != HOLDS_DELETIONS)
		status = collect_newer(walker, shard);
	for (uint64_t first = 0; first < shard->units && !status; first += MAX_ENTRIES)
		status = visit_block(walker, shard, block_at(shard, first), walk);
	return status;
}

int kvi_entries_walk(struct reader *reader, const struct saved_key *table, const struct walk *walk)
{
	struct walker *walker = malloc(sizeof(*walker));
	int status = 0;

	if (!walker)
		return kvi_fail_memory("reading a table");
	walker->reader = reader;
	walker->table = table;
	walker->newer = (struct id_set){0};
	for (size_t i = 0; i < table->shard_count && !status; i++) {
		const struct saved_shard *shard = &table->shards[i];

		if (shard->scope.holds == walk->holds && shard->units &&
		    (!walk->wants || walk->wants(walk->context, shard->scope.hashes)))
			status = visit_shard(walker, shard, walk);
	}
	free(walker->newer.slots);
	free(walker);
	return status;
}
