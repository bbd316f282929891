/*
 * Frames on a TCP stream. The kernel's window is the credit.
 *
 * Records are gathered in a buffer, so that a batch is one system call. Bulk data is sent from the
 * transfer's memory and, unless it is short, received into its final place.
 */
#include <sys/socket.h>
#include <sys/uio.h>

#include "base/clock.h"
#include "link/tcp/info.h"
#include "wire/record.h"

enum {
	TRANSFERS_PER_SEND = 16,
	READS_PER_TURN = 8, /* then the other links have their turn */
	/* Long frames come in runs. Reading little of the next keeps it out of our buffer. */
	LOOKAHEAD_BYTES = 256,
	/* Reading up to the end of such a record spares moving the start of the next. */
	LONG_RECORD_BYTES = 48 * 1024,
};

struct tcp_link {
	struct link link;
	size_t capacity; /* of each buffer */

	char *out;
	size_t out_start, out_end;
	bool blocked;    /* until the socket is writable */
	bool wants_room; /* a reservation failed */

	char *in;
	size_t in_end;
	struct bulk_header bulk; /* the frame whose payload is arriving */
	char *bulk_target;
	size_t bulk_left;
	bool after_long_frame;
};

static struct tcp_link *tcp_of(struct link *link)
{
	return container_of(link, struct tcp_link, link);
}

static void fail_with_errno(struct tcp_link *tcp)
{
	int status = errno == EFAULT ? -EFAULT : -ECONNRESET;

	kvi_error_set_errno(errno == EFAULT ? "a request's buffer isn't valid memory"
					    : "the connection broke");
	kvi_link_fail(&tcp->link, status, "%s", kvl_error());
}

static void *tcp_reserve(struct link *link, size_t bytes)
{
	struct tcp_link *tcp = tcp_of(link);

	if (tcp->out_end + bytes > tcp->capacity) {
		tcp->wants_room = true;
		return NULL;
	}
	tcp->out_end += bytes;
	return tcp->out + tcp->out_end - bytes;
}

/* One sendmsg: a transfer that is half sent, then the records, then more transfers. */
struct departure {
	struct iovec parts[2 * TRANSFERS_PER_SEND + 1];
	size_t part_count;
	size_t bytes;
	struct transfer *items[TRANSFERS_PER_SEND + 1]; /* NULL stands for the records */
	size_t item_count;
};

static void add_part(struct departure *departure, void *start, size_t size, size_t sent)
{
	if (sent >= size)
		return;
	departure->parts[departure->part_count++] =
		(struct iovec){(char *)start + sent, size - sent};
	departure->bytes += size - sent;
}

static void add_records(struct tcp_link *tcp, struct departure *departure)
{
	add_part(departure, tcp->out, tcp->out_end, tcp->out_start);
	departure->items[departure->item_count++] = NULL;
}

static void gather(struct tcp_link *tcp, struct departure *departure)
{
	const size_t header = sizeof(struct bulk_header);
	bool records_added = false;

	departure->part_count = departure->item_count = departure->bytes = 0;
	list_for_each(struct transfer, transfer, &tcp->link.stream.outgoing, node) {
		if (!transfer->progress && !records_added) {
			add_records(tcp, departure);
			records_added = true;
		}
		add_part(departure, &transfer->header, header, transfer->progress);
		add_part(departure, transfer->local, transfer->bytes,
			 max_u64(transfer->progress, header) - header);
		departure->items[departure->item_count++] = transfer;
		if (departure->item_count == ARRAY_SIZE(departure->items))
			break;
	}
	if (!records_added)
		add_records(tcp, departure);
}

static void advance(struct tcp_link *tcp, const struct departure *departure, size_t sent)
{
	for (size_t i = 0; i < departure->item_count; i++) {
		struct transfer *transfer = departure->items[i];
		size_t *progress = transfer ? &transfer->progress : &tcp->out_start;
		size_t total = transfer ? sizeof(transfer->header) + transfer->bytes : tcp->out_end;
		size_t taken = min_u64(sent, total - *progress);

		*progress += taken;
		sent -= taken;
		if (*progress < total)
			return;
		if (transfer)
			kvi_stream_sent(&tcp->link, transfer);
		else
			tcp->out_start = tcp->out_end = 0;
	}
}

static void set_blocked(struct tcp_link *tcp, bool blocked)
{
	tcp->blocked = blocked;
	kvi_reactor_rewatch(&tcp->link.group->reactor, tcp->link.socket,
			    EPOLLIN | (blocked ? EPOLLOUT : 0), &tcp->link.socket_poller);
}

