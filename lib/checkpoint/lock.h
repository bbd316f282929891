/*
 * Locks on files. They are fcntl's, which NFS, Lustre and their like pass between hosts, and which
 * end with the process that holds them.
 */
#pragma once

#include <sys/types.h>

#include "base/util.h"

/* All zeros is none. */
struct file_lock {
	bool held;
	void *mapping; /* keeps the file open; or if NULL, `fd` does */
	int fd;
	dev_t device;
	ino_t inode;
};

/*
 * Locks an open file without waiting, and sets no error message. -EBUSY if another holds it; any
 * other failure means that its file system has no locks.
 */
int kvi_lock_try(int fd, bool exclusive);

/* Takes over the descriptor of a locked file, and keeps the lock from forked children. */
void kvi_lock_keep(struct file_lock *lock, int fd);
bool kvi_lock_is_on(const struct file_lock *lock, int fd);
/* Harmless on none. */
void kvi_lock_release(struct file_lock *lock);
