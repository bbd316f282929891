#include "cluster.h"

enum { BYTES_PER_LANE = 256 * KiB, ROUNDS = 2, HANG_SECONDS = 60 };

struct profile *start_with_ports(unsigned count, struct port_plan port)
{
	struct profile *profile = verbs_model_start_plain();

	for (unsigned machine = SERVER_MACHINE; machine <= WORKER_MACHINE; machine++) {
		profile->machines[machine].port_count = count;
		for (unsigned index = 0; index < count; index++)
			profile->machines[machine].ports[index] = port;
	}
	return profile;
}

void make_rails(struct profile *profile)
{
	for (unsigned machine = SERVER_MACHINE; machine <= WORKER_MACHINE; machine++)
		for (unsigned index = 0; index < MAX_MODEL_PORTS; index++)
			profile->machines[machine].ports[index].subnet =
				profile->machines[machine].ports[index].manager = index;
}

static int at_least_one(int count)
{
	return count ? count : 1;
}

static void enter_machine(struct process *self)
{
	verbs_model_enter(self->plan.role == KVL_ROLE_WORKER ? WORKER_MACHINE : SERVER_MACHINE);
	forbid_shared_memory();
}

static void sum_through_every_lane(struct process *self)
{
	const struct cluster *cluster = self->argument;
	size_t bytes = (size_t)at_least_one(cluster->lanes) * BYTES_PER_LANE;
	struct model model = model_open(self->node, INT_KEY("sum", bytes));

	CHECK_CONTAINS(kvl_transport(self->node, 0), cluster->falls_back ? "tcp" : "rdma");
	for (uint64_t round = 0; round < ROUNDS; round++)
		model_exchange(&model, EXCHANGE(.seed = round));
	model_close(&model);
	if (cluster->body)
		cluster->body(self);
}

struct job *start_cluster(const struct cluster *cluster)
{
	static char options[200];
	int workers = at_least_one(cluster->workers);

	snprintf(options, sizeof(options), "transport=auto lanes=%d pool_bytes=1M spin_us=0 %s",
		 at_least_one(cluster->lanes), cluster->options ? cluster->options : "");

	struct job *job = job_create(JOB(.workers = workers, .servers = 1, .options = options,
					 .body = sum_through_every_lane, .argument = cluster,
					 .hang_seconds = HANG_SECONDS));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .before_open = enter_machine));
	for (int rank = 0; rank < workers; rank++)
		job_spawn(job, PROCESS(.rank = rank, .options = cluster->worker_options,
				       .before_open = enter_machine));
	return job;
}

const char *worker_log(struct job *job)
{
	return process_log(job_process(job, KVL_ROLE_WORKER, 0));
}

struct job *run_cluster(const struct cluster *cluster)
{
	struct job *job = start_cluster(cluster);

	job_finish(job);
	CHECK_EQ(verbs_model_counters()->early_packets, 0);
	CHECK_EQ(strstr(worker_log(job), "falls back from rdma") != NULL, cluster->falls_back);
	if (getenv("VERBS_MODEL_LOGS"))
		fputs(worker_log(job), stderr);
	return job;
}
