/*
 * A worker in a barrier, and how one that came late to an elastic job becomes a member there.
 *
 * A round must have the latecomer on all of its stripes or on none. So when the scheduler has one
 * waiting, all meet a second time, having stopped starting ops. If nobody has a round pending then,
 * the lanes take it in, and everyone numbers the rounds from 0 again.
 */
#include "worker/barrier.h"

/* A strand's thread leaves the links to the caller, which can tell whether the program is stuck. */
bool kvi_worker_await(struct worker *worker, bool (*done)(const void *), const void *subject,
		      int timeout_ms)
{
	if (kvi_strands_is_own_thread(worker->strands))
		return kvi_lock_await(worker->lock, done, subject, timeout_ms);
	return kvi_progress_await(&worker->progress, done, subject, timeout_ms);
}

static void set_state(struct worker *worker, enum barrier_state state)
{
	worker->stuck.barrier = state;
	stuck_note_progress(&worker->stuck);
}

static bool is_drained(const void *subject)
{
	const struct worker *worker = subject;

	return kvi_dispatcher_is_drained(&worker->dispatcher) && !worker->objects.active;
}

void kvi_worker_drain(struct worker *worker)
{
	set_state(worker, BARRIER_AWAITS_OPS);
	kvi_worker_await(worker, is_drained, worker, -1);
	set_state(worker, BARRIER_MOVES);
}

void kvi_worker_thaw(struct worker *worker)
{
	worker->dispatcher.frozen = false;
	kvi_dispatcher_start_waiting(&worker->dispatcher);
	kvi_objects_resume(&worker->objects, worker->dispatcher.checkpoints_ended);
	kvi_progress_hand_over(&worker->progress);
}

/* No op starts and no key is declared in between. */
static void pause_worker(struct worker *worker, bool finish_ops)
{
	pthread_mutex_lock(&worker->declare_lock);
	worker_lock(worker);
	if (finish_ops)
		kvi_worker_drain(worker);
	worker->dispatcher.frozen = true;
	worker_leave(worker);
}

static void resume_worker(struct worker *worker)
{
	worker_lock(worker);
	kvi_worker_thaw(worker);
	worker_unlock(worker);
	pthread_mutex_unlock(&worker->declare_lock);
}

/* A set counts too, as it may carry the number of a round. */
static bool has_round_pending(struct worker *worker)
{
	bool found = false;

	worker_lock(worker);
	list_for_each(struct op, op, &worker->dispatcher.pending, age_node)
		found |= op->args.key->spec.mode == KVL_MODE_SYNC && op_writes(op->args.kind);
	worker_unlock(worker);
	return found;
}

static void restart_rounds(struct worker *worker)
{
	worker_lock(worker);
	kvi_keys_restart_rounds(&worker->keys);
	worker->dispatcher.outsider = false;
	worker_unlock(worker);
}

int kvi_worker_meet(struct worker *worker, struct control_message *message, const char *purpose)
{
	worker_lock(worker);
	set_state(worker, BARRIER_AWAITS_OTHERS);
	worker->stuck.next_look = clock_now() + STUCK_PATIENCE;
	worker_unlock(worker);

	int status = kvi_control_call(worker->control, message, CONTROL_BARRIER, purpose);

	worker_lock(worker);
	set_state(worker, BARRIER_MOVES);
	worker_unlock(worker);
	return status;
}

static int meet(struct worker *worker, struct control_message *message)
{
	int status = kvi_worker_meet(worker, message,
				     worker->dispatcher.outsider
					     ? "in a barrier, to become a member: that takes "
					       "one at which no round is open"
					     : "in a barrier");

	if (!status && message->barrier.roles == KVL_WORKERS)
		control_set_standing(worker->control, message->barrier.standing);
	return status;
}

/* The worker is paused. */
static int meet_to_admit(struct worker *worker)
{
	struct control_message message = {
		.type = CONTROL_BARRIER,
		.barrier = {.roles = KVL_WORKERS,
			    .purpose = BARRIER_ADMIT,
			    .flags = has_round_pending(worker) ? BARRIER_BUSY : 0},
	};
	int status = meet(worker, &message);

	if (!status && !(message.barrier.flags & (BARRIER_BUSY | BARRIER_AGAIN)))
		restart_rounds(worker);
	return status;
}

static int meet_as_member(struct worker *worker, uint32_t roles)
{
	struct control_message message = {.type = CONTROL_BARRIER, .barrier.roles = roles};
	int status = meet(worker, &message);

	if (status || !(message.barrier.flags & BARRIER_AGAIN))
		return status;
	pause_worker(worker, false);
	status = meet_to_admit(worker);
	resume_worker(worker);
	return status;
}

/* It stays paused throughout, so the members can take checkpoints without it. */
static int meet_as_outsider(struct worker *worker, uint32_t roles)
{
	int status;

	if (roles != KVL_WORKERS)
		return kvi_fail(-EPERM, "this worker joined late: call kvl_barrier first");
	pause_worker(worker, true);
	status = meet(worker,
		      &(struct control_message){.type = CONTROL_BARRIER, .barrier.roles = roles});
	while (!status && worker->dispatcher.outsider)
		status = meet_to_admit(worker);
	resume_worker(worker);
	return status;
}

int kvi_worker_barrier(struct worker *worker, uint32_t roles)
{
	return (worker->dispatcher.outsider ? meet_as_outsider : meet_as_member)(worker, roles);
}
