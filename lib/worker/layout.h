/*
 * How an op's bytes map to its key's stripes. This is all that a worker knows of the kinds of
 * store: a dense value, a table, and for either the ops that concern the key as a whole.
 */
#pragma once

#include "sum/sum.h"
#include "worker/op.h"

struct layout {
	/* The extent of a caller's op. With `whole`, it must cover the key's value. */
	int (*check)(const struct kvl_op *args, bool whole);
	/*
	 * Gives an op its pieces, and copies what the caller need not keep. May release the lock.
	 *
	 * A stripe gets even an empty piece of a write, since it must count it: as a round, which
	 * lets every stripe see that members disagree; as a ticket; as a step of an updater, which
	 * any worker may have set; towards staleness; or as the first value.
	 */
	int (*plan)(struct op_pool *pool, struct op *op);
	/* Optional: when a source that was on a device has come. `plan` must not read that. */
	void (*load)(const struct op *op);
	/* Optional, for an op that has staging: when its turn has come. Needs no lock. */
	void (*compress)(const struct op *op, const struct sum_kernels *kernels);
	/* Optional, for an op that has staging or asks for it: when it has succeeded. */
	void (*finish)(struct op *op);
	/* A lane buffers these ops whole and applies them in the order sent, however large. */
	bool is_buffered;
};

extern const struct layout kvi_dense_layout, kvi_table_layout, kvi_whole_key_layout;

static inline const struct layout *layout_of_key(const struct spec *spec)
{
	return spec_is_table(spec) ? &kvi_table_layout : &kvi_dense_layout;
}

static inline const struct layout *layout_of_op(const struct kvl_op *args)
{
	return op_has_extent(args->kind) ? args->key->layout : &kvi_whole_key_layout;
}
