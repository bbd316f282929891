/*
 * What the parts of this folder share. Each calls only those that are below it here.
 *
 *   collective  what the worker calls, and what comes from the links
 *   watch       stalls and time-outs
 *   arguments   checks a caller's op
 *   sender      which record a link carries next
 *   group       who is in a group, and its end
 *   call        the members' agreement on each collective, and the small ones whole
 *   mailbox     pairs sends with receives
 *   device      joins the copies of an op on device memory to its flows
 *   plan        the algorithms: who sends what to whom
 *   reducer     folds inputs in rank order
 *   flow        a run of chunks from one member to another
 *   op          an op's beginning and end
 *   mesh        the links, with dialer
 */
#pragma once

#include "base/buffer_cache.h"
#include "base/stall.h"
#include "base/tree.h"
#include "collective/mesh.h"
#include "device/stage.h"
#include "request/completion.h"
#include "sum/sum.h"

/* Keeps kvl_free from a buffer. If it sets `users`, that count has been raised. */
typedef int hold_function(void *owner, const void *start, size_t bytes, unsigned **users);

struct collectives {
	/* Set before kvi_collectives_init, with the mesh's first fields. */
	const struct sum_kernels *kernels;
	struct stager *stager;
	hold_function *hold;
	void *owner;

	struct mesh mesh;
	struct neighbor *neighbors; /* by worker; NULL until the mesh is started */
	struct slab groups, ops, outflows, mailboxes;
	struct buffer_cache buffers;
	char *carry; /* for groups that take more than one pass */
	size_t pending;
	unsigned starved; /* neighbors */

	/* The work that needs no news. */
	struct list sending;   /* neighbors */
	struct list launching; /* groups whose window has room for an op that waits */
	struct list copying;   /* outflows to this member itself */

	/* Groups whose new collectives are launched together, when the links are next polled. */
	struct list gathering;

	uint64_t next_look; /* for stalls and time-outs */
	struct stall leaving;
};

/* What all groups have to do with one other worker. */
struct neighbor {
	struct peer *peer;
	struct list node;     /* on `sending` */
	struct list sendable; /* members that may have a record for it */
	struct list unopened; /* members whose OPEN hasn't gone, in the order opened */
	struct list unpaired; /* members whose OPEN hasn't come, in the order opened */
	struct list paired;
	struct list opens; /* that came before the group was opened here */
	size_t open_count;
	bool is_starved; /* a record waits for room in the link */
};

/* A rank of a group, as this member sees it. */
struct member {
	kvl_group *group;
	struct neighbor *neighbor;
	unsigned rank;
	struct list send_node, neighbor_node, open_node;
	uint64_t handle; /* its own of the group; 0 until its OPEN */
	bool awaits_link, told_open, told_close;
	bool holds_back; /* the OPEN of a later group of its name */
	bool has_closed; /* the group, or its node */
	bool is_gone;    /* so nothing more is sent to it, or comes from it */

	/* The run of consecutive ranks on its host; the whole group, if no host has several. */
	unsigned host_first, host_size;

	uint64_t calls_sent, calls_received;
	struct list arrivals; /* its calls that aren't decided */

	struct list outputs; /* outflows that have a chunk ready */
	struct list inputs;  /* outflows to its reducers, which must go in the order of their ops */
	unsigned credit;     /* for our inputs */
	unsigned held, owed; /* its inputs that have no credit back, and those of them that may */

	struct list notices; /* ops whose offer or acceptance is to be sent */
	size_t message_credit, message_held, message_owed;
	size_t offers; /* of its that await a receive */
};

struct kvl_group {
	struct collectives *collectives;
	struct member *members;
	unsigned size, rank;
	bool is_open;
	struct outcome failure;
	uint64_t timeout;
	unsigned unlinked, unpaired, untold, closed; /* members, by their flags */

	/* The terms, which hold once every member's OPEN has come. */
	size_t own_chunk_bytes, chunk_bytes, eager_bytes;
	unsigned input_window; /* chunks that a member may have on their way to one reducer */
	unsigned hosts;

	/* Collectives are launched in order, as `window` has room, and then decided in order. */
	struct list waiting, launch_node;
	uint64_t issued, launched, decided;
	uint64_t end;     /* the number of the first that a member closed without calling */
	unsigned closer;  /* that member, or one whose closing it followed; until then this one */
	unsigned callers; /* members that have an arrival */
	struct group_op *window[CALL_WINDOW];
	const void **inputs; /* scratch: one for each member */

	struct tree receives, offers, held_sends; /* mailboxes */
	uint64_t receives_issued;
	unsigned next_source; /* where a receive from any member looks first */

	struct list pending_calls, pending_messages; /* ops, oldest first */
	size_t pending;
	uint8_t digest[ID_BYTES];
	char name[KEY_NAME_MAX + 1];
};

/* An all-to-all's buffers for one member. */
struct exchange {
	struct kvl_part send;
	struct kvl_room receive;
	unsigned *users[2];
};

