#include "facts.h"

#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include "mem/placement.h"
#include "mem/region.h"
#include "net/auth.h"
#include "settings.h"
#include "sum/sum.h"

static void keep_error(char fault[ERROR_MAX])
{
	kvi_text_copy(fault, ERROR_MAX, kvl_error());
}

static void gather_isa(const struct options *options, struct host_facts *host)
{
	const struct sum_kernels *kernels;

#if defined(__x86_64__) || defined(__aarch64__)
	host->has_simd_variants = true;
#endif
	kvi_sum_select(ISA_AUTO, &kernels);
	host->best_isa = kvi_sum_isa(kernels);
	if (kvi_sum_select(options->isa, &kernels))
		keep_error(host->isa_fault);
	else
		host->isa = kvi_sum_isa(kernels);
}

static void gather_cpu_model(hwloc_topology_t topology, struct host_facts *host)
{
	hwloc_obj_t package = hwloc_get_obj_by_type(topology, HWLOC_OBJ_PACKAGE, 0);
	const char *name = hwloc_obj_get_info_by_name(
		package ? package : hwloc_get_root_obj(topology), "CPUModel");

	if (name)
		host->cpu_model = phrase_of("%s", name);
}

static void gather_numa(struct host_facts *host)
{
	hwloc_topology_t topology;

	if (kvi_topology_load(&topology)) {
		keep_error(host->topology_fault);
		return;
	}

	hwloc_cpuset_t allowed = kvi_topology_allowed(topology);
	hwloc_obj_t numa = NULL;

	while (allowed && host->node_count < MAX_NUMA_NODES &&
	       (numa = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_NUMANODE, numa))) {
		struct numa_node *node = &host->nodes[host->node_count++];

		node->index = numa->os_index;
		node->bytes = numa->attr->numanode.local_memory;
		for (int cpu = -1; (cpu = hwloc_bitmap_next(numa->cpuset, cpu)) >= 0; node->cpus++)
			node->allowed_cpus += hwloc_bitmap_isset(allowed, cpu);
	}
	gather_cpu_model(topology, host);
	hwloc_bitmap_free(allowed);
	hwloc_topology_destroy(topology);
}

static void add_interface(struct host_facts *host, const char *name)
{
	struct ifreq request = {0};

	for (unsigned i = 0; i < host->interface_count; i++)
		if (!strcmp(host->interfaces[i].name, name))
			return;

	int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	kvi_text_copy(request.ifr_name, IF_NAMESIZE, name);
	if (host->interface_count < MAX_INTERFACES && !ioctl(fd, SIOCGIFMTU, &request)) {
		kvi_text_copy(host->interfaces[host->interface_count].name, IF_NAMESIZE, name);
		host->interfaces[host->interface_count++].mtu = request.ifr_mtu;
	}
	close_fd(&fd);
}

static void gather_addresses(const struct options *options, struct host_facts *host)
{
	struct phrase *all = &host->addresses;
	struct interface *list = NULL;
	struct address address;
	int count = kvi_interfaces_list(&list);

	for (int i = 0; i < count; i++) {
		add_interface(host, list[i].name);
		if (!kvi_address_is_loopback(&list[i].address))
			kvi_text_append(all->text, sizeof(all->text), "%s%s %s",
					all->text[0] ? ", " : "", list[i].name,
					kvi_address_host(&list[i].address).text);
	}
	free(list);
	if (count < 0 ||
	    (options->interface[0] && kvi_address_of_interface(options->interface, &address)))
		keep_error(host->interface_fault);
}

static struct limit read_limit(int resource)
{
	struct rlimit limit = {0};

	_Static_assert(RLIM_INFINITY == UNLIMITED, "no limit needs no translation");
	getrlimit(resource, &limit);
	return (struct limit){limit.rlim_cur, limit.rlim_max};
}

static void gather_token(struct options *options, struct token_facts *token)
{
	const char *named = options->token_file[0] ? options->token_file : "~/.config/kvlane/token";
	const char *home = strncmp(named, "~/", 2) ? NULL : getenv("HOME");
	bool from_variable = options->token[0];
	struct secret secret;
	struct stat file;

	if (!options->auth) {
		token->source = TOKEN_AUTH_OFF;
		return;
	}
	snprintf(token->path, sizeof(token->path), "%s%s", home ? home : "", named + !!home);
	if (!from_variable && stat(token->path, &file) == 0) {
		token->mode = file.st_mode & ACCESSPERMS;
		/* A node passes over a default file that it can't read, but not a named one. */
		kvi_text_copy(options->token_file, sizeof(options->token_file), token->path);
	}
	if (kvi_token_load(options, &(struct logger){.level = LOG_OFF})) {
		keep_error(token->fault);
	} else if (options->token[0]) {
		token->source = from_variable ? TOKEN_VARIABLE : TOKEN_FILE;
		kvi_secret_from_token(options, &secret);
		memcpy(token->key, secret.key, sizeof(token->key));
	}
}

void gather_host(struct host_facts *host)
{
	struct options options;
	struct utsname system;

	*host = (struct host_facts){.cpu_model = {"unknown CPU"}};
	uname(&system);
	host->system = phrase_of("%s %s, %s", system.sysname, system.release, system.machine);

	if (load_options(&options))
		keep_error(host->job_fault);
	if (load_settings(&options))
		keep_error(host->settings_fault);
	host->transport = options.transport;

	gather_isa(&options, host);
	gather_numa(host);
	gather_addresses(&options, host);
	gather_token(&options, &host->token);
	host->descriptors = read_limit(RLIMIT_NOFILE);
	host->memlock = read_limit(RLIMIT_MEMLOCK);
	host->memlock.soft = kvi_memlock_limit();
}
