#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/resource.h>

static _Thread_local char message[ERROR_MAX];

const char *kvl_error(void)
{
	return message;
}

PRINTF_LIKE(1, 0) static void set_message(const char *format, va_list args, int cause)
{
	char text[ERROR_MAX]; /* an argument may be the old message */
	char buffer[128];
	struct rlimit limit;

	vsnprintf(text, sizeof(text), format, args);
	size_t used = strlen(text);
	if (cause)
		snprintf(text + used, sizeof(text) - used, ": %s",
			 strerror_r(cause, buffer, sizeof(buffer)));
	used = strlen(text);
	if (cause == EMFILE && getrlimit(RLIMIT_NOFILE, &limit) == 0)
		snprintf(text + used, sizeof(text) - used, " (the limit is %ju: raise ulimit -n)",
			 (uintmax_t)limit.rlim_cur);
	memcpy(message, text, strlen(text) + 1);
}

void kvi_error_set(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	set_message(format, args, 0);
	va_end(args);
}

int kvi_error_set_errno(const char *format, ...)
{
	int cause = errno ? errno : EIO;
	va_list args;

	va_start(args, format);
	set_message(format, args, cause);
	va_end(args);
	/* To callers of the library, -EAGAIN means "still pending" and nothing else. */
	return cause == EAGAIN ? -ENOMEM : -cause;
}

void kvi_failure_set(struct failure *failure, int status, const char *format, ...)
{
	va_list args;

	if (failure->status)
		return;
	failure->status = status;
	va_start(args, format);
	vsnprintf(failure->message, sizeof(failure->message), format, args);
	va_end(args);
}

int kvi_failure_raise(const struct failure *failure)
{
	if (failure->status)
		kvi_error_set("%s", failure->message);
	return failure->status;
}
