/* SPDX-License-Identifier: Apache-2.0 */
/*
 * kvlane moves and sums tensors between training processes.
 *
 * Errors.    Calls return 0 or a negative errno; kvl_error() then gives this thread's full message.
 *              -EINVAL     a bad argument or setting, or workers that disagree; nothing changed
 *              -EBUSY      the buffer, key or queue has requests pending, or a request has a waiter
 *              -ECONNRESET a node that the call needs died, aborted or can't be reached
 *              -ETIMEDOUT  a node that the call needs fell silent, or the job never assembled
 *              -EDEADLK    the job has failed, as its workers provably wait for each other
 *              -ECANCELED  this node aborted or closed
 *              -EPERM      the node's role doesn't allow the call, or this is a forked child
 * Roles.     Memory, keys, objects, groups, queues and checkpoints are for workers only.
 * Threads.   Any thread may make any call at any time, except that nothing may run beside, or
 *            after, the call that ends a handle: kvl_close, kvl_undeclare, kvl_group_close,
 *            kvl_object_close, kvl_queue_close.
 * Structs.   Those that callers fill, but for kvl_part and kvl_room, begin with their size and have
 *            no padding, so they can grow. Zero is every field's default. Any size from that of
 *            release 0.1 on is accepted, if the fields that this library doesn't know are zero.
 * Enums.     Their values differ, so that one in the wrong field is refused.
 * Process.   The library has no signal handlers, and never aborts or exits. Several nodes can live
 *            in one process; all that they share is the news of an RDMA device that fails.
 */
#ifndef KVLANE_H
#define KVLANE_H

/* clang-format off */
#include "kvlane/base.h"
#include "kvlane/node.h"
#include "kvlane/memory.h"
#include "kvlane/keys.h"
#include "kvlane/ops.h"
#include "kvlane/requests.h"
#include "kvlane/tables.h"
#include "kvlane/updaters.h"
#include "kvlane/state.h"
#include "kvlane/checkpoints.h"
#include "kvlane/exports.h"
#include "kvlane/messages.h"
#include "kvlane/groups.h"
#include "kvlane/objects.h"
#include "kvlane/device.h"
#include "kvlane/counters.h"
#include "kvlane/network.h"
/* clang-format on */

#endif
