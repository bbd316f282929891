#include "store/index.h"

#include <sodium.h>

#include "base/mix.h"

void kvi_index_init(struct row_index *index)
{
	*index = (struct row_index){.headers = kvi_column_chunked(sizeof(struct row_header)),
				    .heads = kvi_column_chunked(sizeof(uint32_t))};
	/* So that no pattern of ids makes long chains. */
	randombytes_buf(&index->salt, sizeof(index->salt));
}

static uint32_t *head_at(const struct row_index *index, uint64_t bucket)
{
	return column_at(&index->heads, bucket);
}

static uint64_t hash_of(const struct row_index *index, uint64_t id)
{
	return mix_bits(id ^ index->salt);
}

/* A bucket that isn't there yet is still part of the one that it will be split from. */
static inline uint32_t *head_of(const struct row_index *index, uint64_t id)
{
	uint64_t bucket = hash_of(index, id) & index->mask;

	return head_at(index, bucket & index->mask >> (bucket >= index->buckets));
}

/* With no branch, since none could be predicted. */
static inline void prefetch_header(const struct row_index *index, uint32_t unit)
{
	prefetch(index_header(index, unit == NO_ROW ? 0 : unit));
}

/* Takes every chain one link further in each pass, so that the cache misses overlap. */
void kvi_index_find_batch(const struct row_index *given, const uint64_t *ids, size_t count,
			  uint32_t *units)
{
	/* The fields of a copy can stay in registers. */
	const struct row_index copy = *given, *index = &copy;
	const uint32_t *heads[INDEX_BATCH];
	uint16_t open[INDEX_BATCH];
	size_t left = 0;

	if (!index->count) {
		memset(units, 0xff, count * sizeof(*units));
		return;
	}
	for (size_t i = 0; i < count; i++)
		prefetch(heads[i] = head_of(index, ids[i]));
	for (size_t i = 0; i < count; i++) {
		prefetch_header(index, units[i] = *heads[i]);
		open[left] = (uint16_t)i;
		left += units[i] != NO_ROW;
	}
	while (left) {
		size_t looked = left;

		left = 0;
		for (size_t at = 0; at < looked; at++) {
			size_t i = open[at];
			const struct row_header header = *index_header(index, units[i]);
			uint32_t differs = header.id != ids[i];

			units[i] ^= (units[i] ^ header.next) & -differs;
			prefetch_header(index, units[i]);
			open[left] = (uint16_t)i;
			left += differs & (header.next != NO_ROW);
		}
	}
}

/* The link that leads to the id's unit, or else the one that ends its chain. */
static uint32_t *link_to(const struct row_index *index, uint64_t id)
{
	uint32_t *link = head_of(index, id);

	while (*link != NO_ROW && index_header(index, *link)->id != id)
		link = &index_header(index, *link)->next;
	return link;
}

uint32_t kvi_index_find(const struct row_index *index, uint64_t id)
{
	return index->count ? *link_to(index, id) : NO_ROW;
}

uint32_t kvi_index_add(struct row_index *index, uint64_t id, uint32_t stamp)
{
	if (!index->buckets)
		*head_at(index, index->buckets++) = NO_ROW;

	uint32_t *head = head_of(index, id);

	*index_header(index, index->count) = (struct row_header){id, stamp, *head};
	return *head = (uint32_t)index->count++;
}

void kvi_index_remove(struct row_index *index, uint32_t unit)
{
	struct row_header *header = index_header(index, unit);
	const struct row_header *last = index_header(index, index->count - 1);

	*link_to(index, header->id) = header->next;
	if (header != last) {
		*link_to(index, last->id) = unit;
		*header = *last;
	}
	index->count--;
}

void kvi_index_prepare_removals(const struct row_index *index, size_t count)
{
	uint64_t ids[INDEX_BATCH];
	uint32_t units[INDEX_BATCH];

	count = min_u64(count, index->count);
	for (size_t i = 0; i < count; i++)
		ids[i] = index_header(index, index->count - 1 - i)->id;
	if (count)
		kvi_index_find_batch(index, ids, count, units);
}

/* Moves the chains of so many buckets, from `first` on, to where their ids now belong. */
static void rehash(struct row_index *index, uint64_t first, size_t count)
{
	uint32_t chains[INDEX_BATCH];
	size_t left = 0;

	for (size_t i = 0; i < count; i++) {
		uint32_t *head = head_at(index, first + i);

		prefetch_header(index, chains[left] = *head);
		left += *head != NO_ROW;
		*head = NO_ROW;
	}
	while (left) {
		size_t looked = left;

		left = 0;
		for (size_t i = 0; i < looked; i++) {
			uint32_t unit = chains[i];
			struct row_header *header = index_header(index, unit);
			uint32_t *head = head_of(index, header->id);

			prefetch_header(index, chains[left] = header->next);
			left += header->next != NO_ROW;
			header->next = *head;
			*head = unit;
		}
	}
}

static void split(struct row_index *index)
{
	if (index->buckets > index->mask)
		index->mask = index->mask << 1 | 1;

	uint64_t first = index->buckets;
	size_t count = min_u64(min_u64(index->count, index->mask + 1) - first, INDEX_BATCH);

	for (size_t i = 0; i < count; i++)
		*head_at(index, index->buckets++) = NO_ROW;
	rehash(index, first & index->mask >> 1, count);
}

static void merge(struct row_index *index, uint64_t buckets)
{
	uint64_t half = (index->mask >> 1) + 1;
	size_t count = min_u64(index->buckets - max_u64(buckets, half), INDEX_BATCH);

	index->buckets -= count;
	if (index->buckets == half)
		index->mask >>= 1;
	rehash(index, index->buckets, count);
}

void kvi_index_balance(struct row_index *index)
{
	/* Where as many units go as come, this slack saves both the merges and the splits. */
	uint64_t most = index->count + index->count / 16;

	if (!index->count)
		index_clear(index);
	while (index->buckets < index->count)
		split(index);
	while (index->buckets > most)
		merge(index, most);
}
