/*
 * The engine gathers a task's inputs from links, reduces them in the order given, and delivers the
 * result. It knows nothing of keys, rounds or stores. One thread uses it, and it never blocks.
 *
 * It cuts tasks into chunks, and starts those of higher priority first, then the older. A chunk
 * takes everything that it will need when it starts, so it waits only for its own transfers and
 * nothing can deadlock. The engine sets the pace: each link has a window of bytes, and the chunks
 * that involve one link hold at most half the slots, so a stalled link stalls only what needs it.
 *
 * A chunk fetches from as many of its links at once as the pool allows, usually all. So every far
 * end is sending all the time, although the inputs are folded one after another.
 *
 * When a link fails, the chunks that use it just stop, until kvi_engine_cut or kvi_engine_close.
 */
#pragma once

#include "engine/chunk.h"

struct engine {
	struct workspace space;
	struct poll_group *group;
	struct slab chunks;
	struct heap runnable, awaiting_slots, awaiting_input;
	struct list folding; /* chunks with more inputs at hand than one turn should fold */
	uint64_t sequence;
};

/* Before any task starts, open `space.pool`, and register its region with the group's links. */
void kvi_engine_init(struct engine *engine, struct poll_group *group,
		     const struct sum_kernels *kernels);
/* After the links are closed. Unfinished tasks are forgotten. */
void kvi_engine_close(struct engine *engine);

/*
 * Set the caller's fields of the task first. A task that is empty or needs only local memory runs
 * within this call, which then returns true. Any other comes back from kvi_engine_run.
 */
bool kvi_engine_start(struct engine *engine, struct task *task);

/*
 * Works until a task is done, and returns that one. Returns NULL once all must wait, or `*budget`
 * is used up. That counts the bytes folded, so that the caller gets to serve its links.
 *
 * A task may first come back as TASK_AWAITS_ACKS, and later once more. Records sent from then on
 * arrive after its results, and its participants may go. Until it is done it must stay, and so
 * must its sink, unchanged, unless the results left `from_copy`.
 */
struct task *kvi_engine_run(struct engine *engine, int64_t *budget);

/* After lowering a participant's `missing`. A task that waits for that holds no slots. */
void kvi_engine_note_input(struct engine *engine);

static inline bool engine_has_work(const struct engine *engine)
{
	return engine->runnable.top || !list_empty(&engine->group->finished) ||
	       !list_empty(&engine->folding);
}

/*
 * Closes the endpoint's link, and lets its tasks run to their ends without it: from here on each
 * chunk leaves out its input and its copy of the result. A chunk is reduced once and sent to all,
 * so the others' results are identical, whichever chunks it is in.
 */
void kvi_engine_cut(struct engine *engine, struct endpoint *endpoint);
