/* What shm.c, with the rings, and notices.c share. */
#pragma once

#include "link/ring.h"

/* What one side tells the other. They change at different times, hence the separate lines. */
struct side {
	_Alignas(CACHE_LINE) _Atomic uint64_t written;
	_Alignas(CACHE_LINE) _Atomic uint64_t read;
	_Alignas(CACHE_LINE) _Atomic uint32_t asleep;
	_Atomic uint32_t wants_room;
};

struct shm_link {
	struct link link;
	struct poller poller;
	bool same_process;
	int peer_doorbell;

	struct region memory;
	bool memory_is_counted;
	struct side *own, *peer;
	struct ring out, in;
	uint64_t published; /* own->written */
	uint64_t freed;     /* peer->read, when last needed */
	bool wants_room;

	/* At a lane, the mappings of the worker's regions; at a worker, only their ids. */
	struct held_region **shared;
	size_t shared_count, shared_capacity;
};

static inline struct shm_link *shm_of(struct link *link)
{
	return container_of(link, struct shm_link, link);
}

/* notices.c */
void kvi_shm_read_notices(struct shm_link *shm) COLD;
/* At a worker: keeps the lane's doorbell, and sends its own. */
int kvi_shm_swap_doorbells(struct shm_link *shm, int lane_doorbell);
bool kvi_shm_expose(struct link *link, const struct region *region, const void *buffer, bool write,
		    struct remote_buffer *remote);
void kvi_shm_withdraw(struct link *link, const struct region *region);
struct held_region *kvi_shm_find_shared(struct link *link, uint32_t id);
char *kvi_shm_map(struct link *link, struct remote_buffer remote, size_t bytes);
