/* Runs a scenario's job, and judges how it ends. */
#include "scenario.h"

#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../groups/sequence.h"
#include "base/text.h"
#include "link/setup.h"
#include "squeeze.h"

enum { SEQUENCE_OPS = 240, GROUP_STEPS = 60, HANG_SECONDS = 60 };

static struct scenario scenario;

static uint64_t below(uint64_t limit)
{
	return next_random(&scenario.random) % limit;
}

/* Only a job of hundreds has short queues. The linker routes lanes here, to hear of such a job. */
__typeof__(kvi_link_accept) __real_kvi_link_accept, __wrap_kvi_link_accept;

int __wrap_kvi_link_accept(struct poll_group *group, int socket, const struct link_hello *hello,
			   const struct link_offer *offer, struct link **link)
{
	struct link_hello modest = *hello;

	if (scenario.queue_depth)
		modest.queue_depth = min_u64(hello->queue_depth, scenario.queue_depth);
	return __real_kvi_link_accept(group, socket, &modest, offer, link);
}

/*
 * A worker with little locked memory uses fewer ports. That mustn't depend on who runs the tests.
 */
__typeof__(kvi_memlock_limit) __real_kvi_memlock_limit, __wrap_kvi_memlock_limit;

uint64_t __wrap_kvi_memlock_limit(void)
{
	return verbs_model_profile()->limits_memlock ? __real_kvi_memlock_limit() : UINT64_MAX;
}

static void describe_scenario(const struct profile *profile)
{
	static const char *const mishaps[] = {"none", "a small memlock limit", "a stopped process",
					      "a killed process"};

	note("seed %" PRIu64 ": %d workers, %d servers, %s%s", profile->seed, scenario.workers,
	     scenario.servers, scenario.options, scenario.may_fall_back ? ", may fall back" : "");
	note("%u %s ports, %u us late, queues of %u, messages of %u",
	     profile->machines[0].port_count,
	     profile->machines[0].ports[0].is_infiniband ? "InfiniBand" : "RoCE",
	     profile->lateness_us, scenario.queue_depth, profile->max_message);
	if (scenario.object_bytes)
		note("a server has %s for objects", kvi_bytes_text(scenario.object_bytes).text);
	if (scenario.mishap == FAULT)
		note("fault: %s, at chance %u%s", verbs_model_fault_name(profile->fault),
		     profile->fault_turn, profile->fault_lasts ? " and from then on" : "");
	else
		note("mishap: %s", mishaps[scenario.mishap]);
}

/* ---- In the job's processes ----------------------------------------------------------------- */

void forbid_shared_memory(void)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_memfd_create, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1UL, 0UL, 0UL, 0UL));
	CHECK_OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
		       &(struct sock_fprog){ARRAY_SIZE(filter), filter}));
}

void limit_memlock(uint64_t bytes)
{
	struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
	struct rlimit limit;

	CHECK_OK(syscall(SYS_capget, &header, sets));
	sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
	CHECK_OK(syscall(SYS_capset, &header, sets));
	CHECK_OK(getrlimit(RLIMIT_MEMLOCK, &limit));
	limit.rlim_cur = min_u64(bytes, limit.rlim_max);
	CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &limit));
}

static bool mentions_any(const char *text, const char *const *parts)
{
	for (; *parts; parts++)
		if (strstr(text, *parts))
			return true;
	return false;
}

void check_failure(struct process *self, int status)
{
	static const char *const culprits[] = {"server ", "worker ", "transport is rdma", NULL};
	static int last_status;
	const struct card_counters *counters = verbs_model_counters();

	if (status != last_status)
		dprintf(STDERR_FILENO, "failed with %d: %s\n", status, kvl_error());
	last_status = status;
	if (!counters->faults && !counters->memlock_refusals && !job_count(self->job, "killed"))
		FAIL("a call failed for no reason");
	if (scenario.is_elastic)
		FAIL("a call failed, though the job can do without the worker that was killed");
	if (scenario.mishap == SMALL_MEMLOCK && scenario.may_fall_back)
		FAIL("a call failed, though TCP needs no locked memory");
	if (status == -EPROTO || strstr(kvl_error(), "broke the") ||
	    !mentions_any(kvl_error(), culprits))
		FAIL("the error doesn't name what went wrong");
	job_post(self->job, "failures");
}

static void work(struct process *self)
{
	const struct sequence_plan plan = {verbs_model_profile()->seed, SEQUENCE_OPS, check_failure,
					   verbs_model_drain};
	const struct group_sequence groups = {plan.seed, GROUP_STEPS, 300 * KiB, check_failure,
					      verbs_model_drain};

	job_post(self->job, "working");
	for (int server = 0; server < kvl_num_servers(self->node); server++)
		if (strcmp(kvl_transport(self->node, server), "tcp") == 0)
			job_post(self->job, "fallbacks");
	if (scenario.work == GROUPS)
		run_group_sequence(self, &groups);
	else if (scenario.work == STORES)
		use_stores(self, scenario.object_bytes);
	else if (send_burst(self))
		run_sequence_of_ops(self, &plan);
}

