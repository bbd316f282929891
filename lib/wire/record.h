/* The push and pull protocol between a worker and a lane, the same on every link. */
#pragma once

#include "base/rule.h"
#include "wire/spec.h"

enum record_type { RECORD_REQUEST = 1, RECORD_REPLY, RECORD_MAIL };

/* Kinds of request beyond enum kvl_op_kind. */
enum {
	OP_RULE = 0xf0, /* sets the updater; its source is a struct rule */
	OP_MAIL,        /* a segment of a message, for the server */
	OP_COLLECT,     /* fetches the segment that a mail record announced */
};

enum {
	REQUEST_ROWS = 1,   /* of a table: `bytes` counts ids, and the source starts with them */
	REQUEST_VALUES = 2, /* and their rows follow */
};

/* How many ops of a table, or segments of messages, a worker may have open at a lane. */
enum { MAX_PARCELS = 32 };

/* How the lane gets at one of a request's two buffers. */
enum access {
	ACCESS_NONE,
	ACCESS_INLINE,   /* the bytes follow the request, or the reply */
	ACCESS_STREAMED, /* the worker's CPU moves them, in frames */
	ACCESS_DIRECT,   /* by key and address: registered or shared. It can be streamed as well */
};

/* One stripe's part of an op. Packed, so that it can be written wherever a link has room. */
struct __attribute__((packed)) request_record {
	uint8_t type;
	uint8_t kind; /* enum kvl_op_kind */
	uint8_t src_access, dst_access;
	uint32_t key;
	uint64_t id;            /* the worker's; comes back in the reply */
	uint64_t offset, bytes; /* the whole op's, so that any lane can see members disagree */
	uint32_t round;
	int32_t root;
	int32_t priority;
	uint32_t flags;
	uint32_t src_key, dst_key;         /* an rkey, or a shared region's id */
	uint64_t src_address, dst_address; /* of this stripe's part */
};
WIRE_SIZE(struct request_record, 72);

/* Followed by an inline result, or by a failure's message. */
struct reply_record {
	uint8_t type;
	uint8_t reserved;
	int16_t status;
	uint32_t contributors;
	uint64_t id;
	/* What the worker needs to read the stripe by itself; version 0 if it can't. */
	uint64_t version;
	uint64_t value_address;
	uint32_t value_key, reserved2;
};
WIRE_SIZE(struct reply_record, 40);

/* A segment of a message, for the worker. It follows, or else must be collected. */
struct mail_record {
	uint8_t type;
	uint8_t reserved[7];
	uint64_t bytes;
};
WIRE_SIZE(struct mail_record, 16);

/* A stripe's version is the word this far before its value. */
enum { VERSION_OFFSET = CACHE_LINE };

enum { MIN_INLINE_CHARGE = 256, MAX_INLINE_BYTES = 32 * 1024 };

/* What an inline request takes from its link's credit: the size of the buffer that holds it. */
static inline uint32_t inline_charge(size_t bytes)
{
	return bytes <= MIN_INLINE_CHARGE ? MIN_INLINE_CHARGE
					  : UINT32_C(1) << (64 - __builtin_clzll(bytes - 1));
}

static inline bool request_is_inline(const struct request_record *request)
{
	return request->src_access == ACCESS_INLINE || request->dst_access == ACCESS_INLINE;
}

/* A record, copied out and checked as far as can be without knowing the key. */
struct record {
	union {
		uint8_t type;
		struct request_record request;
		struct reply_record reply;
		struct mail_record mail;
	};
	const char *payload; /* still where it arrived */
	size_t payload_bytes;
};

int kvi_record_decode(const void *data, size_t bytes, struct record *record);

/* "pushpull" */
const char *kvi_op_name(uint32_t kind);

/* A request's two buffers, and the memory that serves for first one and then the other. */
struct request_sizes {
	uint64_t src, dst, held;
};

/* `amount` is the bytes of the stripe's part or of the segment, or the number of ids. */
static inline struct request_sizes request_sizes(const struct spec *spec, uint32_t kind,
						 uint32_t flags, uint64_t amount)
{
	if (kind == OP_RULE)
		return (struct request_sizes){sizeof(struct rule), 0, sizeof(struct rule)};
	if (flags & REQUEST_ROWS) {
		uint64_t ids = amount * sizeof(uint64_t), rows = amount * spec_bytes(spec);

		return (struct request_sizes){flags & REQUEST_VALUES ? ids + rows : ids, rows,
					      ids + rows};
	}
	return (struct request_sizes){op_is_push(kind) ? spec_packed_bytes(spec, amount) : amount,
				      amount, amount};
}
