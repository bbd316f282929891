/* A write with a ticket gets through, whatever happens between its steps. */
#include "store.h"

#define BYTES STRIPED_BYTES

enum { ROWS = 16, ROWS_BYTES = ROWS * sizeof(int32_t) };

/* Each server has one stripe of the first key, and server 0 has the first stripe. */
static struct job *create_job(int workers, const char *options, process_function *body)
{
	struct job *job =
		job_create(JOB(.workers = workers, .servers = 2, .options = options, .body = body));

	job_spawn_services(job);
	return job;
}

static struct job *start_job(int workers, const char *options, process_function *body)
{
	struct job *job = create_job(workers, options, body);

	for (int rank = 0; rank < workers; rank++)
		job_spawn(job, PROCESS(.rank = rank));
	return job;
}

static kvl_key *declare_probe(struct process *self)
{
	return declare(self->node, INT_KEY("probe", 4, .mode = KVL_MODE_ASYNC));
}

/* Returns once an earlier write has got its ticket, and server 0 has the step after that. */
static void reach_server_0(kvl_key *probe)
{
	int32_t word;

	for (int step = 0; step < 2; step++)
		CHECK_OK(kvl_pull(probe, &word, sizeof(word), NULL));
}

/* A key is made after the servers have carried out the scheduler's earlier orders. */
static void let_servers_catch_up(struct process *self)
{
	declare(self->node, INT_KEY("later", BYTES));
}

static void check_value(struct process *self, kvl_key *key, int32_t expected)
{
	int32_t *value = alloc_ints(self->node, BYTES, 0);

	CHECK_OK(kvl_pull(key, value, BYTES, NULL));
	CHECK_INTS(value, BYTES, expected);
}

static kvl_request start_set_and_push(struct process *self, kvl_key *table)
{
	int32_t *ones = alloc_ints(self->node, ROWS_BYTES, 1);
	const struct kvl_op ops[] = {
		KVL_OP(.kind = KVL_OP_SET, .key = table, .src = ones, .bytes = ROWS_BYTES),
		KVL_OP(.kind = KVL_OP_PUSH, .key = table, .src = ones, .bytes = ROWS_BYTES),
	};
	kvl_request request;

	CHECK_OK(kvl_submit(self->node, ops, ARRAY_SIZE(ops), &request));
	return request;
}

static void check_rows(kvl_key *table, int32_t expected)
{
	int32_t rows[ROWS];

	CHECK_OK(kvl_pull_row_range(table, 0, ROWS, rows, sizeof(rows), NULL));
	CHECK_INTS(rows, sizeof(rows), expected);
}

static void set_at_the_bound(struct process *self)
{
	kvl_key *table =
		declare(self->node, INT_KEY("t", 4, .flags = KVL_KEY_TABLE, .mode = KVL_MODE_ASYNC,
					    .update = KVL_UPDATE_ADD, .staleness = 1));
	kvl_key *probe = declare_probe(self);
	kvl_request request = 0;

	if (self->rank == 0) {
		CHECK_OK(kvl_push_rows(table, NULL, 0, NULL, 0, NULL));
		request = start_set_and_push(self, table);
		reach_server_0(probe);
	}
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(request ? kvl_wait(self->node, request, -1)
			 : kvl_push_rows(table, NULL, 0, NULL, 0, NULL));
	CHECK_OK(kvl_barrier(self->node));
	check_rows(table, 2);
}

TEST_ON(ON_HOST, a_set_does_not_wait_for_a_push_behind_it_that_is_at_the_staleness_bound)
{
	job_finish(start_job(2, "lanes=1", set_at_the_bound));
}

static kvl_key *declare_unset(struct process *self)
{
	return declare(self->node, INT_KEY("w", BYTES, .flags = KVL_KEY_NEEDS_INIT,
					   .mode = KVL_MODE_ASYNC, .update = KVL_UPDATE_ADD));
}

static void save_and_then_initialise(struct process *self)
{
	kvl_key *key = declare_unset(self);

	job_await(self->job, "pushing", 1);
	CHECK_OK(kvl_save(self->node, in_scratch("run"), NULL, 0));
	CHECK_OK(kvl_set(key, alloc_ints(self->node, BYTES, 5), BYTES, NULL));
	CHECK_OK(kvl_barrier(self->node));
	check_value(self, key, 7);
}

static void push_too_early(struct process *self)
{
	kvl_key *key = declare_unset(self), *probe = declare_probe(self);
	int32_t *ones = alloc_ints(self->node, BYTES, 1);
	kvl_request requests[2];

	CHECK_OK(kvl_set(probe, ones, sizeof(*ones), NULL)); /* so it has a lease */
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		CHECK_OK(kvl_push(key, ones, BYTES, &requests[i]));
	job_post(self->job, "pushing");
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
	CHECK_OK(kvl_barrier(self->node));
}

