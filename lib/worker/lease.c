/* SPDX-License-Identifier: Apache-2.0 */
/* An observer writes only under a lease, which a checkpoint recalls; see cluster/observers.c. */
#include "worker/state.h"

/* A lease goes back after one or two of these with no write, since its holder might be stopped. */
#define IDLE_PERIOD (50 * MILLISECOND)

static void post(struct worker *worker, enum lease lease)
{
	worker->lease = lease;
	kvi_control_post(
		worker->control,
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
	worker->lease_used = true;
	if (!--worker->leased_writes && worker->lease == LEASE_RECALLED)
		settle(worker);
}

uint64_t kvi_lease_watch(struct worker *worker)
{
	if (worker->lease != LEASE_HELD || worker->failure.status || worker->retired)
		return NEVER;

	uint64_t now = clock_now();

	if (now < worker->next_lease_look)
		return worker->next_lease_look;
	if (!worker->lease_used && !worker->leased_writes)
		post(worker, LEASE_NONE);
	worker->lease_used = false;
	return worker->next_lease_look = now + IDLE_PERIOD;
}

bool kvi_lease_take_order(struct worker *worker, bool granted)
{
	/* A recall may have crossed with an idle lease on its way back. */
	if (!granted && (worker->lease == LEASE_NONE || worker->lease == LEASE_WANTED))
		return worker->control->options->observer;
	if (worker->lease != (granted ? LEASE_WANTED : LEASE_HELD))
		return false;
	worker->lease = granted ? LEASE_HELD : LEASE_RECALLED;
	settle(worker);
	pthread_cond_signal(&worker->background_needed); /* which watches the lease */
	return true;
}
