/*
 * Each small op is flushed alone, so they fill the send queue and use up the lanes' receives.
 * Streamed pulls meanwhile fill the ring the other way, so credit is owed with nothing to ride on.
 */
#include "scenario.h"

enum { BURST_OPS = 640, BURST_WINDOW = 48, OPS_PER_PULL = 40, COUNTER_BYTES = 4 };

static bool succeeds(struct process *self, int status)
{
	if (status)
		check_failure(self, status);
	return !status;
}

struct burst {
	struct process *process;
	kvl_key *counter, *blank;
	bool is_well;
	struct burst_op {
		bool is_pending;
		kvl_request request;
		int32_t count; /* that it must bring; 0 for a pull of the blank key */
		int32_t result[BULK_BYTES / sizeof(int32_t)];
	} ops[BURST_WINDOW];
	int32_t adds;
};

static void finish_op(struct burst *burst, struct burst_op *op)
{
	if (!op->is_pending)
		return;
	op->is_pending = false;
	if (succeeds(burst->process, kvl_wait(burst->process->node, op->request, -1)))
		CHECK_INTS(op->result, op->count ? COUNTER_BYTES : BULK_BYTES, op->count);
	else
		burst->is_well = false;
}

static void start_op(struct burst *burst, struct burst_op *op, bool pulls)
{
	static const int32_t one = 1;

	op->count = pulls ? 0 : ++burst->adds;
	fill_ints(op->result, pulls ? BULK_BYTES : sizeof(one), -1);

	int status =
		pulls ? kvl_pull(burst->blank, op->result, BULK_BYTES, &op->request)
		      : kvl_pushpull(burst->counter, &one, op->result, sizeof(one), &op->request);

	op->is_pending = burst->is_well = succeeds(burst->process, status);
}

bool send_burst(struct process *self)
{
	static struct burst burst;
	const struct kvl_key_spec *blank = INT_KEY("blank", BULK_BYTES, .mode = KVL_MODE_ASYNC);
	const struct kvl_key_spec *counter =
		INT_KEY(formatted("counter %d", self->rank), COUNTER_BYTES, .mode = KVL_MODE_ASYNC,
			.update = KVL_UPDATE_ADD);

	burst.process = self;
	burst.is_well = succeeds(self, kvl_declare(self->node, counter, &burst.counter)) &&
			succeeds(self, kvl_declare(self->node, blank, &burst.blank));
	for (int i = 0; i < BURST_OPS + BURST_WINDOW; i++) {
		struct burst_op *op = &burst.ops[i % BURST_WINDOW];

		finish_op(&burst, op);
		if (burst.is_well && i < BURST_OPS)
			start_op(&burst, op, i % OPS_PER_PULL == 0);
	}
	return burst.is_well;
}
