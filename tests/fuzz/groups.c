/*
 * An input is a script for four workers: their calls on groups, the order in which their records
 * arrive, deaths, and changes to the records. Whatever happens, each op ends once and stays within
 * its buffers. If no record was changed, results are right and calls that all have made end.
 */
#include "base/dtype.h"
#include "network.h"

enum { GROUPS = 2, MOST_COMMANDS = 200, BUDGET_BYTES = 160 << 10 };
enum command { OPEN, CALL, MESSAGE, DELIVER, MOVE, SETTLE, CLOSE, ABORT, TAMPER, KILL, COMMANDS };

static const struct list_of_members {
	const char *name;
	int ranks[WORKERS];
	unsigned size;
} lists[GROUPS] = {{"all", {0, 1, 2, 3}, 4}, {"some", {2, 0, 1}, 3}};

static struct script {
	struct bytes input;
	size_t budget;
	struct handle {
		kvl_group *group;
		unsigned openings, calls, pending_calls;
	} handles[GROUPS][WORKERS]; /* by rank in the group */
} script;

/* Its buffers have their exact sizes, and are freed as it ends, so that ASan guards them. */
struct pending {
	struct waitable waitable;
	struct handle *handle;
	struct kvl_op op;
	unsigned size;
	uint8_t *src, *dst;
};

static uint8_t input_byte(unsigned member, size_t offset)
{
	return (uint8_t)(offset + offset / 251 + 37 * member);
}

/* ---- In place of the kernels: the order shows in each element's first byte ------------------ */

static uint8_t fold(uint8_t sum, uint8_t next)
{
	return (uint8_t)(3 * sum + next);
}

size_t kvi_sum_carry_size(uint32_t dtype, bool mean)
{
	return dtype_size(dtype) * (mean ? SUM_CARRY_FACTOR : 1);
}

void kvi_sum_run_as_guest(const struct sum_kernels *kernels, const struct sum_pass *pass)
{
	size_t size = dtype_size(pass->dtype),
	       wide = kvi_sum_carry_size(pass->dtype, pass->divisor);
	uint8_t *carry = pass->carry;

	(void)kernels;
	for (size_t i = 0; i < pass->count; i++) {
		uint8_t sum = pass->resume ? carry[i * wide] : 0;

		for (unsigned input = 0; input < pass->input_count; input++)
			sum = fold(sum, ((const uint8_t *)pass->inputs[input])[i * size]);
		for (unsigned output = 0; output < pass->output_count; output++)
			((uint8_t *)pass->outputs[output])[i * size] = sum;
		if (!pass->output_count)
			carry[i * wide] = sum;
	}
}

/* ---- In place of requests ------------------------------------------------------------------- */

static uint8_t expected_byte(const struct pending *pending, size_t offset)
{
	const struct kvl_op *op = &pending->op;
	unsigned rank = op->group->rank;
	size_t own = op->kind == KVL_OP_ALLREDUCE ? 0 : rank * op->bytes;
	uint8_t sum = 0;

	if (op->kind == KVL_OP_GROUP_BROADCAST)
		return input_byte((unsigned)op->root, offset);
	if (op->kind == KVL_OP_ALLGATHER)
		return input_byte(offset / op->bytes, offset % op->bytes);
	if (op->kind == KVL_OP_ALLTOALL)
		return input_byte(offset / op->bytes, own + offset % op->bytes);
	for (unsigned member = 0; member < pending->size; member++)
		sum = fold(sum, input_byte(member, own + offset));
	return sum;
}

static size_t dst_bytes(const struct pending *pending)
{
	uint32_t kind = pending->op.kind;

	return pending->op.bytes *
	       (kind == KVL_OP_ALLGATHER || kind == KVL_OP_ALLTOALL ? pending->size : 1);
}

static void discard(struct pending *pending)
{
	pending->handle->pending_calls -= pending->op.kind <= KVL_OP_GROUP_BARRIER;
	if (pending->dst != pending->src)
		free(pending->dst);
	free(pending->src);
	free(pending);
}

