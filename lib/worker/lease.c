#include "worker/lease.h"

/* A lease goes back after one or two of these with no write, since its holder might be stopped. */
#define IDLE_PERIOD (50 * MILLISECOND)

static void post(struct write_lease *lease, enum lease state)
{
	lease->state = state;
	kvi_control_post(
		lease->control,
		&(struct control_message){.type = CONTROL_LEASE, .item.id = state == LEASE_WANTED});
}

bool kvi_lease_acquire(struct write_lease *lease)
{
	if (lease->state == LEASE_NONE)
		post(lease, LEASE_WANTED);
	lease->writes += lease->state == LEASE_HELD;
	return lease->state == LEASE_HELD;
}

static bool return_if_recalled(struct write_lease *lease)
{
	if (lease->state != LEASE_RECALLED || lease->writes)
		return false;
	post(lease, LEASE_NONE);
	return true;
}

bool kvi_lease_release(struct write_lease *lease)
{
	lease->was_used = true;
	lease->writes--;
	return return_if_recalled(lease);
}

bool kvi_lease_take_order(struct write_lease *lease, bool granted)
{
	/* A recall may have crossed with an idle lease on its way back. */
	if (!granted && (lease->state == LEASE_NONE || lease->state == LEASE_WANTED))
		return lease->control->options->observer;
	if (lease->state != (granted ? LEASE_WANTED : LEASE_HELD))
		return false;
	lease->state = granted ? LEASE_HELD : LEASE_RECALLED;
	return_if_recalled(lease);
	return true;
}

uint64_t kvi_lease_watch(struct write_lease *lease)
{
	if (lease->state != LEASE_HELD)
		return NEVER;

	uint64_t now = clock_now();

	if (now < lease->next_look)
		return lease->next_look;
	if (!lease->was_used && !lease->writes)
		post(lease, LEASE_NONE);
	lease->was_used = false;
	return lease->next_look = now + IDLE_PERIOD;
}
