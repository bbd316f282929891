/* Requests as the engine's tasks: an op on a value, or the staging of one buffered request. */
#pragma once

#include "engine/engine.h"
#include "server/peer.h"
#include "server/stripe.h"

struct lane_task {
	struct task task;
	struct op *op;       /* NULL if it stages the request of its one participant */
	bool moves_object;   /* or if it is part of a struct object_call */
	bool answered;       /* its requests and its op are gone, and it awaits acknowledgements */
	struct stripe *lent; /* whose value those are for, or NULL */

	/* An observer's pull reads the value itself until a writer comes, and then a copy. */
	struct list observer_node;
	char *copy;
	size_t copy_bytes;
	bool torn; /* there was no room for that */
};

struct tasks {
	struct slab slab;
	struct buffer_cache copies;
};

void kvi_tasks_init(struct tasks *tasks);
void kvi_tasks_destroy(struct tasks *tasks);

/* Both give a task for kvi_engine_start, or NULL when memory runs out. */
struct lane_task *kvi_task_of_op(struct tasks *tasks, const struct ordering *ordering,
				 struct op *op);
struct lane_task *kvi_task_of_staging(struct tasks *tasks, struct request *request);
/* Before its requests are answered. It is freed too, unless it awaits acknowledgements. */
void kvi_task_end(struct tasks *tasks, struct lane_task *task);
/* Frees one that did, now that they have come. */
void kvi_task_acknowledged(struct tasks *tasks, struct ordering *ordering, struct lane_task *task);

/* The stripe's value is about to change under the observers' pulls. */
void kvi_tasks_detach_observers(struct tasks *tasks, struct stripe *stripe);
