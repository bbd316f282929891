/*
 * The devices model0 and model1, and the interfaces behind them. These replace the machine's, so
 * that the tests need no network. Their addresses are only names: no packet is sent to them.
 */
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include "fabric.h"

#undef ibv_query_port

static char device_names[MAX_MODEL_DEVICES][IF_NAMESIZE] = {"model0", "model1"};

static struct sockaddr_in device_address(unsigned device)
{
	return (struct sockaddr_in){.sin_family = AF_INET,
				    .sin_addr.s_addr =
					    inet_addr(device ? "203.0.113.1" : "198.51.100.1")};
}

struct context *context_at(struct host *host, struct in_addr address)
{
	for (unsigned device = 0; device < fabric->profile.devices; device++)
		if (device_address(device).sin_addr.s_addr == address.s_addr)
			return &host->contexts[device];
	return NULL;
}

int getifaddrs(struct ifaddrs **ifap)
{
	static char loopback_name[] = "lo";
	const struct sockaddr_in loopback = {.sin_family = AF_INET,
					     .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
	struct {
		struct ifaddrs entry;
		struct sockaddr_in address;
	} *all = calloc(1 + MAX_MODEL_DEVICES, sizeof(*all));

	if (!all)
		return -1;
	for (unsigned i = 0; i <= fabric->profile.devices; i++) {
		all[i].address = i ? device_address(i - 1) : loopback;
		all[i].entry = (struct ifaddrs){
			.ifa_next = i < fabric->profile.devices ? &all[i + 1].entry : NULL,
			.ifa_name = i ? device_names[i - 1] : loopback_name,
			.ifa_flags = IFF_UP | IFF_RUNNING | (i ? 0 : IFF_LOOPBACK),
			.ifa_addr = (struct sockaddr *)&all[i].address,
		};
	}
	*ifap = &all->entry;
	return 0;
}

void freeifaddrs(struct ifaddrs *ifa)
{
	free(ifa);
}

/* Each process stands for a host with cards of another make. */
void contexts_open(struct host *host, uint64_t random)
{
	static const uint32_t inline_limits[] = {0, 28, 60, 220, 828};
	static const uint8_t read_depths[] = {1, 2, 4, 16, 16, 128};

	for (unsigned device = 0; device < fabric->profile.devices; device++) {
		struct context *context = &host->contexts[device];

		context->host = host;
		context->max_inline =
			inline_limits[next_random(&random) % ARRAY_SIZE(inline_limits)];
		context->max_reads_started =
			read_depths[next_random(&random) % ARRAY_SIZE(read_depths)];
		context->max_reads_served =
			read_depths[next_random(&random) % ARRAY_SIZE(read_depths)];
		list_init(&context->async.events);
		signal_open(&context->async.signal);
		context->device.node_type = IBV_NODE_CA;
		context->device.transport_type = IBV_TRANSPORT_IB;
		memcpy(context->device.name, device_names[device], IF_NAMESIZE);
		context->verbs = (struct ibv_context){
			.device = &context->device,
			.ops = {.poll_cq = poll_cq,
				.req_notify_cq = req_notify_cq,
				.post_send = post_send,
				.post_recv = post_recv},
			.cmd_fd = -1,
			.async_fd = context->async.signal.fd,
			.num_comp_vectors = 1 + (int)(next_random(&random) % 3),
		};
	}
}

bool device_refuses(struct ibv_context *verbs, enum fault fault)
{
	REQUIRE(context_of(verbs)->host == this_host(),
		"%s on a device that was inherited through fork", verbs_model_fault_name(fault));
	if (!context_of(verbs)->dead)
		return strikes(fault);
	errno = EIO;
	return true;
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
	struct ibv_device **list = calloc(MAX_MODEL_DEVICES + 1, sizeof(struct ibv_device *));

	for (unsigned device = 0; list && device < fabric->profile.devices; device++)
		list[device] = &this_host()->contexts[device].device;
	if (num_devices)
		*num_devices = (int)fabric->profile.devices;
	return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
	free(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
	return device->name;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	return &container_of(device, struct context, device)->verbs;
}

int ibv_close_device(struct ibv_context *context)
{
	(void)context;
	return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
	if (device_refuses(context, FAULT_QUERY_DEVICE))
		return errno;
	*device_attr = (struct ibv_device_attr){
		.max_mr_size = UINT64_MAX,
		.max_qp_wr = MAX_QUEUE_ENTRIES,
		.max_sge = 1,
		.max_sge_rd = 1,
		.max_cqe = MAX_CQ_ENTRIES,
		.max_qp_rd_atom = context_of(context)->max_reads_served,
		.max_qp_init_rd_atom = context_of(context)->max_reads_started,
		.phys_port_cnt = 1,
	};
	return 0;
}

/* The header's macro of this name passes a whole ibv_port_attr. */
int ibv_query_port(struct ibv_context *context, uint8_t port_num,
		   struct _compat_ibv_port_attr *port_attr)
{
	enum { WIDTH_1X = 1, SPEED_25_GIGABITS = 32 };

	if (device_refuses(context, FAULT_QUERY_PORT))
		return errno;
	if (port_num != 1)
		return EINVAL;
	*(struct ibv_port_attr *)port_attr = (struct ibv_port_attr){
		.state = IBV_PORT_ACTIVE,
		.max_mtu = IBV_MTU_4096,
		.active_mtu = IBV_MTU_1024,
		.max_msg_sz = fabric->profile.max_message,
		.active_width = WIDTH_1X,
		.active_speed = SPEED_25_GIGABITS,
		.link_layer = IBV_LINK_LAYER_ETHERNET,
	};
	return 0;
}
