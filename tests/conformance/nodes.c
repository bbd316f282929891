/* Nodes in their processes: what they say of themselves, threads, neighbours and forks. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"

static void check_refusal_of_workers_calls(kvl_node *node)
{
	kvl_queue *queue;
	kvl_key *key;
	void *buffer;

	CHECK_FAILS(kvl_declare(node, INT_KEY("key", 4), &key), -EPERM, "is for workers");
	CHECK_FAILS(kvl_barrier(node), -EPERM, "kvl_barrier");
	CHECK_FAILS(kvl_alloc(node, 4, &buffer), -EPERM, "kvl_alloc");
	CHECK_FAILS(kvl_free(node, &buffer), -EPERM, "kvl_free");
	CHECK_FAILS(kvl_register(node, &buffer, 4, 0), -EPERM, "kvl_register");
	CHECK_FAILS(kvl_unregister(node, &buffer), -EPERM, "kvl_unregister");
	CHECK_FAILS(kvl_submit(node, NULL, 0, NULL), -EPERM, "kvl_submit");
	CHECK_FAILS(kvl_wait(node, 1, 0), -EPERM, "kvl_wait");
	CHECK_FAILS(kvl_queue_open(node, &queue), -EPERM, "kvl_queue_open");
	CHECK(!kvl_transport(node, 0));
}

static void introduce(struct process *self)
{
	CHECK_EQ(kvl_node_role(self->node), self->plan.role);
	CHECK_EQ(kvl_rank(self->node), self->rank);
	CHECK_EQ(kvl_num_workers(self->node), 3);
	CHECK_EQ(kvl_num_servers(self->node), 2);
	CHECK_OK(strcmp(kvl_version(), formatted("%d.%d.%d", KVL_VERSION_MAJOR, KVL_VERSION_MINOR,
						 KVL_VERSION_PATCH)));
	if (self->plan.role != KVL_ROLE_WORKER) {
		check_refusal_of_workers_calls(self->node);
		return;
	}
	CHECK_FAILS(kvl_serve(self->node), -EPERM, "worker");
	CHECK(!kvl_transport(self->node, -1) && !kvl_transport(self->node, 2));
	CHECK_CONTAINS(kvl_error(), "no server 2");
}

TEST(every_role_knows_its_place_and_refuses_the_calls_of_others)
{
	struct job *job = job_create(JOB(.workers = 3, .servers = 2, .body = introduce));

	for (int rank = 3; rank-- > 0;)
		job_spawn(job, PROCESS(.rank = rank));
	for (int rank = 2; rank-- > 0;)
		job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .rank = rank, .body = introduce));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .body = introduce));
	job_finish(job);
}

static void exchange_once(kvl_node *node)
{
	struct model model = model_open(node, KVL_KEY(.name = "once", .count = BULK_BYTES));

	model_exchange(&model, EXCHANGE(.seed = 1));
	model_exchange(&model, EXCHANGE(.seed = 2, .src = PLAIN, .dst = REGISTERED));
	model_close(&model);
}

static void work_jointly(struct process *self)
{
	CHECK_EQ(kvl_num_servers(self->node), 1);
	CHECK_CONTAINS(kvl_transport(self->node, 0), self->rank ? test_transport() : "shm");
	exchange_once(self->node);
}

TEST(a_joint_job_has_one_server_on_a_host_which_its_own_worker_reaches_in_memory)
{
	run_job(JOB(.workers = 3, .body = work_jointly));
}

static void work_alone_twice_over(struct process *self)
{
	kvl_node *nodes[2];
	kvl_key *keys[2];
	kvl_request request;
	int32_t value;

	(void)self;
	for (int32_t i = 0; i < 2; i++) {
		CHECK_OK(kvl_open(&nodes[i], i ? (const char *[]){NULL} : NULL));
		CHECK_EQ(kvl_rank(nodes[i]), 0);
		CHECK_EQ(kvl_num_workers(nodes[i]), 1);
		CHECK_OK(kvl_barrier(nodes[i]));
		keys[i] = declare(nodes[i], INT_KEY("same name", 4));
		CHECK_OK(kvl_push(keys[i], &(int32_t){i + 1}, 4, NULL));
	}
	CHECK_FAILS(
		kvl_submit(nodes[1], &KVL_OP(.key = keys[0], .src = &value, .bytes = 4), 1, NULL),
		-EINVAL, "another node's");
	CHECK_OK(kvl_pull(keys[0], &value, sizeof(value), &request));
	CHECK_EQ(kvl_wait(nodes[1], request, 0), -EINVAL);
	CHECK_OK(kvl_wait(nodes[0], request, -1));
	CHECK_EQ(value, 1);

	CHECK_OK(kvl_abort(nodes[0], NULL));
	CHECK_FAILS(kvl_pull(keys[0], &value, sizeof(value), NULL), -ECANCELED, "aborted");
	CHECK_OK(kvl_close(nodes[0]));
	exchange_once(nodes[1]);
	CHECK_OK(kvl_close(nodes[1]));
}

TEST(two_jobs_alone_in_one_process_share_nothing)
{
	struct job *job = job_create(JOB(.workers = 1));

	job_spawn(job, PROCESS(.main = work_alone_twice_over));
	job_finish(job);
}

enum { THREADS = 6 };

struct thread {
	pthread_t id;
	struct process *process;
	int index;
};

static void run_threads(struct process *self, void *(*function)(void *))
{
	struct thread threads[THREADS];

	for (int i = 0; i < THREADS; i++) {
		threads[i] = (struct thread){.process = self, .index = i};
		CHECK_OK(pthread_create(&threads[i].id, NULL, function, &threads[i]));
	}
	for (int i = 0; i < THREADS; i++)
		CHECK_OK(pthread_join(threads[i].id, NULL));
}

static void *be_a_node(void *argument)
{
	static const struct process_plan plans[THREADS] = {
		{.role = KVL_ROLE_WORKER, .rank = 0}, {.role = KVL_ROLE_WORKER, .rank = 1},
		{.role = KVL_ROLE_WORKER, .rank = 2}, {.role = KVL_ROLE_SERVER, .rank = 0},
		{.role = KVL_ROLE_SERVER, .rank = 1}, {.role = KVL_ROLE_SCHEDULER},
	};
	const struct thread *thread = argument;
	kvl_node *node;

	CHECK_OK(job_open_node(thread->process->job, &plans[thread->index], &node));
	if (kvl_node_role(node) == KVL_ROLE_WORKER)
		exchange_once(node);
	CHECK_OK(kvl_close(node)); /* the others serve with no call of kvl_serve */
	return NULL;
}

