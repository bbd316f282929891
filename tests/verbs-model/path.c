/* Which packets the fabric delivers. One with a wrong address is dropped, and nobody is told. */
#include <unistd.h>

#include "fabric.h"

struct ah {
	struct object object;
	struct ibv_ah verbs;
};

static bool is_link_local(const union ibv_gid *gid)
{
	return gid->raw[0] == 0xfe && gid->raw[1] == 0x80;
}

static bool is_ipv4(const union ibv_gid *gid)
{
	return !gid->global.subnet_prefix;
}

static bool has_gid(const struct port *port, const union ibv_gid *gid)
{
	for (unsigned index = 0; index < GID_TABLE_LENGTH; index++)
		if (gid_at(port, index) && same_gid(&port->gids[index].gid, gid))
			return true;
	return false;
}

static bool passes_ip(const struct port *port)
{
	return port->plan->health == WORKING || port->plan->health == DROPS_RDMA;
}

static bool are_cabled(const struct port *a, const struct port *b, bool may_be_routed)
{
	return a->plan->is_infiniband == b->plan->is_infiniband && passes_ip(a) && passes_ip(b) &&
	       (a->plan->subnet == b->plan->subnet ||
		(may_be_routed && fabric->profile.network.has_routers));
}

const struct port *find_neighbour(const struct port *port, const union ibv_gid *address)
{
	list_for_each(struct host, host, &fabric->hosts, node)
		for (const struct port *far = host->ports;
		     far < host->ports + host->plan->port_count; far++)
			if ((same_gid(&far->ip, address) || has_gid(far, address)) &&
			    are_cabled(port, far, !is_link_local(address)))
				return far;
	return NULL;
}

uint64_t neighbour_timeout(uint64_t limit)
{
	fabric->counters.timeouts++;
	return min_u64(fabric->profile.retry_ms * MILLISECOND, limit);
}

int resolve_vector(const struct port *port, const struct ibv_ah_attr *vector)
{
	const struct ibv_gid_entry *source = gid_at(port, vector->grh.sgid_index);
	const union ibv_gid *target = &vector->grh.dgid;

	if (vector->is_global ? !source : port->plan->needs_grh || !port->plan->is_infiniband)
		return EINVAL;
	if (port->plan->is_infiniband)
		return 0;
	if (!is_link_local(&source->gid) && !same_gid(&source->gid, &port->ip))
		return ENODEV;
	if (is_ipv4(&source->gid) != is_ipv4(target))
		return EINVAL;

	const struct port *far = find_neighbour(port, target);

	if (far && source->gid_type == IBV_GID_TYPE_ROCE_V1 && !are_cabled(port, far, false))
		return ENETUNREACH;
	return far ? 0 : ETIMEDOUT;
}

static const struct ibv_gid_entry *source_gid(const struct qp *qp)
{
	return gid_at(qp->port, qp->attributes.ah_attr.grh.sgid_index);
}

static uint16_t pkey_of(const struct qp *qp)
{
	return qp->port->pkeys[qp->attributes.pkey_index];
}

/* Two limited members can't talk to each other. */
static bool share_partition(uint16_t a, uint16_t b)
{
	return a & ~FULL_MEMBER && !((a ^ b) & ~FULL_MEMBER) && (a | b) & FULL_MEMBER;
}

static bool has_right_lid(const struct port *from, const struct port *to,
			  const struct ibv_ah_attr *vector)
{
	if (from->plan->prefix == to->plan->prefix)
		return vector->dlid == to->lid;
	return vector->is_global && vector->grh.hop_limit > 1 && vector->dlid &&
	       (vector->dlid == router_lid(from) || vector->dlid == floating_lid(to));
}

static bool infiniband_delivers(const struct qp *from, const struct qp *to)
{
	const struct ibv_ah_attr *vector = &from->attributes.ah_attr;

	if (vector->is_global ? !has_gid(to->port, &vector->grh.dgid) : to->port->plan->needs_grh)
		return false;
	return are_cabled(from->port, to->port,
			  from->port->plan->prefix != to->port->plan->prefix) &&
	       has_right_lid(from->port, to->port, vector) && !vector->src_path_bits &&
	       !(fabric->profile.network.dropped_levels >> vector->sl & 1) &&
	       share_partition(pkey_of(from), pkey_of(to));
}

