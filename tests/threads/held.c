/*
 * One thread is held inside something slow, for as long as it takes the others to show that they
 * aren't held with it. The linker puts a trap before each such function of the library.
 */
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "harness.h"
#include "link/poll_group.h"
#include "sum/sum.h"
#include "worker/dispatcher.h"

/* A push of LARGE is too much to compress under the lock; VAST is more staging than is kept. */
enum { SMALL = 256, LARGE = 1 << 20, VAST = 33 << 20 };

static struct {
	struct job *job;
	_Atomic(const char *) function;
	atomic_int passes; /* calls to let through first */
	int sprung;
} trap;

static void set_trap(struct process *self, const char *function, int passes)
{
	trap.job = self->job;
	trap.sprung++;
	trap.passes = passes;
	trap.function = function;
}

static void pass_trap(const char *function)
{
	const char *wanted = trap.function;

	if (!wanted || strcmp(wanted, function) != 0 || trap.passes-- != 0)
		return;

	int turn = trap.sprung;

	trap.function = NULL;
	job_post(trap.job, "held");
	job_await(trap.job, "released", turn);
}

static void await_trapped(void)
{
	job_await(trap.job, "held", trap.sprung);
}

static void release_trapped(void)
{
	job_post(trap.job, "released");
}

/* NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses): the linker's names */
#define TRAPPED(type, name, parameters, call)                                                      \
	__typeof__(name) __real_##name, __wrap_##name;                                             \
	type __wrap_##name parameters                                                              \
	{                                                                                          \
		pass_trap(#name);                                                                  \
		call;                                                                              \
	}

TRAPPED(int, kvi_region_map, (struct region * region, size_t size, bool shared, const char *what),
	return __real_kvi_region_map(region, size, shared, what))
TRAPPED(void, kvi_region_use_huge_pages, (struct region * region),
	__real_kvi_region_use_huge_pages(region))
TRAPPED(void, kvi_region_discard, (struct region * region), __real_kvi_region_discard(region))
TRAPPED(int, kvi_poll_group_register,
	(struct poll_group * group, struct region *region, unsigned access),
	return __real_kvi_poll_group_register(group, region, access))
TRAPPED(void, kvi_poll_group_deregister, (struct poll_group * group, struct region *region),
	__real_kvi_poll_group_deregister(group, region))
TRAPPED(void, kvi_sum_convert,
	(const struct sum_kernels *kernels, void *dst, enum kvl_dtype to, const void *src,
	 enum kvl_dtype from, size_t count),
	__real_kvi_sum_convert(kernels, dst, to, src, from, count))
TRAPPED(void, kvi_sum_pack_2bit,
	(const struct sum_kernels *kernels, uint8_t *codes, const void *src, const float *residual,
	 float *next, float threshold, size_t count),
	__real_kvi_sum_pack_2bit(kernels, codes, src, residual, next, threshold, count))

/* The worker calls this under its lock, as the first step of failing. */
__typeof__(kvi_dispatcher_stop_compression) __real_kvi_dispatcher_stop_compression,
	__wrap_kvi_dispatcher_stop_compression;

void __wrap_kvi_dispatcher_stop_compression(struct dispatcher *dispatcher)
{
	if (trap.job)
		job_post(trap.job, "failing");
	__real_kvi_dispatcher_stop_compression(dispatcher);
}
/* NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses) */

/* What the thread that will be held works on. */
struct victim {
	kvl_node *node;
	int (*call)(struct victim *victim);
	kvl_key *key;
	float *values;
	size_t count;
	void *buffer;
	pthread_t thread;
	int status;
	char error[256];
};

static void *run_victim(void *argument)
{
	struct victim *victim = argument;

	victim->status = victim->call(victim);
	strncpy(victim->error, kvl_error(), sizeof(victim->error) - 1);
	return NULL;
}

static void hold(struct process *self, struct victim *victim, int (*call)(struct victim *),
		 const char *function, int passes)
{
	victim->node = self->node;
	victim->call = call;
	set_trap(self, function, passes);
	CHECK_OK(pthread_create(&victim->thread, NULL, run_victim, victim));
	await_trapped();
}

static int let_finish(struct victim *victim)
{
	release_trapped();
	CHECK_OK(pthread_join(victim->thread, NULL));
	return victim->status;
}

/* A blocking op, and one that only the background thread can complete. */
static void check_others_go_on(kvl_node *node, bool has_background)
{
	float src[SMALL] = {1, 2}, dst[SMALL] = {0};
	struct kvl_event event;
	kvl_queue *queue;
	kvl_key *key;

	CHECK_OK(kvl_declare(node, KVL_KEY(.name = "other", .count = SMALL), &key));
	CHECK_OK(kvl_pushpull(key, src, dst, sizeof(dst), NULL));
	CHECK_EQ(dst[1], 2);
	if (!has_background)
		return;
	src[1] = 3;
	CHECK_OK(kvl_queue_open(node, &queue));

	struct pollfd ready = {.fd = kvl_queue_fd(queue), .events = POLLIN};

	CHECK_OK(kvl_queue_submit(queue,
				  &KVL_OP(.kind = KVL_OP_PUSHPULL, .key = key, .src = src,
					  .dst = dst, .bytes = sizeof(dst)),
				  1));
	CHECK_EQ(poll(&ready, 1, -1), 1);
	CHECK_EQ(kvl_queue_poll(queue, &event, 1, 0), 1);
	CHECK_OK(event.status);
	CHECK_EQ(dst[1], 3);
	CHECK_OK(kvl_queue_close(queue));
}

static void check_holds_nobody(struct process *self, struct victim *victim,
			       int (*call)(struct victim *), const char *function)
{
	hold(self, victim, call, function, 0);
	check_others_go_on(self->node, true);
	CHECK_OK(let_finish(victim));
}

static void run_worker(process_function *body)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = body));
}

