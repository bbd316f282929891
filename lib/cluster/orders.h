/*
 * What a node does with the scheduler's messages while the job runs. That may take long, so it is
 * the work of the service thread, which takes them in the order in which they came.
 */
#pragma once

#include "cluster/control_client.h"

/* For the heartbeat thread; it never waits. */
void kvi_orders_take(struct control_client *control, const struct control_message *message);
/* The service thread's work_function. */
void kvi_orders_run(void *control, const char *encoded, size_t bytes);
