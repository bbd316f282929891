/* SPDX-License-Identifier: Apache-2.0 */
/* Objects: bytes of any size under a name, replaced whole. */
#ifndef KVLANE_OBJECTS_H
#define KVLANE_OBJECTS_H

#include "groups.h"
#include "messages.h"

/*
 * An object needs no declaration, and stays until some worker deletes it or the job ends. Its name
 * has 1 to 255 bytes of UTF-8, with no control characters, and has nothing to do with a key's.
 *
 * Each put makes a version, which never changes. Its number is the time of the put, in microseconds
 * since 1970 by a server's clock. It is raised where need be, so that the numbers under one name
 * only grow, even across a deletion. It is never 0.
 *
 * One worker's ops on one name take effect in the order issued. Once a put or a deletion is
 * complete, every op that any worker issues afterwards sees it.
 *
 * Names and arrays of parts or rooms are copied. What the other pointers point to is the library's
 * until the request is complete. An `info` may be NULL. -ENOENT means that no object has the name.
 */

#define KVL_OBJECT_NAME_MAX 255

struct kvl_object_info {
	uint64_t version, bytes;
};

/*
 * The parts, end to end, become the object's next version, all at once or not at all. With no parts
 * it is empty. -ENOMEM if the servers can't hold it beside the version that it would replace.
 */
KVL_API int kvl_put(kvl_node *node, const char *name, const struct kvl_part *parts, size_t count,
		    kvl_request *request);

/*
 * Gives one whole version. *bytes has the room in dst, and gets the object's length. With too
 * little room it fails with -ERANGE, and leaves dst alone.
 */
KVL_API int kvl_get(kvl_node *node, const char *name, void *dst, size_t *bytes,
		    kvl_request *request);

/* Likewise, and fills the rooms one after another. `info` is set even with -ERANGE. */
KVL_API int kvl_get_parts(kvl_node *node, const char *name, const struct kvl_room *rooms,
			  size_t count, struct kvl_object_info *info, kvl_request *request);

/*
 * Gives *bytes from `offset` on, or fewer if the object ends first, and sets *bytes to their
 * number. -ERANGE if the object is shorter than `offset`. It is KVL_OP_GET with this flag.
 */
KVL_API int kvl_get_range(kvl_node *node, const char *name, uint64_t offset, void *dst,
			  size_t *bytes, struct kvl_object_info *info, kvl_request *request);
#define KVL_OP_RANGE 0x10000u

KVL_API int kvl_stat(kvl_node *node, const char *name, struct kvl_object_info *info,
		     kvl_request *request);

/*
 * Waits until the name has a version later than `version`, and describes the newest. With version 0
 * it waits for the object to exist. Later ops on the name don't wait for it, nor does a checkpoint,
 * and kvl_close ends it with -ECANCELED.
 *
 * timeout_ms: 0 only looks, -1 waits. -ETIME if the time runs out. -ENOSPC if this worker has 4096
 * such waits pending.
 */
KVL_API int kvl_await_version(kvl_node *node, const char *name, uint64_t version, int timeout_ms,
			      struct kvl_object_info *info, kvl_request *request);

KVL_API int kvl_delete(kvl_node *node, const char *name, kvl_request *request);

/*
 * Holds the newest version, so that several reads can come from that one, whatever is put or
 * deleted meanwhile. It delays no writer, and keeps its memory on the servers until it is closed or
 * this worker has gone. -ENOSPC if this worker has 65,536 open.
 */
KVL_API int kvl_object_open(kvl_node *node, const char *name, kvl_object **object,
			    struct kvl_object_info *info, kvl_request *request);

/* Fills the rooms with the bytes from `offset` on. -ERANGE unless the version has them all. */
KVL_API int kvl_object_read(kvl_object *object, uint64_t offset, const struct kvl_room *rooms,
			    size_t count, kvl_request *request);

/* -EBUSY while reads are pending. On any other error the handle is gone too. NULL is allowed. */
KVL_API int kvl_object_close(kvl_object *object, kvl_request *request);

struct kvl_object_entry {
	struct kvl_object_info info;
	char name[KVL_OBJECT_NAME_MAX + 1];
};

/*
 * Lists the objects whose names begin with `prefix` and come after `after`, in the order of their
 * bytes. Either may be NULL. *count has the room in `entries`, and gets their number. If that is
 * less, the list has ended. Otherwise go on after the last name.
 *
 * It has no order with ops that are pending. An object that exists throughout is listed once.
 */
KVL_API int kvl_list(kvl_node *node, const char *prefix, const char *after,
		     struct kvl_object_entry *entries, size_t *count, kvl_request *request);

/* Over all the servers. */
struct kvl_object_usage {
	uint64_t objects, bytes; /* of the newest versions */
	/* Of those, of older ones that are being read, and of puts under way. */
	uint64_t held_bytes;
	/* What counts against the servers' limits, which includes names and free space. */
	uint64_t memory_bytes;
	uint64_t changes; /* versions made and names deleted, since the servers started */
};

KVL_API int kvl_get_object_usage(kvl_node *node, struct kvl_object_usage *usage,
				 kvl_request *request);

#endif
