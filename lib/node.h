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

	struct node_lock lock;
	struct completions completions;
	struct strands strands;

	struct scheduler *scheduler;
	struct control_client control;
	struct messenger *messenger;
	struct server *server;
	struct worker *worker;
	atomic_bool has_aborted; /* so the program knows of the failure */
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

static inline int check_serves(const kvl_node *node, const char *call)
{
	if (node->options.role != KVL_ROLE_WORKER)
		return 0;
	return kvi_fail(-EPERM, "%s is for servers and the scheduler; this is %s", call,
			node->logger.name);
}

/* A store's clients never wait for each other, and leave nothing there but objects. */
static inline int check_in_job(const kvl_node *node, const char *call)
{
	if (!node->options.store || node->server)
		return 0;
	return kvi_fail(
		-EPERM,
		"%s needs a job, and this node is a client of a store, which has only objects",
		call);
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
	if (status)
		kvi_control_note_returned(&node->control, status);
	return status;
}

static inline int check_key(const kvl_key *key, const char *call)
{
	return key ? node_check(kvi_key_node(key), call) : check_given(key, "the key", call);
}

/* Before a worker asks the servers for an updater: its own server might wait for it to register. */
static inline void node_seal_updaters(kvl_node *node)
{
	if (node->server)
		kvi_service_seal(&node->server->service);
}

/* node.c. Wipes the token from `options`. */
int kvi_node_open(kvl_node **opened, struct options *options);
/* The program has set every handler and updater that it is going to. */
void kvi_node_seal(kvl_node *node);
/* Returns the job's failure, which doesn't yet count as given to the program. */
int kvi_node_await_end(kvl_node *node);

/* node_op.c. Checks the node and an op on it, of our size, runs that, and waits for it. */
int kvi_node_call(kvl_node *node, struct kvl_op args);
/* One or more ops of any kinds and size. With neither a queue nor a request it waits. */
int kvi_node_submit(kvl_node *node, const struct kvl_op *ops, size_t count, kvl_queue *queue,
		    kvl_request *request);
int kvi_check_roles(uint64_t roles, const char *call);
/* Copies a caller's envelope, and has the links watched for the replies. */
int kvi_node_read_envelope(kvl_node *node, const struct kvl_envelope *given,
			   struct kvl_envelope *own);
