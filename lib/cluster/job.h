/*
 * What the scheduler knows, shared by its parts. Only its thread touches this, but for the fields
 * under `lock`.
 *
 *   scheduler.c  the thread, connections, liveness and the job's end
 *   assembly.c   joining, ranks and addresses
 *   barrier.c    barriers, and reports of who waits for whom
 *   directory.c  keys and where their stripes are
 */
#pragma once

#include "base/error.h"
#include "base/list.h"
#include "base/stall.h"
#include "base/thread.h"
#include "cluster/identity.h"
#include "cluster/scheduler.h"
#include "net/channel.h"

enum phase {
	PHASE_JOINING,
	PHASE_LISTENING,  /* servers start their lanes */
	PHASE_CONNECTING, /* workers make their links */
	PHASE_RUNNING,
	PHASE_ENDED, /* well or badly; the last messages are on their way */
};

struct client {
	struct list node;
	struct channel channel;
	struct control_join join;
	int worker, server; /* ranks, or -1; in a joint job a client may have both */
	uint64_t heard;
	bool awaits_writable;
	bool ready, left, in_barrier;
	struct control_lane *lanes; /* a server's */
	unsigned lane_count;
	struct list declare_node; /* while it waits for a key to be created */
};

struct lane_entry {
	struct client *server;
	uint32_t index;
	uint64_t load; /* bytes */
};

struct directory {
	struct key_entry **by_id; /* NULL where free */
	size_t id_capacity;
	uint32_t lowest_free_id;
	struct key_entry **buckets;
	size_t bucket_count, key_count;
	uint8_t hash_key[16];
};

struct scheduler {
	struct options options;
	struct logger logger;
	struct identity identity;
	struct secret secret;
	struct gate *gate;
	bool loopback_by_name; /* which other hosts may resolve to an address that we don't serve */
	int epoll, doorbell;
	struct thread thread;

	enum phase phase;
	uint64_t now;
	uint64_t deadline; /* of the start, or of the last messages */
	struct stall start_stall;
	struct list clients;
	struct client **workers, **servers;
	unsigned server_count;
	unsigned awaited; /* clients that this phase still needs */
	unsigned workers_left;
	struct lane_entry *lanes;
	unsigned lane_count;
	bool *marks; /* scratch: one for each worker or server */

	uint64_t heartbeat, peer_timeout;
	uint64_t next_heartbeat, next_silence;
	struct failure suspicion; /* a broken link, while a better explanation may yet come */
	uint64_t suspicion_due;

	unsigned barrier_count;
	struct stall barrier_stall;
	struct directory directory;

	pthread_mutex_t lock;
	pthread_cond_t changed;
	bool started, finished;
	struct failure failure;
	char abort_reason[REASON_MAX];
};

struct phrase kvi_client_name(const struct client *client);
struct phrase kvi_job_scheduler_name(const struct scheduler *job);
void kvi_client_send(struct scheduler *job, struct client *client,
		     const struct control_message *message);
void kvi_job_fail(struct scheduler *job, int status, const char *format, ...) PRINTF_LIKE(3, 4);
void kvi_job_started(struct scheduler *job);

/* Handlers of messages return false if a message has no place now, or from that client. */

/* -EINVAL, with the reason, if the client can't join. */
int kvi_assembly_check(struct scheduler *job, const struct client *client);
void kvi_assembly_joined(struct scheduler *job, struct client *client);
bool kvi_assembly_lane(struct scheduler *job, struct client *client,
		       const struct control_lane *lane);
bool kvi_assembly_ready(struct scheduler *job, struct client *client);
void kvi_assembly_tick(struct scheduler *job);

bool kvi_barrier_enter(struct scheduler *job, struct client *client);
void kvi_barrier_release_if_full(struct scheduler *job);
void kvi_barrier_tick(struct scheduler *job);
bool kvi_barrier_explain_stall(struct scheduler *job, const struct control_message *report);

bool kvi_directory_declare(struct scheduler *job, struct client *client, const struct spec *spec);
bool kvi_directory_created(struct scheduler *job, const struct client *client,
			   const struct control_message *message);
bool kvi_directory_undeclare(struct scheduler *job, const struct control_item *item);
void kvi_directory_destroy(struct directory *directory);
