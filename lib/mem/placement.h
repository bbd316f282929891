/* Which CPUs, NUMA node and RDMA device each lane gets. The machine is an input, through hwloc. */
#pragma once

#include <hwloc.h>

#include "base/options.h"

enum {
	/* A lane for this much of a port leaves its core time for an optimizer. */
	LANE_MEGABITS = 50000,
	/* About the most that a core sums. */
	CORE_MEGABITS = 100000,
};

/* A port that may have lanes. */
struct nic {
	hwloc_cpuset_t cpus; /* those near it */
	unsigned megabits;   /* per second; 0 if unknown */
};

struct place {
	hwloc_obj_t numa;
	hwloc_cpuset_t cpus; /* NULL: not bound */
	int nic;             /* an index, or -1 if there is none */
	unsigned megabits;   /* of that port; 0 if unknown, or if no data will pass it */
};

struct plan_request {
	unsigned lanes; /* 0: from the machine */
	enum binding bind;
	unsigned server; /* how many servers on this host come before this one */
	unsigned alike;  /* the host's servers with the same CPUs and ports, this one included */
	unsigned alike_before; /* how many of those come before this one */
	hwloc_const_cpuset_t allowed;
	const struct nic *nics;
	unsigned nic_count;   /* at most MAX_DEVICES */
	unsigned shm_workers; /* all of the job's, if shm is how all reach this server; else 0 */
	unsigned servers;     /* in the job */
	bool elastic;         /* so workers may yet come from other hosts */
	bool fixed_tcp_ports;
	unsigned free_tcp_ports;   /* of those, how many this server can count on */
	unsigned affordable_lanes; /* in locked memory and descriptors; 0 is no limit */
};

struct plan {
	struct place places[MAX_LANES];
	unsigned count;
};

int kvi_topology_load(hwloc_topology_t *topology);
/* The CPUs that this process may use. NULL when memory runs out. */
hwloc_cpuset_t kvi_topology_allowed(hwloc_topology_t topology);

int kvi_plan_make(hwloc_topology_t topology, const struct plan_request *request, struct plan *plan);
void kvi_plan_destroy(struct plan *plan);

/* Binds the calling thread, and what it allocates from now on. */
int kvi_place_enter(hwloc_topology_t topology, const struct place *place);
/* These only state a preference, so that a full node is slow rather than fatal. */
void kvi_place_memory(hwloc_topology_t topology, const struct place *place, void *start,
		      size_t bytes);
/* On the caller's NUMA node, if that is among these CPUs or they are NULL; otherwise on theirs. */
void kvi_place_memory_near(hwloc_topology_t topology, hwloc_const_cpuset_t cpus, void *start,
			   size_t bytes);