static void tcp_flush(struct link *link)
{
	struct tcp_link *tcp = tcp_of(link);
	struct departure departure;

	while (!tcp->blocked && (tcp->out_end || !list_empty(&link->stream.outgoing))) {
		gather(tcp, &departure);

		struct msghdr message = {.msg_iov = departure.parts,
					 .msg_iovlen = departure.part_count};
		ssize_t sent = sendmsg(link->socket, &message, MSG_NOSIGNAL);

		if (sent < 0 && errno != EAGAIN && errno != EINTR) {
			fail_with_errno(tcp);
			return;
		}
		if (sent > 0)
			advance(tcp, &departure, (size_t)sent);
		if (sent < (ssize_t)departure.bytes)
			set_blocked(tcp, true);
	}
	if (tcp->wants_room && !tcp->out_end) {
		tcp->wants_room = false;
		link_wake(link);
	}
}

/* What the socket doesn't take at once is copied. No transfer is on its way out. */
static bool tcp_send_long(struct link *link, const void *head, size_t head_bytes,
			  const void *payload, size_t bytes)
{
	struct tcp_link *tcp = tcp_of(link);
	char *room = tcp->blocked ? NULL : kvi_link_frame(link, FRAME_RECORD, head_bytes + bytes);

	if (!room) {
		tcp->wants_room = true;
		return false;
	}
	memcpy(room, head, head_bytes);

	size_t before = tcp->out_end - bytes - tcp->out_start;
	struct iovec parts[] = {{tcp->out + tcp->out_start, before}, {(void *)payload, bytes}};
	struct msghdr message = {.msg_iov = parts, .msg_iovlen = ARRAY_SIZE(parts)};
	ssize_t result = sendmsg(link->socket, &message, MSG_NOSIGNAL);

	if (result < 0 && errno != EAGAIN && errno != EINTR) {
		fail_with_errno(tcp);
		return false;
	}

	size_t sent = result < 0 ? 0 : (size_t)result, taken = max_u64(sent, before) - before;

	if (taken == bytes) {
		tcp->out_start = tcp->out_end = 0;
		return true;
	}
	memcpy(room + head_bytes + taken, (const char *)payload + taken, bytes - taken);
	tcp->out_start += sent;
	set_blocked(tcp, true);
	return true;
}

static bool tcp_is_backlogged(struct link *link)
{
	return tcp_of(link)->out_end;
}

static void take_bulk(struct tcp_link *tcp, size_t bytes)
{
	tcp->bulk_target += bytes;
	tcp->bulk_left -= bytes;
	if (!tcp->bulk_left)
		kvi_stream_landed(&tcp->link, &tcp->bulk);
}

/* Returns how many bytes the first frame took, or 0 if more must arrive. */
static size_t parse_frame(struct tcp_link *tcp, const char *data, size_t bytes)
{
	struct frame frame;

	if (bytes < sizeof(frame))
		return 0;
	memcpy(&frame, data, sizeof(frame));
	tcp->after_long_frame = frame_is_bulk(&frame) && frame.bytes >= LONG_PAYLOAD_BYTES;

	if (!frame_is_bulk(&frame) || frame.bytes < sizeof(struct frame_span)) {
		if (sizeof(frame) + frame.bytes > tcp->link.max_frame)
			kvi_link_fail(&tcp->link, -EPROTO, "it sent a frame of %u bytes",
				      frame.bytes);
		if (sizeof(frame) + frame.bytes > min_u64(bytes, tcp->link.max_frame))
			return 0;
		kvi_link_receive(&tcp->link, frame, data + sizeof(frame));
		return sizeof(frame) + frame.bytes;
	}

	if (bytes < sizeof(tcp->bulk))
		return 0;
	memcpy(&tcp->bulk, data, sizeof(tcp->bulk));
	tcp->bulk_target = kvi_stream_target(&tcp->link, &tcp->bulk);
	if (!tcp->bulk_target)
		return 0;
	tcp->bulk_left = bulk_payload(&tcp->bulk);

	size_t here = min_u64(tcp->bulk_left, bytes - sizeof(tcp->bulk));

	memcpy(tcp->bulk_target, data + sizeof(tcp->bulk), here);
	take_bulk(tcp, here);
	return sizeof(tcp->bulk) + here;
}

static void parse(struct tcp_link *tcp)
{
	size_t start = 0;

	for (size_t taken = 1; taken && !tcp->link.failure.status; start += taken)
		taken = parse_frame(tcp, tcp->in + start, tcp->in_end - start);
	tcp->in_end -= start;
	memmove(tcp->in, tcp->in + start, tcp->in_end);
}

