#include "server/intake.h"

static int check_meaning(const struct membership *membership, const struct spec *spec,
			 const struct request *request)
{
	const struct request_record *record = &request->record;
	bool is_round = spec_is_round(spec, record->kind);

	if (is_round && !membership->is_member[request->rank])
		return kvi_fail(-EPROTO, "it is no member");
	if (record->kind == KVL_OP_BROADCAST &&
	    (!is_round || (uint32_t)record->root >= membership->workers ||
	     (record->src_access != ACCESS_NONE) != ((uint32_t)record->root == request->rank)))
		return kvi_fail(-EPROTO, "its broadcast makes no sense");
	if (record->flags & REQUEST_ORDERING && is_round)
		return kvi_fail(-EPROTO, "it mistakes a round for a write with a ticket");
	if (record->flags & REQUEST_IN_PLACE && !request->peer->maps)
		return kvi_fail(-EPROTO, "its rows can't be in place on this link");
	if (record->flags & KVL_OP_MASTER_COPY && !(spec->flags & KVL_KEY_MASTER_COPY))
		return kvi_fail(-EPROTO, "the key has no master copy");
	return 0;
}

/* What a worker has parked here is bounded: inline bytes by credit, and the rest by a few a key. */
static inline int check_room(const struct ordering *ordering, struct request *request,
			     size_t payload_bytes)
{
	const struct peer *peer = request->peer;
	const struct request_sizes *sizes = &request->body.sizes;

	if (!request_is_inline(&request->record))
		return peer->bulk_requests < (ordering->stripe_count + 1) * MAX_BUFFERED
			       ? 0
			       : kvi_fail(-EPROTO, "it has more requests open than its keys allow");
	if (sizes->held > peer->endpoint.link->inline_max ||
	    request->record.kind == OP_RECV_SEGMENT ||
	    peer->inline_used + inline_charge(sizes->held) > peer->peers->inline_credit)
		return kvi_fail(-EPROTO, "it is beyond its inline credit");
	if (request->record.src_access == ACCESS_INLINE && payload_bytes != sizes->src)
		return kvi_fail(-EPROTO, "it has %zu bytes for %" PRIu64, payload_bytes,
				sizes->src);
	request->charge = inline_charge(sizes->held);
	return 0;
}

static int check_segment(const struct ordering *ordering, struct request *request,
			 size_t payload_bytes)
{
	uint64_t bytes = request->record.bytes;

	if (request->peer->peers->control->options->store && request->rank != STORE_FOUNDER)
		return kvi_fail(-EPROTO, "a store takes no messages from its clients");
	if (bytes - 1 >= MAX_VALUE_BYTES)
		return kvi_fail(-EPROTO, "a segment has an impossible length");
	request->body.sizes = (struct request_sizes){bytes, bytes, bytes};
	request->body.buffered = true;
	return check_room(ordering, request, payload_bytes);
}

static int check_op(const struct ordering *ordering, struct request *request, size_t payload_bytes)
{
	request->stripe = find_stripe(ordering, request->record.key);
	if (!request->stripe)
		return kvi_fail(-EPROTO, "this lane has no key number %u", request->record.key);

	const struct store *store = request->stripe->store;

	if (check_meaning(&ordering->membership, &store->spec, request) ||
	    store->ops->check(store, &request->body) ||
	    check_room(ordering, request, payload_bytes))
		return kvi_fail(-EPROTO, "a %s of key \"%s\" is wrong: %s",
				kvi_op_name(request->record.kind), store->spec.name, kvl_error());
	return 0;
}

int kvi_intake_check(const struct ordering *ordering, struct peer *peer,
		     const struct record *record, struct request *request)
{
	/* A literal would be built on the stack and copied, with a stall on each mixed word. */
	memset(request, 0, offsetof(struct request, record));
	request->rank = peer->rank;
	request->observer = peer->observer;
	request->peer = peer;
	request->record = record->request;
	request->body.record = &request->record;
	request->body.rank = peer->rank;
	if (record->type != RECORD_REQUEST)
		return kvi_fail(-EPROTO, "a worker sent a lane's record");
	return is_segment(&request->record)
		       ? check_segment(ordering, request, record->payload_bytes)
		       : check_op(ordering, request, record->payload_bytes);
}

static uint64_t rows_spanned(const uint32_t *places, size_t count)
{
	uint32_t greatest = 0;

	for (size_t i = 0; i < count; i++)
		greatest = places[i] > greatest ? places[i] : greatest;
	return greatest + UINT64_C(1);
}

/* The places are in the lane's own memory by now, so the worker can't change them. */
static int map_rows(struct request *request)
{
	const struct request_record *record = &request->record;
	const struct spec *spec = &request->stripe->store->spec;
	struct store_request *body = &request->body;
	struct peer *peer = request->peer;
	uint64_t bytes = record->bytes * spec_bytes(spec);

	if (record->dst_address % dtype_size(spec->dtype))
		return kvi_fail(-EPROTO, "its rows are not aligned");
	body->places = (const uint32_t *)(body->input + record->bytes * sizeof(uint64_t));
	body->result = kvi_link_map(peer->endpoint.link,
				    (struct remote_buffer){record->dst_address, record->dst_key}, 0,
				    rows_spanned(body->places, record->bytes) * spec_bytes(spec));
	if (!body->result)
		return kvi_fail(-EPROTO, "its rows are not in memory that it has shared");
	request->held = kvi_link_hold(peer->endpoint.link, record->dst_key);
	count_rows_in_place(&peer->counters, op_has_result(record->kind) ? bytes : 0,
			    record->flags & REQUEST_VALUES ? bytes : 0);
	return 0;
}

int kvi_intake_check_input(struct request *request)
{
	if (request->record.flags & REQUEST_IN_PLACE && request->record.bytes)
		return map_rows(request);
	if ((request->record.kind == OP_SET_UPDATER || request->record.kind == OP_RESERVE_STATE) &&
	    kvi_updater_check((const struct updater *)request->body.input,
			      request->stripe->store->spec.dtype,
			      request->stripe->store->spec.flags & KVL_KEY_TABLE))
		return -EPROTO;
	return 0;
}
