/* The collectives of each step, in a group of the workers that were at the last roll calls. */
#include "chaos.h"

enum { MOST_BYTES = 1 << 20 };

/*
 * A group is used only after a second roll call with the same workers, which shows that they have
 * all opened it. Otherwise it might wait for a replacement, which has never heard of it.
 */
int team_regroup(struct team *team, struct process *self, unsigned ranks, unsigned incarnations)
{
	int list[MAX_RANKS];
	size_t count = 0;

	team->is_confirmed = incarnations == team->incarnations;
	if (team->is_confirmed)
		return 0;
	CHECK_OK(kvl_group_close(team->group));
	*team = (struct team){.ranks = ranks, .incarnations = incarnations};
	for (int rank = 0; rank < MAX_RANKS; rank++)
		if (ranks >> rank & 1)
			list[count++] = rank;
	return kvl_group_open(self->node, formatted("team %x", incarnations), list, count,
			      &team->group);
}

/* An elastic job goes on, and its next roll call will lack the worker that is named. */
static int excuse_lost_member(const struct team *team, const struct process *self, int status)
{
	const struct trial *trial = self->argument;
	unsigned losable = team->ranks & ~plan_steady_workers(&trial->plan);
	bool is_loss = status == -ECONNRESET || status == -ENOTCONN;

	for (int rank = 0; is_loss && rank < MAX_RANKS; rank++)
		if (losable >> rank & 1 && strstr(kvl_error(), formatted("worker %d", rank)))
			return 0;
	return status;
}

int team_start(struct team *team, struct process *self, uint32_t step)
{
	const struct trial *trial = self->argument;

	for (; team->is_confirmed && team->started < TEAM_CALLS; team->started++) {
		struct exercise *exercise = &team->calls[team->started];
		uint64_t seed = (trial->plan.seed << 20 | step) * TEAM_CALLS + team->started;
		struct call call = random_call(seed, kvl_group_size(team->group), MOST_BYTES);

		if (!team->started) /* so that every step has a large one */
			call = (struct call){.count = 70000 + seed % 999, .seed = seed};
		call.in_place = (step + (uint32_t)self->rank) % 2;
		exercise_open(exercise, team->group, &call);
		if (is_planted("wrong-collective") && !trial->incarnation && !team->started)
			*(float *)exercise->op.src += 1;

		int status = exercise_start(exercise, &team->requests[team->started]);

		if (status) {
			exercise_close(exercise);
			return excuse_lost_member(team, self, status);
		}
	}
	return 0;
}

int team_wait(struct team *team, struct process *self)
{
	while (team->started) {
		struct exercise *exercise = &team->calls[--team->started];
		int status = kvl_wait(self->node, team->requests[team->started], -1);

		if (!status)
			exercise_check(exercise);
		exercise_close(exercise);
		if (excuse_lost_member(team, self, status))
			return status;
	}
	return 0;
}