/* Into our own buffer, which starts with a frame. */
static size_t bytes_to_read(const struct tcp_link *tcp)
{
	struct frame frame = {0};

	if (tcp->in_end >= sizeof(frame))
		memcpy(&frame, tcp->in, sizeof(frame));
	if (frame.type == FRAME_RECORD && frame.bytes >= LONG_RECORD_BYTES)
		return sizeof(frame) + frame.bytes - tcp->in_end + LOOKAHEAD_BYTES;
	return tcp->after_long_frame ? LOOKAHEAD_BYTES : tcp->capacity - tcp->in_end;
}

/* Returns whether to read again in this turn. */
static bool receive(struct tcp_link *tcp)
{
	struct iovec parts[] = {
		{tcp->bulk_target, tcp->bulk_left},
		{tcp->in + tcp->in_end, bytes_to_read(tcp)},
	};
	struct msghdr message = {.msg_iov = parts, .msg_iovlen = ARRAY_SIZE(parts)};
	ssize_t got = recvmsg(tcp->link.socket, &message, 0);

	if (got == 0)
		kvi_link_fail(&tcp->link, -ECONNRESET, "it closed the connection");
	else if (got < 0 && errno != EAGAIN && errno != EINTR)
		fail_with_errno(tcp);
	if (got <= 0)
		return false;

	size_t bulk = min_u64((size_t)got, tcp->bulk_left);

	if (bulk)
		take_bulk(tcp, bulk);
	tcp->in_end += (size_t)got - bulk;
	parse(tcp);
	/* After a buffer full of records, the other links may complete their rounds at once. */
	return (size_t)got == parts[0].iov_len + parts[1].iov_len && !tcp->link.failure.status &&
	       (size_t)got - bulk <= LOOKAHEAD_BYTES;
}

static void tcp_socket_ready(struct fd_poller *poller, uint32_t events)
{
	struct tcp_link *tcp = container_of(poller, struct tcp_link, link.socket_poller);

	if (events & EPOLLOUT) {
		set_blocked(tcp, false);
		link_wake(&tcp->link);
	}
	if (events & ~EPOLLOUT)
		for (unsigned reads = 0; reads < READS_PER_TURN && receive(tcp);)
			reads++;
}

static void tcp_destroy(struct link *link)
{
	struct tcp_link *tcp = tcp_of(link);

	link->group->socket_links--;
	free(tcp->in);
	free(tcp->out);
	free(tcp);
}

static void tcp_check_path(struct link *link)
{
	uint64_t limit = link->group->peer_timeout * 3 / 2; /* as long as keepalive takes */

	if (kvi_socket_is_unanswered(link->socket, limit))
		kvi_link_fail(
			link, -ECONNRESET,
			"nothing was acknowledged for %g s: the network drops the link's packets",
			in_seconds(limit));
}

static int tcp_connect(const struct link_terms *terms, const struct link_welcome *welcome,
		       const int fds[MAX_PASSED_FDS], struct link **link)
{
	struct tcp_link *tcp = calloc(1, sizeof(*tcp));

	(void)welcome;
	(void)fds;
	if (!tcp)
		return kvi_fail_memory("a link");
	kvi_link_init(&tcp->link, terms);
	*link = &tcp->link;
	terms->group->socket_links++;
	tcp->capacity = terms->ring_bytes;
	tcp->in = malloc(tcp->capacity);
	tcp->out = malloc(tcp->capacity);
	return tcp->in && tcp->out ? 0 : kvi_fail_memory("a link's buffers");
}

static int tcp_accept(const struct link_terms *terms, struct link_welcome *welcome,
		      int fds[MAX_PASSED_FDS], struct link **link)
{
	return tcp_connect(terms, welcome, fds, link);
}

const struct link_ops kvi_tcp_ops = {
	.transport = TRANSPORT_TCP,
	/* A fetch costs a round trip through two kernels, so much is worth carrying inline. */
	.inline_bytes = MAX_INLINE_BYTES,
	.peer_ring_bytes = 2 * MiB,
	.accept = tcp_accept,
	.connect = tcp_connect,
	.reserve = tcp_reserve,
	.flush = tcp_flush,
	.socket_ready = tcp_socket_ready,
	.destroy = tcp_destroy,
	.send_long = tcp_send_long,
	.is_backlogged = tcp_is_backlogged,
	.check_path = tcp_check_path,
	.get_info = kvi_tcp_get_info,
};
