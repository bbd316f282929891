#include <stdarg.h>
#include <stdio.h>

#include "link/driver.h"

/* Enough for a frame's header and any record's. */
enum { RECORD_OVERHEAD = 128 };

void kvi_link_init(struct link *link, const struct link_terms *terms)
{
	const struct link_ops *ops = terms->ops;

	link->ops = ops;
	link->group = terms->group;
	link->handler = terms->group->handler;
	link->socket = terms->socket;
	link->socket_poller.ready = ops->socket_ready;
	link->at_lane = terms->at_lane;
	link->transport = ops->transport;
	link->maps = ops->map;
	link->mr_index = -1;
	/* So that a frame fits whatever credit is held back, and whatever a wrap wastes. */
	link->max_frame = terms->ring_bytes / 4;
	link->inline_max = min_u64(ops->inline_bytes, link->max_frame - RECORD_OVERHEAD);
	list_init(&link->dirty_node);
	list_init(&link->stream.unasked);
	list_init(&link->stream.asked);
	list_init(&link->stream.outgoing);
	kvi_bounce_init(&link->bounce);
}

static void set_backlogged(struct link *link, bool backlogged)
{
	link->group->backlogged_links += (unsigned)backlogged - link->backlogged;
	link->backlogged = backlogged;
}

void kvi_link_close(struct link *link)
{
	if (!link)
		return;

	int socket = link->socket;
	struct bounce bounce = link->bounce;

	if (link->ops->halt)
		link->ops->halt(link);
	kvi_reactor_unwatch(&link->group->reactor, socket, &link->socket_poller);
	list_remove(&link->dirty_node);
	set_backlogged(link, false);
	free(link->stream.answers);
	link->ops->destroy(link);
	kvi_bounce_close(&bounce);
	kvi_socket_close(socket);
}

void kvi_link_fail(struct link *link, int status, const char *format, ...)
{
	va_list args;

	if (link->failure.status)
		return;
	link->failure.status = status;
	va_start(args, format);
	vsnprintf(link->failure.message, sizeof(link->failure.message), format, args);
	va_end(args);
	if (link->ops->halt)
		link->ops->halt(link);
	set_backlogged(link, false);
	kvi_reactor_unwatch(&link->group->reactor, link->socket, &link->socket_poller);
	if (link->owner)
		link->handler->failed(link);
}

void kvi_link_check_path(struct link *link)
{
	if (link->ops->check_path)
		link->ops->check_path(link);
}

void kvi_link_info_add(struct link_info *info, const char *counter, uint64_t value, bool is_retry)
{
	struct kvl_device_counter *added = &info->counters[info->counter_count++];

	kvi_text_copy(added->name, sizeof(added->name), counter);
	added->value = value;
	added->is_retry = is_retry;
}

void kvi_link_get_info(struct link *link, const char *host, struct link_info *info)
{
	*info = (struct link_info){0};
	kvi_text_copy(info->host, sizeof(info->host), host);
	if (link && !link->failure.status && link->ops->get_info)
		link->ops->get_info(link, info);
}

char *kvi_link_frame(struct link *link, enum frame_type type, size_t bytes)
{
	const struct frame frame = {type, (uint32_t)bytes};
	char *room = link->failure.status ? NULL : link->ops->reserve(link, sizeof(frame) + bytes);

	if (!room)
		return NULL;
	memcpy(room, &frame, sizeof(frame));
	return room + sizeof(frame);
}

void *kvi_link_reserve(struct link *link, size_t bytes)
{
	char *room = kvi_link_frame(link, FRAME_RECORD, bytes);

	if (room)
		link_wake(link);
	else
		link->starved = true;
	return room;
}

bool kvi_link_send(struct link *link, const void *head, size_t head_bytes, const void *payload,
		   size_t bytes)
{
	/* A transfer may be half sent, and only a flush knows to finish that first. */
	if (bytes >= LONG_PAYLOAD_BYTES && link->ops->send_long &&
	    list_empty(&link->stream.outgoing)) {
		if (link->failure.status ||
		    !link->ops->send_long(link, head, head_bytes, payload, bytes)) {
			link->starved = true;
			return false;
		}
		link_wake(link);
		return true;
	}

	char *room = kvi_link_reserve(link, head_bytes + bytes);

	if (!room)
		return false;
	memcpy(room, head, head_bytes);
	if (bytes)
		memcpy(room + head_bytes, payload, bytes);
	return true;
}

static void send_probe(struct link *link)
{
	size_t padding = min_u64(link->max_frame - sizeof(struct frame), link->ops->probe_bytes);
	char *room = kvi_link_frame(link, FRAME_PROBE, padding);

	if (!room)
		return;
	memset(room, 0, padding);
	link->probe_due = false;
}

