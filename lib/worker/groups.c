/* The calls on a group that are no ops. */
#include "worker/modules.h"

static struct worker *worker_of(const kvl_group *group)
{
	return container_of(group->collectives, struct worker, collectives);
}

kvl_node *kvi_group_node(const kvl_group *group)
{
	return worker_of(group)->node;
}

int kvi_group_rank(const kvl_group *group)
{
	int status = group_check_open(group);

	return status ? status : (int)group->rank;
}

int kvi_group_size(const kvl_group *group)
{
	int status = group_check_open(group);

	return status ? status : (int)group->size;
}

/* Sends what the call has caused, and unlocks. */
static int leave(struct worker *worker, int status)
{
	stuck_note_progress(&worker->stuck);
	kvi_progress_send(&worker->progress, 0);
	worker_leave(worker);
	return status;
}

int kvi_worker_open_group(struct worker *worker, const char *name, const int *ranks, size_t count,
			  kvl_group **opened)
{
	worker_lock(worker);

	int status = worker_check_job(worker);

	if (!status)
		status = kvi_collectives_open_group(&worker->collectives, name, ranks, count,
						    opened);
	return leave(worker, status);
}

int kvi_worker_close_group(kvl_group *group)
{
	struct worker *worker = worker_of(group);

	worker_lock(worker);

	int status = group_check_open(group);

	return leave(worker, status ? status : kvi_collectives_close_group(group));
}

int kvi_worker_abort_group(kvl_group *group, const char *reason)
{
	struct worker *worker = worker_of(group);

	worker_lock(worker);

	int status = group_check_open(group);

	if (!status)
		kvi_collectives_abort_group(group, reason);
	kvi_progress_wake(&worker->progress); /* a waiter may be asleep on the links */
	return leave(worker, status);
}

int kvi_worker_limit_group(kvl_group *group, uint64_t timeout)
{
	struct worker *worker = worker_of(group);

	worker_lock(worker);

	int status = group_check_open(group);

	if (!status)
		kvi_collectives_set_timeout(group, timeout);
	return leave(worker, status);
}

const char *kvi_worker_group_transport(kvl_group *group, int member)
{
	struct worker *worker = worker_of(group);
	enum transport transport = TRANSPORT_AUTO;

	worker_lock(worker);
	if (!group_check_open(group)) {
		if (member >= 0 && (unsigned)member < group->size)
			transport = kvi_collectives_transport(group, (unsigned)member);
		if (transport == TRANSPORT_AUTO)
			kvi_error_set("group \"%s\" has no link to rank %d", group->name, member);
	}
	worker_unlock(worker);
	return transport == TRANSPORT_AUTO ? NULL : kvi_transport_name(transport);
}
