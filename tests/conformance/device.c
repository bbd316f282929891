/* What the RDMA device itself says. */
#include <glob.h>
#include <infiniband/verbs.h>

#include "support.h"

bool has_device_counters(void)
{
	return test_is_on(ON_RDMA) && getenv("SOFT_ROCE_GUEST");
}

uint64_t device_counter(const char *name)
{
	uint64_t total = 0;
	glob_t paths;

	CHECK_OK(glob(formatted("/sys/class/infiniband/*/ports/1/hw_counters/%s", name), 0, NULL,
		      &paths));
	for (size_t i = 0; i < paths.gl_pathc; i++) {
		FILE *file = fopen(paths.gl_pathv[i], "re");
		char line[32];

		CHECK(file && fgets(line, sizeof(line), file));
		total += strtoull(line, NULL, 10);
		fclose(file);
	}
	globfree(&paths);
	return total;
}

struct port_limits device_limits(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_port_attr port = {0};

	CHECK(devices);
	for (size_t i = 0; devices[i] && port.state != IBV_PORT_ACTIVE; i++) {
		struct ibv_context *context = ibv_open_device(devices[i]);

		CHECK(context);
		CHECK_OK(ibv_query_port(context, 1, &port));
		ibv_close_device(context);
	}
	ibv_free_device_list(devices);
	CHECK_EQ(port.state, IBV_PORT_ACTIVE);
	return (struct port_limits){(size_t)128 << port.active_mtu, port.max_msg_sz};
}
