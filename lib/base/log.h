/* One line at a time to standard error, from any thread. */
#pragma once

#include "base/options.h"

struct logger {
	enum log_level level;
	char name[32]; /* "worker 3" */
};

void kvi_log(const struct logger *logger, enum log_level level, const char *format, ...)
	PRINTF_LIKE(3, 4);
