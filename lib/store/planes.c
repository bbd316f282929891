/* Small planes are on the heap. Large ones are mapped, for huge pages and to grow with no copy. */
#include "store/planes.h"

#include <sys/mman.h>

#include "base/error.h"

#define MAPPED_BYTES (1 * MiB)

static void free_plane(char *plane, size_t bytes)
{
	if (bytes < MAPPED_BYTES)
		free(plane);
	else if (plane)
		munmap(plane, bytes);
}

static bool no_memory(const struct store_context *context, size_t bytes)
{
	kvi_error_set("the kernel refused it %s of memory; %s", kvi_bytes_text(bytes).text,
		      kvi_budget_text(context->budget).text);
	return false;
}

bool kvi_plane_resize(const struct store_context *context, char **plane, size_t bytes,
		      size_t new_bytes)
{
	char *moved = NULL;

	if (new_bytes >= MAPPED_BYTES) {
		moved = bytes >= MAPPED_BYTES ? mremap(*plane, bytes, new_bytes, MREMAP_MAYMOVE)
					      : mmap(NULL, new_bytes, PROT_READ | PROT_WRITE,
						     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		if (moved == MAP_FAILED)
			return no_memory(context, new_bytes);
		madvise(moved, new_bytes, MADV_HUGEPAGE);
		kvi_place_memory(context->topology, context->place, moved, new_bytes);
	} else if (new_bytes && !(moved = calloc(1, new_bytes))) {
		return no_memory(context, new_bytes);
	}
	if (bytes < MAPPED_BYTES || !new_bytes) {
		if (moved && bytes)
			memcpy(moved, *plane, bytes);
		free_plane(*plane, bytes);
	}
	*plane = moved;
	return true;
}

bool kvi_planes_charge(struct planes *planes, unsigned set, uint64_t units, const char *what)
{
	struct budget *budget = planes->store.context->budget;
	uint64_t bytes = units * planes->overhead;

	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		if (set >> plane & 1)
			bytes += plane_bytes(planes, plane, units);
	if (bytes <= planes->charged_bytes)
		kvi_budget_give(budget, planes->charged_bytes - bytes);
	else if (kvi_budget_take(budget, bytes - planes->charged_bytes, what))
		return false;
	planes->charged_units = units;
	planes->charged_bytes = bytes;
	return true;
}

bool kvi_planes_add(struct planes *planes, enum plane plane)
{
	unsigned set = planes->set | 1U << plane;

	if (set == planes->set)
		return true;
	if (!kvi_planes_charge(planes, set, planes->charged_units,
			       plane == PLANE_MASTER ? "a master copy" : "an updater's state"))
		return false;
	planes->set = set;
	if (kvi_plane_resize(planes->store.context, &planes->data[plane], 0,
			     plane_bytes(planes, plane, planes->capacity)))
		return true;
	kvi_planes_drop(planes, plane);
	return false;
}

void kvi_planes_drop(struct planes *planes, enum plane plane)
{
	free_plane(planes->data[plane], plane_bytes(planes, plane, planes->capacity));
	planes->data[plane] = NULL;
	planes->set &= ~(1U << plane);
	kvi_planes_charge(planes, planes->set, planes->charged_units, NULL);
}

bool kvi_planes_reserve(struct planes *planes, uint64_t units)
{
	uint64_t capacity = max_u64(units, 2 * planes->capacity);
	enum plane plane = 0;

	if (units <= planes->capacity)
		return true;
	while (plane < PLANE_COUNT &&
	       (!(planes->set >> plane & 1) ||
		kvi_plane_resize(planes->store.context, &planes->data[plane],
				 plane_bytes(planes, plane, planes->capacity),
				 plane_bytes(planes, plane, capacity))))
		plane++;
	if (plane == PLANE_COUNT) {
		planes->capacity = capacity;
		return true;
	}
	/* The planes now differ in size. The job is failing, so leave only what can be freed. */
	for (enum plane each = 0; each < PLANE_COUNT; each++) {
		free_plane(planes->data[each],
			   plane_bytes(planes, each, each < plane ? capacity : planes->capacity));
		planes->data[each] = NULL;
	}
	planes->units = planes->capacity = 0;
	return false;
}

void kvi_planes_read(const struct planes *planes, enum plane plane, struct span units, char *to)
{
	size_t bytes = plane_bytes(planes, plane, units.bytes);

	if (planes->data[plane])
		memcpy(to, plane_at(planes, plane, units.offset), bytes);
	else
		memset(to, 0, bytes);
}

void kvi_planes_write(const struct planes *planes, enum plane plane, struct span units,
		      const char *from)
{
	size_t bytes = plane_bytes(planes, plane, units.bytes);

	memcpy(plane_at(planes, plane, units.offset), from, bytes);
	if (plane == PLANE_MASTER)
		kvi_sum_convert(planes->store.context->kernels,
				plane_at(planes, PLANE_VALUE, units.offset),
				planes->store.spec.dtype, from, KVL_F32, bytes / sizeof(float));
}

void kvi_planes_refresh_master(const struct planes *planes, struct span units)
{
	if (planes->data[PLANE_MASTER])
		kvi_sum_convert(planes->store.context->kernels,
				plane_at(planes, PLANE_MASTER, units.offset), KVL_F32,
				plane_at(planes, PLANE_VALUE, units.offset),
				planes->store.spec.dtype,
				plane_bytes(planes, PLANE_MASTER, units.bytes) / sizeof(float));
}
