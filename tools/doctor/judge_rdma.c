/* A port's checks go from the device upwards, and stop at the first that explains the rest. */
#include "judge.h"

#define AMPLE_MEMLOCK GiB

struct verdict {
	struct report *report;
	const struct port_facts *port;
	struct phrase name;
	enum grade unusable; /* a dead port beside one that works is no cause for alarm */
};

static bool judge_device(const struct verdict *verdict)
{
	const struct port_facts *port = verdict->port;
	struct report *report = verdict->report;

	if (port->fabric == FABRIC_INFINIBAND || port->fabric == FABRIC_ROCE)
		return true;
	if (port->fabric == FABRIC_OTHER) {
		report_add(report, GRADE_NOTE, "device",
			   "%s is neither InfiniBand nor RoCE, so it is passed over", port->device);
		report_remedy(report, "if the card can do RoCE too, switch it to that");
	} else if (!port->has_device_file) {
		report_add(report, verdict->unusable, "device", "%s has no file in /dev/infiniband",
			   port->device);
		report_remedy(report, "`modprobe ib_uverbs`; start a container with "
				      "`--device /dev/infiniband`");
	} else if (port->open_error) {
		report_add(report, verdict->unusable, "device", "%s can't be opened: %s",
			   port->device, strerror(port->open_error));
		report_remedy(report, "give this user read and write access to /dev/infiniband/*, "
				      "and see dmesg for the driver's errors");
	} else {
		report_add(report, verdict->unusable, "device",
			   "the kernel has %s, but libibverbs can't use it", port->device);
		report_remedy(report, "install its provider (Debian: ibverbs-providers), and give "
				      "this user read and write access to /dev/infiniband/*");
	}
	return false;
}

static bool judge_state(const struct verdict *verdict)
{
	const struct port_facts *port = verdict->port;
	const char *fabric = port->fabric == FABRIC_ROCE ? "RoCE" : "InfiniBand";
	struct report *report = verdict->report;
	struct phrase speed = {""};

	if (port->state == IBV_PORT_ACTIVE) {
		if (port->megabits)
			speed = phrase_of(" at %s", rate_text(port->megabits).text);
		report_add(report, GRADE_OK, "port", "%s (%s) is active%s%s%s%s%s",
			   verdict->name.text, fabric, speed.text,
			   port->driver[0] ? "; driver " : "", port->driver,
			   port->firmware[0] ? ", firmware " : "", port->firmware);
		return true;
	}

	bool has_link = port->state == IBV_PORT_INIT || port->state == IBV_PORT_ARMED;

	report_add(report, verdict->unusable, "port", "%s (%s) %s", verdict->name.text, fabric,
		   has_link ? "has a link, but isn't active" : "is down");
	if (port->fabric == FABRIC_INFINIBAND && has_link)
		report_remedy(report, "start a subnet manager, on the switch or with opensm");
	else if (port->fabric == FABRIC_ROCE && port->interface[0] && !port->interface_up)
		report_remedy(report, "`ip link set %s up`", port->interface);
	else if (port->fabric == FABRIC_INFINIBAND && port->physical_state == PHYSICAL_DISABLED)
		report_remedy(report, "it is disabled: enable it with ibportstate");
	else
		report_remedy(report, "check the cable, and the switch's port");
	return false;
}

/* Says why the library passes over an active port, if it does. */
static bool judge_address(const struct verdict *verdict)
{
	const struct port_facts *port = verdict->port;
	const char *name = verdict->name.text;
	struct report *report = verdict->report;

	if (port->reachable)
		return true;
	if (port->gid[0] || port->fabric == FABRIC_INFINIBAND) {
		report_add(report, verdict->unusable, "device",
			   "%s is left out, since a process takes only so many ports, the fastest",
			   name);
		report_remedy(report, "name the ones to use in the device option");
	} else if (!port->interface[0]) {
		report_add(report, verdict->unusable, "gid",
			   "%s has no network interface here, and a RoCE port needs an IP address",
			   name);
		report_remedy(report, "start a container with `--network host`");
	} else if (!port->interface_up) {
		report_add(report, verdict->unusable, "gid", "%s's interface, %s, is down", name,
			   port->interface);
		report_remedy(report, "`ip link set %s up`", port->interface);
	} else if (!port->address[0]) {
		report_add(report, verdict->unusable, "gid",
			   "%s's interface, %s, has no IP address, or only a link-local one", name,
			   port->interface);
		report_remedy(report, "`ip address add ADDRESS/PREFIX dev %s`", port->interface);
	} else {
		report_add(report, GRADE_WARNING, "gid", "%s has no GID for its address, %s on %s",
			   name, port->address, port->interface);
		report_remedy(report, "its GID table may be full: remove spare addresses");
	}
	return false;
}

