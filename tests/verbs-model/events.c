/* Events of rdma_cm and of devices. A queue's descriptor counts the events that wait in it. */
#include <fcntl.h>
#include <sys/eventfd.h>

#include "fabric.h"

static struct event *new_event(struct event_queue *queue, struct object *subject, uint64_t due)
{
	struct event *event = fabric_alloc(sizeof(*event));

	event->object.kind = EVENT;
	event->queue = queue;
	event->subject = subject;
	event->due = due;
	list_append(&fabric->delayed_events, &event->node);
	return event;
}

void raise_cm_event(struct endpoint *endpoint, enum rdma_cm_event_type type, int status,
		    uint64_t delay)
{
	struct event_channel *channel =
		container_of(endpoint->cm.channel, struct event_channel, cm);

	new_event(&channel->queue, &endpoint->object, clock_now() + delay + 4 * draw_delay())->cm =
		(struct rdma_cm_event){.id = &endpoint->cm, .event = type, .status = status};
}

void raise_async_event(enum ibv_event_type type, struct object *subject)
{
	struct ibv_async_event async = {.event_type = type};
	struct ibv_context *context;

	if (subject->kind == QP) {
		async.element.qp = &((struct qp *)subject)->verbs;
		context = async.element.qp->context;
	} else {
		async.element.cq = &((struct cq *)subject)->verbs;
		context = async.element.cq->context;
	}
	new_event(&context_of(context)->async, subject, clock_now())->async = async;
}

void raise_device_event(const struct port *port, enum ibv_event_type type)
{
	list_for_each(struct context, context, &port->device->contexts, node)
		new_event(&context->async, NULL, clock_now())->async = (struct ibv_async_event){
			.element.port_num = port->number, .event_type = type};
}

static intptr_t flap_ports(void *subject)
{
	const struct host *host = subject;

	for (unsigned index = 0; index < host->plan->port_count; index++) {
		raise_device_event(&host->ports[index], IBV_EVENT_PORT_ERR);
		raise_device_event(&host->ports[index], IBV_EVENT_PORT_ACTIVE);
	}
	deliver_events(clock_now());
	return 0;
}

void verbs_model_flap_ports(void)
{
	on_card(flap_ports, this_host());
}

uint64_t deliver_events(uint64_t now)
{
	uint64_t next = NEVER;

	list_for_each(struct event, event, &fabric->delayed_events, node) {
		if (event->due > now) {
			next = min_u64(next, event->due);
			continue;
		}
		list_remove(&event->node);
		list_append(&event->queue->events, &event->node);
		eventfd_write(event->queue->signal.card_fd, 1);
	}
	return next;
}

static void unqueue(struct event *event)
{
	eventfd_t one;

	list_remove(&event->node);
	eventfd_read(event->queue->signal.card_fd, &one);
}

/* NULL if there is none. */
static intptr_t take_event(void *subject)
{
	struct event_queue *queue = subject;

	if (list_empty(&queue->events))
		return 0;

	struct event *event = list_first(&queue->events, struct event, node);

	unqueue(event);
	if (event->subject)
		event->subject->unacknowledged++;
	if (event->cm.id)
		cm_event_taken(&event->cm);
	return (intptr_t)event;
}

void drop_events(struct event_queue *queue, const struct object *subject)
{
	list_for_each(struct event, event, &fabric->delayed_events, node)
		if (event->queue == queue && event->subject == subject)
			list_remove(&event->node);
	list_for_each(struct event, event, &queue->events, node)
		if (event->subject == subject)
			unqueue(event);
}

/* A descriptor that was readable may have nothing by the time it is read. */
static struct event *get_event(struct event_queue *queue, enum fault fault)
{
	REQUIRE(fcntl(queue->signal.fd, F_GETFL) & O_NONBLOCK, "%s on a blocking descriptor",
		verbs_model_fault_name(fault));
	if (strikes(fault))
		return NULL;

	struct event *event = one_in(8) ? NULL : (struct event *)on_card(take_event, queue);

	if (!event)
		errno = EAGAIN;
	return event;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	struct context *own = context_of(context);

	object_check(&own->object, __func__);
	REQUIRE(own != own->device->cm_context,
		"the events of librdmacm's context are read, which may be another library's");

	struct event *taken = get_event(&own->async, FAULT_GET_ASYNC_EVENT);

	if (taken)
		*event = taken->async;
	return taken ? 0 : -1;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
	struct object *subject;

	switch (event->event_type) {
	case IBV_EVENT_CQ_ERR:
		subject = &cq_of(event->element.cq)->object;
		break;
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_COMM_EST:
		subject = &qp_of(event->element.qp)->object;
		break;
	default:
		return;
	}
	REQUIRE(subject->unacknowledged-- > 0, "an asynchronous event is acknowledged twice");
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	struct event_channel *own = container_of(channel, struct event_channel, cm);

	object_check(&own->object, __func__);

	struct event *taken = get_event(&own->queue, FAULT_GET_CM_EVENT);

	if (!taken)
		return -1;
	taken->object.host = own->object.host;
	taken->object.alive = true;
	*event = &taken->cm;
	return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	struct event *taken = container_of(event, struct event, cm);

	object_check(&taken->object, __func__);
	taken->object.alive = false;
	taken->subject->unacknowledged--;
	memset(&taken->cm, POISON, sizeof(taken->cm));
	return 0;
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
	if (this_host()->plan->lacks_rdma_cm) {
		errno = ENODEV;
		return NULL;
	}
	if (strikes(FAULT_CREATE_EVENT_CHANNEL))
		return NULL;
	open_cm_contexts();

	struct event_channel *channel = object_new(this_host(), EVENT_CHANNEL, sizeof(*channel));

	list_init(&channel->queue.events);
	signal_open(&channel->queue.signal);
	channel->cm.fd = channel->queue.signal.fd;
	return &channel->cm;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
	struct event_channel *own = container_of(channel, struct event_channel, cm);

	object_check_unused(&own->object, __func__);
	signal_close(&own->queue.signal);
	object_end(&own->object);
}

#define NAME(prefix, name)                                                                         \
	case prefix##name:                                                                         \
		return #prefix #name

const char *ibv_event_type_str(enum ibv_event_type event)
{
	switch (event) {
		NAME(IBV_EVENT_, CQ_ERR);
		NAME(IBV_EVENT_, QP_FATAL);
		NAME(IBV_EVENT_, DEVICE_FATAL);
		NAME(IBV_EVENT_, COMM_EST);
		NAME(IBV_EVENT_, PORT_ERR);
	default:
		return "a change of the port";
	}
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
	switch (status) {
		NAME(IBV_WC_, WR_FLUSH_ERR);
		NAME(IBV_WC_, RETRY_EXC_ERR);
		NAME(IBV_WC_, GENERAL_ERR);
	default:
		return "another status";
	}
}
