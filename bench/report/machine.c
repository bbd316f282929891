#include "machine.h"

#include <dlfcn.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "doctor/examine.h"
#include "support/facts_json.h"

enum { SECONDS_FOR_A_CHECK = 60 };

#ifdef __clang__
#define COMPILER "clang " __clang_version__
#else
#define COMPILER "gcc " __VERSION__
#endif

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
	void *verbs = dlopen("libibverbs.so.1", RTLD_NOW);

	if (verbs && dladdr(dlsym(verbs, "ibv_fork_init"), &library) &&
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
		/* clang-format off */
		json_array_append_new(rows, json_pack("{so si ss sf si sb sb so so so}",
			"device", string_of(port->device),
			"port", port->number,
			"fabric", fabrics[port->fabric],
			"gigabits", port->megabits / 1000.0,
			"mtu", port->mtu,
			"usable", port->allowed,
			"emulated", port->emulated,
			"driver", string_of(port->driver),
			"firmware", string_of(port->firmware),
			"gid", string_of(port->gid)));
	/* clang-format on */
	return rows;
}

/* Null if it can. */
static json_t *why_no_rdma(const struct rdma_facts *rdma)
{
	if (*rdma->fault)
		return string_of(rdma->fault);
	return rdma->port_count ? json_null() : json_string("no RDMA port was examined");
}

static int count_working_ports(const struct rdma_facts *rdma)
{
	int count = 0;

	for (unsigned i = 0; i < rdma->port_count; i++)
		count += rdma->ports[i].allowed && !rdma->ports[i].spare;
	return count;
}

static json_t *row_of(const struct examination *found, json_t *findings, double load)
{
	const struct host_facts *host = &found->host;
	json_t *numa = json_array();
	unsigned cpus = 0, allowed = 0;

	for (const struct numa_node *node = host->nodes; node < host->nodes + host->node_count;
	     node++) {
		cpus += node->cpus;
		allowed += node->allowed_cpus;
		json_array_append_new(numa, json_pack("{si sI}", "cpus", node->cpus, "bytes",
						      (json_int_t)node->bytes));
	}
	/* clang-format off */
	return json_pack("{so so ss si si sf sb so so so so si s{ss so ss so} so so}",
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
		"no_rdma", why_no_rdma(&found->rdma),
		"working_ports", count_working_ports(&found->rdma),
		"versions",
			"kvlane", kvl_version(),
			"kernel", string_of(host->system.text),
			"compiler", COMPILER,
			"rdma-core", rdma_core_version(),
		"findings", findings,
		"facts", facts_json(host, &found->rdma));
	/* clang-format on */
}

int machine_describe(void)
{
	static struct examination found;
	struct report report = {0};
	double load = 0;

	getloadavg(&load, 1);
	examine(&report, SECONDS_FOR_A_CHECK, &found);
	return print_json_line(row_of(&found, report.findings, load));
}
