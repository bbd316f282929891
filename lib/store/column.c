/* A small chunk is on the heap. A large one is mapped, for huge pages and to grow with no copy. */
#include "store/column.h"

#include <sys/mman.h>

#include "base/error.h"
#include "mem/region.h"

/* A process has 65,530 mappings by default, which at this size hold 4 TiB. */
#define MIN_CHUNK_BYTES (64 * MiB)
#define MAPPED_BYTES HUGE_PAGE_BYTES
#define TRIM_BYTES (16 * MiB) /* at a time, since the kernel takes a while to free them */

enum { WHOLE = 63 };

struct column kvi_column_chunked(size_t unit_bytes)
{
	struct column column = {.unit_bytes = unit_bytes};

	while (unit_bytes << column.shift < MIN_CHUNK_BYTES)
		column.shift++;
	return column;
}

struct column kvi_column_whole(size_t unit_bytes)
{
	return (struct column){.unit_bytes = unit_bytes, .shift = WHOLE};
}

/* A first chunk doubles while it is small. After that a column grows by one huge page at a time. */
static size_t chunk_bytes(const struct column *column, size_t chunk, uint64_t units)
{
	size_t bytes = units * column->unit_bytes;

	if (column->shift == WHOLE)
		return bytes;
	if (chunk || bytes > MAPPED_BYTES)
		return round_up(bytes, HUGE_PAGE_BYTES);
	return bytes <= CACHE_LINE ? CACHE_LINE : (size_t)1 << (64 - __builtin_clzll(bytes - 1));
}

static size_t full_chunk_bytes(const struct column *column)
{
	return column->shift == WHOLE ? 0 : chunk_bytes(column, 1, UINT64_C(1) << column->shift);
}

/* The column as it would be with room for so many units. */
static struct column shape_for(const struct column *column, uint64_t units)
{
	struct column shape = *column;
	size_t last = units ? (units - 1) >> column->shift : 0;

	shape.chunk_count = units ? last + 1 : 0;
	shape.last_bytes = units ? chunk_bytes(column, last, units - (last << column->shift)) : 0;
	return shape;
}

uint64_t kvi_column_bytes(const struct column *column)
{
	return column->chunk_count
		       ? (column->chunk_count - 1) * full_chunk_bytes(column) + column->last_bytes
		       : 0;
}

uint64_t kvi_column_bytes_for(const struct column *column, uint64_t units)
{
	const struct column shape = shape_for(column, units);

	return kvi_column_bytes(&shape);
}

static char *allocate(const struct store_context *context, size_t bytes)
{
	if (bytes < MAPPED_BYTES) {
		/* So that a row of a whole number of cache lines lies in no more than those. */
		char *memory = aligned_alloc(CACHE_LINE, round_up(bytes, CACHE_LINE));

		return memory ? memset(memory, 0, bytes) : NULL;
	}

	char *memory = kvi_map_huge_pages(bytes);

	if (memory)
		kvi_place_memory(context->topology, context->place, memory, bytes);
	return memory;
}

static void release(char *memory, size_t bytes)
{
	if (bytes < MAPPED_BYTES)
		free(memory);
	else
		munmap(memory, bytes);
}

static bool resize_last(const struct store_context *context, struct column *column, size_t bytes)
{
	char **last = &column->chunks[column->chunk_count - 1];
	size_t before = column->last_bytes;
	bool remaps = min_u64(before, bytes) >= MAPPED_BYTES;
	char *moved = bytes == before ? *last
		      : remaps        ? kvi_remap_huge_pages(*last, before, bytes)
				      : allocate(context, bytes);

	if (!moved)
		return false;
	if (!remaps && bytes != before) {
		memcpy(moved, *last, min_u64(before, bytes));
		release(*last, before);
	}
	*last = moved;
	column->last_bytes = bytes;
	return true;
}

