/* Waits for a later version. */
#include "folder.h"
#include "objects.h"

static void follow(struct process *self)
{
	struct kvl_object_info info = {0};

	for (size_t step = 1; step <= 20; step++) {
		if (self->rank) {
			CHECK_OK(kvl_await_version(self->node, "x", info.version,
						   step % 2 ? -1 : 600000, &info, NULL));
			CHECK_EQ(info.bytes, step);
			job_post(self->job, "seen");
		} else {
			PUT(self->node, "x", step, 0);
			job_await(self->job, "seen", 2 * (int)step);
		}
	}
}

TEST(a_wait_ends_with_each_later_version)
{
	run_job(ON_FOUR_LANES(.workers = 3, .body = follow));
}

static void run_out_of_time(struct process *self)
{
	struct kvl_object_info info;
	kvl_request later, never;

	CHECK_FAILS(kvl_await_version(self->node, "x", 0, 0, NULL, NULL), -ETIME, "within 0 ms");
	PUT(self->node, "x", 1, 0);
	CHECK_OK(kvl_await_version(self->node, "x", 0, 0, &info, NULL));
	CHECK_FAILS(kvl_await_version(self->node, "x", info.version, 20, NULL, NULL), -ETIME,
		    "wait for object \"x\": no version after");
	CHECK_OK(kvl_await_version(self->node, "x", info.version, -1, &info, &later));
	CHECK_OK(kvl_await_version(self->node, "x", UINT64_MAX, -1, NULL, &never));
	CHECK_OK(kvl_delete(self->node, "x", NULL));
	CHECK_EQ(kvl_wait(self->node, later, 0), -EAGAIN);
	PUT(self->node, "x", 2, 0);
	CHECK_OK(kvl_wait(self->node, later, -1));
	CHECK_EQ(info.bytes, 2);
	CHECK_OK(kvl_save(self->node, in_scratch("saved"), NULL, 0));
	CHECK_EQ(kvl_wait(self->node, never, 0), -EAGAIN);
}

TEST(a_wait_times_out_and_holds_up_no_op_no_checkpoint_and_no_closing)
{
	make_scratch();
	run_job(ON_FOUR_LANES(.workers = 1, .body = run_out_of_time));
}

static void wait_too_often(struct process *self)
{
	static kvl_request requests[4096];
	kvl_request one_more;

	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		CHECK_OK(kvl_await_version(self->node, "x", 0, -1, NULL, &requests[i]));
	CHECK_FAILS(kvl_await_version(self->node, "x", 0, -1, NULL, &one_more), -ENOSPC,
		    "4096 waits");
	PUT(self->node, "x", 1, 0);
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
}

TEST(a_worker_can_have_4096_waits)
{
	run_job(JOB(.workers = 1, .servers = 1, .options = "ring_bytes=4K",
		    .body = wait_too_often));
}

static void wait_for_a_lost_server(struct process *self)
{
	CHECK(kvl_await_version(self->node, "x", 0, -1, NULL, NULL) < 0);
	CHECK_CONTAINS(kvl_error(), "wait for object \"x\": server 0");
}

TEST(an_endless_wait_says_so_and_ends_with_the_job)
{
	struct job *job = job_start(JOB(.workers = 1, .servers = 1, .options = "stall_warning=0.1",
					.body = wait_for_a_lost_server, .end_status = ANY_ERROR));

	job_await_log(job, "for some worker to put a version after 0 of object \"x\"");
	process_kill(job_process(job, KVL_ROLE_SERVER, 0));
	job_finish(job);
}
