/* An op: what the caller asked for, its piece for each stripe, and the memory that it holds. */
#pragma once

#include "base/buffer_cache.h"
#include "base/stall.h"
#include "request/completion.h"
#include "worker/buffer.h"
#include "worker/key.h"

/* In the order in which an op passes through them. Most skip from the first to the last. */
enum op_state {
	OP_NEW,
	OP_AWAITS_STAGING, /* its caller is adding a region */

	/* On its key's list. Only the first there waits for anything but its turn. */
	OP_AWAITS_TURN,   /* behind earlier ops of its key */
	OP_AWAITS_RESUME, /* the worker is paused for a checkpoint or a new member */
	OP_AWAITS_LOOKUP, /* of its custom updater, on every server */
	OP_AWAITS_SOURCE, /* from a device */
	OP_AWAITS_LEASE,

	OP_AWAITS_COMPRESSOR, /* a thread that has time for it */
	OP_COMPRESSING,

	/* At the lanes; see phase.h. */
	OP_AWAITS_FIRST_VALUE, /* and then its turn again */
	OP_AWAITS_ROOM,
	OP_AWAITS_WITHDRAWAL, /* and then it fails */
	OP_AWAITS_TICKET,
	OP_AWAITS_FENCES,
	OP_AWAITS_DECISION, /* on who wins a set-once */
	OP_AWAITS_RESULT,

	OP_AWAITS_COPIES, /* of its result, to a device */
};

struct op {
	enum op_state state;
	bool passes_pause; /* a handler waits for it, or it needs no other worker */
	bool needs_lookup;
	bool awaits_source;   /* from a device */
	bool needs_finish;    /* by its layout */
	unsigned unanswered;  /* pieces */
	uint32_t flags;       /* of its requests */
	struct piece *pieces; /* by stripe */
	struct buffer *src_buffer, *dst_buffer;
	struct outcome outcome;

	/* What the lanes have said so far; see phase.c. */
	uint32_t contributors;
	uint32_t round, admissions;
	unsigned tries; /* of a pull, before this one */
	struct ticket ticket;
	uint64_t stamps; /* a hash of those that the last try saw */

	uint64_t state_tag;      /* of a change of updater; see room.h */
	uint64_t since;          /* of a scan */
	struct stage *stage;     /* if it has a buffer on a device */
	struct row_map *row_map; /* on a table */
	struct block staging;    /* with a region, if the lanes don't get the caller's own bytes */

	struct kvl_op args; /* with the buffers that its kind doesn't use set to NULL */
	const struct layout *layout;
	uint32_t epoch; /* how many saves and restores were issued before it */
	struct completion completion;
	struct stall stall;
	struct list node;     /* on whatever it waits in */
	struct list age_node; /* among the pending ops */
};

/* What ops are made of. */
struct op_pool {
	struct buffers *buffers;
	struct slab ops;
	struct buffer_cache row_maps;
	struct list answered; /* where their pieces go */
};

/* Where an op's rows went. It is kept out of the staging, which lanes can write. */
struct row_map {
	size_t size;
	uint8_t *stripes; /* of each row */
	char *results[];  /* by stripe: its next row of the result, in the staging */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares a variable */
#define op_for_each_piece(piece_, op)                                                              \
	for (struct piece *piece_ = (op)->pieces; piece_; piece_ = piece_->next)
/* NOLINTEND(bugprone-macro-parentheses) */

void kvi_op_pool_init(struct op_pool *pool, struct buffers *buffers);
void kvi_op_pool_destroy(struct op_pool *pool);

/* The arguments' key is good. Until the op is freed it can't be undeclared. NULL without memory. */
static inline struct op *op_new(struct op_pool *pool, const struct kvl_op *args)
{
	struct op *op = slab_take(&pool->ops);

	if (!op)
		return NULL;
	/* In parts, since clearing all of it takes a slow string instruction. */
	memset(op, 0, offsetof(struct op, contributors));
	memset(&op->contributors, 0,
	       offsetof(struct op, staging) - offsetof(struct op, contributors));
	op->staging.region = NULL;
	op->args = *args;
	args->key->users++;
	return op;
}

void kvi_op_free(struct op_pool *pool, struct op *op);

/*
 * Adds a piece before the others, so begin with the last stripe. `range` is as in its request, and
 * `amount` as for request_sizes. NULL when memory runs out.
 */
static inline struct piece *op_add_piece(struct op_pool *pool, struct op *op, unsigned stripe,
					 struct span range, uint64_t amount)
{
	struct kvl_key *key = op->args.key;
	struct piece *piece = piece_new(key->stripes[stripe].route, op, &pool->answered);

	if (!piece)
		return NULL;
	piece->sizes = request_sizes(&key->spec, op->args.kind, op->flags, amount);
	piece->prefers_mapping = key->spec.mode == KVL_MODE_SYNC;
	piece->stripe = &key->stripes[stripe];
	piece->range = range;
	piece->next = op->pieces;
	return op->pieces = piece;
}

/*
 * Gives each piece staging as its source, with room for its result as well if that is asked for.
 * May release the lock.
 */
int kvi_op_stage(struct op_pool *pool, struct op *op, bool with_result);

/* After the links are closed: no lane can reach its memory any more. */
void kvi_op_fence(const struct op_pool *pool, const struct op *op);

/* Of the caller's src, and of its dst, which an op with places lacks. */
static inline uint64_t op_array_bytes(const struct kvl_op *args)
{
	return args->places ? args->src_rows * spec_bytes(&args->key->spec) : args->bytes;
}

/* How many bytes of an op's buffers stand for so many of the value. */
static inline uint64_t op_buffer_bytes(const struct kvl_op *args, uint64_t value_bytes)
{
	return op_is_on_state(args->kind) ? spec_state_bytes(&args->key->spec, value_bytes)
					  : value_bytes;
}
