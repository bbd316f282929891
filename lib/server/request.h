/* A worker's request at a lane, from its record to its reply. */
#pragma once

#include "engine/task.h"
#include "store/store.h"

/*
 * A request passes through these in this order, and skips those that don't apply to it. Only while
 * it is held or lingers can it go back, to another reason for being held.
 */
enum request_state {
	REQUEST_NEW,
	/* A buffered request: */
	REQUEST_AWAITS_START, /* of the lane, which has no pool until then */
	REQUEST_STAGING_IN,
	REQUEST_AWAITS_EARLIER, /* buffered requests of its worker, which are still staging in */
	/* In the ordering, where all the requests of an op have the same state: */
	REQUEST_AWAITS_ROUND, /* its other members */
	/* From here to REQUEST_AWAITS_WRITER, the op is on its stripe's `held` list: */
	REQUEST_AWAITS_RESTORE,
	REQUEST_AWAITS_FIRST_VALUE,
	REQUEST_AWAITS_OWN_OP, /* an earlier one of its worker, which is held */
	REQUEST_AWAITS_STALENESS,
	REQUEST_AWAITS_WRITER, /* one with an earlier ticket, or a fence */
	REQUEST_LINGERS,       /* a pull, for a write that every stripe can agree on */
	REQUEST_AWAITS_TURN,   /* on a sync stripe, where a writer runs alone */
	/* In the engine, where its task's state says more, or with its store: */
	REQUEST_RUNNING,
	REQUEST_STAGING_OUT,
	/* Answered: */
	REQUEST_AWAITS_CREDIT,
	REQUEST_FREE,
};

struct request {
	enum request_state state;
	uint32_t charge;  /* of inline credit; 0 if it isn't inline */
	struct list node; /* on the list that its state implies */
	unsigned rank;
	bool observer;
	bool settled; /* by its store */
	struct peer *peer;
	struct stripe *stripe;    /* NULL for a segment of a message */
	char *payload;            /* the memory of one that is inline or buffered */
	struct held_region *held; /* where its rows are, if they are in place */
	char *message;            /* of a failure */
	struct reply_record reply;
	struct store_request body;

	/* kvi_intake_check zeroes the fields above, but not these. */
	struct request_record record; /* as it came */
	struct participant participant;
	struct list marked_node; /* with REQUEST_MARKS_SOURCE */
};

#define for_each_request(item, list) list_for_each(struct request, item, list, node)

static inline struct request *first_request(const struct list *requests)
{
	return list_first(requests, struct request, node);
}

/* With this thread's error. It must still be answered. */
static inline void request_fail(struct request *request, int status)
{
	request->reply.status = (int16_t)status;
	request->message = strndup(kvl_error(), REASON_MAX - 1);
}

static inline bool is_segment(const struct request_record *record)
{
	return record->kind == OP_SEND_SEGMENT || record->kind == OP_RECV_SEGMENT;
}
