#include "mem/placement.h"

#include "base/error.h"
#include "mem/region.h"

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

/* A NUMA node, and a port, with what has been dealt to it so far. */
struct node_tally {
	hwloc_obj_t numa;
	unsigned cpus, lanes;
	uint64_t megabits;
};

struct port_tally {
	uint64_t near; /* a bit for each node that may have its lanes */
	unsigned megabits, lanes;
};
_Static_assert(MAX_LANES <= 64, "a node has a bit");

struct machine {
	struct node_tally nodes[MAX_LANES];
	struct port_tally ports[MAX_DEVICES];
	unsigned node_count, port_count;
};

/* Where one lane goes. */
struct seat {
	unsigned node;
	int port;
};

static unsigned count_common(hwloc_const_cpuset_t some, hwloc_const_cpuset_t others)
{
	unsigned count = 0;

	for (int cpu = -1; (cpu = hwloc_bitmap_next(some, cpu)) >= 0;)
		count += hwloc_bitmap_isset(others, (unsigned)cpu);
	return count;
}

/* Nodes that have allowed CPUs. Of several with the same CPUs (HBM, CXL), only the first. */
static void find_nodes(hwloc_topology_t topology, hwloc_const_cpuset_t allowed,
		       struct machine *machine)
{
	hwloc_obj_t numa = NULL;

	while (machine->node_count < MAX_LANES &&
	       (numa = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_NUMANODE, numa))) {
		unsigned cpus = count_common(numa->cpuset, allowed);

		for (unsigned i = 0; i < machine->node_count; i++)
			if (hwloc_bitmap_intersects(numa->cpuset, machine->nodes[i].numa->cpuset))
				cpus = 0;
		if (cpus)
			machine->nodes[machine->node_count++] =
				(struct node_tally){.numa = numa, .cpus = cpus};
	}
}

/*
 * A port with no allowed CPU near it gets no lanes, unless all are like that. One of unknown speed
 * counts as the slowest of the others.
 */
static void find_ports(const struct plan_request *request, struct machine *machine)
{
	unsigned slowest = 0;
	bool any_near = false;

	machine->port_count = request->nic_count;
	for (unsigned i = 0; i < machine->port_count; i++) {
		const struct nic *nic = &request->nics[i];

		for (unsigned node = 0; node < machine->node_count; node++)
			if (hwloc_bitmap_intersects(nic->cpus, machine->nodes[node].numa->cpuset))
				machine->ports[i].near |= UINT64_C(1) << node;
		any_near |= machine->ports[i].near != 0;
		if (nic->megabits && (!slowest || nic->megabits < slowest))
			slowest = nic->megabits;
	}
	for (unsigned i = 0; i < machine->port_count; i++) {
		machine->ports[i].megabits =
			max_u64(request->nics[i].megabits, max_u64(slowest, 1));
		if (!any_near)
			machine->ports[i].near = UINT64_MAX;
	}
}

static bool is_near(const struct port_tally *port, unsigned node)
{
	return port->near >> node & 1;
}

/* A CPU for each lane, except that slow ports may share one: each needs a lane to be used. */
static bool has_room(const struct machine *machine, struct seat seat)
{
	const struct node_tally *node = &machine->nodes[seat.node];

	return node->lanes < node->cpus || (!machine->ports[seat.port].lanes &&
					    node->megabits < (uint64_t)node->cpus * CORE_MEGABITS);
}

static bool is_wanted(const struct machine *machine, struct seat seat)
{
	const struct port_tally *port = &machine->ports[seat.port];
	uint64_t lanes = ((uint64_t)port->megabits + LANE_MEGABITS / 2) / LANE_MEGABITS;

	return has_room(machine, seat) &&
	       (port->lanes < max_u64(lanes, 1) || !machine->nodes[seat.node].lanes);
}

/* The next lane relieves the port whose lanes carry the most, from the emptiest node near it. */
static bool is_better(const struct machine *machine, struct seat a, struct seat b)
{
	const struct port_tally *port_a = &machine->ports[a.port],
				*port_b = &machine->ports[b.port];
	const struct node_tally *node_a = &machine->nodes[a.node],
				*node_b = &machine->nodes[b.node];
	uint64_t need_a = (uint64_t)port_a->megabits * port_b->lanes;
	uint64_t need_b = (uint64_t)port_b->megabits * port_a->lanes;

	if (is_wanted(machine, a) != is_wanted(machine, b))
		return is_wanted(machine, a);
	if (has_room(machine, a) != has_room(machine, b))
		return has_room(machine, a);
	if (need_a != need_b)
		return need_a > need_b;
	if (port_a->megabits != port_b->megabits)
		return port_a->megabits > port_b->megabits;
	return node_a->lanes * node_b->cpus < node_b->lanes * node_a->cpus;
}

/* Among equals it takes the first from `start` on, so that a host's servers choose differently. */
static struct seat best_seat(const struct machine *machine, unsigned start)
{
	struct seat best = {.port = -1};

	for (unsigned i = 0; i < machine->port_count; i++) {
		for (unsigned k = 0; k < machine->node_count; k++) {
			const struct seat seat = {(start + k) % machine->node_count,
						  (int)((start + i) % machine->port_count)};

			if (is_near(&machine->ports[seat.port], seat.node) &&
			    (best.port < 0 || is_better(machine, seat, best)))
				best = seat;
		}
	}
	return best;
}

static void take_seat(struct machine *machine, struct seat seat)
{
	machine->nodes[seat.node].lanes++;
	if (seat.port < 0)
		return;
	machine->ports[seat.port].lanes++;
	machine->nodes[seat.node].megabits += machine->ports[seat.port].megabits;
}

