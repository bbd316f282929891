/*
 * The thread kvl-device, which copies between devices and pinned memory. Its owner queues work and
 * collects news, as with a NIC. It never takes the worker's lock, and holds its own mutex across no
 * call of the driver, so a driver that blocks holds up no op on host memory.
 *
 * A job's copies are queued on the device only once its caller's stream has passed its event. So
 * our streams never wait for the program's: one busy stream delays no other's ops, and a copy that
 * has been queued ends soon, whatever the program does.
 */
#pragma once

#include <stdatomic.h>

#include "base/list.h"
#include "base/slab.h"
#include "base/spin.h"
#include "base/tree.h"
#include "device/cuda.h"

/* Long enough to hide the driver's few microseconds for each copy. Tests build with less. */
#ifndef COPY_PART_BYTES
#define COPY_PART_BYTES (1 * MiB)
#endif

enum direction { TO_HOST, TO_DEVICE, DIRECTIONS };

/* A run of bytes, which is copied in parts from its start on, as far as it is allowed. */
struct copy {
	struct copy_job *job;
	enum direction direction;
	char *host;
	cu_address device;
	uint64_t bytes;

	uint64_t done; /* as of the last news */
	void *owner;

	/* Under the mutex. Only the owner writes `allowed`, so it may read that without. */
	uint64_t allowed, issued, finished;
	struct list node; /* on its job's `due` */
};

/* The copies of one op, and the event that they wait for. */
struct copy_job {
	struct gpu *gpu;
	cu_event event;
	struct copy *copies[DIRECTIONS];
	size_t counts[DIRECTIONS];

	/* As of the last news. */
	bool is_clear; /* the stream has passed the event */
	bool is_idle;  /* no copy that is allowed remains */

	/* Under the mutex. */
	bool has_passed, is_queried;
	unsigned in_flight;
	struct list stream_node, news_node;
	struct backlog {
		struct list due; /* copies, which take turns */
		struct tree_node order;
		bool is_queued;
	} backlogs[DIRECTIONS];
};

enum { MAX_PARTS_IN_FLIGHT = 64 };

/* One of our streams, with the parts that are on it. */
struct copy_stream {
	cu_stream handle;
	struct tree backlogs; /* by priority, and then by age; under the mutex */
	struct part {
		cu_event event;
		struct copy *copy;
		uint64_t bytes, end;
	} parts[MAX_PARTS_IN_FLIGHT];
	unsigned issued, finished; /* they wrap */
	uint64_t bytes_in_flight;
};

struct gpu {
	struct copier *copier;
	struct list node;
	int ordinal, device;
	cu_context context; /* the primary one */
	struct copy_stream streams[DIRECTIONS];
	struct list watched; /* the callers' streams that jobs wait for */
	bool has_failed;
};

struct copier {
	struct cuda cuda;
	int doorbell; /* rung when there is news */
	struct thread thread;
	struct spin spin;
	atomic_bool has_news;

	pthread_mutex_t mutex;
	pthread_cond_t has_work, settled;
	struct list gpus;
	struct slab watches;
	struct list news; /* jobs */
	uint32_t sequence;
	size_t duties; /* awaited events, queued backlogs and parts in flight */
	bool is_stopping;
	struct failure fault;
};

void kvi_copier_init(struct copier *copier, uint64_t spin_time);
/* With no job left. */
void kvi_copier_destroy(struct copier *copier);

/*
 * These two call the driver, which must be loaded. One thread at a time may be in them.
 */

/* Opens the device if this is its first use. */
int kvi_copier_find_gpu(struct copier *copier, int ordinal, struct gpu **found);
/* Begins a job, which has its gpu, behind the work on a caller's stream. It keeps its event. */
int kvi_job_begin(struct copy_job *job, cu_stream stream, int32_t priority);

/* The copy may go on up to `bytes`. Less than a part may wait for more. */
void kvi_copy_allow(struct copy *copy, uint64_t bytes);
/* What has been copied is out of date, so nothing is allowed any more. */
void kvi_copy_rewind(struct copy *copy);
/* Drops the copies that haven't begun, and waits for the others. */
void kvi_job_end(struct copy_job *job);

/* A job that has moved on, with its fields brought up to date. NULL if there is none. */
struct copy_job *kvi_copier_take_news(struct copier *copier);
/* Whether a device has failed under a job. If so, this thread's error says how. */
bool kvi_copier_has_fault(struct copier *copier);
/* Whether there is news, or will be. */
bool kvi_copier_is_busy(struct copier *copier);
