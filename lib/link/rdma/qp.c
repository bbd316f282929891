/* A link's rings and queue pair, from nothing to ready to send, and back. */
#include <sodium.h>

#include "link/rdma/internal.h"

enum {
	RETRY_COUNT = 6, /* to Soft-RoCE, 7 means for ever */
	/*
	 * 30 s of retries ride out a port that flaps. Soft-RoCE loses packets often, so it hurries.
	 */
	CARD_ACK_TIMEOUT = 20,
	SOFTWARE_ACK_TIMEOUT = 18,
	RNR_TIMER = 12,
	MAX_READ_DEPTH = 32,
	HOP_LIMIT = 255,
	PSN_LIMIT = 1 << 24,
	BROADCOM = 0x14e4,
};

static int open_ring(struct rdma_link *link, struct ring *ring, struct region *memory, size_t extra,
		     unsigned access)
{
	int status = kvi_region_map(memory, ring->size + extra, false, "a link's ring");

	if (status)
		return status;
	ring->base = memory->base;
	kvi_region_prepare_to_pin(memory);
	return kvi_rdma_reg_ring(link->nic, memory, access);
}

static int open_rings(struct rdma_link *link)
{
	size_t word_bytes = link->link.at_lane ? 0 : link->depth * sizeof(uint64_t);
	int status = open_ring(link, &link->in, &link->in_memory, 0,
			       REGION_LOCAL_WRITE | REGION_REMOTE_WRITE);

	if (!status)
		status = open_ring(link, &link->out, &link->out_memory, word_bytes,
				   word_bytes ? REGION_LOCAL_WRITE : 0);
	if (!status)
		link->words = (uint64_t *)(link->out.base + link->out.size);
	return status;
}

/*
 * No query gives the inline limit, so ask for less and less; 96 still holds a request. Broadcom's
 * provider corrupts inline data from rdma-core 47 to 56, and nothing tells which version is loaded.
 */
static int create(struct rdma_link *link)
{
	static const uint32_t inline_bytes[] = {256, 128, 96, 64, 32, 0};
	struct rdma_nic *nic = link->nic;
	size_t first = nic->limits.vendor_id == BROADCOM ? ARRAY_SIZE(inline_bytes) - 1 : 0;

	for (size_t i = first; i < ARRAY_SIZE(inline_bytes); i++) {
		struct ibv_qp_init_attr wanted = {
			.send_cq = nic->cq,
			.recv_cq = nic->cq,
			.qp_type = IBV_QPT_RC,
			.cap = {.max_send_wr = link->depth,
				.max_recv_wr = link->depth,
				.max_send_sge = 1,
				.max_recv_sge = 1,
				.max_inline_data = inline_bytes[i]},
		};

		link->qp = ibv_create_qp(nic->pd, &wanted);
		if (link->qp) {
			link->max_inline = min_u64(wanted.cap.max_inline_data, inline_bytes[first]);
			return 0;
		}
	}
	return kvi_rdma_refused(nic, "make a queue pair", (uint64_t)link->depth * 2 * CACHE_LINE);
}

static int move(struct rdma_link *link, struct ibv_qp_attr *attributes, int mask,
		const char *action)
{
	errno = ibv_modify_qp(link->qp, attributes, IBV_QP_STATE | mask);
	return errno ? kvi_rdma_refused(link->nic, action, 0) : 0;
}

static int initialize(struct rdma_link *link, const struct port_handle *port)
{
	struct ibv_qp_attr attributes = {
		.qp_state = IBV_QPS_INIT,
		.port_num = port->number,
		.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
	};
	int index, status = kvi_rdma_find_partition(port, link->own.path.partition, &index);

	attributes.pkey_index = (uint16_t)index;
	if (!status)
		status = move(link, &attributes,
			      IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
			      "initialize a queue pair");
	return status ? status : kvi_rdma_queue_start(link);
}

/* Most cards have none, and refuse the question. */
static void read_ece(struct rdma_link *link)
{
	struct ibv_ece ece = {0};

	if (ibv_query_ece(link->qp, &ece))
		ece = (struct ibv_ece){0};
	link->own.ece_vendor = ece.vendor_id;
	link->own.ece_options = ece.options;
}

int kvi_rdma_qp_open(struct rdma_link *link, const struct port_handle *port)
{
	const struct ibv_device_attr *limits = &link->nic->limits;
	struct link_half *own = &link->own;

	link->max_message = port->attributes.max_msg_sz;
	if (link->max_message < link->out.size)
		return kvi_fail(-ENOTSUP, "the device's messages end at %u bytes: lower ring_bytes",
				link->max_message);

	int status = open_rings(link);

	if (!status)
		status = create(link);
	if (!status)
		status = initialize(link, port);
	if (status)
		return status;
	read_ece(link);
	if (!own->ece_options) /* an older ConnectX answers, and has none */
		own->ece_vendor = 0;
	own->ring_address = (uintptr_t)link->in.base;
	own->ring_rkey = link->in_memory.mrs[link->link.mr_index].rkey;
	own->qp_number = link->qp->qp_num;
	/* So that late packets of an old connection miss a queue pair that has its number now. */
	own->psn = randombytes_uniform(PSN_LIMIT);
	own->reads_sent = min_u64((uint64_t)limits->max_qp_init_rd_atom, MAX_READ_DEPTH);
	own->reads_served = min_u64((uint64_t)limits->max_qp_rd_atom, MAX_READ_DEPTH);
	return 0;
}

