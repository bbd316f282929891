/* SPDX-License-Identifier: Apache-2.0 */
/* Operations on whole values. */
#ifndef KVLANE_OPS_H
#define KVLANE_OPS_H

#include "base.h"

/*
 * These take whole values: a wrong length is -EINVAL. With request NULL they block; otherwise they
 * return at once, and kvl_wait gives the result. The buffers are the library's until then.
 *
 * One worker's operations on one key take effect in the order issued; different keys are
 * independent. A blocking sync push waits for every member, so blocking calls need one key order.
 * Writes by several workers take one order on the whole value, except that an async key may
 * interleave pushes which accumulate, and its pulls see writes that are under way.
 */

/* Complete when applied. With src NULL a sync push is in the round and adds nothing. */
KVL_API int kvl_push(kvl_key *key, const void *src, size_t bytes, kvl_request *request);

/* A pull of a sync key sees the whole of one round or set. An observer's holds nobody up. */
KVL_API int kvl_pull(kvl_key *key, void *dst, size_t bytes, kvl_request *request);

/*
 * A push, and the value that it left. src may equal dst, but not overlap it otherwise. On an async
 * key of up to 4 KiB this is atomic, and so with KVL_UPDATE_ADD an add-and-fetch.
 */
KVL_API int kvl_pushpull(kvl_key *key, const void *src, void *dst, size_t bytes,
			 kvl_request *request);

/* Replaces the value: no round, no updater. */
KVL_API int kvl_set(kvl_key *key, const void *src, size_t bytes, kvl_request *request);

/*
 * A set that does nothing if the key was ever set, pushed to or restored, so that a restarted chief
 * doesn't wipe the model. Of several at once, one wins whole; its event has one contributor.
 */
KVL_API int kvl_set_once(kvl_key *key, const void *src, size_t bytes, kvl_request *request);

/* A round of a sync key in which the root's buffer becomes the value and everyone else's buffer. */
KVL_API int kvl_broadcast(kvl_key *key, void *buffer, size_t bytes, int root, kvl_request *request);

#endif
