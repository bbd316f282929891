/* Writers that never pause, and readers, all killed at random. OBJECT_GETS sets the length. */
#include <inttypes.h>
#include <signal.h>
#include <sys/wait.h>

#include "objects.h"
#include "traffic.h"

enum { WRITERS = 2, READERS = 2, NAMES = 8, LEAST_KILLS = 5, GETS_PER_KILL = 200 };
/* The job has a scheduler, two servers and a member besides. */
enum { MOST_KILLS = MAX_PROCESSES - 4 - WRITERS - READERS };

struct board {
	struct bulletin bulletin;
	_Atomic uint64_t puts, gets, striped_gets;
};

static void write_or_read_for_ever(struct process *self)
{
	struct board *board = self->job->shared;
	const struct traffic_plan plan = {.writer = (uint16_t)(self - self->job->processes),
					  .names = NAMES,
					  .writes_in_8 = self->rank <= WRITERS ? 8 : 0,
					  .striped_in_64 = 6,
					  .bulletin = &board->bulletin};
	struct traffic *traffic;

	CHECK_OK(traffic_open(&traffic, self->node, &plan));
	job_post(self->job, "opened");
	for (const struct traffic_counts *counts = traffic_counts(traffic);;) {
		struct traffic_counts before = *counts;

		CHECK_OK(traffic_step(traffic));
		board->puts += counts->puts - before.puts;
		board->gets += counts->gets - before.gets;
		board->striped_gets += counts->striped_gets - before.striped_gets;
	}
}

static void audit(struct process *self)
{
	/* A long run outlasts the limit on one wait. */
	while (!job_count(self->job, "all are dead"))
		usleep(10000);
	CHECK_OK(traffic_await_no_leak(self));
	CHECK_EQ(usage_of(self->node).objects, NAMES);
	for (int i = 0; i < NAMES; i++)
		CHECK_OK(kvl_delete(self->node, formatted("traffic/%d", i), NULL));
	await_no_memory(self);
}

struct goal {
	const struct board *board;
	uint64_t gets, puts;
};

static bool is_reached(void *subject)
{
	const struct goal *goal = subject;

	return goal->board->gets >= goal->gets && goal->board->puts >= goal->puts;
}

static void spawn_client(struct job *job, int rank)
{
	job_spawn(job,
		  PROCESS(.rank = rank, .options = "observer=on", .body = write_or_read_for_ever));
}

/* It may have failed a check just before. */
static void kill_client(struct job *job, int rank)
{
	struct process *client = job_process(job, KVL_ROLE_WORKER, rank);

	process_kill(client);
	CHECK(WIFSIGNALED(client->wait_status) && WTERMSIG(client->wait_status) == SIGKILL);
}

TEST(no_get_is_torn_or_old_while_writers_and_readers_are_killed)
{
	const char *wanted = getenv("OBJECT_GETS");
	uint64_t gets = wanted ? strtoull(wanted, NULL, 10) : test_is_on(ON_RDMA) ? 200 : 2000;
	uint64_t kills = LEAST_KILLS + gets / GETS_PER_KILL, random = gets;
	struct job *job = job_create(
		JOB(.workers = 1 + WRITERS + READERS, .servers = 2,
		    .options = "lanes=2 max_workers=5 peer_timeout=0 pool_bytes=2M spin_us=0"));
	const struct board *board = job->shared;

	kills = kills < MOST_KILLS ? kills : MOST_KILLS;
	job_spawn_services(job);
	job_spawn(job, PROCESS(.rank = 0, .body = audit));
	for (int rank = 1; rank <= WRITERS + READERS; rank++)
		spawn_client(job, rank);
	job_await(job, "opened", WRITERS + READERS);
	for (uint64_t turn = 1; turn <= kills; turn++) {
		int rank = 1 + (int)(next_random(&random) % (WRITERS + READERS));

		job_await_condition(job, is_reached,
				    &(struct goal){board, gets * turn / kills, board->puts + 20},
				    "more gets and puts");
		usleep(next_random(&random) % 2000);
		kill_client(job, rank);
		spawn_client(job, rank);
	}
	for (int rank = 1; rank <= WRITERS + READERS; rank++)
		kill_client(job, rank);
	job_post(job, "all are dead");
	job_finish(job);
	note("%" PRIu64 " gets, %" PRIu64 " of them striped, %" PRIu64 " puts and %" PRIu64
	     " kills",
	     board->gets, board->striped_gets, board->puts, kills + WRITERS + READERS);
}