/* The kernel has replaced the hop limit with its route's. */
static bool roce_delivers(const struct qp *from, const struct qp *to)
{
	const struct ibv_gid_entry *source = source_gid(from), *target = source_gid(to);

	return are_cabled(from->port, to->port, source->gid_type == IBV_GID_TYPE_ROCE_V2) &&
	       source->gid_type == target->gid_type &&
	       same_gid(&from->attributes.ah_attr.grh.dgid, &target->gid);
}

static bool delivers(const struct qp *from, const struct qp *to)
{
	if (from->peer != to || from->port->plan->health != WORKING ||
	    from->port->plan->is_infiniband != to->port->plan->is_infiniband)
		return false;
	return from->port->plan->is_infiniband ? infiniband_delivers(from, to)
					       : roce_delivers(from, to);
}

/* A message of several packets must also be cut as its receiver expects. */
static bool packets_fit(const struct qp *qp, uint64_t bytes)
{
	unsigned own = mtu_bytes(qp->attributes.path_mtu),
		 peer = mtu_bytes(qp->peer->attributes.path_mtu);
	uint64_t narrowest = min_u64(port_mtu(qp->port), port_mtu(qp->peer->port));

	if (fabric->profile.network.switch_mtu)
		narrowest = min_u64(narrowest, fabric->profile.network.switch_mtu);
	return min_u64(bytes, own) <= narrowest && (own == peer || bytes <= min_u64(own, peer));
}

bool path_carries(const struct qp *qp, uint64_t bytes)
{
	return delivers(qp, qp->peer) && delivers(qp->peer, qp) &&
	       qp->attributes.sq_psn == qp->peer->attributes.rq_psn && packets_fit(qp, bytes);
}

void record_connection_end(struct qp *qp)
{
	const struct ibv_ah_attr *vector = &qp->attributes.ah_attr;

	if (qp->is_recorded || fabric->end_count == MAX_RECORDED_ENDS)
		return;

	struct connection_end *end = &fabric->ends[fabric->end_count];

	*end = (struct connection_end){
		.machine = planned_machine(qp->port),
		.port = qp->port->index,
		.has_grh = vector->is_global,
		.mtu = mtu_bytes(qp->attributes.path_mtu),
		.service_level = vector->sl,
		.traffic_class = vector->is_global ? vector->grh.traffic_class : 0,
		.partition = pkey_of(qp) & ~FULL_MEMBER,
		.inline_limit = qp->cap.max_inline_data,
		.ece_options = qp->ece_options,
	};
	if (!qp->port->plan->is_infiniband) {
		end->roce_version = source_gid(qp)->gid_type == IBV_GID_TYPE_ROCE_V1 ? 1 : 2;
		end->is_link_local = is_link_local(&source_gid(qp)->gid);
	}
	qp->is_recorded = true;
	fabric->end_count++;
}

/* ---- Address handles, which only show whether the kernel can resolve a vector --------------- */

struct question {
	const struct port *port;
	struct ibv_ah_attr vector;
};

static intptr_t resolve_question(void *subject)
{
	const struct question *question = subject;

	return question->port ? resolve_vector(question->port, &question->vector) : EINVAL;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	struct question *question = fabric_alloc(sizeof(*question));

	object_check(&pd_of(pd)->object, __func__);
	if (device_refuses(pd->context, FAULT_CREATE_AH))
		return NULL;
	*question = (struct question){port_of(pd->context, attr->port_num), *attr};

	int cause = (int)on_card(resolve_question, question);

	if (cause == ETIMEDOUT)
		usleep((useconds_t)(neighbour_timeout(SECOND) / MICROSECOND));
	errno = cause;
	if (cause)
		return NULL;

	struct ah *ah = object_new(this_host(), AH, sizeof(*ah));

	ah->verbs = (struct ibv_ah){.context = pd->context, .pd = pd};
	pd_of(pd)->object.users++;
	return &ah->verbs;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
	struct object *object = &container_of(ah, struct ah, verbs)->object;

	object_check(object, __func__);
	pd_of(ah->pd)->object.users--;
	object_end(object);
	return release_status();
}
