/*
 * Connecting two queue pairs over the link's socket, on which the worker has proved the token, so
 * that nobody else ever has a queue pair made or sees an rkey.
 *
 *   worker   chooses the ports, finds the path, makes its queue pair, and sends its half
 *   lane     makes and connects its queue pair, and answers with its half
 *   worker   connects, and sends the probe. That tells the lane that it may send too.
 */
#include <endian.h>

#include "base/clock.h"
#include "link/rdma/internal.h"

/* The peer's card acknowledges by itself, however busy its host is. */
#define ACKNOWLEDGEMENT_TIME (9 * SECOND)
enum { MAX_SERVICE_LEVEL = 15, NUMBER_LIMIT = 1 << 24 };

static bool send_half(struct rdma_link *link)
{
	return kvi_socket_send_fds(link->link.socket, &link->own, sizeof(link->own), NULL, 0);
}

void kvi_rdma_check_set_up(struct rdma_link *link, int status)
{
	if (!status)
		return;
	if (link->link.at_lane) {
		kvi_log(link->link.group->logger, LOG_WARN, "gives up a new RDMA link: %s",
			kvl_error());
		link->own = (struct link_half){.status = status};
		kvi_text_copy(link->own.reason, sizeof(link->own.reason), kvl_error());
		send_half(link);
	}
	kvi_link_fail(&link->link, status, "%s", kvl_error());
}

static int use_device(struct rdma_link *link, const struct link_device *device)
{
	int status = kvi_rdma_get_nic(link->rdma, device, &link->nic);

	if (!status)
		link->link.mr_index = (int)link->nic->base.index;
	return status;
}

/* The port is asked afresh, since its LID and its MTU can change while a process runs. */
static int address_own_end(struct rdma_link *link, struct port_handle *port)
{
	struct link_half *own = &link->own;

	*port = (struct port_handle){.verbs = link->nic->verbs, .number = link->nic->device->port};
	errno = ibv_query_port(port->verbs, port->number, &port->attributes);
	if (errno)
		return kvi_rdma_refused(link->nic, "describe its port", 0);
	if (port->attributes.state != IBV_PORT_ACTIVE)
		return kvi_fail(-ENETDOWN, "%s is no longer active",
				link->nic->device->offered.name);
	own->lid = port->attributes.lid;
	own->path.mtu = min_u64(own->path.mtu, port->attributes.active_mtu);
	own->path.global |= own->path.roce_version || port->attributes.flags & IBV_QPF_GRH_REQUIRED;
	return kvi_rdma_find_gid(port, &own->ip, own->path.roce_version, own->gid,
				 &link->gid_index);
}

static bool crosses_subnets(const struct rdma_link *link)
{
	return !link->own.path.roce_version && !gids_share_subnet(link->own.gid, link->peer.gid);
}

/* Between InfiniBand subnets, packets go to the peer's floating LID, or else to a router's. */
static int connect_to_peer(struct rdma_link *link)
{
	uint16_t lid = link->peer.lid;

	if (crosses_subnets(link)) {
		lid = gid_floating_lid(link->peer.gid);
		lid = lid ? lid : link->router_lid;
		if (!lid)
			return kvi_fail(-EHOSTUNREACH,
					"the peer's port is in another InfiniBand subnet than %s, "
					"which takes a floating LID, or IPoIB and rdma_cm",
					link->nic->device->offered.name);
	}
	return kvi_rdma_qp_connect(link, lid);
}

static int check_half(const struct rdma_link *link)
{
	const struct link_half *half = &link->peer;
	const struct link_path *path = &half->path;

	if (path->mtu < IBV_MTU_256 || path->mtu > link->own.path.mtu ||
	    path->service_level > MAX_SERVICE_LEVEL || path->roce_version > 2 || path->global > 1 ||
	    half->qp_number >= NUMBER_LIMIT || half->psn >= NUMBER_LIMIT)
		return kvi_fail(-EPROTO, "it described its queue pair wrongly");
	return 0;
}

/* ---- The worker's side ---------------------------------------------------------------------- */

/* The options decide, then the site's path, and then what a fabric has when nobody chooses. */
static void choose_path(struct rdma_link *link, const struct port_handle *port,
			const struct ibv_sa_path_rec *record)
{
	const struct options *options = link->link.group->options;
	struct link_path *path = &link->own.path;

	if (!path->partition)
		path->partition = kvi_rdma_first_partition(port);
	if (record) {
		path->service_level = record->sl;
		path->traffic_class = record->traffic_class;
		path->mtu = clamp_u64(record->mtu, IBV_MTU_256, path->mtu);
		link->router_lid = be16toh(record->dlid);
	}
	if (record && !path->roce_version)
		path->partition = be16toh(record->pkey);
	if (options->partition && !path->roce_version)
		path->partition = (uint16_t)options->partition;
	if (options->service_level >= 0)
		path->service_level = (uint8_t)options->service_level;
	if (options->traffic_class >= 0)
		path->traffic_class = (uint8_t)options->traffic_class;
}

static int propose(struct rdma_link *link, const struct ibv_sa_path_rec *record)
{
	struct port_handle port;
	int status = address_own_end(link, &port);

	if (status)
		return status;
	choose_path(link, &port, record);
	/* Or the lane would wait for ARP in our place, with every other link. */
	if (!record && link->own.path.roce_version)
		status = kvi_rdma_check_neighbour(link);
	if (!status)
		status = kvi_rdma_qp_open(link, &port);
	if (!status && !send_half(link))
		status = kvi_fail_errno("can't send our half of the connection");
	link->awaits_half = !status;
	return status;
}