int kvi_completion_add(struct completion *completion, struct waitable *target, uint64_t user)
{
	(void)user;
	completion->target = target;
	return 0;
}

void kvi_completion_finish(struct completion *completion, int status, const char *message,
			   uint32_t contributors)
{
	struct pending *pending = container_of(completion->target, struct pending, waitable);

	(void)contributors;
	require(!status || (status < 0 && message[0]));
	if (!status && !network_was_tampered_with() && pending->op.kind <= KVL_OP_ALLTOALL)
		for (size_t at = 0; at < dst_bytes(pending); at += 40)
			require(pending->dst[at] == expected_byte(pending, at));
	discard(pending);
}

/* ---- The script ----------------------------------------------------------------------------- */

static void issue(const struct list_of_members *list, struct handle *handle, struct kvl_op op)
{
	bool scatters = op.kind == KVL_OP_REDUCE_SCATTER || op.kind == KVL_OP_ALLTOALL;
	size_t src_bytes = op.bytes * (scatters ? list->size : 1);
	struct pending *pending = allocate(sizeof(*pending));
	struct kvl_part sends[WORKERS];
	struct kvl_room receives[WORKERS];
	struct list batch;

	op.group = handle->group;
	*pending = (struct pending){.handle = handle, .op = op, .size = list->size};
	op.src = pending->src = allocate(src_bytes);
	op.dst = pending->dst =
		op.kind == KVL_OP_GROUP_BROADCAST || (op.kind == KVL_OP_ALLREDUCE && op.root % 2)
			? pending->src
			: allocate(dst_bytes(pending));
	for (size_t at = 0; at < src_bytes; at += 8)
		pending->src[at] = input_byte(handle->group->rank, at);
	if (op.kind == KVL_OP_ALLTOALL) {
		for (unsigned member = 0; member < list->size; member++) {
			sends[member] =
				(struct kvl_part){pending->src + member * op.bytes, op.bytes};
			receives[member] =
				(struct kvl_room){pending->dst + member * op.bytes, op.bytes};
		}
		op.src = sends;
		op.dst = receives;
	}
	handle->calls += op.kind <= KVL_OP_GROUP_BARRIER;
	handle->pending_calls += op.kind <= KVL_OP_GROUP_BARRIER;
	list_init(&batch);
	require(!fails(kvi_collectives_prepare(handle->group->collectives, &op, &pending->waitable,
					       &batch)));
	kvi_collectives_start(handle->group->collectives, &batch, 0);
}

static struct kvl_op take_op(enum command command, unsigned size)
{
	uint8_t kind = take_byte(&script.input), variant = take_byte(&script.input);
	size_t bytes = (size_t)take_byte(&script.input) * 8 << variant / 32;

	bytes = bytes <= script.budget ? bytes : 0;
	script.budget -= bytes;
	return KVL_OP(.kind = command == CALL ? KVL_OP_ALLREDUCE + kind % 6
					      : KVL_OP_GROUP_SEND + kind % 2,
		      .bytes = bytes, .dtype = variant & 1 ? KVL_F64 : KVL_I64,
		      .reduce = variant & 2 ? KVL_REDUCE_MEAN : KVL_REDUCE_SUM,
		      .root = (int)(variant / 4 % size), .tag = variant & 1,
		      .peer = kind % 4 == 3 ? KVL_ANY_MEMBER : (int)(variant / 4 % size));
}

/* The low bits of `whom` are those members of a group that are left out. */
static void act_on_group(enum command command, uint8_t whom)
{
	unsigned index = whom / 16 % GROUPS;
	const struct list_of_members *list = &lists[index];
	const struct kvl_op op =
		command == CALL || command == MESSAGE ? take_op(command, list->size) : KVL_OP();

	for (unsigned rank = 0; rank < list->size; rank++) {
		struct handle *handle = &script.handles[index][rank];

		if (whom >> rank & 1 || (command == OPEN) != !handle->group)
			continue;
		if (command == OPEN) {
			*handle = (struct handle){.openings = handle->openings + 1};
			require(!fails(kvi_collectives_open_group(
				network_worker((unsigned)list->ranks[rank]), list->name,
				list->ranks, list->size, &handle->group)));
		} else if (command == ABORT) {
			kvi_collectives_abort_group(handle->group, "the script says so");
			require(!handle->pending_calls);
		} else if (command != CLOSE) {
			issue(list, handle, op);
		} else if (!fails(kvi_collectives_close_group(handle->group))) {
			handle->group = NULL;
		}
	}
}

