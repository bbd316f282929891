/*
 * Two rings in a memfd, and the worker's regions mapped into the lane. Within one process nothing
 * needs to be shared, and the lane uses the worker's own addresses.
 *
 * Each side publishes how far it has written and read, and rings the other's doorbell only if that
 * side says it sleeps.
 */
#include <unistd.h>

#include "link/shm/internal.h"

enum { HEADER_BYTES = 4096 };

/* Before the rings. */
struct header {
	struct side sides[2];
	/* Only within one process: the lane's mapping, and how many ends use it. */
	char *mapping;
	_Atomic uint32_t users;
};

/* After a sequentially consistent store of the news; kvi_poll_group_arm is the other half. */
static void wake_peer(struct shm_link *shm)
{
	if (!atomic_load(&shm->peer->asleep) || !atomic_exchange(&shm->peer->asleep, 0))
		return;
	if (shm->peer_doorbell < 0)
		kvi_shm_read_notices(shm);
	kvi_doorbell_ring(shm->peer_doorbell);
}

static void publish(struct shm_link *shm)
{
	if (shm->published == shm->out.position)
		return;
	shm->published = shm->out.position;
	atomic_store(&shm->own->written, shm->published);
	wake_peer(shm);
}

/* Returns whether the peer has read more. */
static bool refresh_freed(struct shm_link *shm)
{
	uint64_t freed = atomic_load(&shm->peer->read);

	if (freed < shm->freed || freed > shm->published)
		kvi_link_fail(&shm->link, -EPROTO, "it claims to have read what wasn't written");
	if (freed == shm->freed || shm->link.failure.status)
		return false;
	shm->freed = freed;
	return true;
}

static COLD void *reserve_slowly(struct shm_link *shm, size_t bytes)
{
	/* In a long burst the peer reads one part of the ring while we fill the next. */
	if (shm->out.position - shm->published >= shm->out.size / 8)
		publish(shm);

	void *room = kvi_ring_reserve(&shm->out, shm->freed, bytes);

	if (!room && refresh_freed(shm))
		room = kvi_ring_reserve(&shm->out, shm->freed, bytes);
	if (room || shm->wants_room)
		return room;
	/* Say so and then look again, or the peer might make room and not tell us. */
	shm->wants_room = true;
	atomic_store(&shm->own->wants_room, 1);
	return refresh_freed(shm) ? kvi_ring_reserve(&shm->out, shm->freed, bytes) : NULL;
}

static void *shm_reserve(struct link *link, size_t bytes)
{
	struct shm_link *shm = shm_of(link);

	if (shm->out.position - shm->published < shm->out.size / 8 &&
	    ring_fits(&shm->out, shm->freed, bytes))
		return ring_take(&shm->out, bytes);
	return reserve_slowly(shm, bytes);
}

static void shm_flush(struct link *link)
{
	kvi_stream_copy_out(link);
	publish(shm_of(link));
}

static void release(struct shm_link *shm)
{
	atomic_store(&shm->own->read, shm->in.position);
	if (atomic_load(&shm->peer->wants_room))
		wake_peer(shm);
}

static bool shm_poll(struct poller *poller)
{
	struct shm_link *shm = container_of(poller, struct shm_link, poller);
	struct link *link = &shm->link;
	uint64_t written = atomic_load_explicit(&shm->peer->written, memory_order_acquire);
	uint64_t released = shm->in.position;
	bool found = written != released;

	if (written - released > shm->in.size)
		kvi_link_fail(link, -EPROTO, "it claims to have written more than the ring holds");
	if (link->failure.status)
		return false;

	while (shm->in.position < written && !link->failure.status) {
		ring_deliver(&shm->in, link, written);
		if (shm->in.position - released >= shm->in.size / 8 ||
		    shm->in.position >= written) {
			release(shm);
			released = shm->in.position;
		}
	}
	if (shm->wants_room && refresh_freed(shm)) {
		shm->wants_room = false;
		atomic_store_explicit(&shm->own->wants_room, 0, memory_order_relaxed);
		link_wake(link);
		found = true;
	}
	return found;
}

static void shm_arm(struct poller *poller)
{
	struct shm_link *shm = container_of(poller, struct shm_link, poller);

	atomic_store_explicit(&shm->own->asleep, 1, memory_order_relaxed);
}

static void shm_disarm(struct poller *poller)
{
	struct shm_link *shm = container_of(poller, struct shm_link, poller);

	atomic_store_explicit(&shm->own->asleep, 0, memory_order_relaxed);
}

static void shm_socket_ready(struct fd_poller *poller, uint32_t events)
{
	(void)events;
	kvi_shm_read_notices(container_of(poller, struct shm_link, link.socket_poller));
}

