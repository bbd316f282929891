/* A node: whichever of scheduler, server and worker this process plays. */
#pragma once

#include "base/fork.h"
#include "cluster/scheduler.h"
#include "server/server.h"
#include "worker/worker.h"

struct kvl_node {
	struct fork_guard fork_guard;
	struct options options;
	struct logger logger;
	struct rdma_devices devices;
	const struct sum_kernels *kernels;

	struct scheduler *scheduler;
	struct member member; /* unused in the scheduler's role */
	struct server *server;
	struct worker *worker;
	atomic_bool failure_known; /* to the program, so that kvl_close need not report it */
};

/* `call` names the public function in a message. */
static inline int node_check(const kvl_node *node, const char *call)
{
	return node ? fork_guard_check(&node->fork_guard)
		    : kvi_fail(-EINVAL, "%s: the node is NULL", call);
}
