/* SPDX-License-Identifier: Apache-2.0 */
/* Checkpoints. */
#ifndef KVLANE_CHECKPOINTS_H
#define KVLANE_CHECKPOINTS_H

#include "base.h"

/*
 * Every worker that hasn't closed calls these together, with the same folder, and all get the same
 * result. Each call first waits for its worker's pending ops; ops issued meanwhile start after it.
 * Those that a message handler waits for may come before it, as docs/programming.md says.
 * Observers aren't waited for. One that makes the call gets the others' result, and gives no blob.
 * The servers do the reading and writing, so they must all see the folder. A relative path starts
 * at the working directory of the lowest rank.
 */

/*
 * Saves every key with its updater, state and step count, every object, and the blob of the lowest
 * rank (NULL for none, at most 1 GiB). The folder keeps the newest sound checkpoint before this one
 * too. A save that fails leaves the earlier ones as they were. -EBUSY if another job saves to the
 * folder.
 */
KVL_API int kvl_save(kvl_node *node, const char *folder, const void *blob, size_t bytes);

/*
 * The same, but of each table it writes only what has changed since this job's last full save to
 * the folder. Where that can't be right, or would save little, it writes in full by itself. The
 * result loads like any checkpoint, and needs no other. It is KVL_OP_SAVE with this flag.
 */
KVL_API int kvl_save_changes(kvl_node *node, const char *folder, const void *blob, size_t bytes);
#define KVL_OP_CHANGES 0x8000u

/*
 * Loads the folder's newest checkpoint, on any number of servers. Its keys must have been declared,
 * with the same type, count and shape; other keys stay as they are. A refusal changes nothing.
 *
 * Each saved object is put again, as a new version, and needs room beside the one that it replaces.
 * Other objects stay as they are.
 *
 * *bytes gives the room in `blob`, and gets the blob's length, even if that is too much; both may
 * be NULL to do without it.
 *
 * -ENOENT if there is no checkpoint, -EBADMSG naming a damaged file, -ERANGE with too little room,
 * -ENOTSUP for the format of a later release, -ENOMEM if a server can't hold its part. A read that
 * fails in mid-load fails the job: -EIO.
 */
KVL_API int kvl_restore(kvl_node *node, const char *folder, void *blob, size_t *bytes);

/*
 * Loads only the key of that name, and no object; the checkpoint's other keys need not be declared.
 * -EINVAL if it has no such key. It is KVL_OP_RESTORE with the key's name in src.
 */
KVL_API int kvl_restore_key(kvl_node *node, const char *folder, const char *name);

/* Gives the blob as kvl_restore would, but loads no key and waits for no other worker. */
KVL_API int kvl_read_blob(kvl_node *node, const char *folder, void *blob, size_t *bytes);

#endif
