/* A span of memory that links can reach: pinned for RDMA devices, shared by its fd, or both. */
#pragma once

#include "base/util.h"

enum { MAX_DEVICES = 16 };

struct pin {
	void *handle; /* NULL if the region isn't registered with this device */
	uint32_t lkey, rkey;
};

struct region {
	char *base;
	size_t size;
	int fd;      /* a sealed memfd, or -1 */
	uint32_t id; /* names a shared region to peers; never 0 and never reused */
	bool read_only;
	struct pin pins[MAX_DEVICES]; /* by the index of the owner's RDMA domain */
};

/* Zeroed memory that a forked child doesn't inherit. `what` is for the error message. */
int kvi_region_map(struct region *region, size_t size, bool shareable, const char *what);
/* Maps a peer's memfd, which stays the caller's. Refuses one that could shrink under us. */
int kvi_region_map_peer(struct region *region, int fd);
/* Fills a new shareable region with huge pages now, as far as the kernel has them to give. */
void kvi_region_use_huge_pages(const struct region *region);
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

/* How much this process may pin; UINT64_MAX if there is no limit. */
uint64_t kvi_memlock_limit(void);
/* The largest shareable region: it is a file, so ulimit -f applies. */
uint64_t kvi_shareable_limit(void);
size_t kvi_page_size(void);
uint64_t kvi_host_memory(void);
