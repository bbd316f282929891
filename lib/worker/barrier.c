/*
 * A worker in a barrier, and how one that came late to an elastic job becomes a member there.
 *
 * A round must have the latecomer on all of its stripes or on none. So when the scheduler has one
 * waiting, all meet a second time, having stopped starting ops. If nobody has a round pending then,
 * the lanes take it in, and everyone numbers the rounds from 0 again.
 */
#include "worker/barrier.h"

#define LOOK_PERIOD (10 * MILLISECOND)

static bool is_quiet(const void *worker)
{
	return !((const struct worker *)worker)->dispatcher.count;
}

void kvi_worker_freeze(struct worker *worker, bool finish_ops)
{
	worker_lock(worker);
	if (finish_ops)
		kvi_progress_await(&worker->progress, is_quiet, worker, -1);
	worker->dispatcher.frozen = true;
	worker_leave(worker);
}

void kvi_worker_thaw(struct worker *worker)
{
	worker_lock(worker);
	worker->dispatcher.frozen = worker->dispatcher.gathering = false;
	kvi_dispatcher_start_waiting(&worker->dispatcher);
	worker_leave(worker);
}

/* No op starts and no key is declared in between. */
static void pause_worker(struct worker *worker, bool finish_ops)
{
	pthread_mutex_lock(&worker->declare_lock);
	kvi_worker_freeze(worker, finish_ops);
}

static void resume_worker(struct worker *worker)
{
	kvi_worker_thaw(worker);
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
	int status = kvi_control_call(worker->control, message, CONTROL_BARRIER, purpose);

	worker_lock(worker);
	stuck_note_progress(&worker->stuck);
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

/* False for a handler that would wait for a checkpoint, which may be waiting for it. */
static bool await_turn(struct worker *worker)
{
	bool is_in_checkpoint = false;

	if (!kvi_messenger_is_own_thread(worker->messenger))
		return pthread_mutex_lock(&worker->barrier_lock) == 0;
	while (!is_in_checkpoint && !kvi_mutex_lock_within(&worker->barrier_lock, LOOK_PERIOD)) {
		worker_lock(worker);
		is_in_checkpoint = worker->dispatcher.gathering;
		worker_unlock(worker);
	}
	return !is_in_checkpoint;
}

int kvi_worker_barrier(struct worker *worker, uint32_t roles)
{
	if (!await_turn(worker))
		return kvi_fail(-EDEADLK, "a handler can't wait in a barrier while its node is in "
					  "kvl_save or kvl_restore; call it from another thread");

	int status =
		(worker->dispatcher.outsider ? meet_as_outsider : meet_as_member)(worker, roles);

	pthread_mutex_unlock(&worker->barrier_lock);
	return status;
}