static void be_a_whole_job(struct process *self)
{
	run_threads(self, be_a_node);
}

TEST(a_whole_job_runs_in_one_process)
{
	struct job *job = job_create(JOB(.workers = 3, .servers = 2));

	job_spawn(job, PROCESS(.main = be_a_whole_job));
	job_finish(job);
}

enum { TURNS = 30 };

static void add_one(kvl_node *node, kvl_key *counter, int way)
{
	const int32_t one = 1;
	kvl_request request;
	int status;

	if (way == 0) {
		CHECK_OK(kvl_push(counter, &one, sizeof(one), NULL));
	} else if (way == 1) {
		run_op(node, KVL_OP(.key = counter, .src = &one, .bytes = sizeof(one)));
	} else {
		CHECK_OK(kvl_push(counter, &one, sizeof(one), &request));
		while ((status = kvl_wait(node, request, 1)) == -EAGAIN)
			continue;
		CHECK_OK(status);
	}
}

static kvl_key *declare_counter(kvl_node *node)
{
	return declare(node,
		       INT_KEY("counter", 4, .mode = KVL_MODE_ASYNC, .update = KVL_UPDATE_ADD));
}

static void *work_beside_other_threads(void *argument)
{
	const struct thread *thread = argument;
	kvl_node *node = thread->process->node;
	kvl_key *counter = declare_counter(node);
	struct model own = model_open(node, KVL_KEY(.name = formatted("thread %d", thread->index),
						    .count = (size_t)8 << 2 * thread->index));

	CHECK_EQ(kvl_wait(node, 0, -2 - thread->index), -EINVAL);
	job_post(thread->process->job, "failed calls");
	job_await(thread->process->job, "failed calls", 2 * THREADS);
	CHECK_CONTAINS(kvl_error(), formatted("timeout_ms is %d", -2 - thread->index));

	for (int turn = 0; turn < TURNS; turn++) {
		model_exchange(&own, EXCHANGE(.seed = turn, .src = turn % MEMORY_KINDS,
					      .dst = thread->index % MEMORY_KINDS));
		add_one(node, counter, (turn + thread->index) % 3);
	}
	CHECK_OK(kvl_barrier(node));
	model_close(&own);
	CHECK_OK(kvl_undeclare(counter));
	return NULL;
}

static void work_in_threads(struct process *self)
{
	kvl_key *counter = declare_counter(self->node);
	int32_t total;

	run_threads(self, work_beside_other_threads);
	CHECK_OK(kvl_pull(counter, &total, sizeof(total), NULL));
	CHECK_EQ(total, 2 * THREADS * TURNS);
}

