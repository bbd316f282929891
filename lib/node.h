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
	struct link_devices devices;
	const struct sum_kernels *kernels;

	struct scheduler *scheduler;
	struct control_client control;
	struct messenger *messenger;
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

static inline int check_worker(const kvl_node *node, const char *call)
{
	int status = node_check(node, call);

	if (!status && !node->worker)
		return kvi_fail(-EPERM, "%s is for workers; this node's role is %s", call,
				kvi_role_name(node->options.role));
	return status;
}

static inline int check_given(const void *pointer, const char *name, const char *call)
{
	return pointer ? 0 : kvi_fail(-EINVAL, "%s: %s is NULL", call, name);
}

/* As check_worker, and that an argument is there. */
static inline int check_call(const kvl_node *node, const void *pointer, const char *name,
			     const char *call)
{
	int status = check_worker(node, call);

	return status ? status : check_given(pointer, name, call);
}

/* For a status on its way to the caller, so that kvl_close doesn't repeat the job's failure. */
static inline int node_returns(kvl_node *node, int status)
{
	if (status == -ECONNRESET || status == -ETIMEDOUT)
		node->control.failure_returned = true;
	return status;
}

static inline int check_key(const kvl_key *key, const char *call)
{
	return key ? node_check(kvi_key_node(key), call) : check_given(key, "the key", call);
}
