#include "checkpoint/lock.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

int kvi_lock_try(int fd, bool exclusive)
{
	struct flock whole = {.l_type = exclusive ? F_WRLCK : F_RDLCK, .l_whence = SEEK_SET};

	/* The open file's lock, not the process's, so that two nodes in one process conflict. */
	if (!fcntl(fd, F_OFD_SETLK, &whole))
		return 0;
	return errno == EAGAIN || errno == EACCES ? -EBUSY : -ENOLCK;
}

/*
 * A forked child, such as a data loader, would inherit a descriptor, and hold the lock after its
 * parent was killed. A mapping keeps the file open as well, and can be left out of a fork.
 */
void kvi_lock_keep(struct file_lock *lock, int fd)
{
	void *mapping = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, fd, 0);
	struct stat file = {0};

	fstat(fd, &file);
	*lock = (struct file_lock){true, NULL, fd, file.st_dev, file.st_ino};
	if (mapping == MAP_FAILED)
		return;
	madvise(mapping, 1, MADV_DONTFORK);
	lock->mapping = mapping;
	close(fd);
}

bool kvi_lock_is_on(const struct file_lock *lock, int fd)
{
	struct stat file;

	return lock->held && !fstat(fd, &file) && file.st_dev == lock->device &&
	       file.st_ino == lock->inode;
}

void kvi_lock_release(struct file_lock *lock)
{
	if (lock->mapping)
		munmap(lock->mapping, 1);
	else if (lock->held)
		close(lock->fd);
	*lock = (struct file_lock){0};
}
