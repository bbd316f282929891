#include "collective/arguments.h"

#include "base/dtype.h"

/* So that no size of a group's blocks, or of their partial sums, overflows. */
#define MAX_OP_BYTES (UINT64_C(1) << 46)

int kvi_check_members(const struct control_client *control, const int *workers, size_t count,
		      unsigned *rank)
{
	int most = (int)control->assign.max_workers;
	struct rank_set seen = {0};

	for (size_t i = 0; i < count; i++) {
		if (workers[i] < 0 || workers[i] >= most)
			return kvi_fail(-EINVAL, "it lists worker %d, but the workers are 0 to %d",
					workers[i], most - 1);
		if (rank_set_has(&seen, (unsigned)workers[i]))
			return kvi_fail(-EINVAL, "it lists worker %d twice", workers[i]);
		rank_set_add(&seen, (unsigned)workers[i]);
		if (workers[i] == control->assign.worker)
			*rank = (unsigned)i;
	}
	if (!rank_set_has(&seen, (unsigned)control->assign.worker))
		return kvi_fail(-EINVAL, "it doesn't list %s, and only its members open a group",
				control->logger->name);
	return 0;
}

static int hold(const struct group_op *op, const void *start, uint64_t bytes, const char *name,
		unsigned **users)
{
	const struct collectives *collectives = op->group->collectives;

	if (!bytes)
		return 0;
	if (!start)
		return kvi_fail(-EINVAL, "%s is NULL", name);
	return collectives->hold(collectives->owner, start, bytes, users);
}

static bool overlap(const void *a, uint64_t a_bytes, const void *b, uint64_t b_bytes)
{
	return a_bytes && b_bytes && (uintptr_t)a < (uintptr_t)b + b_bytes &&
	       (uintptr_t)b < (uintptr_t)a + a_bytes;
}

static int check_rank(const kvl_group *group, int rank, const char *name)
{
	if (rank >= 0 && (unsigned)rank < group->size)
		return 0;
	return kvi_fail(-EINVAL, "%s is %d, but the group's ranks are 0 to %u", name, rank,
			group->size - 1);
}

static int read_type(struct call *call, const struct kvl_op *args)
{
	uint32_t dtype = args->dtype ? args->dtype : KVL_F32;
	uint32_t reduce = args->reduce ? args->reduce : KVL_REDUCE_SUM;

	if (!dtype_valid(dtype))
		return kvi_fail(-EINVAL, "dtype is %#x, but must be one of enum kvl_dtype", dtype);
	if (args->bytes & (dtype_size(dtype) - 1))
		return kvi_fail(-EINVAL, "%" PRIu64 " bytes are no whole number of %s", args->bytes,
				dtype_name(dtype));
	call->dtype = (uint8_t)dtype;
	if (!call_reduces(call->kind))
		return 0;
	if (!reduce_valid(reduce))
		return kvi_fail(-EINVAL, "reduce is %#x, but must be one of enum kvl_reduce",
				reduce);
	if (reduce >= KVL_REDUCE_AND && dtype_is_float(dtype))
		return kvi_fail(-EINVAL, "a %s needs integers, and these are %s",
				kvi_reduce_name(reduce), dtype_name(dtype));
	call->reduce = (uint8_t)reduce;
	return 0;
}

/* An all-reduce, a reduce-scatter or an all-gather. */
static int read_blocks(struct group_op *op)
{
	const kvl_group *group = op->group;
	uint64_t bytes = op->call.bytes, own = group->rank * bytes;
	bool scatters = op->call.kind == KVL_OP_REDUCE_SCATTER;
	bool gathers = op->call.kind == KVL_OP_ALLGATHER;
	uint64_t src_bytes = scatters ? group->size * bytes : bytes;
	uint64_t dst_bytes = gathers ? group->size * bytes : bytes;
	int status = hold(op, op->src, src_bytes, "src", &op->users[0]);

	if (!status)
		status = hold(op, op->dst, dst_bytes, "dst", &op->users[1]);
	if (status || !overlap(op->src, src_bytes, op->dst, dst_bytes) ||
	    op->src + (scatters ? own : 0) == op->dst + (gathers ? own : 0))
		return status;
	if (scatters || gathers)
		return kvi_fail(-EINVAL,
				"src and dst overlap; they must be apart, or %s must be this "
				"member's block of %s",
				scatters ? "dst" : "src", scatters ? "src" : "dst");
	return kvi_fail(-EINVAL, "src and dst overlap in part; they may be equal, or apart");
}

/* The sender adds this to its checksum, and the receiver subtracts it. */
static uint64_t pair_hash(unsigned from, unsigned to, uint64_t bytes)
{
	return mix_bits(bytes + ((uint64_t)from * MAX_WORKERS + to + 1) * 0x9e3779b97f4a7c15);
}

struct extent {
	uintptr_t start, end;
	bool is_written;
};

static int compare_extents(const void *a, const void *b)
{
	uintptr_t left = ((const struct extent *)a)->start,
		  right = ((const struct extent *)b)->start;

	return (left > right) - (left < right);
}