void kvi_link_flush(struct link *link)
{
	if (link->starved && !link->failure.status) {
		link->starved = false;
		link->handler->writable(link);
	}
	if (link->failure.status)
		return;
	if (link->probe_due)
		send_probe(link);
	kvi_stream_ask(link);
	if (link->bounce.offer.bytes)
		kvi_bounce_flush(link);
	list_remove(&link->dirty_node);
	link->ops->flush(link);
	if (link->ops->is_backlogged)
		set_backlogged(link, !link->failure.status && link->ops->is_backlogged(link));
}

static void receive_bulk(struct link *link, struct frame frame, const char *body)
{
	struct bulk_header header = {.frame = frame};

	memcpy(&header.span, body, sizeof(header.span));

	char *target = kvi_stream_target(link, &header);

	if (!target)
		return;
	memcpy(target, body + sizeof(header.span), bulk_payload(&header));
	kvi_stream_landed(link, &header);
}

/* Not inline, so that a record pays nothing for it. */
static NOINLINE void receive_own_frame(struct link *link, struct frame frame, const char *body)
{
	union {
		struct frame_fetch fetch;
		struct frame_bounce bounce;
		struct frame_copy copy;
		struct frame_copied copied;
	} own;

	memcpy(&own, body, min_u64(frame.bytes, sizeof(own)));
	if (frame_is_bulk(&frame) && frame.bytes >= sizeof(struct frame_span)) {
		receive_bulk(link, frame, body);
	} else if (frame.type == FRAME_FETCH && frame.bytes == sizeof(own.fetch)) {
		kvi_stream_answer(link, &own.fetch);
	} else if (frame.type == FRAME_BOUNCE && frame.bytes == sizeof(own.bounce)) {
		kvi_bounce_accept(link, &own.bounce);
	} else if ((frame.type == FRAME_FILL || frame.type == FRAME_DRAIN) &&
		   frame.bytes == sizeof(own.copy)) {
		kvi_bounce_copy(link, &own.copy, frame.type == FRAME_DRAIN);
	} else if (frame.type == FRAME_COPIED && frame.bytes == sizeof(own.copied)) {
		kvi_bounce_confirmed(link, own.copied);
	} else if (frame.type == FRAME_PROBE && !link->proven) {
		link->proven = true;
		if (link->mr_index >= 0)
			kvi_poll_group_catch_up(link->group,
						link->group->registry.nics[link->mr_index]);
		link->probe_due = link->at_lane;
		link_wake(link);
	} else {
		kvi_link_fail(link, -EPROTO, "it sent a frame of type %u and %u bytes", frame.type,
			      frame.bytes);
	}
}

void kvi_link_receive(struct link *link, struct frame frame, const char *body)
{
	if (frame.type == FRAME_RECORD && link->owner)
		link->handler->record(link, body, frame.bytes);
	else
		receive_own_frame(link, frame, body);
}

bool kvi_link_expose(struct link *link, const struct region *region, const void *buffer, bool write,
		     struct remote_buffer *remote)
{
	return link->ops->expose && link->ops->expose(link, region, buffer, write, remote);
}

void kvi_link_withdraw(struct link *link, const struct region *region)
{
	if (link->ops->withdraw)
		link->ops->withdraw(link, region);
}

char *kvi_link_map_afresh(struct link *link, struct remote_buffer remote, uint64_t offset,
			  size_t bytes)
{
	char *start = NULL;

	if (!__builtin_add_overflow(remote.address, offset, &remote.address))
		start = link->ops->map(link, remote, bytes);
	if (!start)
		kvi_link_fail(link, -EPROTO, "it named memory that it hasn't shared");
	return start;
}

struct held_region *kvi_link_hold(struct link *link, uint32_t rkey)
{
	struct held_region *held = link->ops->find_mapped(link, rkey);

	if (held)
		held->holders++;
	return held;
}

void kvi_link_release(struct held_region *held)
{
	if (!held || --held->holders)
		return;
	kvi_region_unmap(&held->region);
	free(held);
}

void kvi_link_start(struct link *link, struct transfer *transfer)
{
	transfer->link = link;
	transfer->progress = 0;
	transfer->unacknowledged = false;
	list_init(&transfer->node);
	if (transfer->direct && (!transfer->local || link_has_registered(link, transfer->region)))
		link->ops->start_direct(link, transfer);
	else if (!kvi_bounce_start(link, transfer))
		kvi_stream_start(link, transfer);
	link_wake(link);
}
