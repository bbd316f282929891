/* SPDX-License-Identifier: Apache-2.0 */
/* Groups and collectives. */
#ifndef KVLANE_GROUPS_H
#define KVLANE_GROUPS_H

#include "keys.h"
#include "messages.h"

/*
 * A group is some of the workers, which exchange data directly, with no key and no server. Only its
 * members call this, with one name and one list of worker ranks; NULL is every worker. A member's
 * place in the list is its rank in the group. Groups may overlap, and are independent.
 *
 * It waits for nobody: the links are made meanwhile, and the group's first calls wait for them. Two
 * workers pair their groups of one name in the order opened. If the lists differ, the calls of all
 * members fail with -EINVAL. The name is like a key's, and is copied, as is the list.
 */
KVL_API int kvl_group_open(kvl_node *node, const char *name, const int *ranks, size_t count,
			   kvl_group **group);

/*
 * Waits for nobody. The other members' calls that need this one then fail with -ENOTCONN, as they
 * do after its kvl_close. -EBUSY while the group has ops pending. NULL is allowed.
 */
KVL_API int kvl_group_close(kvl_group *group);

/*
 * Fails the group, but not the job. Its pending and later ops fail with -ECANCELED here, and on the
 * other members with -ECONNRESET and the reason, which may be NULL. The pending ones have failed
 * when this returns. Any thread may call it while others wait.
 */
KVL_API int kvl_group_abort(kvl_group *group, const char *reason);

/*
 * From now on, an op that is pending for this long fails the group on every member, with -ETIMEDOUT
 * and a message that says who was missing. -1, the default, is no limit.
 */
KVL_API int kvl_group_set_timeout(kvl_group *group, int64_t timeout_ms);

/* In an op's flags: the limit doesn't apply to it, as for a receive that is issued far ahead. */
#define KVL_OP_UNTIMED 0x20000u

KVL_API int kvl_group_rank(const kvl_group *group);
KVL_API int kvl_group_size(const kvl_group *group);

/* What links this member to another: "rdma", "shm" or "tcp". NULL if nothing does yet. */
KVL_API const char *kvl_group_transport(kvl_group *group, int member);

/*
 * Members issue a group's collectives in one order, and many may be in flight. With request NULL a
 * call blocks. Otherwise it goes on while the caller computes, and its buffers are the library's
 * until kvl_wait gives the result. Those in flight have no order, so none may write what another
 * uses. Any host memory is as fast as any other. A count of 0 is allowed, and needs no buffers.
 *
 * Each collective waits until every member has called it. If they disagree on it, all get -EINVAL
 * with both calls in the message, no buffer is changed, and the group goes on with the next.
 * A member that dies or aborts fails the group for good.
 */

/*
 * dst gets the members' src, reduced in rank order. src may equal dst, but not overlap it
 * otherwise. Sums and means have the bits of a sync key's, on every link and every layout of hosts.
 */
KVL_API int kvl_allreduce(kvl_group *group, const void *src, void *dst, size_t count,
			  uint32_t dtype, uint32_t reduce, kvl_request *request);

/*
 * src has a block of `count` elements for each member, and dst gets the reduction of this member's
 * blocks. dst may be this member's block of src, but not overlap src otherwise.
 */
KVL_API int kvl_reduce_scatter(kvl_group *group, const void *src, void *dst, size_t count,
			       uint32_t dtype, uint32_t reduce, kvl_request *request);

/*
 * dst gets each member's `count` elements, in rank order. src may be this member's block of dst,
 * but not overlap dst otherwise.
 */
KVL_API int kvl_allgather(kvl_group *group, const void *src, void *dst, size_t count,
			  uint32_t dtype, kvl_request *request);

/* The root's buffer becomes everyone's. `root` is a rank in the group, as are all ranks below. */
KVL_API int kvl_group_broadcast(kvl_group *group, void *buffer, size_t count, uint32_t dtype,
				int root, kvl_request *request);

/* Where a member's bytes go. */
struct kvl_room {
	void *data;
	size_t bytes;
};

/*
 * Member i's sends[j] goes to member j's receives[i], which must be of the same size. Each array
 * has an entry for every member, and is copied. The sends may overlap each other, and a member's
 * two entries for itself may be the same; nothing else may overlap. Empty entries make this a
 * gather or a scatter.
 */
KVL_API int kvl_alltoall(kvl_group *group, const struct kvl_part *sends,
			 const struct kvl_room *receives, kvl_request *request);

/* Waits until every member has called it. It doesn't wait for the group's other ops. */
KVL_API int kvl_group_barrier(kvl_group *group, kvl_request *request);

/*
 * Sends and receives involve two members only, and have no order with collectives. Those of one
 * sender, receiver and tag pair up in the order issued. A send is complete when its buffer can be
 * used again, which may need its receive to have been issued.
 */
KVL_API int kvl_group_send(kvl_group *group, const void *src, size_t bytes, int to, uint32_t tag,
			   kvl_request *request);

#define KVL_ANY_MEMBER (-1)

struct kvl_received {
	int64_t from;
	uint64_t bytes;
};

/*
 * `from` may be KVL_ANY_MEMBER. With `received` NULL the message must have exactly `bytes`.
 * Otherwise it may be shorter, and `received` is filled in when the op is complete. A message of
 * another size gives -EINVAL, also fills in `received`, and stays for the next receive.
 */
KVL_API int kvl_group_receive(kvl_group *group, void *dst, size_t bytes, int from, uint32_t tag,
			      struct kvl_received *received, kvl_request *request);

#endif
