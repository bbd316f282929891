#include "server/sequencer.h"

void kvi_sequencer_new_epoch(struct sequencer *sequencer, uint32_t epoch)
{
	sequencer->epoch = epoch;
	sequencer->issued = sequencer->finished = (struct write_counts){0};
	sequencer->updaters_pending = 0;
	sequencer->fence = FENCE_DOWN;
}

bool kvi_sequencer_take_updater(struct sequencer *sequencer, struct ticket ticket)
{
	const struct ticket last = sequencer->last_updater;

	if (!sequencer_is_current(sequencer, ticket) && last.exclusive &&
	    ticket_precedes(ticket, last))
		return false;
	sequencer->last_updater = ticket;
	return true;
}