static struct ibv_ah_attr address_of(const struct rdma_link *link, const uint8_t gid[GID_BYTES],
				     uint16_t lid)
{
	const struct link_path *path = &link->own.path;
	struct ibv_ah_attr address = {.dlid = lid,
				      .sl = path->service_level,
				      .port_num = link->nic->device->port,
				      .is_global = path->global};

	if (path->global) {
		memcpy(&address.grh.dgid, gid, GID_BYTES);
		address.grh.sgid_index = (uint8_t)link->gid_index;
		address.grh.hop_limit = HOP_LIMIT;
		address.grh.traffic_class = path->traffic_class;
	}
	return address;
}

int kvi_rdma_check_neighbour(struct rdma_link *link)
{
	struct ibv_ah_attr address = address_of(link, link->own.peer_ip.bytes, 0);
	struct ibv_ah *handle = ibv_create_ah(link->nic->pd, &address);

	if (!handle)
		return kvi_fail_errno("%s finds no neighbour or router for %s from %s",
				      nic_name(link->nic), kvi_ip_text(&link->own.peer_ip).text,
				      kvi_ip_text(&link->own.ip).text);
	ibv_destroy_ah(handle);
	return 0;
}

/* The lane's card cuts the worker's options down to what both have, and the worker takes those. */
static int agree_on_ece(struct rdma_link *link, bool *has_ece)
{
	struct ibv_ece ece = {link->peer.ece_vendor, link->peer.ece_options, 0};

	*has_ece = ece.vendor_id && ece.vendor_id == link->own.ece_vendor;
	errno = *has_ece ? ibv_set_ece(link->qp, &ece) : 0;
	*has_ece &= !errno;
	if (errno && errno != EOPNOTSUPP && !link->link.at_lane)
		return kvi_rdma_refused(link->nic, "take the lane's connection options (ECE)", 0);
	return 0;
}

static uint8_t ack_timeout(const struct rdma_nic *nic)
{
	int given = nic->rdma->group->options->ack_timeout;

	if (given)
		return (uint8_t)given;
	return nic->device->emulated ? SOFTWARE_ACK_TIMEOUT : CARD_ACK_TIMEOUT;
}

uint64_t kvi_rdma_ack_time(const struct rdma_nic *nic)
{
	return UINT64_C(4096) << ack_timeout(nic);
}

/* RNR retries stay at 0: credits rule that case out, so it would be a bug, and should show. */
int kvi_rdma_qp_connect(struct rdma_link *link, uint16_t lid)
{
	const struct link_half *peer = &link->peer;
	struct link_half *own = &link->own;
	struct ibv_qp_attr receiving = {
		.qp_state = IBV_QPS_RTR,
		.ah_attr = address_of(link, peer->gid, lid),
		.path_mtu = own->path.mtu,
		.dest_qp_num = peer->qp_number,
		.rq_psn = peer->psn,
		.max_dest_rd_atomic = min_u64(own->reads_served, peer->reads_sent),
		.min_rnr_timer = RNR_TIMER,
	};
	struct ibv_qp_attr sending = {
		.qp_state = IBV_QPS_RTS,
		.sq_psn = own->psn,
		.timeout = ack_timeout(link->nic),
		.retry_cnt = RETRY_COUNT,
		.max_rd_atomic = min_u64(own->reads_sent, peer->reads_served),
	};
	bool has_ece;

	if (!receiving.max_dest_rd_atomic || !sending.max_rd_atomic)
		return kvi_fail(-ENOTSUP, "the two devices can't do RDMA reads");
	link->reads.max_in_flight = sending.max_rd_atomic;
	link->peer_ring = (struct remote_buffer){peer->ring_address, peer->ring_rkey};

	int status = agree_on_ece(link, &has_ece);

	if (!status)
		status = move(link, &receiving,
			      IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
			      "connect a queue pair to the peer's port");
	if (!status)
		status = move(link, &sending,
			      IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				      IBV_QP_MAX_QP_RD_ATOMIC,
			      "let a queue pair send");
	if (!status && has_ece)
		read_ece(link);
	else
		own->ece_vendor = own->ece_options = 0;
	return status;
}

void kvi_rdma_qp_stop(struct rdma_link *link)
{
	ibv_modify_qp(link->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
}

/*
 * In error a queue pair answers nobody, and once it is destroyed the device has done with our
 * memory. Completions that it leaves behind are known by their generation.
 */
void kvi_rdma_qp_close(struct rdma_link *link)
{
	if (link->qp) {
		kvi_rdma_qp_stop(link);
		kvi_rdma_check_released(link->nic, "a queue pair", ibv_destroy_qp(link->qp));
	}
	if (link->nic) {
		kvi_rdma_dereg_mr(&link->nic->base, &link->in_memory);
		kvi_rdma_dereg_mr(&link->nic->base, &link->out_memory);
	}
	kvi_region_unmap(&link->in_memory);
	kvi_region_unmap(&link->out_memory);
}
