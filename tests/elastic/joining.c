/* Workers join an elastic job while it runs. */
#include <stdatomic.h>

#include "elastic.h"

enum { BYTES = 1 << 20, WORDS = BYTES / 4, MAX_ROUNDS = 1 << 14 };

/* What the workers saw, to compare. */
struct history {
	atomic_uint digests[MAX_ROUNDS];
	atomic_int torn_rounds, kills;
	atomic_bool finish;
	atomic_int members;
};

/*
 * Each worker process adds 1 to a byte of its own, so the change of a word in a round says who was
 * in it, and how often. `before` is what this worker believes the value to be.
 */
static void check_round(struct process *self, const uint32_t *before, const uint32_t *after,
			uint32_t own, uint32_t round)
{
	struct history *history = self->job->shared;
	uint32_t digest = 1, unseen = 0;
	bool torn = false;

	for (size_t i = 0; i < WORDS; i++) {
		uint32_t change = after[i] - before[i];
		int count = __builtin_popcount(change), members = kvl_num_members(self->node);

		if (change & ~0x01010101U || !(change & own) || count > members ||
		    count < members - history->kills)
			FAIL("round %u of %d members changed word %zu by %#x", round, members, i,
			     change);
		torn |= change != after[0] - before[0];
		digest = digest * 31 + change;
	}
	if (atomic_compare_exchange_strong(&history->digests[round], &unseen, digest | 1))
		history->torn_rounds += torn;
	else
		CHECK_EQ(unseen, digest | 1);
}

static void train(struct process *self)
{
	struct history *history = self->job->shared;
	int serial = job_count(self->job, "serial") ? job_count(self->job, "serial") : self->rank;
	uint32_t own = 1U << 8 * serial, progress[2];
	uint32_t *push = alloc_words(self, BYTES, 0);
	uint32_t *values[2] = {alloc_words(self, BYTES, 0), alloc_words(self, BYTES, 0)};
	kvl_key *key, *clock;

	CHECK_OK(kvl_declare(
		self->node,
		KVL_KEY(.name = "key", .count = WORDS, .dtype = KVL_I32, .update = KVL_UPDATE_ADD),
		&key));
	CHECK_OK(kvl_declare(
		self->node,
		KVL_KEY(.name = "clock", .count = 2, .dtype = KVL_I32, .update = KVL_UPDATE_ADD),
		&clock));
	for (size_t i = 0; i < WORDS; i++)
		push[i] = own;
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_pull(key, values[0], BYTES, NULL));
	CHECK_OK(kvl_pull(clock, progress, sizeof(progress), NULL));
	for (int at = 0; !progress[1]; at = !at) {
		const uint32_t tick[2] = {self->rank == 0, self->rank == 0 && history->finish};

		CHECK(progress[0] < MAX_ROUNDS);
		CHECK_OK(kvl_pushpull(key, push, values[!at], BYTES, NULL));
		check_round(self, values[at], values[!at], own, progress[0]);
		CHECK_OK(kvl_pushpull(clock, tick, progress, sizeof(progress), NULL));
		job_post(self->job, formatted("rounds of %d", serial));
		if (serial == 3 && job_count(self->job, "rounds of 3") == 3)
			return;
		CHECK_OK(kvl_barrier(self->node));
		if (!self->rank)
			history->members = kvl_num_members(self->node);
	}
}

static bool has_two_members(void *history)
{
	return ((struct history *)history)->members == 2;
}

/* E9 */
TEST(a_worker_restarts_at_once_and_a_third_comes_and_goes)
{
	struct job *job = job_start(
		JOB(.workers = 2, .servers = 2, .options = "max_workers=3", .body = train));
	struct history *history = job->shared;

	job_await(job, "rounds of 1", 3);
	history->kills = 1;
	job_post(job, "serial");
	job_post(job, "serial");
	process_kill(worker_of(job, 1));
	job_spawn(job, PROCESS(.rank = 1));
	job_await(job, "rounds of 2", 3);
	history->kills = 0;
	job_post(job, "serial");
	process_finish(job_spawn(job, PROCESS(.rank = 2)));
	job_await_condition(job, has_two_members, history, "two members");
	job_await(job, "rounds of 0", job_count(job, "rounds of 0") + 3);
	history->finish = true;
	job_finish(job);
	CHECK_BETWEEN(history->torn_rounds, 0, 1);
}

static void await_the_knock(struct process *self)
{
	job_post(self->job, "open");
	job_await(self->job, "knocked", 1);
}

