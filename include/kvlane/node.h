/* SPDX-License-Identifier: Apache-2.0 */
/* Nodes and barriers. */
#ifndef KVLANE_NODE_H
#define KVLANE_NODE_H

#include "base.h"

enum kvl_role { KVL_ROLE_WORKER = 0x10, KVL_ROLE_SERVER, KVL_ROLE_SCHEDULER };

/*
 * Joins a job, and returns when every node has joined. With no settings at all the job is this
 * process alone, or with the other ranks that mpirun, srun or torchrun started.
 * Every role serves from here on, on threads of its own.
 *
 * options: NULL, or "name=value" strings ending in NULL; they override the environment, and are
 * not kept. docs/options.md lists them.
 *
 * -EINVAL for a bad or missing setting, -EACCES for a wrong token, -ETIMEDOUT at start_timeout,
 * -ENODEV when the transport asked for can't be had, or the errno of the system call that failed.
 */
KVL_API int kvl_open(kvl_node **node, const char *const *options);

/*
 * Connects to a store that `kvlane store` runs; see docs/store.md. The node is a worker that has
 * only objects: keys, groups, messages, barriers and checkpoints fail with -EPERM. Nothing that it
 * does ends the store, and it has nothing to do with a job that this process is in.
 *
 * address: "HOST:PORT", or NULL for the variable KVL_STORE. options: as for kvl_open, less those
 * that describe a job; they override KVL_STORE_NAME.
 *
 * The errors are kvl_open's, and -ENOSPC if the store has all the clients that it may. Once the
 * store has been stopped, calls fail with -ECANCELED.
 */
KVL_API int kvl_connect(kvl_node **node, const char *address, const char *const *options);

/* Servers and the scheduler: returns when the job ends, with its failure if it failed. */
KVL_API int kvl_serve(kvl_node *node);

/*
 * Fails the job; an elastic job only drops an observer that calls it. Pending and later requests
 * fail here, and the peers' errors carry the reason, which may be NULL. kvl_close must follow.
 */
KVL_API int kvl_abort(kvl_node *node, const char *reason);

/*
 * Leaves the job and frees the node with its keys, queues and buffers, whatever it returns.
 *
 * A worker with nothing pending leaves the rounds, and the others go on; see KVL_KEY_UNEVEN. With
 * requests pending it aborts, as by kvl_abort, and returns -EBUSY. A node that runs a server or the
 * scheduler returns after the last worker has left, with the job's failure if it failed meanwhile.
 * NULL is allowed.
 *
 * If the job had failed before, it returns that failure, unless a call or an event on this node has
 * given it already, or this node called kvl_abort.
 */
KVL_API int kvl_close(kvl_node *node);

KVL_API enum kvl_role kvl_node_role(const kvl_node *node);
/* Counts from 0 within a role. Observers and an elastic job's empty places count as workers. */
KVL_API int kvl_rank(const kvl_node *node);
KVL_API int kvl_num_workers(const kvl_node *node);
KVL_API int kvl_num_servers(const kvl_node *node);

/*
 * The members are the workers that rounds wait for. These give their number, and this worker's
 * place among them in rank order (-EPERM if it is none), as of its last kvl_barrier or the start.
 */
KVL_API int kvl_num_members(const kvl_node *node);
KVL_API int kvl_member_rank(const kvl_node *node);

/* What carries this worker's traffic to a server: "rdma", "shm" or "tcp". NULL on an error. */
KVL_API const char *kvl_transport(const kvl_node *node, int server);

/*
 * Waits for every worker that hasn't closed. It doesn't wait for pending requests.
 *
 * A worker that joined an elastic job late is in no round and holds up no barrier until it has
 * called this. That first call waits for its pending requests, and then for a barrier of the others
 * at which no round is open.
 */
KVL_API int kvl_barrier(kvl_node *node);

/* Sets of roles. */
#define KVL_WORKERS 0x100u
#define KVL_SERVERS 0x200u
#define KVL_SCHEDULER 0x400u

/*
 * Waits until every node that plays one of the roles has called this with the same set; a node of
 * a joint job calls once, however many it plays. A node is in one barrier at a time.
 */
KVL_API int kvl_barrier_among(kvl_node *node, uint32_t roles);

#endif
