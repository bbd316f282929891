/*
 * What kvlane uses of later C libraries, for the wheel's glibc 2.17. The compiler reads this before
 * each file. The calls still need a kernel that has them.
 */
#pragma once

#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <linux/memfd.h>

#define F_ADD_SEALS 1033
#define F_GET_SEALS 1034
#define F_SEAL_SEAL 1
#define F_SEAL_SHRINK 2
#define F_SEAL_GROW 4
#define MADV_WIPEONFORK 18
#define SOL_NETLINK 270

static inline pid_t gettid(void)
{
	return (pid_t)syscall(__NR_gettid);
}

static inline int memfd_create(const char *name, unsigned flags)
{
	return (int)syscall(__NR_memfd_create, name, flags);
}

static inline void *reallocarray(void *array, size_t count, size_t size)
{
	size_t bytes;

	if (!__builtin_mul_overflow(count, size, &bytes))
		return realloc(array, bytes);
	errno = ENOMEM;
	return NULL;
}