int kvi_rdma_connect(struct rdma_link *link, const struct port_pair *pair)
{
	int status = use_device(link, &link->devices->items[pair->own]);

	link->own = (struct link_half){.port = pair->peer,
				       .path = {.partition = pair->partition,
						.mtu = IBV_MTU_4096,
						.roce_version = pair->roce_version},
				       .ip = pair->own_ip,
				       .peer_ip = pair->peer_ip};
	return status ? status : kvi_rdma_find_path(link, propose);
}

static int take_answer(struct rdma_link *link)
{
	struct link_half *answer = &link->peer;

	kvi_text_sanitize(answer->reason, sizeof(answer->reason));
	if (answer->status)
		return kvi_fail(wire_status(answer->status), "its end says: %s", answer->reason);

	int status = check_half(link);

	if (status)
		return status;
	link->own.path.mtu = answer->path.mtu;
	link->own.path.global |= answer->path.global;
	status = connect_to_peer(link);
	if (status)
		return status;
	link->connected_at = clock_now();
	link->may_send = true;
	link_wake(&link->link);
	return 0;
}

const char *kvi_rdma_loss_hint(const struct rdma_link *link)
{
	if (link->own.path.roce_version)
		return "it is gone, or the network drops packets: kvlane doctor checks the MTU, "
		       "ARP, the routes and traffic_class";
	return "it is gone, or the network drops packets: check the MTU, service_level, and that "
	       "one end is a full member of the partition";
}

void kvi_rdma_check_probe(struct link *base)
{
	struct rdma_link *link = rdma_of(base);

	if (!base->proven && link->connected_at && !link->retired &&
	    clock_now() - link->connected_at > ACKNOWLEDGEMENT_TIME)
		kvi_link_fail(base, -ETIMEDOUT, "its port acknowledged nothing in %g s (%s)",
			      in_seconds(ACKNOWLEDGEMENT_TIME), kvi_rdma_loss_hint(link));
}

/* ---- The lane's side ------------------------------------------------------------------------ */

static const struct link_device *offered_device(const struct rdma_link *link, unsigned place)
{
	return &link->devices->items[(link->preferred + place) % link->devices->count];
}

/* The address at which the worker has reached us by TCP goes first. */
static void prefer_address(struct link_port *port, const struct ip *reached)
{
	for (unsigned i = 1; i < port->address_count; i++) {
		struct port_address address = port->addresses[i];

		if (ip_equal(&address.ip, reached)) {
			port->addresses[i] = port->addresses[0];
			port->addresses[0] = address;
		}
	}
}

void kvi_rdma_offer(struct rdma_link *link, int preferred, struct link_welcome *welcome)
{
	struct address address;
	struct ip reached = {{0}};

	if (!kvi_socket_address(link->link.socket, &address))
		reached = kvi_ip_of(&address);
	link->preferred = (unsigned)preferred;
	link->awaits_half = true;
	welcome->port_count = link->devices->count;
	for (unsigned i = 0; i < welcome->port_count; i++) {
		welcome->ports[i] = offered_device(link, i)->offered;
		prefer_address(&welcome->ports[i], &reached);
	}
}

static bool was_offered(const struct link_port *port, const struct link_half *request)
{
	bool is_roce = port->layer == LINK_LAYER_ETHERNET;

	if (is_roce != (request->path.roce_version > 0))
		return false;
	for (unsigned i = 0; i < port->address_count; i++)
		if (ip_equal(&port->addresses[i].ip, &request->peer_ip))
			return true;
	return !is_roce && ip_is_none(&request->peer_ip);
}

static int answer(struct rdma_link *link, const struct ibv_sa_path_rec *record)
{
	link->router_lid = record ? be16toh(record->dlid) : 0;

	int status = connect_to_peer(link);

	if (!status && !send_half(link))
		status = kvi_fail_errno("can't send our half of the connection");
	return status;
}

static int take_request(struct rdma_link *link)
{
	const struct link_half *request = &link->peer;
	struct link_half *own = &link->own;
	struct port_handle port;

	own->path.mtu = IBV_MTU_4096;

	int status = check_half(link);

	if (status)
		return status;
	if (request->port >= link->devices->count ||
	    !was_offered(&offered_device(link, request->port)->offered, request))
		return kvi_fail(-EPROTO, "it asked for a port or an address that wasn't offered");
	*own = (struct link_half){.port = request->port,
				  .path = request->path,
				  .ip = request->peer_ip,
				  .peer_ip = request->ip};
	status = use_device(link, offered_device(link, request->port));
	if (!status)
		status = address_own_end(link, &port);
	if (!status)
		status = kvi_rdma_qp_open(link, &port);
	if (status)
		return status;
	own->path.global |= crosses_subnets(link);
	if (crosses_subnets(link) && !gid_floating_lid(request->gid))
		return kvi_rdma_find_path(link, answer);
	return answer(link, NULL);
}

/* ---- Both ----------------------------------------------------------------------------------- */

bool kvi_rdma_receive_half(struct rdma_link *link)
{
	ssize_t bytes = recv(link->link.socket, (char *)&link->peer + link->half_received,
			     sizeof(link->peer) - link->half_received, 0);

	if (bytes <= 0)
		return bytes < 0 && (errno == EAGAIN || errno == EINTR);
	link->half_received += (size_t)bytes;
	if (link->half_received == sizeof(link->peer)) {
		link->awaits_half = false;
		kvi_rdma_check_set_up(link,
				      link->link.at_lane ? take_request(link) : take_answer(link));
	}
	return true;
}
