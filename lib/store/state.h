/* SPDX-License-Identifier: Apache-2.0 */
/* A program's own reads and writes of a stripe's master copy and of its updater's state. */
#pragma once

#include "store/table.h"

/* A span of a value's bytes, or rows of a table, and the plane's elements for them. */
struct state_access {
	enum plane plane;
	struct span part;
	struct row_list list; /* `rows` has the elements in either case */
};

/* A state that the updater lacks reads as zeros, which is how it would start. */
void kvi_state_pull(const struct tensor *tensor, const struct scratch *scratch,
		    const struct state_access *access);

/* The master copy sets the value too. -EINVAL if the plane isn't there, and -ENOMEM. */
int kvi_state_set(struct tensor *tensor, const struct scratch *scratch,
		  const struct state_access *access);
