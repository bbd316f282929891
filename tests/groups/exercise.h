/* One collective with its buffers, whose result each member works out by itself and compares. */
#pragma once

#include "harness.h"

enum { MAX_MEMBERS = 20 };

/* The same on every member, but for the fields that say where the buffers are. */
struct call {
	uint32_t kind, dtype, reduce; /* by default an all-reduce, f32 and a sum */
	size_t count;                 /* an all-to-all's parts have from 0 to twice as many bytes */
	int root;
	uint64_t seed;
	bool denormal; /* f32 numbers so small that flushing to zero would show */

	bool in_place;
	size_t misalignment; /* in bytes */
	kvl_node *allocator; /* or NULL, for malloc */
};
#define CALL(...) (&(const struct call){__VA_ARGS__})

struct exercise {
	struct call call;
	int rank, size;
	struct kvl_op op; /* points into this struct, which therefore can't move */
	struct kvl_part sends[MAX_MEMBERS];
	struct kvl_room receives[MAX_MEMBERS];

	/* Both buffers and the gaps around them, and a copy of all that from before the call. */
	char *memory, *before;
	size_t bytes;
};

void exercise_open(struct exercise *exercise, kvl_group *group, const struct call *call);
/* By the collective's own function; `op` is for kvl_submit and queues. */
int exercise_start(struct exercise *exercise, kvl_request *request);
/* Every bit of the result is right, and nothing else has changed. */
void exercise_check(const struct exercise *exercise);
void exercise_check_unchanged(const struct exercise *exercise);
/* After a failure, exercise_check_unchanged compares with the buffers as they are now. */
void exercise_remember(struct exercise *exercise);
void exercise_close(struct exercise *exercise);

/* All of the above for a blocking call, which must succeed. */
void exercise(kvl_group *group, const struct call *call);

/* A block of a member's input: finite numbers, so unlike each other that a sum's order shows. */
void call_input(const struct call *call, int member, int block, void *input, size_t bytes);
/* Any collective, type, reduction and root, of about `max_bytes` at most. */
struct call random_call(uint64_t seed, int members, size_t max_bytes);

static inline uint64_t scramble(uint64_t number)
{
	return next_random(&number);
}
