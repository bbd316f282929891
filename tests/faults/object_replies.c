/* A lane that breaks the protocol for objects. These tests reach into it to make it. */
#include "node.h"
#include "server/lane.h"
#include "support.h"

enum { BYTES = 100, FILLER = 0x5a };

static const struct forged_reply {
	const char *complaint;
	enum kvl_op_kind kind;
	struct object_reply reply; /* its id is added to the request's */
	size_t payload_bytes;
} replies[] = {
	{"answers no request", KVL_OP_STAT, {.id = 1}, 0},
	{"impossible fields", KVL_OP_GET, {.bytes = BYTES + 1}, BYTES + 1},
	{"impossible fields", KVL_OP_GET, {.bytes = BYTES}, BYTES + 1},
	{"impossible fields", KVL_OP_GET, {.bytes = BYTES}, 0},
	{"impossible fields", KVL_OP_GET, {.bytes = BYTES, .flags = OBJECT_LOCATED}, 0},
	{"impossible fields", KVL_OP_GET, {.status = -EIO}, REASON_MAX},
	{"impossible fields", KVL_OP_STAT, {.flags = OBJECT_MUST_DROP}, 0},
	{"impossible fields", KVL_OP_DELETE, {.flags = OBJECT_MUST_DROP, .dropped_bytes = -1}, 0},
	{"impossible fields", KVL_OP_OBJECT_OPEN, {.bytes = BYTES}, 0},
	{"impossible fields", KVL_OP_OBJECT_OPEN, {.bytes = -1, .flags = OBJECT_LEASED}, 0},
	{"impossible fields", KVL_OP_OBJECT_USAGE, {0}, sizeof(struct kvl_object_usage) - 1},
};

/* A lane that thinks it hasn't started keeps its calls unanswered. */
static void hold_calls(struct lane *lane, void *argument)
{
	(void)argument;
	lane->pipeline.peers.started = false;
}

static void send_reply(struct lane *lane, void *argument)
{
	static const char payload[REASON_MAX];
	const struct process *self = argument;
	const struct forged_reply *forgery = self->argument;
	struct object_reply reply = forgery->reply;

	for_each_call(call, &lane->pipeline.objects.early)
	{
		lane->pipeline.peers.started = true;
		reply.type = RECORD_OBJECT_REPLY;
		reply.id += call->request.id;
		CHECK(kvi_link_send(call->peer->endpoint.link, &reply, sizeof(reply), payload,
				    forgery->payload_bytes));
		job_post(self->job, "sent");
	}
}

static bool has_sent_reply(void *subject)
{
	const struct process *self = subject;

	kvi_lane_call(self->node->server->lanes[0], send_reply, subject);
	return job_count(self->job, "sent");
}

static void forge_reply(struct process *self)
{
	job_await(self->job, "started", 1);
	kvi_lane_call(self->node->server->lanes[0], hold_calls, NULL);
	job_post(self->job, "holding");
	job_await_condition(self->job, has_sent_reply, self, "the request");
}

static void ask(struct process *self)
{
	const struct forged_reply *forgery = self->argument;
	_Alignas(8) char room[2 * BYTES];

	memset(room, FILLER, sizeof(room));
	CHECK_EQ(kvl_stat(self->node, "x", NULL, NULL), -ENOENT);
	job_post(self->job, "started");
	job_await(self->job, "holding", 1);
	CHECK_FAILS(kvl_submit(self->node,
			       &KVL_OP(.kind = forgery->kind, .name = "x", .dst = room,
				       .bytes = forgery->kind == KVL_OP_GET ? BYTES : 0),
			       1, NULL),
		    -ECONNRESET, forgery->complaint);
	CHECK_CONTAINS(kvl_error(), "server 0");
	for (size_t i = sizeof(kvl_object *); i < sizeof(room); i++)
		CHECK_EQ(room[i], FILLER);
}

TEST_ON(ON_SHM | ON_TCP, a_forged_reply_about_an_object_fails_the_job_and_writes_nothing)
{
	struct job *jobs[ARRAY_SIZE(replies)];

	/* Together, since each waits for the scheduler's verdict. */
	for (size_t i = 0; i < ARRAY_SIZE(replies); i++) {
		jobs[i] = job_create(JOB(.workers = 1, .servers = 1, .argument = &replies[i],
					 .options = "lanes=1 pool_bytes=1M spin_us=0"));
		job_spawn(jobs[i], PROCESS(.role = KVL_ROLE_SCHEDULER, .end_status = ANY_ERROR));
		job_spawn(jobs[i], PROCESS(.role = KVL_ROLE_SERVER, .body = forge_reply,
					   .end_status = ANY_ERROR));
		job_spawn(jobs[i], PROCESS(.body = ask));
	}
	for (size_t i = 0; i < ARRAY_SIZE(replies); i++)
		job_finish(jobs[i]);
}