static void keep_a_round_open(struct process *self)
{
	kvl_key *key = declare_words(self, "key", 4, KVL_MODE_SYNC);
	const int one = 1;
	kvl_request request;
	int sum = 0;

	if (self->rank < 2) {
		await_the_knock(self);
		if (!self->rank)
			CHECK_OK(kvl_pushpull(key, &one, &sum, 4, &request));
		CHECK_OK(kvl_barrier(self->node));
		CHECK_EQ(kvl_num_members(self->node), 2);
		if (self->rank)
			CHECK_OK(kvl_pushpull(key, &one, &sum, 4, &request));
		CHECK_OK(kvl_wait(self->node, request, -1));
		CHECK_EQ(sum, 2);
	}
	CHECK_OK(kvl_barrier(self->node));
	CHECK_EQ(kvl_num_members(self->node), 3);
	CHECK_OK(kvl_pull(key, &sum, 4, NULL));
	CHECK_EQ(sum, 2);
	CHECK_OK(kvl_pushpull(key, &one, &sum, 4, NULL));
	CHECK_EQ(sum, 3);
}

TEST(a_barrier_with_a_round_open_admits_nobody)
{
	struct job *job = job_start(JOB(.workers = 2, .servers = 1, .options = "max_workers=3",
					.body = keep_a_round_open));

	job_await(job, "open", 2);
	process_await_log(job_spawn(job, PROCESS(.rank = 2, .options = "stall_warning=0.2")),
			  "to become a member");
	job_post(job, "knocked");
	job_finish(job);
}

static void come_after_the_others(struct process *self)
{
	job_post(self->job, "knocked");
	CHECK_OK(kvl_barrier(self->node));
	CHECK_EQ(kvl_member_rank(self->node), 0);

	kvl_key *key = declare_words(self, "key", 64, KVL_MODE_SYNC);
	uint32_t *words = alloc_words(self, 64, 5);

	CHECK_OK(kvl_pushpull(key, words, words, 64, NULL));
	check_words(words, 64, 5);
}

TEST_ON(ON_TCP, a_latecomer_waits_for_a_place_and_may_outlast_every_member)
{
	struct job *job = job_create(JOB(.workers = 1, .servers = 1, .options = "max_workers=2",
					 .body = await_the_knock));
	struct process *refused;

	job_spawn_services(job);
	job_spawn(job, PROCESS(.rank = 0));
	job_await(job, "open", 1);
	refused = job_spawn(
		job, PROCESS(.rank = 0, .options = "start_timeout=2", .open_status = -ETIMEDOUT));
	process_finish(refused);
	CHECK_LOGGED(refused, "found no place");
	CHECK_LOGGED(refused, "its rank is taken by worker 0");
	refused = job_spawn(job,
			    PROCESS(.rank = 2, .options = "max_workers=3", .open_status = -EINVAL));
	process_finish(refused);
	CHECK_LOGGED(refused, "the job has max_workers=2");
	job_spawn(job, PROCESS(.rank = 1, .body = come_after_the_others));
	job_finish(job);
}

static void save_and_restore(struct process *self)
{
	kvl_key *key = declare_words(self, "key", 64, KVL_MODE_SYNC);
	uint32_t *words = alloc_words(self, 64, 5);

	CHECK_OK(kvl_push(key, words, 64, NULL));
	await_the_knock(self);
	CHECK_OK(kvl_save(self->node, self->argument, NULL, 0));
	fill_words(words, 64, 9);
	CHECK_OK(kvl_push(key, words, 64, NULL));
	CHECK_OK(kvl_restore(self->node, self->argument, NULL, NULL));
	CHECK_OK(kvl_barrier(self->node));
}

static void knock_during_a_checkpoint(struct process *self)
{
	uint32_t *words = alloc_words(self, 64, 0);

	job_post(self->job, "knocked");
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_pull(declare_words(self, "key", 64, KVL_MODE_SYNC), words, 64, NULL));
	check_words(words, 64, 5);
}

TEST_ON(ON_SHM, members_take_checkpoints_while_a_latecomer_waits)
{
	char folder[] = "/tmp/kvlane-elastic-XXXXXX";

	CHECK(mkdtemp(folder));

	struct job *job = job_start(JOB(.workers = 1, .servers = 2, .options = "max_workers=2",
					.body = save_and_restore, .argument = folder));

	job_await(job, "open", 1);
	job_spawn(job, PROCESS(.rank = 1, .body = knock_during_a_checkpoint));
	job_finish(job);
	shell(formatted("rm -r %s", folder));
}
