/*
 * Limits and closed pipes that the kernel answers with a signal, which would kill these processes.
 */
#include <fenv.h>
#include <float.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "support.h"

static void limit_files(rlim_t bytes)
{
	struct rlimit limit;

	signal(SIGXFSZ, SIG_DFL);
	CHECK_OK(getrlimit(RLIMIT_FSIZE, &limit));
	limit.rlim_cur = bytes;
	CHECK_OK(setrlimit(RLIMIT_FSIZE, &limit));
}

/* Less than the usual rings of a link, and than any region of buffers. */
static void allow_small_files(struct process *self)
{
	(void)self;
	limit_files(100 * KiB);
}

static void allow_no_files(struct process *self)
{
	(void)self;
	limit_files(0);
}

/* The harness writes a failure to open to its log, which is a file. */
static void allow_no_files_or_log(struct process *self)
{
	CHECK(freopen("/dev/null", "w", stderr) && freopen("/dev/null", "w", stdout));
	allow_no_files(self);
}

static void sum_a_buffer_and_a_row(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("value", STRIPED_BYTES));
	kvl_key *table = declare(self->node, INT_KEY("table", 64 * KiB, .flags = KVL_KEY_TABLE));
	int32_t *array = alloc_ints(self->node, STRIPED_BYTES, 3);

	CHECK_OK(kvl_pushpull(key, array, array, STRIPED_BYTES, NULL));
	CHECK_INTS(array, STRIPED_BYTES, 6);
	CHECK_OK(kvl_pull_rows(table, &(uint64_t){7}, 1, array, 64 * KiB, NULL));
	CHECK_INTS(array, 64 * KiB, 0);
}

static struct job *run_limited(int servers, const char *options, process_function *limit)
{
	struct job *job = job_create(JOB(.workers = 2, .servers = servers, .options = options,
					 .body = sum_a_buffer_and_a_row));

	if (servers)
		job_spawn_services(job);
	for (int rank = 0; rank < 2; rank++)
		job_spawn(job, PROCESS(.rank = rank, .before_open = limit));
	job_finish(job);
	return job;
}

TEST_ON(ON_SHM, a_job_works_under_a_limit_on_file_size)
{
	struct job *job = run_limited(0, "", allow_small_files);

	CHECK_CONTAINS(process_log(job_process(job, KVL_ROLE_WORKER, 1)), "raise ulimit -f");
	run_limited(1, "log=debug", allow_no_files); /* its log is a file too */
}

TEST_ON(ON_SHM, a_trace_or_a_rendezvous_file_past_that_limit_kills_nobody)
{
	char folder[] = "/tmp/kvlane-test.XXXXXX", options[128];

	CHECK(mkdtemp(folder));
	snprintf(options, sizeof(options), "trace=%s", folder);
	run_limited(1, options, allow_no_files);
	for (int rank = 0; rank < 2; rank++)
		CHECK_OK(unlink(formatted("%s/worker-%d.json", folder, rank)));

	snprintf(options, sizeof(options), "-scheduler rendezvous=%s/job", folder);

	struct job *job = job_create(JOB(.workers = 1, .servers = 1, .options = options));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .before_open = allow_no_files_or_log,
			       .open_status = -EFBIG));
	job_finish(job);
	CHECK_OK(rmdir(folder));
}

static void close_the_log(struct process *self)
{
	int ends[2] = {-1, -1};

	(void)self;
	signal(SIGPIPE, SIG_DFL);
	CHECK_OK(pipe(ends));
	CHECK_EQ(dup2(ends[1], STDERR_FILENO), STDERR_FILENO);
	close(ends[0]);
	close(ends[1]);
}

TEST_ON(ON_SHM, a_job_outlives_the_reader_of_its_log)
{
	run_limited(1, "log=debug", close_the_log);
}

static void trap_overflow(struct process *self)
{
	(void)self;
	feenableexcept(FE_OVERFLOW); /* many Arm processors can't, and then just add */
}

static void overflow_a_sum(struct process *self)
{
	kvl_key *key = declare(self->node, KVL_KEY(.name = "large", .count = 1));
	float value = FLT_MAX;

	CHECK_OK(kvl_pushpull(key, &value, &value, sizeof(value), NULL));
	CHECK(isinf(value));
}

TEST_ON(ON_SHM, a_lane_does_not_inherit_the_programs_floating_point_traps)
{
	struct job *job = job_create(JOB(.workers = 2, .body = overflow_a_sum));

	for (int rank = 0; rank < 2; rank++)
		job_spawn(job, PROCESS(.rank = rank, .before_open = trap_overflow));
	job_finish(job);
}
