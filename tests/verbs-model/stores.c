/* A scenario's work on objects, and on the rows of tables. */
#include "../chaos/upkeep.h"
#include "../objects/traffic.h"
#include "scenario.h"

enum { STEPS = 240, STEPS_PER_TABLE_OP = 12, NAMES = 24 };

/* A full server would refuse rows too, so then there are only objects. */
void use_stores(struct process *self, bool may_be_full)
{
	const struct traffic_plan plan = {.seed = verbs_model_profile()->seed,
					  .writer = (uint16_t)(self->rank + 1),
					  .names = NAMES,
					  .writes_in_8 = 3,
					  .striped_in_64 = 4,
					  .deletes = true,
					  .may_be_full = may_be_full,
					  .bulletin = self->job->shared,
					  .await_late_writes = verbs_model_drain};
	struct traffic *traffic = NULL;
	struct upkeep *upkeep = NULL;
	int status = traffic_open(&traffic, self->node, &plan);

	if (!status && !may_be_full)
		status = upkeep_open(&upkeep, self->node, plan.seed, (unsigned)self->rank);
	for (int step = 0; !status && step < STEPS; step++) {
		status = traffic_step(traffic);
		if (!status && upkeep && step % STEPS_PER_TABLE_OP == 0)
			status = upkeep_step(upkeep);
	}
	if (!status)
		status = traffic_rest(traffic);
	if (!status)
		status = kvl_barrier(self->node);
	if (!status)
		status = traffic_await_no_leak(self);
	if (status)
		check_failure(self, status);
	upkeep_close(upkeep);
	traffic_close(traffic);
}

enum { CLIENTS = 8, OBJECTS = 12 };

static void lock_little(struct process *self)
{
	(void)self;
	limit_memlock(8 * MiB);
}

static void put_or_get_and_stay(struct process *self)
{
	int32_t *words = alloc_ints(self->node, MiB, self->rank ? -1 : 7);

	for (int i = 0; !self->rank && i < OBJECTS; i++)
		CHECK_OK(kvl_put(self->node, formatted("%d", i), &(struct kvl_part){words, MiB}, 1,
				 NULL));
	CHECK_OK(kvl_get(self->node, formatted("%d", self->rank), words, &(size_t){MiB}, NULL));
	CHECK_INTS(words, MiB, 7);
	job_post(self->job, "served");
	job_await(self->job, "served", CLIENTS);
}

TEST_ON(ON_RDMA, objects_leave_locked_memory_for_the_links_of_latecomers)
{
	verbs_model_start_plain()->limits_memlock = true;

	struct job *job =
		job_create(JOB(.workers = 1, .servers = 1, .body = put_or_get_and_stay,
			       .options = "lanes=1 pool_bytes=1M spin_us=0 max_workers=8"));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .before_open = lock_little));
	job_spawn(job, PROCESS(.rank = 0));
	job_await(job, "served", 1);
	for (int rank = 1; rank < CLIENTS; rank++)
		job_spawn(job, PROCESS(.rank = rank, .options = "observer=on"));
	job_finish(job);
	job_await_log(job, "raise ulimit -l");
}
