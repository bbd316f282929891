/* The push and pull protocol between a worker and a lane, the same on every link. */
#pragma once

#include "base/updater.h"
#include "wire/object.h"

enum record_type {
	RECORD_REQUEST = 1,
	RECORD_REPLY,
	RECORD_SEGMENT,
	RECORD_MARK,
	RECORD_OBJECT_REQUEST, /* see object.h */
	RECORD_OBJECT_REPLY,
};

#define STATE_FLAGS (KVL_OP_MASTER_COPY | KVL_OP_STATE0 | KVL_OP_STATE1 | KVL_OP_ROW_STATE)

/* An op on state has one of STATE_FLAGS as well. */
enum {
	REQUEST_ROWS = 1,   /* of a table: `bytes` counts ids, and the source starts with them */
	REQUEST_VALUES = 2, /* and their rows follow */
	/*
	 * But with this, each id's u32 place follows, the greatest last. The destination is an
	 * array that the lane maps, and it reads and writes the rows at those places there.
	 */
	REQUEST_IN_PLACE = 0x4000,
	/* In a handle's first reservation of rows: it knows of no credit that its worker had. */
	REQUEST_FIRST = 0x8000,
	/* The steps that put a write in order; see server/sequencer.h. */
	REQUEST_ASKS_TICKET = 4,
	REQUEST_HAS_TICKET = 8,
	REQUEST_EXCLUSIVE = 0x10,
	REQUEST_ASKS_FENCE = 0x20,
	REQUEST_FENCED = 0x40,
	REQUEST_ASKS_VALUE = 0x80, /* is answered once the key has its first value */
	/* For buffers that are copied from or to a device meanwhile; see struct mark_record. */
	REQUEST_MARKS_SOURCE = 0x1000,
	REQUEST_WANTS_MARKS = 0x2000,

	/* These have no buffers. */
	REQUEST_ASKS = REQUEST_ASKS_VALUE | REQUEST_ASKS_TICKET | REQUEST_ASKS_FENCE,
	REQUEST_ORDERING = REQUEST_ASKS | REQUEST_HAS_TICKET | REQUEST_EXCLUSIVE | REQUEST_FENCED,
};

enum {
	REPLY_EXCLUSIVE = 1, /* the ticket is */
	REPLY_CUT_SHORT = 2, /* the key's last write may be a lost worker's, and not everywhere */
};

struct ticket {
	uint32_t epoch, after;
	uint32_t exclusives; /* how many such came before it */
	bool exclusive;
};

/* For counts that wrap. */
static inline bool serial_before(uint32_t a, uint32_t b)
{
	return (int32_t)(a - b) < 0;
}

enum { MAX_SCAN_ROWS = 1 << 20 };
#define SCAN_PLACES (UINT64_C(1) << 40) /* where in a stripe a scan can be */

/* How many ops of a table, or segments of messages, a worker may have open at a lane. */
enum { MAX_BUFFERED = 32 };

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
	uint64_t id; /* the worker's; comes back in the reply */
	/*
	 * The whole op's, so that any lane can see members disagree. On a table, `offset` is the
	 * credit for rows that the request claims, or a scan's place.
	 */
	uint64_t offset, bytes;
	uint32_t round; /* its number; if fenced, the first round after it; a pull's period */
	union {
		int32_t root;
		uint32_t admissions; /* if fenced: says which numbering `round` is in */
		uint32_t exclusives; /* of any other ticket */
	};
	int32_t priority;
	uint32_t flags;
	union {
		struct {
			uint32_t epoch, after; /* its ticket */
		};
		uint64_t since; /* the step of a scan of changes or deletions */
	};
	uint32_t src_key, dst_key;         /* an rkey, or a shared region's id */
	uint64_t src_address, dst_address; /* of this stripe's part */
};
WIRE_SIZE(struct request_record, 80);

