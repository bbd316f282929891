/*
 * What the launcher and an agent say to each other, over a pair of byte streams. Both are the same
 * version of kvlane. Neither ever waits to write: what doesn't fit is queued.
 */
#pragma once

#include "support/words.h"

/* Each side sends a beat this often, and counts the other's silence in its own beats. */
#define BEAT_TIME SECOND

/* Comments give the fields: `process`; `value`; the data, which is mostly strings. */
enum packet_type {
	PACKET_BEAT,

	/* From the launcher */
	ORDER_SETUP,   /* how many; beats of silence to bear, or 0; directory, core limit, grace */
	ORDER_RESERVE, /* which endpoint; its port, or 0; its host, an interface, other hosts */
	ORDER_SPAWN,   /* index; enum spawn_flag; variables, an empty string, arguments */
	ORDER_INPUT,   /* -; -; bytes, or none at the end */
	ORDER_WINDOW,  /* rows; columns */
	ORDER_HOLD,    /* -; whether to hold back output */
	ORDER_SUSPEND, /* -; whether the job and the launcher's beats are to pause */
	ORDER_FREEZE,  /* pause the job, which is about to be stopped */
	ORDER_PREEMPT, /* -; a signal for the workers */
	ORDER_STOP,    /* -; a signal */

	/* From an agent */
	NEWS_READY,       /* -; -; its executable, its host's name, the address that ssh reached */
	NEWS_RESERVED,    /* which endpoint; the port; the address */
	NEWS_STARTED,     /* index; pid */
	NEWS_NOT_STARTED, /* index; errno */
	NEWS_OUTPUT,      /* index; enum channel; bytes, or none at the end */
	NEWS_ENDED,       /* index; wait status; what became of its core, if it crashed */
	NEWS_HEARD,       /* -; how many more bytes of orders have come */
	NEWS_INPUT_TAKEN,
	NEWS_ASSEMBLED,     /* every node has joined the built-in scheduler */
	NEWS_VERDICT,       /* -; -; a struct job_verdict */
	NEWS_SIGNALLED,     /* -; a signal that pre-empts, which the agent itself got */
	NEWS_ORPHAN_FAILED, /* -; the wait status of a signalled worker that outlived its wrapper */
	NEWS_PREEMPTED,     /* the workers that it has signalled have ended */
	NEWS_IDLE,          /* its processes have ended, and all that they started */
	NEWS_FROZEN,
	NEWS_FAILED, /* -; -; why it can't go on */
	NEWS_DONE,   /* its last word */
};

enum spawn_flag {
	SPAWN_AGENTS_INPUT = 1 << 0, /* it shares the agent's stdin */
	SPAWN_SENT_INPUT = 1 << 1,   /* it gets what ORDER_INPUT brings */
	SPAWN_LINES = 1 << 2,        /* its stdout is a terminal */
	SPAWN_TERMINAL = 1 << 3,     /* all three streams are its controlling terminal */
	SPAWN_READY_FD = 1 << 4,     /* it is the built-in scheduler */
	SPAWN_SHIELDED = 1 << 5,     /* it is no worker, and goes on through a pre-emption */
};

/* Who listens at an address that an agent reserves. */
enum { ENDPOINT_SCHEDULER, ENDPOINT_TORCH_STORE, ENDPOINT_COUNT };

enum channel { CHANNEL_OUT, CHANNEL_ERR, CHANNEL_COUNT };

struct packet {
	int32_t type, process, value;
	uint32_t length;
	const char *data;
};

#define PACKET(...) (&(struct packet){.type = __VA_ARGS__})

/* Bytes that wait their turn. Starts as {0}. */
struct queue {
	char *bytes;
	size_t start, end, capacity;
};

static inline size_t queue_length(const struct queue *queue)
{
	return queue->end - queue->start;
}

/* False when memory runs out. */
bool queue_add(struct queue *queue, const void *bytes, size_t length);
bool queue_add_packet(struct queue *queue, const struct packet *packet);
/* Returns 1, 0 if no packet is whole yet, or -EPROTO. Its data lasts until the next addition. */
int queue_take_packet(struct queue *queue, struct packet *packet);
/* Writes what the descriptor takes at once. Returns how much, or -1 if it will never take more. */
ssize_t queue_write(struct queue *queue, int fd, size_t most);
void queue_free(struct queue *queue);

/* Adds the packet's strings to the list. Fails unless there are at least so many. */
int packet_strings(const struct packet *packet, size_t least, struct words *strings);

/* A descriptor becomes -1 when its stream ends. */
struct conduit {
	int read_fd, write_fd;
	struct queue received, unsent;
	size_t credit; /* how much more may be written; endless at first */
	bool out_of_memory;
	int silent_beats;
};

void conduit_init(struct conduit *conduit, int read_fd, int write_fd);
/*
 * Makes a pipe each way. `far` gets the ends to read and to write, or -1, for the caller to close.
 */
int conduit_open(struct conduit *conduit, int far[2]);
void conduit_send(struct conduit *conduit, const struct packet *packet);
/* With the strings as its data. Frees them. */
void conduit_send_strings(struct conduit *conduit, const struct packet *packet,
			  struct words *strings);
void conduit_flush(struct conduit *conduit);
/* What to poll for the next flush, or -1. */
int conduit_blocked_fd(const struct conduit *conduit);
/* Reads once, and returns how much came. */
size_t conduit_receive(struct conduit *conduit);
void conduit_close(struct conduit *conduit);
