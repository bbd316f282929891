/* `kvlane status` on jobs that are stuck in known ways, and the trace. */
#include <jansson.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "support.h"

static char output[1 << 16];

static FILE *start_status(const char *flags)
{
	/* NOLINTNEXTLINE(cert-env33-c): the flags are the tests' own */
	FILE *pipe = popen(formatted("'" KVLANE_PATH "' status --timeout 60 %s 2>&1", flags), "r");

	CHECK(pipe);
	return pipe;
}

/* Gives its exit status, and its output in `output`. */
static int finish_status(FILE *pipe)
{
	output[fread(output, 1, sizeof(output) - 1, pipe)] = '\0';
	return WEXITSTATUS(pclose(pipe));
}

static int run_status(const char *flags)
{
	return finish_status(start_status(flags));
}

static const char *by_pid(struct job *job)
{
	enum kvl_role host = job->plan.servers ? KVL_ROLE_SCHEDULER : KVL_ROLE_WORKER;

	return formatted("--pid %d", job_process(job, host, 0)->pid);
}

struct expectation {
	struct job *job;
	const char *part;
};

static bool status_has(void *subject)
{
	const struct expectation *expected = subject;

	return run_status(by_pid(expected->job)) == 0 && strstr(output, expected->part);
}

static void await_status(struct job *job, const char *part)
{
	job_await_condition(job, status_has, &(struct expectation){job, part}, part);
}

/* Valid until the next call. */
static json_t *status_json(const char *flags)
{
	static json_t *last;

	if (run_status(formatted("--json %s", flags)))
		FAIL("kvlane status failed: %s", output);
	json_decref(last);
	last = json_loads(output, 0, NULL);
	CHECK(last);
	return last;
}

static json_t *item(json_t *status, const char *list, size_t index, const char *field)
{
	json_t *value =
		json_object_get(json_array_get(json_object_get(status, list), index), field);

	CHECK(value);
	return value;
}

#define AWKWARD_NAME "a \"b\" \\ \xc3\xa9"

static void worker_2_misses_a_round(struct process *self)
{
	kvl_key *key = declare_words(self, AWKWARD_NAME, MIB, KVL_MODE_SYNC);
	uint32_t *words = alloc_words(self, MIB, 1);

	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_pushpull(key, words, words, MIB, NULL));
	job_post(self->job, "summed");
	if (self->rank == 2)
		job_await(self->job, "seen", 1);
	CHECK_OK(kvl_push(key, words, MIB, NULL));
	job_post(self->job, "summed");
	job_await(self->job, "seen", 2);
}

TEST(status_names_the_nodes_and_the_worker_that_a_key_waits_for)
{
	struct job *job = job_start(JOB(.workers = 3, .servers = 2, .options = "lanes=1",
					.body = worker_2_misses_a_round));

	job_await(job, "summed", 3);
	await_status(job, "for worker 2 in round 2; in it: workers 0, 1.");
	CHECK_CONTAINS(output, "Key \"" AWKWARD_NAME "\" has waited");

	json_t *status = status_json(by_pid(job));

	CHECK_EQ(json_array_size(json_object_get(status, "nodes")), 6);
	for (size_t i = 0; i < 6; i++) {
		enum kvl_role role = !i      ? KVL_ROLE_SCHEDULER
				     : i < 3 ? KVL_ROLE_SERVER
					     : KVL_ROLE_WORKER;
		int rank = (int)json_integer_value(item(status, "nodes", i, "rank"));

		CHECK_EQ(json_integer_value(item(status, "nodes", i, "pid")),
			 job_process(job, role, rank)->pid);
		CHECK_EQ(json_array_size(item(status, "nodes", i, "ports")), i < 3);
	}
	CHECK_EQ(json_integer_value(json_object_get(status, "port")), job->port);
	CHECK_EQ(json_array_size(json_object_get(status, "links")), 6);
	for (size_t i = 0; i < 6; i++) {
		CHECK_CONTAINS(json_string_value(item(status, "links", i, "transport")),
			       test_transport());
		CHECK_EQ(json_integer_value(item(status, "links", i, "bytes_to_server")), MIB / 2);
		CHECK_EQ(json_integer_value(item(status, "links", i, "bytes_to_worker")), MIB / 2);
	}
	CHECK_CONTAINS(json_string_value(item(status, "waits", 0, "key")), AWKWARD_NAME);
	CHECK_EQ(json_integer_value(item(status, "waits", 0, "missing_worker")), 2);
	CHECK_CONTAINS(json_string_value(item(status, "waits", 1, "kind")), "request");

	sleep(1); /* far longer than any worker took to reach the first round */
	job_post(job, "seen");
	job_await(job, "summed", 6);
	await_status(job, "The slowest is worker 2");
	CHECK_CONTAINS(output, "Nothing has waited long.");
	job_post(job, "seen");
	job_finish(job);
}

