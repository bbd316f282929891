#include "mem/placement.h"

#include "base/error.h"

enum { GIGABITS_PER_LANE = 100 };
/* About as many cores as it takes to use up a NUMA node's memory bandwidth. */
enum { SHM_LANES_PER_NODE = 4 };

int kvi_topology_load(hwloc_topology_t *topology)
{
	if (hwloc_topology_init(topology) < 0) {
		*topology = NULL;
		return kvi_fail_errno("can't start hwloc");
	}
	/* Otherwise discovery moves the caller's thread from CPU to CPU. */
	hwloc_topology_set_flags(*topology, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
	hwloc_topology_set_cache_types_filter(*topology, HWLOC_TYPE_FILTER_KEEP_NONE);
	if (hwloc_topology_load(*topology) == 0)
		return 0;

	int status = kvi_fail_errno("hwloc can't read this machine's topology");

	hwloc_topology_destroy(*topology);
	*topology = NULL;
	return status;
}

hwloc_cpuset_t kvi_topology_allowed(hwloc_topology_t topology)
{
	hwloc_cpuset_t cpus = hwloc_bitmap_alloc();

	if (cpus && (hwloc_get_cpubind(topology, cpus, HWLOC_CPUBIND_PROCESS) < 0 ||
		     !hwloc_bitmap_intersects(cpus, hwloc_topology_get_allowed_cpuset(topology))))
		hwloc_bitmap_copy(cpus, hwloc_topology_get_allowed_cpuset(topology));
	return cpus;
}

/* Nodes that have allowed CPUs. Of several with the same CPUs (HBM, CXL), only the first. */
static unsigned usable_nodes(hwloc_topology_t topology, hwloc_const_cpuset_t allowed,
			     hwloc_obj_t nodes[MAX_LANES])
{
	hwloc_obj_t node = NULL;
	unsigned count = 0;

	while (count < MAX_LANES &&
	       (node = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_NUMANODE, node))) {
		bool usable = hwloc_bitmap_intersects(node->cpuset, allowed);

		for (unsigned i = 0; i < count; i++)
			usable = usable && !hwloc_bitmap_intersects(node->cpuset, nodes[i]->cpuset);
		if (usable)
			nodes[count++] = node;
	}
	return count;
}

static unsigned default_lanes(const struct plan_request *request, unsigned node_count)
{
	uint64_t gigabits = 0;
	uint64_t cpus = (uint64_t)hwloc_bitmap_weight(request->allowed);

	for (unsigned i = 0; i < request->nic_count; i++)
		gigabits += request->nics[i].gigabits;

	uint64_t for_nics = min_u64(gigabits / GIGABITS_PER_LANE, cpus);
	/* Over shm the lanes move every byte, on the CPUs that the waiting workers leave idle. */
	uint64_t for_shm = min_u64(min_u64(request->shm_workers, cpus),
				   (uint64_t)SHM_LANES_PER_NODE * node_count) /
			   max_u64(request->servers, 1);

	return clamp_u64(max_u64(for_nics, for_shm), node_count, MAX_LANES);
}

/* The lanes of a node take the devices near it in turn; with none near, lanes share them all. */
static int pick_nic(const struct plan_request *request, hwloc_obj_t numa, unsigned turn_on_node,
		    unsigned turn_on_host)
{
	int near[MAX_LANES];
	unsigned count = 0;
	bool choosy = false;

	for (unsigned i = 0; i < request->nic_count && count < MAX_LANES; i++) {
		if (!hwloc_bitmap_intersects(request->nics[i].cpus, numa->cpuset))
			continue;
		near[count++] = (int)i;
		choosy |= !hwloc_bitmap_isincluded(request->allowed, request->nics[i].cpus);
	}
	if (count)
		return near[(choosy ? turn_on_node : turn_on_host) % count];
	return request->nic_count ? (int)(turn_on_host % request->nic_count) : -1;
}

static hwloc_obj_t next_core(hwloc_topology_t topology, hwloc_const_cpuset_t cpus, hwloc_obj_t core)
{
	int depth = hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE);

	return hwloc_get_next_obj_covering_cpuset_by_depth(topology, cpus, depth, core);
}

static unsigned count_cores(hwloc_topology_t topology, hwloc_const_cpuset_t cpus)
{
	unsigned count = 0;

	for (hwloc_obj_t core = NULL; (core = next_core(topology, cpus, core));)
		count++;
	return count;
}

