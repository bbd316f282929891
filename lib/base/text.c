#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>

struct phrase kvi_bytes_text(uint64_t bytes)
{
	static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
	struct phrase phrase;
	double amount = (double)bytes;
	size_t unit = 0;

	for (; amount >= 1024; unit++)
		amount /= 1024;
	snprintf(phrase.text, sizeof(phrase.text), "%.4g %s", amount, units[unit]);
	return phrase;
}

struct phrase kvi_ranks_text(const char *noun, const bool *chosen, size_t count)
{
	struct phrase phrase;
	size_t total = 0;
	size_t shown = 0;

	for (size_t rank = 0; rank < count; rank++)
		total += chosen[rank];
	snprintf(phrase.text, sizeof(phrase.text), "%s%s%s", total ? "" : "no ", noun,
		 total == 1 ? "" : "s");

	for (size_t first = 0, last; shown < total; first = last + 1) {
		while (!chosen[first])
			first++;
		for (last = first; last + 1 < count && chosen[last + 1];)
			last++;
		if (strlen(phrase.text) > sizeof(phrase.text) - 48) {
			kvi_text_append(phrase.text, sizeof(phrase.text), " and %zu more",
					total - shown);
			break;
		}
		kvi_text_append(phrase.text, sizeof(phrase.text), "%s %zu", shown ? "," : "",
				first);
		if (last > first)
			kvi_text_append(phrase.text, sizeof(phrase.text), "%s%zu",
					last == first + 1 ? ", " : "-", last);
		shown += last - first + 1;
	}
	return phrase;
}

void kvi_text_copy(char *buffer, size_t size, const char *text)
{
	snprintf(buffer, size, "%s", text);
}

void kvi_text_append(char *buffer, size_t size, const char *format, ...)
{
	size_t used = strlen(buffer);
	va_list args;

	va_start(args, format);
	vsnprintf(buffer + used, size - used, format, args);
	va_end(args);
}

bool kvi_text_trim(char *buffer, size_t size, const char *text)
{
	static const char spaces[] = " \t\r\n\v\f";

	if (strncmp(text, "\xef\xbb\xbf", 3) == 0)
		text += 3;
	text += strspn(text, spaces);

	size_t length = strlen(text);

	while (length && strchr(spaces, text[length - 1]))
		length--;
	if (length >= size)
		return false;
	memmove(buffer, text, length);
	buffer[length] = '\0';
	return true;
}

/* Returns how many bytes the first character has, or 0 if it is not well formed. */
static size_t utf8_length(const unsigned char *text)
{
	static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
	size_t length = (size_t)__builtin_clz(~((unsigned)*text << 24));

	if (length < 2 || length > 4)
		return length == 0;

	uint32_t code = *text & 0x7fU >> length;

	for (size_t i = 1; i < length; i++) {
		if ((text[i] & 0xc0) != 0x80)
			return 0;
		code = code << 6 | (text[i] & 0x3fU);
	}
	return code < least[length] || code > 0x10ffff || code >> 11 == 0xd800 >> 11 ? 0 : length;
}

/* 0 unless the first character is well formed and no control character. */
static size_t printable_length(const char *text)
{
	if ((unsigned char)*text < ' ' || *text == 0x7f)
		return 0;
	return utf8_length((const unsigned char *)text);
}

void kvi_text_sanitize(char *buffer, size_t size)
{
	buffer[size - 1] = '\0';
	while (*buffer) {
		size_t length = printable_length(buffer);

		if (!length)
			*buffer = '?';
		buffer += max_u64(length, 1);
	}
}

bool kvi_text_is_name(const char *text, size_t size)
{
	if (!*text || strnlen(text, size) == size)
		return false;
	for (size_t length; *text; text += length) {
		length = printable_length(text);
		if (!length)
			return false;
	}
	return true;
}

int kvi_list_place(const char *list, const char *name)
{
	for (int place = 0; *(list += strspn(list, ", ")); place++) {
		size_t length = strcspn(list, ", ");

		if (length == strlen(name) && strncmp(list, name, length) == 0)
			return place;
		list += length;
	}
	return -1;
}
