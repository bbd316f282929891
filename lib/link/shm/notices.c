/*
 * What goes by the link's Unix socket: descriptors of the worker's regions, which the lane maps,
 * and of its doorbell. The socket also shows when the peer is gone.
 */
#include <fcntl.h>

#include "base/array.h"
#include "link/shm/internal.h"
#include "net/socket.h"

/* No region has this id: it stands for the doorbell, and for a plain address. */
enum { NO_REGION = 0 };

static struct held_region **find_shared(struct shm_link *shm, uint32_t id)
{
	for (size_t i = 0; i < shm->shared_count; i++)
		if (shm->shared[i]->region.id == id)
			return &shm->shared[i];
	return NULL;
}

struct held_region *kvi_shm_find_shared(struct link *link, uint32_t id)
{
	struct held_region **found = find_shared(shm_of(link), id);

	return found ? *found : NULL;
}

/* With nothing mapped yet. NULL when memory runs out. */
static struct region *add_shared(struct shm_link *shm, uint32_t id)
{
	/* NOLINTNEXTLINE(bugprone-sizeof-expression): it is an array of pointers */
	if (!array_reserve(shm->shared, shm->shared_capacity, shm->shared_count + 1))
		return NULL;

	struct held_region *held = malloc(sizeof(*held));

	if (!held)
		return NULL;
	*held = (struct held_region){{.id = id, .fd = -1}, 1};
	shm->shared[shm->shared_count++] = held;
	return &held->region;
}

static bool forget_shared(struct shm_link *shm, uint32_t id)
{
	struct held_region **found = find_shared(shm, id);

	if (!found)
		return false;
	shm->link.recent[id % RECENT_MAPPINGS].size = 0;
	kvi_link_release(*found);
	*found = shm->shared[--shm->shared_count];
	return true;
}

static int keep_doorbell(struct shm_link *shm, int fd)
{
	shm->peer_doorbell = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	return shm->peer_doorbell < 0 ? kvi_fail_errno("can't keep the peer's doorbell") : 0;
}

static int take_notice(struct shm_link *shm, uint32_t id, int fd)
{
	if (!shm->link.at_lane || (id == NO_REGION && (fd < 0 || shm->peer_doorbell >= 0)))
		return kvi_fail(-EPROTO, "it sent a stray notice");
	if (id == NO_REGION)
		return keep_doorbell(shm, fd);
	forget_shared(shm, id);
	if (fd < 0)
		return 0;

	struct region *region = add_shared(shm, id);

	if (!region)
		return kvi_fail_memory("the list of shared regions");

	int status = kvi_region_map_peer(region, fd);

	region->id = id;
	if (status)
		forget_shared(shm, id);
	return status;
}

void kvi_shm_read_notices(struct shm_link *shm)
{
	struct region_notice notice;
	int fds[MAX_PASSED_FDS];
	int status;

	while ((status = kvi_socket_receive_fds(shm->link.socket, &notice, sizeof(notice), fds)) >
	       0) {
		status = take_notice(shm, notice.id, fds[0]);
		kvi_socket_drop_fds(fds);
		if (status)
			break;
	}
	if (status)
		kvi_link_fail(&shm->link, status, "%s", kvl_error());
}

static bool send_notice(struct shm_link *shm, uint32_t id, int fd)
{
	const struct region_notice notice = {id};

	return kvi_socket_send_fds(shm->link.socket, &notice, sizeof(notice), &fd, fd >= 0);
}

static COLD bool share(struct shm_link *shm, const struct region *region)
{
	if (add_shared(shm, region->id) && send_notice(shm, region->id, region->fd))
		return true;
	forget_shared(shm, region->id);
	return false;
}

bool kvi_shm_expose(struct link *link, const struct region *region, const void *buffer, bool write,
		    struct remote_buffer *remote)
{
	struct shm_link *shm = shm_of(link);

	(void)write;
	if (link->at_lane)
		return false;
	if (shm->same_process) {
		*remote = (struct remote_buffer){(uintptr_t)buffer, NO_REGION};
		return true;
	}
	if (!region || region->fd < 0)
		return false;
	*remote =
		(struct remote_buffer){(uint64_t)((const char *)buffer - region->base), region->id};
	return find_shared(shm, region->id) || share(shm, region);
}

/* If the notice is lost, the lane keeps an empty mapping: ids aren't reused. */
void kvi_shm_withdraw(struct link *link, const struct region *region)
{
	if (forget_shared(shm_of(link), region->id))
		send_notice(shm_of(link), region->id, -1);
}

char *kvi_shm_map(struct link *link, struct remote_buffer remote, size_t bytes)
{
	struct shm_link *shm = shm_of(link);
	struct mapping *recent = &link->recent[remote.rkey % RECENT_MAPPINGS];

	if (shm->same_process) {
		*recent = (struct mapping){0, SIZE_MAX, remote.rkey};
		return (char *)(uintptr_t)remote.address;
	}

	if (!find_shared(shm,
			 remote.rkey)) /* its notice was sent before the record that names it */
		kvi_shm_read_notices(shm);

	const struct held_region *held = kvi_shm_find_shared(link, remote.rkey);
	const struct region *region = held ? &held->region : NULL;

	if (!region || !range_fits(remote.address, bytes, region->size))
		return NULL;
	*recent = (struct mapping){(uintptr_t)region->base, region->size, remote.rkey};
	return region->base + remote.address;
}

int kvi_shm_swap_doorbells(struct shm_link *shm, int lane_doorbell)
{
	int status = keep_doorbell(shm, lane_doorbell);

	if (!status && !send_notice(shm, NO_REGION, shm->link.group->reactor.doorbell))
		status = kvi_fail_errno("can't send our doorbell");
	return status;
}
