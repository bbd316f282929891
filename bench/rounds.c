#include "rounds.h"

#include "stats.h"

enum { MIN_ROUNDS = 5, MAX_ROUNDS = 1000000 };

/* A sweep stops short of a size whose round would take longer, or carry more for one worker. */
#define SWEEP_MAX_ROUND (2500 * MILLISECOND)
#define SWEEP_MAX_BYTES (256 * MiB)

uint64_t budget_of(int milliseconds, bool sweep)
{
	if (milliseconds)
		return milliseconds * MILLISECOND;
	return sweep ? 200 * MILLISECOND : SECOND;
}

bool sweep_goes_on(size_t index, uint64_t max_size, int ops, uint64_t median, FILE *notes)
{
	uint64_t next = sweep_size(index + 1);
	uint64_t bytes = next * ops, time = median * (next / sweep_size(index));
	bool too_large = bytes > SWEEP_MAX_BYTES;

	if (!next || next > max_size)
		return false;
	if (!too_large && time <= SWEEP_MAX_ROUND)
		return true;
	if (notes)
		fprintf(notes,
			"The sweep stops here: a round at %s would take %s. --size runs any "
			"size.\n",
			format_size(next).text,
			too_large ? format_size(bytes).text : format_time(time).text);
	return false;
}

/* Gives the times and `rounds`, and clears the rest of the result. */
static int time_rounds(const struct rounds *rounds, uint64_t count, struct measurement *result)
{
	uint64_t *samples = malloc(count * sizeof(*samples));

	if (!samples)
		return kvi_fail_memory("the rounds' times");
	memset(samples, 0xff, count * sizeof(*samples)); /* or the rounds would fault it in */

	int status = rounds->barrier(rounds->context);
	uint64_t start = clock_now(), last = start;
	for (uint64_t round = 0; round < count && !status; round++) {
		status = rounds->run(rounds->context);
		uint64_t now = clock_now();
		samples[round] = now - last;
		last = now;
	}
	/* A worker that sorts or checks would slow those that are still being timed. */
	if (!status)
		status = rounds->barrier(rounds->context);

	struct percentiles own = percentiles_of(samples, count);
	uint64_t slowest[TEAM_VALUES] = {own.median, own.p99, last - start};
	free(samples);
	if (!status)
		status = team_max(rounds->team, slowest);
	*result = (struct measurement){slowest[0], slowest[1], slowest[2], .rounds = count};
	return status;
}

/* Runs for about a tenth of the budget, and says how many rounds would fill it. */
static int warm_up(const struct rounds *rounds, uint64_t budget, uint64_t *count)
{
	for (uint64_t batch = 1;; batch *= 4) {
		struct measurement trial = {0};
		int status = time_rounds(rounds, batch, &trial);

		if (status)
			return status;
		if (trial.elapsed >= budget / 20 || batch >= MAX_ROUNDS) {
			*count = clamp_u64(budget * batch / max_u64(trial.elapsed, 1), MIN_ROUNDS,
					   MAX_ROUNDS);
			return 0;
		}
	}
}

int rounds_measure(const struct rounds *rounds, uint64_t count, uint64_t budget,
		   struct measurement *result)
{
	uint64_t fitting = 0;
	int status = rounds->run_checked(rounds->context);

	if (!status)
		status = warm_up(rounds, budget, &fitting);
	if (!status && rounds->begin)
		status = rounds->begin(rounds->context);
	if (!status)
		status = ports_mark(rounds->team);
	if (!status)
		status = time_rounds(rounds, count ? count : fitting, result);
	if (!status)
		status = ports_find_busiest(rounds->team, result->elapsed, &result->port);
	if (!status && rounds->end)
		status = rounds->end(rounds->context);
	/* The first timed round alone could have left that result. */
	if (!status)
		status = rounds->run_checked(rounds->context);
	if (status)
		return status;
	result->all_rounds = rounds->log->all_rounds;
	result->verified = !rounds->log->wrong;
	return team_all(rounds->team, &result->verified);
}
