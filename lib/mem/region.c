#include "mem/region.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* Linux 5.14 */
#endif

size_t kvi_page_size(void)
{
	return (size_t)sysconf(_SC_PAGESIZE);
}

uint64_t kvi_host_memory(void)
{
	return (uint64_t)sysconf(_SC_PHYS_PAGES) * kvi_page_size();
}

uint64_t kvi_soft_limit(int resource)
{
	struct rlimit limit;

	return getrlimit(resource, &limit) < 0 ? UINT64_MAX : limit.rlim_cur;
}

uint64_t kvi_shareable_limit(void)
{
	uint64_t limit = kvi_soft_limit(RLIMIT_FSIZE);

	return limit - limit % kvi_page_size();
}

/* Addresses from the start of a huge page on, with no access. NULL if there are none to spare. */
static char *reserve_aligned(size_t size)
{
	size_t slack = HUGE_PAGE_BYTES;
	char *room = mmap(NULL, size + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (room == MAP_FAILED)
		return NULL;

	size_t head = -(uintptr_t)room % HUGE_PAGE_BYTES;

	if (head)
		munmap(room, head);
	munmap(room + head + round_up(size, kvi_page_size()), slack - head);
	return room + head;
}

/* Maps at the start of a huge page, if it can. */
static char *map_aligned(size_t size, int fd)
{
	int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
	char *place = size < HUGE_PAGE_BYTES ? NULL : reserve_aligned(size);
	char *base =
		mmap(place, size, PROT_READ | PROT_WRITE, place ? flags | MAP_FIXED : flags, fd, 0);
	int cause = errno;

	if (base == MAP_FAILED && place)
		munmap(place, size);
	errno = cause;
	return base;
}

char *kvi_map_huge_pages(size_t size)
{
	char *base = map_aligned(size, -1);

	if (base == MAP_FAILED)
		return NULL;
	madvise(base, size, MADV_DONTFORK);
	madvise(base, size, MADV_HUGEPAGE);
	return base;
}

/*
 * Older kernels split huge pages unless we choose an aligned place for them. A move that fails may
 * or may not have unmapped that place, so it is tried only once the growth is known to be allowed.
 */
char *kvi_remap_huge_pages(char *base, size_t size, size_t new_size)
{
	if (mremap(base, size, new_size, 0) != MAP_FAILED)
		return base;
	if (new_size < size)
		return NULL;

	char *place = reserve_aligned(new_size);

	if (place && (mprotect(place, new_size - size, PROT_READ | PROT_WRITE) ||
		      mprotect(place, new_size - size, PROT_NONE))) {
		munmap(place, new_size);
		return NULL;
	}
	base = mremap(base, size, new_size, MREMAP_MAYMOVE | (place ? MREMAP_FIXED : 0), place);
	return base == MAP_FAILED ? NULL : base;
}

static int map(struct region *region, size_t size, size_t padding, int fd, const char *what)
{
	char *base = map_aligned(size + padding, fd);

	if (base == MAP_FAILED)
		return kvi_fail_errno("can't map %s for %s", kvi_bytes_text(size).text, what);
	madvise(base, size + padding, MADV_DONTFORK);
	madvise(base, size + padding, MADV_HUGEPAGE);
	*region = (struct region){.base = base, .size = size, .fd = -1, .padding = padding};
	return 0;
}

/*
 * Where the kernel doesn't overcommit, it still charges a memfd only page by page, and answers a
 * touch that it can't afford with SIGBUS. So there the pages are taken at once.
 */
static int reserve_pages(int fd, size_t size)
{
	char mode[8];

	if (kvi_file_read_text("the setting", "/proc/sys/vm/overcommit_memory", mode, sizeof(mode),
			       NULL) ||
	    mode[0] != '2')
		return 0;
	while (fallocate(fd, 0, 0, (off_t)size) < 0)
		if (errno != EINTR)
			return -1;
	return 0;
}

static int map_shareable(struct region *region, size_t size, size_t padding, const char *what)
{
	int fd = memfd_create("kvlane", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	int status;

	if (fd < 0 || kvi_file_resize(fd, size + padding) < 0 ||
	    reserve_pages(fd, size + padding) < 0 ||
	    fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0)
		status = kvi_fail_errno("can't make %s of shared memory for %s%s",
					kvi_bytes_text(size).text, what,
					errno == EFBIG ? " (raise ulimit -f)" : "");
	else
		status = map(region, size, padding, fd, what);
	if (!status)
		region->fd = fd;
	else if (fd >= 0)
		close(fd);
	return status;
}

int kvi_region_map(struct region *region, size_t size, bool shareable, const char *what)
{
	uint64_t physical = kvi_host_memory();

	/* The kernel might promise it, and kill us when we came to use it. */
	if (size > physical)
		return kvi_fail(-ENOMEM, "%s for %s is more than this host's %s",
				kvi_bytes_text(size).text, what, kvi_bytes_text(physical).text);
	size = round_up(size, kvi_page_size());

	size_t padded = round_up(size, HUGE_PAGE_BYTES);
	/* Rings and bounce buffers are smaller, and so many that their padding would count. */
	bool is_large =
		size >= HUGE_PAGE_BYTES / 4 * 3 && (!shareable || padded <= kvi_shareable_limit());
	size_t padding = is_large ? padded - size : 0;
	int status = shareable ? map_shareable(region, size, padding, what)
			       : map(region, size, padding, -1, what);

	if (!status)
		region->awaits_huge_pages = is_large;
	return status;
}

int kvi_region_map_peer(struct region *region, int fd)
{
	int seals = fcntl(fd, F_GET_SEALS);
	struct stat file;

	if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &file) < 0)
		return kvi_fail(-EPROTO, "the peer's shared memory is not a sealed memfd");
	return map(region, (size_t)file.st_size, 0, fd, "the peer's shared memory");
}

