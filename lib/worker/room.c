#include "worker/room.h"

uint64_t kvi_room_state_tag(const struct updater *updater)
{
	uint64_t tag = kvi_updater_states(updater);

	if (!tag && updater->kind != KVL_UPDATE_CUSTOM &&
	    updater->kind != KVL_UPDATE_ROWWISE_ADAGRAD)
		return 0;
	tag = mix_bits(tag << 32 | updater->kind) ^ updater->flags;
	for (const char *letter = updater->name; *letter; letter++)
		tag = mix_bits(tag) ^ (unsigned char)*letter;
	return mix_bits(tag) | 1;
}

/* The request hands in all of the stripe's unused credit. */
static void recast(const struct op *op, struct piece *piece, uint32_t kind, uint32_t flags,
		   uint64_t amount)
{
	piece->request.kind = (uint8_t)kind;
	piece->request.flags = flags;
	piece->request.offset = piece->stripe->credit;
	piece->request.bytes = amount;
	piece->stripe->credit = 0;
	piece->sizes = request_sizes(&op->args.key->spec, kind, flags, amount);
	piece->parked_dst = piece->dst;
	piece->dst = (struct piece_buffer){0};
}

/* The ids, or the updater, are what the piece's source starts with. */
void kvi_room_ask(const struct op *op, struct piece *piece)
{
	if (!room_is_for_rows(op)) {
		recast(op, piece, OP_RESERVE_STATE, 0, 0);
		return;
	}
	recast(op, piece, OP_RESERVE_ROWS,
	       REQUEST_ROWS | (piece->stripe->has_reserved ? 0 : REQUEST_FIRST),
	       piece->range.bytes);
	piece->stripe->has_reserved = true;
}

void kvi_room_end_asking(const struct op *op, struct piece *piece)
{
	piece->sizes =
		request_sizes(&op->args.key->spec, op->args.kind, op->flags, piece->range.bytes);
	piece->dst = piece->parked_dst;
}

void kvi_room_withdraw(const struct op *op, struct piece *piece)
{
	bool vetoes = spec_is_round(&op->args.key->spec, op->args.kind);
	const char *reason = outcome_message(&op->outcome);

	recast(op, piece, vetoes ? OP_VETO : OP_WITHDRAW, 0,
	       vetoes ? strnlen(reason, REASON_MAX) : 0);
	piece->src = (struct piece_buffer){vetoes ? (char *)reason : NULL, NULL};
}

void kvi_room_claim(const struct op *op)
{
	op_for_each_piece(piece, op) {
		piece->range.offset = min_u64(piece->range.bytes, piece->stripe->credit);
		piece->stripe->credit -= piece->range.offset;
	}
}

void kvi_room_take_reply(const struct op *op, const struct piece *piece)
{
	if (op->state != OP_AWAITS_ROOM && op->state != OP_AWAITS_RESULT)
		return;
	if (room_is_for_rows(op))
		piece->stripe->credit += (uint32_t)piece->reply.number;
	else if (op->args.kind == OP_SET_UPDATER && op->state == OP_AWAITS_RESULT)
		op->args.key->state_tag = op->state_tag;
}
