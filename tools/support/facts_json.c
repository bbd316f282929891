#include "facts_json.h"

#include <arpa/inet.h>

static json_t *text_or_null(const char *text)
{
	return *text ? string_of(text) : json_null();
}

static json_t *limit_json(uint64_t limit)
{
	return limit == UNLIMITED ? json_string("unlimited") : json_integer((json_int_t)limit);
}

/* Takes the item. An array that misses one becomes NULL, which fails the json_pack that gets it. */
static void append(json_t **array, json_t *item)
{
	if (json_array_append_new(*array, item) < 0) {
		json_decref(*array);
		*array = NULL;
	}
}

/* clang-format off */

static json_t *pcie_link_json(struct pcie_link link)
{
	if (!link.width)
		return json_null();
	return json_pack("{si sf}", "width", link.width,
			 "gigatransfers", link.megatransfers / 1000.0);
}

static json_t *pcie_json(const struct pcie_facts *pcie)
{
	if (!pcie->card[0])
		return json_null();
	return json_pack("{so so so so so}",
		"card", string_of(pcie->card),
		"current", pcie_link_json(pcie->current),
		"best", pcie_link_json(pcie->best),
		"slowest_bridge", text_or_null(pcie->bridge),
		"at_bridge", pcie_link_json(pcie->at_bridge));
}

static json_t *bond_json(const struct bond_facts *bond)
{
	if (!bond->name[0])
		return json_null();
	return json_pack("{so so si si sb}",
		"name", string_of(bond->name),
		"mode", string_of(bond->mode),
		"members", bond->members,
		"active", bond->active,
		"spans_cards", bond->spans_cards);
}

static json_t *roce_json(const struct port_facts *port)
{
	if (port->fabric != FABRIC_ROCE)
		return json_null();
	return json_pack("{sb sb si si si}",
		"v1", port->roce_versions & ROCE_V1,
		"v2", port->roce_versions & ROCE_V2,
		"rdma_cm_version", port->cm_roce_version,
		"rdma_cm_traffic_class", port->cm_traffic_class,
		"forced_traffic_class", port->forced_traffic_class);
}

static json_t *near_nodes_json(const struct host_facts *host, const struct port_facts *port)
{
	json_t *nodes = json_array();

	for (unsigned i = 0; i < host->node_count; i++)
		if (port->near_nodes >> i & 1)
			append(&nodes, json_integer(host->nodes[i].index));
	return nodes;
}

/* As ibv_port_state_str, which a host without libibverbs lacks. */
static const char *state_name(enum ibv_port_state state)
{
	static const char *const names[] = {
		"no state change (NOP)", "down", "init", "armed", "active", "active defer",
	};

	return (unsigned)state < ARRAY_SIZE(names) ? names[state] : "unknown";
}

static json_t *port_json(const struct host_facts *host, const struct port_facts *port)
{
	static const char *const fabrics[] = {
		[FABRIC_UNKNOWN] = "unknown", [FABRIC_INFINIBAND] = "InfiniBand",
		[FABRIC_ROCE] = "RoCE", [FABRIC_OTHER] = "other",
	};

	return json_pack("{so si ss ss sb sb sb si si si so so so si so so si so so so so}",
		"device", string_of(port->device),
		"port", port->number,
		"fabric", fabrics[port->fabric],
		"state", state_name(port->state),
		"usable", port->allowed,
		"spare", port->spare,
		"emulated", port->emulated,
		"megabits", port->megabits,
		"mtu", port->mtu,
		"max_mtu", port->max_mtu,
		"firmware", text_or_null(port->firmware),
		"driver", text_or_null(port->driver),
		"interface", text_or_null(port->interface),
		"interface_mtu", port->interface_mtu,
		"address", text_or_null(port->address),
		"gid", text_or_null(port->gid),
		"gid_index", port->gid_index,
		"roce", roce_json(port),
		"bond", bond_json(&port->bond),
		"pcie", pcie_json(&port->pcie),
		"numa_nodes", near_nodes_json(host, port));
}

static json_t *settings_json(const int settings[IP_SETTING_COUNT])
{
	json_t *object = json_object();

	for (enum ip_setting i = 0; i < IP_SETTING_COUNT; i++)
		if (json_object_set_new(object, ip_setting_names[i], json_integer(settings[i]))) {
			json_decref(object);
			return NULL;
		}
	return object;
}

static json_t *ip_json(const struct ip_facts *ip)
{
	char address[INET_ADDRSTRLEN];

	return json_pack("{so ss si sb sb sb so}",
		"interface", string_of(ip->interface),
		"address", inet_ntop(AF_INET, &ip->address, address, sizeof(address)),
		"prefix", ip->prefix,
		"in_vrf", ip->vrf,
		"has_own_route", ip->has_own_route,
		"has_gateway", ip->has_gateway,
		"settings", settings_json(ip->settings));
}

json_t *facts_json(const struct host_facts *host, const struct rdma_facts *rdma)
{
	json_t *numa = json_array(), *ports = json_array(), *ips = json_array();

	for (const struct numa_node *at = host->nodes; at < host->nodes + host->node_count; at++)
		append(&numa, json_pack("{si si si sI}", "node", at->index, "cpus", at->cpus,
					"allowed_cpus", at->allowed_cpus,
					"bytes", (json_int_t)at->bytes));
	for (unsigned i = 0; i < rdma->port_count; i++)
		append(&ports, port_json(host, &rdma->ports[i]));
	for (unsigned i = 0; i < rdma->ip_count; i++)
		append(&ips, ip_json(&rdma->ips[i]));
	return json_pack("{so so so so so sb so so so}",
		"system", string_of(host->system.text),
		"cpu", string_of(host->cpu_model.text),
		"numa", numa,
		"memlock", limit_json(host->memlock.soft),
		"descriptors", limit_json(host->descriptors.soft),
		"rdma_cm", rdma->uses_cm,
		"ports", ports,
		"ipv4", ips,
		"ipv4_all", settings_json(rdma->all_settings));
}

/* clang-format on */