/* Keeps the cores from `first` up to `end`, counted among those that `cpus` has. */
static void keep_cores(hwloc_topology_t topology, hwloc_cpuset_t cpus, unsigned first, unsigned end)
{
	hwloc_obj_t core = NULL;

	for (unsigned i = 0; (core = next_core(topology, cpus, core)); i++)
		if (i < first || i >= end)
			hwloc_bitmap_andnot(cpus, cpus, core->cpuset);
}

/* Counts from the node's last core, since programs tend to bind their threads from the first. */
static void narrow_to_core(hwloc_topology_t topology, hwloc_cpuset_t cpus, unsigned turn)
{
	unsigned cores = count_cores(topology, cpus);

	if (cores)
		keep_cores(topology, cpus, cores - 1 - turn % cores, cores - turn % cores);
}

/*
 * The lanes of a node divide its cores. Threads that poll all look equally busy, so the kernel
 * would as gladly leave two lanes on one core, and two idle workers on the next.
 */
static void narrow_to_share(hwloc_topology_t topology, hwloc_cpuset_t cpus, unsigned index,
			    unsigned lanes)
{
	unsigned cores = count_cores(topology, cpus);

	if (lanes <= cores)
		keep_cores(topology, cpus, index * cores / lanes, (index + 1) * cores / lanes);
}

int kvi_plan_make(hwloc_topology_t topology, const struct plan_request *request, struct plan *plan)
{
	hwloc_obj_t nodes[MAX_LANES];
	unsigned node_count = usable_nodes(topology, request->allowed, nodes);

	*plan = (struct plan){0};
	if (!node_count)
		return kvi_fail(-ENODEV, "hwloc finds no NUMA node with a CPU that we may use");
	plan->count = request->lanes ? request->lanes : default_lanes(request, node_count);

	for (unsigned lane = 0; lane < plan->count; lane++) {
		struct place *place = &plan->places[lane];
		unsigned turn = request->server * plan->count + lane;

		place->numa = nodes[turn % node_count];
		place->nic = pick_nic(request, place->numa, turn / node_count, turn);
		if (request->bind == BIND_NONE)
			continue;
		place->cpus = hwloc_bitmap_alloc();
		if (!place->cpus ||
		    hwloc_bitmap_and(place->cpus, place->numa->cpuset, request->allowed) < 0)
			return kvi_fail_memory("a set of CPUs");
		if (request->bind == BIND_CORE)
			narrow_to_core(topology, place->cpus, turn / node_count);
		else
			narrow_to_share(topology, place->cpus, lane / node_count,
					div_up(plan->count - lane % node_count, node_count));
	}
	return 0;
}

void kvi_plan_destroy(struct plan *plan)
{
	for (unsigned lane = 0; lane < plan->count; lane++)
		hwloc_bitmap_free(plan->places[lane].cpus);
	plan->count = 0;
}

static bool has_one_node(hwloc_topology_t topology)
{
	return hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE) <= 1;
}

int kvi_place_enter(hwloc_topology_t topology, const struct place *place)
{
	if (!place->cpus)
		return 0;
	if (hwloc_set_cpubind(topology, place->cpus, HWLOC_CPUBIND_THREAD) < 0)
		return kvi_fail_errno("can't bind to the CPUs of NUMA node %u",
				      place->numa->os_index);
	if (!has_one_node(topology) &&
	    hwloc_set_membind(topology, place->numa->nodeset, HWLOC_MEMBIND_BIND,
			      HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET) < 0)
		return kvi_fail_errno("can't bind to the memory of NUMA node %u",
				      place->numa->os_index);
	return 0;
}

void kvi_place_memory(hwloc_topology_t topology, const struct place *place, void *start,
		      size_t bytes)
{
	if (place->cpus && !has_one_node(topology))
		hwloc_set_area_membind(topology, start, bytes, place->numa->nodeset,
				       HWLOC_MEMBIND_BIND, HWLOC_MEMBIND_BYNODESET);
}

void kvi_place_memory_here(hwloc_topology_t topology, void *start, size_t bytes)
{
	hwloc_cpuset_t here = has_one_node(topology) ? NULL : hwloc_bitmap_alloc();

	if (here && hwloc_get_last_cpu_location(topology, here, HWLOC_CPUBIND_THREAD) == 0)
		hwloc_set_area_membind(topology, start, bytes, here, HWLOC_MEMBIND_BIND, 0);
	hwloc_bitmap_free(here);
}