static void run_node(struct process *self)
{
	verbs_model_enter((unsigned)(self - self->job->processes));
	if (scenario.may_fall_back)
		forbid_shared_memory();
	if (scenario.mishap == SMALL_MEMLOCK)
		limit_memlock(scenario.memlock);

	int status = job_open_node(self->job, &self->plan, &self->node);

	/* The others would wait for start_timeout, for a node that gave up before it joined. */
	if (status && strstr(kvl_error(), "transport is rdma"))
		job_post(self->job, "absent");
	if (!status && scenario.object_bytes)
		squeeze_server(self->node, scenario.object_bytes);
	if (!status && self->plan.role == KVL_ROLE_WORKER)
		work(self);
	else if (!status)
		status = kvl_serve(self->node);
	if (status)
		check_failure(self, status);
	status = kvl_close(self->node);
	if (status)
		check_failure(self, status);
	job_post(self->job, "closed");
}

/* ---- In the test ---------------------------------------------------------------------------- */

struct moment {
	struct job *job;
	uint64_t requests;
};

static bool has_come(void *subject)
{
	const struct moment *moment = subject;

	return verbs_model_counters()->requests >= moment->requests ||
	       job_count(moment->job, "closed");
}

/* The card goes on meanwhile, as a real one does. */
static void disturb_a_process(struct job *job)
{
	struct moment moment = {job, 1 + below(UINT64_C(4) << below(9))};
	int first = scenario.servers > 0; /* the scheduler has no part in RDMA */
	struct process *victim = &job->processes[first + below(job->process_count - first)];

	/* A worker of a job that goes on, mostly with READs in flight. */
	if (scenario.is_elastic) {
		job_await(job, "working", scenario.workers);
		moment.requests += verbs_model_counters()->requests + below(400);
		victim = job_process(job, KVL_ROLE_WORKER, (int)below(scenario.workers));
	}
	job_await_condition(job, has_come, &moment, "the moment of the mishap");
	if (scenario.mishap == KILLED_PROCESS) {
		job_post(job, "killed");
		process_kill(victim);
	} else if (!victim->ended) {
		kill(victim->pid, SIGSTOP);
		usleep(below(30000));
		verbs_model_drain();
		kill(victim->pid, SIGCONT);
	}
}

static bool is_over(void *subject)
{
	struct job *job = subject;

	return job_count(job, "absent") ||
	       job_count(job, "closed") + job_count(job, "killed") >= job->process_count;
}

static struct job *run_job_to_its_end(void)
{
	char options[sizeof(scenario.options) + 16];

	snprintf(options, sizeof(options), "transport=%s %s",
		 scenario.may_fall_back ? "auto" : "rdma", scenario.options);

	struct job *job = job_create(JOB(.workers = scenario.workers, .servers = scenario.servers,
					 .options = options, .hang_seconds = HANG_SECONDS));

	if (scenario.servers)
		job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .main = run_node));
	for (int rank = 0; rank < scenario.servers; rank++)
		job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .rank = rank, .main = run_node));
	for (int rank = 0; rank < scenario.workers; rank++)
		job_spawn(job, PROCESS(.rank = rank, .main = run_node));
	if (scenario.mishap == STOPPED_PROCESS || scenario.mishap == KILLED_PROCESS)
		disturb_a_process(job);
	job_await_condition(job, is_over, job, "the job's end: a HANG");
	for (int i = 0; job_count(job, "absent") && i < job->process_count; i++)
		process_kill(&job->processes[i]);
	job_finish(job);
	return job;
}

enum outcome run_scenario(const struct scenario *plan)
{
	const struct card_counters *counters = verbs_model_counters();

	scenario = *plan;
	verbs_model_profile()->limits_memlock = scenario.mishap == SMALL_MEMLOCK;
	describe_scenario(verbs_model_profile());

	struct job *job = run_job_to_its_end();

	if (counters->memlock_refusals)
		job_await_log(job, "raise ulimit -l");
	/* Every mishap here is known to one side at once, so none needs the probe's deadline. */
	for (int i = 0; i < job->process_count; i++)
		CHECK(!strstr(process_log(&job->processes[i]), "no data got through"));
	CHECK_EQ(counters->early_packets, 0);
	/* A seed's fabric is sound, so each link's first attempt must be right. */
	if (scenario.mishap == CALM)
		for (int i = 0; i < job->process_count; i++)
			CHECK(!strstr(process_log(&job->processes[i]), "again, having failed"));
	CHECK(!job_count(job, "fallbacks") || counters->faults || counters->memlock_refusals);
	for (int i = 0; getenv("VERBS_MODEL_LOGS") && i < job->process_count; i++)
		fputs(process_log(&job->processes[i]), stderr);
	if (job_count(job, "failures") || job_count(job, "absent"))
		return NAMED_ERROR;
	return job_count(job, "fallbacks") ? FALLBACK : RIGHT;
}
