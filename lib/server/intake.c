/* Checks what a worker sends, and makes a request of it. Nothing later need doubt the request. */
#include "mem/budget.h"
#include "server/lane.h"

static int check_shape(const struct spec *spec, const struct request_record *record)
{
	bool rows = record->flags & REQUEST_ROWS;

	if (record->flags & REQUEST_ORDERING && spec_is_round(spec, record->kind))
		return kvi_fail(-EPROTO, "it mistakes a round for a write with a ticket");
	if (record->flags & KVL_OP_MASTER_COPY && !(spec->flags & KVL_KEY_MASTER_COPY))
		return kvi_fail(-EPROTO, "the key has no master copy");
	if ((record->kind == OP_SCAN_ROWS || record->kind == OP_CLEAR_ROWS) && !spec_is_table(spec))
		return kvi_fail(-EPROTO, "the key is no table");
	if (record->kind == OP_SCAN_ROWS)
		return record->bytes > MAX_SCAN_ROWS ? kvi_fail(-EPROTO, "it asks for too many ids")
						     : 0;
	if (!op_has_extent(record->kind) || record->flags & REQUEST_ASKS)
		return record->offset || record->bytes ? kvi_fail(-EPROTO, "it has a range") : 0;
	if (rows != spec_is_table(spec))
		return kvi_fail(-EPROTO, "it mistakes a table for a value, or a value for a table");
	if (rows ? record->offset || record->bytes > MAX_OP_ROWS
		 : !spec_has_range(spec, (struct span){record->offset, record->bytes}))
		return kvi_fail(-EPROTO, "its range is not within the value");
	if (rows ? record->bytes && !op_is_pull(record->kind) && !(record->flags & REQUEST_VALUES)
		 : !spec_is_round(spec, record->kind) && !op_is_pull(record->kind) &&
			    !record->src_access)
		return kvi_fail(-EPROTO, "it has no value");
	return 0;
}

static int check_meaning(const struct peer *peer, const struct spec *spec,
			 const struct request_record *record)
{
	bool is_round = spec_is_round(spec, record->kind);

	if (is_round && !peer->lane->membership.is_member[peer->rank])
		return kvi_fail(-EPROTO, "it is no member");
	if (record->kind == KVL_OP_BROADCAST &&
	    (!is_round || (uint32_t)record->root >= peer->lane->membership.workers ||
	     (record->src_access != ACCESS_NONE) != ((uint32_t)record->root == peer->rank)))
		return kvi_fail(-EPROTO, "its broadcast makes no sense");
	return check_shape(spec, record);
}

/* What a worker has parked here is bounded: inline bytes by credit, and the rest by a few a key. */
static int check_room(const struct peer *peer, const struct record *record,
		      struct request_sizes sizes)
{
	const struct request_record *request = &record->request;

	if (!request_is_inline(request))
		return peer->bulk_requests < (peer->lane->stripe_count + 1) * MAX_BUFFERED
			       ? 0
			       : kvi_fail(-EPROTO, "it has more requests open than its keys allow");
	if (sizes.held > peer->link->inline_max || request->kind == OP_RECV_SEGMENT ||
	    peer->inline_used + inline_charge(sizes.held) > peer->lane->inline_credit)
		return kvi_fail(-EPROTO, "it is beyond its inline credit");
	if (request->src_access == ACCESS_INLINE && record->payload_bytes != sizes.src)
		return kvi_fail(-EPROTO, "it has %zu bytes for %" PRIu64, record->payload_bytes,
				sizes.src);
	return 0;
}

static bool give_memory(struct lane *lane, struct request *request)
{
	const struct request_sizes *sizes = &request->sizes;
	bool parcel = is_parcel(&request->record);

	if (request->record.kind == OP_RECV_SEGMENT || !(parcel || request->charge))
		return true;
	/* A segment is passed on as it is, to be freed. */
	request->payload = request->record.kind == OP_SEND_SEGMENT
				   ? kvi_memory_allocate(sizes->held)
				   : kvi_buffer_cache_take(&lane->payloads, sizes->held);
	if (!request->payload && request->record.kind == OP_SEND_SEGMENT && !request->charge) {
		request->record.src_access = ACCESS_NONE; /* it is skipped, which fails its send */
		return true;
	}
	if (!request->payload)
		return false;
	request->input = request->payload;
	request->result = request->payload + (sizes->held - sizes->dst);
	return true;
}

/*
 * A value's inline input is folded from the link's own buffer if the request can be answered at
 * once, as when it completes a round of inline ones. Otherwise it is copied.
 */