/* ---- Registration --------------------------------------------------------------------------- */

static int allocate(struct victim *victim)
{
	return kvl_alloc(victim->node, 4 * (size_t)LARGE, &victim->buffer);
}

static int deallocate(struct victim *victim)
{
	return kvl_free(victim->node, victim->buffer);
}

static void allocate_and_free(struct process *self)
{
	struct victim victim = {0};

	check_holds_nobody(self, &victim, allocate, "kvi_region_map");
	check_holds_nobody(self, &victim, deallocate, "kvi_poll_group_deregister");
	/* Only shared memory is filled at once. */
	check_holds_nobody(self, &victim, allocate,
			   test_is_on(ON_SHM) ? "kvi_region_use_huge_pages" : "kvi_region_map");
	check_holds_nobody(self, &victim, deallocate, "kvi_region_discard");
	check_holds_nobody(self, &victim, allocate, "kvi_poll_group_register");
}

TEST(ops_complete_while_another_thread_allocates_or_frees)
{
	run_worker(allocate_and_free);
}

static int register_own(struct victim *victim)
{
	return kvl_register(victim->node, victim->buffer, LARGE, 0);
}

static int unregister_own(struct victim *victim)
{
	return kvl_unregister(victim->node, victim->buffer);
}

static void register_and_unregister(struct process *self)
{
	static char own[LARGE];
	struct victim victim = {.buffer = own};

	check_holds_nobody(self, &victim, register_own, "kvi_poll_group_register");
	check_holds_nobody(self, &victim, unregister_own, "kvi_poll_group_deregister");

	hold(self, &victim, register_own, "kvi_poll_group_register", 0);
	CHECK_OK(kvl_register(self->node, own + SMALL, SMALL, 0));
	CHECK_EQ(let_finish(&victim), -EEXIST);
	CHECK_OK(kvl_unregister(self->node, own + SMALL));
}

TEST(ops_complete_while_another_thread_registers_and_only_one_of_two_overlaps_wins)
{
	run_worker(register_and_unregister);
}

/* ---- Staging and compression ---------------------------------------------------------------- */