static bool add_chunk(const struct store_context *context, struct column *column, size_t bytes)
{
	if (column->chunk_count && !resize_last(context, column, full_chunk_bytes(column)))
		return false;

	char *chunk = allocate(context, bytes);
	char **chunks =
		chunk ? reallocarray(column->chunks, column->chunk_count + 1, sizeof(chunk)) : NULL;

	if (!chunks) {
		if (chunk)
			release(chunk, bytes);
		return false;
	}
	column->chunks = chunks;
	chunks[column->chunk_count++] = chunk;
	column->last_bytes = bytes;
	return true;
}

static void remove_chunk(struct column *column)
{
	release(column->chunks[--column->chunk_count], column->last_bytes);
	column->last_bytes = column->chunk_count ? full_chunk_bytes(column) : 0;
	if (!column->chunk_count) {
		free(column->chunks);
		column->chunks = NULL;
	}
}

/* Leaves the budget to the caller. After a failure the column has some size on the way. */
static bool reshape(const struct store_context *context, struct column *column,
		    const struct column *shape)
{
	while (column->chunk_count > shape->chunk_count)
		remove_chunk(column);
	while (column->chunk_count < shape->chunk_count)
		if (!add_chunk(context, column,
			       column->chunk_count + 1 < shape->chunk_count
				       ? full_chunk_bytes(column)
				       : shape->last_bytes))
			return false;
	return !column->chunk_count || resize_last(context, column, shape->last_bytes);
}

static void shrink(const struct store_context *context, struct column *column,
		   const struct column *shape)
{
	uint64_t before = kvi_column_bytes(column);

	reshape(context, column, shape);
	kvi_budget_give(context->budget, before - kvi_column_bytes(column));
}

static uint64_t growth_of(const struct column_demand *demand)
{
	uint64_t has = kvi_column_bytes(demand->column);

	return max_u64(kvi_column_bytes_for(demand->column, demand->units), has) - has;
}

int kvi_columns_grow(const struct store_context *context, const struct column_demand *demands,
		     size_t count, const char *what)
{
	struct column before[MAX_COLUMNS];
	uint64_t bytes = 0;
	size_t done = 0;

	for (size_t i = 0; i < count; i++) {
		before[i] = *demands[i].column;
		bytes += growth_of(&demands[i]);
	}
	if (!bytes)
		return 0;
	if (what ? kvi_budget_take(context->budget, bytes, what)
		 : kvi_budget_overdraw(context->budget, bytes))
		return -ENOMEM;
	for (; done < count; done++) {
		const struct column shape = shape_for(demands[done].column, demands[done].units);

		if (growth_of(&demands[done]) && !reshape(context, demands[done].column, &shape))
			break;
	}
	if (done == count)
		return 0;

	uint64_t kept = 0;

	for (size_t i = 0; i <= done; i++) {
		reshape(context, demands[i].column, &before[i]);
		kept += kvi_column_bytes(demands[i].column) - kvi_column_bytes(&before[i]);
	}
	kvi_budget_give(context->budget, bytes - kept);
	return kvi_fail(-ENOMEM, "the kernel refused it %s of memory; %s",
			kvi_bytes_text(bytes).text, kvi_budget_text(context->budget).text);
}

bool kvi_column_trim(const struct store_context *context, struct column *column, uint64_t units)
{
	/* A size that goes up and down a little then doesn't map and unmap each time. */
	uint64_t spare = min_u64(units, HUGE_PAGE_BYTES / column->unit_bytes);
	struct column shape = shape_for(column, units + spare);
	uint64_t has = kvi_column_bytes(column);

	if (kvi_column_bytes(&shape) >= has)
		return false;

	bool in_parts = has - kvi_column_bytes(&shape) > TRIM_BYTES;

	if (in_parts && column->last_bytes > TRIM_BYTES + MAPPED_BYTES) {
		shape = *column;
		shape.last_bytes -= TRIM_BYTES;
	} else if (in_parts && column->chunk_count > shape.chunk_count) {
		shape.chunk_count = column->chunk_count - 1;
		shape.last_bytes = full_chunk_bytes(column);
	}
	shrink(context, column, &shape);
	return in_parts && kvi_column_bytes(column) < has;
}

void kvi_column_free(const struct store_context *context, struct column *column)
{
	if (column->chunk_count)
		shrink(context, column, &(struct column){0});
}
