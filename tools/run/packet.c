#include "packet.h"

#include <fcntl.h>

enum {
	HEADER_BYTES = offsetof(struct packet, data),
	/* More than the kernel allows a command's arguments and variables. */
	DATA_MAX = 16 * MiB,
	READ_BYTES = 64 * KiB,
};

static bool make_room(struct queue *queue, size_t length)
{
	/* Only once half is spent, so that a long queue isn't moved for each addition. */
	if (queue->start && queue->start >= queue_length(queue)) {
		memmove(queue->bytes, queue->bytes + queue->start, queue_length(queue));
		queue->end -= queue->start;
		queue->start = 0;
	}
	return array_reserve(queue->bytes, queue->capacity, queue->end + length);
}

bool queue_add(struct queue *queue, const void *bytes, size_t length)
{
	if (!length)
		return true;
	if (!make_room(queue, length))
		return false;
	memcpy(queue->bytes + queue->end, bytes, length);
	queue->end += length;
	return true;
}

bool queue_add_packet(struct queue *queue, const struct packet *packet)
{
	return make_room(queue, HEADER_BYTES + packet->length) &&
	       queue_add(queue, packet, HEADER_BYTES) &&
	       queue_add(queue, packet->data, packet->length);
}

int queue_take_packet(struct queue *queue, struct packet *packet)
{
	if (queue_length(queue) < HEADER_BYTES)
		return 0;
	memcpy(packet, queue->bytes + queue->start, HEADER_BYTES);
	if (packet->type < 0 || packet->type > NEWS_DONE || packet->length > DATA_MAX)
		return -EPROTO;
	if (queue_length(queue) - HEADER_BYTES < packet->length)
		return 0;
	packet->data = queue->bytes + queue->start + HEADER_BYTES;
	queue->start += HEADER_BYTES + packet->length;
	return 1;
}

ssize_t queue_write(struct queue *queue, int fd, size_t most)
{
	size_t length = min_u64(queue_length(queue), most);
	ssize_t written = length ? write(fd, queue->bytes + queue->start, length) : 0;

	if (written < 0 && (errno == EAGAIN || errno == EINTR))
		return 0;
	queue->start = written < 0 ? queue->end : queue->start + written;
	return written;
}

void queue_free(struct queue *queue)
{
	free(queue->bytes);
	*queue = (struct queue){0};
}

int packet_strings(const struct packet *packet, size_t least, struct words *strings)
{
	if (packet->length && packet->data[packet->length - 1])
		return kvi_fail(-EPROTO, "a message's text has no end");
	for (size_t at = 0; at < packet->length; at += strlen(packet->data + at) + 1)
		words_add(strings, "%s", packet->data + at);
	if (words_check(strings))
		return -ENOMEM;
	return strings->count < least ? kvi_fail(-EPROTO, "a message is too short") : 0;
}

void conduit_init(struct conduit *conduit, int read_fd, int write_fd)
{
	*conduit = (struct conduit){.read_fd = read_fd, .write_fd = write_fd, .credit = SIZE_MAX};
	fcntl(read_fd, F_SETFL, O_NONBLOCK);
	fcntl(write_fd, F_SETFL, O_NONBLOCK);
}

int conduit_open(struct conduit *conduit, int far[2])
{
	int out[2] = {-1, -1}, in[2] = {-1, -1};
	int status = pipe2(out, O_CLOEXEC) || pipe2(in, O_CLOEXEC)
			     ? kvi_fail_errno("can't make a pipe")
			     : 0;

	conduit_init(conduit, in[0], out[1]);
	far[0] = out[0];
	far[1] = in[1];
	return status;
}

void conduit_send(struct conduit *conduit, const struct packet *packet)
{
	if (conduit->write_fd >= 0 && !queue_add_packet(&conduit->unsent, packet))
		conduit->out_of_memory = true;
}

void conduit_send_strings(struct conduit *conduit, const struct packet *packet,
			  struct words *strings)
{
	struct queue data = {0};
	bool whole = !strings->incomplete;

	for (size_t i = 0; i < strings->count && whole; i++)
		whole = queue_add(&data, strings->items[i], strlen(strings->items[i]) + 1);
	if (whole)
		conduit_send(conduit, PACKET(packet->type, packet->process, packet->value,
					     queue_length(&data), data.bytes));
	else
		conduit->out_of_memory = true;
	queue_free(&data);
	words_free(strings);
}

void conduit_flush(struct conduit *conduit)
{
	ssize_t written = queue_write(&conduit->unsent, conduit->write_fd, conduit->credit);

	if (written < 0)
		close_fd(&conduit->write_fd);
	else
		conduit->credit -= written;
}

int conduit_blocked_fd(const struct conduit *conduit)
{
	return queue_length(&conduit->unsent) && conduit->credit ? conduit->write_fd : -1;
}

size_t conduit_receive(struct conduit *conduit)
{
	struct queue *queue = &conduit->received;

	if (conduit->read_fd < 0)
		return 0;
	if (!make_room(queue, READ_BYTES)) {
		conduit->out_of_memory = true;
		return 0;
	}
	ssize_t length = read(conduit->read_fd, queue->bytes + queue->end, READ_BYTES);
	if (length > 0) {
		queue->end += length;
		conduit->silent_beats = 0;
	} else if (length == 0 || (errno != EAGAIN && errno != EINTR)) {
		close_fd(&conduit->read_fd);
	}
	return length > 0 ? length : 0;
}

void conduit_close(struct conduit *conduit)
{
	close_fd(&conduit->read_fd);
	close_fd(&conduit->write_fd);
	queue_free(&conduit->received);
	queue_free(&conduit->unsent);
}
