/*
 * All the links of one lane or one worker, with their reactor and their registered memory. One
 * thread at a time may use a poll group, except where a call says otherwise.
 *
 * A turn of the loop polls, handles the transfers that have finished, and flushes. To sleep, arm
 * the poll group, and if that finds nothing to do, wait and dispatch.
 */
#pragma once

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "base/log.h"
#include "base/reactor.h"
#include "mem/region.h"

struct link_context;
struct link_nic;
struct link_handler;

/* Every registered region, and every device that it is registered with; see registry.c. */
struct registry {
	pthread_rwlock_t nics_lock;
	struct link_nic *nics[MAX_DEVICES];
	unsigned nic_count;
	pthread_mutex_t regions_lock;
	struct list regions;
};

struct poll_group {
	const struct options *options;
	const struct logger *logger;
	const struct link_handler *handler;
	unsigned link_count;   /* that it will have: they share its budgets */
	unsigned peer_count;   /* other workers, to which a worker may make links as well */
	unsigned siblings;     /* the server's other poll groups, which share the process's */
	uint64_t peer_timeout; /* the job's, which may be shorter than the option */
	/*
	 * Who divides a port's read_bytes: the host's roles, this role's processes, and its lanes.
	 */
	unsigned port_roles, port_processes;
	atomic_uint *port_lanes; /* by device; NULL at a worker */

	struct reactor reactor;
	struct list dirty;         /* links with something to flush */
	struct list finished;      /* transfers, for the owner to take */
	unsigned socket_links;     /* whose data only the kernel reveals */
	unsigned backlogged_links; /* whose frames leave only while somebody polls */
	unsigned turns;
	uint64_t next_poll;                             /* once armed: a sleep must end by then */
	struct link_context *contexts[TRANSPORT_COUNT]; /* NULL until a link needs one */
	struct registry registry;
};

/* The caller has set the fields before `reactor`. Close the poll group whatever this returns. */
int kvi_poll_group_open(struct poll_group *group);
/* After every link is closed, and every region is deregistered. */
void kvi_poll_group_close(struct poll_group *group);

/* Returns whether anything happened. */
bool kvi_poll_group_poll(struct poll_group *group);
void kvi_poll_group_flush(struct poll_group *group);
/* False if there turned out to be work, and the caller must not sleep. */
bool kvi_poll_group_arm(struct poll_group *group);
/* Arms, waits and dispatches. */
void kvi_poll_group_sleep(struct poll_group *group, uint64_t deadline);

/* Any thread: ends the current or the next wait. */
static inline void poll_group_wake(const struct poll_group *group)
{
	kvi_doorbell_ring(group->reactor.doorbell);
}

/*
 * Registers a region with every device that the poll group's links use, now or later. `access` is
 * of enum region_access; memory that turns out to be read-only gets remote reads alone. After an
 * error the region still works, by streaming, and the message gives the remedy.
 *
 * Any thread may call these two, with no lock of the poll group's owner, while no transfer uses the
 * region. They may take long. The region stays at its address until it is deregistered, even after
 * an error. Deregistering one that never was registered is harmless.
 */
int kvi_poll_group_register(struct poll_group *group, struct region *region, unsigned access);
void kvi_poll_group_deregister(struct poll_group *group, struct region *region);
/*
 * Any thread: the CPUs near the devices in use. False unless they are known, and the same for all.
 */
bool kvi_poll_group_nic_cpus(struct poll_group *group, cpu_set_t *cpus);
/* How large a fixed pool can count on being registered; UINT64_MAX if no device is or may be used.
 */
uint64_t kvi_poll_group_pool_limit(const struct poll_group *group, bool may_get_nic);