TEST(many_threads_share_a_node)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = work_in_threads));
}

TEST(many_threads_share_a_node_that_spins_and_serves)
{
	run_job(JOB(.workers = 2, .options = "spin_us=50", .body = work_in_threads));
}

/* Thread 0 aborts; the others wait in a barrier, on a queue or for a round. */
static void *block_or_abort(void *argument)
{
	const struct thread *thread = argument;
	struct job *job = thread->process->job;
	kvl_node *node = thread->process->node;
	kvl_key *key = declare(node, INT_KEY(formatted("%d", thread->index), 4));
	struct kvl_event event;
	kvl_queue *queue;

	CHECK_OK(kvl_queue_open(node, &queue));
	job_post(job, "about to block");
	if (thread->index == 0) {
		job_await(job, "stalled", 1);
		CHECK_OK(kvl_abort(node, "enough"));
	} else if (thread->index <= 2) {
		CHECK_FAILS(kvl_barrier(node), -ECANCELED, "enough");
	} else if (thread->index == 3) {
		CHECK_FAILS(kvl_queue_poll(queue, &event, 1, -1), -ECANCELED, "enough");
	} else {
		CHECK_FAILS(kvl_push(key, NULL, 4, NULL), -ECANCELED, "enough");
	}
	return NULL;
}

static void block_in_threads(struct process *self)
{
	if (self->rank == 0) {
		run_threads(self, block_or_abort);
		job_post(self->job, "woken");
	} else {
		job_await(self->job, "woken", 1);
		CHECK_FAILS(kvl_barrier(self->node), -ECONNRESET, "enough");
	}
}

TEST(an_abort_wakes_every_blocked_thread)
{
	struct job *job = job_start(JOB(.workers = 2, .servers = 1, .options = "stall_warning=0.1",
					.body = block_in_threads, .end_status = -ECONNRESET));
	struct process *worker = job_process(job, KVL_ROLE_WORKER, 0);

	job_await(job, "about to block", THREADS);
	process_await_log(worker, "a barrier has waited");
	process_await_log(worker, "on a queue with no ops pending");
	process_await_log(worker, "for worker 1 in round 1");
	job_post(job, "stalled");
	job_finish(job);
}

static void call_from_a_child(kvl_node *node, kvl_key *key, kvl_queue *queue, void *buffer)
{
	struct kvl_event event;

	CHECK_FAILS(kvl_push(key, &event, 4, NULL), -EPERM, "forked child");
	CHECK_EQ(kvl_undeclare(key), -EPERM);
	CHECK_EQ(kvl_declare(node, INT_KEY("child's", 4), &key), -EPERM);
	CHECK_EQ(kvl_free(node, buffer), -EPERM);
	CHECK_EQ(kvl_alloc(node, 4, &buffer), -EPERM);
	CHECK_EQ(kvl_wait(node, 1, 0), -EPERM);
	CHECK_EQ(kvl_queue_poll(queue, &event, 1, 0), -EPERM);
	CHECK_EQ(kvl_queue_close(queue), -EPERM);
	CHECK_EQ(kvl_barrier(node), -EPERM);
	CHECK_EQ(kvl_abort(node, NULL), -EPERM);
	CHECK_EQ(kvl_close(node), -EPERM);
}

static void fork_between_pushes(struct process *self)
{
	static int32_t registered[BULK_BYTES / sizeof(int32_t)];
	kvl_key *key = declare(self->node, INT_KEY("forked", BULK_BYTES));
	int32_t *sum = alloc_ints(self->node, BULK_BYTES, 0);
	kvl_queue *queue;
	int status;

	CHECK_OK(kvl_queue_open(self->node, &queue));
	CHECK_OK(kvl_register(self->node, registered, BULK_BYTES, 0));
	for (int32_t turn = 1; turn <= 3; turn++) {
		pid_t child = fork();

		if (child == 0) {
			CHECK_INTS(registered, BULK_BYTES, turn - 1);
			call_from_a_child(self->node, key, queue, sum);
			_exit(0);
		}
		/* The device must see this write, though the pages were copy-on-write just now. */
		fill_ints(registered, BULK_BYTES, turn);
		CHECK_EQ(waitpid(child, &status, 0), child);
		CHECK_OK(status);
		CHECK_OK(kvl_pushpull(key, registered, sum, BULK_BYTES, NULL));
		CHECK_INTS(sum, BULK_BYTES, 2 * turn);
	}
}

TEST(a_forked_child_gets_errors_and_does_no_harm)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = fork_between_pushes));
}
