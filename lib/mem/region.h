/* A span of memory that links can reach: registered with devices, shared by its fd, or both. */
#pragma once

#include "base/list.h"

enum { MAX_DEVICES = 16 };

/* With pages of 4 KiB. Under other sizes the advice that depends on this may just do nothing. */
#define HUGE_PAGE_BYTES (2 * MiB)

/* Private zeros that no link reaches, to be freed with munmap. NULL if the kernel refuses. */
char *kvi_map_huge_pages(size_t size);
char *kvi_remap_huge_pages(char *base, size_t size, size_t new_size);

/* What a device may do to a region, besides reading it for its own process. */
enum region_access {
	REGION_LOCAL_WRITE = 1,
	REGION_REMOTE_READ = 2,
	REGION_REMOTE_WRITE = 4,
	REGION_ALL_ACCESS = 7,
};

/* A region's registration with one device. */
struct region_mr {
	void *mr; /* NULL if there is none */
	uint32_t lkey, rkey;
};

struct region {
	char *base;
	size_t size;
	int fd;      /* a sealed memfd, or -1 */
	uint32_t id; /* names a shared region to peers; never 0 and never reused */
	/*
	 * An MR has one page size, so a large region is mapped to the end of its last huge page.
	 * This rest isn't registered, and so doesn't count against the memlock limit.
	 */
	size_t padding;
	bool awaits_huge_pages; /* kvi_region_map made it large enough, and it isn't filled yet */

	/* Those of the poll group that it is registered with. */
	unsigned access; /* 0 if there is none */
	struct list registry_node;
	struct region_mr mrs[MAX_DEVICES]; /* by the index of the poll group's NIC */
};

static inline size_t region_mapped_bytes(const struct region *region)
{
	return region->size + region->padding;
}

/* Zeroed memory that a forked child doesn't inherit. `what` is for the error message. */
int kvi_region_map(struct region *region, size_t size, bool shareable, const char *what);
/* Maps a peer's memfd, which stays the caller's. Refuses one that could shrink under us. */
int kvi_region_map_peer(struct region *region, int fd);
/*
 * Fills a large region of kvi_region_map's with huge pages now, as far as the kernel has them to
 * give, and leaves any other alone. Its contents stay, and other threads may use it meanwhile.
 */
void kvi_region_use_huge_pages(struct region *region);
/* The same before a device pins it, unless it is too large to be pinned. */
void kvi_region_prepare_to_pin(struct region *region);
/* Harmless on a zeroed region. */
void kvi_region_unmap(struct region *region);
/* Gives back the pages of a shareable region now, although peers may still have it mapped. */
void kvi_region_discard(struct region *region);

/*
 * Makes a shareable region private, in place and with its contents, so that peers can no longer
 * write the spans that are then given to kvi_region_isolate. Other threads may use it meanwhile.
 */
int kvi_region_unshare(struct region *region);
void kvi_region_isolate(char *start, size_t bytes);

/* Of getrlimit; UINT64_MAX if there is none. */
uint64_t kvi_soft_limit(int resource);
/* How much this process may lock, as registering does; UINT64_MAX if there is no limit. */
uint64_t kvi_memlock_limit(void);
/* The largest shareable region: it is a file, so ulimit -f applies. */
uint64_t kvi_shareable_limit(void);
size_t kvi_page_size(void);
uint64_t kvi_host_memory(void);
