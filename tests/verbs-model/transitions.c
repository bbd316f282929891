/* A queue pair's way from RESET to RTS, and the vendor's extra features that are agreed on it. */
#include "fabric.h"

enum { PSN_LIMIT = 1 << 24, TIMER_LIMIT = 32, RETRY_LIMIT = 8, LEVEL_LIMIT = 16 };

struct transition {
	struct qp *qp;
	struct ibv_qp_attr wanted;
};

static int to_init(struct qp *qp, const struct ibv_qp_attr *wanted)
{
	const struct port *port = port_of(qp->verbs.context, wanted->port_num);

	if (!port || wanted->pkey_index >= pkey_count(port))
		return EINVAL;
	qp->port = port;
	qp->attributes.pkey_index = wanted->pkey_index;
	qp->attributes.qp_access_flags = wanted->qp_access_flags;
	return 0;
}

/* A queue pair's number is its place in the fabric. It may be gone by now. */
static struct qp *numbered_queue_pair(uint32_t number)
{
	uint64_t offset = (uint64_t)number * CACHE_LINE;

	REQUIRE(offset >= sizeof(*fabric) && offset < fabric->used_bytes &&
			((struct object *)((char *)fabric + offset))->kind == QP,
		"no queue pair has ever had the number %#x", number);
	return (struct qp *)((char *)fabric + offset);
}

static int to_rtr(struct qp *qp, const struct ibv_qp_attr *wanted)
{
	const struct ibv_ah_attr *vector = &wanted->ah_attr;
	int lossless = fabric->profile.traffic_class;

	REQUIRE(vector->port_num == qp->port->number, "an address vector names another port");
	REQUIRE(wanted->rq_psn < PSN_LIMIT && wanted->min_rnr_timer < TIMER_LIMIT &&
			vector->sl < LEVEL_LIMIT,
		"a PSN, an RNR timer or a service level is beyond its field");
	REQUIRE(lossless == ANY_TRAFFIC_CLASS || qp->port->plan->is_infiniband ||
			vector->grh.traffic_class == lossless,
		"a queue pair sends in traffic class %d, and the lossless one is %d",
		vector->grh.traffic_class, lossless);
	if (wanted->path_mtu < IBV_MTU_256 || wanted->path_mtu > IBV_MTU_4096 ||
	    wanted->max_dest_rd_atomic > device_of(qp)->max_reads_served)
		return EINVAL;

	int cause = resolve_vector(qp->port, vector);

	if (cause)
		return cause;
	qp->peer = numbered_queue_pair(wanted->dest_qp_num);
	qp->attributes.ah_attr = *vector;
	qp->attributes.path_mtu = wanted->path_mtu;
	qp->attributes.rq_psn = wanted->rq_psn;
	qp->attributes.max_dest_rd_atomic = wanted->max_dest_rd_atomic;
	return 0;
}

static int to_rts(struct qp *qp, const struct ibv_qp_attr *wanted)
{
	REQUIRE(wanted->sq_psn < PSN_LIMIT && wanted->timeout < TIMER_LIMIT &&
			wanted->retry_cnt < RETRY_LIMIT && wanted->rnr_retry < RETRY_LIMIT,
		"a PSN, a time-out or a count of retries is beyond its field");
	REQUIRE(wanted->retry_cnt, "with no retries, one lost packet ends a connection");
	REQUIRE(wanted->timeout, "with no time-out, a lost packet is waited for for ever");
	if (wanted->max_rd_atomic > device_of(qp)->max_reads_started)
		return EINVAL;
	qp->attributes.sq_psn = wanted->sq_psn;
	qp->attributes.timeout = wanted->timeout;
	qp->attributes.retry_cnt = wanted->retry_cnt;
	qp->attributes.max_rd_atomic = wanted->max_rd_atomic;
	return 0;
}

static int to_error(struct qp *qp, const struct ibv_qp_attr *wanted)
{
	(void)wanted;
	break_queue_pair(qp, IBV_WC_WR_FLUSH_ERR);
	return 0;
}

static const struct {
	int (*apply)(struct qp *qp, const struct ibv_qp_attr *wanted);
	int mask;
} steps[IBV_QPS_ERR + 1] = {
	[IBV_QPS_INIT] = {to_init, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
	[IBV_QPS_RTR] = {to_rtr, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
	[IBV_QPS_RTS] = {to_rts, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					 IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC},
	[IBV_QPS_ERR] = {to_error, 0},
};

static intptr_t make_transition(void *subject)
{
	const struct transition *transition = subject;
	struct qp *qp = transition->qp;
	enum ibv_qp_state state = transition->wanted.qp_state;

	if (qp->state == IBV_QPS_ERR && state != IBV_QPS_ERR)
		return EINVAL;
	REQUIRE(state == IBV_QPS_ERR || state == qp->state + 1,
		"a queue pair is moved from state %d to %d", qp->state, state);

	int cause = steps[state].apply(qp, &transition->wanted);

	if (!cause)
		qp->state = state;
	return cause;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
	struct qp *own = qp_of(qp);
	struct transition *transition = fabric_alloc(sizeof(*transition));

	object_check(&own->object, __func__);
	if (!(attr_mask & IBV_QP_STATE) || attr->qp_state > IBV_QPS_ERR ||
	    !steps[attr->qp_state].apply)
		UNMODELLED("any change to a queue pair but to INIT, RTR, RTS or ERR");
	REQUIRE(attr_mask == (IBV_QP_STATE | steps[attr->qp_state].mask),
		"the move to state %d has the mask %#x, not %#x", attr->qp_state, attr_mask,
		IBV_QP_STATE | steps[attr->qp_state].mask);
	if (device_refuses(qp->context, FAULT_MODIFY_QP))
		return errno;
	*transition = (struct transition){own, *attr};

	int cause = (int)on_card(make_transition, transition);

	errno = 0; /* only the result has the cause */
	if (cause)
		return cause;
	qp->state = attr->qp_state;
	if (own->ece == ECE_ASKED)
		own->ece = ECE_IN_EFFECT;
	return 0;
}

/* Mellanox's provider names itself by its PCI id here. */
static uint32_t ece_vendor(const struct machine_plan *plan)
{
	return plan->vendor == MELLANOX ? 0x15b3 : plan->vendor;
}

/*
 * The card says what it grants only with the next transition. Mellanox's answer even without ECE.
 */
int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	const struct qp *own = qp_of(qp);
	const struct machine_plan *plan = own->object.host->plan;

	object_check(&own->object, __func__);
	if (!plan->ece_options && plan->vendor != MELLANOX)
		return EOPNOTSUPP;
	*ece = (struct ibv_ece){.vendor_id = ece_vendor(plan)};
	if (own->ece != ECE_ASKED)
		ece->options = own->ece == ECE_UNSET ? plan->ece_options : own->ece_options;
	return 0;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	struct qp *own = qp_of(qp);
	const struct machine_plan *plan = own->object.host->plan;

	object_check(&own->object, __func__);
	REQUIRE(!can_receive(own), "ECE is set after RTR, too late to have any effect");
	if (!plan->ece_options)
		return EOPNOTSUPP;
	if (ece->vendor_id != ece_vendor(plan) || ece->comp_mask)
		return EINVAL;
	own->ece_options = ece->options & plan->ece_options;
	own->ece = ECE_ASKED;
	return 0;
}
