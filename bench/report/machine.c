#include "machine.h"

#include <dlfcn.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "document.h"
#include "support/facts.h"
#include "support/forked.h"

#define TIME_TO_LOOK (60 * SECOND)

#ifdef __clang__
#define COMPILER "clang " __clang_version__
#else
#define COMPILER "gcc " __VERSION__
#endif

struct findings {
	struct host_facts host;
	struct rdma_facts rdma;
};

static void look(const void *task, int fd)
{
	static struct findings found;

	(void)task;
	gather_host(&found.host);
	gather_rdma(&found.host, &found.rdma);
	forked_reply(fd, &found, sizeof(found));
}

/* QEMU's translator names itself where a hypervisor would. */
static bool cpu_is_emulated(void)
{
#ifdef __x86_64__
	unsigned highest, name[3];

	__cpuid(0x40000000, highest, name[0], name[1], name[2]);
	return highest && !memcmp(name, "TCGTCGTCGTCG", sizeof(name));
#else
	return false;
#endif
}

/* rdma-core has no call for its version, but 44.0 installs libibverbs.so.1.14.44.0. */
static json_t *rdma_core_version(void)
{
	char path[PATH_MAX];
	unsigned major, minor;
	Dl_info library;

	if (dladdr(dlsym(RTLD_NEXT, "ibv_fork_init"), &library) &&
	    realpath(library.dli_fname, path) &&
	    /* NOLINTNEXTLINE(cert-err34-c): a name that doesn't fit is only unknown */
	    sscanf(basename(path), "libibverbs.so.%*u.%*u.%u.%u", &major, &minor) == 2)
		return json_sprintf("%u.%u", major, minor);
	return json_string("unknown");
}

static json_t *list_interfaces(const struct host_facts *host)
{
	json_t *rows = json_array();

	for (unsigned i = 0; i < host->interface_count; i++)
		json_array_append_new(rows, json_pack("{so si}", "name",
						      string_of(host->interfaces[i].name), "mtu",
						      host->interfaces[i].mtu));
	return rows;
}

static json_t *list_ports(const struct rdma_facts *rdma)
{
	static const char *const fabrics[] = {[FABRIC_UNKNOWN] = "unknown",
					      [FABRIC_INFINIBAND] = "InfiniBand",
					      [FABRIC_ROCE] = "RoCE",
					      [FABRIC_OTHER] = "other"};
	json_t *rows = json_array();

	for (const struct port_facts *port = rdma->ports; port < rdma->ports + rdma->port_count;
	     port++)
		json_array_append_new(
			rows, json_pack("{so si ss si si sb sb}", "device", string_of(port->device),
					"port", port->number, "fabric", fabrics[port->fabric],
					"gigabits", port->megabits / 1000, "mtu", port->mtu,
					"usable", port->allowed, "emulated", port->emulated));
	return rows;
}

static json_t *facts_of(const struct findings *found)
{
	const struct host_facts *host = &found->host;
	json_t *numa = json_array();
	unsigned cpus = 0, allowed = 0;
	double load = 0;

	getloadavg(&load, 1);
	for (const struct numa_node *node = host->nodes; node < host->nodes + host->node_count;
	     node++) {
		cpus += node->cpus;
		allowed += node->allowed_cpus;
		json_array_append_new(numa, json_pack("{si sI}", "cpus", node->cpus, "bytes",
						      (json_int_t)node->bytes));
	}
	/* clang-format off */
	return json_pack("{so so ss si si sf sb so so so s{ss so ss so}}",
		"name", string_of(own_host_name().text),
		"cpu", string_of(host->cpu_model.text),
		"isa", kvi_isa_name(host->best_isa),
		"cpus", cpus,
		"allowed_cpus", allowed,
		"load", load,
		"emulated", cpu_is_emulated(),
		"numa", numa,
		"interfaces", list_interfaces(host),
		"rdma", list_ports(&found->rdma),
		"versions",
			"kvlane", kvl_version(),
			"kernel", string_of(host->system.text),
			"compiler", COMPILER,
			"rdma-core", rdma_core_version());
	/* clang-format on */
}

int machine_describe(struct machine *machine)
{
	static struct findings found;
	int status = forked_run(look, NULL, TIME_TO_LOOK, &found, sizeof(found));

	if (status)
		return kvi_fail(status, "can't look at this host: %s; try kvlane doctor",
				kvl_error());
	kvi_text_copy(machine->no_rdma, sizeof(machine->no_rdma), found.rdma.fault);
	machine->facts = facts_of(&found);
	return machine->facts ? 0 : kvi_fail_memory("the host's facts");
}
