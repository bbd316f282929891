/* Whatever an observer does, an elastic job goes on without it. */
#include "elastic.h"

static void abort_itself(struct process *self)
{
	CHECK_OK(kvl_abort(self->node, "a bad prompt"));
	CHECK_FAILS(kvl_barrier(self->node), -ECANCELED, "a bad prompt");
}

static void close_with_a_pull_pending(struct process *self)
{
	kvl_key *key = declare_words(self, "watched", MIB, KVL_MODE_ASYNC);
	kvl_request request;

	job_post(self->job, "declared");
	job_await(self->job, "stopped", 1);
	CHECK_OK(kvl_pull(key, alloc_words(self, MIB, 0), MIB, &request));
	CHECK_FAILS(kvl_close(self->node), -EBUSY, "drops it from the job");
	self->node = NULL;
}

static void train_afterwards(struct process *self)
{
	kvl_key *key = declare_words(self, "weights", KIB, KVL_MODE_SYNC);
	uint32_t *words = alloc_words(self, KIB, 7);

	job_post(self->job, "declared");
	job_await(self->job, "gone", 1);
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_pushpull(key, words, words, KIB, NULL));
	check_words(words, KIB, 7);
}

static struct job *start_trainer(int workers, int servers, const char *options)
{
	struct job *job = job_create(JOB(.workers = workers, .servers = servers, .options = options,
					 .body = train_afterwards));

	if (servers)
		job_spawn_services(job);
	job_spawn(job, PROCESS(.rank = 0));
	return job;
}

static struct process *spawn_observer(struct job *job, process_function *body)
{
	return job_spawn(job, PROCESS(.rank = 1, .options = "observer=on", .body = body));
}

static void finish_without(struct job *job, const char *cause)
{
	job_post(job, "gone");
	job_finish(job);
	CHECK_LOGGED(&job->processes[0], formatted("%s; the job goes on without it", cause));
}

/* As one of the first workers and as a latecomer, in a joint job and beside a server. */
TEST(an_observer_that_aborts_is_dropped_alone)
{
	for (int variant = 0; variant < 4; variant++) {
		struct job *job = start_trainer(1 + variant % 2, variant / 2, "max_workers=2");

		process_finish(spawn_observer(job, abort_itself));
		finish_without(job, "aborted: a bad prompt");
	}
}

TEST(an_observer_that_closes_with_a_request_pending_is_dropped_alone)
{
	struct job *job = start_trainer(2, 1, "max_workers=2 peer_timeout=0");
	struct process *observer = spawn_observer(job, close_with_a_pull_pending);
	struct process *server = job_process(job, KVL_ROLE_SERVER, 0);

	job_await(job, "declared", 2);
	process_stop(server);
	job_post(job, "stopped");
	process_finish(observer);
	process_continue(server);
	finish_without(job, "closed with 1 op pending");
}

TEST_ON(ON_TCP, an_observer_alone_on_its_host_runs_no_server_of_a_joint_job)
{
	NEED_TWO_HOSTS();

	struct job *job = job_create(JOB(.workers = 2, .body = train_afterwards,
					 .options = "max_workers=2 scheduler=" FIRST_HOST ":9091"));

	job_spawn(job, PROCESS(.rank = 0, .before_open = on_first_host));
	process_finish(
		job_spawn(job, PROCESS(.rank = 1, .options = "observer=on",
				       .before_open = on_second_host, .body = abort_itself)));
	finish_without(job, "aborted: a bad prompt");
}
