/* An array of ascending ids in a file, searched with one read. Only each block's first is kept. */
#pragma once

#include "checkpoint/io.h"

enum { ID_BLOCK = 128 };
#define NOT_LISTED UINT64_MAX

struct id_list {
	uint64_t offset, count; /* in the file */
	uint64_t *firsts;
};

/* The block that a search read last, which serves the next one if its id is close. */
struct id_block {
	size_t count; /* 0 at first */
	uint64_t number;
	uint64_t ids[ID_BLOCK];
};

/* Reads the whole array, and checks its order. The caller frees `firsts`, also on failure. */
int kvi_id_list_index(struct id_list *list, const struct input *input);

/* Gives the id's place in the array, or NOT_LISTED. */
int kvi_id_list_find(const struct id_list *list, const struct input *input, struct id_block *block,
		     uint64_t id, uint64_t *place);
