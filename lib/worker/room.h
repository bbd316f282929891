/*
 * Makes sure that a write fits every stripe before any of them gets it; see store/credit.h. One
 * that lacks credit for its rows, or that sets an updater with state, first asks the lanes. If any
 * of them refuses, it withdraws from all. In a round that is a veto, which fails every member.
 */
#pragma once

#include "worker/op.h"

/* What names an updater's state, as an op's `state_tag`; 0 if it keeps none. */
uint64_t kvi_room_state_tag(const struct updater *updater);

static inline bool room_is_for_rows(const struct op *op)
{
	return op->flags & REQUEST_ROWS && op_adds_rows(op->args.kind);
}

static inline bool room_piece_must_ask(const struct op *op, const struct piece *piece)
{
	return !room_is_for_rows(op) || piece->range.bytes > piece->stripe->credit;
}

static inline bool room_must_ask(const struct op *op)
{
	const struct kvl_key *key = op->args.key;

	/* Only on a sync key can nobody else have changed the updater. */
	if (!room_is_for_rows(op))
		return op->state_tag &&
		       (op->state_tag != key->state_tag || key->spec.mode != KVL_MODE_SYNC);
	op_for_each_piece(piece, op)
		if (room_piece_must_ask(op, piece))
			return true;
	return false;
}

/* These two make a piece the request of that phase, whose kind and flags they also give. */
void kvi_room_ask(const struct op *op, struct piece *piece);
void kvi_room_withdraw(const struct op *op, struct piece *piece);
/* Makes it the op's own again. */
void kvi_room_end_asking(const struct op *op, struct piece *piece);

/* As the op's turn begins, or as it ends asking: takes the credit that its pieces will spend. */
void kvi_room_claim(const struct op *op);
/* For each of its answers that is no failure. */
void kvi_room_take_reply(const struct op *op, const struct piece *piece);
