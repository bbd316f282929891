/* SPDX-License-Identifier: Apache-2.0 */
/*
 * ps-lite comes with a header of this name. This one gives way to any that is later on the include
 * path. It has no guard, since that may be another copy of it.
 */
#pragma GCC system_header /* -pedantic warns of #include_next */

#if __has_include_next(<dmlc/logging.h>)
#include_next <dmlc/logging.h>
#else
#include "../ps/internal/logging.h"
#endif
