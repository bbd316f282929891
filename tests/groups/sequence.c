#include "sequence.h"

#include <stdlib.h>
#include <string.h>

#include "exercise.h"

enum { GROUPS = 3, MAX_PENDING = 8 };

/* A collective, or else a message to the next member and one from the member before. */
struct step {
	struct exercise collective;
	struct call message;
	char *sent, *received;
	kvl_request request;
};

struct run {
	struct process *self;
	const struct group_sequence *plan;
	kvl_group *groups[GROUPS]; /* NULL if this worker isn't in it */
	struct step steps[MAX_PENDING];
	int pending, status;
};

static void take_status(struct run *run, int status)
{
	if (!status || run->status)
		return;
	if (!run->plan->failed)
		FAIL("seed %llu: a call failed with %d", (unsigned long long)run->plan->seed,
		     status);
	run->status = status;
	run->plan->failed(run->self, status);
}

/* All the workers, all of them backwards, and all but the first. */
static void open_groups(struct run *run)
{
	int workers = kvl_num_workers(run->self->node), ranks[MAX_MEMBERS];

	for (int i = 0; i < workers; i++)
		ranks[i] = workers - 1 - i;
	take_status(run, kvl_group_open(run->self->node, "all", NULL, 0, &run->groups[0]));
	for (int i = 1; i < GROUPS && !run->status; i++)
		if (i == 1 || kvl_rank(run->self->node) > 0)
			take_status(run,
				    kvl_group_open(run->self->node, "some", ranks,
						   (size_t)(workers + 1 - i), &run->groups[i]));
}

static int start_message(struct run *run, struct step *step, kvl_group *group)
{
	int rank = kvl_group_rank(group), size = kvl_group_size(group);
	size_t bytes = step->message.count;
	uint32_t tag = step->message.seed % 3;

	step->sent = malloc(2 * bytes + 1);
	CHECK(step->sent);
	step->received = step->sent + bytes;
	step->message.root = (rank + size - 1) % size;
	call_input(&step->message, rank, 0, step->sent, bytes);

	const struct kvl_op ops[] = {
		KVL_OP(.kind = KVL_OP_GROUP_SEND, .group = group, .src = step->sent, .bytes = bytes,
		       .peer = (rank + 1) % size, .tag = tag),
		KVL_OP(.kind = KVL_OP_GROUP_RECEIVE, .group = group, .dst = step->received,
		       .bytes = bytes, .peer = step->message.root, .tag = tag),
	};

	return kvl_submit(run->self->node, ops, 2, &step->request);
}

static void start_step(struct run *run, kvl_group *group, uint64_t seed)
{
	struct step *step = &run->steps[run->pending++];
	struct call call = random_call(seed, kvl_group_size(group), run->plan->max_bytes);
	uint64_t own = scramble(seed + 1000 * (uint64_t)kvl_rank(run->self->node));

	*step = (struct step){.message = call};
	if (seed % 5 == 0) {
		take_status(run, start_message(run, step, group));
		return;
	}
	call.in_place = own % 2;
	call.misalignment = own / 2 % 2 ? own / 4 % 16 : 0;
	exercise_open(&step->collective, group, &call);
	take_status(run, exercise_start(&step->collective, &step->request));
}

static void finish_step(struct run *run, struct step *step)
{
	int status = step->request ? kvl_wait(run->self->node, step->request, -1) : run->status;

	take_status(run, status);
	if (step->sent) {
		call_input(&step->message, step->message.root, 0, step->sent, step->message.count);
		CHECK(status || memcmp(step->sent, step->received, step->message.count) == 0);
		free(step->sent);
		return;
	}
	if (status) {
		exercise_remember(&step->collective);
		if (run->plan->await_late_writes)
			run->plan->await_late_writes();
		exercise_check_unchanged(&step->collective);
	} else {
		exercise_check(&step->collective);
	}
	exercise_close(&step->collective);
}

int run_group_sequence(struct process *self, const struct group_sequence *plan)
{
	struct run run = {.self = self, .plan = plan};

	open_groups(&run);
	for (int i = 0; i < plan->steps && !run.status; i++) {
		uint64_t seed = scramble(plan->seed << 20 | (uint64_t)i);
		kvl_group *group = run.groups[seed / 8 % GROUPS];

		if (group)
			start_step(&run, group, seed);
		/* Every worker waits at the same steps, for calls that all have issued. */
		if (run.status || seed % 4 == 0 || (i + 1) % MAX_PENDING == 0 ||
		    i + 1 == plan->steps)
			while (run.pending)
				finish_step(&run, &run.steps[--run.pending]);
	}
	for (int i = 0; i < GROUPS; i++)
		CHECK_OK(kvl_group_close(run.groups[i]));
	return run.status;
}
