/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The exchanges with the lanes that make up an op. Most ops have one. The others keep the stripes
 * of a key in agreement, since lanes never talk to each other:
 *
 *   - a write that is in no round gets a ticket, and may raise fences (store/sequencer.h);
 *   - the first stripe decides who wins a set-once;
 *   - a pull of a sync key is repeated until all stripes give the same version (server/reader.c).
 */
#include "worker/state.h"

/* Plain tries nearly always succeed. After the patient ones, the lanes have waited over a second.
 */
enum { PLAIN_TRIES = 2, PATIENT_TRIES = 8, LAST_DOUBLING = 15 };

/* With one stripe, or one worker, there is nobody to disagree. */
static bool is_shared_out(const struct kvl_key *key)
{
	return key->stripe_count > 1 && key->worker->control->assign.max_workers > 1;
}

bool kvi_op_needs_ticket(const struct op *op)
{
	const struct kvl_key *key = op->args.key;

	return is_shared_out(key) && op_writes(op->args.kind) &&
	       !spec_is_round(&key->spec, op->args.kind);
}

static void enter(struct op *op, enum op_phase phase)
{
	op->phase = phase;
	list_for_each(struct piece, piece, &op->pieces, op_node) {
		if (piece->state == PIECE_DONE)
			continue;
		op->open++;
		kvi_piece_start(piece);
		if (phase == PHASE_TICKET || phase == PHASE_DECIDE)
			break;
	}
}

static void enter_write(struct op *op)
{
	enter(op, op->args.kind == KVL_OP_SET_ONCE ? PHASE_DECIDE : PHASE_MAIN);
}

void kvi_op_ask_for_value(struct op *op)
{
	enter(op, PHASE_VALUE);
}

void kvi_op_enter_first_phase(struct op *op)
{
	if (kvi_op_needs_ticket(op))
		enter(op, PHASE_TICKET);
	else
		enter_write(op);
}

static bool fence_is_further(const struct op *op, const struct reply_record *reply)
{
	if (!(op->ordering & REQUEST_FENCED))
		return true;
	return op->admissions == reply->admissions
		       ? serial_before(op->round, reply->position)
		       : serial_before(op->admissions, reply->admissions);
}

void kvi_op_take_reply(struct op *op, const struct reply_record *reply)
{
	if (op->phase == PHASE_TICKET) {
		op->ticket = reply_ticket(reply);
		op->ordering = REQUEST_HAS_TICKET | (op->ticket.exclusive ? REQUEST_EXCLUSIVE : 0);
	} else if (op->phase == PHASE_FENCE) {
		if (fence_is_further(op, reply)) {
			op->round = reply->position;
			op->admissions = reply->admissions;
		}
		op->ordering |= REQUEST_FENCED;
	} else if (op->phase == PHASE_DECIDE || op->args.kind != KVL_OP_SET_ONCE) {
		op->contributors = max_u64(op->contributors, reply->contributors);
	}
}

/*
 * A writer that was lost may have reached only some stripes, which then differ until the next
 * write. That can't be told from a write under way, except by waiting.
 */
static bool has_read_one_version(struct op *op)
{
	struct kvl_key *key = op->args.key;
	uint32_t first = list_first(&op->pieces, struct piece, op_node)->stripe->stamp;
	bool same = true, cut_short = false;
	uint64_t stamps = 0;

	list_for_each(struct piece, piece, &op->pieces, op_node) {
		same &= piece->stripe->stamp == first;
		cut_short |= piece->stripe->cut_short;
		stamps = mix_bits(stamps + piece->stripe->stamp + 1);
	}
	if (cut_short && op->tries >= PATIENT_TRIES && stamps == op->stamps)
		key->lasting_stamps = stamps;
	op->stamps = stamps;
	return same || stamps == key->lasting_stamps;
}

static void pull_again(struct op *op)
{
	op->tries++;
	if (op->tries >= PLAIN_TRIES)
		op->round = 1U << min_u64(op->tries - PLAIN_TRIES, LAST_DOUBLING);
	list_for_each(struct piece, piece, &op->pieces, op_node)
		piece->state = PIECE_NEW;
	enter(op, PHASE_MAIN);
}

bool kvi_op_enter_next_phase(struct op *op)
{
	const struct kvl_key *key = op->args.key;
	bool is_sync = key->spec.mode == KVL_MODE_SYNC;

	if (op->phase == PHASE_TICKET && is_sync && !worker_is_member(key->worker))
		enter(op, PHASE_FENCE);
	else if (op->phase == PHASE_TICKET || op->phase == PHASE_FENCE)
		enter_write(op);
	else if (op->phase == PHASE_DECIDE)
		enter(op, PHASE_MAIN);
	else if (is_sync && op_is_pull(op->args.kind) && is_shared_out(key) &&
		 !has_read_one_version(op))
		pull_again(op);
	return op->open > 0;
}
