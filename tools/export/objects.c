#include "objects.h"

#include "support/base.h"

struct collector {
	struct object_list *list;
	const char *only;
};

/* One allocation holds the extents, and then the name. */
static int collect(void *context, const struct saved_object *object)
{
	const struct collector *collector = context;
	struct object_list *list = collector->list;
	size_t extent_bytes = object->extent_count * sizeof(*object->extents);
	size_t name_bytes = strlen(object->name) + 1;

	if (collector->only && strcmp(collector->only, object->name) != 0)
		return 0;

	char *copy = array_reserve(list->items, list->capacity, list->count + 1)
			     ? malloc(extent_bytes + name_bytes)
			     : NULL;

	if (!copy)
		return kvi_fail_memory("the list of objects");

	struct saved_object *item = &list->items[list->count++];

	*item = *object;
	item->extents = memcpy(copy, object->extents, extent_bytes);
	item->name = memcpy(copy + extent_bytes, object->name, name_bytes);
	return 0;
}

static int compare_names(const void *left, const void *right)
{
	const struct saved_object *a = left, *b = right;

	return strcmp(a->name, b->name);
}

int object_list_read(struct reader *reader, const char *only, struct object_list *list)
{
	int status = kvi_saved_objects_walk(reader, collect, &(struct collector){list, only});

	if (!status && only && !list->count)
		return kvi_fail(-EINVAL, "%s has no object \"%s\"; --list-objects lists them",
				reader->checkpoint->path, only);
	if (list->count)
		qsort(list->items, list->count, sizeof(*list->items), compare_names);
	for (size_t i = 1; i < list->count && !status; i++)
		if (!compare_names(&list->items[i - 1], &list->items[i]))
			status = kvi_saved_object_fail_repeated(reader, &list->items[i]);
	return status;
}

void object_list_free(struct object_list *list)
{
	for (size_t i = 0; i < list->count; i++)
		free((void *)list->items[i].extents);
	free(list->items);
}

int print_objects(const struct checkpoint *checkpoint)
{
	struct object_list list = {0};
	struct reader reader;
	int status = kvi_checkpoint_verify(checkpoint, 0, 1, NULL);

	kvi_reader_open(&reader, checkpoint);
	if (!status)
		status = object_list_read(&reader, NULL, &list);
	for (size_t i = 0; i < list.count && !status; i++)
		printf("%" PRIu64 "\t%" PRIu64 "\t%s\n", list.items[i].bytes, list.items[i].version,
		       list.items[i].name);
	if (!status && (fflush(stdout) || ferror(stdout)))
		status = kvi_fail_errno("can't write the list");
	object_list_free(&list);
	kvi_reader_close(&reader);
	return status;
}
