/* The bodies of the control messages by which an inspector, such as `kvlane status`, sees a job. */
#pragma once

#include "wire/spec.h"

/* The role in an inspector's join. It takes no place in the job, and can change nothing. */
enum { ROLE_INSPECTOR = 1 };

/* What has passed over a link, as one of its ends counts it. */
struct link_counters {
	uint64_t requests, bytes_sent, bytes_received, credit_stalls;
	uint64_t rounds_last, waited; /* at a lane: see struct kvl_link_counters */
};

static inline void count_request(struct link_counters *counters, uint64_t sent, uint64_t received)
{
	counters->requests++;
	counters->bytes_sent += sent;
	counters->bytes_received += received;
}

/* They are in neither of a request's sizes. */
static inline void count_rows_in_place(struct link_counters *counters, uint64_t sent,
				       uint64_t received)
{
	counters->bytes_sent += sent;
	counters->bytes_received += received;
}

static inline void add_object_usage(struct kvl_object_usage *total, struct kvl_object_usage usage)
{
	total->objects += usage.objects;
	total->bytes += usage.bytes;
	total->held_bytes += usage.held_bytes;
	total->memory_bytes += usage.memory_bytes;
	total->changes += usage.changes;
}

/* A worker, a lane or the scheduler, in answer to one query. */
struct reporter {
	uint32_t query;
	uint32_t role, rank, lane;
};

/* An inspector gets one for all of a worker's links to others of one transport, not one each. */
struct report_link {
	uint32_t rank, lane; /* the far end's rank, and the lane's index in its server */
	uint32_t transport;
	uint32_t peers; /* how many other workers it is about; 0 for a link with a lane */
	struct link_counters counters;
};

enum wait_kind {
	WAIT_START,
	WAIT_BARRIER,
	WAIT_KEY,
	WAIT_REQUEST,
	WAIT_GROUP,
	WAIT_OBJECT,
	WAIT_KIND_COUNT
};

/* The message's text says for whom. */
struct report_wait {
	uint32_t kind;
	int32_t missing; /* the lowest worker that is, or -1 */
	uint64_t time;
	char key[KEY_NAME_MAX + 1]; /* or the group, or the object */
};

struct report {
	struct reporter from;
	union {
		struct report_link link;
		struct report_wait wait;
		struct {
			uint64_t backlog; /* at the end: a worker's pending ops, or a lane's waiting
					     keys */
			struct kvl_object_usage objects; /* a lane's */
		};
	};
};

#define REPORT_BYTES(part) (offsetof(struct report, part) + sizeof(((struct report *)0)->part))
WIRE_SIZE(struct report_link, 64);
WIRE_SIZE(struct report, 288);
