#include "collective/dialer.h"

#include <sys/eventfd.h>
#include <unistd.h>

struct dial {
	struct list node;
	struct control_contact invitation;
	bool is_cancelled;
	char why_no_port[REASON_MAX];
};

static struct dial *first_dial(const struct dialer *dialer)
{
	return list_first(&dialer->dials, struct dial, node);
}

static void release(struct link_guard *guard)
{
	lock_release(container_of(guard, struct dialer, guard)->lock);
}

static int acquire(struct link_guard *guard)
{
	struct dialer *dialer = container_of(guard, struct dialer, guard);

	kvi_lock(dialer->lock);
	return first_dial(dialer)->is_cancelled ? kvi_fail(-ECANCELED, "it was called off") : 0;
}

static void connect_to(struct dialer *dialer, const struct dial *dial)
{
	const struct control_contact *invitation = &dial->invitation;
	const struct phrase name =
		kvi_node_name(KVL_ROLE_WORKER, (int)invitation->rank, &invitation->identity);
	const struct link_target target = {
		.lane = &invitation->address,
		.name = name.text,
		.same_host = same_host(&dialer->control->identity, &invitation->identity),
		.is_worker = true,
		.turn = dialer->control->assign.workers_before};
	struct stopwatch stopwatch;
	struct link *link = NULL;
	int status = kvi_stopwatch_start(&stopwatch);

	if (!status) {
		dialer->connector.stopwatch = &stopwatch;
		status = kvi_link_connect(&dialer->connector, &target, &link);
		dialer->connector.stopwatch = NULL;
		kvi_stopwatch_stop(&stopwatch);
	}
	if (dial->is_cancelled)
		return;
	if (status && dial->why_no_port[0])
		kvi_error_set("%s can't listen: %s", name.text, dial->why_no_port);
	if (status)
		kvi_error_set("%s has no link to worker %u, since %s",
			      dialer->control->logger->name, invitation->rank, kvl_error());
	dialer->ended(dialer, invitation->rank, link);
	poll_group_wake(dialer->group); /* the driver sends what has waited for the link */
}

static void *dialer_main(void *argument)
{
	struct dialer *dialer = argument;
	eventfd_t count;

	kvi_socket_interrupt_by(dialer->interrupter);
	kvi_lock(dialer->lock);
	while (!list_empty(&dialer->dials)) {
		eventfd_read(dialer->interrupter, &count);
		if (!first_dial(dialer)->is_cancelled)
			connect_to(dialer, first_dial(dialer));
		free(container_of(list_shift(&dialer->dials), struct dial, node));
	}
	dialer->is_busy = false;
	lock_release(dialer->lock);
	return NULL;
}

static int start_thread(struct dialer *dialer)
{
	if (dialer->interrupter < 0)
		dialer->interrupter = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
	if (dialer->interrupter < 0)
		return kvi_fail_errno("can't make a descriptor to dial with");
	kvi_thread_join(&dialer->thread); /* the last one needs the lock no more */

	int status = kvi_thread_start(&dialer->thread, "kvl-dialer", dialer_main, dialer);

	dialer->is_busy = !status;
	return status;
}

int kvi_dialer_add(struct dialer *dialer, const struct control_contact *invitation,
		   const char *why_no_port)
{
	int status = dialer->is_busy ? 0 : start_thread(dialer);
	struct dial *dial = status ? NULL : malloc(sizeof(*dial));

	if (!dial)
		return status ? status : kvi_fail_memory("a link");
	*dial = (struct dial){.invitation = *invitation};
	kvi_text_copy(dial->why_no_port, sizeof(dial->why_no_port), why_no_port);
	list_append(&dialer->dials, &dial->node);
	return 0;
}

static void cancel(struct dialer *dialer, struct dial *dial)
{
	dial->is_cancelled = true;
	if (dial == first_dial(dialer))
		eventfd_write(dialer->interrupter, 1);
}

void kvi_dialer_cancel(struct dialer *dialer, unsigned rank)
{
	list_for_each(struct dial, dial, &dialer->dials, node)
		if (dial->invitation.rank == rank)
			cancel(dialer, dial);
}

void kvi_dialer_stop(struct dialer *dialer)
{
	list_for_each(struct dial, dial, &dialer->dials, node)
		cancel(dialer, dial);
}

void kvi_dialer_init(struct dialer *dialer)
{
	const struct control_client *control = dialer->control;

	list_init(&dialer->dials);
	dialer->interrupter = -1;
	dialer->guard = (struct link_guard){release, acquire};
	dialer->connector = (struct link_connector){.group = dialer->group,
						    .devices = dialer->devices,
						    .pairing = dialer->pairing,
						    .secret = &control->lane_secret,
						    .host = control->identity.host,
						    .worker = (uint32_t)control->assign.worker,
						    .incarnation = control->assign.incarnation,
						    .guard = &dialer->guard};
}

void kvi_dialer_destroy(struct dialer *dialer)
{
	kvi_thread_join(&dialer->thread);
	if (dialer->interrupter >= 0)
		close(dialer->interrupter);
}
