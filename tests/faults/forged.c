/* A member that breaks the protocol between workers. These tests reach into it to make it. */
#include "collective/state.h"
#include "node.h"
#include "support.h"
#include "worker/modules.h"

enum { COUNT = 100000 };

/* Worker 0 has an all-reduce open as call number 1, which worker 1 never makes. */
static const struct forgery {
	const char *complaint;
	struct peer_record record;
	size_t payload_bytes;
	unsigned repeats;
} forgeries[] = {
	{"impossible fields", {.header.type = PEER_CALL, .call.kind = KVL_OP_PUSH}, 0, 0},
	{"out of place", {.header.type = PEER_HELLO}, 0, 0},
	{"a group that it isn't in", {.header = {PEER_CREDIT, .from = 7}}, 0, 0},
	{"a credit that wasn't taken", {.header = {PEER_CREDIT, .credit = 1000}}, 0, 0},
	{"a credit that wasn't taken", {.header.type = PEER_CREDIT, .message_credit = 1}, 0, 0},
	{"calls open",
	 {.header.type = PEER_CALL, .call.kind = KVL_OP_GROUP_BARRIER},
	 0,
	 2 * CALL_WINDOW},
	{"an input that no op expects", {.header.type = PEER_INPUT, .chunk.op = 2}, 64, 0},
	{"an input that no op expects", {.header.type = PEER_INPUT, .chunk.op = 1}, 63, 0},
	{"data that no op expects", {.header.type = PEER_OUTPUT, .chunk = {1, 0, 0}}, 64, 0},
	{"data that no op expects", {.header.type = PEER_OUTPUT, .chunk = {1, 0, 2}}, 64, 0},
	{"data that no op expects", {.header.type = PEER_OUTPUT, .chunk = {1, -32, 1}}, 64, 0},
	{"data that no op expects", {.header.type = PEER_MESSAGE, .chunk.op = 1}, 64, 0},
	{"wasn't offered", {.header.type = PEER_ACCEPT, .accept = {1, 1}}, 0, 0},
	{"with no credit",
	 {.header.type = PEER_OFFER, .offer.bytes = 900},
	 900,
	 OFFER_CREDIT / 900},
};

/* False if the link has no room. */
static bool send_forgery(struct worker *worker, kvl_group *group, const struct forgery *forgery)
{
	static const char payload[KIB];
	const struct member *victim = &group->members[0];
	struct peer *peer = victim->neighbor->peer;
	struct peer_record record = forgery->record;

	record.header.from = record.header.from ? record.header.from : 1;
	record.header.group = victim->handle;
	worker_lock(worker);

	bool sent =
		!peer_is_linked(peer) || peer_send(peer, &record, payload, forgery->payload_bytes);

	kvi_poll_group_flush(&worker->routes.group);
	worker_unlock(worker);
	return sent;
}

static void forge_or_suffer(struct process *self)
{
	const struct forgery *forgery = self->argument;
	uint32_t *words = alloc_words(self, COUNT * sizeof(*words), 1);
	kvl_request request;
	kvl_group *group;

	CHECK_OK(kvl_group_open(self->node, "pair", NULL, 0, &group));
	CHECK_OK(kvl_group_barrier(group, NULL));
	/* It keeps the links driven, and ends with the job. */
	CHECK_OK(kvl_group_receive(group, NULL, 0, !self->rank, 1, NULL, &request));
	if (self->rank) {
		job_await(self->job, "called", 1);
		for (unsigned sent = 0; sent <= forgery->repeats; usleep(10))
			sent += send_forgery(self->node->worker, group, forgery);
	} else {
		kvl_request ignored;

		CHECK_OK(kvl_allreduce(group, words, words, COUNT, KVL_I32, KVL_REDUCE_SUM,
				       &ignored));
		job_post(self->job, "called");
	}
	CHECK_FAILS(kvl_wait(self->node, request, -1), -ECONNRESET, forgery->complaint);
	CHECK_CONTAINS(kvl_error(), "broke the protocol");
	CHECK_CONTAINS(kvl_error(), "worker 1");
	check_words(words, COUNT * sizeof(*words), 1);
}

TEST_ON(ON_SHM | ON_TCP, a_member_that_breaks_the_protocol_fails_the_job_by_name)
{
	struct job *jobs[ARRAY_SIZE(forgeries)];

	/* Together, since each waits for the scheduler's verdict. */
	for (size_t i = 0; i < ARRAY_SIZE(forgeries); i++)
		jobs[i] = job_start(
			JOB(.workers = 2, .body = forge_or_suffer, .argument = &forgeries[i]));
	for (size_t i = 0; i < ARRAY_SIZE(forgeries); i++)
		job_finish(jobs[i]);
}
