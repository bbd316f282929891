#include "net/channel.h"

#include "base/array.h"
#include "base/error.h"
#include "net/socket.h"

void kvi_channel_init(struct channel *channel, int fd)
{
	*channel = (struct channel){.fd = fd};
}

void kvi_channel_close(struct channel *channel)
{
	kvi_socket_close(channel->fd);
	free(channel->out);
	kvi_channel_init(channel, -1);
}

void kvi_channel_flush(struct channel *channel)
{
	while (channel_backlogged(channel)) {
		ssize_t sent = send(channel->fd, channel->out + channel->out_start,
				    channel->out_end - channel->out_start, MSG_NOSIGNAL);

		if (sent < 0 && errno == EAGAIN)
			return;
		if (sent < 0 && errno != EINTR)
			break;
		channel->out_start += sent > 0 ? (size_t)sent : 0;
	}
	channel->out_start = channel->out_end = 0;
}

void kvi_channel_send(struct channel *channel, const struct control_message *message)
{
	char encoded[CONTROL_MAX_BYTES];

	if (channel->fd < 0)
		return;

	/* Only a backlog takes memory, so a node that has run out can still say so. */
	size_t bytes = kvi_control_encode(message, encoded);
	ssize_t sent =
		channel_backlogged(channel) ? 0 : send(channel->fd, encoded, bytes, MSG_NOSIGNAL);
	size_t left = bytes - (sent > 0 ? (size_t)sent : 0);

	if (!left)
		return;
	if (channel->out_start > channel->out_capacity / 2) { /* a backlog that never empties */
		channel->out_end -= channel->out_start;
		memmove(channel->out, channel->out + channel->out_start, channel->out_end);
		channel->out_start = 0;
	}
	if (!array_reserve(channel->out, channel->out_capacity, channel->out_end + left)) {
		shutdown(channel->fd, SHUT_RDWR); /* a lost message would be a hang */
		return;
	}
	memcpy(channel->out + channel->out_end, encoded + bytes - left, left);
	channel->out_end += left;
	kvi_channel_flush(channel);
}

int kvi_channel_receive(struct channel *channel, struct control_message *message)
{
	for (;;) {
		size_t held = channel->in_end - channel->in_start;
		int used = kvi_control_decode(channel->in + channel->in_start, held, message);

		if (used < 0)
			return used;
		if (used) {
			channel->in_start += (size_t)used;
			return 1;
		}
		memmove(channel->in, channel->in + channel->in_start, held);
		channel->in_start = 0;
		channel->in_end = held;

		ssize_t got = recv(channel->fd, channel->in + held, sizeof(channel->in) - held, 0);

		if (got < 0 && (errno == EAGAIN || errno == EINTR))
			return 0;
		if (got <= 0)
			return kvi_fail(-ECONNRESET, "it closed the connection");
		channel->in_end += (size_t)got;
	}
}