TEST_ON(ON_HOST, an_observers_push_that_awaits_a_first_value_holds_up_no_checkpoint)
{
	make_scratch();

	struct job *job = create_job(2, "lanes=1", save_and_then_initialise);

	job_spawn(job, PROCESS(.rank = 0));
	job_spawn(job, PROCESS(.rank = 1, .options = "observer=on", .body = push_too_early));
	job_finish(job);
}

static void run_rounds_and_admit(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("w", BYTES));

	for (int round = 0; round < 3; round++)
		CHECK_OK(kvl_push(key, NULL, BYTES, NULL));
	job_post(self->job, "trained");
	while (kvl_num_members(self->node) == 1)
		CHECK_OK(kvl_barrier(self->node));
	job_post(self->job, "admitted");
	job_await(self->job, "set", 1);
	check_value(self, key, 9);
}

static void set_from_outside(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("w", BYTES)), *probe = declare_probe(self);
	kvl_request request;

	ask_for_stop(self); /* of server 1 */
	CHECK_OK(kvl_set(key, alloc_ints(self->node, BYTES, 9), BYTES, &request));
	reach_server_0(probe);
	ask_for_stop(self);
	CHECK_OK(kvl_wait(self->node, request, -1));
	job_post(self->job, "set");
}

static void become_a_member(struct process *self)
{
	CHECK_OK(kvl_barrier(self->node));
}

TEST_ON(ON_HOST, a_latecomers_set_gets_through_while_another_becomes_a_member)
{
	struct job *job = start_job(1, "lanes=1 max_workers=3", run_rounds_and_admit);
	struct process *server = job_process(job, KVL_ROLE_SERVER, 1);

	job_await(job, "trained", 1);

	struct process *setter = job_spawn(job, PROCESS(.rank = 1, .body = set_from_outside));

	stop_when_asked(server);
	stop_when_asked(setter);
	process_continue(server);
	job_spawn(job, PROCESS(.rank = 2, .body = become_a_member));
	job_await(job, "admitted", 1);
	process_continue(setter);
	job_finish(job);
}

/* A lane gets at such memory only through the worker, so a set from it dies with the worker. */
static void start_set_and_await_death(struct process *self, kvl_key *key, int32_t value)
{
	static int32_t plain[BYTES / sizeof(int32_t)];
	kvl_request request;

	fill_ints(plain, BYTES, value);
	ask_for_stop(self);
	CHECK_OK(kvl_set(key, plain, BYTES, &request));
	job_post(self->job, "doomed");
	job_await(self->job, "never", 1);
}

static void replace_a_chief(struct process *self)
{
	kvl_key *key = declare_unset(self), *probe = declare_probe(self);
	int32_t *array = alloc_ints(self->node, BYTES, self->rank ? 5 : 1), first;
	kvl_request request = 0;

	CHECK_OK(kvl_barrier(self->node));
	if (self->rank == 2)
		start_set_and_await_death(self, key, 5);
	CHECK_OK(kvl_submit(self->node,
			    &KVL_OP(.kind = KVL_OP_PULL, .key = key, .dst = &first, .bytes = 4), 1,
			    NULL));
	job_post(self->job, "half set");
	CHECK_OK(kvl_barrier(self->node));
	let_servers_catch_up(self);
	if (self->rank == 0) {
		CHECK_OK(kvl_push(key, array, BYTES, &request));
		reach_server_0(probe);
	}
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(request ? kvl_wait(self->node, request, -1)
			 : kvl_set_once(key, array, BYTES, NULL));
	CHECK_OK(kvl_barrier(self->node));
	check_value(self, key, 6);
}

TEST_ON(ON_HOST, a_first_value_whose_setter_died_can_be_completed_while_pushes_wait_for_it)
{
	struct job *job = start_job(3, "lanes=1 max_workers=3", replace_a_chief);
	struct process *server = job_process(job, KVL_ROLE_SERVER, 1);

	stop_when_asked(server);
	job_await(job, "half set", 2);
	process_kill(job_process(job, KVL_ROLE_WORKER, 2));
	process_continue(server);
	job_finish(job);
}

/* Workers 0 and 1 write 10 and 11. */
static struct two_writes {
	int (*calls[2])(kvl_key *key, const void *src, size_t bytes, kvl_request *request);
	int32_t result;
} writes;