static void put_two_objects(struct process *self)
{
	const struct kvl_part part = {alloc_words(self, 3 * MIB, 1), 3 * MIB};

	CHECK_OK(kvl_put(self->node, "large", &part, 1, NULL));
	CHECK_OK(kvl_put(self->node, "empty", NULL, 0, NULL));
	job_post(self->job, "put");
	job_await(self->job, "seen", 1);
}

TEST(status_counts_a_jobs_objects)
{
	struct job *job = job_start(JOB(.workers = 1, .servers = 2, .body = put_two_objects));

	job_await(job, "put", 1);
	CHECK_EQ(run_status(by_pid(job)), 0);
	CHECK_CONTAINS(output, "It holds 2 objects of 3 MiB");

	json_t *status = status_json(by_pid(job)), *objects = json_object_get(status, "objects");

	CHECK(json_is_null(json_object_get(status, "max_clients")));
	CHECK_EQ(json_integer_value(json_object_get(objects, "count")), 2);
	CHECK_EQ(json_integer_value(json_object_get(objects, "bytes")), 3 * MIB);
	job_post(job, "seen");
	job_finish(job);
}

TEST(status_is_answered_again_after_a_lack_of_descriptors)
{
	struct job *job = job_start(JOB(.workers = 1, .servers = 1, .body = put_two_objects));
	pid_t scheduler = job_process(job, KVL_ROLE_SCHEDULER, 0)->pid;
	struct rlimit usual;

	job_await(job, "put", 1);
	CHECK_OK(prlimit(scheduler, RLIMIT_NOFILE, NULL, &usual));
	CHECK_OK(prlimit(scheduler, RLIMIT_NOFILE, &(struct rlimit){3, usual.rlim_max}, NULL));
	CHECK_EQ(run_status(formatted("%s --timeout 1", by_pid(job))), 1);
	job_await_log(job, "can't answer kvlane status");
	CHECK_OK(prlimit(scheduler, RLIMIT_NOFILE, &usual, NULL));
	CHECK_EQ(run_status(by_pid(job)), 0);
	job_post(job, "seen");
	job_finish(job);
}

static void worker_2_misses_a_collective(struct process *self)
{
	uint32_t *words = alloc_words(self, 3 * MIB, 1);
	kvl_group *group;

	CHECK_OK(kvl_group_open(self->node, AWKWARD_NAME, NULL, 0, &group));
	CHECK_OK(kvl_allreduce(group, words, words, 3 * MIB / 4, KVL_I32, KVL_REDUCE_SUM, NULL));
	job_post(self->job, "summed");
	if (self->rank == 2)
		job_await(self->job, "seen", 1);
	CHECK_OK(kvl_group_barrier(group, NULL));
}

TEST(status_names_the_worker_that_a_group_waits_for_and_counts_its_traffic)
{
	struct job *job = job_start(JOB(.workers = 3, .servers = 1, .options = "lanes=1",
					.body = worker_2_misses_a_collective));
	char cause[256];

	snprintf(cause, sizeof(cause), "for %s to call a barrier, collective number 1",
		 name_of(job_process(job, KVL_ROLE_WORKER, 2)));
	job_await(job, "summed", 3);
	await_status(job, cause);
	CHECK_CONTAINS(output, "Group \"" AWKWARD_NAME "\" has waited");
	CHECK(!strstr(strstr(output, cause) + 1, cause)); /* though two workers say it */
	CHECK_CONTAINS(output, formatted("     2      2  %-9s        4 MiB        4 MiB",
					 test_transport()));

	json_t *status = status_json(by_pid(job));

	CHECK_CONTAINS(json_string_value(item(status, "waits", 0, "kind")), "group");
	CHECK_CONTAINS(json_string_value(item(status, "waits", 0, "group")), AWKWARD_NAME);
	CHECK(json_is_null(item(status, "waits", 0, "key")));
	CHECK_EQ(json_integer_value(item(status, "waits", 0, "missing_worker")), 2);
	CHECK_CONTAINS(json_string_value(item(status, "nodes", 4, "state")), "running");
	CHECK_EQ(json_array_size(json_object_get(status, "links")), 3);
	CHECK_EQ(json_array_size(json_object_get(status, "worker_links")), 3);
	for (size_t i = 0; i < 3; i++) {
		CHECK_EQ(json_integer_value(item(status, "worker_links", i, "worker")), i);
		CHECK_EQ(json_integer_value(item(status, "worker_links", i, "peers")), 2);
		CHECK_EQ(json_integer_value(item(status, "worker_links", i, "bytes_sent")),
			 4 * MIB);
		CHECK_EQ(json_integer_value(item(status, "worker_links", i, "bytes_received")),
			 4 * MIB);
	}
	job_post(job, "seen");
	job_finish(job);
}

