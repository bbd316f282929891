/*
 * A request's way through a lane. This module alone joins the parts, which don't call each other:
 *
 *   peers     take it off the link, and at the end send its reply
 *   intake    checks it
 *   ordering  makes an op of it, and says when that may start
 *   engine    fetches, reduces and delivers a value; or stages a buffered request in and out
 *   store     says where a value is; or applies a buffered op, in slices
 *
 * A request about an object needs no order, and goes from the peers to objects.h.
 *
 * Each part returns what it has finished, and a loop here passes that on, so nothing recurses.
 */
#pragma once

#include "server/objects.h"
#include "server/ordering.h"
#include "server/slices.h"
#include "server/tasks.h"

struct pipeline {
	struct peers peers;
	struct ordering ordering;
	struct engine engine;
	struct tasks tasks;
	struct slices slices;
	struct lane_objects objects;
	bool failed; /* it has failed the job, and starts nothing more */
};

/* For a poll group whose links' owners are this pipeline's peers. */
extern const struct link_handler kvi_pipeline_link_handler;

/* Close it whatever this returns, once its links are closed. */
int kvi_pipeline_open(struct pipeline *pipeline, struct control_client *control,
		      struct messenger *messenger, struct poll_group *group,
		      const struct store_context *stores, unsigned lane);
void kvi_pipeline_close(struct pipeline *pipeline);
/* Once the engine has its pool. */
void kvi_pipeline_start(struct pipeline *pipeline);

static inline bool pipeline_has_work(const struct pipeline *pipeline)
{
	return !pipeline->failed &&
	       (engine_has_work(&pipeline->engine) || slices_have_work(&pipeline->slices));
}

/* Does a bounded amount of work, and returns whether it did any. Call it on every turn. */
bool kvi_pipeline_run(struct pipeline *pipeline);
/* Carries out what a call to the ordering has made possible. */
void kvi_pipeline_advance(struct pipeline *pipeline);

#define ALL_KEYS UINT32_MAX

/* Whether the key's store is still being read: by a link, for an op that has been answered, or in
 * slices. */
bool kvi_pipeline_awaits_acks(const struct pipeline *pipeline, uint32_t key);
void kvi_pipeline_set_loading(struct pipeline *pipeline, bool loading);
/* Both are false if the scheduler's order makes no sense. */
bool kvi_pipeline_worker_left(struct pipeline *pipeline, unsigned rank);
bool kvi_pipeline_change_rank(struct pipeline *pipeline, const struct control_rank *order);
