#include "wire/record.h"

#include <stdatomic.h>

#include "base/error.h"

const char *kvi_op_name(uint32_t kind)
{
	static const char *const names[] = {"push", "pull", "pushpull", "set", "broadcast", "set"};
	static const char *const own[] = {"change of updater",
					  "message",
					  "message",
					  "pull of state",
					  "set of state",
					  "read of the step count",
					  "set of the step count",
					  "scan",
					  "scan of changes",
					  "scan of deletions",
					  "clearing",
					  "deletion",
					  "count",
					  "read of the step",
					  "reservation",
					  "reservation",
					  "withdrawal",
					  "veto"};
	static const char *const on_groups[] = {"all-reduce", "reduce-scatter", "all-gather",
						"broadcast",  "all-to-all",     "barrier",
						"send",       "receive"};
	static const char *const on_objects[] = {"put",     "get",  "stat",    "wait", "deletion",
						 "opening", "read", "closing", "list", "count"};

	if (op_is_on_object(kind))
		return on_objects[kind - KVL_OP_PUT];
	if (op_is_on_group(kind))
		return on_groups[kind - KVL_OP_ALLREDUCE];
	return kind >= OP_SET_UPDATER ? own[kind - OP_SET_UPDATER] : names[kind - KVL_OP_PUSH];
}

static bool flags_suit_kind(const struct request_record *request)
{
	uint32_t flags = request->flags & ~(REQUEST_MARKS_SOURCE | REQUEST_WANTS_MARKS);
	uint32_t state = flags & STATE_FLAGS;
	uint32_t step = flags & (REQUEST_ASKS | REQUEST_FENCED);

	if (request->kind == OP_RESERVE_ROWS)
		flags &= ~REQUEST_FIRST;
	if (flags & ~(REQUEST_ROWS | REQUEST_VALUES | REQUEST_IN_PLACE | REQUEST_ORDERING |
		      STATE_FLAGS) ||
	    state & (state - 1) || step & (step - 1) || !state == op_is_on_state(request->kind))
		return false;
	if (flags & REQUEST_ROWS
		    ? request->kind > KVL_OP_SET && !state && !op_has_only_ids(request->kind)
		    : flags & REQUEST_VALUES ||
			      (flags & KVL_OP_ROW_STATE && !(flags & REQUEST_ASKS)))
		return false;
	if (flags & REQUEST_VALUES && op_has_only_ids(request->kind))
		return false;
	if (flags & REQUEST_IN_PLACE && (!(flags & REQUEST_ROWS) || request->kind > KVL_OP_SET))
		return false;
	if (!(flags & REQUEST_ORDERING))
		return true;
	if (flags & (REQUEST_ASKS_VALUE | REQUEST_ASKS_TICKET))
		return op_writes(request->kind) &&
		       !(flags & (REQUEST_HAS_TICKET | REQUEST_EXCLUSIVE));
	return op_writes(request->kind) && flags & REQUEST_HAS_TICKET;
}

static bool buffers_suit_kind(const struct request_record *request)
{
	bool src = request->src_access != ACCESS_NONE;
	bool dst = request->dst_access != ACCESS_NONE;

	if ((request->flags & REQUEST_MARKS_SOURCE && request->src_access <= ACCESS_INLINE) ||
	    (request->flags & REQUEST_WANTS_MARKS && request->dst_access <= ACCESS_INLINE))
		return false;
	if (request->flags & REQUEST_ASKS)
		return !src && !dst && request->kind >= KVL_OP_PUSH &&
		       (request->kind <= KVL_OP_SET_ONCE || request->kind >= OP_SET_UPDATER);
	if (request->flags & REQUEST_ROWS) {
		if (!src)
			return false;
		src = request->flags & REQUEST_VALUES;
	}
	if (request->flags & REQUEST_IN_PLACE) {
		if (request->dst_access != ACCESS_DIRECT)
			return false;
		dst = op_has_result(request->kind);
	}
	switch (request->kind) {
	case KVL_OP_PUSH:
		return !dst;
	case KVL_OP_PULL:
	case OP_RECV_SEGMENT:
	case OP_PULL_STATE:
	case OP_GET_STEPS:
	case OP_SCAN_ROWS:
	case OP_SCAN_CHANGES:
	case OP_SCAN_DELETIONS:
		return dst && !src;
	case KVL_OP_PUSHPULL:
		return dst;
	case KVL_OP_SET:
	case KVL_OP_SET_ONCE:
	case OP_SET_UPDATER:
	case OP_SEND_SEGMENT:
	case OP_SET_STATE:
	case OP_SET_STEPS:
	case OP_RESERVE_STATE:
	case OP_VETO:
		return src && !dst;
	case OP_CLEAR_ROWS:
	case OP_DELETE_ROWS:
	case OP_COUNT_ROWS:
	case OP_GET_TABLE_STEP:
	case OP_RESERVE_ROWS:
	case OP_WITHDRAW:
		return !src && !dst;
	case KVL_OP_BROADCAST:
		return src || dst;
	default:
		return false;
	}
}

