/*
 * What the scheduler knows, shared by its parts. Only its thread touches this, but for the fields
 * under `lock`.
 *
 *   scheduler.c  the thread, and liveness
 *   ending.c     the job's end, and whose fault it is
 *   job_log.c    a log that the thread never waits for
 *   client.c     one node's connection and messages
 *   listen.c     its address
 *   ranks.c       who may join, and under which rank
 *   assembly.c   the steps of the start
 *   elastic.c    workers that come and go while it runs
 *   store.c      an elastic job that outlives its clients
 *   barrier.c    barriers, and reports of who waits for whom
 *   observers.c  how checkpoints do without them
 *   deadlock.c   workers that provably wait for each other
 *   directory.c  keys and where their stripes are
 *   relay.c      messages between nodes that have no link
 *   contact.c    workers that want links to each other
 *   inspect.c    `kvlane status`
 */
#pragma once

#include <stdatomic.h>

#include "base/error.h"
#include "base/reactor.h"
#include "base/stall.h"
#include "base/thread.h"
#include "cluster/identity.h"
#include "cluster/scheduler.h"
#include "cluster/shares.h"
#include "cluster/suspension.h"
#include "cluster/verdict.h"
#include "cluster/workqueue.h"
#include "net/channel.h"

/* A broken link is usually the first sign of a death or an abort, which says more. */
#define SUSPICION_TIME (250 * MILLISECOND)

enum phase {
	PHASE_JOINING,
	PHASE_LISTENING,  /* servers start their lanes */
	PHASE_CONNECTING, /* workers make their links */
	PHASE_RUNNING,
	PHASE_ENDED, /* well or badly; the last messages are on their way */
};

enum store_state { STORE_STARTING, STORE_SERVING, STORE_STOPPING };

/* A latecomer's way into an elastic job; see elastic.c. Every other client is a member. */
enum client_standing {
	STANDING_MEMBER,
	STANDING_ADMITTED, /* until every lane knows */
	STANDING_ENTRANT,  /* it meets the members again, to see whether a round is open */
	STANDING_CANDIDATE,
	STANDING_OUTSIDER,
	STANDING_CONNECTED,
	STANDING_CONNECTING,
	STANDING_ASSIGNING,
	STANDING_QUEUED,
};

/* A worker's links to other workers that either end has reported broken. */
struct cuts {
	struct rank_set peers;
	unsigned count;
	bool is_accused; /* by the other end of one */
	char reason[REASON_MAX];
};

struct client {
	struct list node;
	struct scheduler *job;
	struct channel channel;
	struct fd_poller poller;
	struct control_join join;
	int worker, server; /* ranks, or -1; in a joint job a client may have both */
	uint64_t heard;
	bool awaits_writable;
	bool ready, left;
	bool relays;                    /* and so hears of workers that leave */
	bool has_peers;                 /* likewise, for its links to other workers */
	struct control_barrier barrier; /* its roles are 0 unless it is in one */
	struct control_lane *lanes;     /* a server's */
	unsigned lane_count;
	struct list declare_node; /* while it waits for a key to be created */
	int place;                /* among the members, or -1 */

	struct control_message *deferred; /* a call on the directory, while the job is frozen */

	/* An observer's. The roles of `apart` are 0 unless it waits apart from that barrier. */
	enum lease lease;
	struct control_barrier apart;
	size_t next_save, next_restore; /* the first results that it may still ask for */

	struct control_stuck stuck;
	char stuck_where[KEY_NAME_MAX + 128];
	bool probed;

	enum client_standing standing;
	unsigned answers_due; /* from lanes, about its rank */
	uint64_t deadline;    /* of its arrival, or of the suspicion */
	struct stall stall;   /* in the queue */
	char suspicion[REASON_MAX];
	struct cuts cuts;
};

/* There is one for each set of roles. */
struct barrier {
	unsigned arrived, expected;
	uint32_t purpose; /* the first caller's */
	bool has_members; /* or latecomers: any worker in it that is no observer */
	uint32_t flags;
	struct stall stall;
	int speaker; /* the lowest rank that brought a status or a text */
	int status;
	char text[REASON_MAX];
};

/* Of a save or a restore, for observers that make the call later than the members. */
struct checkpoint_result {
	uint64_t terms;
	uint32_t purpose;
	int status;
	char *text; /* of a failure, if there was memory for it */
};

