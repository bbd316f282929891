/* What the scheduler's orders and the ops need of declarations. */
#pragma once

#include "worker/modules.h"

/* Under the lock. */
void kvi_key_take_revocation(struct worker *worker, struct control_revoke order);
/* Likewise. If the servers may lack an op's updater, holds the op and adds an item that asks. */
int kvi_key_plan_lookup(struct worker *worker, struct op *op, const struct updater *updater,
			struct list *items);
