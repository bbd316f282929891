#include "markup.h"

#include <stdarg.h>

#include "document.h"

/* XML has no way to write most control characters, U+FFFE or U+FFFF. */
static void put_escaped(FILE *out, const char *text)
{
	for (; *text; text++) {
		if (strchr("<>&\"'", *text)) {
			fprintf(out, "&#%d;", *text);
		} else if (!strncmp(text, "\xef\xbf\xbe", 3) || !strncmp(text, "\xef\xbf\xbf", 3)) {
			fputc('?', out);
			text += 2;
		} else {
			fputc((unsigned char)*text < ' ' ? ' ' : *text, out);
		}
	}
}

PRINTF_LIKE(2, 0) static void put_formatted(FILE *out, const char *format, va_list args)
{
	char *text;

	if (vasprintf(&text, format, args) < 0) {
		fputs("(out of memory)", out);
		return;
	}
	put_escaped(out, text);
	free(text);
}

void put_text(FILE *out, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	put_formatted(out, format, args);
	va_end(args);
}

void put_element(FILE *out, const char *tag, const char *format, ...)
{
	va_list args;

	fprintf(out, "<%s>", tag);
	va_start(args, format);
	put_formatted(out, format, args);
	va_end(args);
	fprintf(out, "</%.*s>", (int)strcspn(tag, " "), tag);
}

void put_emulated_tag(FILE *out, const json_t *object)
{
	if (flag_at(object, "emulated"))
		fputs(" <span class=\"tag\">emulated</span>", out);
}

void put_figure(FILE *out, const json_t *row, const char *classes, const char *figure)
{
	bool wrong = !flag_at(row, "verified");

	fprintf(out, "<td class=\"%s%s%s\">", classes, wrong ? " bad" : "",
		flag_at(row, "emulated") ? " emulated" : "");
	put_text(out, "%s%s", figure, wrong ? " ✗ wrong data" : "");
	fputs("</td>", out);
}

struct phrase run_suffix(const json_t *runs, size_t run)
{
	return json_array_size(runs) > 1 ? phrase_of(", run %zu", run + 1) : (struct phrase){""};
}

struct phrase show_size(double bytes)
{
	return format_size((uint64_t)bytes);
}

struct phrase show_time(double microseconds)
{
	struct phrase plain = format_time((uint64_t)(microseconds * 1000 + 0.5));
	const char *unit = strstr(plain.text, "us");

	return unit ? phrase_of("%.*sµs", (int)(unit - plain.text), plain.text) : plain;
}

struct phrase show_count(double count)
{
	return phrase_of("%g", count);
}

struct phrase without_zeros(struct phrase cell)
{
	char *point = strchr(cell.text, '.'), *unit = strchr(cell.text, ' '), *end = unit;

	if (!point || !unit)
		return cell;
	while (end[-1] == '0')
		end--;
	memmove(end - 1 == point ? point : end, unit, strlen(unit) + 1);
	return cell;
}
