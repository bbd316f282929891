/*
 * Times GET and SET of random keys on a Redis at 127.0.0.1, one at a time and in pipelined batches.
 * compare builds it with cc.
 *
 * Usage: redis_client PORT KEYS SIZE BATCH MILLISECONDS blocking|polling
 *
 * It does less than any client library could: the requests lie ready in one buffer, and the values
 * stay where the socket put them. A value begins with its key's number, which every GET checks. All
 * its bytes are checked after the timed rounds. It prints what kvlane-bench objects prints, as far
 * as the comparison reads it.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "timing.h"

enum { KEY_DIGITS = 16, MAX_HEAD = 96, MIN_ROUNDS = 5, MAX_BATCH = 1024, MAX_SIZE = 1 << 20 };

#define KEY_TEMPLATE "$22\r\nbench/0000000000000000\r\n"
#define KEY_OFFSET strlen("*2\r\n$3\r\nGET\r\n$22\r\nbench/")

/* A batch of messages of one length, end to end. */
struct messages {
	char *bytes;
	size_t each, value_offset;
};

static struct {
	int socket, receive_flags;
	size_t keys, size;
	size_t chosen[MAX_BATCH];
	struct messages gets, sets, values, oks;
	char *received;
} client;

static _Noreturn void fail(const char *reason)
{
	fprintf(stderr, "redis_client: %s\n", reason);
	exit(EXIT_FAILURE);
}

static char *allocate(size_t bytes)
{
	char *memory = calloc(1, bytes);

	if (!memory)
		fail("out of memory");
	return memory;
}

static struct messages repeat(const char *start, bool has_value, size_t count)
{
	char head[MAX_HEAD];
	size_t head_bytes =
		snprintf(head, sizeof(head), has_value ? "%s$%zu\r\n" : "%s", start, client.size);
	size_t each = head_bytes + (has_value ? client.size + 2 : 0);
	const struct messages messages = {allocate(each * count), each, head_bytes};

	for (char *at = messages.bytes; count--; at += each) {
		memcpy(at, head, head_bytes);
		at[each - 2] = '\r';
		at[each - 1] = '\n';
	}
	return messages;
}

static char *value_in(const struct messages *messages, size_t index)
{
	return messages->bytes + index * messages->each + messages->value_offset;
}

static void renew_values(size_t batch)
{
	for (size_t i = 0; i < batch; i++) {
		for (size_t at = 0; at < client.size; at++)
			value_in(&client.sets, i)[at] = (char)random();
		memcpy(value_in(&client.values, i), value_in(&client.sets, i), client.size);
	}
}

/* As in kvlane-bench, no key comes twice in a batch. */
static void choose_at_random(size_t batch)
{
	size_t choices = client.keys > batch ? client.keys / batch : 1;

	for (size_t i = 0; i < batch; i++)
		client.chosen[i] = random() % choices * batch + i;
}

/* Checks the start of each reply as it comes, or an error in its place would be a wait for ever. */
static void receive(const struct messages *replies, size_t batch)
{
	for (size_t done = 0, checked = 0, all = batch * replies->each; done < all;) {
		ssize_t got = recv(client.socket, client.received + done, all - done,
				   client.receive_flags);

		if (!got || (got < 0 && errno != EAGAIN))
			fail("Redis closed the connection");
		done += got < 0 ? 0 : got;
		for (; checked + 2 <= done; checked += replies->each)
			if (memcmp(client.received + checked, replies->bytes, 2) != 0)
				fail("Redis gave an error, or no value");
	}
}

