/*
 * rdma_cm's handshake: request, reply, ready. The acceptor's queue pair works from its reply on,
 * and the connector's once it has taken the event for that reply. "Ready" may be lost, and then
 * data arrives before the acceptor hears that the connection is established.
 */
#include "fabric.h"

enum { NO_LISTENER = 8, REJECTED_BY_PEER = 28 };
#define RESEND_TIME (20 * MILLISECOND)

static struct event_queue *queue_of(const struct endpoint *endpoint)
{
	return &container_of(endpoint->cm.channel, struct event_channel, cm)->queue;
}

static void store_private_data(struct endpoint *endpoint, const void *data, size_t bytes,
			       size_t limit)
{
	REQUIRE(bytes <= limit, "%zu bytes of private data, where %zu fit", bytes, limit);
	memset(endpoint->private_data, 0, sizeof(endpoint->private_data));
	if (bytes)
		memcpy(endpoint->private_data, data, bytes);
}

static void store_terms(struct endpoint *endpoint, const struct rdma_conn_param *terms,
			size_t data_limit)
{
	const struct device *context = endpoint->port->device;

	if (!terms || !endpoint->cm.qp)
		UNMODELLED("default terms, or a queue pair that rdma_cm didn't make");
	REQUIRE(terms->initiator_depth <= context->max_reads_started &&
			terms->responder_resources <= context->max_reads_served,
		"read depths of %u and %u are beyond the device's, %u and %u",
		terms->initiator_depth, terms->responder_resources, context->max_reads_started,
		context->max_reads_served);
	store_private_data(endpoint, terms->private_data, terms->private_data_len, data_limit);
	endpoint->terms = *terms;
}

/* The two depths are turned round, and the data is padded with zeros. */
static void carry_terms(struct event *event, const struct endpoint *from, uint8_t data_bytes)
{
	memcpy(event->private_data, from->private_data, data_bytes);
	event->cm.param.conn = (struct rdma_conn_param){
		.private_data = event->private_data,
		.private_data_len = data_bytes,
		.responder_resources = from->terms.initiator_depth,
		.initiator_depth = from->terms.responder_resources,
	};
}

static void end_connection(struct endpoint *endpoint, enum rdma_cm_event_type type, int status)
{
	if (!endpoint || endpoint->state == ENDED)
		return;
	endpoint->state = ENDED;
	raise_cm_event(endpoint, type, status);
	if (type == RDMA_CM_EVENT_DISCONNECTED && one_in(2))
		raise_cm_event(endpoint, RDMA_CM_EVENT_TIMEWAIT_EXIT, 0);
}

static void tell_peer_of_end(struct endpoint *endpoint)
{
	struct endpoint *peer = endpoint->peer;

	/* The connector may not have taken its event yet, but the reply has reached its kernel. */
	if (peer && (endpoint->state == CONNECTED || endpoint->state == ACCEPTED))
		end_connection(peer, RDMA_CM_EVENT_DISCONNECTED, 0);
	else if (peer && endpoint->state != ENDED)
		end_connection(peer, RDMA_CM_EVENT_REJECTED, REJECTED_BY_PEER);
}

void hang_up(struct endpoint *endpoint)
{
	tell_peer_of_end(endpoint);
	endpoint->state = ENDED;
	list_remove(&endpoint->node);
	drop_events(queue_of(endpoint), &endpoint->object);

	/* Requests that a listener's owner never saw go with it. */
	for (struct endpoint *unseen; (unseen = endpoint->unseen_requests);) {
		endpoint->unseen_requests = unseen->next_unseen;
		if (!unseen->listener)
			continue;
		tell_peer_of_end(unseen);
		unseen->state = ENDED;
		drop_events(queue_of(unseen), &unseen->object);
	}
}

static struct endpoint *find_listener(const struct sockaddr_in *address)
{
	list_for_each(struct endpoint, endpoint, &fabric->endpoints, node) {
		const struct sockaddr_in *bound = &endpoint->cm.route.addr.src_sin;

		if (endpoint->state == LISTENING && bound->sin_port == address->sin_port &&
		    (!bound->sin_addr.s_addr || bound->sin_addr.s_addr == address->sin_addr.s_addr))
			return endpoint;
	}
	return NULL;
}

