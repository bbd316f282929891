/* SPDX-License-Identifier: Apache-2.0 */
/* What a checkpoint shares with a barrier. The caller doesn't hold the lock. */
#pragma once

#include "worker/modules.h"

/* No op starts in between. */
void kvi_worker_freeze(struct worker *worker, bool finish_ops);
void kvi_worker_thaw(struct worker *worker);
/* One BARRIER and its release. */
int kvi_worker_meet(struct worker *worker, struct control_message *message, const char *purpose);
