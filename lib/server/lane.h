/*
 * A lane: one thread with its own links, memory and stripes, which runs a pipeline. Nothing on its
 * data path locks or blocks; other threads reach it only through these calls.
 */
#pragma once

#include "server/pipeline.h"

struct lane_config {
	struct control_client *control;
	struct messenger *messenger;
	const struct sum_kernels *kernels;
	const struct link_devices *devices;
	atomic_uint *port_lanes; /* see struct poll_group */
	hwloc_topology_t topology;
	const struct place *place;
	struct budget *budget;
	struct updaters *updaters;
	struct workqueue *supplier; /* takes the lane's index; see supplier.h */
	uint64_t pool_bytes;        /* unless less can be locked */
	unsigned index, count;
};

struct lane {
	struct lane_config config;
	struct thread thread;
	struct poll_group group;
	struct acceptor *acceptor;
	struct spin spin;
	bool stopping;
	struct pipeline pipeline;
	struct store_context stores;
	bool awaits_supplier;
	atomic_bool told_of_memlock;
	_Atomic uint64_t locked_for_objects; /* or to be, by a device that a later link opens */

	struct list outbox; /* segments for workers, under call_lock */
	atomic_bool has_segments;
	_Atomic uint64_t query;      /* 1 more than an inspector's, or 0 */
	pthread_mutex_t caller_lock; /* one call at a time */
	pthread_mutex_t call_lock;
	pthread_cond_t call_done;
	void (*_Atomic call)(struct lane *lane, void *argument);
	void *call_argument;
};

/* Close the lane whatever opening returns. */
int kvi_lane_open(struct lane *lane, const struct lane_config *config, struct address *address,
		  struct control_lane *entry);
int kvi_lane_start(struct lane *lane);
void kvi_lane_stop(struct lane *lane);
void kvi_lane_close(struct lane *lane);

/* Any other thread: puts a new region on the lane's NUMA node, and registers it. */
void kvi_lane_adopt_region(struct lane *lane, struct region *region, unsigned access);
/* Likewise, and empties the list. */
void kvi_lane_unmap_zones(struct lane *lane, struct list *zones);

/* Runs a function on the lane's thread, and waits for it. False if the lane has stopped. */
bool kvi_lane_call(struct lane *lane, void (*function)(struct lane *, void *), void *argument);
/* Returns once no link can be reading the key's value for an op that has ended. Or ALL_KEYS. */
void kvi_lane_await_acks(struct lane *lane, uint32_t key);
/* These two don't wait. */
void kvi_lane_post_segment(struct lane *lane, struct segment *segment);
void kvi_lane_post_query(struct lane *lane, uint32_t query);
/* Also once the lane has stopped. */
struct report_link kvi_lane_link_report(struct lane *lane, unsigned rank);
