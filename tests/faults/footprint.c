/* A server's memory is its values and a fixed pool, however many workers there are. */
#include "support.h"

#define VALUE_BYTES (64 * MIB)

static void push_once(struct process *self)
{
	kvl_key *key = declare_words(self, "model", VALUE_BYTES, KVL_MODE_SYNC);
	uint32_t *words = alloc_words(self, VALUE_BYTES, (uint32_t)self->rank + 1);

	CHECK_OK(kvl_push(key, words, VALUE_BYTES, NULL));
	if (self->rank == 0) {
		CHECK_OK(kvl_pull(key, words, VALUE_BYTES, NULL));
		check_words(words, VALUE_BYTES, step_of_sum(self));
		job_post(self->job, "checked");
	}
	job_await(self->job, "measured", 1);
}

struct gauge {
	struct process *server;
	long peak_kib;
};

/* VmHWM won't do: over shm it counts the workers' buffers. */
static bool sample_until_checked(void *subject)
{
	struct gauge *gauge = subject;
	bool checked = job_count(gauge->server->job, "checked");
	long kib = process_status_kib(gauge->server->pid, "RssAnon");

	if (kib > gauge->peak_kib)
		gauge->peak_kib = kib;
	return checked;
}

static void measure(int workers)
{
	struct job *job = job_start(JOB(.workers = workers, .servers = 1, .options = "lanes=1",
					.body = push_once, .hang_seconds = 300));
	struct gauge gauge = {job_process(job, KVL_ROLE_SERVER, 0), 0};

	job_await_condition(job, sample_until_checked, &gauge, "the push");

	double peak_mib = (double)gauge.peak_kib / 1024;

	note("%s, %d workers: the server's private memory peaked at %.1f MiB", test_transport(),
	     workers, peak_mib);
	CHECK_BETWEEN(peak_mib, 64, 96);
	job_post(job, "measured");
	job_finish(job);
}

TEST(a_server_holds_64_mib_of_2_workers_in_under_96)
{
	measure(2);
}

TEST(a_server_holds_64_mib_of_8_workers_in_under_96)
{
	measure(8);
}