/* The latest probe for one. */
struct deadlock {
	uint64_t due; /* of the next */
	uint32_t number;
	unsigned answers_due, echoes_due;
	bool spoilt; /* a worker that it is about has moved since */
	uint64_t parked;
	int culprit; /* a paused worker that a request waits for, or -1 */
	char example[REASON_MAX];
};

struct directory {
	struct key_entry **by_id; /* NULL where free */
	size_t id_capacity;
	uint32_t lowest_free_id;
	struct key_entry **buckets;
	size_t bucket_count, key_count;
	uint8_t hash_key[16];
	size_t creating;     /* keys that some server has yet to make */
	struct list leaving; /* keys that have no name any more, but are still on the lanes */
};

struct inspection {
	int listener;
	struct fd_poller poller;
	unsigned count;
	struct list inspectors;
	uint32_t queries;
};

struct scheduler {
	struct options options;
	struct logger logger; /* the thread uses kvi_job_log */
	struct workqueue log;
	int launcher; /* see verdict.h */
	struct identity identity;
	struct secret secret;
	struct acceptor *acceptor;
	bool loopback_by_name; /* which other hosts may resolve to an address that we don't serve */
	struct reactor reactor;
	int local_socket; /* see local.h; negative if there is none */
	struct fd_poller local_poller;
	struct thread thread;

	enum phase phase;
	enum store_state store;
	uint64_t now;
	uint64_t deadline; /* of the start, or of the last messages */
	struct stall start_stall;
	struct list clients, latecomers;
	struct client **workers; /* a rank may be free, or its worker gone: see job_worker */
	struct client **servers;
	unsigned max_workers;
	uint32_t *incarnations;
	uint8_t id[ID_BYTES];
	struct client *host; /* the node of this process */
	unsigned server_count;
	unsigned awaited; /* clients that this phase still needs */
	unsigned workers_present, members;
	int checkpoint_leader; /* -1 while none is under way */
	bool frozen;           /* for a checkpoint: no key is made or freed, and no lease granted */
	bool regathering;      /* that checkpoint has found a handler busy, and has yet to begin */
	unsigned observers_apart;
	struct checkpoint_result *results;
	size_t result_count, result_capacity;
	struct deadlock deadlock;
	struct lane_entry *lanes;
	unsigned lane_count;
	bool *marks; /* scratch: one for each worker or server */

	uint64_t heartbeat, peer_timeout;
	uint64_t next_heartbeat, next_silence, next_barrier_report, next_arrival, next_sweep;
	struct suspension suspension;
	struct failure suspicion; /* a broken link, while a better explanation may yet come */
	uint64_t suspicion_due, cuts_due;

	struct barrier barriers[ALL_ROLES / KVL_WORKERS];
	struct directory directory;
	struct inspection inspection;

	pthread_mutex_t lock;
	pthread_cond_t changed;
	bool started, finished;
	bool stop_due; /* a store has dismissed its clients, and its founder has yet to hear */
	struct failure failure;
	char abort_reason[REASON_MAX];
	atomic_bool abort_due;
};

struct phrase kvi_client_name(const struct client *client);
struct phrase kvi_job_scheduler_name(const struct scheduler *job);
/* The acceptor's callback. */
void kvi_client_admit(void *owner, int fd, const struct address *from, const void *greeting);
void kvi_client_send(struct scheduler *job, struct client *client,
		     const struct control_message *message);
void kvi_client_hang_up(struct scheduler *job, struct client *client);
void kvi_client_free(struct scheduler *job, struct client *client);
/* It has left, or been dropped. */
void kvi_job_worker_gone(struct scheduler *job, struct client *worker);
void kvi_job_read_clock(struct scheduler *job);
/* Sets one of the flags under `lock`. */
void kvi_job_announce(struct scheduler *job, bool *news);
void kvi_job_started(struct scheduler *job);
/* Writes the address into `options`, and into the rendezvous file if there is one. */
int kvi_job_listen(struct scheduler *job, struct options *options);
void kvi_job_close_local_socket(struct scheduler *job);

/* To the launcher, which can let an elastic job lose workers from then on. */
void kvi_job_report_start(const struct scheduler *job);
void kvi_job_report_worker(const struct scheduler *job, const struct client *worker,
			   enum verdict_news news);
/* Every worker has left. */
void kvi_job_succeed(struct scheduler *job);
/* For a failure that is no one node's fault. */
void kvi_job_fail(struct scheduler *job, int status, const char *format, ...) PRINTF_LIKE(3, 4);
/* The culprit is NULL if it is the scheduler's own node. */
void kvi_job_blame(struct scheduler *job, const struct client *culprit, int status,
		   const char *format, ...) PRINTF_LIKE(4, 5);

