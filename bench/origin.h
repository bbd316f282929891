/* What tells one run's JSON from another's: the user's label, and the commit of this program. */
#pragma once

#include "support/json.h"

/* The row of a command's flags; `label` is a const char *, which stays NULL without the flag. */
/* clang-format off */
#define LABEL_FLAG(label) {"label", .text = &(label)}
/* clang-format on */

/* NULL in a build outside git. */
const char *bench_commit(void);

/* Adds `label` and `commit` to the object, as json_merged does. */
json_t *with_origin(json_t *object, const char *label);
