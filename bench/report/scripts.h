/* Where the parts of kvlane-bench that are written in Python lie. */
#pragma once

#include "support/base.h"

/*
 * `self` is this executable. For the one in the build directory, the path is `in_source` under the
 * source's root, and for any other `installed` under share/kvlane. It need not exist.
 */
void locate_script(const char *self, const char *in_source, const char *installed,
		   char path[PATH_MAX]);
