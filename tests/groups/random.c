#include "groups.h"
#include "sequence.h"

static void follow_the_seed(struct process *self)
{
	CHECK_OK(run_group_sequence(self, self->argument));
}

/* GROUPS_SEEDS=N tries more. */
TEST(random_sequences_of_calls_follow_the_model)
{
	static const char *const options[] = {"", "ring_bytes=4K", "spin_us=0", "ring_bytes=32K"};
	const char *wanted = getenv("GROUPS_SEEDS");
	uint64_t seeds = wanted ? strtoull(wanted, NULL, 10) : scaled(5, 2);

	for (uint64_t seed = 0; seed < seeds; seed++) {
		const struct group_sequence plan = {
			.seed = seed, .steps = (int)scaled(150, 60), .max_bytes = 600 * KIB};

		run_job(JOB(.workers = 2 + (int)(seed % 5), .body = follow_the_seed,
			    .options = options[seed % ARRAY_SIZE(options)], .argument = &plan));
	}
}