/* A SET or a GET of each chosen key. */
static void exchange(bool sets, size_t batch)
{
	const struct messages *requests = sets ? &client.sets : &client.gets;
	const struct messages *replies = sets ? &client.oks : &client.values;

	for (size_t i = 0; i < batch; i++) {
		char *key = requests->bytes + i * requests->each + KEY_OFFSET;

		for (int digit = 0; digit < KEY_DIGITS; digit++)
			key[digit] = "0123456789abcdef"[client.chosen[i] >> 4 * digit & 15];
		if (sets)
			memcpy(value_in(requests, i), &client.chosen[i], sizeof(size_t));
	}
	if (send(client.socket, requests->bytes, batch * requests->each, MSG_NOSIGNAL) !=
	    (ssize_t)(batch * requests->each))
		fail("Redis didn't take a request");
	receive(replies, batch);
	for (size_t i = 0; i < batch && !sets; i++)
		if (memcmp(client.received + i * replies->each + replies->value_offset,
			   &client.chosen[i], sizeof(size_t)) != 0)
			fail("a GET gave another key's value");
}

static void fill(void)
{
	for (size_t key = client.keys; key--;) {
		client.chosen[0] = key;
		exchange(true, 1);
	}
}

static void check_every_byte(size_t batch)
{
	renew_values(batch);
	choose_at_random(batch);
	exchange(true, batch);
	exchange(false, batch);
	for (size_t i = 0; i < batch; i++)
		memcpy(value_in(&client.values, i), &client.chosen[i], sizeof(size_t));
	if (memcmp(client.received, client.values.bytes, batch * client.values.each) != 0)
		fail("a GET gave wrong data");
}

/* The mean, in microseconds. */
static double time_op(bool sets, size_t batch, double seconds)
{
	double start = now(), elapsed = 0;
	size_t rounds = 0;

	for (; rounds < MIN_ROUNDS || elapsed < seconds; rounds++) {
		choose_at_random(batch);
		exchange(sets, batch);
		elapsed = now() - start;
	}
	return elapsed * 1e6 / (double)(rounds * batch);
}

static void measure(bool sets, size_t batch, double seconds)
{
	time_op(sets, batch, seconds / 5);

	double op_us = time_op(sets, batch, seconds);

	check_every_byte(batch);
	printf("{\"op\": \"%s\", \"size\": %zu, \"batch\": %zu, \"op_us\": %.4f}\n",
	       sets ? "put" : "get", client.size, batch, op_us);
}

static void connect_to(size_t port)
{
	const struct sockaddr_in address = {.sin_family = AF_INET,
					    .sin_port = htons(port),
					    .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};

	client.socket = socket(AF_INET, SOCK_STREAM, 0);
	if (client.socket < 0 ||
	    setsockopt(client.socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) ||
	    connect(client.socket, (const struct sockaddr *)&address, sizeof(address)))
		fail("can't connect to Redis");
}

static size_t number_of(const char *text, size_t low, size_t high)
{
	size_t number = strtoul(text, NULL, 10);

	if (number < low || number > high)
		fail("a number is out of range");
	return number;
}

int main(int argc, char **argv)
{
	if (argc != 7)
		fail("usage: redis_client PORT KEYS SIZE BATCH MILLISECONDS blocking|polling");

	size_t batch = number_of(argv[4], 1, MAX_BATCH);
	double seconds = (double)number_of(argv[5], 1, INT32_MAX) / 1000;

	client.keys = number_of(argv[2], batch, INT32_MAX);
	client.size = number_of(argv[3], sizeof(size_t), MAX_SIZE);
	client.receive_flags = strcmp(argv[6], "polling") ? 0 : MSG_DONTWAIT;
	client.gets = repeat("*2\r\n$3\r\nGET\r\n" KEY_TEMPLATE, false, batch);
	client.sets = repeat("*3\r\n$3\r\nSET\r\n" KEY_TEMPLATE, true, batch);
	client.values = repeat("", true, batch);
	client.oks = repeat("+OK\r\n", false, batch);
	client.received = allocate(batch * client.values.each);
	connect_to(number_of(argv[1], 1, UINT16_MAX));

	renew_values(batch);
	fill();
	for (int sets = 0; sets < 2; sets++) {
		measure(sets, 1, seconds);
		measure(sets, batch, seconds);
	}
	return 0;
}
