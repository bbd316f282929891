/*
 * The exchanges with the lanes that make up an op. Most ops have one. The others keep the stripes
 * of a key in agreement, since lanes never talk to each other:
 *
 *   - a write that needs memory may have to reserve it;
 *   - a write that is in no round gets a ticket, and may raise fences;
 *   - the first stripe decides who wins a set-once;
 *   - a pull of a sync key is repeated until all stripes give the same version.
 */
#pragma once

#include "worker/op.h"

static inline bool phase_needs_ticket(const struct op *op)
{
	const struct kvl_key *key = op->args.key;

	return key->is_shared_out && op_writes(op->args.kind) &&
	       !spec_is_round(&key->spec, op->args.kind);
}

void kvi_phase_enter_first(struct op *op);
/* After OP_AWAITS_ROOM, whether or not that has failed. */
void kvi_phase_enter_after_room(struct op *op);
/* A phase by itself, which ends when the key has its first value. */
void kvi_phase_ask_for_value(struct op *op);

/* Takes the answer to one of an op's pieces. True if that was the last of its phase. */
bool kvi_phase_take_answer(struct op *op, struct piece *piece);

/* Whether there can be no phase after the one that it is in. */
static inline bool phase_is_last(const struct op *op)
{
	const struct kvl_key *key = op->args.key;

	return op->state == OP_AWAITS_RESULT &&
	       !(key->is_shared_out && key->spec.mode == KVL_MODE_SYNC &&
		 op_is_pull(op->args.kind));
}

/* After another that succeeded. False if the op is over. A member's writes need no fences. */
bool kvi_phase_enter_next(struct op *op, bool is_member);
