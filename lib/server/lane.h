/*
 * A lane: one thread with its own links, memory and stripes. Nothing on its data path locks or
 * blocks; other threads reach it only through kvi_lane_call.
 *
 * A request goes through these files, and waits in at most one place at a time:
 *
 *   intake.c  checked, and taken off the link
 *   parcel.c  if it isn't a part of a value, is loaded whole, and waits for earlier ones
 *   stripe.c  waits for the round's other members
 *   turn.c    waits for the key's first value, for earlier writes, or for its turn
 *   reader.c  as a pull of a sync key, may wait for a write that all stripes can agree on
 *   task.c    waits for slots or for a link's window, then runs chunk by chunk
 *   chunk.c   is fetched, folded and delivered
 *   apply.c   or, as a parcel, is applied at once
 *   peer.c    its reply waits for credit
 */
#pragma once

#include <stdatomic.h>

#include "base/buffer_cache.h"
#include "base/slab.h"
#include "base/stall.h"
#include "cluster/control_client.h"
#include "link/setup.h"
#include "mem/placement.h"
#include "message/messenger.h"
#include "store/round.h"
#include "store/sequencer.h"
#include "store/table.h"
#include "wire/record.h"

/* What chunks have in flight on one link, and the tasks that wait for less. */
struct share {
	size_t window_used;
	unsigned slots_held;
	struct heap waiting;
};

/* A worker, as one lane sees it. */
struct peer {
	struct lane *lane;
	unsigned rank;
	uint32_t incarnation;
	bool observer;
	bool expected;     /* it may still connect, or try another transport */
	bool left, lost;   /* see seat.c */
	struct link *link; /* NULL before it connects and after it leaves */
	enum transport transport;
	bool maps;
	struct list replies;
	unsigned requests, bulk_requests; /* unanswered; those not inline */
	uint32_t inline_used;

	struct list parcels;  /* requests, until they and all before them are loaded */
	struct list segments; /* segments for it */
	bool segment_announced, segment_collected; /* the first of them, if it is not inline */

	/* Chunks that need other links too can stall on those, so they are counted apart. */
	struct share alone, with_others;

	struct link_counters counters;
	uint64_t waited_until; /* so that keys which wait for it together count once */
};

/* A worker that holds no other back: one that isn't there, or a latecomer that isn't pushing. */
#define NOT_PACED UINT64_MAX

struct stripe {
	struct tensor tensor;
	uint32_t key;
	unsigned requests; /* unanswered */
	struct round round;
	uint64_t last_arrival; /* in the round */

	bool initialised;
	struct sequencer sequencer;
	const struct task *first_write; /* while that is the only one to have started */
	uint64_t *pushes;               /* by rank, if staleness is bounded; or NOT_PACED */
	struct list paced_node;

	struct list held; /* tasks */
	unsigned exclusive_held;
	bool retry_held, settling;
	int dropper; /* the worker that dropped the key, or -1 */

	/* On a sync stripe, replies go straight from the value, so a writer runs alone. */
	struct list queue;
	unsigned readers;
	bool writing, advancing;
	struct list observers; /* their tasks that read the value, which no writer waits for */
	uint32_t stamp;        /* names the last write */
	bool cut_short;        /* see REPLY_CUT_SHORT */

	struct list stall_node; /* while it has a round open or tasks held */
	struct stall stall;
};

struct request {
	struct announcement seat; /* its node serves for whichever list it is on */
	struct peer *peer;
	struct stripe *stripe; /* NULL for messages */
	struct request_record record;
	struct span part; /* the stripe's, of a value */
	struct request_sizes sizes;
	bool has_source; /* which a parcel's record no longer says once it is loaded */
	uint32_t charge; /* of inline credit; 0 if it isn't inline */

	/* If it is inline or a parcel: its memory, and where in that the input and the result are.
	 */
	char *payload, *input, *result;
	struct list parcel_node;
	bool loaded;
	uint8_t result_access; /* a parcel's, which is set aside while it loads */

	struct reply_record reply;
	char *message; /* of a failure */
};

enum purpose { PURPOSE_OP, PURPOSE_VALUE, PURPOSE_TICKET, PURPOSE_FENCE };

/* What a task waits for before it may queue. */
enum hold {
	HOLD_NONE,
	HOLD_RESTORE,
	HOLD_FIRST_VALUE,
	HOLD_OWN_OP,
	HOLD_STALENESS,
	HOLD_WRITER,
};

