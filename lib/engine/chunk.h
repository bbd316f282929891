/* A cache-sized part of a task: fetch a batch of inputs, fold them in order, and deliver. */
#pragma once

#include "base/slab.h"
#include "engine/pool.h"
#include "engine/task.h"

/* What all of an engine's chunks work with. */
struct workspace {
	const struct sum_kernels *kernels;
	struct pool pool;
	struct slab transfers, rooms;
	unsigned place;              /* among the engines that fetch from the same endpoints */
	bool exhausted;              /* memory ran out, and a chunk is stuck */
	struct endpoint *unmappable; /* it gave a bad handle, which has the same effect */
	bool loses_unmappable; /* such an endpoint counts as lost instead, and nothing sticks */
};

/* Where one participant's part of a chunk lies in its link's mapped bounce buffer. */
struct room {
	struct room *next; /* in the order of the participants */
	const struct participant *participant;
	struct bounce_room place;
};

/* A transfer whose owner is a chunk. */
struct chunk_transfer {
	struct transfer transfer;
	struct share *share;
	bool awaits_ack; /* it has finished once */
};

enum chunk_state {
	CHUNK_FETCHING,
	CHUNK_REDUCED,
	CHUNK_DELIVERING,
	CHUNK_AWAITS_ACKS,
	CHUNK_STUCK
};

struct chunk {
	struct task *task;
	enum chunk_state state;
	unsigned transfers;      /* that haven't finished */
	unsigned unacknowledged; /* writes that have */
	uint64_t offset;
	size_t bytes;
	struct list node;                 /* on the engine's `folding` */
	struct list task_node;            /* on its task's `moving` */
	const struct participant *cursor; /* the first whose input isn't folded yet */
	struct room *rooms;
	const struct room *room_cursor; /* the first of `cursor` or a later participant */
	unsigned buffer_cursor;         /* likewise, in the batch */
	bool sends;       /* some destination has no room, and needs a transfer of the result */
	unsigned fetched; /* inputs in this batch and earlier ones */
	unsigned folded;
	unsigned summed; /* those of them that weren't lost */
	char *slots[MAX_CHUNK_SLOTS];
};

/* The most inputs in a batch. */
enum { MAX_BATCH = 1024 };

/* Starts the transfers of the next batch of inputs. */
void kvi_chunk_fetch(struct workspace *space, struct chunk *chunk);
/*
 * Once those have ended: one pass, over the next group of them. After the last of all, mapped
 * destinations have the result too.
 */
void kvi_chunk_fold(struct workspace *space, struct chunk *chunk);
/* Starts the transfers of the result. */
void kvi_chunk_deliver(struct workspace *space, struct chunk *chunk);

/* For the task that will probably be next. */
void kvi_chunk_look_ahead(const struct task *task);
