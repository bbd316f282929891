#include "wire/collective.h"

#include "base/dtype.h"
#include "base/error.h"
#include "wire/kind.h"

const uint16_t kvi_peer_body_bytes[PEER_RECORD_TYPES] = {
	[PEER_HELLO] = sizeof(struct identity),     [PEER_OPEN] = sizeof(struct peer_open),
	[PEER_CLOSE] = sizeof(struct peer_close),   [PEER_CREDIT] = sizeof(uint64_t),
	[PEER_CALL] = sizeof(struct call),          [PEER_INPUT] = sizeof(struct peer_chunk),
	[PEER_OUTPUT] = sizeof(struct peer_chunk),  [PEER_OFFER] = sizeof(struct peer_offer),
	[PEER_ACCEPT] = sizeof(struct peer_accept), [PEER_MESSAGE] = sizeof(struct peer_chunk),
};

static bool call_valid(const struct call *call)
{
	return call->kind >= KVL_OP_ALLREDUCE && call->kind <= KVL_OP_GROUP_BARRIER &&
	       (!call_has_type(call->kind) || dtype_valid(call->dtype)) &&
	       (!call_reduces(call->kind) || reduce_valid(call->reduce));
}

static bool body_valid(struct peer_record *record, size_t payload)
{
	switch (record->header.type) {
	case PEER_CALL:
		return payload <= MAX_EAGER_BYTES && call_valid(&record->call);
	case PEER_INPUT:
	case PEER_OUTPUT:
	case PEER_MESSAGE:
		return payload && payload <= MAX_CHUNK_BYTES;
	case PEER_OFFER:
		return payload <= MAX_EAGER_BYTES && record->offer.tag <= UINT32_MAX &&
		       payload == (record->offer.handle ? 0 : record->offer.bytes);
	case PEER_HELLO:
		kvi_text_sanitize(record->hello.host, sizeof(record->hello.host));
		return !payload;
	case PEER_OPEN:
		return !payload && record->open.handle &&
		       record->open.chunk_bytes >= MIN_CHUNK_BYTES &&
		       record->open.chunk_bytes % CACHE_LINE == 0 &&
		       kvi_text_is_name(record->open.name, sizeof(record->open.name));
	case PEER_CLOSE:
		return payload < REASON_MAX && record->close.status <= 0;
	default:
		return !payload;
	}
}

int kvi_peer_record_decode(const void *data, size_t bytes, struct peer_record *record,
			   struct kvl_part *payload)
{
	if (bytes < sizeof(record->header))
		return kvi_fail(-EPROTO, "a record has only %zu bytes", bytes);
	memcpy(&record->header, data, sizeof(record->header));

	uint16_t type = record->header.type;

	if (!type || type >= PEER_RECORD_TYPES || bytes < peer_record_bytes(type))
		return kvi_fail(-EPROTO, "a record has type %u and %zu bytes", type, bytes);
	memcpy(&record->open, (const char *)data + sizeof(record->header),
	       kvi_peer_body_bytes[type]);
	*payload = (struct kvl_part){(const char *)data + peer_record_bytes(type),
				     bytes - peer_record_bytes(type)};
	if (!body_valid(record, payload->bytes))
		return kvi_fail(-EPROTO, "a record of type %u has impossible fields", type);
	return 0;
}

const char *kvi_reduce_name(uint32_t reduce)
{
	static const char *const names[] = {"sum",     "mean",        "minimum",    "maximum",
					    "product", "bitwise and", "bitwise or", "bitwise xor"};

	return names[reduce - KVL_REDUCE_SUM];
}

struct phrase kvi_call_text(const struct call *call)
{
	const char *name = kvi_op_name(call->kind);
	struct phrase phrase = {""};
	char *text = phrase.text;

	kvi_text_append(text, sizeof(phrase), "%s %s", name[0] == 'a' ? "an" : "a", name);
	if (call_reduces(call->kind))
		kvi_text_append(text, sizeof(phrase), " (%s)", kvi_reduce_name(call->reduce));
	if (call_has_type(call->kind))
		kvi_text_append(text, sizeof(phrase), " of %" PRIu64 " %s",
				dtype_count(call->dtype, call->bytes), dtype_name(call->dtype));
	if (call->kind == KVL_OP_GROUP_BROADCAST)
		kvi_text_append(text, sizeof(phrase), " from rank %" PRIu64, call->root);
	if (call->tag)
		kvi_text_append(text, sizeof(phrase), " with tag %u", call->tag);
	return phrase;
}