/* Most requests: a push or a pull, or both, of buffers that aren't inline. */
static bool is_plain(const struct record *record)
{
	const struct request_record *request = &record->request;
	bool src = request->src_access == ACCESS_STREAMED || request->src_access == ACCESS_DIRECT;
	bool dst = request->dst_access == ACCESS_STREAMED || request->dst_access == ACCESS_DIRECT;

	if (request->flags || record->payload_bytes)
		return false;
	if (request->kind == KVL_OP_PUSHPULL)
		return src && dst;
	if (request->kind == KVL_OP_PUSH)
		return src && request->dst_access == ACCESS_NONE;
	return request->kind == KVL_OP_PULL && dst && request->src_access == ACCESS_NONE;
}

static NOINLINE int check_request(const struct record *record)
{
	const struct request_record *request = &record->request;

	if (!flags_suit_kind(request))
		return kvi_fail(-EPROTO, "a request of kind %u has the flags %#x", request->kind,
				request->flags);
	if (request->src_access > ACCESS_DIRECT || request->dst_access > ACCESS_DIRECT ||
	    !buffers_suit_kind(request))
		return kvi_fail(-EPROTO, "a request of kind %u has buffers of forms %u and %u",
				request->kind, request->src_access, request->dst_access);
	if (request_is_inline(request) &&
	    (request->src_access > ACCESS_INLINE || request->dst_access > ACCESS_INLINE))
		return kvi_fail(-EPROTO, "a request is only half inline");
	if (record->payload_bytes && request->src_access != ACCESS_INLINE)
		return kvi_fail(-EPROTO, "a request that isn't inline has a payload");
	return 0;
}

/* With a constant size, the copy is a few moves. */
static inline bool copy_record(struct record *record, uint8_t type, size_t size, const void *data,
			       size_t bytes)
{
	if (size > bytes)
		return false;
	memcpy(record, data, size);
	atomic_signal_fence(memory_order_seq_cst); /* the checks must read the copy, not the ring */
	record->payload = (const char *)data + size;
	record->payload_bytes = bytes - size;
	return record->type == type; /* a ring is the peer's to write, so two reads may differ */
}

static COLD int refuse_record(uint8_t type, size_t bytes)
{
	return kvi_fail(-EPROTO, "a record has type %u and %zu bytes", type, bytes);
}

int kvi_record_decode(const void *data, size_t bytes, struct record *record)
{
	uint8_t type = bytes ? *(const volatile uint8_t *)data : 0;

	if (type == RECORD_REQUEST &&
	    copy_record(record, type, sizeof(record->request), data, bytes))
		return is_plain(record) ? 0 : check_request(record);
	if (type == RECORD_REPLY && copy_record(record, type, sizeof(record->reply), data, bytes))
		return 0;
	if (type == RECORD_SEGMENT &&
	    copy_record(record, type, sizeof(record->segment), data, bytes))
		return 0;
	if (type == RECORD_MARK && bytes == sizeof(record->mark) &&
	    copy_record(record, type, sizeof(record->mark), data, bytes))
		return 0;
	if (type == RECORD_OBJECT_REQUEST &&
	    copy_record(record, type, sizeof(record->object_request), data, bytes))
		return kvi_object_request_check(&record->object_request, record->payload_bytes);
	if (type == RECORD_OBJECT_REPLY &&
	    copy_record(record, type, sizeof(record->object_reply), data, bytes))
		return 0;
	return refuse_record(type, bytes);
}