enum errand { ERRAND_OP, ERRAND_LOAD, ERRAND_UNLOAD };

/* One op on one stripe (a whole round, or a request by itself), or the moving of a parcel. */
struct task {
	struct heap_entry order;
	struct list node;
	struct stripe *stripe;
	struct list requests; /* in rank order */
	uint32_t kind;
	struct span part;
	struct reduction reduction;
	enum errand errand;
	char *value; /* where the part is, from `value_offset` on */
	uint64_t value_offset;
	const struct region *region; /* that holds it */
	uint64_t step;               /* of a push */

	enum purpose purpose;
	enum hold hold;
	struct ticket ticket;
	uint32_t stamp; /* of the write that it is, and once started of the one that it sees */
	int refusal;    /* by the store, as it applied a parcel */

	/* reader.c */
	uint32_t period;
	uint64_t linger_until;
	char *copy;
	size_t copy_bytes;
	bool observes, torn;

	bool has_ticket;
	bool takes_turns; /* in the stripe's queue */
	bool from_copy;   /* the value may change before the replies have left */
	bool is_inline;   /* every request is */
	bool moves;       /* some buffer needs transfers */
	bool many_links;  /* several do */
	bool cut_short;   /* some chunk had none of its inputs, as their workers were lost */
	unsigned buffers; /* that each chunk needs, for inputs, the sum between groups or a copy */
	unsigned slots;   /* that those take: small ones share */
	unsigned buffers_per_slot;
	size_t chunk_bytes;

	uint64_t next;   /* the offset of the first chunk not started */
	unsigned chunks; /* in flight */
	struct heap *woken_from;
};

/* Eight inputs and a value of this size fit a core's L2 cache. */
#define MAX_SLOT_BYTES (128 * KiB)

/* A group of inputs, and the sum between groups. */
enum { MAX_CHUNK_SLOTS = SUM_MAX_INPUTS + 1 };

/* A cache-sized part of a task. */
struct chunk {
	struct task *task;
	struct span span;
	char *slots[MAX_CHUNK_SLOTS];
	struct list *cursor; /* the first request not yet looked at for an input */
	unsigned folded;     /* inputs */
	unsigned summed;     /* those of them that weren't lost */
	unsigned transfers;  /* in flight */
	bool delivering;

	/* The next pass's inputs; one with no buffer is found when it is folded. */
	struct {
		const struct request *request;
		char *buffer;
	} group[SUM_MAX_INPUTS];
	unsigned group_size;
};

/* The staging memory, in slots of one size. A chunk takes all that it needs or none. */
struct pool {
	struct region region;
	size_t slot_bytes;
	unsigned slot_count, free_count;
	char **free;
	char *unpacked; /* a group of compressed inputs, during one fold */
	struct heap waiting;
};

struct lane_config {
	struct control_client *control;
	const struct sum_kernels *kernels;
	const struct link_devices *devices;
	hwloc_topology_t topology;
	const struct place *place;
	struct messenger *messenger;
	struct updaters *updaters;
	unsigned index, count;
};

struct lane {
	struct lane_config config;
	const struct logger *logger;
	struct thread thread;
	struct poll_group group;
	struct acceptor *acceptor;
	bool started, stopping, exhausted;
	uint64_t now; /* as of this turn of the loop; 0 from a sleep until lane_time */
	struct spin spin;

	struct peer *peers;
	struct membership membership;
	uint32_t inline_credit;

	struct stripe **stripes; /* by key */
	size_t stripe_capacity, stripe_count;
	uint64_t value_bytes;  /* of all the stripes */
	struct list stalls;    /* oldest first */
	struct list paced;     /* stripes of bounded staleness */
	struct list lingering; /* tasks; see reader.c */
	uint32_t epoch;        /* how many writers have been lost */
	uint32_t admissions, restores;
	bool loading; /* a restore has the stripes */

	struct slab requests, tasks, chunks, transfers;
	struct buffer_cache payloads; /* of inline requests and parcels */
	struct request *borrower;     /* unanswered, with its input still in the link's buffer */
	struct pool pool;
	struct scratch scratch;
	struct row_batch row_batch;
	struct heap runnable;
	uint64_t task_sequence;

	/* These belong to the member's thread, which makes and frees the stripes. */
	struct arena sync_values, async_values;
	bool told_of_memlock;

