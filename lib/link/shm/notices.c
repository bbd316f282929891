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

static struct region *find_shared(struct shm_link *shm, uint32_t id)
{
	for (size_t i = 0; i < shm->shared_count; i++)
		if (shm->shared[i].id == id)
			return &shm->shared[i];
	return NULL;
}

static bool forget_shared(struct shm_link *shm, uint32_t id)
{
	struct region *region = find_shared(shm, id);

	if (!region)
		return false;
	shm->link.recent[id % RECENT_MAPPINGS].size = 0;
	kvi_region_unmap(region);
	*region = shm->shared[--shm->shared_count];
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
	if (!array_reserve(shm->shared, shm->shared_capacity, shm->shared_count + 1))
		return kvi_fail_memory("the list of shared regions");

	int status = kvi_region_map_peer(&shm->shared[shm->shared_count], fd);

	if (!status)
		shm->shared[shm->shared_count++].id = id;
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
	if (!array_reserve(shm->shared, shm->shared_capacity, shm->shared_count + 1) ||
	    !send_notice(shm, region->id, region->fd))
		return false;
	shm->shared[shm->shared_count++] = (struct region){.id = region->id};
	return true;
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

	const struct region *region = find_shared(shm, remote.rkey);

	if (!region) { /* its notice was sent before the record that names it */
		kvi_shm_read_notices(shm);
		region = find_shared(shm, remote.rkey);
	}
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
