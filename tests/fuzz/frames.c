#include "frames.h"

#include <sys/socket.h>
#include <unistd.h>

#include "link/ring.h"

extern const struct link_ops kvi_tcp_ops;

enum { REQUEST = 7, BUFFER_BYTES = 64, MOST_PIECES = 16 };

/* All that the frames have brought about. */
struct effects {
	uint64_t records; /* a hash of them */
	unsigned failures, finished;
	char buffer[BUFFER_BYTES];
};

/* One end of a tcp link, with one request: a lane is fetching its buffer, or a worker offers it. */
struct end {
	struct poll_group group;
	struct link *link;
	int peer;
	struct transfer fetch;
	char *buffer;         /* on the heap, so that ASan sees an overrun */
	struct region bounce; /* a worker's, likewise */
	struct effects effects;
};

static void on_record(struct link *link, const void *data, size_t bytes)
{
	struct effects *effects = &((struct end *)link->owner)->effects;

	require(!link->failure.status && bytes < MIN_RING_BYTES);
	effects->records = effects->records * 31 + bytes + 1;
	for (size_t i = 0; i < bytes; i++)
		effects->records = effects->records * 31 + ((const uint8_t *)data)[i];
}

static void on_failed(struct link *link)
{
	require(link->failure.status == -EPROTO && link->failure.message[0]);
	require(++((struct end *)link->owner)->effects.failures == 1);
}

static char *locate(struct link *link, const struct frame_span *span, size_t bytes, bool store)
{
	(void)store;
	require(!link->at_lane && bytes <= MAX_STREAM_BYTES);
	if (span->request != REQUEST || !range_fits(span->offset, bytes, BUFFER_BYTES))
		return NULL;
	return ((struct end *)link->owner)->buffer + span->offset;
}

static void open_end(struct end *end, bool at_lane)
{
	static const struct link_handler handler = {on_record, NULL, on_failed, locate};
	int sockets[2];

	*end = (struct end){.group.handler = &handler, .buffer = allocate(BUFFER_BYTES)};
	require(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets));
	require(!fails(kvi_poll_group_open(&end->group)));

	const struct link_terms terms = {&kvi_tcp_ops, &end->group, sockets[0], at_lane,
					 .ring_bytes = MIN_RING_BYTES};

	require(!fails(kvi_tcp_ops.connect(&terms, NULL, NULL, &end->link)));
	end->peer = sockets[1];
	end->link->owner = end;
	if (!at_lane) {
		end->link->stream.answers = allocate(FETCH_WINDOW * sizeof(struct transfer));
		end->bounce.base = allocate(BUFFER_BYTES);
		end->link->bounce.region = &end->bounce;
		end->link->bounce.offer.bytes = BUFFER_BYTES;
		return;
	}
	end->fetch = (struct transfer){
		.local = end->buffer, .bytes = BUFFER_BYTES, .span = {REQUEST, 0}};
	kvi_link_start(end->link, &end->fetch);
	kvi_stream_ask(end->link);
}

static struct effects close_end(struct end *end)
{
	end->effects.finished = !list_empty(&end->group.finished);
	require(end->fetch.progress <= end->fetch.bytes);
	require(end->effects.finished == (end->fetch.progress == BUFFER_BYTES));
	memcpy(end->effects.buffer, end->buffer, BUFFER_BYTES);
	end->link->bounce.region = NULL;
	free(end->bounce.base);
	kvi_link_close(end->link);
	kvi_poll_group_close(&end->group);
	close(end->peer);
	free(end->buffer);
	return end->effects;
}

void fuzz_ring(struct bytes input)
{
	struct ring ring = {.base = allocate(MIN_RING_BYTES), .size = MIN_RING_BYTES};
	struct end end;

	open_end(&end, take_byte(&input) & 1);
	ring.position = 2 * MIN_RING_BYTES - take_byte(&input) * FRAME_ALIGNMENT;
	input.size = min_u64(input.size, ring.size);
	for (size_t i = 0; i < input.size; i++)
		ring.base[ring_offset(&ring, ring.position + i)] = input.data[i];

	uint64_t written = ring.position + input.size;

	while (ring.position < written && !end.link->failure.status) {
		uint64_t before = ring.position;

		ring_deliver(&ring, end.link, written);
		require(ring.position > before || end.link->failure.status);
		require(ring.position % FRAME_ALIGNMENT == 0);
		require(ring.position <= written || ring_offset(&ring, ring.position) == 0);
	}
	close_end(&end);
	free(ring.base);
}

static struct effects receive_in_pieces(struct bytes input, bool at_lane, size_t piece_bytes)
{
	struct end end;

	open_end(&end, at_lane);
	require(!fails(kvi_reactor_watch(&end.group.reactor, end.link->socket, EPOLLIN,
					 &end.link->socket_poller)));
	for (unsigned i = 0; input.size && !end.link->failure.status; i++) {
		struct bytes piece = take_bytes(&input, i < MOST_PIECES ? piece_bytes : input.size);

		require(write(end.peer, piece.data, piece.size) == (ssize_t)piece.size);
		while (kvi_poll_group_poll(&end.group))
			;
	}
	return close_end(&end);
}

/* How the network cuts a stream must make no difference. */
void fuzz_stream(struct bytes input)
{
	bool at_lane = take_byte(&input) & 1;
	size_t piece_bytes = 1 + take_byte(&input);
	struct effects whole = receive_in_pieces(input, at_lane, input.size);
	struct effects cut = receive_in_pieces(input, at_lane, piece_bytes);

	require(!memcmp(&whole, &cut, sizeof(whole)));
}

struct bytes frames_seed(bool at_lane)
{
	const struct {
		struct frame probe, record;
		char record_body[8];
		struct bulk_header bulk;
		char payload[BUFFER_BYTES];
		struct frame fetch;
		struct frame_fetch fetch_body;
		struct frame fill;
		struct frame_copy fill_body;
		struct frame wrap;
	} frames = {
		.probe = {FRAME_PROBE, 0},
		.record = {FRAME_RECORD, sizeof(frames.record_body)},
		.bulk = {{at_lane ? FRAME_DATA : FRAME_STORE,
			  sizeof(struct frame_span) + BUFFER_BYTES},
			 {REQUEST, 0}},
		.payload = "payload",
		.fetch = {FRAME_FETCH, sizeof(struct frame_fetch)},
		.fetch_body = {{REQUEST, 8}, 16},
		.fill = {FRAME_FILL, sizeof(struct frame_copy)},
		.fill_body = {{REQUEST, 8}, 32, 16},
		.wrap = {FRAME_WRAP, 0},
	};
	static char seed[2 + sizeof(frames)];

	seed[0] = at_lane;
	seed[1] = sizeof(frames) / FRAME_ALIGNMENT;
	memcpy(seed + 2, &frames, sizeof(frames));
	return (struct bytes){seed, sizeof(seed)};
}
