#include "message/state.h"

struct kvl_kept *kvi_contents_new(char *head, size_t bytes, uint32_t part_count)
{
	struct kvl_kept *contents =
		malloc(sizeof(*contents) + part_count * sizeof(contents->parts[0]));

	if (!contents)
		return NULL;
	atomic_init(&contents->holders, 1);
	contents->head = head;
	contents->head_bytes = bytes;
	contents->part_count = part_count;
	kvi_message_parts(head, part_count, contents->parts);
	return contents;
}

kvl_kept *kvi_contents_keep(const struct kvl_message *message)
{
	struct kvl_kept *contents = container_of(message->parts, struct kvl_kept, parts);

	atomic_fetch_add(&contents->holders, 1);
	return contents;
}

static bool is_apart(const struct kvl_kept *contents, const struct kvl_part *part)
{
	return (uintptr_t)part->data - (uintptr_t)contents->head > contents->head_bytes;
}

void kvi_contents_release(kvl_kept *contents)
{
	if (atomic_fetch_sub(&contents->holders, 1) > 1)
		return;
	for (uint32_t i = 0; i < contents->part_count; i++)
		if (is_apart(contents, &contents->parts[i]))
			free((void *)contents->parts[i].data);
	free(contents->head);
	free(contents);
}
