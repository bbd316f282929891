#include "worker/phase.h"

#include "worker/room.h"

/* Plain tries nearly always succeed. After the patient ones the lanes have waited over a second. */
enum { PLAIN_TRIES = 2, PATIENT_TRIES = 8, LAST_DOUBLING = 15 };

static bool only_asks(const struct op *op)
{
	return op->state < OP_AWAITS_DECISION;
}

static uint32_t question_flags(const struct op *op)
{
	uint32_t flags = op->flags & ~(REQUEST_ROWS | REQUEST_VALUES | REQUEST_IN_PLACE);

	if (op->state == OP_AWAITS_FENCES)
		return flags | REQUEST_ASKS_FENCE;
	return flags | (op->state == OP_AWAITS_TICKET ? REQUEST_ASKS_TICKET : REQUEST_ASKS_VALUE);
}

static void describe(const struct op *op, struct piece *piece)
{
	const struct kvl_op *args = &op->args;
	struct request_record *request = &piece->request;
	bool has_won = args->kind == KVL_OP_SET_ONCE && op->contributors;

	request->kind = (uint8_t)(has_won ? KVL_OP_SET : args->kind);
	request->key = args->key->id;
	request->offset = piece->range.offset;
	request->bytes = piece->range.bytes;
	request->round = op->round;
	request->root = args->root;
	request->priority = args->priority;
	request->flags = op->flags;
	request->epoch = op->ticket.epoch;
	request->after = op->ticket.after;
	if (op->flags & REQUEST_FENCED)
		request->admissions = op->admissions;
	else if (op->flags & REQUEST_HAS_TICKET)
		request->exclusives = op->ticket.exclusives;
	if (op->since)
		request->since = op->since;
	if (op->state == OP_AWAITS_ROOM) {
		kvi_room_ask(op, piece);
	} else if (op->state == OP_AWAITS_WITHDRAWAL) {
		kvi_room_withdraw(op, piece);
	} else if (only_asks(op)) {
		request->offset = request->bytes = 0;
		request->flags = question_flags(op);
	}
}

static void start_piece(const struct op *op, struct piece *piece)
{
	const struct key_stripe *stripe = piece->stripe;

	describe(op, piece);
	if (op->args.kind == KVL_OP_PULL && stripe->last_reply.version && !op->tries &&
	    !(op->flags & REQUEST_ROWS))
		kvi_piece_read(piece, &stripe->last_reply,
			       span_clip(piece->range, stripe->span).offset - stripe->span.offset);
	else
		kvi_piece_send(piece);
}

static void enter(struct op *op, enum op_state state)
{
	op->state = state;
	op_for_each_piece(piece, op) {
		if (piece->state == PIECE_DONE ||
		    (state == OP_AWAITS_ROOM && !room_piece_must_ask(op, piece)))
			continue;
		op->unanswered++;
		start_piece(op, piece);
		if (state == OP_AWAITS_TICKET || state == OP_AWAITS_DECISION)
			break;
	}
}

static enum op_state first_with_data(const struct op *op)
{
	return op->args.kind == KVL_OP_SET_ONCE ? OP_AWAITS_DECISION : OP_AWAITS_RESULT;
}

void kvi_phase_ask_for_value(struct op *op)
{
	enter(op, OP_AWAITS_FIRST_VALUE);
}

static void enter_with_room(struct op *op)
{
	if (room_is_for_rows(op))
		kvi_room_claim(op);
	enter(op, phase_needs_ticket(op) ? OP_AWAITS_TICKET : first_with_data(op));
}

void kvi_phase_enter_first(struct op *op)
{
	if (room_must_ask(op))
		enter(op, OP_AWAITS_ROOM);
	else
		enter_with_room(op);
}

void kvi_phase_enter_after_room(struct op *op)
{
	if (op->outcome.status)
		enter(op, OP_AWAITS_WITHDRAWAL);
	else
		enter_with_room(op);
}