void kvi_job_log_init(struct scheduler *job);
void kvi_job_log(struct scheduler *job, enum log_level level, const char *format, ...)
	PRINTF_LIKE(3, 4);
/* As the acceptor wants it. */
void kvi_job_log_text(void *job, enum log_level level, const char *text);

/* -EINVAL, with the reason, if the client can't join. */
int kvi_ranks_check(struct scheduler *job, const struct client *client);
/* Once all have joined. False if that has failed the job. */
bool kvi_ranks_assign(struct scheduler *job);
void kvi_ranks_describe_missing(struct scheduler *job, char *text, size_t size);

/* Handlers of messages return false if a message has no place now, or from that client. */

void kvi_assembly_joined(struct scheduler *job, struct client *client);
bool kvi_assembly_lane(struct scheduler *job, struct client *client,
		       const struct control_lane *lane);
bool kvi_assembly_ready(struct scheduler *job, struct client *client);
void kvi_assembly_tick(struct scheduler *job);
void kvi_assembly_describe_wait(struct scheduler *job, char *text, size_t size);
/* For a latecomer: its rank, the servers and their lanes. */
void kvi_assembly_send_place(struct scheduler *job, struct client *client);
void kvi_assembly_send_go(struct scheduler *job, struct client *client);

bool kvi_elastic_is_late(const struct scheduler *job, const struct control_join *join);
int kvi_elastic_check(struct scheduler *job, const struct client *client);
void kvi_elastic_joined(struct scheduler *job, struct client *client);
/* A message of a client that is still arriving. */
bool kvi_elastic_handle(struct scheduler *job, struct client *client,
			const struct control_message *message);
void kvi_elastic_order(struct scheduler *job, struct client *client, enum rank_step step);
bool kvi_elastic_answered(struct scheduler *job, const struct control_rank *answer);
bool kvi_elastic_can_spare(const struct scheduler *job, const struct client *client);
/* It can be spared, and isn't the last worker. */
bool kvi_elastic_survives(const struct scheduler *job, const struct client *client);
/* Goes on without a client that is lost, if the job can, and else fails it. */
void kvi_elastic_drop(struct scheduler *job, struct client *client, int status, const char *format,
		      ...) PRINTF_LIKE(4, 5);
/* Likewise and in silence, for one that the job can spare. */
void kvi_elastic_dismiss(struct scheduler *job, struct client *client,
			 const struct control_message *farewell);
void kvi_elastic_suspect(struct scheduler *job, struct client *worker, const char *reason);
/* Returns when to call it again. */
uint64_t kvi_elastic_tick(struct scheduler *job);

/* An error, with the reason, unless it and the job agree on being a store, and there is room. */
int kvi_job_store_check(const struct scheduler *job, const struct client *client);
/* Whether a store's client may send that. */
bool kvi_job_store_takes(const struct control_message *message);
bool kvi_job_store_order(struct scheduler *job, const struct client *server, uint32_t order);

/* Both are workers in the job. */
void kvi_cuts_add(struct scheduler *job, struct client *accuser, struct client *accused,
		  const char *reason);
void kvi_cuts_forget(struct scheduler *job, const struct client *gone);
/* Returns when to call it again. */
uint64_t kvi_cuts_judge(struct scheduler *job);

bool kvi_barrier_enter(struct scheduler *job, struct client *client,
		       const struct control_message *message);
void kvi_barrier_withdraw(struct scheduler *job, struct client *client);
/* After any change in whom they wait for. */
void kvi_barriers_recount(struct scheduler *job);
/* Brings `members`, and each client's `place`, up to date. */
void kvi_barriers_number_members(struct scheduler *job);
/* Reports the stalls that are due, and returns when to look again. */
uint64_t kvi_barriers_watch(struct scheduler *job);
/* False if nobody is in that barrier. */
bool kvi_barrier_describe(struct scheduler *job, uint32_t roles, struct report_wait *wait,
			  char text[REASON_MAX]);
bool kvi_barrier_explain_stall(struct scheduler *job, const struct control_message *report_of_lane);

/* Whether that barrier, which somebody is in, waits for this client. */
bool kvi_barrier_awaits(struct scheduler *job, uint32_t roles, const struct client *client);

