/* SPDX-License-Identifier: Apache-2.0 */
/* Keys. */
#ifndef KVLANE_KEYS_H
#define KVLANE_KEYS_H

#include "base.h"

enum kvl_dtype { KVL_F32 = 0x20, KVL_F64, KVL_F16, KVL_BF16, KVL_I32, KVL_I64, KVL_I8, KVL_U8 };
enum kvl_mode { KVL_MODE_SYNC = 0x40, KVL_MODE_ASYNC };
enum kvl_reduce {
	KVL_REDUCE_SUM = 0x50,
	KVL_REDUCE_MEAN,
	/* The rest are for collectives only. */
	KVL_REDUCE_MIN,
	KVL_REDUCE_MAX,
	KVL_REDUCE_PRODUCT,
	KVL_REDUCE_AND, /* these three are bitwise, and for integers */
	KVL_REDUCE_OR,
	KVL_REDUCE_XOR,
};
enum kvl_update {
	KVL_UPDATE_ASSIGN = 0x60,
	KVL_UPDATE_ADD,
	/* These have settings, and so come by kvl_set_updater. */
	KVL_UPDATE_SGD,
	KVL_UPDATE_ADAM,
	KVL_UPDATE_ADAMW,
	KVL_UPDATE_ADAGRAD,
	KVL_UPDATE_CUSTOM,
	KVL_UPDATE_ROWWISE_ADAGRAD, /* for tables only */
	KVL_UPDATE_FTRL,
};
enum kvl_compression { KVL_COMPRESS_NONE = 0xa0, KVL_COMPRESS_2BIT, KVL_COMPRESS_BF16 };

/* A key starts as zeros; with this flag, other operations wait for a set or a broadcast. */
#define KVL_KEY_NEEDS_INIT 1u
/* An f16 or bf16 key keeps an f32 copy of its value, to which updates are applied. */
#define KVL_KEY_MASTER_COPY 2u
/* The key is a table: rows of `count` elements under any 64-bit ids. See tables.h. */
#define KVL_KEY_TABLE 4u
/*
 * Sums go on without members that have closed. Otherwise such a round changes nothing, and fails
 * with -ENOTCONN, unless it is a mean, nobody gives a value, or the job is elastic.
 */
#define KVL_KEY_UNEVEN 8u

/*
 * A sync key applies one push of every member together, as a round, summed in rank order; an async
 * key applies each push as it comes. The sum, or the mean, replaces the value or is added to it.
 *
 * f16 and bf16 are summed in f32 and rounded once. Integer sums wrap; an integer mean is that of
 * the true sum, rounded towards zero.
 */
struct kvl_key_spec { /* defaults: f32, sync, sum, assign */
	uint32_t size, flags;
	const char *name; /* 1 to 255 bytes of UTF-8, with no control characters; copied */
	uint64_t count;   /* of elements */
	uint32_t dtype, mode, reduce, update;

	/*
	 * Async keys: a member's push waits while it would put that member more than this many
	 * pushes ahead of the slowest. 0 is no bound.
	 */
	uint32_t staleness;

	/*
	 * How pushes to an f32 key that is no table travel. KVL_COMPRESS_2BIT sends each element as
	 * -threshold, 0 or +threshold (default 0.5), and carries the rest over to the next push.
	 */
	uint32_t compression;
	double threshold;

	/* A table's rows start uniform in [-init_range, init_range), by their id and the seed. */
	double init_range;
	uint64_t seed;

	/*
	 * Optional: the sizes of the value or of a row, at most 64, whose product is `count`;
	 * copied. Declarations and restores that have a shape must have the same, and an export
	 * keeps it.
	 */
	const uint64_t *shape;
	uint64_t dimensions;

	/*
	 * Tables; 0 is neither. A row that `expire_after` steps in a row haven't written is
	 * deleted, with its state; at most 2^30. An id gets its row only at the `admit_after`th
	 * step whose push names it, and the earlier ones are dropped. That count expires like a
	 * row, and a set needs none.
	 */
	uint32_t expire_after, admit_after;
};

#ifdef __cplusplus
/* kvl_key_spec spec = KVL_KEY_INIT; spec.name = "weights"; */
/* clang-format off */
#define KVL_KEY_INIT \
	{sizeof(struct kvl_key_spec), 0, nullptr, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, nullptr, 0, 0, 0}
/* clang-format on */
#else
/* kvl_declare(node, KVL_KEY(.name = "weights", .count = 1000), &key) */
#define KVL_KEY(...) (&(struct kvl_key_spec){.size = sizeof(struct kvl_key_spec), __VA_ARGS__})
#endif

/*
 * Gives this worker's handle of a key, and waits for no other worker. Declarations of one name
 * must agree, and may come in any order. Declaring a name again gives the same handle, which then
 * takes as many kvl_undeclare calls.
 *
 * -EINVAL names both declarations if they differ; -ENOMEM if a server can't hold the value.
 */
KVL_API int kvl_declare(kvl_node *node, const struct kvl_key_spec *spec, kvl_key **key);

/*
 * Servers free the key once every declaration of it has been undone, and a worker that declares it
 * after that gets a new key, without the value. So if others have yet to declare it, wait for them
 * first, in a round or a barrier. kvl_close undoes none; kvl_drop frees what it leaves.
 *
 * -EBUSY if this is the handle's last declaration and it has ops pending.
 */
KVL_API int kvl_undeclare(kvl_key *key);

/*
 * Frees a key, whoever declared it, and returns when no worker has an op on it. Its ops that wait,
 * and all later ones on the old handles, fail with -ENOENT; kvl_undeclare still frees a handle.
 * Declaring the name again makes a new key. -ENOENT if there is no such key.
 */
KVL_API int kvl_drop(kvl_node *node, const char *name);

#endif
