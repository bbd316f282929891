/*
 * Runs one small job to see where a node asks for memory, descriptors and threads, and then once
 * more for each such call, which fails. Every node must end with right sums or with an error that
 * says why, and hold nothing afterwards.
 */
#include <stdio.h>
#include <string.h>

#include "internal.h"
#include "scarcity.h"

enum { WORKERS = 2, SMALL = 16, LARGE = 20000, ROWS = 3, ROW_WIDTH = 4 };
enum { STRIPED_BYTES = 2 << 20 };

/* The node that is short. */
struct victim {
	enum kvl_role role;
	int rank, servers;
	bool in_group;   /* its work is in a group, and it is short only from then on */
	bool on_objects; /* likewise */
};

struct run {
	struct shortage shortage;
	struct victim victim;
	atomic_bool opened[MAX_PROCESSES], gave_up[MAX_PROCESSES], one_was_refused;
	atomic_int errors, right_sums;
};

static struct run *run_of(const struct process *process)
{
	return process->job->shared;
}

static bool is_short(const struct process *process)
{
	const struct victim *victim = &run_of(process)->victim;

	return process->plan.role == victim->role && process->rank == victim->rank;
}

static int index_of(const struct process *process)
{
	return (int)(process - process->job->processes);
}

static bool succeeds(const struct process *self, int status)
{
	if (!status)
		return true;
	fprintf(stderr, "error %d: %s\n", status, kvl_error());
	CHECK(status < 0 && status != -EAGAIN && status != -ETIMEDOUT && *kvl_error());
	CHECK(run_of(self)->shortage.has_begun);
	run_of(self)->errors++;
	return false;
}

/* For calls whose failure changes nothing. */
#define succeeds_in_two_tries(self, call) (succeeds(self, call) || succeeds(self, call))

static void fill(const struct process *self, float *values, size_t count)
{
	for (size_t i = 0; i < count; i++)
		values[i] = (float)((i + 1) * (self->rank + 1));
}

static bool check_sums(const float *values, size_t count)
{
	for (size_t i = 0; i < count; i++)
		CHECK(values[i] == (float)((i + 1) * WORKERS * (WORKERS + 1)) / 2);
	return true;
}

static bool sum_value(struct process *self, const char *name, float *values, size_t count)
{
	kvl_key *key;

	fill(self, values, count);
	return succeeds_in_two_tries(
		       self,
		       kvl_declare(self->node, KVL_KEY(.name = name, .count = count), &key)) &&
	       succeeds(self, kvl_pushpull(key, values, values, count * sizeof(float), NULL)) &&
	       check_sums(values, count);
}

static bool sum_rows(struct process *self)
{
	static const uint64_t ids[ROWS] = {5, 1, 900};
	static float rows[ROWS * ROW_WIDTH];
	const struct kvl_key_spec *spec =
		KVL_KEY(.name = "table", .count = ROW_WIDTH, .flags = KVL_KEY_TABLE);
	kvl_key *key;

	fill(self, rows, ROWS * ROW_WIDTH);
	return succeeds_in_two_tries(self, kvl_declare(self->node, spec, &key)) &&
	       succeeds(self, kvl_pushpull_rows(key, ids, ROWS, rows, rows, sizeof(rows), NULL)) &&
	       check_sums(rows, ROWS * ROW_WIDTH);
}

/* An updater with state, and a request that is waited for. */
static bool take_a_step(struct process *self)
{
	static float value = 1;
	kvl_request request;
	kvl_key *key;

	if (!succeeds_in_two_tries(
		    self, kvl_declare(self->node, KVL_KEY(.name = "sgd", .count = 1), &key)) ||
	    !succeeds(self, kvl_set_updater(key, KVL_UPDATER(.learning_rate = 1, .momentum = 0.5),
					    NULL)) ||
	    !succeeds(self, kvl_pushpull(key, &value, &value, sizeof(value), &request)) ||
	    !succeeds(self, kvl_wait(self->node, request, -1)))
		return false;
	CHECK(value == -WORKERS);
	return true;
}

/* Ops of two strands, whose threads start now. */
static bool submit_a_batch(struct process *self)
{
	kvl_key *key;
	const struct kvl_op ops[] = {
		KVL_OP(.kind = KVL_OP_DECLARE, .src = KVL_KEY(.name = "late", .count = 1),
		       .dst = &key),
		KVL_OP(.kind = KVL_OP_BARRIER),
	};

	return succeeds(self, kvl_submit(self->node, ops, 2, NULL));
}