/* The tickets go to workers 2, 0 and 1, but worker 1's value arrives before worker 0's. */
static void write_behind_a_doomed_worker(struct process *self)
{
	kvl_key *key = declare(
		self->node, INT_KEY("w", BYTES, .mode = KVL_MODE_ASYNC, .update = KVL_UPDATE_ADD));
	kvl_key *probe = declare_probe(self);
	int32_t *mine = alloc_ints(self->node, BYTES, 10 + self->rank);
	kvl_request request;

	CHECK_OK(kvl_barrier(self->node));
	if (self->rank == 2)
		start_set_and_await_death(self, key, 12);
	if (self->rank == 0) {
		job_await(self->job, "has a ticket", 1);
		ask_for_stop(self); /* of server 0 */
		CHECK_OK(writes.calls[self->rank](key, mine, BYTES, &request));
		ask_for_stop(self);
	} else {
		for (int tickets = 1; tickets <= 2; tickets++) {
			job_await(self->job, "has asked", tickets);
			reach_server_0(probe);
			job_post(self->job, "has a ticket");
		}
		CHECK_OK(writes.calls[self->rank](key, mine, BYTES, &request));
	}
	reach_server_0(probe);
	job_post(self->job, "waits");
	CHECK_OK(kvl_wait(self->node, request, -1));
	CHECK_OK(kvl_barrier(self->node));
	check_value(self, key, writes.result);
}

static void run_behind_a_doomed_worker(struct two_writes plan)
{
	writes = plan;

	struct job *job = start_job(3, "lanes=1 max_workers=3", write_behind_a_doomed_worker);
	struct process *server = job_process(job, KVL_ROLE_SERVER, 0);
	struct process *doomed = job_process(job, KVL_ROLE_WORKER, 2);
	struct process *slow = job_process(job, KVL_ROLE_WORKER, 0);

	stop_when_asked(server);
	job_await(job, "doomed", 1);
	process_stop(doomed);
	process_continue(server);
	job_post(job, "has asked");
	stop_when_asked(server);
	stop_when_asked(slow);
	process_continue(server);
	job_post(job, "has asked");
	job_await(job, "waits", 1);
	process_continue(slow);
	job_await(job, "waits", 2);
	process_kill(doomed);
	job_finish(job);
}

TEST_ON(ON_HOST, writes_that_wait_for_a_lost_workers_go_by_their_tickets_and_not_by_arrival)
{
	run_behind_a_doomed_worker((struct two_writes){{kvl_set, kvl_set}, 11});
	run_behind_a_doomed_worker((struct two_writes){{kvl_set, kvl_push}, 21});
	run_behind_a_doomed_worker((struct two_writes){{kvl_push, kvl_set}, 11});
}

/* The root's broadcast is behind more pushes than its ring to the stopped server 1 holds. */
static void broadcast_to_one_stripe(struct process *self, kvl_key *key, kvl_key *filler)
{
	int32_t *fives = alloc_ints(self->node, BYTES, 5);
	kvl_request request;

	ask_for_stop(self);
	for (int push = 0; push < 1000; push++)
		CHECK_OK(kvl_push(filler, fives, 4 * KiB, &request));
	CHECK_OK(kvl_broadcast(key, fives, BYTES, self->rank, &request));
	job_await(self->job, "never", 1);
}

static void set_after_half_a_broadcast(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("w", BYTES));
	int32_t *array = alloc_ints(self->node, BYTES, 9), first = 0;

	declare_probe(self); /* so that the next key is on server 1 */

	kvl_key *filler = declare(self->node, INT_KEY("filler", 4 * KiB, .mode = KVL_MODE_ASYNC));

	CHECK_OK(kvl_barrier(self->node));
	if (self->rank == 0) {
		CHECK_FAILS(kvl_broadcast(key, array, BYTES, 1, NULL), -EINVAL, "has left");
	} else if (self->rank == 1) {
		broadcast_to_one_stripe(self, key, filler);
	} else {
		while (!first)
			CHECK_OK(kvl_submit(
				self->node,
				&KVL_OP(.kind = KVL_OP_PULL, .key = key, .dst = &first, .bytes = 4),
				1, NULL));
		job_post(self->job, "half done");
	}
	CHECK_OK(kvl_barrier(self->node));
	if (self->rank == 2)
		CHECK_OK(kvl_set(key, array, BYTES, NULL));
	CHECK_OK(kvl_barrier(self->node));
	check_value(self, key, 9);
}

TEST_ON(ON_SHM, an_observers_set_gets_through_after_a_round_that_only_one_stripe_refused)
{
	struct job *job = create_job(3, "lanes=1 max_workers=3", set_after_half_a_broadcast);
	struct process *server = job_process(job, KVL_ROLE_SERVER, 1);

	for (int rank = 0; rank < 3; rank++)
		job_spawn(job, PROCESS(.rank = rank, .options = rank < 2 ? NULL : "observer=on"));
	stop_when_asked(server);
	job_await(job, "half done", 1);
	process_kill(job_process(job, KVL_ROLE_WORKER, 1));
	process_continue(server);
	job_finish(job);
}