static bool fence_is_further(const struct op *op, const struct reply_record *reply)
{
	if (!(op->flags & REQUEST_FENCED))
		return true;
	return op->admissions == reply->admissions
		       ? serial_before(op->round, reply->position)
		       : serial_before(op->admissions, reply->admissions);
}

static void take_reply(struct op *op, const struct reply_record *reply)
{
	if (op->state == OP_AWAITS_TICKET) {
		op->ticket = reply_ticket(reply);
		op->flags |= REQUEST_HAS_TICKET | (op->ticket.exclusive ? REQUEST_EXCLUSIVE : 0);
	} else if (op->state == OP_AWAITS_FENCES) {
		if (fence_is_further(op, reply)) {
			op->round = reply->position;
			op->admissions = reply->admissions;
		}
		op->flags |= REQUEST_FENCED;
	} else if (op->state == OP_AWAITS_DECISION || op->args.kind != KVL_OP_SET_ONCE) {
		op->contributors = max_u64(op->contributors, reply->contributors);
	}
}

COLD static void take_failure(struct op *op, struct piece *piece)
{
	outcome_record(&op->outcome, piece->outcome.status, outcome_message(&piece->outcome));
	outcome_clear(&piece->outcome);
}

/* A veto fails a round on every stripe, unless its worker is lost before all have it. */
COLD static void check_refused_whole(struct op *op)
{
	op_for_each_piece(piece, op) {
		if (piece->reply.status)
			continue;
		kvi_error_set("key \"%s\": a worker was lost while it refused round %u for want of "
			      "memory, and only some of the servers have applied that round",
			      op->args.key->spec.name, op->round + 1);
		outcome_clear(&op->outcome);
		outcome_record(&op->outcome, -ENOTCONN, kvl_error());
		return;
	}
}

bool kvi_phase_take_answer(struct op *op, struct piece *piece)
{
	piece->state = only_asks(op) ? PIECE_IDLE : PIECE_DONE;
	if (op->state == OP_AWAITS_ROOM)
		kvi_room_end_asking(op, piece);
	if (piece->outcome.status) {
		take_failure(op, piece);
	} else {
		piece->stripe->last_reply = piece->reply;
		take_reply(op, &piece->reply);
		if (op->flags & REQUEST_ROWS || op->args.kind == OP_SET_UPDATER)
			kvi_room_take_reply(op, piece);
	}
	if (--op->unanswered)
		return false;
	if (op->outcome.status == -ENOMEM && op->state == OP_AWAITS_RESULT &&
	    spec_is_round(&op->args.key->spec, op->args.kind))
		check_refused_whole(op);
	return true;
}

/*
 * A writer that was lost may have reached only some stripes, which then differ until the next
 * write. That can't be told from a write under way, except by waiting.
 */
static bool has_read_one_version(struct op *op)
{
	struct kvl_key *key = op->args.key;
	bool same = true, cut_short = false;
	uint64_t stamps = 0;

	op_for_each_piece(piece, op) {
		same &= piece->reply.position == op->pieces->reply.position;
		cut_short |= (piece->reply.flags & REPLY_CUT_SHORT) != 0;
		stamps = mix_bits(stamps + piece->reply.position + 1);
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
	op_for_each_piece(piece, op)
		piece->state = PIECE_IDLE;
	enter(op, OP_AWAITS_RESULT);
}

bool kvi_phase_enter_next(struct op *op, bool is_member)
{
	bool is_sync = op->args.key->spec.mode == KVL_MODE_SYNC;

	if (op->state == OP_AWAITS_RESULT) {
		if (!has_read_one_version(op))
			pull_again(op);
	} else if (op->state == OP_AWAITS_DECISION) {
		enter(op, OP_AWAITS_RESULT);
	} else if (op->state == OP_AWAITS_TICKET && is_sync && !is_member) {
		enter(op, OP_AWAITS_FENCES);
	} else {
		enter(op, first_with_data(op));
	}
	return op->unanswered > 0;
}
