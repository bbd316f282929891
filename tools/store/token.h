/* A store's token file. */
#pragma once

#include <limits.h>

#include "support/base.h"

/* Makes the file if the options need it and there is none. `path` is absolute, or "" for no file.
 */
int token_provide(const struct options *options, char path[PATH_MAX]);