/*
 * Within one process both ends use the lane's mapping. ThreadSanitizer knows memory by its address,
 * and would not see that a store through one mapping comes before a load through another.
 */
static void map_rings_once(struct shm_link *shm)
{
	struct header *header = (struct header *)shm->memory.base;

	if (shm->link.at_lane) {
		header->mapping = shm->memory.base;
		header->users = 1;
	} else if (atomic_compare_exchange_strong(&header->users, &(uint32_t){1}, 2)) {
		const struct region lanes = {header->mapping, shm->memory.size, .fd = -1};

		kvi_region_unmap(&shm->memory);
		shm->memory = lanes;
	} else {
		return; /* the lane has closed the link already */
	}
	shm->memory_is_counted = true;
}

static void unmap_rings(struct shm_link *shm)
{
	struct header *header = (struct header *)shm->memory.base;

	if (!shm->memory_is_counted || --header->users == 0)
		kvi_region_unmap(&shm->memory);
	else if (shm->memory.fd >= 0)
		close(shm->memory.fd);
}

static void shm_destroy(struct link *link)
{
	struct shm_link *shm = shm_of(link);

	list_remove(&shm->poller.node);
	for (size_t i = 0; i < shm->shared_count; i++)
		kvi_link_release(shm->shared[i]);
	unmap_rings(shm);
	if (shm->peer_doorbell >= 0)
		close(shm->peer_doorbell);
	free(shm->shared);
	free(shm);
}

/* The lane makes the rings, and the worker maps them from `fd`. */
static int open_rings(const struct link_terms *terms, int fd, struct link **link)
{
	struct shm_link *shm = calloc(1, sizeof(*shm));
	size_t size = HEADER_BYTES + 2 * (size_t)terms->ring_bytes;
	size_t own = terms->at_lane;

	if (!shm)
		return kvi_fail_memory("a link");
	kvi_link_init(&shm->link, terms);
	shm->poller = (struct poller){.poll = shm_poll, .arm = shm_arm, .disarm = shm_disarm};
	list_init(&shm->poller.node);
	shm->same_process = terms->same_process;
	shm->peer_doorbell = -1;
	*link = &shm->link;

	int status = terms->at_lane ? kvi_region_map(&shm->memory, size, true, "a link's rings")
				    : kvi_region_map_peer(&shm->memory, fd);

	if (status)
		return status;
	if (shm->memory.size < size)
		return kvi_fail(-EPROTO, "its rings are smaller than it said");
	if (shm->same_process)
		map_rings_once(shm);

	struct header *header = (struct header *)shm->memory.base;
	char *rings = shm->memory.base + HEADER_BYTES;

	shm->own = &header->sides[own];
	shm->peer = &header->sides[!own];
	shm->out =
		(struct ring){.base = rings + own * terms->ring_bytes, .size = terms->ring_bytes};
	shm->in =
		(struct ring){.base = rings + !own * terms->ring_bytes, .size = terms->ring_bytes};
	list_append(&terms->group->reactor.pollers, &shm->poller.node);
	return 0;
}

static int shm_accept(const struct link_terms *terms, struct link_welcome *welcome,
		      int fds[MAX_PASSED_FDS], struct link **link)
{
	int status = open_rings(terms, -1, link);

	(void)welcome;
	if (status)
		return status;
	fds[0] = shm_of(*link)->memory.fd;
	fds[1] = terms->group->reactor.doorbell;
	return 0;
}

static int shm_connect(const struct link_terms *terms, const struct link_welcome *welcome,
		       const int fds[MAX_PASSED_FDS], struct link **link)
{
	int status = open_rings(terms, fds[0], link);

	(void)welcome;
	return status ? status : kvi_shm_swap_doorbells(shm_of(*link), fds[1]);
}

/* Two rings and a header make one shareable region. */
static uint64_t shm_limit_ring(const struct poll_group *group, unsigned share)
{
	(void)group;
	(void)share;
	return kvi_shareable_limit() / 3;
}

const struct link_ops kvi_shm_ops = {
	.transport = TRANSPORT_SHM,
	.inline_bytes = 16 * KiB,
	.peer_ring_bytes = 256 * KiB,
	.accept = shm_accept,
	.connect = shm_connect,
	.reserve = shm_reserve,
	.flush = shm_flush,
	.socket_ready = shm_socket_ready,
	.destroy = shm_destroy,
	.within_host = true,
	.limit_ring = shm_limit_ring,
	.expose = kvi_shm_expose,
	.withdraw = kvi_shm_withdraw,
	.map = kvi_shm_map,
	.find_mapped = kvi_shm_find_shared,
};
