#include "words.h"

#include <stdarg.h>

void words_add(struct words *words, const char *format, ...)
{
	va_list arguments;
	char *word;

	va_start(arguments, format);
	if (array_reserve(words->items, words->capacity, words->count + 2) &&
	    vasprintf(&word, format, arguments) >= 0)
		words->items[words->count++] = word;
	else
		words->incomplete = true;
	va_end(arguments);
}

void words_add_list(struct words *words, const char *const *list)
{
	for (; list && *list; list++)
		words_add(words, "%s", *list);
}

int words_check(const struct words *words)
{
	return words->incomplete ? kvi_fail_memory("a command line") : 0;
}

void words_free(struct words *words)
{
	for (size_t i = 0; i < words->count; i++)
		free(words->items[i]);
	free(words->items);
	*words = (struct words){0};
}

bool words_name_variable(const struct words *words, const char *name)
{
	size_t length = strcspn(name, "=");

	for (size_t i = 0; i < words->count; i++)
		if (strcspn(words->items[i], "=") == length &&
		    !strncmp(words->items[i], name, length))
			return true;
	return false;
}