static void describe_gid(const struct verdict *verdict)
{
	const struct port_facts *port = verdict->port;
	const char *name = verdict->name.text;
	struct report *report = verdict->report;

	if (port->fabric == FABRIC_ROCE)
		report_add(report, GRADE_OK, "gid", "%s has GID %u, %s (RoCE v%d), for %s on %s",
			   name, port->gid_index, port->gid, port->roce_versions & ROCE_V2 ? 2 : 1,
			   port->address, port->interface);
	else if (port->address[0])
		report_add(report, GRADE_OK, "ipoib", "%s has GID %s, and address %s on %s", name,
			   port->gid, port->address, port->interface);
	else
		report_add(report, GRADE_OK, "ipoib",
			   "%s has GID %s, and no IPoIB address. Its links need none, but only the "
			   "service_level and partition options can then change those",
			   name, port->gid);
}

static bool judge_use(const struct verdict *verdict)
{
	const struct port_facts *port = verdict->port;
	struct report *report = verdict->report;

	if (!port->allowed) {
		report_add(report, GRADE_NOTE, "device", "the options rule out %s",
			   verdict->name.text);
		report_remedy(report, "to use it, add %s to the device option", port->device);
	} else if (port->spare) {
		report_add(report, GRADE_NOTE, "spare",
			   "%s gets no lanes, and is only a last resort, since other ports are "
			   "much faster or of a better fabric",
			   verdict->name.text);
		report_remedy(report,
			      "to use it too, list it with the others in the device option");
	}
	return is_in_use(port);
}

static void judge_mtu(const struct verdict *verdict)
{
	const struct port_facts *port = verdict->port;
	struct report *report = verdict->report;

	if (port->mtu >= port->max_mtu) {
		report_add(report, GRADE_OK, "mtu", "%s sends packets of %u bytes",
			   verdict->name.text, port->mtu);
		return;
	}
	report_add(report, GRADE_NOTE, "mtu", "%s sends packets of %u bytes, and could send %u",
		   verdict->name.text, port->mtu, port->max_mtu);
	if (port->fabric == FABRIC_ROCE)
		report_remedy(report,
			      "%s has an MTU of %u. If every switch and host carries jumbo frames, "
			      "`ip link set %s mtu 9000`",
			      port->interface, port->interface_mtu, port->interface);
	else
		report_remedy(report, "raise the MTU of the switch's port");
}

static struct phrase nodes_text(const struct host_facts *host, uint64_t nodes)
{
	struct phrase phrase = {""};

	for (unsigned i = 0; i < host->node_count; i++)
		if (nodes >> i & 1)
			kvi_text_append(phrase.text, sizeof(phrase.text), "%s%u",
					phrase.text[0] ? "," : "", host->nodes[i].index);
	return phrase;
}

static void judge_locality(struct report *report, const struct host_facts *host,
			   const struct rdma_facts *rdma)
{
	uint64_t all = 0, ours = 0, served = 0;

	for (unsigned i = 0; i < host->node_count; i++) {
		const struct numa_node *node = host->nodes + i;

		all |= (uint64_t)(node->cpus > 0) << i;
		ours |= (uint64_t)(node->allowed_cpus > 0) << i;
	}
	for (unsigned i = 0; i < rdma->port_count; i++) {
		const struct port_facts *port = &rdma->ports[i];

		if (!is_in_use(port))
			continue;
		served |= port->near_nodes;
		if (host->node_count == 1)
			continue;
		if ((port->near_nodes & all) == all)
			report_add(report, GRADE_OK, "locality",
				   "%s is as near to one NUMA node as to another", port->device);
		else if (port->near_nodes)
			report_add(report, GRADE_OK, "locality", "%s is on NUMA node %s",
				   port->device, nodes_text(host, port->near_nodes).text);
	}
	/* Lanes go beside their card by themselves, if they may. */
	if (!ours || ours & served)
		return;
	report_add(report, GRADE_WARNING, "locality",
		   "no usable RDMA port is near NUMA node %s, where this process must run, so its "
		   "traffic crosses between the nodes",
		   nodes_text(host, ours).text);
	if (served)
		report_remedy(report,
			      "let the job use the CPUs of node %s too: `mpirun --bind-to none`, "
			      "`srun --cpu-bind=none`, or no taskset",
			      nodes_text(host, served).text);
	else
		report_remedy(report,
			      "widen the cpuset of this job or container to the card's node");
}

