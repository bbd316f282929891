/* No role's memory or descriptors grow over ten million requests, or over CHAOS_REQUESTS. */
#include "usage.h"

enum { WORKERS = 2, SAMPLES = 10, WINDOW = 50, WINDOWS_PER_LAP = 20, SMALL_BYTES = 64 };
enum { SLACK_KIB = 256 }; /* in the full run, under a byte for each 30 requests */
#define LARGE_BYTES (128 * KIB)

struct traffic {
	struct process *self;
	kvl_key *counter, *large, *table;
	uint32_t *words;
	uint32_t pushes, laps;
};

static void echo(void *node, struct kvl_message *request)
{
	CHECK_OK(kvl_reply(node, request, request->parts, request->part_count));
}

static void listen_for_requests(struct process *self)
{
	CHECK_OK(kvl_on_message(self->node, echo, self->node));
}

static void count_up(struct traffic *traffic)
{
	static uint32_t ones[SMALL_BYTES / sizeof(uint32_t)], results[WINDOW][SMALL_BYTES];
	kvl_request requests[WINDOW];

	fill_words(ones, SMALL_BYTES, 1);
	for (int i = 0; i < WINDOW; i++)
		CHECK_OK(kvl_pushpull(traffic->counter, ones, results[i], SMALL_BYTES,
				      &requests[i]));
	for (int i = 0; i < WINDOW; i++) {
		CHECK_OK(kvl_wait(traffic->self->node, requests[i], -1));
		check_words(results[i], SMALL_BYTES, ++traffic->pushes);
	}
}

/* A thousand small requests, and one of everything that allocates on its way. */
static void run_lap(struct traffic *traffic)
{
	struct process *self = traffic->self;
	uint32_t *words = traffic->words, step = (uint32_t)self->rank + 1;
	const uint64_t id = traffic->laps++ % 8;
	kvl_key *passing = declare_words(self, formatted("passing %u %u", step, traffic->laps), KIB,
					 KVL_MODE_ASYNC);

	for (int window = 0; window < WINDOWS_PER_LAP; window++)
		count_up(traffic);
	fill_words(words, LARGE_BYTES, step);
	CHECK_OK(kvl_pushpull(traffic->large, words, words, LARGE_BYTES, NULL));
	check_words(words, LARGE_BYTES, step_of_sum(self));
	CHECK_OK(kvl_pushpull_rows(traffic->table, &id, 1, words, words, KIB, NULL));
	check_words(words, KIB, WORKERS * step_of_sum(self));
	CHECK_OK(kvl_send(self->node,
			  KVL_ENVELOPE(.roles = KVL_SERVERS | KVL_SCHEDULER, .rank = KVL_EVERY_RANK,
				       .parts = &(struct kvl_part){words, KIB}, .part_count = 1),
			  NULL));
	CHECK_OK(kvl_undeclare(passing));
	CHECK_OK(kvl_free(self->node, alloc_words(self, KIB, 1)));
	CHECK_OK(kvl_barrier(self->node));
}

static void work(struct process *self)
{
	const long *requests = self->argument;
	struct traffic traffic = {
		.self = self,
		.large = declare_words(self, "large", LARGE_BYTES, KVL_MODE_SYNC),
		.words = alloc_words(self, LARGE_BYTES, 0),
	};

	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = formatted("counter %d", self->rank), .dtype = KVL_I32,
				     .count = SMALL_BYTES / sizeof(uint32_t),
				     .mode = KVL_MODE_ASYNC, .update = KVL_UPDATE_ADD),
			     &traffic.counter));
	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = "table", .flags = KVL_KEY_TABLE, .dtype = KVL_I32,
				     .count = KIB / sizeof(uint32_t)),
			     &traffic.table));
	for (int sample = 1; sample <= SAMPLES; sample++) {
		while (traffic.pushes < *requests / WORKERS / SAMPLES * sample)
			run_lap(&traffic);
		job_post(self->job, "paused");
		job_await(self->job, "sampled", sample);
	}
}

TEST(memory_stays_flat_over_many_requests)
{
	const char *setting = getenv("CHAOS_REQUESTS");
	long requests = setting ? strtol(setting, NULL, 10) : 10000000;
	struct job *job = job_create(JOB(.workers = WORKERS, .servers = 1, .options = "lanes=1",
					 .body = work, .argument = &requests, .hang_seconds = 600));
	struct usage first[WORKERS + 2];

	CHECK(requests >= WORKERS * SAMPLES);
	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .body = listen_for_requests));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .body = listen_for_requests));
	for (int rank = 0; rank < WORKERS; rank++)
		job_spawn(job, PROCESS(.rank = rank));
	note("requests; then private KiB, shared KiB and descriptors of scheduler, server, "
	     "workers");
	for (int sample = 1; sample <= SAMPLES; sample++) {
		const char *line = formatted("%9ld", requests / SAMPLES * sample);

		job_await(job, "paused", WORKERS * sample);
		for (int i = 0; i < WORKERS + 2; i++) {
			struct usage now = usage_of(&job->processes[i]);

			if (sample == 1)
				first[i] = now;
			line = formatted("%s | %5ld %5ld %3d", line, now.private_kib,
					 now.shared_kib, now.descriptors);
			CHECK_EQ(now.descriptors, first[i].descriptors);
			CHECK_BETWEEN(now.private_kib + now.shared_kib, 1,
				      first[i].private_kib + first[i].shared_kib + SLACK_KIB);
		}
		note("%s", line);
		job_post(job, "sampled");
	}
	job_finish(job);
}
