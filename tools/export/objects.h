/* A checkpoint's objects, in the order of their names. */
#pragma once

#include "checkpoint/objects.h"

struct object_list {
	struct saved_object *items;
	size_t count, capacity;
};

/* All of them, or the one of that name, which must be there. Free the list anyway. */
int object_list_read(struct reader *reader, const char *only, struct object_list *list);
void object_list_free(struct object_list *list);

/* Verifies the checkpoint, and prints a line for each. */
int print_objects(const struct checkpoint *checkpoint);
