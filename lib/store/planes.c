/* Small planes are on the heap. Large ones are mapped: they get huge pages, and grow with no copy.
 */
#include <sys/mman.h>

#include "base/error.h"
#include "store/tensor.h"

#define MAPPED_BYTES (1 * MiB)
enum { INDEX_BYTES_PER_ROW = 48 }; /* on average: 16 in an index that is 1/4 to 1/2 full */

static void free_plane(char *plane, size_t bytes)
{
	if (bytes < MAPPED_BYTES)
		free(plane);
	else if (plane)
		munmap(plane, bytes);
}

static bool no_memory(const struct home *home, size_t bytes)
{
	kvi_error_set("the kernel refused it %s of memory; %s", kvi_bytes_text(bytes).text,
		      kvi_budget_text(home->budget).text);
	return false;
}

bool kvi_plane_resize(const struct home *home, char **plane, size_t bytes, size_t new_bytes)
{
	char *moved = NULL;

	if (new_bytes >= MAPPED_BYTES) {
		moved = bytes >= MAPPED_BYTES ? mremap(*plane, bytes, new_bytes, MREMAP_MAYMOVE)
					      : mmap(NULL, new_bytes, PROT_READ | PROT_WRITE,
						     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		if (moved == MAP_FAILED)
			return no_memory(home, new_bytes);
		madvise(moved, new_bytes, MADV_HUGEPAGE);
		kvi_place_memory(home->topology, home->place, moved, new_bytes);
	} else if (new_bytes && !(moved = calloc(1, new_bytes))) {
		return no_memory(home, new_bytes);
	}
	if (bytes < MAPPED_BYTES || !new_bytes) {
		if (moved && bytes)
			memcpy(moved, *plane, bytes);
		free_plane(*plane, bytes);
	}
	*plane = moved;
	return true;
}

static size_t plane_bytes(const struct tensor *tensor, enum plane plane, uint64_t units)
{
	return units * plane_unit_bytes(&tensor->spec, plane);
}

bool kvi_tensor_charge(struct tensor *tensor, unsigned plane_set, uint64_t units, const char *what)
{
	struct budget *budget = tensor->home.budget;
	uint64_t bytes = spec_is_table(&tensor->spec) ? units * INDEX_BYTES_PER_ROW : 0;

	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		if (plane_set >> plane & 1)
			bytes += plane_bytes(tensor, plane, units);
	if (bytes <= tensor->charged_bytes)
		kvi_budget_give(budget, tensor->charged_bytes - bytes);
	else if (kvi_budget_take(budget, bytes - tensor->charged_bytes, what))
		return false;
	tensor->charged_units = units;
	tensor->charged_bytes = bytes;
	return true;
}

bool kvi_tensor_add_plane(struct tensor *tensor, enum plane plane)
{
	unsigned plane_set = tensor->plane_set | 1U << plane;

	if (plane_set == tensor->plane_set)
		return true;
	if (!kvi_tensor_charge(tensor, plane_set, tensor->charged_units,
			       plane == PLANE_MASTER ? "a master copy" : "an updater's state"))
		return false;
	tensor->plane_set = plane_set;
	if (kvi_plane_resize(&tensor->home, &tensor->planes[plane], 0,
			     plane_bytes(tensor, plane, tensor->capacity)))
		return true;
	kvi_tensor_drop_plane(tensor, plane);
	return false;
}

void kvi_tensor_drop_plane(struct tensor *tensor, enum plane plane)
{
	free_plane(tensor->planes[plane], plane_bytes(tensor, plane, tensor->capacity));
	tensor->planes[plane] = NULL;
	tensor->plane_set &= ~(1U << plane);
	kvi_tensor_charge(tensor, tensor->plane_set, tensor->charged_units, NULL);
}

bool kvi_tensor_reserve(struct tensor *tensor, uint64_t units)
{
	uint64_t capacity = max_u64(units, 2 * tensor->capacity);
	enum plane plane = 0;

	if (units <= tensor->capacity)
		return true;
	while (plane < PLANE_COUNT &&
	       (!(tensor->plane_set >> plane & 1) ||
		kvi_plane_resize(&tensor->home, &tensor->planes[plane],
				 plane_bytes(tensor, plane, tensor->capacity),
				 plane_bytes(tensor, plane, capacity))))
		plane++;
	if (plane == PLANE_COUNT) {
		tensor->capacity = capacity;
		return true;
	}
	/* The planes now differ in size. The job is failing, so leave only what can be freed. */
	for (enum plane each = 0; each < PLANE_COUNT; each++) {
		free_plane(tensor->planes[each],
			   plane_bytes(tensor, each, each < plane ? capacity : tensor->capacity));
		tensor->planes[each] = NULL;
	}
	tensor->units = tensor->capacity = 0;
	return false;
}
