/*
 * The machines and switches that a seed draws. Machines differ in all that the ends must agree on.
 */
#include "fabric.h"

enum { MOST_DRAWN_PORTS = 3, SERVICE_LEVELS = 16, SITE_PARTITION = 0x0123 };

void lay_out_plainly(struct profile *profile)
{
	profile->network = (struct network_plan){0};
	for (unsigned machine = 0; machine < MAX_MODEL_MACHINES; machine++)
		profile->machines[machine] = (struct machine_plan){
			.port_count = 1, .vendor = MELLANOX, .inline_limit = ANY_INLINE_LIMIT};
}

/* Only the subnet manager's paths tell of these. */
static void draw_site_rules(struct network_plan *network, struct port_plan *port)
{
	network->path_level = (uint8_t)draw(SERVICE_LEVELS);
	network->dropped_levels = (uint16_t) ~(1U << network->path_level);
	port->pkeys[0] = DEFAULT_PARTITION;
	port->pkeys[1] = FULL_MEMBER | SITE_PARTITION;
	port->ipoib_partition = SITE_PARTITION;
}

static void draw_ports(struct machine_plan *machine, struct port_plan port, bool has_rails)
{
	port.mtu = 512U << draw(4);
	port.needs_grh = port.is_infiniband && one_in(4);
	port.has_foreign_gids = !port.is_infiniband && one_in(4);
	port.only_roce_version = !port.is_infiniband && one_in(4);
	for (unsigned index = 0; index < MAX_MODEL_PORTS; index++) {
		port.subnet = port.manager = has_rails ? index : 0;
		port.shares_card = one_in(4);
		machine->ports[index] = port;
	}
}

void lay_out_at_random(struct profile *profile)
{
	static const uint32_t vendors[] = {MELLANOX, MELLANOX, MELLANOX, INTEL, BROADCOM};
	struct port_plan port = {.is_infiniband = one_in(2), .address = one_in(4) ? IPV6 : IPV4};
	unsigned port_count = 1 + draw(MOST_DRAWN_PORTS);
	bool has_rails = one_in(2), needs_paths = port.is_infiniband && one_in(3);

	lay_out_plainly(profile);
	if (needs_paths)
		draw_site_rules(&profile->network, &port);
	else if (port.is_infiniband && one_in(2))
		port.address = NO_ADDRESS;
	for (unsigned number = 0; number < MAX_MODEL_MACHINES; number++) {
		struct machine_plan *machine = &profile->machines[number];

		machine->port_count = port_count;
		machine->lacks_rdma_cm = !needs_paths && one_in(4);
		machine->vendor = vendors[draw(ARRAY_SIZE(vendors))];
		machine->ece_options = one_in(4) ? 0 : (uint32_t)draw(UINT8_MAX);
		draw_ports(machine, port, has_rails);
	}
}
