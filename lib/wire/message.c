#include "wire/message.h"

#include "base/error.h"
#include "wire/spec.h"

static size_t first_part_offset(uint32_t count)
{
	return round_up(sizeof(struct message_header) + count * sizeof(uint64_t), PART_ALIGNMENT);
}

static uint64_t length_at(const char *head, uint32_t index)
{
	uint64_t length;

	memcpy(&length, head + sizeof(struct message_header) + index * sizeof(length),
	       sizeof(length));
	return length;
}

char *kvi_message_encode(const struct message_header *header, const struct kvl_part *parts,
			 size_t apart_from, size_t *bytes)
{
	size_t at = *bytes = first_part_offset(header->part_count);

	for (uint32_t i = 0; i < header->part_count; i++)
		if (parts[i].bytes < apart_from)
			*bytes += round_up(parts[i].bytes, PART_ALIGNMENT);

	char *head = calloc(1, *bytes);

	if (!head)
		return NULL;
	memcpy(head, header, sizeof(*header));
	for (uint32_t i = 0; i < header->part_count; i++) {
		uint64_t length = parts[i].bytes | (parts[i].bytes < apart_from ? 0 : PART_APART);

		memcpy(head + sizeof(*header) + i * sizeof(length), &length, sizeof(length));
		if (!length || length & PART_APART)
			continue;
		memcpy(head + at, parts[i].data, length);
		at += round_up(length, PART_ALIGNMENT);
	}
	return head;
}

int kvi_message_decode(const char *head, size_t bytes, struct message_header *header)
{
	if (bytes < sizeof(*header))
		return kvi_fail(-EPROTO, "a message has only %zu bytes", bytes);
	memcpy(header, head, sizeof(*header));

	size_t expected = first_part_offset(header->part_count);
	bool valid = header->type >= MESSAGE_REQUEST && header->type <= MESSAGE_CREDIT &&
		     header->part_count <= MAX_PARTS && expected <= bytes;

	for (uint32_t i = 0; valid && i < header->part_count; i++) {
		uint64_t length = length_at(head, i);

		valid = (length & ~PART_APART) <= MAX_VALUE_BYTES;
		expected += length & PART_APART ? 0 : round_up(length, PART_ALIGNMENT);
	}
	if (!valid || expected != bytes)
		return kvi_fail(-EPROTO,
				"a message of type %u, with %u parts in %zu bytes, makes no sense",
				header->type, header->part_count, bytes);
	return 0;
}

void kvi_message_parts(const char *head, uint32_t count, struct kvl_part *parts)
{
	const char *data = head + first_part_offset(count);

	for (uint32_t i = 0; i < count; i++) {
		uint64_t length = length_at(head, i);

		parts[i] =
			(struct kvl_part){length & PART_APART ? NULL : data, length & ~PART_APART};
		if (parts[i].data)
			data += round_up(length, PART_ALIGNMENT);
	}
}
