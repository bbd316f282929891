#include "serve.h"

#include "flags.h"

int close_and_report(kvl_node *node, struct failure *failure, const char *program)
{
	int status = kvl_close(node);

	if (status)
		kvi_failure_set(failure, status, "%s", kvl_error());
	/* After anything that closing logs: people look for the cause in the last line. */
	return kvi_failure_raise(failure) ? runtime_error(program) : EXIT_SUCCESS;
}

int serve_and_close(kvl_node *node, const char *program)
{
	struct failure failure = {0};
	int status = kvl_serve(node);

	if (status)
		kvi_failure_set(&failure, status, "%s", kvl_error());
	return close_and_report(node, &failure, program);
}
