#include <inttypes.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "internal.h"

#include <cmocka.h>

void note(const char *format, ...)
{
	char text[1024];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	dprintf(STDOUT_FILENO, "# %s\n", text);
}

void check_failed(const char *file, int line, const char *format, ...)
{
	char text[2048];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	if (!in_test_process()) {
		dprintf(STDERR_FILENO, "%s:%d: %s\n    kvl_error(): %s\n", file, line, text,
			kvl_error());
		_exit(1);
	}
	for (char *newline = text; (newline = strchr(newline, '\n'));)
		*newline = '|';
	note("%s:%d: %s", file, line, text);
	jobs_print_logs();
	_fail(file, line);
	abort(); /* cmocka doesn't declare that _fail never returns */
}

void check_equal(const char *file, int line, const char *what, intmax_t actual, intmax_t expected)
{
	if (actual != expected)
		check_failed(file, line, "%s is %" PRIdMAX ", not %" PRIdMAX, what, actual,
			     expected);
}

void check_between(const char *file, int line, const char *what, double actual, double low,
		   double high)
{
	if (!(actual >= low && actual <= high))
		check_failed(file, line, "%s is %.17g, not from %.17g to %.17g", what, actual, low,
			     high);
}

void check_contains(const char *file, int line, const char *text, const char *part)
{
	if (!text || !strstr(text, part))
		check_failed(file, line, "\"%s\" is not in \"%s\"", part, text ? text : "(null)");
}