static void worker_1_misses_a_barrier(struct process *self)
{
	if (self->rank == 3)
		return;
	job_post(self->job, "open");
	if (self->rank == 1)
		job_await(self->job, "seen", 1);
	CHECK_OK(kvl_barrier(self->node));
}

TEST_ON(ON_SHM, status_names_who_a_barrier_waits_for_in_a_joint_job)
{
	struct job *job = job_start(JOB(.workers = 4, .body = worker_1_misses_a_barrier));

	process_finish(job_process(job, KVL_ROLE_WORKER, 3));
	await_status(job, "for worker 1; in it: workers 0, 2.");

	json_t *status = status_json(by_pid(job));
	const char *const states[] = {"running", "running",      "in a barrier",
				      "running", "in a barrier", "left"};

	for (size_t i = 0; i < 6; i++)
		CHECK_CONTAINS(json_string_value(item(status, "nodes", i, "state")), states[i]);
	job_post(job, "seen");
	job_finish(job);
}

static void idle(struct process *self)
{
	job_post(self->job, "open");
	job_await(self->job, "seen", 1);
	sum_once(self);
}

TEST_ON(ON_TCP, status_shows_a_start_that_lacks_a_worker)
{
	struct job *job = job_create(JOB(.workers = 2, .servers = 1, .body = idle));

	job_spawn_services(job);
	job_spawn(job, PROCESS(.rank = 1));
	await_status(job, "missing worker 0, with 1 of 2 workers joined");
	CHECK_CONTAINS(output, "been starting");
	job_spawn(job, PROCESS(.rank = 0));
	job_post(job, "seen");
	job_finish(job);
}

TEST_ON(ON_TCP, status_shows_stopped_nodes_and_harms_nothing)
{
	struct job *job = job_start(JOB(.workers = 2, .servers = 1, .body = idle));
	struct process *scheduler = job_process(job, KVL_ROLE_SCHEDULER, 0);

	job_await(job, "open", 2);
	process_stop(job_process(job, KVL_ROLE_SERVER, 0));

	json_t *status = status_json(formatted("%s --timeout 3", by_pid(job)));

	CHECK_CONTAINS(json_string_value(item(status, "nodes", 1, "state")), "no answer");
	process_stop(scheduler);
	CHECK_EQ(run_status(formatted("%s --timeout 1", by_pid(job))), 1);
	CHECK_CONTAINS(output, formatted("(pid %d) hasn't answered", scheduler->pid));
	process_continue(scheduler);
	process_continue(job_process(job, KVL_ROLE_SERVER, 0));
	job_post(job, "seen");
	job_finish(job);
}

/* Looking for a job, even another one, connects to every scheduler of the user's. */
TEST_ON(ON_TCP, status_that_waits_outlasts_others_that_come_and_go)
{
	struct job *job = job_start(JOB(.workers = 1, .servers = 1, .body = idle));
	struct process *server = job_process(job, KVL_ROLE_SERVER, 0);

	job_await(job, "open", 1);
	process_stop(server);

	FILE *waiting = start_status(by_pid(job));
	struct pollfd printed = {.fd = fileno(waiting), .events = POLLIN};

	for (int i = 0; i < 30 && poll(&printed, 1, 10) == 0; i++)
		CHECK_EQ(run_status("--pid 1"), 1);
	process_continue(server);
	CHECK_EQ(finish_status(waiting), 0);
	job_post(job, "seen");
	job_finish(job);
}

