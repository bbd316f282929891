/* The records on a link between two workers. */
#pragma once

#include "base/text.h"
#include "wire/control.h"

/* How many of a group's collectives a member may have called and not finished. */
enum { CALL_WINDOW = 256 };
/* The longest payload of a record, and of one that its receiver may not be expecting. */
enum { MAX_CHUNK_BYTES = 512 * 1024 - 64, MAX_EAGER_BYTES = 32 * 1024 };
/* What the smallest ring can carry. */
enum { MIN_CHUNK_BYTES = 960 };
/* Of messages that are sent before their receives, each counting as OFFER_CHARGE more. */
enum { OFFER_CREDIT = 256 * 1024, OFFER_CHARGE = 64 };
/* That a member may have pending in one group. */
enum { MAX_GROUP_OPS = 1 << 20 };

enum peer_record_type {
	PEER_HELLO = 1, /* from the worker that dialled: it will use this link */
	PEER_BYE,       /* the sender leaves, and waits for the receiver to hang up */
	PEER_OPEN,
	PEER_CLOSE, /* the payload is the reason, if the group has failed */
	PEER_CREDIT,
	PEER_CALL,    /* the payload is a small input */
	PEER_INPUT,   /* a chunk to reduce, which takes a credit */
	PEER_OUTPUT,  /* a chunk of a destination */
	PEER_OFFER,   /* of a message; a small one is the payload */
	PEER_ACCEPT,  /* of an offer with no payload */
	PEER_MESSAGE, /* a chunk of that */
	PEER_RECORD_TYPES,
};

struct peer_header {
	uint16_t type;
	uint16_t from;   /* the sender's rank in the group */
	uint32_t credit; /* for so many more of the receiver's inputs */
	uint64_t group;  /* the receiver's handle of it, or 0 if the sender doesn't know that */
};
WIRE_SIZE(struct peer_header, 16);

struct peer_open {
	uint64_t handle;
	uint8_t digest[ID_BYTES]; /* of the list of members */
	uint32_t size;
	uint32_t chunk_bytes; /* that all of the sender's links in the group can carry */
	char name[KEY_NAME_MAX + 1];
};
WIRE_SIZE(struct peer_open, 288);

struct peer_close {
	uint64_t handle; /* the sender's */
	int32_t status;
	uint32_t first; /* the rank that it knows to have closed first, which may be its own */
};

/* What members must agree on. A member's calls are numbered by their order. */
struct call {
	uint8_t kind, dtype, reduce, reserved;
	uint32_t tag;
	uint64_t bytes; /* in an all-to-all: that the sender has for the receiver */
	union {
		uint64_t root;
		uint64_t expected; /* in an all-to-all: the bytes that the sender expects in return
				    */
	};
	uint64_t checksum; /* likewise; the members' add up to 0 if every pair agrees */
};
WIRE_SIZE(struct call, 32);

struct peer_chunk {
	uint64_t op; /* a call's number, or the receiver's handle of its receive */
	uint64_t offset;
	uint64_t block; /* of an output: which of the receiver's it is */
};

struct peer_offer {
	uint64_t handle; /* of the send; 0 if the message is the payload */
	uint64_t bytes, tag;
};

struct peer_accept {
	uint64_t send, receive; /* handles */
};

/* A record as it is sent, up to the end of its body. */
struct peer_record {
	struct peer_header header;
	union {
		struct identity hello;
		struct peer_open open;
		struct peer_close close;
		uint64_t message_credit;
		struct call call;
		struct peer_chunk chunk;
		struct peer_offer offer;
		struct peer_accept accept;
	};
};

extern const uint16_t kvi_peer_body_bytes[PEER_RECORD_TYPES];

static inline size_t peer_record_bytes(enum peer_record_type type)
{
	return sizeof(struct peer_header) + kvi_peer_body_bytes[type];
}

/*
 * Copies a record out, and checks what needs no knowledge of its group. Its payload stays where it
 * is, and may change.
 */
int kvi_peer_record_decode(const void *data, size_t bytes, struct peer_record *record,
			   struct kvl_part *payload);

static inline bool call_reduces(uint32_t kind)
{
	return kind == KVL_OP_ALLREDUCE || kind == KVL_OP_REDUCE_SCATTER;
}

static inline bool call_has_type(uint32_t kind)
{
	return kind <= KVL_OP_GROUP_BROADCAST;
}

static inline bool reduce_valid(uint32_t reduce)
{
	return reduce >= KVL_REDUCE_SUM && reduce <= KVL_REDUCE_XOR;
}

/* "bitwise and" */
const char *kvi_reduce_name(uint32_t reduce);
/* "an all-reduce (sum) of 1024 f32" */
struct phrase kvi_call_text(const struct call *call);
