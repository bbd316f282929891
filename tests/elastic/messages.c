/* Messages tell a rank's incarnations apart. */
#include "elastic.h"

enum { HOLD = 1, ECHO, BIG = 3 << 20 };

static struct kvl_message *held;

static void answer(void *context, struct kvl_message *request)
{
	struct process *self = context;

	if (request->tag == HOLD) {
		held = request;
		job_post(self->job, "held");
		return;
	}
	if (held) /* its sender is lost, and the next of that rank must not get this */
		CHECK_OK(kvl_reply(self->node, held, held->parts, held->part_count));
	held = NULL;
	CHECK_OK(kvl_reply(self->node, request, request->parts, request->part_count));
}

static void listen_for_requests(struct process *self)
{
	CHECK_OK(kvl_on_message(self->node, answer, self));
}

static void check_echo(void *context, const struct kvl_message *reply)
{
	CHECK_EQ(reply->parts[0].bytes, BIG);
	check_words(reply->parts[0].data, BIG, *(const uint32_t *)context);
}

static int send_words(struct process *self, uint32_t roles, int rank, uint64_t tag,
		      kvl_request *request)
{
	static uint32_t step, *words;

	if (!words)
		words = streamed_words(BIG, step = (uint32_t)getpid());
	return kvl_send(self->node,
			KVL_ENVELOPE(.roles = roles, .rank = rank, .tag = tag, .part_count = 1,
				     .parts = &(struct kvl_part){words, BIG},
				     .on_reply = check_echo, .context = &step),
			request);
}

static void first_incarnation(struct process *self)
{
	kvl_request requests[2];

	listen_for_requests(self);
	CHECK_OK(send_words(self, KVL_SERVERS, 0, HOLD, &requests[0]));
	CHECK_OK(send_words(self, KVL_WORKERS, 0, HOLD, &requests[1]));
	await_death(self);
}

static void second_incarnation(struct process *self)
{
	listen_for_requests(self);
	CHECK_FAILS(send_words(self, KVL_WORKERS, 2, ECHO, NULL), -ENOTCONN, "worker 2 has left");
	CHECK_OK(send_words(self, KVL_SERVERS, 0, ECHO, NULL));
	CHECK_OK(send_words(self, KVL_WORKERS, 0, ECHO, NULL));
	job_post(self->job, "echoed");
	job_await(self->job, "echoed", 3);
}

static void write_to_both_incarnations(struct process *self)
{
	listen_for_requests(self);
	job_await(self->job, "held", 2 + (self->plan.role == KVL_ROLE_SERVER));
	CHECK_FAILS(send_words(self, KVL_WORKERS, 1, HOLD, NULL), -ENOTCONN, "worker 1");
	job_await(self->job, "echoed", 1);
	CHECK_OK(send_words(self, KVL_WORKERS, 1, ECHO, NULL));
	job_post(self->job, "echoed");
}

TEST(a_restarted_worker_gets_nothing_that_was_meant_for_the_lost_one)
{
	struct job *job = job_create(JOB(.workers = 2, .servers = 1, .options = "max_workers=3"));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .body = write_to_both_incarnations));
	job_spawn(job, PROCESS(.rank = 0, .body = write_to_both_incarnations));
	job_spawn(job, PROCESS(.rank = 1, .body = first_incarnation));
	job_await(job, "held", 4);
	process_kill(worker_of(job, 1));
	job_spawn(job, PROCESS(.rank = 1, .body = second_incarnation));
	job_finish(job);
}
