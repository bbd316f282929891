/* Opening devices, and what they say of themselves. Each context has its own events. */
#include <arpa/inet.h>

#include "fabric.h"

#undef ibv_query_port

bool device_refuses(struct ibv_context *verbs, enum fault fault)
{
	object_check(&context_of(verbs)->object, verbs_model_fault_name(fault));
	if (!context_of(verbs)->device->dead)
		return strikes(fault);
	errno = EIO;
	return true;
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
	struct host *host = this_host();
	struct ibv_device **list = calloc(MAX_MODEL_PORTS + 1, sizeof(struct ibv_device *));

	if (!list)
		return NULL;
	for (unsigned device = 0; device < host->device_count; device++)
		list[device] = &host->devices[device].verbs;
	if (num_devices)
		*num_devices = (int)host->device_count;
	host->device_lists++;
	return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
	this_host()->device_lists--;
	free(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
	return device->name;
}

static intptr_t add_context(void *subject)
{
	struct context *context = subject;

	list_append(&context->device->contexts, &context->node);
	return 0;
}

static struct context *open_context(struct device *device)
{
	struct context *context = object_new(device->host, CONTEXT, sizeof(*context));

	context->device = device;
	list_init(&context->async.events);
	signal_open(&context->async.signal);
	context->verbs = (struct ibv_context){
		.device = &device->verbs,
		.ops = {.poll_cq = poll_cq,
			.req_notify_cq = req_notify_cq,
			.post_send = post_send,
			.post_recv = post_recv},
		.cmd_fd = -1,
		.async_fd = context->async.signal.fd,
		.num_comp_vectors = device->completion_vectors,
	};
	on_card(add_context, context);
	return context;
}

void open_cm_contexts(void)
{
	struct host *host = this_host();

	pthread_mutex_lock(&host->cm_lock);
	for (struct device *device = host->devices; device < host->devices + host->device_count;
	     device++) {
		if (device->cm_context)
			continue;
		device->cm_context = open_context(device);
		host->objects[CONTEXT]--; /* it stays open, and is no leak */
	}
	pthread_mutex_unlock(&host->cm_lock);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct device *own = container_of(device, struct device, verbs);

	REQUIRE(own->host == this_host(), "%s on a device that was inherited through fork",
		__func__);
	REQUIRE(own->host->device_lists || own->open_count, "%s on a device whose list was freed",
		__func__);
	if (own->dead)
		errno = EIO;
	if (own->dead || strikes(FAULT_OPEN_DEVICE))
		return NULL;
	own->open_count++;
	return &open_context(own)->verbs;
}

static intptr_t remove_context(void *subject)
{
	struct context *context = subject;

	list_remove(&context->node);
	drop_events(&context->async, NULL);
	return 0;
}

int ibv_close_device(struct ibv_context *context)
{
	struct context *own = context_of(context);

	object_check_unused(&own->object, __func__);
	REQUIRE(own != own->device->cm_context, "librdmacm's context is closed");
	on_card(remove_context, own);
	signal_close(&own->async.signal);
	own->device->open_count--;
	object_end(&own->object);
	return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
	const struct device *device = context_of(context)->device;

	if (device_refuses(context, FAULT_QUERY_DEVICE))
		return errno;
	*device_attr = (struct ibv_device_attr){
		.fw_ver = "1.2.3",
		.vendor_id = device->host->plan->vendor,
		.max_mr_size = UINT64_MAX,
		.max_qp_wr = MAX_QUEUE_ENTRIES,
		.max_sge = 1,
		.max_sge_rd = 1,
		.max_cqe = MAX_CQ_ENTRIES,
		.max_qp_rd_atom = device->max_reads_served,
		.max_qp_init_rd_atom = device->max_reads_started,
		.max_pkeys = PKEY_TABLE_LENGTH,
		.phys_port_cnt = device->port_count,
	};
	return 0;
}

/* The header's macro of this name passes a whole ibv_port_attr. */
int ibv_query_port(struct ibv_context *context, uint8_t port_num,
		   struct _compat_ibv_port_attr *port_attr)
{
	enum { WIDTH_1X = 1, WIDTH_4X = 2, SPEED_25_GIGABITS = 32 }; /* the next bits double it */
	const struct port *port = port_of(context, port_num);

	if (device_refuses(context, FAULT_QUERY_PORT))
		return errno;
	if (!port)
		return EINVAL;

	const struct port_plan *plan = port->plan;
	unsigned gigabits = plan->gigabits ? plan->gigabits : 25, width = gigabits < 100 ? 1 : 4;

	*(struct ibv_port_attr *)port_attr = (struct ibv_port_attr){
		.state = plan->health == DOWN ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
		.max_mtu = IBV_MTU_4096,
		.active_mtu = mtu_code(port_mtu(port)),
		.gid_tbl_len = GID_TABLE_LENGTH,
		.max_msg_sz = fabric->profile.max_message,
		.pkey_tbl_len = (uint16_t)pkey_count(port),
		.lid = port->lid,
		.sm_lid = plan->is_infiniband ? (uint16_t)(1 + plan->manager) : 0,
		.active_width = width == 1 ? WIDTH_1X : WIDTH_4X,
		.active_speed = (uint8_t)(gigabits / width / 25 * SPEED_25_GIGABITS),
		.link_layer =
			plan->is_infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET,
		.flags = plan->needs_grh || !plan->is_infiniband ? IBV_QPF_GRH_REQUIRED : 0,
	};
	return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index,
		      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
	const struct port *port = port_of(context, port_num);

	if (device_refuses(context, FAULT_QUERY_GID))
		return errno;
	if (!port || gid_index >= GID_TABLE_LENGTH || flags || entry_size != sizeof(*entry))
		return EINVAL;
	if (!gid_at(port, gid_index))
		return ENODATA;
	*entry = port->gids[gid_index];
	return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port_num, int index, __be16 *pkey)
{
	const struct port *port = port_of(context, port_num);

	if (device_refuses(context, FAULT_QUERY_PKEY))
		return -1;
	if (!port || (unsigned)index >= pkey_count(port)) {
		errno = ENOENT;
		return -1;
	}
	*pkey = htons(port->pkeys[index]);
	return 0;
}
