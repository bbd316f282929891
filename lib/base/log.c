#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/signals.h"

void kvi_log(const struct logger *logger, enum log_level level, const char *format, ...)
{
	static const char *const labels[] = {"", "error: ", "warning: ", "", ""};
	char text[ERROR_MAX];
	char line[ERROR_MAX + 64];
	struct signal_guard guard;
	va_list args;

	if (level > logger->level)
		return;
	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);

	int length = snprintf(line, sizeof(line), "kvlane %s: %s%s\n", logger->name, labels[level],
			      text);

	/* One write, so that lines don't mix. A log that can't be written has nowhere to say so. */
	kvi_signals_block(&guard);
	kvi_signals_restore(&guard, write(STDERR_FILENO, line, (size_t)length) < 0);
}
