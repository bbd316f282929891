/*
 * The protocol for objects. A name's hash picks its home lane, which knows the newest version and
 * has its first stripe, usually the only one. Any others lie on the next lanes, under an id.
 *
 * A version stays while it is the newest, or a worker has a lease on it. Lanes never talk to each
 * other, so whoever lets go of a striped version last is told to drop the other stripes.
 */
#pragma once

#include "wire/stripes.h"

enum object_step {
	OBJECT_PUT = 1, /* BEGIN, WRITE and COMMIT in one, for an object of one stripe */
	OBJECT_BEGIN,   /* leases a new version, which has no name yet */
	OBJECT_WRITE,   /* the first to name a stripe's id makes the stripe */
	OBJECT_COMMIT,  /* ends that lease, and gives the version its name */
	OBJECT_GET,     /* answers with the data, or with a lease if there are other stripes */
	OBJECT_OPEN,    /* leases the newest version */
	OBJECT_READ,
	OBJECT_RELEASE,
	OBJECT_DROP,
	OBJECT_STAT,
	OBJECT_AWAIT,
	OBJECT_DELETE,
	OBJECT_LIST,
	OBJECT_USAGE,
};

enum {
	OBJECT_AT_HOME = 1,   /* `handle` is a lease, and not the id of stripes */
	OBJECT_RANGE = 2,     /* a get that takes what there is, from `offset` on */
	OBJECT_CAN_FETCH = 4, /* the worker would read the data one-sided */
	OBJECT_ONE_WAY = 8,   /* a release that gets no reply */
	OBJECT_DROPPED = 16,  /* a release of a version whose other stripes are gone */
	OBJECT_ALL_FLAGS = 31,
};

/* What one worker may have open at one lane. Waits and one-way releases are outside the window. */
enum { OBJECT_WINDOW = 64, MAX_OBJECT_WAITS = 4096, MAX_OPEN_OBJECTS = 65536 };

/* Set in a request's id, and in no key's request's. */
#define OBJECT_ID_BIT (UINT64_C(1) << 31)

/* Followed by the name or prefix, by the name that a list comes after, and by an inline source. */
struct object_request {
	uint8_t type, step;
	uint8_t access; /* enum access, of its one buffer */
	uint8_t flags;
	uint8_t name_bytes, after_bytes;
	uint16_t reserved;
	uint64_t id; /* the worker's; comes back in the reply */
	union {
		uint64_t handle;
		uint64_t version; /* that a wait must see passed */
	};
	uint64_t offset; /* in the stripe */
	uint64_t bytes;  /* of the buffer; of the object to begin; the most entries to list */
	uint64_t stripe_bytes;
	uint64_t address;
	uint32_t rkey;
	union {
		int32_t priority;
		int32_t timeout_ms;
	};
};
WIRE_SIZE(struct object_request, 64);

enum {
	OBJECT_LEASED = 1,    /* no data has moved */
	OBJECT_LOCATED = 2,   /* the data is at `address`, until the lease is released */
	OBJECT_MUST_DROP = 4, /* the lease is the last on a version that had `dropped_bytes` */
	OBJECT_LISTS_MORE = 8,
};

/* Followed by inline data, entries, a struct kvl_object_usage, or a failure's message. */
struct object_reply {
	uint8_t type, flags;
	int16_t status;
	uint32_t rkey;
	uint64_t id;
	uint64_t version, bytes; /* of the whole object */
	uint64_t lease, stripes_id;
	union {
		uint64_t address;
		uint64_t dropped_bytes;
	};
};
WIRE_SIZE(struct object_reply, 56);
WIRE_SIZE(struct kvl_object_usage, 40);

/* In a list, and followed by its name. */
struct __attribute__((packed)) object_entry {
	uint64_t version, bytes;
	uint8_t name_bytes;
};

static inline bool step_has_name(enum object_step step)
{
	return step == OBJECT_PUT || (step >= OBJECT_COMMIT && step <= OBJECT_OPEN) ||
	       (step >= OBJECT_STAT && step <= OBJECT_DELETE);
}

static inline bool step_has_source(enum object_step step)
{
	return step == OBJECT_PUT || step == OBJECT_WRITE;
}

static inline bool step_has_destination(enum object_step step)
{
	return step == OBJECT_GET || step == OBJECT_READ;
}

static inline bool object_request_takes_window(const struct object_request *request)
{
	return request->step != OBJECT_AWAIT && !(request->flags & OBJECT_ONE_WAY);
}

/* How many bytes a get gives of an object of this size. False if it is out of range. */
static inline bool object_get_fits(const struct object_request *get, uint64_t size, uint64_t *bytes)
{
	*bytes = min_u64(get->bytes, size - min_u64(get->offset, size));
	return get->flags & OBJECT_RANGE ? get->offset <= size : size <= get->bytes;
}

/* `following` is the number of bytes after the request itself. */
int kvi_object_request_check(const struct object_request *request, size_t following);
/* Copies a name out of a record, with room for KVL_OBJECT_NAME_MAX + 1. False if it is none. */
bool kvi_object_name_read(char *name, const char *from, size_t bytes);

/* With the job's id for a key, so that no choice of names makes them collide. */
uint64_t kvi_object_hash(const uint8_t job_id[ID_BYTES], const char *name, size_t bytes);

/* The job's lanes, which get objects and their bytes in proportion to their weights. */
struct object_map {
	unsigned lanes;
	uint64_t *sums; /* of the weights before each lane, twice around */
};

/* Each weight is from 1 to MAX_WEIGHT. False when memory runs out. Destroy it anyway. */
bool kvi_object_map_init(struct object_map *map, const uint32_t *weights, unsigned lanes);
void kvi_object_map_destroy(struct object_map *map);
unsigned kvi_object_home(const struct object_map *map, uint64_t hash);
unsigned kvi_object_stripe_count(const struct object_map *map, uint64_t bytes);
/* It lies on lane (home + index) % lanes. Any but the first may be empty, and then isn't made. */
struct span kvi_object_stripe(const struct object_map *map, unsigned home, uint64_t bytes,
			      unsigned index);
