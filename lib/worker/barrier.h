/* What a checkpoint shares with a barrier. */
#pragma once

#include "worker/modules.h"

/* As kvi_progress_await, for a work item on the caller's thread or on its strand's. */
bool kvi_worker_await(struct worker *worker, bool (*done)(const void *), const void *subject,
		      int timeout_ms);
/* Waits for the pending ops, apart from those that come after a checkpoint. */
void kvi_worker_drain(struct worker *worker);
/* Ends a freeze, and starts the ops that may start. */
void kvi_worker_thaw(struct worker *worker);

/* Without the lock: one BARRIER and its release. */
int kvi_worker_meet(struct worker *worker, struct control_message *message, const char *purpose);