static void judge_memlock(struct report *report, struct limit limit, bool matters)
{
	if (limit.soft == UNLIMITED) {
		report_add(report, GRADE_OK, "memlock", "unlimited");
		return;
	}
	if (!matters) {
		report_add(report, GRADE_OK, "memlock", "%s, which only RDMA would need",
			   kvi_bytes_text(limit.soft).text);
		return;
	}
	report_add(report, limit.soft < AMPLE_MEMLOCK ? GRADE_WARNING : GRADE_NOTE, "memlock",
		   "a process may lock %s; buffers and values beyond that are copied, which is "
		   "slower, and a link whose rings don't fit falls back to TCP",
		   kvi_bytes_text(limit.soft).text);
	if (limit.hard == UNLIMITED)
		report_remedy(report, "`ulimit -l unlimited`");
	else
		report_remedy(report,
			      "set memlock to unlimited in /etc/security/limits.conf, or use "
			      "systemd's LimitMEMLOCK=infinity or Docker's "
			      "`--ulimit memlock=-1`");
}

static void judge_no_usable_port(struct report *report, const struct host_facts *host,
				 const struct rdma_facts *rdma)
{
	bool demanded = host->transport == TRANSPORT_RDMA;
	const char *effect = demanded ? "but transport is rdma" : "so jobs use TCP between hosts";
	enum grade grade = rdma->port_count ? GRADE_WARNING : GRADE_NOTE;
	bool ruled_out = false;

	for (unsigned i = 0; i < rdma->port_count; i++)
		ruled_out |= rdma->ports[i].reachable;
	report_add(report, demanded ? GRADE_FAILURE : grade, "rdma", "%s, %s",
		   rdma->port_count ? "no RDMA port is usable" : "there is no RDMA device", effect);
	if (rdma->no_verbs_library[0])
		report_remedy(report, "%s", rdma->no_verbs_library);
	else if (ruled_out)
		report_remedy(report, "the device or interface option, or roce_version, rules out "
				      "the ports that work: correct or unset it");
	else if (rdma->port_count)
		report_remedy(report, "follow the remedy for one of the ports");
	else
		report_remedy(report, "if there is a card, load its driver (`lspci -k` shows it). "
				      "Without one, Soft-RoCE can stand in for tests");
}

void judge_rdma(struct report *report, const struct host_facts *host, const struct rdma_facts *rdma)
{
	bool any_usable = false;

	for (unsigned i = 0; i < rdma->port_count; i++)
		any_usable |= rdma->ports[i].allowed;
	/* Without libibverbs, nothing is known of a port but its name. */
	for (unsigned i = 0; i < rdma->port_count && !rdma->no_verbs_library[0]; i++) {
		const struct port_facts *port = &rdma->ports[i];
		struct verdict verdict = {report, port,
					  .unusable = any_usable ? GRADE_NOTE : GRADE_WARNING};

		verdict.name = port_name(port);
		if (!judge_device(&verdict) || !judge_state(&verdict) || !judge_address(&verdict))
			continue;
		describe_gid(&verdict);
		if (port->roce_versions && (is_in_use(port) || rdma->roce_version))
			judge_roce_version(report, rdma, port);
		if (!judge_use(&verdict))
			continue;
		judge_mtu(&verdict);
		judge_bond(report, port);
		judge_pcie(report, rdma, port);
	}
	if (any_usable && rdma->no_cm_library[0]) {
		report_add(report, GRADE_WARNING, "rdma_cm",
			   "links do without it, and take their service level, partition and "
			   "traffic class from the options alone");
		report_remedy(report, "%s", rdma->no_cm_library);
	} else if (any_usable && rdma->cm_error) {
		report_add(report, GRADE_OK, "rdma_cm",
			   "it can't be opened (%s). Links do without it, and take their service "
			   "level, partition and traffic class from the options alone",
			   strerror(rdma->cm_error));
	}
	judge_traffic_class(report, rdma);
	judge_arp(report, rdma);
	judge_routes(report, rdma);
	if (any_usable)
		judge_locality(report, host, rdma);
	else
		judge_no_usable_port(report, host, rdma);
	judge_memlock(report, host->memlock, rdma->port_count > 0);
}
