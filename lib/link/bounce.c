#include <unistd.h>

#include "link/driver.h"

#define BOUNCE_BUDGET (32 * MiB) /* for all of a worker's links */
/* A mapped one should stay in the cache, and a device's must cover the trips of both directions. */
#define MAPPED_BOUNCE_BYTES (512 * KiB)
#define DEVICE_BOUNCE_BYTES (1 * MiB)
/* For less, the trip that a device adds costs more than the copy that it saves. */
#define MIN_DEVICE_TRANSFER (32 * KiB)
/* Of so much, the peer hears at once, and works on it while this side goes on to the next. */
#define PROMPT_BYTES (64 * KiB)

/* The ids of the worker's arenas never get this far. */
#define BOUNCE_REGION_ID UINT32_MAX

static bool send_frame(struct link *link, enum frame_type type, const void *body, size_t bytes)
{
	char *room = kvi_link_frame(link, type, bytes);

	if (room)
		memcpy(room, body, bytes);
	return room;
}

/* ---- The worker ----------------------------------------------------------------------------- */

static size_t affordable_bytes(const struct link *link)
{
	const struct poll_group *group = link->group;
	uint64_t bytes =
		link->maps ? min_u64(MAPPED_BOUNCE_BYTES, kvi_shareable_limit())
			   : min_u64(DEVICE_BOUNCE_BYTES,
				     kvi_poll_group_pool_limit(group, false) / group->link_count);

	bytes = min_u64(bytes, BOUNCE_BUDGET / group->link_count);
	return bytes < MIN_BOUNCE_BYTES ? 0 : UINT64_C(1) << (63 - __builtin_clzll(bytes));
}

static void free_region(struct bounce *bounce)
{
	if (!bounce->region)
		return;
	if (bounce->nic)
		bounce->nic->ops->deregister_region(bounce->nic, bounce->region);
	kvi_region_unmap(bounce->region);
	free(bounce->region);
	bounce->region = NULL;
}

static int make_region(struct link *link, size_t bytes)
{
	struct region *region = link->bounce.region = calloc(1, sizeof(*region));
	struct remote_buffer remote;

	if (!region)
		return kvi_fail_memory("a bounce buffer");

	int status = kvi_region_map(region, bytes, link->maps, "a bounce buffer");

	region->id = BOUNCE_REGION_ID;
	region->access = REGION_ALL_ACCESS;
	if (!status && !link->maps) {
		link->bounce.nic = link->group->registry.nics[link->mr_index];
		kvi_region_prepare_to_pin(region);
		status = link->ops->register_region(link->bounce.nic, region, region->access);
	}
	if (status)
		return status;
	if (!kvi_link_expose(link, region, region->base, true, &remote))
		return kvi_fail(-EAGAIN, "can't share a bounce buffer");
	if (region->fd >= 0) /* no other lane will need it */
		close(region->fd);
	region->fd = -1;
	link->bounce.offer = (struct frame_bounce){remote.address, remote.rkey, (uint32_t)bytes};
	return 0;
}

void kvi_bounce_offer(struct link *link)
{
	struct bounce *bounce = &link->bounce;

	if (bounce->state == BOUNCE_UNTRIED) {
		size_t bytes = link->ops->expose ? affordable_bytes(link) : 0;

		if (bytes && make_region(link, bytes)) {
			kvi_log(link->group->logger, LOG_INFO,
				"copies ordinary memory through a link's rings, which is slower: "
				"%s",
				kvl_error());
			free_region(bounce);
		}
		bounce->state = bounce->region ? BOUNCE_MADE : BOUNCE_SETTLED;
	}
	if (bounce->state == BOUNCE_MADE &&
	    send_frame(link, FRAME_BOUNCE, &bounce->offer, sizeof(bounce->offer)))
		bounce->state = BOUNCE_SETTLED;
}

static void confirm(struct link *link)
{
	struct bounce *bounce = &link->bounce;

	if ((bounce->owed.fills || bounce->owed.drains) &&
	    send_frame(link, FRAME_COPIED, &bounce->owed, sizeof(bounce->owed))) {
		bounce->owed = (struct frame_copied){0};
		bounce->owed_bytes = 0;
	}
}

void kvi_bounce_copy(struct link *link, const struct frame_copy *order, bool drain)
{
	struct bounce *bounce = &link->bounce;
	char *buffer = kvi_stream_locate(link, &order->span, order->bytes, drain);

	if (!buffer)
		return;
	if (!bounce->region || !range_fits(order->offset, order->bytes, bounce->offer.bytes)) {
		kvi_link_fail(link, -EPROTO, "it named room outside the bounce buffer");
		return;
	}

	char *room = bounce->region->base + order->offset;

	memcpy(drain ? buffer : room, drain ? room : buffer, order->bytes);
	if (drain && link->maps)
		return;
	bounce->owed.fills += !drain;
	bounce->owed.drains += drain;
	bounce->owed_bytes += order->bytes;
	link_wake(link);
	if (bounce->owed_bytes >= PROMPT_BYTES) {
		confirm(link);
		link->ops->flush(link);
	}
}

/* ---- The lane's room ------------------------------------------------------------------------ */

static size_t unit_bytes(const struct bounce *bounce)
{
	return bounce->offer.bytes / BOUNCE_UNITS;
}

static uint64_t units_of(const struct bounce *bounce, struct bounce_room room)
{
	size_t unit = unit_bytes(bounce);

	return UINT64_MAX >> (BOUNCE_UNITS - div_up(room.bytes, unit)) << room.offset / unit;
}