bool kvi_observer_lease(struct scheduler *job, struct client *client, bool wanted);
/* Returns whether any is still out. */
bool kvi_observers_recall_leases(struct scheduler *job);
void kvi_observers_grant_leases(struct scheduler *job);
/* Then checkpoints are theirs to take. */
bool kvi_observers_are_alone(const struct scheduler *job);
/* Before the last release of a checkpoint. */
void kvi_observers_note_result(struct scheduler *job, const struct control_barrier *call,
			       const struct control_message *release);
/* False if the members have made no such call since the last that it was told of. */
bool kvi_observer_give_result(struct scheduler *job, struct client *client,
			      const struct control_barrier *call);
void kvi_observers_free_results(struct scheduler *job);

/* The client has paused, or says that it is stuck or no longer so. */
void kvi_deadlock_note_change(struct scheduler *job, struct client *client);
void kvi_deadlock_take_report(struct scheduler *job, struct client *client,
			      const struct control_message *message);
bool kvi_deadlock_take_findings(struct scheduler *job, const struct control_message *message);
void kvi_deadlock_take_echo(struct scheduler *job, struct control_item echo);
/* Returns when to call it again. */
uint64_t kvi_deadlock_watch(struct scheduler *job);

bool kvi_relay_forward(struct scheduler *job, struct client *client,
		       const struct control_message *message);
/* Who has a rank now: an incarnation, or 0 for nobody. To one client, or to all that care. */
void kvi_relay_tell(struct scheduler *job, struct client *client, unsigned rank,
		    uint32_t incarnation);
void kvi_relay_announce(struct scheduler *job, unsigned rank, uint32_t incarnation);

bool kvi_contact_forward(struct scheduler *job, struct client *client,
			 const struct control_message *message);
/* As kvi_relay_announce. */
void kvi_contact_announce(struct scheduler *job, unsigned rank, uint32_t incarnation);

/* DECLARE or DROP_KEY. */
bool kvi_directory_call(struct scheduler *job, struct client *client,
			const struct control_message *message);
bool kvi_directory_created(struct scheduler *job, const struct client *client,
			   const struct control_message *message);
bool kvi_directory_undeclare(struct scheduler *job, const struct client *client,
			     const struct control_item *item);
bool kvi_directory_let_go(struct scheduler *job, const struct client *client, uint32_t key);
/* The worker has gone, and no lane has a request of its. */
void kvi_directory_forget(struct scheduler *job, const struct client *client);
/* Catches up with what had to wait while the job was frozen. */
void kvi_directory_thaw(struct scheduler *job);
void kvi_directory_restart_rounds(struct directory *directory);
void kvi_directory_destroy(struct directory *directory);

/* Close it whatever opening returns; closing twice is harmless. */
void kvi_inspection_init(struct inspection *inspection);
int kvi_inspection_open(struct scheduler *job);
void kvi_inspection_close(struct scheduler *job);
/* Takes over the socket of one that has proved the token. */
void kvi_inspection_admit(struct scheduler *job, int fd);
bool kvi_inspection_forward(struct scheduler *job, const struct client *client,
			    const struct control_message *message);

static inline bool client_is_arriving(const struct client *client)
{
	return client->standing >= STANDING_CONNECTED;
}

/* Whether it is what users call a store's client. */
static inline bool client_visits_store(const struct scheduler *job, const struct client *client)
{
	return job->options.store && client->join.role == KVL_ROLE_WORKER &&
	       !client->join.hosts_scheduler;
}

/* Within the role that it joined in. Until ranks are given, the one that it asked for, or -1. */
static inline int client_rank(const struct client *client)
{
	int rank = client->join.role == KVL_ROLE_WORKER ? client->worker : client->server;

	return rank >= 0 ? rank : client->join.rank;
}

/* NULL unless a worker is at work under that rank. */
static inline struct client *job_worker(const struct scheduler *job, uint32_t rank)
{
	struct client *worker = rank < job->max_workers ? job->workers[rank] : NULL;

	return worker && !worker->left && !client_is_arriving(worker) ? worker : NULL;
}

/* A worker that has left stays for as long as it runs a server. */
static inline bool client_is_present(const struct client *client)
{
	return !client->left || client->server >= 0;
}

/* Every node joins, even that of a scheduler with no other role. */
static inline unsigned job_nodes(const struct options *options)
{
	return (unsigned)(options->workers + options->servers) +
	       (options->role == KVL_ROLE_SCHEDULER);
}
