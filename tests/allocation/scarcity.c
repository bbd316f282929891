#include "scarcity.h"

#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "harness.h"

static struct shortage *_Atomic current;
static atomic_long blocks, pages, threads;
static int descriptors_before;

static int count_descriptors(void)
{
	DIR *listing = opendir("/proc/self/fd");
	int count = 0;

	CHECK(listing);
	while (readdir(listing))
		count++;
	closedir(listing);
	return count;
}

void scarcity_begin(struct shortage *shortage)
{
	descriptors_before = count_descriptors();
	blocks = pages = threads = 0;
	current = shortage;
}

void scarcity_change(struct shortage *shortage)
{
	current = shortage;
}

void scarcity_check_nothing_is_held(void)
{
	CHECK_EQ(blocks, 0);
	CHECK_EQ(pages, 0);
	CHECK_EQ(threads, 0);
	CHECK_EQ(count_descriptors(), descriptors_before);
}

static unsigned count_call(const void *address)
{
	for (struct site *site = current->sites; site < current->sites + MAX_SITES - 1; site++) {
		const void *found = NULL;

		if (atomic_compare_exchange_strong(&site->address, &found, address) ||
		    found == address)
			return ++site->count;
	}
	FAIL("more than %d places allocate", MAX_SITES);
}

/* The log is shown if the test fails. */
static void begin(const void *address)
{
	extern const char __executable_start[];

	dprintf(STDERR_FILENO, "failing call %u from %#tx (see addr2line)\n", current->turn,
		(const char *)address - __executable_start);
	current->has_begun = true;
}

static bool refuses_at(const void *address, int cause)
{
	if (!current)
		return false;
	if (count_call(address) == current->turn && address == current->address)
		begin(address);
	else if (!current->has_begun || !current->lasting)
		return false;
	errno = cause;
	return true;
}

#define refuses(cause) refuses_at(__builtin_return_address(0), cause)

#define WRAP(type, name, parameters)                                                               \
	type __real_##name parameters;                                                             \
	type __wrap_##name parameters;                                                             \
	type __wrap_##name parameters

#define WRAP_BLOCK(name, parameters, arguments)                                                    \
	WRAP(void *, name, parameters)                                                             \
	{                                                                                          \
		void *block = refuses(ENOMEM) ? NULL : __real_##name arguments;                    \
                                                                                                   \
		blocks += block != NULL;                                                           \
		return block;                                                                      \
	}

#define WRAP_DESCRIPTOR(name, parameters, arguments)                                               \
	WRAP(int, name, parameters)                                                                \
	{                                                                                          \
		return refuses(EMFILE) ? -1 : __real_##name arguments;                             \
	}

/* clang-format off */
WRAP_BLOCK(malloc, (size_t size), (size))
WRAP_BLOCK(calloc, (size_t count, size_t size), (count, size))
WRAP_BLOCK(aligned_alloc, (size_t alignment, size_t size), (alignment, size))
WRAP_BLOCK(strdup, (const char *text), (text))
WRAP_BLOCK(strndup, (const char *text, size_t size), (text, size))

WRAP_DESCRIPTOR(socket, (int family, int type, int protocol), (family, type, protocol))
WRAP_DESCRIPTOR(accept4, (int fd, void *from, socklen_t *size, int flags), (fd, from, size, flags))
WRAP_DESCRIPTOR(epoll_create1, (int flags), (flags))
WRAP_DESCRIPTOR(eventfd, (unsigned value, int flags), (value, flags))
WRAP_DESCRIPTOR(memfd_create, (const char *name, unsigned flags), (name, flags))
/* clang-format on */

WRAP(void *, reallocarray, (void *old, size_t count, size_t size))
{
	void *block = refuses(ENOMEM) ? NULL : __real_reallocarray(old, count, size);

	blocks += block && !old;
	return block;
}

WRAP(void, free, (void *block))
{
	blocks -= block != NULL;
	__real_free(block);
}

static long pages_of(size_t bytes)
{
	long page = sysconf(_SC_PAGESIZE);

	return ((long)bytes + page - 1) / page;
}

/* Meson asks for 64-bit offsets, so this is what mmap is called. */
WRAP(void *, mmap64, (void *at, size_t bytes, int rights, int flags, int fd, off_t offset))
{
	if (refuses(ENOMEM))
		return MAP_FAILED;
	at = __real_mmap64(at, bytes, rights, flags, fd, offset);
	pages += at == MAP_FAILED || flags & MAP_FIXED ? 0 : pages_of(bytes);
	return at;
}

WRAP(void *, mremap, (void *at, size_t old_bytes, size_t bytes, int flags))
{
	if (refuses(ENOMEM))
		return MAP_FAILED;
	at = __real_mremap(at, old_bytes, bytes, flags);
	pages += at == MAP_FAILED ? 0 : pages_of(bytes) - pages_of(old_bytes);
	return at;
}

WRAP(int, munmap, (void *at, size_t bytes))
{
	pages -= pages_of(bytes);
	return __real_munmap(at, bytes);
}

WRAP(int, epoll_ctl, (int epoll, int change, int fd, struct epoll_event *event))
{
	if (change == EPOLL_CTL_ADD && refuses(ENOMEM))
		return -1;
	return __real_epoll_ctl(epoll, change, fd, event);
}

WRAP(int, pthread_create,
     (pthread_t * id, const pthread_attr_t *how, void *(*run)(void *), void *argument))
{
	int cause = refuses(EAGAIN) ? EAGAIN : __real_pthread_create(id, how, run, argument);

	threads += !cause;
	return cause;
}

WRAP(int, pthread_join, (pthread_t id, void **result))
{
	threads--;
	return __real_pthread_join(id, result);
}