/* A bit for each unit at which so many bytes are free. */
static uint64_t free_runs(const struct bounce *bounce, size_t bytes)
{
	uint64_t starts = ~bounce->used;

	if (!bytes || bytes > bounce->offer.bytes)
		return 0;
	for (size_t length = div_up(bytes, unit_bytes(bounce)); length > 1; length -= length / 2)
		starts &= starts >> length / 2;
	return starts;
}

bool kvi_bounce_has_room(const struct bounce *bounce, size_t bytes)
{
	return free_runs(bounce, bytes);
}

/* The lowest, so that little traffic keeps to a few warm lines. */
bool kvi_bounce_take(struct bounce *bounce, size_t bytes, struct bounce_room *room)
{
	uint64_t starts = free_runs(bounce, bytes);

	if (!starts)
		return false;
	*room = (struct bounce_room){(uint32_t)(__builtin_ctzll(starts) * unit_bytes(bounce)),
				     (uint32_t)bytes};
	bounce->used |= units_of(bounce, *room);
	return true;
}

void kvi_bounce_give(struct bounce *bounce, struct bounce_room room)
{
	bounce->used &= ~units_of(bounce, room);
}

/* ---- The lane's transfers ------------------------------------------------------------------- */

void kvi_bounce_accept(struct link *link, const struct frame_bounce *offer)
{
	struct bounce *bounce = &link->bounce;

	if (!link->at_lane || !link->ops->expose || bounce->offer.bytes ||
	    offer->bytes < MIN_BOUNCE_BYTES || offer->bytes & (offer->bytes - 1)) {
		kvi_link_fail(link, -EPROTO, "it offered a bounce buffer of %u bytes that won't do",
			      offer->bytes);
		return;
	}
	if (!link->maps)
		bounce->draining = calloc(BOUNCE_UNITS, sizeof(*bounce->draining));
	if (link->maps || bounce->draining) /* or else frames will do */
		bounce->offer = *offer;
}

static void send_orders(struct link *link)
{
	struct bounce *bounce = &link->bounce;

	list_for_each(struct transfer, transfer, &bounce->unordered, node) {
		const struct frame_copy order = {transfer->span, transfer->room.offset,
						 (uint32_t)transfer->bytes};

		if (!send_frame(link, transfer->write ? FRAME_DRAIN : FRAME_FILL, &order,
				sizeof(order)))
			return;
		list_remove(&transfer->node);
		list_append(transfer->write ? &link->group->finished : &bounce->filling,
			    &transfer->node);
		if (transfer->write && !link->maps)
			bounce->draining[bounce->drains_ordered++ % BOUNCE_UNITS] = transfer->room;
	}
}

static void start_device(struct link *link, struct transfer *transfer)
{
	transfer->remote = link_bounce_buffer(link);
	/* The device adds the span's offset again. */
	transfer->remote.address += transfer->room.offset - transfer->span.offset;
	link->ops->start_direct(link, transfer);
}

static void hand_out_room(struct link *link)
{
	struct bounce *bounce = &link->bounce;

	list_for_each(struct transfer, transfer, &bounce->roomless, node) {
		if (!kvi_bounce_take(bounce, transfer->bytes, &transfer->room))
			return;
		list_remove(&transfer->node);
		if (transfer->write)
			start_device(link, transfer);
		else
			list_append(&bounce->unordered, &transfer->node);
	}
}

bool kvi_bounce_start(struct link *link, struct transfer *transfer)
{
	struct bounce *bounce = &link->bounce;

	if (transfer->room.bytes) {
		list_append(&bounce->unordered, &transfer->node);
		send_orders(link); /* now, so that a drained room can be used again in this turn */
		if (transfer->bytes >= PROMPT_BYTES)
			link->ops->flush(link);
		return true;
	}
	if (transfer->bytes < MIN_DEVICE_TRANSFER || transfer->bytes > bounce->offer.bytes ||
	    !link_has_registered(link, transfer->region))
		return false;
	list_append(&bounce->roomless, &transfer->node);
	return true;
}

void kvi_bounce_moved(struct link *link, struct transfer *transfer)
{
	if (!transfer->write)
		kvi_bounce_give(&link->bounce, transfer->room);
	list_append(transfer->write ? &link->bounce.unordered : &link->group->finished,
		    &transfer->node);
	if (transfer->write) /* the order follows straight behind the data */
		send_orders(link);
}

void kvi_bounce_confirmed(struct link *link, struct frame_copied copied)
{
	struct bounce *bounce = &link->bounce;

	for (; copied.drains && bounce->drains_confirmed < bounce->drains_ordered; copied.drains--)
		kvi_bounce_give(bounce,
				bounce->draining[bounce->drains_confirmed++ % BOUNCE_UNITS]);
	for (; copied.fills && !list_empty(&bounce->filling); copied.fills--) {
		struct transfer *transfer =
			container_of(list_shift(&bounce->filling), struct transfer, node);

		if (link->maps)
			list_append(&link->group->finished, &transfer->node);
		else
			start_device(link, transfer);
	}
	if (copied.fills || copied.drains)
		kvi_link_fail(link, -EPROTO, "it confirmed a copy that wasn't asked for");
	link_wake(link);
}

/* ---- Both ----------------------------------------------------------------------------------- */

void kvi_bounce_init(struct bounce *bounce)
{
	list_init(&bounce->roomless);
	list_init(&bounce->unordered);
	list_init(&bounce->filling);
}

void kvi_bounce_flush(struct link *link)
{
	confirm(link);
	hand_out_room(link);
	send_orders(link);
}

void kvi_bounce_close(struct bounce *bounce)
{
	free_region(bounce);
	free(bounce->draining);
}