/* Worker 1's first message arrives before its receive. */
static bool use_a_group(struct process *self)
{
	static float values[LARGE];
	const struct kvl_part sends[WORKERS] = {{values, 4}, {values + 1, 4}};
	const struct kvl_room receives[WORKERS] = {{values + 2, 4}, {values + 3, 4}};
	kvl_group *group;

	fill(self, values, LARGE);
	if (is_short(self))
		scarcity_change(&run_of(self)->shortage);
	if (!succeeds_in_two_tries(self, kvl_group_open(self->node, "all", NULL, 0, &group)) ||
	    (self->rank && !succeeds(self, kvl_group_send(group, values, 4, 0, 7, NULL))) ||
	    !succeeds(self,
		      kvl_allreduce(group, values, values, SMALL, KVL_F32, KVL_REDUCE_SUM, NULL)) ||
	    !succeeds(self, kvl_allreduce(group, values + SMALL, values + SMALL, LARGE - SMALL,
					  KVL_F32, KVL_REDUCE_SUM, NULL)) ||
	    !check_sums(values, LARGE) ||
	    !succeeds(self, kvl_alltoall(group, sends, receives, NULL)))
		return false;
	if (self->rank)
		return succeeds(self, kvl_group_send(group, values, sizeof(values), 0, 8, NULL));
	return succeeds(self, kvl_group_receive(group, values, 4, 1, 7, NULL, NULL)) &&
	       succeeds(self, kvl_group_receive(group, values, sizeof(values), 1, 8, NULL, NULL)) &&
	       succeeds(self, kvl_group_close(group));
}

static bool use_keys(struct process *self)
{
	static float plain[LARGE];
	void *shared;

	return sum_value(self, "inline", plain, SMALL) &&
	       sum_value(self, "streamed", plain, LARGE) &&
	       succeeds_in_two_tries(self, kvl_alloc(self->node, sizeof(plain), &shared)) &&
	       sum_value(self, "direct", shared, LARGE) && sum_rows(self) && take_a_step(self) &&
	       submit_a_batch(self);
}

static bool put_and_get(struct process *self, size_t bytes)
{
	static char src[STRIPED_BYTES], dst[STRIPED_BYTES];
	const struct kvl_part parts[] = {{src, 1}, {src + 1, bytes - 1}};
	struct kvl_object_info info;
	kvl_node *node = self->node;

	memset(src, (int)(bytes % 251), bytes);
	if (!succeeds_in_two_tries(self, kvl_put(node, "x", parts, 2, NULL)) ||
	    !succeeds_in_two_tries(
		    self, kvl_get_parts(node, "x", &(struct kvl_room){dst, bytes}, 1, &info, NULL)))
		return false;
	CHECK(info.bytes == bytes && memcmp(src, dst, bytes) == 0);
	return true;
}

static bool holds_nothing(void *subject)
{
	const struct process *self = subject;
	struct kvl_object_usage usage;

	return !succeeds(self, kvl_get_object_usage(self->node, &usage, NULL)) || !usage.held_bytes;
}

static bool use_objects(struct process *self)
{
	struct kvl_object_entry entries[2];
	kvl_node *node = self->node;
	size_t count = 2;
	kvl_object *object;

	if (self->rank)
		return true;
	job_await(self->job, "short", 1);
	if (!put_and_get(self, SMALL) || !put_and_get(self, STRIPED_BYTES) ||
	    !succeeds_in_two_tries(self, kvl_await_version(node, "x", 0, -1, NULL, NULL)) ||
	    !succeeds_in_two_tries(self, kvl_object_open(node, "x", &object, NULL, NULL)) ||
	    !put_and_get(self, 4 * LARGE) || !succeeds(self, kvl_object_close(object, NULL)) ||
	    !succeeds_in_two_tries(self, kvl_list(node, NULL, NULL, entries, &count, NULL)) ||
	    !succeeds_in_two_tries(self, kvl_delete(node, "x", NULL)))
		return false;
	CHECK_EQ(count, 1);
	job_await_condition(self->job, holds_nothing, self, "the servers to free every version");
	return true;
}

static void work(struct process *self)
{
	const struct victim *victim = &run_of(self)->victim;

	if (victim->in_group     ? use_a_group(self)
	    : victim->on_objects ? use_objects(self)
				 : use_keys(self))
		run_of(self)->right_sums++;
	else
		CHECK_OK(kvl_abort(self->node, "a call failed"));
}