TEST_ON(ON_TCP, status_from_elsewhere_needs_the_token)
{
	struct job *job =
		job_start(JOB(.workers = 1, .servers = 1, .options = "token=right", .body = idle));
	const char *address = formatted("--scheduler 127.0.0.1:%d", job->port);

	job_await(job, "open", 1);
	setenv("KVLANE_TOKEN", "wrong", true);
	CHECK_EQ(run_status(address), 1);
	CHECK_CONTAINS(output, "token");
	setenv("KVLANE_TOKEN", "right", true);
	CHECK_EQ(json_array_size(json_object_get(status_json(address), "nodes")), 3);
	job_post(job, "seen");
	job_finish(job);
	CHECK_EQ(run_status(address), 1);
	CHECK_CONTAINS(output, "can't ask the scheduler");
}

/* In a network namespace of its own, where no other test's job can be seen. */
TEST_ON(ON_TCP, status_finds_the_only_job_and_watches_it_to_the_end)
{
	NEED_TWO_HOSTS();
	on_first_host(NULL);
	CHECK_EQ(run_status(""), 1);
	CHECK_CONTAINS(output, "you have no job");

	struct job *job = job_start(JOB(.workers = 1, .servers = 1, .body = idle));
	struct job *other = job_start(JOB(.workers = 1, .body = idle));

	job_await(job, "open", 1);
	job_await(other, "open", 1);
	CHECK_EQ(run_status(""), 1);
	CHECK_CONTAINS(output, "you have 2 jobs here");
	job_post(other, "seen");
	job_finish(other);

	/* NOLINTNEXTLINE(cert-env33-c) */
	FILE *watch = popen("'" KVLANE_PATH "' status --timeout 60 --watch", "r");

	CHECK(watch);
	while (!strstr(output, "B/s"))
		CHECK(fgets(output, sizeof(output), watch));
	job_post(job, "seen");
	job_finish(job);
	while (fgets(output, sizeof(output), watch))
		continue;
	CHECK_EQ(pclose(watch), 0);
}

enum { TRACED_PULLS = 3000 }; /* more than fit the trace's buffer */

static void pull_then_hang(struct process *self)
{
	kvl_key *key = declare_words(self, AWKWARD_NAME, 64, KVL_MODE_SYNC);
	uint32_t *words = alloc_words(self, 64, 1);

	for (int i = 0; i < TRACED_PULLS; i++)
		CHECK_OK(kvl_pull(key, words, 64, NULL));
	if (self->rank == 1)
		job_await(self->job, "seen", 1);
	CHECK_OK(kvl_push(key, words, 64, NULL));
}

static void check_trace(const char *path, size_t begun, size_t ended)
{
	json_t *events = json_load_file(path, 0, NULL);
	double earlier = 0;

	CHECK_EQ(json_array_size(events), 1 + begun + ended);
	for (size_t i = 1; i <= begun + ended; i++) {
		const char *phase, *name;
		double time;

		CHECK_OK(json_unpack(json_array_get(events, i), "{ss ss sF}", "ph", &phase, "name",
				     &name, "ts", &time));
		CHECK_EQ(*phase, i % 2 ? 'b' : 'e');
		CHECK_EQ(strcmp(name, AWKWARD_NAME), 0);
		CHECK(time >= earlier);
		earlier = time;
	}
	json_decref(events);
}

TEST_ON(ON_SHM, a_trace_is_whole_while_a_job_is_stuck_and_after_it)
{
	char folder[] = "/tmp/kvlane-trace-XXXXXX";

	CHECK(mkdtemp(folder));

	struct job *job = job_start(JOB(.workers = 2, .servers = 1, .body = pull_then_hang,
					.options = formatted("trace=%s/new", folder)));

	await_status(job, "for worker 1 in round 1");
	await_status(job, "for worker 1 in round 1");
	check_trace(formatted("%s/new/worker-0.json", folder), TRACED_PULLS + 1, TRACED_PULLS);
	job_post(job, "seen");
	job_finish(job);
	check_trace(formatted("%s/new/worker-0.json", folder), TRACED_PULLS + 1, TRACED_PULLS + 1);
	check_trace(formatted("%s/new/worker-1.json", folder), TRACED_PULLS + 1, TRACED_PULLS + 1);
	shell(formatted("rm -r %s", folder));

	kvl_node *node;

	CHECK_FAILS(kvl_open(&node, (const char *[]){formatted("trace=%s/new", folder), NULL}),
		    -ENOENT, "trace: can't make folder");
}