static void check_liveness(const struct handle *handles, unsigned size)
{
	for (unsigned rank = 0; rank < size; rank++) {
		unsigned least = handles[rank].calls;

		for (unsigned other = 0; other < size; other++)
			least = handles[other].openings < handles[rank].openings ? 0
				: handles[other].openings > handles[rank].openings
					? least
					: min_u64(least, handles[other].calls);
		require(handles[rank].pending_calls <= handles[rank].calls - least);
	}
}

static bool move_everything_once(void)
{
	bool moved = false;

	for (unsigned pair = 0; pair < WORKERS * WORKERS; pair++)
		moved |= network_deliver(pair / WORKERS, pair % WORKERS);
	for (unsigned rank = 0; rank < WORKERS; rank++)
		moved |= network_advance(rank);
	return moved;
}

static void settle(void)
{
	while (move_everything_once())
		continue;
	for (unsigned index = 0; index < GROUPS && !network_was_tampered_with(); index++)
		check_liveness(script.handles[index], lists[index].size);
}

static void run_command(enum command command, uint8_t whom)
{
	unsigned from = whom % WORKERS, to = whom / WORKERS % WORKERS;

	if (command == DELIVER) {
		for (unsigned count = 1U << whom / 32; count--;) {
			network_advance(from);
			network_deliver(from, to);
		}
	} else if (command == MOVE) {
		for (unsigned count = 0; count <= whom % 16; count++)
			move_everything_once();
	} else if (command == SETTLE) {
		settle();
	} else if (command == TAMPER) {
		network_advance(from);
		network_tamper(from, to, &script.input);
	} else if (command == KILL) {
		network_kill(from);
	} else {
		act_on_group(command, whom);
	}
}

void fuzz_one(struct bytes input)
{
	script = (struct script){.input = input, .budget = BUDGET_BYTES};

	uint8_t layout = take_byte(&script.input);

	network_open(layout % 8, (size_t)MIN_RING_BYTES << layout / 8 % 4 * 2);
	for (int count = 0; script.input.size && count < MOST_COMMANDS; count++) {
		enum command command = take_byte(&script.input) % COMMANDS;

		run_command(command, take_byte(&script.input));
	}
	settle();
	network_close();
}

static void add_seeds_of(uint8_t kind, uint8_t scale, uint8_t layout)
{
	const uint8_t variant = 32 * scale + 4; /* in place, or from rank 1 */
	const uint8_t start[] = {layout, OPEN, 0, OPEN, 16, SETTLE, 0};
	const uint8_t work[][5] = {
		{CALL, 0, kind, variant, 130 - 20 * !scale},
		{MESSAGE, 0xe, 0, variant % 64, 90},
		{MESSAGE, 0xd, 3, variant % 64, 90},
		{CALL, 16, kind, 4, 110},
	};

	/* Records are changed at several moments of the work, or the work fills the rings. */
	for (uint8_t moment = 0; moment < 4; moment++) {
		const uint8_t end[] = {MOVE, moment, TAMPER, 1, moment, 24, 1};
		uint8_t seed[sizeof(start) + 6 * sizeof(work) + sizeof(end)], *at = seed;

		at = mempcpy(at, start, sizeof(start));
		for (int i = 0; i < (moment ? 1 : 6); i++)
			at = mempcpy(at, work, sizeof(work));
		at = mempcpy(at, end, moment ? sizeof(end) : 0);
		add_seed(seed, (size_t)(at - seed));
	}
}

void fuzz_write_seeds(void)
{
	for (uint8_t kind = 0; kind < 6; kind++) {
		add_seeds_of(kind, 0, 0);
		add_seeds_of(kind, 2, 2);
	}
	add_seeds_of(0, 7, 2); /* a chain across two hosts */
}
