/* What the engine is given to do. engine.h has the calls. */
#pragma once

#include "link/link.h"
#include "sum/sink.h"

/* What chunks have in flight on one link, and the tasks that wait for less. */
struct share {
	size_t window_used;
	unsigned slots_held;
	unsigned rooms_held; /* in its bounce buffer */
	struct heap waiting;
};

/* The far end of a link. It starts as zeros. */
struct endpoint {
	struct link *link;
	bool lost; /* see kvi_engine_cut */
	/* Chunks that need other links too can stall on those, so they are counted apart. */
	struct share alone, with_others;
};

/* How the engine gets at a buffer, from the cheapest way to those that need transfers. */
enum reach {
	REACH_NONE,
	REACH_LOCAL,    /* by a pointer; only an input */
	REACH_MAPPED,   /* by a handle that the link turns into a pointer */
	REACH_STREAMED, /* by transfers that the far end's CPU serves */
	REACH_DIRECT,   /* by transfers that need no CPU at the far end */
};

struct operand {
	enum reach reach;
	union {
		char *memory;
		struct remote_buffer remote;
	};
};

/* One endpoint's part in a task: an input, a place for the result, both or neither. */
struct participant {
	struct participant *next;
	struct endpoint *endpoint;
	uint64_t id; /* by which the far end knows these buffers */
	struct operand src, dst;
	uint64_t missing; /* bytes at the end of its input that aren't there yet */
};

enum task_state {
	TASK_RUNNABLE,
	TASK_AWAITS_WINDOW, /* a link's, or its share of the slots */
	TASK_AWAITS_SLOTS,
	TASK_AWAITS_INPUT,     /* that a participant is still missing */
	TASK_AWAITS_TRANSFERS, /* every chunk has started */
	TASK_AWAITS_ACKS,      /* see kvi_engine_run */
	TASK_DONE,
};

/* Reduces the inputs into the sink, from left to right, and copies the sink to the destinations. */
struct task {
	/* The caller's. With no input, the sink stays as it is. */
	struct participant *participants;
	uint64_t bytes;
	struct sink sink;
	int32_t priority;
	bool sink_changes;   /* before transfers could end; the result then leaves from a copy */
	bool sink_read_next; /* so it should stay in the cache */
	bool lands_in_sink;  /* its one input is a copy, which goes there by no slot */
	bool cold;           /* the cache can't hold all that tasks such as this one go through */
	/* Optional, now and then: records sent from here on arrive after so much of the result. */
	void (*delivered)(const struct task *task, uint64_t bytes);

	/* The engine's. */
	bool cut_short;  /* some chunk had none of its inputs, as their endpoints were lost */
	bool moves;      /* some buffer needs transfers */
	bool many_links; /* several do */
	bool from_copy;  /* the result leaves from a slot, and not from the sink */
	bool bypasses_cache;
	bool lacks_input; /* some was missing at the start */
	enum task_state state;
	unsigned inputs, participant_count;
	unsigned batch; /* how many inputs a chunk fetches at once; 0 if none needs it */
	unsigned slots; /* that each chunk needs, for those, their sum so far or a copy */
	unsigned buffers_per_slot;
	size_t buffer_bytes;     /* for one input */
	size_t carry_bytes;      /* at the end of the last slot; 0 if no sum has to wait */
	unsigned chunks;         /* in flight */
	unsigned unacknowledged; /* chunks that are over but for that */
	size_t chunk_bytes;
	uint64_t started;     /* bytes, by chunks so far */
	uint64_t sink_offset; /* of sink.memory in the task */
	uint64_t reported;    /* to `delivered` */
	struct list moving;   /* chunks that aren't delivered, in order */
	struct heap_entry order;
	struct heap *woken_from; /* it owes the next waiter there a wake-up */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares a variable */
#define for_each_participant(item, task)                                                           \
	for (const struct participant *item = (task)->participants; item; item = item->next)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline bool needs_transfer(struct operand operand)
{
	return operand.reach >= REACH_STREAMED;
}

static inline bool participant_moves(const struct participant *participant)
{
	return needs_transfer(participant->src) || needs_transfer(participant->dst);
}

static inline struct share *share_of(const struct task *task, const struct participant *participant)
{
	return task->many_links ? &participant->endpoint->with_others
				: &participant->endpoint->alone;
}

/* Of a task with no input: gives it a copy of the bytes that it has yet to start on. */
static inline void task_move_sink(struct task *task, char *copy)
{
	memcpy(copy, task->sink.memory + (task->started - task->sink_offset),
	       task->bytes - task->started);
	task->sink.memory = copy;
	task->sink_offset = task->started;
}
