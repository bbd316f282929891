/* The limit of docs/internals/protocol.md that this test passes by reaching into a worker. */
#include "node.h"
#include "support.h"
#include "worker/modules.h"

static void overdraw(struct process *self)
{
	enum { CREDIT = 2 * MIB, PUSH_BYTES = 4 * KIB, LEAST_BYTES = 4 };
	struct worker *worker = self->node->worker;
	kvl_key *large = declare_words(self, "large", MIB, KVL_MODE_ASYNC), *held;
	uint32_t *words = alloc_words(self, MIB, 1), *pulled = alloc_words(self, MIB, 0);
	kvl_request request;

	/* It never gets a first value, so its pushes stay at the lane. */
	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = "held", .count = PUSH_BYTES / 4,
				     .mode = KVL_MODE_ASYNC, .flags = KVL_KEY_NEEDS_INIT),
			     &held));
	worker_lock(worker);
	CHECK_EQ(worker->routes.to->link->inline_credit, CREDIT);
	worker->routes.to->link->inline_credit = 2 * CREDIT;
	worker_unlock(worker);

	/* A pull that isn't inline comes back only if the lane took all that was before it. */
	for (int i = 0; i < CREDIT / PUSH_BYTES; i++)
		CHECK_OK(kvl_push(held, words, PUSH_BYTES, &request));
	CHECK_OK(kvl_pull(large, pulled, MIB, NULL));
	CHECK_OK(kvl_submit(
		self->node,
		&KVL_OP(.kind = KVL_OP_PUSH, .key = held, .src = words, .bytes = LEAST_BYTES), 1,
		&request));
	CHECK_FAILS(kvl_pull(large, pulled, MIB, NULL), -ECONNRESET,
		    "a push of key \"held\" is wrong: it is beyond its inline credit");
	CHECK_CONTAINS(kvl_error(), "worker 0");
}

TEST_ON(ON_SHM | ON_TCP, a_lane_takes_all_of_the_inline_credit_and_no_more)
{
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=1", .body = overdraw,
		    .end_status = ANY_ERROR));
}
