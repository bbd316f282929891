/*
 * Turns any suite into one of device buffers. The linker puts it between the API and the worker,
 * where it sets the stand-in's device bit in the addresses of ops. The suite goes on using the
 * memory behind them, but the library can reach that only by the stand-in's copies.
 *
 * With an odd $CUDA_STAND_IN_SEED every buffer is on the device. With an even one, each worker
 * chooses for each buffer.
 */
#include <stdatomic.h>
#include <unistd.h>

#include "driver/stand_in.h"
#include "harness.h"
#include "worker/modules.h"

enum { MAX_MEMBERS = 32, FEW_OPS = 8 };

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
__typeof__(kvi_submit) __real_kvi_submit, __wrap_kvi_submit;
__typeof__(kvi_submit_and_wait) __real_kvi_submit_and_wait, __wrap_kvi_submit_and_wait;
__typeof__(kvi_queue_submit) __real_kvi_queue_submit, __wrap_kvi_queue_submit;
__typeof__(kvi_worker_issue) __real_kvi_worker_issue, __wrap_kvi_worker_issue;
__typeof__(test_register) __real_test_register, __wrap_test_register;

/* Parts of the names of the tests that are about host memory itself. */
static const char *const left_out[] = {
	/* These misuse buffers of kvl_alloc. */
	"a_pending_request_keeps_its_buffers",
	"a_buffer_or_a_group_that_is_in_use",
	"bad_ops_name_the_cause",
	/* This needs a buffer that moves only while its worker runs. */
	"a_round_that_waits_on_a_stopped_worker",
	/* This needs the sources of a batch to be whole at the same moment. */
	"higher_priorities_are_served_first",
};

void __wrap_test_register(const char *name, void (*function)(void), unsigned links)
{
	for (size_t i = 0; i < ARRAY_SIZE(left_out); i++)
		if (strstr(name, left_out[i]))
			return;
	__real_test_register(name, function, links);
}

static uint64_t seed = 1;

__attribute__((constructor)) static void adopt(void)
{
	const char *text = getenv("CUDA_STAND_IN_SEED");

	if (text)
		seed = strtoull(text, NULL, 10);
	cuda_stand_in_adopt_host_memory();
}

struct entries {
	struct kvl_part sends[MAX_MEMBERS];
	struct kvl_room receives[MAX_MEMBERS];
};

struct batch {
	struct kvl_op *ops, few_ops[FEW_OPS];
	struct entries *entries, few_entries[FEW_OPS];
};

static void *on_device(const void *host, uint64_t is_on_device)
{
	return (void *)(uintptr_t)((uintptr_t)host |
				   (host && is_on_device ? STAND_IN_DEVICE_BIT : 0));
}

/* Buffers that may overlap stay together, so that the library can still tell. */
static uint64_t choose(const struct worker *worker, const struct kvl_op *op)
{
	static atomic_uint_fast64_t count;
	uint64_t random = (seed << 40) + ((uint64_t)worker->control->assign.worker << 32) + count++;
	uint64_t flags = seed % 2 ? KVL_ON_DEVICE : next_random(&random) & KVL_ON_DEVICE;
	uintptr_t src = (uintptr_t)op->src, dst = (uintptr_t)op->dst;
	uint64_t distance = max_u64(src, dst) - min_u64(src, dst);

	if (op->kind == KVL_OP_ALLTOALL || distance / (op->group ? MAX_MEMBERS : 1) < op->bytes)
		return flags ? KVL_ON_DEVICE : 0;
	return flags;
}

static void move_entries(struct kvl_op *op, struct entries *entries)
{
	int size = op->group && op->src && op->dst ? kvi_group_size(op->group) : -1;

	if (size < 0 || size > MAX_MEMBERS) {
		op->on_device = 0;
		return;
	}
	op->src = memcpy(entries->sends, op->src, size * sizeof(struct kvl_part));
	op->dst = memcpy(entries->receives, op->dst, size * sizeof(struct kvl_room));
	for (int i = 0; i < size; i++) {
		entries->sends[i].data = on_device(entries->sends[i].data, op->on_device);
		entries->receives[i].data = on_device(entries->receives[i].data, op->on_device);
	}
}

static const struct kvl_op *move(struct batch *batch, const struct worker *worker,
				 const struct kvl_op *ops, size_t count)
{
	batch->ops = count > FEW_OPS ? malloc(count * sizeof(*ops)) : batch->few_ops;
	batch->entries =
		count > FEW_OPS ? malloc(count * sizeof(struct entries)) : batch->few_entries;
	if (!batch->ops || !batch->entries)
		return ops;
	for (size_t i = 0; i < count; i++) {
		struct kvl_op *op = memcpy(&batch->ops[i], &ops[i], sizeof(*op));

		if (op->kind > KVL_OP_SET_ONCE && !op_is_on_group(op->kind))
			continue;
		op->on_device = choose(worker, op);
		if (op->kind == KVL_OP_ALLTOALL) {
			move_entries(op, &batch->entries[i]);
			continue;
		}
		op->src = on_device(op->src, op->on_device & KVL_SRC_ON_DEVICE);
		op->dst = on_device(op->dst, op->on_device & KVL_DST_ON_DEVICE);
	}
	return batch->ops;
}

static int end(struct batch *batch, int status)
{
	if (batch->ops != batch->few_ops) {
		free(batch->ops);
		free(batch->entries);
	}
	return status;
}

static bool awaits_a_source(struct worker *worker)
{
	bool awaits = false;

	worker_lock(worker);
	list_for_each(struct op, op, &worker->dispatcher.pending, age_node)
		awaits |= op->state == OP_AWAITS_SOURCE;
	worker_unlock(worker);
	return awaits;
}

/* Some tests count on a request's having left when its call returns, as a host buffer's has. */
static int let_leave(struct worker *worker, int status)
{
	while (!status && awaits_a_source(worker))
		usleep(100);
	return status;
}

int __wrap_kvi_submit(struct worker *worker, const struct kvl_op *ops, size_t count,
		      enum op_form form, kvl_request *handle)
{
	struct batch batch;

	ops = move(&batch, worker, ops, count);

	int status = end(&batch, __real_kvi_submit(worker, ops, count, form, handle));

	return handle ? let_leave(worker, status) : status;
}

int __wrap_kvi_submit_and_wait(struct worker *worker, const struct kvl_op *ops, size_t count,
			       kvl_request *handle, int timeout_ms)
{
	struct batch batch;

	ops = move(&batch, worker, ops, count);
	return end(&batch, __real_kvi_submit_and_wait(worker, ops, count, handle, timeout_ms));
}

int __wrap_kvi_queue_submit(kvl_queue *queue, const struct kvl_op *ops, size_t count)
{
	struct batch batch;

	ops = move(&batch, queue->worker, ops, count);
	return let_leave(queue->worker, end(&batch, __real_kvi_queue_submit(queue, ops, count)));
}

int __wrap_kvi_worker_issue(struct worker *worker, const struct kvl_op *ops, size_t count,
			    struct list *items, struct waitable *target)
{
	struct batch batch;

	ops = move(&batch, worker, ops, count);
	return end(&batch, __real_kvi_worker_issue(worker, ops, count, items, target));
}
/* NOLINTEND(bugprone-reserved-identifier) */
