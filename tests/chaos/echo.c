/*
 * In each step a worker sends one message to every server and the scheduler, and one to a worker.
 */
#include "chaos.h"

enum { MOST_WORDS = 20000, INCARNATION_SHIFT = 24 };

static void answer(void *node, struct kvl_message *request)
{
	static uint64_t last_tags[MAX_INCARNATIONS][3];
	uint64_t incarnation = request->tag >> INCARNATION_SHIFT;

	CHECK(incarnation < MAX_INCARNATIONS);

	uint64_t *last = &last_tags[incarnation][request->to_role - KVL_ROLE_WORKER];

	CHECK(request->tag > *last); /* in order, and never twice */
	*last = request->tag;
	CHECK_EQ(request->part_count, 1);
	check_words(request->parts[0].data, request->parts[0].bytes, (uint32_t)request->tag);
	/* If this fails, so does the sender's wait. */
	kvl_reply(node, request, request->parts, 1);
}

int echo_listen(kvl_node *node)
{
	return kvl_on_message(node, answer, node);
}

static void check_reply(void *context, const struct kvl_message *reply)
{
	struct echo *echo = context;

	CHECK_EQ(reply->tag, echo->tag);
	CHECK_EQ(reply->part_count, 1);
	CHECK_EQ(reply->parts[0].bytes, echo->bytes);
	check_words(reply->parts[0].data, echo->bytes, echo->tag);
	echo->replies++;
}

static int excuse_lost_worker(const struct echo *echo, const struct process *self, int status)
{
	const struct trial *trial = self->argument;

	if (status != -ENOTCONN || plan_steady_workers(&trial->plan) >> echo->neighbour & 1)
		return status;
	CHECK_CONTAINS(kvl_error(), formatted("worker %d", echo->neighbour));
	return 0;
}

int echo_send(struct echo *echo, struct process *self, uint32_t step)
{
	static uint32_t words[MOST_WORDS];
	const struct trial *trial = self->argument;
	uint32_t tag = (uint32_t)trial->incarnation << INCARNATION_SHIFT | step;
	uint64_t random = trial->plan.seed + tag;

	*echo = (struct echo){
		.tag = tag,
		.bytes = sizeof(*words) * (1 + draw(&random, draw(&random, 4) ? 64 : MOST_WORDS)),
		.neighbour = (int)draw(&random, kvl_num_workers(self->node)),
	};
	fill_words(words, echo->bytes, tag);

	struct kvl_envelope *envelope =
		KVL_ENVELOPE(.roles = KVL_SERVERS | KVL_SCHEDULER, .rank = KVL_EVERY_RANK,
			     .tag = tag, .parts = &(struct kvl_part){words, echo->bytes},
			     .part_count = 1, .on_reply = check_reply, .context = echo);
	int status = kvl_send(self->node, envelope, &echo->to_services);

	if (status)
		return status;
	envelope->roles = KVL_WORKERS;
	envelope->rank = echo->neighbour;
	return excuse_lost_worker(echo, self, kvl_send(self->node, envelope, &echo->to_worker));
}

int echo_wait(struct echo *echo, struct process *self)
{
	int status = kvl_wait(self->node, echo->to_services, -1);
	int services = kvl_num_servers(self->node) + 1;
	int of_worker = -ENOTCONN;

	if (!status && echo->to_worker) {
		of_worker = kvl_wait(self->node, echo->to_worker, -1);
		status = excuse_lost_worker(echo, self, of_worker);
	}
	if (!status)
		CHECK_EQ(echo->replies, services + !of_worker);
	return status;
}
