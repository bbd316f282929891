/*
 * Reads and writes of memory that the lane can't reach by itself, the same on every link. The lane
 * names a buffer by request and offset; the worker checks that, and its CPU moves the bytes.
 * Fetches are answered in order, so data needs no tag of its own. This is the way that always
 * works; bounce.h has the faster one.
 */
#include "link/driver.h"

static void send_later(struct link *link, struct transfer *transfer, enum frame_type type)
{
	transfer->header = (struct bulk_header){
		{type, (uint32_t)(sizeof(struct frame_span) + transfer->bytes)},
		transfer->span,
	};
	list_append(&link->stream.outgoing, &transfer->node);
}

void kvi_stream_start(struct link *link, struct transfer *transfer)
{
	if (transfer->write)
		send_later(link, transfer, FRAME_STORE);
	else
		list_append(&link->stream.unasked, &transfer->node);
}

void kvi_stream_ask(struct link *link)
{
	struct stream *stream = &link->stream;

	while (!list_empty(&stream->unasked) && stream->asked_count < FETCH_WINDOW) {
		struct transfer *transfer = list_first(&stream->unasked, struct transfer, node);
		const struct frame_fetch fetch = {transfer->span, transfer->bytes};
		char *room = kvi_link_frame(link, FRAME_FETCH, sizeof(fetch));

		if (!room)
			return;
		memcpy(room, &fetch, sizeof(fetch));
		list_append(&stream->asked, list_shift(&stream->unasked));
		stream->asked_count++;
	}
}

char *kvi_stream_locate(struct link *link, const struct frame_span *span, uint64_t bytes,
			bool store)
{
	char *start = NULL;

	if (bytes > MAX_STREAM_BYTES) {
		kvi_link_fail(link, -EPROTO,
			      "it tried to %s %" PRIu64 " bytes at once, and the limit is %d",
			      store ? "write" : "read", bytes, MAX_STREAM_BYTES);
		return NULL;
	}
	if (!link->at_lane && link->owner && link->handler->locate)
		start = link->handler->locate(link, span, bytes, store);
	if (!start)
		kvi_link_fail(link, -EPROTO, "it tried to %s memory that no request offers",
			      store ? "write" : "read");
	return start;
}

void kvi_stream_answer(struct link *link, const struct frame_fetch *fetch)
{
	struct stream *stream = &link->stream;
	char *start = kvi_stream_locate(link, &fetch->span, fetch->bytes, false);

	if (!start)
		return;
	if (stream->answers_queued - stream->answers_sent == FETCH_WINDOW) {
		kvi_link_fail(link, -EPROTO, "it has more than %d fetches open", FETCH_WINDOW);
		return;
	}

	struct transfer *answer = &stream->answers[stream->answers_queued++ % FETCH_WINDOW];

	*answer = (struct transfer){.local = start, .bytes = fetch->bytes, .span = fetch->span};
	send_later(link, answer, FRAME_DATA);
	link_wake(link);
}

char *kvi_stream_target(struct link *link, const struct bulk_header *header)
{
	if (header->frame.type == FRAME_STORE)
		return kvi_stream_locate(link, &header->span, bulk_payload(header), true);

	if (link->stream.asked_count) {
		struct transfer *oldest = list_first(&link->stream.asked, struct transfer, node);

		if (header->span.request == oldest->span.request &&
		    header->span.offset == oldest->span.offset + oldest->progress &&
		    range_fits(oldest->progress, bulk_payload(header), oldest->bytes))
			return oldest->local + oldest->progress;
	}
	kvi_link_fail(link, -EPROTO, "it sent data that wasn't asked for");
	return NULL;
}

void kvi_stream_landed(struct link *link, const struct bulk_header *header)
{
	struct stream *stream = &link->stream;

	if (header->frame.type == FRAME_STORE)
		return;

	struct transfer *oldest = list_first(&stream->asked, struct transfer, node);

	oldest->progress += bulk_payload(header);
	if (oldest->progress < oldest->bytes)
		return;
	list_append(&link->group->finished, list_shift(&stream->asked));
	stream->asked_count--;
	if (!list_empty(&stream->unasked))
		link_wake(link);
}

void kvi_stream_sent(struct link *link, struct transfer *transfer)
{
	list_remove(&transfer->node);
	if (link->at_lane)
		list_append(&link->group->finished, &transfer->node);
	else
		link->stream.answers_sent++;
}

void kvi_stream_copy_out(struct link *link)
{
	/* A record that waits for room goes first. */
	while (!link->starved && !list_empty(&link->stream.outgoing)) {
		struct transfer *transfer =
			list_first(&link->stream.outgoing, struct transfer, node);
		size_t bytes = min_u64(transfer->bytes - transfer->progress,
				       link->max_frame - sizeof(struct bulk_header));
		const struct frame_span span = {transfer->span.request,
						transfer->span.offset + transfer->progress};
		char *room =
			kvi_link_frame(link, transfer->header.frame.type, sizeof(span) + bytes);

		if (!room)
			return;
		memcpy(room, &span, sizeof(span));
		memcpy(room + sizeof(span), transfer->local + transfer->progress, bytes);
		transfer->progress += bytes;
		if (transfer->progress == transfer->bytes)
			kvi_stream_sent(link, transfer);
	}
}

bool kvi_link_is_sending(const struct link *link, uint64_t request)
{
	list_for_each(struct transfer, transfer, &link->stream.outgoing, node)
		if (transfer->span.request == request)
			return true;
	return false;
}
