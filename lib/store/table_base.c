#include "store/table_base.h"

/* With so many bits a row or more, at most half as many rows are saved in vain as were written. */
enum { BITS_PER_ROW = 2, LEAST_BITS = 4096 };

static uint64_t count_ahead(const struct rows *rows)
{
	uint64_t count = 0;

	for (uint64_t unit = 0; unit < rows->index.count; unit++)
		count += index_header(&rows->index, unit)->stamp == rows_next_stamp(rows);
	return count;
}

void kvi_table_base_set(struct table_base *base, const struct rows *rows, const uint64_t *units)
{
	uint64_t ahead = count_ahead(rows), bits = LEAST_BITS;

	while (bits < BITS_PER_ROW * ahead)
		bits *= 2;
	kvi_table_base_forget(base);
	*base = (struct table_base){
		.exists = true,
		.planes = rows->planes.set,
		.step = rows->step,
		.resets = rows->planes.resets,
		.deletions = rows->deletions.total,
		/* Without it, all of them count as changed. */
		.rewritten = ahead ? calloc(bits / CHAR_BIT, 1) : NULL,
		.rewritten_mask = bits - 1,
	};
	memcpy(base->units, units, sizeof(base->units));
}

void kvi_table_base_forget(struct table_base *base)
{
	free(base->rewritten);
	*base = (struct table_base){0};
}

bool kvi_table_base_is_usable(const struct table_base *base, const struct rows *rows)
{
	return base->exists && base->planes == rows->planes.set &&
	       base->resets == rows->planes.resets && rows->deletions.horizon <= base->step;
}

static uint64_t bit_of(const struct table_base *base, uint64_t id)
{
	return mix_bits(id) & base->rewritten_mask;
}

void kvi_table_base_note_write(struct table_base *base, struct row_list list)
{
	for (size_t i = 0; i < list.count; i++) {
		uint64_t bit = bit_of(base, list.ids[i]);

		base->rewritten[bit / CHAR_BIT] |= 1U << bit % CHAR_BIT;
	}
}

bool kvi_table_base_lacks(const struct table_base *base, uint64_t id, uint64_t step)
{
	if (step != base->step + 1 || !base->rewritten)
		return step > base->step;

	uint64_t bit = bit_of(base, id);

	return base->rewritten[bit / CHAR_BIT] >> bit % CHAR_BIT & 1;
}