/* Followed by an inline result, or by a failure's message. */
struct reply_record {
	uint8_t type;
	uint8_t flags;
	int16_t status;
	union {
		uint32_t contributors;
		uint32_t epoch;      /* of a ticket */
		uint32_t admissions; /* at a fence: each began a new numbering of the rounds */
	};
	uint64_t id;
	/* What the worker needs to read the stripe by itself; version 0 if it can't. */
	uint64_t version;
	union {
		uint64_t value_address;
		uint64_t number; /* of a table: credit for rows, or what was asked for */
	};
	union {
		uint32_t value_key;
		uint32_t exclusives; /* of a ticket */
	};
	uint32_t position; /* the stamp of the last write; a ticket's count; a fence's round */
};
WIRE_SIZE(struct reply_record, 40);

static inline void reply_put_ticket(struct reply_record *reply, struct ticket ticket)
{
	reply->epoch = ticket.epoch;
	reply->position = ticket.after;
	reply->exclusives = ticket.exclusives;
	reply->flags = ticket.exclusive ? REPLY_EXCLUSIVE : 0;
}

static inline struct ticket reply_ticket(const struct reply_record *reply)
{
	return (struct ticket){reply->epoch, reply->position, reply->exclusives,
			       reply->flags & REPLY_EXCLUSIVE};
}

/* Only a sync key has fences, and all of its tickets are exclusive. */
static inline struct ticket request_ticket(const struct request_record *request)
{
	return (struct ticket){request->epoch, request->after,
			       request->flags & REQUEST_FENCED ? request->after
							       : request->exclusives,
			       request->flags & REQUEST_EXCLUSIVE};
}

/* A segment of a message, for the worker. It follows, or else must be collected. */
struct segment_record {
	uint8_t type;
	uint8_t reserved[7];
	uint64_t bytes;
};
WIRE_SIZE(struct segment_record, 16);

/*
 * How far one of a request's buffers has come. With REQUEST_MARKS_SOURCE, a lane reads only as much
 * of the source as the worker has marked. With REQUEST_WANTS_MARKS, it may mark how much of the
 * result has arrived, before it replies.
 */
struct mark_record {
	uint8_t type;
	uint8_t reserved[7];
	uint64_t id; /* the request's */
	uint64_t bytes;
};
WIRE_SIZE(struct mark_record, 24);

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
		struct segment_record segment;
		struct mark_record mark;
		struct object_request object_request;
		struct object_reply object_reply;
	};
	const char *payload; /* still where it arrived */
	size_t payload_bytes;
};

int kvi_record_decode(const void *data, size_t bytes, struct record *record);

/* Of one row, in the buffers of an op that has these flags. */
static inline uint64_t op_row_bytes(const struct spec *spec, uint64_t flags)
{
	if (flags & KVL_OP_ROW_STATE)
		return spec_state_bytes(spec, dtype_size(spec->dtype));
	return flags & STATE_FLAGS ? spec_state_bytes(spec, spec_bytes(spec)) : spec_bytes(spec);
}

/* A request's two buffers, and the memory that serves for first one and then the other. */
struct request_sizes {
	uint64_t src, dst, held;
};

/* `amount` is the bytes of the stripe's part or of the segment, or the number of ids. */
static inline struct request_sizes request_sizes(const struct spec *spec, uint32_t kind,
						 uint32_t flags, uint64_t amount)
{
	if (flags & REQUEST_ROWS) {
		uint64_t ids = amount * sizeof(uint64_t), rows = amount * op_row_bytes(spec, flags);

		if (op_has_only_ids(kind))
			rows = 0;
		if (flags & REQUEST_IN_PLACE) {
			ids += amount * sizeof(uint32_t);
			rows = 0;
		}
		return (struct request_sizes){flags & REQUEST_VALUES ? ids + rows : ids, rows,
					      ids + rows};
	}
	if (op_is_push(kind))
		return (struct request_sizes){spec_packed_bytes(spec, amount), amount, amount};
	if (op_is_on_state(kind))
		amount = spec_state_bytes(spec, amount);
	else if (kind == OP_SET_UPDATER || kind == OP_RESERVE_STATE)
		amount = sizeof(struct updater);
	else if (kind == OP_GET_STEPS || kind == OP_SET_STEPS)
		amount = sizeof(uint64_t);
	else if (op_is_scan(kind))
		amount = (2 + amount) * sizeof(uint64_t);
	return (struct request_sizes){amount, amount, amount};
}
