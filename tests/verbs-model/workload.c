/* One seed's job, whose shape, settings and mishap all follow from the seed. See run-seeds. */
#include "base/text.h"
#include "scenario.h"

#define PICK(random, ...)                                                                          \
	((const uint32_t[]){                                                                       \
		__VA_ARGS__})[next_random(random) % ARRAY_SIZE(((const uint32_t[]){__VA_ARGS__}))]

/* Odd seeds have a fault, each kind in turn. Half of the others have another mishap. */
static void choose_mishap(struct scenario *scenario, uint64_t seed)
{
	static const enum mishap others[] = {CALM, SMALL_MEMLOCK, CALM, STOPPED_PROCESS,
					     CALM, KILLED_PROCESS};

	scenario->mishap = seed % 2 ? FAULT : others[seed / 2 % ARRAY_SIZE(others)];
	if (scenario->mishap == FAULT)
		verbs_model_plan_fault(1 + seed / 2 % (FAULT_KINDS - 1), &scenario->random);
}

static struct scenario draw_scenario(struct profile *profile)
{
	struct scenario scenario = {.random = profile->seed};
	uint64_t *random = &scenario.random;

	choose_mishap(&scenario, profile->seed);
	scenario.workers = (int)PICK(random, 2, 3);
	scenario.servers = (int)PICK(random, 0, 1, 1, 2);
	scenario.queue_depth = PICK(random, 16, 16, 17, 31, 128);
	scenario.memlock = PICK(random, 0, 64, 256, 1024, 4096, 8192) * KiB;
	if (scenario.servers && (scenario.mishap == FAULT || scenario.mishap == SMALL_MEMLOCK))
		scenario.may_fall_back = PICK(random, false, true, true);

	uint32_t ring_bytes = PICK(random, 4, 8, 32, 256) * KiB;
	uint32_t pool_mib = PICK(random, 1, 4);
	uint32_t lanes = PICK(random, 1, 2, 2);
	uint32_t spin_us = PICK(random, 0, 0, 20);
	bool library_picks_rings = scenario.mishap == SMALL_MEMLOCK;

	if (!library_picks_rings)
		profile->max_message = ring_bytes << PICK(random, 0, 0, 1, 12);
	profile->traffic_class = (int)PICK(random, 32, 104, 106);
	snprintf(scenario.options, sizeof(scenario.options),
		 "lanes=%u pool_bytes=%uM spin_us=%u traffic_class=%d %s", lanes, pool_mib, spin_us,
		 profile->traffic_class,
		 library_picks_rings ? "" : formatted("ring_bytes=%u", ring_bytes));
	return scenario;
}

/* Half of the servers are so small that they compact their objects, and refuse some. */
static void plan_stores(struct scenario *scenario)
{
	scenario->object_bytes = PICK(&scenario->random, 0, 0, 4, 8) * MiB;
	scenario->is_elastic = scenario->mishap == KILLED_PROCESS && scenario->servers;
	if (scenario->is_elastic)
		kvi_text_append(scenario->options, sizeof(scenario->options), " max_workers=%d",
				scenario->workers + 1);
}

static void run_seed(enum work work)
{
	static const char *const outcomes[] = {
		[RIGHT] = "right", [FALLBACK] = "fallback", [NAMED_ERROR] = "error"};
	struct scenario scenario = draw_scenario(verbs_model_profile());
	const struct card_counters *counters = verbs_model_counters();

	scenario.work = work;
	if (work == STORES)
		plan_stores(&scenario);

	enum outcome outcome = run_scenario(&scenario);

	note("outcome: %s %" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu64,
	     outcomes[outcome], counters->requests, counters->reads_out_of_order,
	     counters->writes_before_reads, counters->faults, counters->writes_out_of_order);
}

TEST_ON(ON_RDMA, a_seeded_job_ends_in_right_sums_or_a_named_error)
{
	run_seed(KEYS);
}

TEST_ON(ON_RDMA, random_collectives_end_in_right_results_or_a_named_error)
{
	run_seed(GROUPS);
}

TEST_ON(ON_RDMA, objects_and_managed_rows_end_in_right_results_or_a_named_error)
{
	run_seed(STORES);
}