static void live(struct process *self)
{
	static struct shortage none;
	struct run *run = run_of(self);
	bool is_spared_the_start = run->victim.in_group || run->victim.on_objects;

	scarcity_begin(is_short(self) && !is_spared_the_start ? &run->shortage : &none);
	if (succeeds(self, job_open_node(self->job, &self->plan, &self->node))) {
		run->opened[index_of(self)] = true;
		if (is_short(self) && run->victim.on_objects) {
			scarcity_change(&run->shortage);
			job_post(self->job, "short");
		}
		if (self->plan.role == KVL_ROLE_WORKER)
			work(self);
		else
			succeeds(self, kvl_serve(self->node));
		succeeds(self, kvl_close(self->node));
	} else {
		CHECK(!self->node);
		run->gave_up[index_of(self)] = true;
	}
	scarcity_check_nothing_is_held();
	if (strstr(kvl_error(), "the scheduler refused this node"))
		run->one_was_refused = true;
}

static bool has_ended_or_refused(void *subject)
{
	const struct process *process = subject;

	return process->ended || run_of(process)->one_was_refused;
}

/* The place of a node that gives up before it has joined stays open until start_timeout. */
static void finish(struct job *job)
{
	struct run *run = job->shared;
	bool one_gave_up = false;

	job_await_condition(job, has_ended_or_refused,
			    job_process(job, run->victim.role, run->victim.rank),
			    "the end of the node that is short");
	for (int i = 0; i < job->process_count; i++)
		one_gave_up |= run->gave_up[i];
	for (int i = 0; one_gave_up && i < job->process_count; i++)
		if (!run->opened[i] && !run->gave_up[i])
			process_kill(&job->processes[i]);
	job_finish(job);
}

static bool a_log_names_the_shortage(const struct job *job)
{
	for (int i = 0; i < job->process_count; i++) {
		const char *log = process_log(&job->processes[i]);

		if (strstr(log, "memory") || strstr(log, "ulimit"))
			return true;
	}
	return false;
}

/* The result is valid until the next call. */
static const struct run *run_short(struct victim victim, const void *address, unsigned turn,
				   bool lasting)
{
	jobs_destroy();

	struct job *job =
		job_create(JOB(.workers = WORKERS, .servers = victim.servers,
			       .options = victim.on_objects ? "lanes=2 pool_bytes=1M spin_us=0"
							    : "lanes=1 pool_bytes=1M spin_us=0"));
	struct run *run = job->shared;

	run->victim = victim;
	run->shortage.address = address;
	run->shortage.turn = turn;
	run->shortage.lasting = lasting;
	if (victim.servers) {
		job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .main = live));
		job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .main = live));
	}
	for (int rank = 0; rank < WORKERS; rank++)
		job_spawn(job, PROCESS(.rank = rank, .main = live));
	finish(job);
	CHECK(run->errors ? a_log_names_the_shortage(job) : run->right_sums == WORKERS);
	return run;
}

static void fail_each_call(struct victim victim, bool lasting)
{
	const struct shortage census = run_short(victim, NULL, 0, false)->shortage;
	const struct site *site = census.sites;
	unsigned calls = 0, failed = 0, errors = 0;

	for (; site->address; site++) {
		for (unsigned turn = 1; turn <= site->count; turn++) {
			const struct run *run = run_short(victim, site->address, turn, lasting);

			calls++;
			failed += run->shortage.has_begun; /* timing may spare a run the call */
			errors += run->errors > 0;
		}
	}
	note("%u of %u calls from %td places were failed; %u runs had an error", failed, calls,
	     site - census.sites, errors);
	CHECK(errors > 0);
}

#define TEST_NODE(name, ...)                                                                       \
	TEST(name##_is_short_once)                                                                 \
	{                                                                                          \
		fail_each_call((struct victim){__VA_ARGS__}, false);                               \
	}                                                                                          \
	TEST(name##_stays_short)                                                                   \
	{                                                                                          \
		fail_each_call((struct victim){__VA_ARGS__}, true);                                \
	}

TEST_NODE(a_worker, .role = KVL_ROLE_WORKER, .servers = 1)
TEST_NODE(a_server, .role = KVL_ROLE_SERVER, .servers = 1)
TEST_NODE(the_scheduler, .role = KVL_ROLE_SCHEDULER, .servers = 1)
TEST_NODE(a_worker_that_plays_every_role, .role = KVL_ROLE_WORKER, .servers = 0)
TEST_NODE(a_member_that_listens, .role = KVL_ROLE_WORKER, .servers = 1, .in_group = true)
TEST_NODE(a_member_that_dials, .role = KVL_ROLE_WORKER, .rank = 1, .servers = 1, .in_group = true)
TEST_NODE(a_worker_with_objects, .role = KVL_ROLE_WORKER, .servers = 1, .on_objects = true)
TEST_NODE(a_server_of_objects, .role = KVL_ROLE_SERVER, .servers = 1, .on_objects = true)
