#include "job.h"

#include "support/settings.h"

static void add_processes(struct job *job, enum kvl_role role, int count)
{
	const struct plan *plan = job->plan;

	for (int rank = 0; rank < count; rank++) {
		struct process *process = &job->processes[job->count++];

		*process = (struct process){
			.role = role,
			.rank = rank,
			.built_in = role != KVL_ROLE_WORKER && !plan->all_roles,
		};
		kvi_text_copy(process->name, sizeof(process->name), node_name(role, rank).text);
		for (size_t i = 0; i < plan->wrap_count; i++)
			if (plan->wraps[i].role == role && plan->wraps[i].rank == rank)
				process->wrap = &plan->wraps[i];
	}
}

static struct site *add_site(struct job *job, enum launcher launcher, const struct host *host)
{
	struct site *site = &job->sites[job->site_count++];

	site_init(site, launcher, host);
	return site;
}

/* A turn through the hosts takes one slot of each that has any left; then all are full again. */
struct turns {
	const struct hosts *hosts;
	size_t next;
	int turn;
	bool slots_left;
};

static size_t next_host(struct turns *turns)
{
	for (;; turns->next++) {
		if (turns->next == turns->hosts->count) {
			turns->turn = turns->slots_left ? turns->turn + 1 : 0;
			turns->next = 0;
			turns->slots_left = false;
		}
		int left = turns->hosts->items[turns->next].slots - turns->turn;
		turns->slots_left |= left > 1;
		if (left > 0)
			return turns->next++;
	}
}

/* The scheduler stays here. The rest go round the hosts, as MXNet's launcher has them. */
static void place_processes(struct job *job)
{
	const struct plan *plan = job->plan;
	struct turns turns = {.hosts = &plan->hosts};
	bool all_here = plan->launcher == LAUNCHER_LOCAL;

	if (all_here || plan->servers)
		add_site(job, LAUNCHER_LOCAL, NULL);
	struct site *elsewhere = job->sites + job->site_count;

	for (int i = 0; i < job->count; i++) {
		struct process *process = &job->processes[i];

		if (all_here || process->role == KVL_ROLE_SCHEDULER) {
			process->site = job->sites;
		} else if (!plan->hosts.count) {
			process->site = add_site(job, plan->launcher, NULL);
		} else {
			size_t host = next_host(&turns);

			process->site = elsewhere + host;
			if (process->site == job->sites + job->site_count)
				add_site(job, plan->launcher, &plan->hosts.items[host]);
		}
		process->site->process_count++;
	}
}

/* Several readers of one input would each get arbitrary pieces of it. */
static void choose_reader(struct job *job)
{
	const struct plan *plan = job->plan;

	job->reader = job_workers(job);
	job->lends_terminal = plan->wrap_count && isatty(STDIN_FILENO) && isatty(STDOUT_FILENO);
	for (int i = 0; i < job->count && job->lends_terminal; i++)
		if (job->processes[i].wrap == plan->wraps)
			job->reader = &job->processes[i];
}

int job_init(struct job *job, const struct plan *plan, int attempt)
{
	int schedulers = plan->servers > 0, count = schedulers + plan->servers + plan->workers;

	*job = (struct job){.plan = plan, .attempt = attempt};
	job->processes = calloc(count, sizeof(*job->processes));
	job->sites = calloc(count, sizeof(*job->sites));
	if (!job->processes || !job->sites)
		return kvi_fail_memory("the list of processes");
	add_processes(job, KVL_ROLE_SCHEDULER, schedulers);
	add_processes(job, KVL_ROLE_SERVER, plan->servers);
	add_processes(job, KVL_ROLE_WORKER, plan->workers);
	place_processes(job);
	choose_reader(job);
	make_token(job->token);
	return 0;
}

/* A queue may start several of our agents on one machine. */
static struct site *machine_of(const struct job *job, struct site *site)
{
	if (site->host || site_is_local(site) || !site->facts.count)
		return site;
	for (struct site *other = job->sites; other < site; other++)
		if (other->machine && !strcmp(site_name(other), site_name(site)))
			return other->machine;
	return site;
}

void job_number_workers(struct job *job)
{
	int machines = 0;

	for (int rank = 0; rank < job->plan->workers; rank++) {
		struct process *worker = &job_workers(job)[rank];
		struct site *site = worker->site;

		if (!site->machine)
			site->machine = machine_of(job, site);
		worker->local_rank = site->machine->machine_workers++;
		if (!worker->local_rank)
			site->machine->machine_rank = machines++;
	}
}

static struct process *subject_of(const struct job *job, const struct job_verdict *verdict)
{
	struct process *by_rank = NULL;

	for (int i = 0; i < job->count; i++) {
		struct process *process = &job->processes[i];
		const struct words *facts = &process->site->facts;

		/* A program may choose its own rank, but under a wrapper only the rank tells. */
		if ((uint32_t)process->pid == verdict->identity.pid && facts->count &&
		    !strcmp(facts->items[SITE_HOST_NAME], verdict->identity.host))
			return process;
		if (process->role == verdict->role && process->rank == verdict->rank)
			by_rank = process;
	}
	return by_rank;
}

void job_note_worker(struct job *job, const struct job_verdict *news)
{
	struct process *worker = subject_of(job, news);

	if (!worker)
		return;
	if (news->status == VERDICT_CLOSED) {
		worker->close_order = ++job->closes;
	} else if (news->status == VERDICT_DROPPED) {
		worker->dropped = true;
	} else if (news->status == VERDICT_JOINED_LATE) {
		worker->dropped = false;
	} else if (news->status == VERDICT_SUM_REFUSED) {
		worker->sum_refused = true;
		if (!job->refusal[0])
			kvi_text_copy(job->refusal, sizeof(job->refusal), news->message);
	}
}

const struct process *job_accused(const struct job *job)
{
	if (!job_has_failed(job))
		return NULL;
	return job->verdict.from_scheduler ? subject_of(job, &job->verdict) : &job->processes[0];
}

void job_destroy(struct job *job)
{
	for (int i = 0; i < job->count; i++)
		free(job->processes[i].core_note);
	for (int i = 0; i < job->site_count; i++)
		site_destroy(&job->sites[i]);
	free(job->processes);
	free(job->sites);
}
