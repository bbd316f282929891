/* A job of 256 workers and 8 servers on one machine. */
#include <sys/resource.h>

#include "usage.h"

enum { WORKERS = 256, SERVERS = 8, ROUNDS = 3 };
#define LARGE_BYTES (2 * MIB) /* a stripe on every server */

static void take_rounds(struct process *self, const char *name, size_t bytes)
{
	kvl_key *key = declare_words(self, name, bytes, KVL_MODE_SYNC);
	uint32_t *words = alloc_words(self, bytes, 0);

	for (uint32_t round = 1; round <= ROUNDS; round++) {
		fill_words(words, bytes, round * ((uint32_t)self->rank + 1));
		CHECK_OK(kvl_pushpull(key, words, words, bytes, NULL));
		check_words(words, bytes, round * step_of_sum(self));
	}
}

static void add_up(struct process *self)
{
	uint32_t *words = alloc_words(self, KIB, (uint32_t)self->rank + 1);
	kvl_key *key;

	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = "async", .count = KIB / sizeof(*words),
				     .dtype = KVL_I32, .mode = KVL_MODE_ASYNC,
				     .update = KVL_UPDATE_ADD),
			     &key));
	CHECK_OK(kvl_push(key, words, KIB, NULL));
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_pull(key, words, KIB, NULL));
	check_words(words, KIB, step_of_sum(self));
}

static void work(struct process *self)
{
	struct job *services = (struct job *)self->argument;

	CHECK_EQ(kvl_num_members(self->node), WORKERS);
	take_rounds(self, "small", KIB);
	take_rounds(self, "large", LARGE_BYTES);
	add_up(self);
	job_post(services, "checked");
	job_await(services, "measured", 1);
}

static void measure(const struct process *process)
{
	struct usage usage = usage_of(process);

	note("%s: %ld KiB private, %ld KiB shared, %d descriptors", name_of(process),
	     usage.private_kib, usage.shared_kib, usage.descriptors);
}

TEST(a_job_of_256_workers_and_8_servers_sums_right)
{
	struct job_plan plan = {.workers = WORKERS,
				.servers = SERVERS,
				.options = "lanes=1",
				.body = work,
				.hang_seconds = 600};
	struct job *services = job_create(&plan), *crews[WORKERS / MAX_PROCESSES];
	struct rlimit files;
	char options[128];

	CHECK_OK(getrlimit(RLIMIT_NOFILE, &files));
	files.rlim_cur = files.rlim_max;
	CHECK_OK(setrlimit(RLIMIT_NOFILE, &files));
	job_spawn_services(services);

	/* A job of the harness has room for only so many processes. */
	snprintf(options, sizeof(options), "scheduler=127.0.0.1:%d token=test-job-%d",
		 services->port, services->port);
	plan.options = options;
	plan.argument = services;
	for (int rank = 0; rank < WORKERS; rank++) {
		if (rank % MAX_PROCESSES == 0)
			crews[rank / MAX_PROCESSES] = job_create(&plan);
		job_spawn(crews[rank / MAX_PROCESSES], PROCESS(.rank = rank));
	}
	job_await(services, "checked", WORKERS);
	measure(job_process(services, KVL_ROLE_SCHEDULER, 0));
	measure(job_process(services, KVL_ROLE_SERVER, 0));
	measure(job_process(crews[0], KVL_ROLE_WORKER, 0));
	job_post(services, "measured");
	for (int crew = 0; crew < WORKERS / MAX_PROCESSES; crew++)
		job_finish(crews[crew]);
	job_finish(services);
}
