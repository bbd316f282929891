/* What the tests of groups share. */
#pragma once

#include "../faults/support.h"
#include "base/dtype.h"
#include "exercise.h"

enum { ON_HOST = ON_SHM | ON_TCP };

/* Counts of f32: one that rides in a call's first record, and one of several chunks. */
enum { FEW = 5, MANY = 75001 };

/* `ranks` is a digit for each member, in the group's order, or NULL for every worker. */
kvl_group *open_group(struct process *self, const char *name, const char *ranks);

/* One of each collective that moves data, with this count. */
void exercise_each_kind(kvl_group *group, const struct call *call);
/* An all-reduce, which must also give the bits of a sync key. The group is all the workers. */
void exercise_beside_key(struct process *self, kvl_group *group, const struct call *call);

/* The host's count, or the other on RDMA, which is emulated. */
static inline size_t scaled(size_t on_host, size_t on_rdma)
{
	return test_is_on(ON_RDMA) ? on_rdma : on_host;
}
