/* Replies that are sent from where they are, and messages that are kept there. */
#include "store.h"

enum { LENT_BYTES = 300 * 1024 };

struct borrowed {
	struct job *job;
	kvl_kept *kept;
};

static void end_loan(void *context)
{
	struct borrowed *borrowed = context;

	kvl_release(borrowed->kept);
	job_post(borrowed->job, "released");
	free(borrowed);
}

static void echo_in_place(void *context, struct kvl_message *request)
{
	struct process *self = context;
	struct borrowed *borrowed = malloc(sizeof(*borrowed));

	CHECK(borrowed);
	borrowed->job = self->job;
	CHECK_OK(kvl_keep(request, &borrowed->kept));
	CHECK_FAILS(kvl_reply_in_place(self->node, request, NULL, 0, NULL, NULL), -EINVAL,
		    "release");
	CHECK_EQ(kvl_reply_in_place(self->node, request, NULL, 1, end_loan, borrowed), -EINVAL);
	CHECK_OK(kvl_reply_in_place(self->node, request, request->parts, request->part_count,
				    end_loan, borrowed));
}

struct keepsake {
	kvl_kept *kept[2];
	struct kvl_part parts[2];
};

static void keep_twice(void *context, const struct kvl_message *reply)
{
	struct keepsake *keepsake = context;

	CHECK_EQ(reply->part_count, 2);
	memcpy(keepsake->parts, reply->parts, sizeof(keepsake->parts));
	CHECK_FAILS(kvl_keep(reply, NULL), -EINVAL, "kept");
	CHECK_FAILS(kvl_keep(NULL, &keepsake->kept[0]), -EINVAL, "message");
	kvl_release(keepsake->kept[0]);
	CHECK_OK(kvl_keep(reply, &keepsake->kept[0]));
	CHECK_OK(kvl_keep(reply, &keepsake->kept[1]));
}

static void keep_echoes_past_the_close(struct process *self)
{
	static char large[LENT_BYTES];
	const struct kvl_part parts[] = {{"small", 6}, {large, sizeof(large)}};
	struct keepsake keepsakes[3];

	for (size_t i = 0; i < sizeof(large); i++)
		large[i] = (char)(i % 251);
	CHECK_OK(kvl_on_message(self->node, echo_in_place, self));
	for (unsigned i = 0; i < 3; i++)
		CHECK_OK(kvl_send(self->node,
				  KVL_ENVELOPE(.roles = KVL_WORKERS << i, .parts = parts,
					       .part_count = 2, .on_reply = keep_twice,
					       .context = &keepsakes[i]),
				  NULL));
	CHECK_OK(kvl_barrier_among(self->node, EVERY_ROLE));
	CHECK_OK(kvl_close(self->node));
	self->node = NULL;
	for (int i = 0; i < 3; i++) {
		kvl_release(keepsakes[i].kept[0]);
		for (int part = 0; part < 2; part++)
			check_bytes(__FILE__, __LINE__, "a kept part",
				    keepsakes[i].parts[part].data, parts[part].data,
				    parts[part].bytes);
		kvl_release(keepsakes[i].kept[1]);
	}
}

TEST(replies_in_place_reach_every_role_and_kept_parts_outlive_the_node)
{
	struct job *job = run_on_every_node(
		JOB(.workers = 1, .servers = 1, .body = keep_echoes_past_the_close));

	CHECK_EQ(job_count(job, "released"), 9);
}

static void count_release(void *job)
{
	job_post(job, "released");
}

static void lend_to_a_stopped_worker(struct process *self)
{
	static char large[LENT_BYTES];

	hold_for_ever(self);
	job_await(self->job, "stopped", 1);
	CHECK_OK(kvl_reply_in_place(self->node, held[0], &(struct kvl_part){large, sizeof(large)},
				    1, count_release, self->job));
	CHECK_EQ(job_count(self->job, "released"), 0);
	job_post(self->job, "lent");
	CHECK_EQ(kvl_serve(self->node), -ECONNRESET);
	CHECK_EQ(kvl_reply_in_place(self->node, held[1], NULL, 0, count_release, self->job),
		 -ECONNRESET);
}

static void send_two_and_wait(struct process *self)
{
	kvl_request request;

	CHECK_OK(kvl_send(self->node, TO_SERVER(.tag = 0), &request));
	CHECK_OK(kvl_send(self->node, TO_SERVER(.tag = 1), NULL));
}

TEST_ON(ON_HOST, a_reply_in_place_holds_its_parts_until_its_reader_dies)
{
	struct job *job =
		start_with_servers(JOB(.workers = 1, .servers = 1, .body = send_two_and_wait,
				       .end_status = -ECONNRESET),
				   PROCESS(.body = lend_to_a_stopped_worker));

	job_await(job, "held", 2);
	process_stop(job_process(job, KVL_ROLE_WORKER, 0));
	job_post(job, "stopped");
	job_await(job, "lent", 1);
	CHECK_EQ(job_count(job, "released"), 0);
	process_kill(job_process(job, KVL_ROLE_WORKER, 0));
	job_finish(job);
	CHECK_EQ(job_count(job, "released"), 1);
}
