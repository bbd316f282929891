/* Runs the trial of CHAOS_SEED, and judges how it ended. `run` runs many. */
#include <ftw.h>
#include <glob.h>
#include <inttypes.h>
#include <poll.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/shm.h>
#include <sys/stat.h>

#include "chaos.h"

/* With a /dev/shm and System V objects of our own, whatever is there afterwards is ours. */
static bool isolate_shared_memory(void)
{
	return unshare(CLONE_NEWNS | CLONE_NEWIPC) == 0 &&
	       mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
	       mount("chaos", "/dev/shm", "tmpfs", 0, NULL) == 0;
}

static int remove_entry(const char *path, const struct stat *file, int type, struct FTW *walk)
{
	(void)file, (void)type, (void)walk;
	return remove(path);
}

/* Every process that the job starts inherits the writing end of `tether`. */
static void check_nothing_is_left(const struct trial *trial, const int tether[2])
{
	struct pollfd hung_up = {.fd = tether[0]};
	struct shm_info segments;
	glob_t found;

	if (is_planted("stray-object"))
		shell("touch /dev/shm/stray");
	if (is_planted("stray-process") && !fork())
		_exit(close(tether[0]) || poll(&(struct pollfd){.fd = tether[1]}, 1, -1) < 0);
	close(tether[1]);
	if (poll(&hung_up, 1, 0) != 1)
		FAIL("a process is left behind");
	CHECK_OK(nftw(trial->folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS));
	CHECK(shmctl(0, SHM_INFO, (struct shmid_ds *)&segments) >= 0);
	if (glob("/dev/shm/*", 0, NULL, &found) != GLOB_NOMATCH || segments.used_ids)
		FAIL("a shared-memory object is left behind");
}

static const char *job_options(const struct plan *plan)
{
	bool in_guest = test_is_on(ON_RDMA);
	/* A death must be noticed without any time-out, and a short outage must not reach one. */
	int patience = plan->fault == KILL || is_harmless(plan->fault) ? 600 : in_guest ? 8 : 3;
	const char *place = "";

	if (plan->topology == TWO_GUESTS)
		place = formatted("scheduler=192.0.2.1:%d device=rxe1 ack_timeout=%d",
				  scheduler_port(plan), is_harmless(plan->fault) ? 20 : 18);
	else if (plan->topology == TWO_NAMESPACES) /* shm within each, and TCP between them */
		place = formatted("scheduler=" FIRST_HOST ":%d %s", scheduler_port(plan),
				  test_is_on(ON_SHM) ? "transport=auto" : "");
	return formatted("token=chaos-%" PRIu64 " lanes=%d peer_timeout=%d pool_bytes=2M %s %s",
			 plan->seed, plan->lanes, patience, place,
			 plan->max_workers ? formatted("max_workers=%d", plan->max_workers) : "");
}

static const char *node_name(const struct node_plan *node)
{
	if (node->role == KVL_ROLE_SCHEDULER)
		return "the scheduler";
	return formatted("%s %d", node->role == KVL_ROLE_WORKER ? "worker" : "server", node->rank);
}

/* The nodes of which this process's error must name one. */
static unsigned culprits_for(const struct trial *trial, const struct process *process)
{
	const struct plan *plan = &trial->plan;
	unsigned scheduler = plan->servers ? 1U << (plan->node_count - 1) : 1;

	if (plan->fault == CUT_LANES)
		return plan->topology == TWO_GUESTS ? plan->victims : 1U << plan->cut_server;
	if (!node_is_victim(trial, process))
		return plan->victims;
	/*
	 * Seen from beyond a cut, the scheduler is the one that is lost.
	 */
	return plan->victims | (is_cut(plan->fault) ? scheduler : 0);
}

static void check_error(const struct trial *trial, const struct process *process)
{
	const struct report *report = node_report(process);
	unsigned culprits = culprits_for(trial, process);

	if (report->status == -ECONNRESET || report->status == -ETIMEDOUT)
		for (int i = 0; i < trial->plan.node_count; i++)
			if (culprits >> i & 1 &&
			    strstr(report->error,
				   formatted("%s (", node_name(&trial->plan.nodes[i]))))
				return;
	FAIL("the error of %s doesn't name the victim: %d, \"%s\"", name_of(process),
	     report->status, report->error);
}

static bool has_failed(const struct trial *trial)
{
	if (trial->plan.ending != EITHER)
		return trial->plan.ending == NAMED_ERROR;

	struct process *steady = trial->processes[__builtin_ctz(~trial->plan.victims)];

	process_finish(steady);
	return node_report(steady)->status;
}

static void judge(const struct trial *trial, struct process *process, bool is_late, bool failed)
{
	const struct report *report = node_report(process);
	bool is_lost =
		!is_late && !is_harmless(trial->plan.fault) && node_is_victim(trial, process);

	if (is_late && failed && !report->opened) /* it would wait for the job to start again */
		process_kill(process);
	if (process->end_expected && (process->wait_status || (is_late && !report->opened)))
		return; /* we killed it */
	process_finish(process);
	if (failed || is_lost)
		check_error(trial, process);
	else if (report->status)
		FAIL("%s should have ended well: %s", name_of(process), report->error);
}

static void describe(const struct plan *plan)
{
	note("seed %" PRIu64 ": %d workers and %d servers, %s", plan->seed, plan->workers,
	     plan->servers, job_options(plan));
	for (int i = 0; i < plan->node_count; i++)
		if (plan->victims >> i & 1)
			note("%s, %d times: %s", fault_name(plan->fault), plan->waves,
			     node_name(&plan->nodes[i]));
}

TEST(a_trial_ends_in_right_sums_or_a_named_error)
{
	static struct trial trial = {.incarnation = -1, .folder = "/dev/shm/checkpoints"};
	const char *seed = getenv("CHAOS_SEED"), *guest = getenv("SOFT_ROCE_GUEST");
	const struct plan *plan = &trial.plan;
	int tether[2];

	CHECK(seed);
	plan_draw(&trial.plan, strtoull(seed, NULL, 10));
	describe(plan);
	if (!isolate_shared_memory())
		SKIP("making namespaces is not permitted");
	if (plan->topology == TWO_NAMESPACES && test_is_on(ON_RDMA))
		SKIP("a partition of RDMA needs two guests");
	if (plan->topology == TWO_NAMESPACES)
		NEED_TWO_HOSTS();
	CHECK_OK(mkdir(trial.folder, 0700));
	CHECK_OK(pipe(tether));
	trial.random = plan->seed << 32;
	trial.host = guest && strcmp(guest, "0") != 0;

	char options[512];

	snprintf(options, sizeof(options), "%s", job_options(plan));
	trial.job = job_create(JOB(.workers = plan->workers, .servers = plan->servers,
				   .options = options, .argument = &trial,
				   .hang_seconds = is_planted("hang") ? 2
						   : guest            ? 240
								      : 60));
	trial.board = trial.job->shared;
	for (int i = 0; i < plan->node_count; i++)
		node_spawn(&trial, i);

	int first_processes = trial.job->process_count;

	faults_inflict(&trial);

	bool failed = has_failed(&trial);

	for (int i = 0; i < trial.job->process_count; i++)
		judge(&trial, &trial.job->processes[i], i >= first_processes, failed);
	check_nothing_is_left(&trial, tether);
	note("verdict %s %s %s %s", test_transport(), fault_name(plan->fault),
	     plan->max_workers ? "elastic" : "fixed", failed ? "error" : "sums");
}
