/*
 * One order for the writes to a key that are in no round, on all of its stripes.
 *
 * The first stripe gives each such write a ticket, and every stripe follows the tickets as a
 * readers-writer lock would. A push that accumulates is shared: it waits only for the exclusive
 * writes before it, so one slow worker holds up no other's pushes. Any other write is exclusive,
 * and waits for all before it. A ticket thus says how many writes must have finished.
 *
 * A lost worker may leave a ticket that never arrives. Its loss begins a new epoch, in which the
 * counts start again. Tickets of earlier epochs wait for none that hasn't arrived, but those that
 * were waiting keep their order.
 */
#pragma once

#include "wire/record.h"

struct write_counts {
	uint32_t exclusive, all;
};

/*
 * Rounds have no tickets. A member's set lies between two of its own rounds, but anyone else first
 * raises a fence on every stripe, to learn how far the rounds have got and to stop them there.
 */
enum fence { FENCE_DOWN, FENCE_RAISED, FENCE_PLACED };

struct oldest {
	bool exists;
	struct ticket ticket;
};

struct sequencer {
	uint32_t epoch;
	struct write_counts issued, finished;
	unsigned updaters_pending; /* issued here, and not finished */
	unsigned running;
	bool running_exclusive;
	struct ticket last_updater;
	struct oldest stale_exclusive, stale_shared; /* while waiting writes are looked at */

	uint32_t rounds; /* the number of the first that hasn't started */
	enum fence fence;
	uint32_t fence_round; /* the first that waits for a fence which is placed */
};

/* `assigns` is whether a push would replace the value, under the updater as it is now. */
static inline struct ticket sequencer_issue(struct sequencer *sequencer, uint32_t kind,
					    bool assigns)
{
	bool exclusive = !op_is_push(kind) || assigns || sequencer->updaters_pending;
	const struct ticket ticket = {
		sequencer->epoch, exclusive ? sequencer->issued.all : sequencer->issued.exclusive,
		sequencer->issued.exclusive, exclusive};

	sequencer->issued.all++;
	sequencer->issued.exclusive += exclusive;
	sequencer->updaters_pending += kind == OP_SET_UPDATER;
	return ticket;
}

static inline bool sequencer_is_current(const struct sequencer *sequencer, struct ticket ticket)
{
	return ticket.epoch == sequencer->epoch;
}

/* Pushes between the same two exclusive writes have no order. */
static inline bool ticket_precedes(struct ticket first, struct ticket second)
{
	if (first.epoch != second.epoch)
		return serial_before(first.epoch, second.epoch);
	if (first.exclusives != second.exclusives)
		return serial_before(first.exclusives, second.exclusives);
	return !first.exclusive && second.exclusive;
}

static inline void sequencer_note_waiting(struct sequencer *sequencer, struct ticket ticket)
{
	struct oldest *oldest =
		ticket.exclusive ? &sequencer->stale_exclusive : &sequencer->stale_shared;

	if (serial_before(ticket.epoch, sequencer->epoch) &&
	    (!oldest->exists || ticket_precedes(ticket, oldest->ticket)))
		*oldest = (struct oldest){true, ticket};
}

static inline void sequencer_forget_waiting(struct sequencer *sequencer)
{
	sequencer->stale_exclusive.exists = sequencer->stale_shared.exists = false;
}

static inline bool overtakes(struct ticket ticket, const struct oldest *oldest)
{
	return oldest->exists && ticket_precedes(oldest->ticket, ticket);
}

static inline bool sequencer_admits(const struct sequencer *sequencer, struct ticket ticket)
{
	if (ticket.exclusive ? sequencer->running > 0 : sequencer->running_exclusive)
		return false;
	if (overtakes(ticket, &sequencer->stale_exclusive) ||
	    (ticket.exclusive && overtakes(ticket, &sequencer->stale_shared)))
		return false;
	if (!sequencer_is_current(sequencer, ticket)) /* news of a later one is on its way here */
		return serial_before(ticket.epoch, sequencer->epoch);
	return !serial_before(ticket.exclusive ? sequencer->finished.all
					       : sequencer->finished.exclusive,
			      ticket.after);
}

static inline void sequencer_begin(struct sequencer *sequencer, struct ticket ticket)
{
	sequencer->running++;
	sequencer->running_exclusive = ticket.exclusive;
}

static inline void sequencer_end(struct sequencer *sequencer, uint32_t kind, struct ticket ticket)
{
	sequencer->running--;
	sequencer->running_exclusive = false;
	if (!sequencer_is_current(sequencer, ticket))
		return;
	sequencer->finished.all++;
	sequencer->finished.exclusive += ticket.exclusive;
	sequencer->updaters_pending -= kind == OP_SET_UPDATER && sequencer->updaters_pending;
}

/* If it is the ticket's turn, counts its write as finished, and makes the ticket a stale one. */
static inline bool sequencer_forfeit(struct sequencer *sequencer, uint32_t kind,
				     struct ticket *ticket)
{
	if (!sequencer_is_current(sequencer, *ticket) || !sequencer_admits(sequencer, *ticket))
		return false;
	sequencer_begin(sequencer, *ticket);
	sequencer_end(sequencer, kind, *ticket);
	ticket->epoch--;
	return true;
}

static inline bool sequencer_stops_round(const struct sequencer *sequencer, uint32_t number)
{
	return sequencer->fence == FENCE_RAISED ||
	       (sequencer->fence == FENCE_PLACED && !serial_before(number, sequencer->fence_round));
}

void kvi_sequencer_new_epoch(struct sequencer *sequencer, uint32_t epoch);

/* False for a change of updater that a later one has overtaken, as it can across epochs. */
bool kvi_sequencer_take_updater(struct sequencer *sequencer, struct ticket ticket);