static int check_exchanges_apart(const struct group_op *op)
{
	const kvl_group *group = op->group;
	size_t room = 2 * sizeof(struct extent) * group->size, count = 0;
	struct extent *extents = kvi_buffer_cache_take(&group->collectives->buffers, room);
	uintptr_t used_until = 0, written_until = 0;
	bool apart = true;

	if (!extents)
		return kvi_fail_memory("an all-to-all");
	for (unsigned rank = 0; rank < group->size; rank++) {
		const struct exchange *pair = &op->exchanges[rank];
		uintptr_t send = (uintptr_t)pair->send.data,
			  receive = (uintptr_t)pair->receive.data;

		if (pair->send.bytes)
			extents[count++] = (struct extent){send, send + pair->send.bytes, false};
		if (pair->receive.bytes && (rank != group->rank || receive != send))
			extents[count++] =
				(struct extent){receive, receive + pair->receive.bytes, true};
	}
	qsort(extents, count, sizeof(*extents), compare_extents);
	for (const struct extent *at = extents; at < extents + count; at++) {
		apart &= at->start >= (at->is_written ? used_until : written_until);
		used_until = max_u64(used_until, at->end);
		written_until = at->is_written ? at->end : written_until;
	}
	kvi_buffer_cache_give(&group->collectives->buffers, extents, room);
	return apart ? 0 : kvi_fail(-EINVAL, "one of the receives overlaps another, or a send");
}

static int read_exchanges(struct group_op *op, const struct kvl_part *sends,
			  const struct kvl_room *receives)
{
	const kvl_group *group = op->group;
	int status = 0;

	if (!sends || !receives)
		return kvi_fail(-EINVAL, "%s is NULL", sends ? "receives" : "sends");
	if (sends[group->rank].bytes != receives[group->rank].bytes)
		return kvi_fail(-EINVAL, "this member sends itself %zu bytes, but expects %zu",
				sends[group->rank].bytes, receives[group->rank].bytes);
	op->exchanges = kvi_buffer_cache_take(&group->collectives->buffers,
					      group->size * sizeof(*op->exchanges));
	if (!op->exchanges)
		return kvi_fail_memory("an all-to-all");
	for (unsigned rank = 0; rank < group->size; rank++)
		op->exchanges[rank] = (struct exchange){sends[rank], receives[rank], {NULL, NULL}};
	for (unsigned rank = 0; !status && rank < group->size; rank++) {
		struct exchange *pair = &op->exchanges[rank];

		op->call.checksum += pair_hash(group->rank, rank, pair->send.bytes) -
				     pair_hash(rank, group->rank, pair->receive.bytes);
		if (max_u64(pair->send.bytes, pair->receive.bytes) > MAX_OP_BYTES)
			status = kvi_fail(-EINVAL, "it has more than 64 TiB");
		if (!status)
			status = hold(op, pair->send.data, pair->send.bytes, "the send's data",
				      &pair->users[0]);
		if (!status)
			status = hold(op, pair->receive.data, pair->receive.bytes,
				      "the receive's data", &pair->users[1]);
		if (status)
			kvi_error_set("the entry for rank %u: %s", rank, kvl_error());
	}
	return status ? status : check_exchanges_apart(op);
}

static int read_message(struct group_op *op, const struct kvl_op *args)
{
	bool sends = args->kind == KVL_OP_GROUP_SEND;
	int status = !sends && args->peer == KVL_ANY_MEMBER
			     ? 0
			     : check_rank(op->group, args->peer, sends ? "to" : "from");

	op->peer = args->peer;
	op->received = args->received;
	return status ? status
		      : hold(op, sends ? op->src : op->dst, args->bytes, sends ? "src" : "dst",
			     &op->users[0]);
}

int kvi_group_op_read(struct group_op *op, const struct kvl_op *args)
{
	op->call = (struct call){.kind = (uint8_t)args->kind, .tag = args->tag};
	op->src = args->src;
	op->dst = args->dst;
	op->is_untimed = args->flags & KVL_OP_UNTIMED;
	if (args->flags & ~(uint64_t)KVL_OP_UNTIMED)
		return kvi_fail(-EINVAL, "flags is %#" PRIx64 ", but must be 0 or KVL_OP_UNTIMED",
				args->flags);
	if (args->kind == KVL_OP_GROUP_BARRIER)
		return 0;
	if (args->kind == KVL_OP_ALLTOALL)
		return read_exchanges(op, args->src, args->dst);
	if (args->bytes > MAX_OP_BYTES)
		return kvi_fail(-EINVAL, "it has more than 64 TiB");
	op->call.bytes = args->bytes;
	if (!call_has_type(args->kind))
		return read_message(op, args);

	int status = read_type(&op->call, args);

	if (status || args->kind != KVL_OP_GROUP_BROADCAST)
		return status ? status : read_blocks(op);
	op->call.root = (uint32_t)args->root;
	op->src = op->dst;
	status = check_rank(op->group, args->root, "the root");
	return status ? status : hold(op, op->dst, args->bytes, "the buffer", &op->users[0]);
}
