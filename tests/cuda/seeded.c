/* The suites' random sequences, from any seed. on_device.c moves their buffers. */
#include "../conformance/support.h"
#include "../groups/sequence.h"
#include "driver/stand_in.h"

static void follow_sequences(struct process *self)
{
	const char *text = getenv("CUDA_STAND_IN_SEED");
	uint64_t seed = text ? strtoull(text, NULL, 10) : 1;

	CHECK_OK(run_sequence_of_ops(self, &(struct sequence_plan){.seed = seed, .ops = 100}));
	CHECK_OK(run_group_sequence(
		self, &(struct group_sequence){.seed = seed, .steps = 30, .max_bytes = 600000}));

	struct stand_in_counts counts;

	CHECK_OK(cuda_stand_in_count(&counts));
	CHECK(counts.bytes_to_host && counts.bytes_to_device);
}

TEST(seeded_ops_and_collectives_match_their_models)
{
	run_job(JOB(.workers = 3, .servers = 1, .options = "lanes=2", .body = follow_sequences));
}
