/* SPDX-License-Identifier: Apache-2.0 */
/* What the scheduler's orders need of declarations. */
#pragma once

#include "worker/modules.h"

/* Under the lock. */
void kvi_key_take_revocation(struct worker *worker, struct control_revoke order);