/*
 * Faults each huge page in as for a write. A read, or a pin for reading, would map the zero page,
 * which some kernels replace with small pages. Most hosts ignore MADV_HUGEPAGE on shared memory,
 * but not a collapse. That starts from the faulted page, which also tells it the NUMA node.
 */
void kvi_region_use_huge_pages(struct region *region)
{
	bool can_collapse = true;

	for (size_t at = 0; region->awaits_huge_pages && at < region->size; at += HUGE_PAGE_BYTES) {
		if (madvise(region->base + at, kvi_page_size(), MADV_POPULATE_WRITE) < 0)
			break;
		can_collapse = can_collapse &&
			       (madvise(region->base + at, HUGE_PAGE_BYTES, MADV_COLLAPSE) == 0 ||
				errno == EAGAIN);
	}
	region->awaits_huge_pages = false;
}

void kvi_region_prepare_to_pin(struct region *region)
{
	if (region->awaits_huge_pages && region->size <= kvi_memlock_limit())
		kvi_region_use_huge_pages(region);
}

void kvi_region_unmap(struct region *region)
{
	if (!region->base)
		return;
	munmap(region->base, region_mapped_bytes(region));
	if (region->fd >= 0)
		close(region->fd);
	*region = (struct region){.fd = -1};
}

void kvi_region_discard(struct region *region)
{
	if (region->fd >= 0)
		fallocate(region->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
			  (off_t)region_mapped_bytes(region));
}

int kvi_region_unshare(struct region *region)
{
	if (region->fd < 0)
		return 0;
	if (mmap(region->base, region_mapped_bytes(region), PROT_READ | PROT_WRITE,
		 MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, region->fd, 0) == MAP_FAILED)
		return kvi_fail_errno("can't take back %s of shared memory",
				      kvi_bytes_text(region->size).text);
	madvise(region->base, region_mapped_bytes(region), MADV_DONTFORK);
	close(region->fd);
	region->fd = -1;
	return 0;
}

/* A private mapping follows its file until a page is written, and never after. */
void kvi_region_isolate(char *start, size_t bytes)
{
	size_t page = kvi_page_size();

	for (size_t at = 0; at < bytes; at += page - (uintptr_t)(start + at) % page) {
		volatile char *byte = start + at;

		*byte = *byte;
	}
}

/* Only there does a capability lift the limit; a rootless container's root has them all in vain. */
static bool in_first_user_namespace(void)
{
	const ino_t first = 0xeffffffd; /* the kernel's PROC_USER_INIT_INO */
	struct stat own;

	return stat("/proc/self/ns/user", &own) < 0 || own.st_ino == first;
}

uint64_t kvi_memlock_limit(void)
{
	struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};

	if (syscall(SYS_capget, &header, sets) == 0 &&
	    sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK) &&
	    in_first_user_namespace())
		return UINT64_MAX;
	return kvi_soft_limit(RLIMIT_MEMLOCK);
}
