/* Many nodes, and too few descriptors for them. */
#include <dirent.h>
#include <sys/resource.h>

#include "support.h"

static void sum_a_little(struct process *self)
{
	sum_bytes(self, 64 * KIB);
}

TEST_ON(ON_SHM | ON_TCP, sixty_four_workers_and_four_servers_sum)
{
	run_job(JOB(.workers = 64, .servers = 4, .options = "lanes=1", .body = sum_a_little));
}

struct shortage {
	int spare; /* descriptors that the process may open */
	int status;
};

static rlim_t count_open_descriptors(void)
{
	DIR *folder = opendir("/proc/self/fd");
	rlim_t count = 0;

	CHECK(folder);
	for (struct dirent *entry; (entry = readdir(folder));)
		count += entry->d_name[0] != '.';
	closedir(folder);
	return count - 1;
}

static void open_with_few_descriptors(struct process *self)
{
	struct shortage *shortage = self->job->shared;
	struct rlimit usual;

	CHECK_OK(getrlimit(RLIMIT_NOFILE, &usual));

	const struct rlimit low = {count_open_descriptors() + (rlim_t)shortage->spare,
				   usual.rlim_max};

	CHECK_OK(setrlimit(RLIMIT_NOFILE, &low));
	shortage->status = job_open_node(self->job, &self->plan, &self->node);
	CHECK_OK(setrlimit(RLIMIT_NOFILE, &usual));
	if (shortage->status)
		CHECK_CONTAINS(kvl_error(), formatted("the limit is %ju: raise ulimit -n",
						      (uintmax_t)low.rlim_cur));
	CHECK_OK(kvl_close(self->node));
}

static void open_and_close(struct process *self)
{
	if (job_open_node(self->job, &self->plan, &self->node) == 0)
		kvl_close(self->node);
}

/* Rank 0 of that role is the one that is short of descriptors. */
static int start_short_of_descriptors(enum kvl_role role, int workers, int servers, int spare)
{
	const int counts[] = {workers, servers, 1};
	struct job *job =
		job_create(JOB(.workers = workers, .servers = servers, .options = "lanes=1"));
	struct shortage *shortage = job->shared;

	shortage->spare = spare;
	for (enum kvl_role each = KVL_ROLE_SCHEDULER; each >= KVL_ROLE_WORKER; each--)
		for (int rank = 0; rank < counts[each - KVL_ROLE_WORKER]; rank++)
			job_spawn(job,
				  PROCESS(.role = each, .rank = rank,
					  .main = each == role && !rank ? open_with_few_descriptors
									: open_and_close));
	process_finish(job_process(job, role, 0));
	/* If it never joined, they would wait for start_timeout. */
	for (int i = 0; i < job->process_count; i++)
		if (!job->processes[i].ended)
			process_kill(&job->processes[i]);
	return shortage->status;
}

TEST_ON(ON_SHM | ON_TCP, a_big_job_with_too_few_descriptors_names_the_limit)
{
	CHECK(start_short_of_descriptors(KVL_ROLE_SCHEDULER, 64, 4, 32) < 0);
	CHECK(start_short_of_descriptors(KVL_ROLE_SERVER, 64, 4, 32) < 0);
}

TEST_ON(ON_SHM | ON_TCP, whichever_descriptor_is_one_too_many_the_limit_is_named)
{
	for (enum kvl_role role = KVL_ROLE_WORKER; role <= KVL_ROLE_SCHEDULER; role++) {
		int spare = 0;

		while (start_short_of_descriptors(role, 2, 2, spare))
			CHECK(++spare < 40);
		CHECK(spare > 0);
	}
}
