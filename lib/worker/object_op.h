/* An op on an object: the caller's arguments, checked and copied, and the memory that it holds. */
#pragma once

#include "base/stall.h"
#include "request/completion.h"
#include "worker/object_device.h"

/* A version that this worker has a lease on. */
struct leased_version {
	unsigned home;
	uint64_t lease, stripes_id, bytes;
};

struct kvl_object {
	struct worker *worker;
	enum { HANDLE_OPENING, HANDLE_OPEN, HANDLE_CLOSING, HANDLE_CLOSED } state;
	unsigned reads; /* pending */
	struct leased_version version;
	char name[KVL_OBJECT_NAME_MAX + 1];
};

/* In the order in which an op passes through them. Most skip from the third to their end. */
enum object_op_state {
	OBJECT_OP_PAUSED,      /* for a checkpoint */
	OBJECT_OP_AWAITS_TURN, /* behind earlier ops on its name */
	OBJECT_OP_ASKS,        /* its home lane, or all of them */
	OBJECT_OP_MOVES_DATA,  /* under a lease */
	OBJECT_OP_ENDS_LEASE,  /* by a commit or a release */
	OBJECT_OP_DROPS,       /* the stripes of a version that it was the last to hold */
	OBJECT_OP_ENDS_DROP,
};

struct object_op {
	enum object_op_state state;
	unsigned unanswered;        /* pieces */
	struct object_piece *piece; /* for its home lane, so that a lease can always be ended */
	struct outcome outcome;
	struct kvl_object_info info;
	bool must_drop; /* the stripes of `version`, which is then the old one */
	bool is_leased;
	struct leased_version version;
	struct name_turn *turn; /* while it has one, or waits for one */
	struct listing *listing;
	struct kvl_object_usage usage;

	struct object_part *parts, one_part;
	size_t part_count;
	uint64_t bytes; /* of all the parts; of a get that has been answered, those to fill */
	struct object_pump *pump; /* if some are on a device */
	char *gathered;           /* a small put's parts, as one */

	struct kvl_op args;
	uint32_t epoch; /* how many saves and restores were issued before it */
	struct completion completion;
	struct stall stall;
	struct list node;     /* on whatever it waits in */
	struct list age_node; /* among the pending ops */
	uint64_t hash;
	uint8_t name_bytes;
	char name[KVL_OBJECT_NAME_MAX + 1]; /* or a list's prefix */
};

/* What ops on objects are made of. */
struct object_pool {
	struct worker *worker;
	struct buffers *buffers;
	struct object_routes routes;
	struct object_map map;
	struct slab ops, handles;
	unsigned waits;
	bool tried_staging;
};

static inline bool object_op_has_name(const struct object_op *op)
{
	return op->args.kind <= KVL_OP_OBJECT_OPEN;
}

static inline bool object_op_writes(const struct object_op *op)
{
	return op->args.kind == KVL_OP_PUT || op->args.kind == KVL_OP_DELETE;
}

/* Checks the arguments, and adds a completion to `target`. */
int kvi_object_op_new(struct object_pool *pool, const struct kvl_op *args, struct waitable *target,
		      struct object_op **made);
/* Gets the staging that it needs. Sets `unlocked` if that has released the lock. */
int kvi_object_op_stage(struct object_pool *pool, struct object_op *op, bool *unlocked);
/* Undoes kvi_object_op_new. */
void kvi_object_op_discard(struct object_pool *pool, struct object_op *op);
/* Gives the op's results to the caller, and frees it. */
void kvi_object_op_complete(struct object_pool *pool, struct object_op *op);

/* Unless it has failed already. The message gets the op's kind and name before it. */
void kvi_object_op_fail(struct object_op *op, int status, const char *format, ...)
	PRINTF_LIKE(3, 4);
/* After the links are closed: no lane can reach its memory any more. */
void kvi_object_op_fence(const struct object_pool *pool, const struct object_op *op);
