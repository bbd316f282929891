/* How callers wait for requests and queues. The caller holds the lock, and hands over after. */
#pragma once

#include "worker/modules.h"

/* Frees the request, unless the time runs out. */
int kvi_wait_for_request(struct worker *worker, struct user_request *request, int timeout_ms);
/* The caller doesn't hold the lock. Takes it, unless the queue was closed. */
int kvi_queue_lock(const kvl_queue *queue);