static void admit_with_borrowed_input(struct lane *lane, struct request *request,
				      const struct record *record)
{
	request->input = (char *)record->payload;
	lane->borrower = request;
	kvi_stripe_admit(lane, request);
	if (lane->borrower)
		request->input = memcpy(request->payload, record->payload, record->payload_bytes);
	lane->borrower = NULL;
}

static void admit_request(struct lane *lane, struct request *request, const struct record *record)
{
	struct peer *peer = request->peer;

	if (request_is_inline(&record->request))
		request->charge = inline_charge(request->sizes.held);
	if (!give_memory(lane, request)) {
		kvi_lane_exhausted(lane);
		return;
	}
	peer->inline_used += request->charge;
	peer->bulk_requests += !request->charge;
	peer->requests++;
	if (request->stripe)
		request->stripe->requests++;
	if (is_parcel(&request->record)) {
		if (record->payload_bytes)
			memcpy(request->input, record->payload, record->payload_bytes);
		kvi_parcel_admit(lane, request);
	} else if (record->payload_bytes) {
		admit_with_borrowed_input(lane, request, record);
	} else {
		kvi_stripe_admit(lane, request);
	}
}

static int check_segment(struct request *request, const struct record *record)
{
	uint64_t bytes = record->request.bytes;

	if (bytes - 1 >= MAX_VALUE_BYTES)
		return kvi_fail(-EPROTO, "a segment has an impossible length");
	request->sizes = (struct request_sizes){bytes, bytes, bytes};
	return check_room(request->peer, record, request->sizes);
}

static void measure(struct request *request, const struct tensor *tensor)
{
	const struct request_record *asked = &request->record;
	const struct span range = {asked->offset, asked->bytes};
	bool has_range = op_has_extent(asked->kind) && !(asked->flags & REQUEST_ROWS);
	struct span part = has_range ? span_clip(range, tensor->span) : range;

	if (!is_parcel(asked)) {
		request->seat.range = range;
		request->part = part;
	}
	request->sizes = request_sizes(&tensor->spec, asked->kind, asked->flags, part.bytes);
}

/* Finds the request's stripe, and its part of that. */
static int check_op(const struct lane *lane, struct request *request, const struct record *record)
{
	const struct request_record *asked = &record->request;

	request->stripe = asked->key < lane->stripe_capacity ? lane->stripes[asked->key] : NULL;
	if (!request->stripe)
		return kvi_fail(-EPROTO, "this lane has no key number %u", asked->key);

	const struct tensor *tensor = &request->stripe->tensor;
	int status = check_meaning(request->peer, &tensor->spec, asked);

	if (!status && !(asked->flags & REQUEST_ASKS))
		measure(request, tensor);
	if (!status)
		status = check_room(request->peer, record, request->sizes);
	if (status)
		return kvi_fail(status, "a %s of key \"%s\" is wrong: %s", kvi_op_name(asked->kind),
				tensor->spec.name, kvl_error());
	return 0;
}

static int take_request(struct peer *peer, const struct record *record)
{
	const struct request_record *asked = &record->request;
	struct lane *lane = peer->lane;
	struct request *request = slab_take(&lane->requests);

	if (!request) {
		kvi_lane_exhausted(lane);
		return 0;
	}
	/* A literal would be built on the stack and copied, with a stall on each mixed word. */
	memset(request, 0, sizeof(*request));
	request->seat.rank = peer->rank;
	request->seat.number = asked->round;
	request->seat.root = asked->kind == KVL_OP_BROADCAST ? asked->root : -1;
	request->peer = peer;
	request->record = *asked;
	request->has_source = asked->src_access != ACCESS_NONE;

	int status = asked->kind == OP_SEND_SEGMENT || asked->kind == OP_RECV_SEGMENT
			     ? check_segment(request, record)
			     : check_op(lane, request, record);

	if (status)
		slab_give(&lane->requests, request);
	else
		admit_request(lane, request, record);
	return status;
}

static int take_record(struct peer *peer, const struct record *record)
{
	if (record->type != RECORD_REQUEST)
		return kvi_fail(-EPROTO, "a worker sent a lane's record");
	peer->expected = false;
	return peer->lane->exhausted ? 0 : take_request(peer, record);
}

void kvi_intake_record(struct link *link, const void *data, size_t bytes)
{
	struct record record;
	int status = kvi_record_decode(data, bytes, &record);

	if (!status)
		status = take_record(link->owner, &record);
	if (status)
		kvi_link_fail(link, status, "it broke the protocol: %s", kvl_error());
}
