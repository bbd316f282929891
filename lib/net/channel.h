/* Control messages over a socket. Nothing here blocks: what the socket won't take is kept. */
#pragma once

#include "wire/control.h"

struct channel {
	int fd; /* -1 when closed */
	char *out;
	size_t out_start, out_end, out_capacity;
	size_t in_start, in_end;
	char in[2 * CONTROL_MAX_BYTES];
};

void kvi_channel_init(struct channel *channel, int fd);
void kvi_channel_close(struct channel *channel);

/*
 * A connection that breaks, or that can't be queued for, shows up in kvi_channel_receive, and
 * only after the messages that came before: the last of those usually says why.
 */
void kvi_channel_send(struct channel *channel, const struct control_message *message);
void kvi_channel_flush(struct channel *channel);

static inline bool channel_backlogged(const struct channel *channel)
{
	return channel->out_start < channel->out_end;
}

/* Whether a whole message has been read already, so that the socket may stay quiet. */
static inline bool channel_has_input(const struct channel *channel)
{
	size_t held = channel->in_end - channel->in_start;
	struct control_header header;

	if (held < sizeof(header))
		return false;
	memcpy(&header, channel->in + channel->in_start, sizeof(header));
	return held - sizeof(header) >= header.bytes;
}

/* 1 with a message, 0 with none yet, -ECONNRESET at the end, or -EPROTO. */
int kvi_channel_receive(struct channel *channel, struct control_message *message);