	struct list outbox; /* segments for workers, under call_lock */
	atomic_bool has_segments;
	_Atomic uint64_t query;      /* 1 more than an inspector's, or 0 */
	pthread_mutex_t caller_lock; /* one call at a time */
	pthread_mutex_t call_lock;
	pthread_cond_t call_done;
	void (*_Atomic call)(struct lane *lane, void *argument);
	void *call_argument;
};

/* lane.c. Close the lane whatever opening returns. */
int kvi_lane_open(struct lane *lane, const struct lane_config *config, struct address *address,
		  struct control_lane *entry);
int kvi_lane_start(struct lane *lane);
void kvi_lane_stop(struct lane *lane);
void kvi_lane_close(struct lane *lane);
/* Runs a function on the lane's thread, and waits for it; not if the lane has stopped. */
void kvi_lane_call(struct lane *lane, void (*function)(struct lane *, void *), void *argument);
/* From any thread. */
void kvi_lane_post_segment(struct lane *lane, struct segment *segment);
void kvi_lane_post_query(struct lane *lane, uint32_t query);
struct report_link kvi_lane_link_report(struct lane *lane, unsigned rank);
/* Fails the job: the lane has no memory to go on with. */
void kvi_lane_exhausted(struct lane *lane);

/* peer.c */
extern const struct link_handler kvi_peer_link_handler;
/* With incarnation 0, the seat is empty. */
void kvi_peer_init(struct peer *peer, struct lane *lane, unsigned rank, uint32_t incarnation,
		   bool observer);
void kvi_peer_admit(void *owner, int socket, const struct address *from, const void *greeting);
/* False if it still has requests here. */
bool kvi_peer_leave(struct peer *peer);
void kvi_peer_reply(struct request *request, int status, const char *message);
void kvi_peers_free_requests(struct lane *lane);
/* A lost worker's, which is on no list. */
void kvi_peer_drop_request(struct request *request);

/* intake.c */
void kvi_intake_record(struct link *link, const void *data, size_t bytes);

/* seat.c. False if the order makes no sense. */
bool kvi_rank_change(struct lane *lane, const struct control_rank *order);
void kvi_rank_request_dropped(struct peer *peer);

/* parcel.c */
void kvi_parcel_admit(struct lane *lane, struct request *request);
void kvi_parcel_moved(struct lane *lane, struct task *task);
/* A worker may hear of the job's start, and send a message, before this lane has its pool. */
void kvi_parcels_admit_early(struct peer *peer);
/* Sends the result, if it isn't inline, and then the reply. */
void kvi_parcel_answer(struct lane *lane, struct request *request);
void kvi_peer_send_segments(struct peer *peer);

/* apply.c. Carries out a task of parcels. False if the lane is exhausted. */
bool kvi_parcels_apply(struct lane *lane, struct task *task);

/* stripe.c. False if there is no memory. */
bool kvi_stripe_init(struct stripe *stripe, uint32_t key, unsigned workers);
/* With no arena, the value goes when its arena does. Harmless on NULL. */
void kvi_stripe_free(struct stripe *stripe, struct arena *arena);
void kvi_stripe_admit(struct lane *lane, struct request *request);
/* On the lane's thread, as it takes the stripe. */
void kvi_stripe_attach(struct lane *lane, struct stripe *stripe);
/* Drops a lost worker's requests that wait for others. */
void kvi_stripe_evict(struct lane *lane, struct stripe *stripe, const struct peer *peer);
/* Refuses the requests that wait for others, and all that come later. */
void kvi_stripe_revoke(struct lane *lane, struct stripe *stripe, unsigned dropper);
/* While another thread loads the stripes from a checkpoint, no task starts. */
void kvi_stripes_set_loading(struct lane *lane, bool loading);
void kvi_stripes_restart_rounds(struct lane *lane);
void kvi_stripes_add_member(struct lane *lane, unsigned rank);
/* In rounds, and under staleness bounds until its next push. */
void kvi_stripes_stop_waiting_for(struct lane *lane, unsigned rank);