static unsigned lanes_for_ports(struct machine machine)
{
	unsigned lanes = 0;

	for (struct seat seat; is_wanted(&machine, seat = best_seat(&machine, 0)); lanes++)
		take_seat(&machine, seat);
	return lanes;
}

/* Over shm the lanes move every byte, on the CPUs that the waiting workers leave idle. */
static unsigned lanes_for_shm(const struct plan_request *request, const struct machine *machine)
{
	uint64_t cpus = (uint64_t)hwloc_bitmap_weight(request->allowed);

	return min_u64(min_u64(request->shm_workers, cpus),
		       (uint64_t)SHM_LANES_PER_NODE * machine->node_count) /
	       max_u64(request->servers, 1);
}

/* Where something is short: a lane for each node, or for each core's worth. */
static unsigned fewest_lanes(const struct plan_request *request, const struct machine *machine)
{
	uint64_t megabits = 0;

	for (unsigned i = 0; i < request->nic_count; i++)
		megabits += request->nics[i].megabits;
	return max_u64(megabits / CORE_MEGABITS, machine->node_count);
}

static bool ports_matter(const struct plan_request *request)
{
	return request->nic_count && (!request->shm_workers || request->elastic);
}

static unsigned count_lanes(const struct plan_request *request, const struct machine *machine,
			    unsigned alike)
{
	uint64_t lanes = machine->node_count, fewest = fewest_lanes(request, machine);

	if (request->lanes)
		return request->lanes;
	if (ports_matter(request))
		lanes = div_up(lanes_for_ports(*machine), alike);
	if (request->affordable_lanes)
		lanes = min_u64(lanes, max_u64(request->affordable_lanes,
					       max_u64(fewest, request->nic_count)));
	if (request->fixed_tcp_ports)
		lanes = min_u64(lanes, max_u64(request->free_tcp_ports, fewest));
	else
		lanes = max_u64(lanes, lanes_for_shm(request, machine));
	return min_u64(lanes, MAX_LANES);
}

/* Where ports don't matter the lanes take the nodes in turn, and each has a port just in case. */
static struct seat seat_in_turn(const struct machine *machine, unsigned turn)
{
	struct seat seat = {turn % machine->node_count, -1};

	for (unsigned i = 0; i < machine->port_count; i++) {
		unsigned port = (turn + i) % machine->port_count;

		if (seat.port < 0 || (is_near(&machine->ports[port], seat.node) &&
				      !is_near(&machine->ports[seat.port], seat.node)))
			seat.port = (int)port;
	}
	return seat;
}

/* The lane is number `index` of the `lanes` on its node, and others' lanes took `taken` cores. */
static int bind_place(hwloc_topology_t topology, const struct plan_request *request,
		      struct place *place, unsigned index, unsigned lanes, unsigned taken)
{
	if (request->bind == BIND_NONE)
		return 0;
	place->cpus = hwloc_bitmap_alloc();
	if (!place->cpus ||
	    hwloc_bitmap_and(place->cpus, place->numa->cpuset, request->allowed) < 0)
		return kvi_fail_memory("a set of CPUs");
	if (request->bind == BIND_CORE)
		narrow_to_core(topology, place->cpus, taken + index);
	else
		narrow_to_share(topology, place->cpus, index, lanes);
	return 0;
}

/* Servers that are alike deal the same lanes for the whole host, and take them in turn. */
int kvi_plan_make(hwloc_topology_t topology, const struct plan_request *request, struct plan *plan)
{
	struct machine machine = {0};
	unsigned nodes[MAX_LANES] = {0}, indices[MAX_LANES] = {0};
	int status = 0;

	*plan = (struct plan){0};
	find_nodes(topology, request->allowed, &machine);
	if (!machine.node_count)
		return kvi_fail(-ENODEV, "hwloc finds no NUMA node with a CPU that we may use");
	find_ports(request, &machine);

	bool by_ports = ports_matter(request);
	unsigned alike = by_ports && request->alike ? request->alike : 1;

	plan->count = count_lanes(request, &machine, alike);

	unsigned own = alike > 1 ? request->alike_before : 0;
	unsigned start = alike > 1 ? 0 : request->server, before = start * plan->count;

	for (unsigned turn = 0; turn < alike * plan->count; turn++) {
		struct seat seat = by_ports ? best_seat(&machine, start)
					    : seat_in_turn(&machine, before + turn);
		unsigned lane = turn / alike;

		if (turn % alike == own) {
			plan->places[lane] = (struct place){
				.numa = machine.nodes[seat.node].numa,
				.nic = seat.port,
				.megabits = by_ports ? request->nics[seat.port].megabits : 0};
			nodes[lane] = seat.node;
			indices[lane] = machine.nodes[seat.node].lanes;
		}
		take_seat(&machine, seat);
	}
	for (unsigned lane = 0; !status && lane < plan->count; lane++)
		status = bind_place(topology, request, &plan->places[lane], indices[lane],
				    machine.nodes[nodes[lane]].lanes,
				    (before + machine.node_count - 1 - nodes[lane]) /
					    machine.node_count);
	return status;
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

void kvi_place_memory_near(hwloc_topology_t topology, hwloc_const_cpuset_t cpus, void *start,
			   size_t bytes)
{
	hwloc_cpuset_t here = has_one_node(topology) ? NULL : hwloc_bitmap_alloc();

	if (here && hwloc_get_last_cpu_location(topology, here, HWLOC_CPUBIND_THREAD) == 0)
		hwloc_set_area_membind(topology, start, bytes,
				       cpus && !hwloc_bitmap_intersects(here, cpus) ? cpus : here,
				       HWLOC_MEMBIND_BIND, 0);
	hwloc_bitmap_free(here);
}