enum group_op_state {
	OP_AWAITS_LAUNCH, /* on the group's `waiting` */
	OP_AWAITS_CALLS,
	OP_AWAITS_DEVICE, /* a send, in a mailbox, for its own device's or an earlier send's */
	OP_AWAITS_NOTICE, /* to be sent: on its member's `notices` */
	OP_AWAITS_MATCH,  /* a send for its acceptance; a receive, in a mailbox, for an offer */
	OP_AWAITS_DATA,
	OP_AWAITS_COPY_BACK, /* of its result, to the device */
};

struct group_op {
	kvl_group *group;
	enum group_op_state state;
	struct call call;
	const char *src;
	char *dst;
	unsigned *users[2];
	struct completion completion;
	struct list node, age_node;
	struct stall stall;
	bool is_untimed;

	uint64_t number;      /* among the group's collectives, or its receives */
	unsigned unsent;      /* members that have yet to be sent its call */
	unsigned unfinished;  /* its flows and its reducer, and 1 until it is decided */
	struct op_plan *plan; /* NULL if all of its data rides in calls or in an offer */
	struct exchange *exchanges;

	struct stage *stage; /* NULL unless it has a buffer on a device */
	const char *on_device[DIRECTIONS];

	/* A send's or a receive's. */
	int peer;
	uint64_t far_handle;
	struct kvl_received *received;
	struct mailbox *mailbox;
};

/* A chunk that waits for the other inputs of its sum, or a partial sum that waits for its link. */
struct staged {
	struct list node;
	size_t bytes;
	_Alignas(CACHE_LINE) char data[];
};

struct outflow {
	struct list node;
	struct group_op *op;
	struct member *to;
	enum peer_record_type type;
	uint64_t block;
	const char *source; /* NULL if it carries its reducer's partial sums */
	char *target;       /* if it is to this member itself */
	uint64_t bytes, ready, sent;
	struct outflow *next;     /* of its plan */
	struct outflow *next_fed; /* by the same inflow, reducer or copy */
	struct copy *to_device;   /* of its target, or NULL */
};

struct inflow {
	const struct member *from; /* NULL if there is no such flow */
	char *target;
	uint64_t bytes, received;
	struct outflow *feeds;  /* those that pass it on */
	struct copy *to_device; /* of its target, or NULL */
};

struct input {
	uint64_t received;
	struct list staged;
};

/* Reduces one slice, over `count` consecutive members, after the partial sums of `prior`. */
struct reducer {
	uint64_t bytes, done; /* 0 bytes if this member has no slice */
	const char *own;
	char *target; /* NULL if its sums are partial, and go on to another reducer */
	unsigned first, count;
	struct member *prior;
	unsigned awaited, present; /* inputs from others, and those with the next chunk staged */
	struct outflow *feeds;
	struct list partials;
	struct copy *from_device, *to_device; /* of `own` and of `target`, or NULL */
};

struct op_plan {
	struct outflow *outflows;
	struct reducer reducer;
	size_t step;             /* how much of a slice each chunk of input covers */
	unsigned slices;         /* of an all-reduce */
	unsigned size;           /* of both arrays */
	struct input *inputs;    /* by member */
	struct inflow inflows[]; /* by block */
};

static inline bool member_is_self(const struct member *member)
{
	return member->rank == member->group->rank;
}

static inline struct member *group_self(const kvl_group *group)
{
	return &group->members[group->rank];
}

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares a variable */
#define for_each_member(item, group)                                                               \
	for (struct member *item = (group)->members; item < (group)->members + (group)->size;      \
	     item++)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline void group_wake(kvl_group *group)
{
	list_remove(&group->launch_node);
	list_append(&group->collectives->launching, &group->launch_node);
}

static inline void neighbor_set_starved(struct collectives *collectives, struct neighbor *neighbor,
					bool is_starved)
{
	collectives->starved += (unsigned)is_starved - neighbor->is_starved;
	neighbor->is_starved = is_starved;
}

static inline void neighbor_wake(struct collectives *collectives, struct neighbor *neighbor)
{
	if (list_empty(&neighbor->node) && peer_is_linked(neighbor->peer))
		list_append(&collectives->sending, &neighbor->node);
}

/* It may have a record to be sent. */
static inline void member_wake(struct member *member)
{
	if (member->is_gone || member_is_self(member) || !list_empty(&member->send_node))
		return;
	list_append(&member->neighbor->sendable, &member->send_node);
	neighbor_wake(member->group->collectives, member->neighbor);
}

/* Fills in the header, and sends. False if the link has no room. */
static inline bool member_send(struct member *member, enum peer_record_type type,
			       struct peer_record *record, const void *payload, size_t bytes)
{
	record->header = (struct peer_header){type, (uint16_t)member->group->rank, member->owed,
					      member->handle};
	if (!peer_send(member->neighbor->peer, record, payload, bytes))
		return false;
	member->held -= member->owed;
	member->owed = 0;
	return true;
}
