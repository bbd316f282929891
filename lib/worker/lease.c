/* SPDX-License-Identifier: Apache-2.0 */
/* An observer writes only under a lease, which a checkpoint recalls; see cluster/observers.c. */
#include "worker/state.h"

static void post(struct worker *worker, enum lease lease)
{
	worker->lease = lease;
	kvi_member_post(
		worker->member,
		&(struct control_message){.type = CONTROL_LEASE, .item.id = lease == LEASE_WANTED});
}

bool kvi_lease_acquire(struct worker *worker)
{
	if (worker->lease == LEASE_NONE)
		post(worker, LEASE_WANTED);
	worker->leased_writes += worker->lease == LEASE_HELD;
	return worker->lease == LEASE_HELD;
}

/* Writes that have waited since the recall ask for the next lease. */
static void settle(struct worker *worker)
{
	if (worker->lease == LEASE_RECALLED && !worker->leased_writes)
		post(worker, LEASE_NONE);
	if (worker->lease != LEASE_RECALLED)
		kvi_ops_start_waiting(worker);
}

void kvi_lease_release(struct worker *worker)
{
	if (!--worker->leased_writes && worker->lease == LEASE_RECALLED)
		settle(worker);
}

bool kvi_lease_take_order(struct worker *worker, bool granted)
{
	if (worker->lease != (granted ? LEASE_WANTED : LEASE_HELD))
		return false;
	worker->lease = granted ? LEASE_HELD : LEASE_RECALLED;
	settle(worker);
	return true;
}