static intptr_t send_request(void *subject)
{
	struct endpoint *connector = subject;
	const struct rdma_addr *addresses = &connector->cm.route.addr;
	struct endpoint *listener = find_listener(&addresses->dst_sin);

	connector->state = CONNECTING;
	if (strikes(FAULT_UNREACHABLE)) {
		end_connection(connector, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
		return 0;
	}
	if (!listener) {
		end_connection(connector, RDMA_CM_EVENT_REJECTED, NO_LISTENER);
		return 0;
	}

	struct endpoint *acceptor = fabric_alloc(sizeof(*acceptor));

	acceptor->object = (struct object){.kind = ID, .host = listener->object.host};
	acceptor->cm = listener->cm;
	acceptor->port = port_at(listener->object.host, &addresses->dst_addr);
	acceptor->cm.verbs = &acceptor->port->device->cm_context->verbs;
	acceptor->cm.port_num = acceptor->port->number;
	acceptor->cm.route.addr.src_sin = addresses->dst_sin;
	acceptor->cm.route.addr.dst_sin = addresses->src_sin;
	acceptor->state = REQUESTED;
	acceptor->is_unanswered = true;
	acceptor->peer = connector;
	acceptor->listener = listener;
	acceptor->next_unseen = listener->unseen_requests;
	listener->unseen_requests = connector->peer = acceptor;

	struct event *event = raise_cm_event(acceptor, RDMA_CM_EVENT_CONNECT_REQUEST, 0);

	carry_terms(event, connector, MAX_CONNECT_DATA);
	event->cm.listen_id = &listener->cm;
	return 0;
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	object_check(&endpoint_of(id)->object, __func__);
	REQUIRE(!id->qp && id->verbs == pd->context, "a second queue pair, or another device's");
	id->qp = ibv_create_qp(pd, qp_init_attr);
	if (!id->qp)
		return -1;

	struct qp *qp = qp_of(id->qp);

	qp->endpoint = endpoint_of(id);
	qp->endpoint->object.users++;
	qp->port = qp->endpoint->port;
	qp->attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
	qp->attributes.max_dest_rd_atomic = UINT8_MAX;
	qp->state = IBV_QPS_INIT;
	return 0;
}

void rdma_destroy_qp(struct rdma_cm_id *id)
{
	REQUIRE(id->qp, "rdma_destroy_qp on an id that has none");
	ibv_destroy_qp(id->qp);
	endpoint_of(id)->object.users--;
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
	endpoint_check(endpoint_of(id), ROUTE_RESOLVED, __func__);
	store_terms(endpoint_of(id), conn_param, MAX_CONNECT_DATA);
	REQUIRE(conn_param->retry_count, "with no retries, one lost packet ends a connection");
	return strikes(FAULT_CONNECT) ? -1 : cm_result(on_card(send_request, endpoint_of(id)));
}

static intptr_t send_reply(void *subject)
{
	struct endpoint *acceptor = subject, *connector = acceptor->peer;
	struct qp *qp = qp_of(acceptor->cm.qp);

	if (acceptor->state != REQUESTED || !connector->cm.qp || qp->state != IBV_QPS_INIT)
		return EINVAL; /* the connector has given up, or the device has */
	acceptor->is_unanswered = false;
	acceptor->state = ACCEPTED;
	qp->peer = qp_of(connector->cm.qp);
	qp->peer->peer = qp;
	qp->attributes.max_rd_atomic = acceptor->terms.initiator_depth;
	qp->state = IBV_QPS_RTS;
	carry_terms(raise_cm_event(connector, RDMA_CM_EVENT_CONNECT_RESPONSE, 0), acceptor,
		    MAX_ACCEPT_DATA);
	return 0;
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
	struct endpoint *acceptor = endpoint_of(id);

	object_check(&acceptor->object, __func__);
	REQUIRE(acceptor->is_unanswered, "rdma_accept on an id that has no open request");
	store_terms(acceptor, conn_param, MAX_ACCEPT_DATA);
	REQUIRE(conn_param->initiator_depth <= acceptor->peer->terms.responder_resources,
		"the acceptor may start %u reads, and the responder serves only %u",
		conn_param->initiator_depth, acceptor->peer->terms.responder_resources);
	return strikes(FAULT_ACCEPT) ? -1 : cm_result(on_card(send_reply, acceptor));
}

static intptr_t send_rejection(void *subject)
{
	struct endpoint *acceptor = subject;

	if (acceptor->state != REQUESTED)
		return EINVAL;
	tell_peer_of_end(acceptor);
	acceptor->is_unanswered = false;
	acceptor->state = ENDED;
	return 0;
}

int rdma_reject(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len)
{
	object_check(&endpoint_of(id)->object, __func__);
	store_private_data(endpoint_of(id), private_data, private_data_len, MAX_REJECT_DATA);
	return cm_result(on_card(send_rejection, endpoint_of(id)));
}

static void establish_acceptor(struct endpoint *acceptor, uint64_t delay)
{
	acceptor->state = CONNECTED;
	acceptor->last_event_due = max_u64(acceptor->last_event_due, clock_now() + delay);
	acceptor->established = raise_cm_event(acceptor, RDMA_CM_EVENT_ESTABLISHED, 0);
}

/* librdmacm does this within rdma_get_cm_event, and shows its caller the outcome. */
static void take_reply(struct endpoint *connector, struct event *event)
{
	struct endpoint *acceptor = connector->peer;
	struct qp *qp = connector->cm.qp ? qp_of(connector->cm.qp) : NULL;

	if (!qp || qp->state != IBV_QPS_INIT || acceptor->state != ACCEPTED ||
	    strikes(FAULT_CONNECT_ERROR)) {
		event->cm.event = RDMA_CM_EVENT_CONNECT_ERROR;
		event->cm.status = -EINVAL;
		tell_peer_of_end(connector);
		connector->state = ENDED;
		return;
	}
	event->cm.event = RDMA_CM_EVENT_ESTABLISHED;
	connector->state = CONNECTED;
	qp->attributes.max_rd_atomic =
		min_u64(connector->terms.initiator_depth, event->cm.param.conn.initiator_depth);
	qp->state = IBV_QPS_RTS;
	acceptor->missed_ready = one_in(4);
	establish_acceptor(acceptor, acceptor->missed_ready ? RESEND_TIME : 0);
}

static void adopt_request(struct endpoint *acceptor)
{
	acceptor->listener = NULL;
	acceptor->object.alive = true;
	acceptor->object.host->objects[ID]++;
	container_of(acceptor->cm.channel, struct event_channel, cm)->object.users++;
	list_append(&fabric->endpoints, &acceptor->node);
}

void cm_event_taken(struct event *event)
{
	struct endpoint *endpoint = endpoint_of(event->cm.id);

	switch (event->cm.event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		endpoint->state = ADDRESS_RESOLVED;
		break;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		endpoint->state = ROUTE_RESOLVED;
		endpoint->cm.route.path_rec = &endpoint->path;
		endpoint->cm.route.num_paths = 1;
		break;
	case RDMA_CM_EVENT_CONNECT_REQUEST:
		adopt_request(endpoint);
		break;
	case RDMA_CM_EVENT_CONNECT_RESPONSE:
		take_reply(endpoint, event);
		break;
	default:
		break;
	}
}

void first_packet_arrived(struct qp *qp)
{
	if (qp->endpoint->missed_ready)
		raise_async_event(IBV_EVENT_COMM_EST, &qp->object);
	qp->endpoint->missed_ready = false;
}

static intptr_t hasten_established(void *subject)
{
	const struct endpoint *acceptor = subject;

	if (!acceptor->established)
		return EINVAL;
	acceptor->established->due = 0;
	return 0;
}

int rdma_notify(struct rdma_cm_id *id, enum ibv_event_type event)
{
	object_check(&endpoint_of(id)->object, __func__);
	REQUIRE(event == IBV_EVENT_COMM_EST, "rdma_notify takes only IBV_EVENT_COMM_EST");
	return strikes(FAULT_NOTIFY) ? -1 : cm_result(on_card(hasten_established, endpoint_of(id)));
}

/* The peer's queue pair stays as it is, until that side disconnects too. */
static intptr_t disconnect(void *subject)
{
	struct endpoint *endpoint = subject;

	if (endpoint->cm.qp)
		break_queue_pair(qp_of(endpoint->cm.qp), IBV_WC_WR_FLUSH_ERR);
	if (endpoint->state != CONNECTED && endpoint->state != ACCEPTED)
		return endpoint->state == ENDED ? 0 : EINVAL;
	tell_peer_of_end(endpoint);
	end_connection(endpoint, RDMA_CM_EVENT_DISCONNECTED, 0);
	return 0;
}

int rdma_disconnect(struct rdma_cm_id *id)
{
	object_check(&endpoint_of(id)->object, __func__);
	return strikes(FAULT_DISCONNECT) ? -1 : cm_result(on_card(disconnect, endpoint_of(id)));
}
