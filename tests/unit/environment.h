#pragma once

#include <unistd.h>

#include "base/options.h"

/* Loads options with exactly these variables in the environment. Either list may be NULL. */
static inline int load_with_only(const char *const *variables, const char *const *given,
				 struct options *options)
{
	char **own = environ;

	environ = (char **)variables;

	int status = kvi_options_load(options, given);

	environ = own;
	return status;
}
