#include "base.h"

#include <stdarg.h>

struct phrase phrase_of(const char *format, ...)
{
	struct phrase phrase;
	va_list args;

	va_start(args, format);
	vsnprintf(phrase.text, sizeof(phrase.text), format, args);
	va_end(args);
	return phrase;
}

const char *plural(uint64_t count)
{
	return count == 1 ? "" : "s";
}

struct phrase node_name(enum kvl_role role, int rank)
{
	if (role == KVL_ROLE_SCHEDULER || rank < 0)
		return phrase_of("%s", kvi_role_name(role));
	return phrase_of("%s %d", kvi_role_name(role), rank);
}

struct phrase own_host_name(void)
{
	struct phrase name = {""};

	gethostname(name.text, sizeof(name.text) - 1);
	kvi_text_sanitize(name.text, sizeof(name.text));
	return name;
}

struct phrase read_kernel_file(const char *format, ...)
{
	char path[PATH_MAX];
	struct phrase value;
	va_list args;

	va_start(args, format);
	vsnprintf(path, sizeof(path), format, args);
	va_end(args);
	if (kvi_file_read_text("file", path, value.text, sizeof(value.text), NULL))
		return (struct phrase){""};
	kvi_text_trim(value.text, sizeof(value.text), value.text);
	return value;
}

void print_wrapped(const char *text, int column, int indent, int width)
{
	for (bool first = true; *text; first = false) {
		bool quoted = false;
		int length = 0;

		for (; text[length] && (quoted || text[length] != ' '); length++)
			quoted ^= text[length] == '`';
		if (!first && column + length >= width)
			column = printf("\n%*s", indent, "") - 1;
		else if (!first)
			column += printf(" ");
		column += printf("%.*s", length, text);
		text += length + (text[length] == ' ');
	}
	putchar('\n');
}

bool is_listed(const char *const *list, const char *word)
{
	for (; list && *list; list++)
		if (!strcmp(*list, word))
			return true;
	return false;
}

void keep_failure(struct failure *failure, int status)
{
	if (status)
		kvi_failure_set(failure, status, "%s", kvl_error());
}

void close_fd(int *fd)
{
	if (*fd >= 0)
		close(*fd);
	*fd = -1;
}
