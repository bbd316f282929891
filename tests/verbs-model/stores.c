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
