#include "wire/letter.h"

#include "base/error.h"
#include "wire/spec.h"

static size_t first_part_offset(uint32_t count)
{
	return round_up(sizeof(struct letter) + count * sizeof(uint64_t), PART_ALIGNMENT);
}

static uint64_t length_at(const char *head, uint32_t index)
{
	uint64_t length;

	memcpy(&length, head + sizeof(struct letter) + index * sizeof(length), sizeof(length));
	return length;
}

char *kvi_letter_encode(const struct letter *letter, const struct kvl_part *parts,
			size_t apart_from, size_t *bytes)
{
	size_t at = *bytes = first_part_offset(letter->part_count);

	for (uint32_t i = 0; i < letter->part_count; i++)
		if (parts[i].bytes < apart_from)
			*bytes += round_up(parts[i].bytes, PART_ALIGNMENT);

	char *head = calloc(1, *bytes);

	if (!head)
		return NULL;
	memcpy(head, letter, sizeof(*letter));
	for (uint32_t i = 0; i < letter->part_count; i++) {
		uint64_t length = parts[i].bytes | (parts[i].bytes < apart_from ? 0 : PART_APART);

		memcpy(head + sizeof(*letter) + i * sizeof(length), &length, sizeof(length));
		if (!length || length & PART_APART)
			continue;
		memcpy(head + at, parts[i].data, length);
		at += round_up(length, PART_ALIGNMENT);
	}
	return head;
}

int kvi_letter_decode(const char *head, size_t bytes, struct letter *letter)
{
	if (bytes < sizeof(*letter))
		return kvi_fail(-EPROTO, "a message has only %zu bytes", bytes);
	memcpy(letter, head, sizeof(*letter));

	size_t expected = first_part_offset(letter->part_count);
	bool valid = letter->type >= LETTER_REQUEST && letter->type <= LETTER_CREDIT &&
		     letter->part_count <= MAX_PARTS && expected <= bytes;

	for (uint32_t i = 0; valid && i < letter->part_count; i++) {
		uint64_t length = length_at(head, i);

		valid = (length & ~PART_APART) <= MAX_VALUE_BYTES;
		expected += length & PART_APART ? 0 : round_up(length, PART_ALIGNMENT);
	}
	if (!valid || expected != bytes)
		return kvi_fail(-EPROTO,
				"a message of type %u, with %u parts in %zu bytes, makes no sense",
				letter->type, letter->part_count, bytes);
	return 0;
}

void kvi_letter_parts(const char *head, uint32_t count, struct kvl_part *parts)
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
