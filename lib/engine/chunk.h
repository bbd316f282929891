/* A cache-sized part of a task: fetch a group of inputs, fold it, and so on; then deliver. */
#pragma once

#include "base/slab.h"
#include "engine/pool.h"
#include "engine/task.h"

/* What all of an engine's chunks work with. */
struct workspace {
	const struct sum_kernels *kernels;
	struct pool pool;
	struct slab transfers, rooms;
	bool exhausted;              /* memory ran out, and a chunk is stuck */
	struct endpoint *unmappable; /* it gave a bad handle, which has the same effect */
};

/* Where one participant's part of a chunk lies in its link's mapped bounce buffer. */
struct room {
	struct room *next; /* in the order of the participants */
	const struct participant *participant;
	struct bounce_room place;
};

enum chunk_state { CHUNK_FETCHING, CHUNK_REDUCED, CHUNK_DELIVERING, CHUNK_STUCK };

struct chunk {
	struct task *task;
	enum chunk_state state;
	unsigned transfers; /* in flight; each has the chunk as its owner */
	uint64_t offset;
	size_t bytes;
	const struct participant *cursor; /* the first whose input isn't folded yet */
	struct room *rooms;
	const struct room *room_cursor; /* the first of `cursor` or a later participant */
	bool sends;      /* some destination has no room, and needs a transfer of the result */
	unsigned folded; /* inputs */
	unsigned summed; /* those of them that weren't lost */
	char *slots[MAX_CHUNK_SLOTS];
};

/* Starts the transfers of the next group of inputs. */
void kvi_chunk_fetch(struct workspace *space, struct chunk *chunk);
/* Once those have ended. After the last group, mapped destinations have the result too. */
void kvi_chunk_fold(struct workspace *space, struct chunk *chunk);
/* Starts the transfers of the result. */
void kvi_chunk_deliver(struct workspace *space, struct chunk *chunk);

/* For the task that will probably be next. */
void kvi_chunk_look_ahead(const struct task *task);