/* turn.c */
void kvi_turn_request(struct lane *lane, struct stripe *stripe, struct task *task);
/* What held tasks wait for may have changed. */
void kvi_turn_retry(struct lane *lane, struct stripe *stripe);
/* Frees a held task, whose requests have been taken from it. */
void kvi_turn_withdraw(struct lane *lane, struct stripe *stripe, struct task *task);
void kvi_turn_task_done(struct lane *lane, struct task *task);
/* Returns when to call it again. */
uint64_t kvi_turn_expire_lingering(struct lane *lane);
/* The member with the fewest pushes to a stripe of bounded staleness; `member` among equals. */
unsigned kvi_stripe_slowest_member(const struct lane *lane, const struct stripe *stripe,
				   unsigned member);
void kvi_stripe_level_with_slowest(const struct lane *lane, struct stripe *stripe, unsigned rank);

/* reader.c. The value is about to change under the observers' tasks. */
void kvi_readers_detach(struct lane *lane, struct stripe *stripe);
void kvi_reader_finish(struct lane *lane, struct task *task);
void kvi_readers_free_copies(struct lane *lane);
void kvi_reader_linger(struct lane *lane, struct task *task);
/* These move tasks that need linger no more to `woken`. The second returns when to look again. */
void kvi_readers_wake(struct lane *lane, const struct stripe *stripe, uint32_t number,
		      struct list *woken);
uint64_t kvi_readers_expire(struct lane *lane, struct list *woken);

/* report.c. Reports a stall if one is due, and returns when to look again. */
uint64_t kvi_lane_watch_stalls(struct lane *lane);
/* "for worker 2 in round 7; in it: workers 0, 1". Returns a worker that is missing, or -1. */
int kvi_stripe_describe_wait(struct lane *lane, const struct stripe *stripe, char *text,
			     size_t size);
void kvi_lane_report(struct lane *lane, uint32_t query);
struct report_link kvi_peer_report(const struct peer *peer);

/* probe.c. For kvi_lane_call; each lane adds to the answer. */
struct inquiry {
	const struct control_probe *probe;
	struct control_message answer;
};

void kvi_lane_probe(struct lane *lane, void *argument);

/* task.c */
struct task *kvi_task_create(struct lane *lane, struct stripe *stripe, struct list *requests);
/* Copies a parcel in or out. */
void kvi_task_start_errand(struct lane *lane, struct request *request, enum errand errand);
void kvi_task_start(struct lane *lane, struct task *task);
/* Does a bounded amount of work. Returns whether it did any. */
bool kvi_tasks_run(struct lane *lane);
void kvi_task_return_slots(struct lane *lane, struct task *task, char *const *slots);
void kvi_task_chunk_done(struct lane *lane, struct task *task, size_t bytes);

/* chunk.c. `slots` are task->slots many. */
void kvi_chunk_start(struct lane *lane, struct task *task, struct span span, char *const *slots);
/* For the task that will probably be next. */
void kvi_chunk_look_ahead(const struct task *task);
void kvi_chunk_transfer_done(struct lane *lane, struct transfer *transfer);

/* pool.c */
int kvi_pool_open(struct lane *lane);
void kvi_pool_close(struct lane *lane);

static inline uint64_t lane_time(struct lane *lane)
{
	if (!lane->now)
		lane->now = clock_now();
	return lane->now;
}

/* Keeps `stalls` up to date, after a change to the stripe's round or to its held tasks. */
static inline void lane_note_waiting(struct lane *lane, struct stripe *stripe)
{
	if (!stripe->round.count && list_empty(&stripe->held)) {
		list_remove(&stripe->stall_node);
	} else if (list_empty(&stripe->stall_node)) {
		stripe->stall = stall_begin(lane_time(lane), lane->group.options->stall_warning);
		list_append(&lane->stalls, &stripe->stall_node);
	}
}

#define for_each_request(item, task)                                                               \
	list_for_each(struct request, item, &(task)->requests, seat.node)

/* Whether the lane needs a transfer to get at a buffer, rather than a pointer. */
static inline bool needs_transfer(const struct request *request, enum access access)
{
	return access == ACCESS_STREAMED || (access == ACCESS_DIRECT && !request->peer->maps);
}

static inline bool request_moves(const struct request *request)
{
	return needs_transfer(request, request->record.src_access) ||
	       needs_transfer(request, request->record.dst_access);
}

/* Rows, updaters, their state and messages are of no use in chunks. */
static inline bool is_parcel(const struct request_record *record)
{
	return (record->kind >= OP_SET_UPDATER || record->flags & REQUEST_ROWS) &&
	       !(record->flags & REQUEST_ASKS);
}