/* Its values are all 0.5, which either compression keeps. Each push adds to the key. */
static struct victim compressing(struct process *self, const char *name,
				 enum kvl_compression compression, size_t count)
{
	struct victim victim = {.count = count};

	CHECK_OK(kvl_alloc(self->node, count * sizeof(float), (void **)&victim.values));
	for (size_t i = 0; i < count; i++)
		victim.values[i] = 0.5F;
	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = name, .count = count, .compression = compression,
				     .update = KVL_UPDATE_ADD),
			     &victim.key));
	return victim;
}

static int push(struct victim *victim)
{
	return kvl_push(victim->key, victim->values, victim->count * sizeof(float), NULL);
}

/* The second is compressed when the first ends, by whoever drives the links then. */
static int submit_two(struct victim *victim, kvl_request *request)
{
	const struct kvl_op op =
		KVL_OP(.kind = KVL_OP_PUSH, .key = victim->key, .src = victim->values,
		       .bytes = victim->count * sizeof(float));

	return kvl_submit(victim->node, (struct kvl_op[]){op, op}, 2, request);
}

static int push_twice(struct victim *victim)
{
	return submit_two(victim, NULL);
}

static void check_pushes(const struct victim *victim, int pushes)
{
	CHECK_OK(kvl_pull(victim->key, victim->values, victim->count * sizeof(float), NULL));
	for (size_t i = 0; i < victim->count; i++)
		CHECK(victim->values[i] == 0.5F * (float)pushes);
}

static void grow_and_trim_staging(struct process *self)
{
	struct victim victim = compressing(self, "huge", KVL_COMPRESS_BF16, VAST);

	hold(self, &victim, push, "kvi_poll_group_register", 0);
	check_others_go_on(self->node, true);
	CHECK_EQ(kvl_undeclare(victim.key), -EBUSY);
	CHECK_EQ(kvl_free(self->node, victim.values), -EBUSY);
	/* The push's staging goes back after it has ended, perhaps on the background thread. */
	set_trap(self, "kvi_region_discard", 0);
	release_trapped();
	await_trapped();
	check_others_go_on(self->node, false);
	CHECK_OK(let_finish(&victim));
	check_pushes(&victim, 1);
}

TEST(ops_complete_while_staging_grows_and_shrinks)
{
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=1",
		    .body = grow_and_trim_staging));
}

static void compress_in_every_thread(struct process *self)
{
	static const char *const kernels[] = {"kvi_sum_convert", "kvi_sum_pack_2bit"};

	for (int i = 0; i < 2; i++) {
		struct victim victim = compressing(
			self, kernels[i], i ? KVL_COMPRESS_2BIT : KVL_COMPRESS_BF16, LARGE);
		kvl_request request;

		check_holds_nobody(self, &victim, push, kernels[i]);

		hold(self, &victim, push_twice, kernels[i], 1);
		check_others_go_on(self->node, false);
		CHECK_OK(let_finish(&victim));

		set_trap(self, kernels[i], 1);
		CHECK_OK(submit_two(&victim, &request));
		await_trapped();
		check_others_go_on(self->node, false);
		release_trapped();
		CHECK_OK(kvl_wait(self->node, request, -1));
		check_pushes(&victim, 5);
	}
}

TEST(ops_complete_while_a_submitter_a_waiter_or_the_background_thread_compresses)
{
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=1",
		    .body = compress_in_every_thread));
}

static void answer_at_length(void *node, struct kvl_message *request)
{
	static char text[LARGE];

	memset(text, 'x', sizeof(text));
	CHECK_OK(kvl_reply(node, request, &(struct kvl_part){text, sizeof(text)}, 1));
}

static void serve_long_answers(struct process *self)
{
	CHECK_OK(kvl_on_message(self->node, answer_at_length, self->node));
}

static void check_answer(void *victim, const struct kvl_message *reply)
{
	CHECK_EQ(reply->parts[0].bytes, LARGE);
	CHECK_EQ(((const char *)reply->parts[0].data)[LARGE - 1], 'x');
	((struct victim *)victim)->count++;
}

