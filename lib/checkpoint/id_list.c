#include "checkpoint/id_list.h"

#include "checkpoint/cursor.h"

enum { IDS_IN_A_READ = 256 * ID_BLOCK };

static int read_ids(const struct id_list *list, const struct input *input, uint64_t first,
		    size_t count, uint64_t *ids)
{
	return kvi_input_read(input, list->offset + first * sizeof(*ids), count * sizeof(*ids),
			      ids);
}

static int index_ids(struct id_list *list, const struct input *input, uint64_t *ids)
{
	uint64_t last = 0;

	for (uint64_t place = 0; place < list->count;) {
		size_t count = min_u64(list->count - place, IDS_IN_A_READ);
		int status = read_ids(list, input, place, count, ids);

		if (status)
			return status;
		for (size_t i = 0; i < count; last = ids[i++], place++) {
			if (place && ids[i] <= last)
				return kvi_blame(kvi_malformed("the id %" PRIu64
							       " is repeated or out of order",
							       ids[i]),
						 input->path.text);
			if (place % ID_BLOCK == 0)
				list->firsts[place / ID_BLOCK] = ids[i];
		}
	}
	return 0;
}

int kvi_id_list_index(struct id_list *list, const struct input *input)
{
	if (!list->count)
		return 0;

	uint64_t *ids = calloc(min_u64(list->count, IDS_IN_A_READ), sizeof(*ids));

	list->firsts = calloc(div_up(list->count, ID_BLOCK), sizeof(*list->firsts));

	int status = ids && list->firsts ? index_ids(list, input, ids)
					 : kvi_fail_memory(input->path.text);

	free(ids);
	return status;
}

/* How many of the ascending ids are at most `id`. */
static size_t count_up_to(const uint64_t *ids, size_t count, uint64_t id)
{
	size_t low = 0;

	while (low < count) {
		size_t middle = low + (count - low) / 2;

		if (ids[middle] <= id)
			low = middle + 1;
		else
			count = middle;
	}
	return low;
}

int kvi_id_list_find(const struct id_list *list, const struct input *input, struct id_block *block,
		     uint64_t id, uint64_t *place)
{
	size_t blocks = count_up_to(list->firsts, div_up(list->count, ID_BLOCK), id);

	*place = NOT_LISTED;
	if (!blocks)
		return 0;

	uint64_t number = blocks - 1, first = number * ID_BLOCK;

	if (!block->count || block->number != number) {
		size_t count = min_u64(list->count - first, ID_BLOCK);
		int status = read_ids(list, input, first, count, block->ids);

		block->number = number;
		block->count = status ? 0 : count;
		if (status)
			return status;
	}

	size_t within = count_up_to(block->ids, block->count, id);

	if (within && block->ids[within - 1] == id)
		*place = first + within - 1;
	return 0;
}