static int ask(struct victim *victim)
{
	return kvl_send(
		victim->node,
		KVL_ENVELOPE(.roles = KVL_SERVERS, .on_reply = check_answer, .context = victim),
		NULL);
}

static void collect_an_answer(struct process *self)
{
	struct victim victim = {0};

	hold(self, &victim, ask, "kvi_region_map", 0);
	check_others_go_on(self->node, false);
	CHECK_OK(let_finish(&victim));
	CHECK_EQ(victim.count, 1);
}

static struct job *start_with_answering_server(process_function *body, int end_status)
{
	struct job *job = job_create(JOB(.workers = 1, .servers = 1, .options = "lanes=1"));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .end_status = end_status));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .body = serve_long_answers));
	job_spawn(job, PROCESS(.body = body, .end_status = end_status));
	return job;
}

TEST(ops_complete_while_staging_grows_for_a_message)
{
	job_finish(start_with_answering_server(collect_an_answer, 0));
}

/* ---- What may happen while the lock is released ---------------------------------------------- */

static void drop_while_staging_grows(struct process *self)
{
	struct victim victim = compressing(self, "doomed", KVL_COMPRESS_BF16, LARGE);

	hold(self, &victim, push, "kvi_region_map", 0);
	CHECK_OK(kvl_drop(self->node, "doomed"));
	CHECK_EQ(let_finish(&victim), -ENOENT);
	CHECK_CONTAINS(victim.error, "key \"doomed\" was dropped by worker 0");
	CHECK_OK(kvl_undeclare(victim.key));
	CHECK_OK(kvl_free(self->node, victim.values));
}

TEST(a_key_that_is_dropped_while_staging_grows_refuses_the_op)
{
	run_worker(drop_while_staging_grows);
}

static void lose_the_server_once_held(process_function *body)
{
	struct job *job = start_with_answering_server(body, ANY_STATUS);

	job_await(job, "held", 1);
	process_kill(job_process(job, KVL_ROLE_SERVER, 0));
	job_finish(job);
}

static void fail_while_staging_grows(struct process *self)
{
	struct victim victim = compressing(self, "large", KVL_COMPRESS_BF16, LARGE);

	hold(self, &victim, push, "kvi_region_map", 0);
	job_await(self->job, "failing", 1);
	CHECK_EQ(let_finish(&victim), -ECONNRESET);
	CHECK_CONTAINS(victim.error, "server 0");
	CHECK_OK(kvl_free(self->node, victim.values));
}

static void fail_while_staging_grows_for_a_message(struct process *self)
{
	struct victim victim = {0};

	hold(self, &victim, ask, "kvi_region_map", 0);
	job_await(self->job, "failing", 1);
	CHECK_EQ(let_finish(&victim), -ECONNRESET);
	CHECK_EQ(victim.count, 0);
}

TEST(a_job_that_fails_while_staging_grows_fails_the_op_or_the_message)
{
	lose_the_server_once_held(fail_while_staging_grows);
	lose_the_server_once_held(fail_while_staging_grows_for_a_message);
}

static void fail_while_compressing(struct process *self)
{
	struct victim victim = compressing(self, "large", KVL_COMPRESS_BF16, LARGE);
	kvl_request request;

	victim.node = self->node;
	set_trap(self, "kvi_sum_convert", 1);
	CHECK_OK(submit_two(&victim, &request));
	job_await(self->job, "failing", 1);
	CHECK_EQ(kvl_wait(self->node, request, 0), -EAGAIN);
	CHECK_EQ(kvl_free(self->node, victim.values), -EBUSY);
	release_trapped();
	CHECK_FAILS(kvl_wait(self->node, request, -1), -ECONNRESET, "server 0");
	CHECK_OK(kvl_free(self->node, victim.values));
}

TEST(a_failure_gives_no_source_back_while_it_is_being_compressed)
{
	lose_the_server_once_held(fail_while_compressing);
}
