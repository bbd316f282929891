/* The engine with no job: its links are stand-ins, whose transfers end when a test says so. */
#include "engine/engine.h"
#include "link/driver.h"
#include "unit.h"

enum { ENDPOINTS = 256, SEVERAL = 20, MAX_TASKS = 6 };
#define WINDOW (2 * MiB)

struct rig {
	struct poll_group group;
	struct engine engine;
	struct link links[ENDPOINTS];
	struct endpoint endpoints[ENDPOINTS];
	struct list in_flight; /* transfers, oldest first */
	bool posts_writes; /* as a device does: they finish at once, and are acknowledged later */
	struct transfer *unacknowledged[4 * ENDPOINTS];
	unsigned unacknowledged_count;
	uint64_t random;
};

/* A sum of f32, with its buffers. A handle's address is a pointer of this process. */
struct sum {
	struct task task;
	struct participant participants[ENDPOINTS];
	float *inputs[ENDPOINTS], *results[ENDPOINTS];
	unsigned count;
	size_t elements;
};

static struct rig *rig_of(struct link *link)
{
	return container_of(link->group, struct rig, group);
}

static void start_direct(struct link *link, struct transfer *transfer)
{
	struct rig *rig = rig_of(link);

	if (!transfer->write || !rig->posts_writes) {
		list_append(&rig->in_flight, &transfer->node);
		return;
	}
	assert_true(rig->unacknowledged_count < ARRAY_SIZE(rig->unacknowledged));
	rig->unacknowledged[rig->unacknowledged_count++] = transfer;
	transfer->unacknowledged = true;
	link_finish_direct(link, transfer);
}

static char *map(struct link *link, struct remote_buffer remote, size_t bytes)
{
	(void)link;
	(void)bytes;
	return remote.rkey ? NULL : (char *)(uintptr_t)remote.address;
}

static void destroy(struct link *link)
{
	(void)link;
}

static void use_pool(struct rig *rig, uint64_t bytes)
{
	struct pool *pool = &rig->engine.space.pool;

	kvi_pool_close(pool);
	*pool = (struct pool){0};
	assert_int_equal(kvi_pool_open(pool, bytes), 0);
	pool->region.mrs[0].mr = rig; /* so that transfers are direct */
}

static int open_rig(void **state)
{
	static const struct link_ops ops = {
		.destroy = destroy, .map = map, .start_direct = start_direct};
	struct rig *rig = *state = calloc(1, sizeof(*rig));
	const struct sum_kernels *kernels;

	assert_int_equal(kvi_sum_select(ISA_AUTO, &kernels), 0);
	assert_int_equal(kvi_poll_group_open(&rig->group), 0);
	kvi_engine_init(&rig->engine, &rig->group, kernels);
	use_pool(rig, MIN_POOL_BYTES);
	list_init(&rig->in_flight);
	for (unsigned i = 0; i < ENDPOINTS; i++) {
		kvi_link_init(&rig->links[i], &(struct link_terms){.ops = &ops,
								   .group = &rig->group,
								   .socket = -1,
								   .ring_bytes = MIN_RING_BYTES});
		rig->links[i].mr_index = 0;
		rig->endpoints[i].link = &rig->links[i];
	}
	return 0;
}

static int close_rig(void **state)
{
	struct rig *rig = *state;

	for (unsigned i = 0; i < ENDPOINTS; i++)
		kvi_link_close(rig->endpoints[i].link);
	kvi_engine_close(&rig->engine);
	kvi_poll_group_close(&rig->group);
	free(rig);
	return 0;
}

static struct operand operand_of(enum reach reach, float *buffer)
{
	if (reach == REACH_LOCAL)
		return (struct operand){reach, .memory = (char *)buffer};
	return (struct operand){reach, .remote.address = (uintptr_t)buffer};
}

/* Between `count` endpoints from `first` on. Magnitudes vary, so another order gives other bits. */
static struct sum *new_sum(struct rig *rig, unsigned first, unsigned count, size_t elements,
			   enum reach reach)
{
	struct sum *sum = calloc(1, sizeof(*sum));
	float *value = calloc(elements + 1, sizeof(float));

	sum->count = count;
	sum->elements = elements;
	sum->task = (struct task){
		.participants = sum->participants,
		.bytes = elements * sizeof(float),
		.sink = {.memory = (char *)value,
			 .region = &rig->engine.space.pool.region,
			 .dtype = KVL_F32},
	};
	for (unsigned i = 0; i < count; i++) {
		sum->inputs[i] = calloc(elements + 1, sizeof(float));
		sum->results[i] = calloc(elements + 1, sizeof(float));
		for (size_t at = 0; at < elements; at++)
			sum->inputs[i][at] = (float)(1 + random_below(&rig->random, 1 << 24)) /
					     (float)(1 << random_below(&rig->random, 20));
		sum->participants[i] = (struct participant){
			.next = i + 1 < count ? &sum->participants[i + 1] : NULL,
			.endpoint = &rig->endpoints[first + i],
			.src = operand_of(reach, sum->inputs[i]),
			.dst = operand_of(reach == REACH_LOCAL ? REACH_NONE : reach,
					  sum->results[i]),
		};
	}
	return sum;
}

static void free_sum(struct sum *sum)
{
	for (unsigned i = 0; i < sum->count; i++) {
		free(sum->inputs[i]);
		free(sum->results[i]);
	}
	free(sum->task.sink.memory);
	free(sum);
}

static float plain_sum(const struct sum *sum, size_t at)
{
	float total = 0;
	unsigned inputs = 0;

	for (unsigned i = 0; i < sum->count; i++) {
		if (sum->participants[i].src.reach && !sum->participants[i].endpoint->lost) {
			total += sum->inputs[i][at];
			inputs++;
		}
	}
	return sum->task.sink.mean ? total / (float)inputs : total;
}

static void check_and_free(struct sum *sum)
{
	const float *sink = (const float *)sum->task.sink.memory;

	for (size_t at = 0; at < sum->elements; at++)
		assert_true(sink[at] == plain_sum(sum, at));
	for (unsigned i = 0; i < sum->count; i++) {
		if (sum->participants[i].dst.reach && !sum->participants[i].endpoint->lost)
			assert_memory_equal(sum->results[i], sink, sum->task.bytes);
		assert_true(sum->results[i][sum->elements] == 0);
	}
	free_sum(sum);
}

static struct task *run(struct rig *rig)
{
	int64_t budget = INT64_MAX;

	return kvi_engine_run(&rig->engine, &budget);
}

static void move_bytes(const struct transfer *transfer)
{
	char *remote = (char *)(uintptr_t)transfer->remote.address + transfer->span.offset;

	memcpy(transfer->write ? remote : transfer->local,
	       transfer->write ? transfer->local : remote, transfer->bytes);
}

static void end_transfer(struct rig *rig, struct transfer *transfer)
{
	move_bytes(transfer);
	list_remove(&transfer->node);
	list_append(&rig->group.finished, &transfer->node);
}

/* Only now is the source read, so one that was reused too early shows. */
static void acknowledge_writes(struct rig *rig, const struct link *except)
{
	unsigned kept = 0;

	for (unsigned i = 0; i < rig->unacknowledged_count; i++) {
		struct transfer *transfer = rig->unacknowledged[i];

		if (transfer->link == except) {
			rig->unacknowledged[kept++] = transfer;
			continue;
		}
		move_bytes(transfer);
		link_acknowledge(transfer->link, transfer);
	}
	rig->unacknowledged_count = kept;
}

/* Ends transfers in a random order, but none of `stalled`. NULL if nothing more can be done. */
static struct task *run_to_a_task(struct rig *rig, const struct link *stalled)
{
	for (;;) {
		struct task *done = run(rig);
		struct transfer *chosen = NULL;
		unsigned seen = 0;

		if (done)
			return done;
		list_for_each(struct transfer, transfer, &rig->in_flight, node)
			if (transfer->link != stalled && !random_below(&rig->random, ++seen))
				chosen = transfer;
		if (chosen)
			end_transfer(rig, chosen);
		else if (!engine_has_work(&rig->engine))
			return NULL;
	}
}

static void assert_idle(const struct rig *rig)
{
	const struct pool *pool = &rig->engine.space.pool;

	assert_false(engine_has_work(&rig->engine));
	assert_int_equal(pool->free_count, pool->slot_count);
	assert_int_equal(rig->engine.chunks.used + rig->engine.space.transfers.used, 0);
	for (const struct endpoint *at = rig->endpoints; at < rig->endpoints + ENDPOINTS; at++)
		assert_int_equal(at->alone.window_used + at->with_others.window_used +
					 at->alone.slots_held + at->with_others.slots_held,
				 0);
}

#define RIG_TEST(name)                                                                             \
	static void name##_on(struct rig *rig);                                                    \
	static void name(void **state)                                                             \
	{                                                                                          \
		name##_on(*state);                                                                 \
		assert_idle(*state);                                                               \
	}                                                                                          \
	static void name##_on(struct rig *rig)

RIG_TEST(a_task_in_local_memory_or_an_empty_one_ends_at_once)
{
	struct sum *local = new_sum(rig, 0, SEVERAL, 10000, REACH_LOCAL);
	struct sum *empty = new_sum(rig, 0, 2, 0, REACH_DIRECT);

	assert_true(kvi_engine_start(&rig->engine, &local->task));
	assert_true(kvi_engine_start(&rig->engine, &empty->task));
	check_and_free(local);
	check_and_free(empty);
}

RIG_TEST(sums_go_from_left_to_right_whatever_the_reach_and_the_order_of_transfers)
{
	static const enum reach reaches[] = {REACH_NONE, REACH_MAPPED, REACH_DIRECT, REACH_LOCAL};

	for (int trial = 0; trial < 100; trial++) {
		struct sum *sums[MAX_TASKS];

		use_pool(rig, MIN_POOL_BYTES << trial % 4);
		for (unsigned i = 0; i < MAX_TASKS; i++) {
			unsigned count = 1 + random_below(&rig->random, 2 * SEVERAL);
			size_t elements = 1 + random_below(&rig->random, i % 2 ? 100 : 12000);
			struct sum *sum = sums[i] = new_sum(rig, 0, count, elements, REACH_DIRECT);

			for (unsigned at = 1; at < count; at++) {
				sum->participants[at].src = operand_of(
					reaches[random_below(&rig->random, 4)], sum->inputs[at]);
				sum->participants[at].dst.reach =
					reaches[random_below(&rig->random, 3)];
			}
			sum->task.sink.mean = random_below(&rig->random, 2);
			sum->task.sink_changes = random_below(&rig->random, 2);
			assert_false(kvi_engine_start(&rig->engine, &sum->task));
		}
		for (unsigned i = 0; i < MAX_TASKS; i++)
			assert_non_null(run_to_a_task(rig, NULL));
		for (unsigned i = 0; i < MAX_TASKS; i++) {
			assert_int_equal(sums[i]->task.state, TASK_DONE);
			check_and_free(sums[i]);
		}
	}
}

/* Its first reads, so many as there are hosts of 8, must go to every one of those. */
static void check_reads_at_once(struct rig *rig, unsigned count)
{
	bool is_read[ENDPOINTS] = {0}, host_is_read[ENDPOINTS / 8] = {0};
	unsigned reads = 0;

	list_for_each(struct transfer, transfer, &rig->in_flight, node) {
		size_t rank = (size_t)(transfer->link - rig->links);

		assert_int_equal(transfer->bytes, 32 * KiB);
		is_read[rank] = true;
		host_is_read[rank / 8] |= reads++ < count / 8;
	}
	assert_int_equal(reads, 2 * count);
	for (unsigned rank = 0; rank < count; rank++)
		assert_true(is_read[rank] && host_is_read[rank / 8]);
}

RIG_TEST(two_chunks_at_a_time_fetch_from_all_of_64_or_256_endpoints)
{
	for (unsigned count = 64; count <= ENDPOINTS; count *= 4) {
		struct sum *sum = new_sum(rig, 0, count, 80 * KiB / sizeof(float), REACH_DIRECT);

		use_pool(rig, kvi_pool_usual_bytes(count, UINT64_MAX));
		rig->engine.space.place = count / 5;
		kvi_engine_start(&rig->engine, &sum->task);
		assert_null(run(rig));
		check_reads_at_once(rig, count);
		assert_ptr_equal(run_to_a_task(rig, NULL), &sum->task);
		check_and_free(sum);
	}
}

static void a_pool_grows_with_the_links_as_far_as_is_affordable(void **state)
{
	(void)state;
	assert_int_equal(kvi_pool_usual_bytes(85, UINT64_MAX), 16 * MiB);
	assert_int_equal(kvi_pool_usual_bytes(1000, UINT64_MAX), 48 * MiB);
	assert_int_equal(kvi_pool_usual_bytes(1000, 33 * MiB), 32 * MiB);
	assert_int_equal(kvi_pool_usual_bytes(1000, 0), 16 * MiB);
}

RIG_TEST(a_small_pool_takes_many_inputs_in_several_batches)
{
	for (size_t elements = 500; elements < 10000; elements *= 4) {
		struct sum *sum = new_sum(rig, 0, ENDPOINTS - 3, elements, REACH_DIRECT);

		sum->task.sink_changes = true;
		kvi_engine_start(&rig->engine, &sum->task);
		assert_ptr_equal(run_to_a_task(rig, NULL), &sum->task);
		assert_in_range(sum->task.batch, SUM_MAX_INPUTS, sum->count - 1);
		check_and_free(sum);
	}
}

/* The same task on inputs in local memory, which needs no slot. */
static void check_against_local(struct rig *rig, struct sum *sum)
{
	char *sink = sum->task.sink.memory;

	memset(sink, 0, sum->task.bytes);
	for (unsigned i = 0; i < sum->count; i++) {
		sum->participants[i].src = operand_of(REACH_LOCAL, sum->inputs[i]);
		sum->participants[i].dst.reach = REACH_NONE;
	}
	assert_true(kvi_engine_start(&rig->engine, &sum->task));
	for (unsigned i = 0; i < sum->count; i++)
		assert_memory_equal(sum->results[i], sink, sum->task.bytes);
}

RIG_TEST(inputs_of_any_width_share_slots_with_their_sum_and_its_copy)
{
	static const struct sink sinks[] = {
		{.dtype = KVL_BF16},
		{.dtype = KVL_I8, .mean = true},
		{.dtype = KVL_F32, .compression = KVL_COMPRESS_BF16},
		{.dtype = KVL_F32, .compression = KVL_COMPRESS_2BIT, .threshold = 1},
	};

	for (unsigned trial = 0; trial < 40; trial++) {
		unsigned count = SUM_MAX_INPUTS + 1 + random_below(&rig->random, 60);
		size_t elements = 1 + random_below(&rig->random, trial % 5 ? 5000 : 40000);
		struct sum *sum = new_sum(rig, 0, count, elements, REACH_DIRECT);
		char *value = sum->task.sink.memory;

		use_pool(rig, MIN_POOL_BYTES * (1 + random_below(&rig->random, 8)));
		sum->task.sink = sinks[trial % ARRAY_SIZE(sinks)];
		sum->task.sink.memory = value; /* in no region, so the result leaves from a copy */
		for (unsigned i = 0; i < count; i++)
			for (size_t at = 0; at < sum->task.bytes; at++)
				((char *)sum->inputs[i])[at] &= 0x3f; /* finite in every type */
		kvi_engine_start(&rig->engine, &sum->task);
		assert_ptr_equal(run_to_a_task(rig, NULL), &sum->task);
		check_against_local(rig, sum);
		free_sum(sum);
	}
}

RIG_TEST(a_task_comes_back_when_its_writes_are_posted_and_again_when_they_are_acknowledged)
{
	rig->posts_writes = true;
	for (int from_copy = 0; from_copy < 2; from_copy++) {
		struct sum *sum = new_sum(rig, 0, 3, 10000, REACH_DIRECT);
		struct sum *next = new_sum(rig, 0, 3, 10000, REACH_DIRECT);
		struct participant *participants = malloc(sizeof(sum->participants));

		/* They may go after the first time, which AddressSanitizer checks. */
		for (unsigned i = 0; i < sum->count; i++) {
			participants[i] = sum->participants[i];
			participants[i].next = i + 1 < sum->count ? &participants[i + 1] : NULL;
		}
		sum->task.participants = participants;
		sum->task.sink_changes = from_copy;
		kvi_engine_start(&rig->engine, &sum->task);
		assert_ptr_equal(run_to_a_task(rig, NULL), &sum->task);
		assert_int_equal(sum->task.state, TASK_AWAITS_ACKS);
		free(participants);

		kvi_engine_start(&rig->engine, &next->task); /* it takes whatever slots are free */
		assert_ptr_equal(run_to_a_task(rig, NULL), &next->task);
		acknowledge_writes(rig, &rig->links[1]);
		assert_null(run(rig));
		acknowledge_writes(rig, NULL);
		assert_ptr_equal(run(rig), &sum->task);
		assert_int_equal(sum->task.state, TASK_DONE);
		assert_ptr_equal(run(rig), &next->task);
		check_and_free(sum);
		check_and_free(next);
	}
}

RIG_TEST(a_link_that_acknowledges_nothing_holds_only_its_share_of_the_slots_until_it_is_cut)
{
	const struct pool *pool = &rig->engine.space.pool;
	struct sum *pull = new_sum(rig, 0, 1, 2 * MiB / sizeof(float), REACH_DIRECT);

	rig->posts_writes = true;
	pull->participants[0].src.reach = REACH_NONE;
	pull->task.sink_changes = true;
	kvi_engine_start(&rig->engine, &pull->task);
	assert_null(run_to_a_task(rig, NULL));
	assert_in_range(pool->free_count, pool->slot_count / 2, pool->slot_count - 1);
	kvi_engine_cut(&rig->engine, &rig->endpoints[0]);
	assert_ptr_equal(run_to_a_task(rig, NULL), &pull->task);
	assert_int_equal(pull->task.state, TASK_DONE);
	free_sum(pull);
}

RIG_TEST(higher_priority_goes_first_and_then_the_older)
{
	static const int32_t priorities[] = {0, 5, 0, -1, 5};
	static const unsigned order[] = {1, 4, 0, 2, 3};
	struct sum *sums[ARRAY_SIZE(order)];

	for (unsigned i = 0; i < ARRAY_SIZE(order); i++) {
		sums[i] = new_sum(rig, 0, 2, 9000, REACH_MAPPED);
		sums[i]->task.priority = priorities[i];
		kvi_engine_start(&rig->engine, &sums[i]->task);
	}
	for (unsigned i = 0; i < ARRAY_SIZE(order); i++) {
		assert_ptr_equal(run(rig), &sums[order[i]]->task);
		check_and_free(sums[order[i]]);
	}
}

RIG_TEST(a_run_stops_when_its_budget_is_used_up)
{
	struct sum *sum = new_sum(rig, 0, 2, MiB / sizeof(float), REACH_MAPPED);
	int64_t budget = 256 * KiB;

	kvi_engine_start(&rig->engine, &sum->task);
	assert_null(kvi_engine_run(&rig->engine, &budget));
	assert_int_equal(sum->task.started, 128 * KiB);
	assert_ptr_equal(run(rig), &sum->task);
	check_and_free(sum);
}

RIG_TEST(a_stalled_link_holds_half_the_slots_at_most_and_stalls_only_its_tasks)
{
	const struct pool *pool = &rig->engine.space.pool;
	struct sum *alone = new_sum(rig, 0, 1, MiB, REACH_DIRECT);
	struct sum *with_others = new_sum(rig, 0, 3, MiB / 8, REACH_DIRECT);
	struct sum *elsewhere = new_sum(rig, 3, 9, MiB / 8, REACH_DIRECT);

	kvi_engine_start(&rig->engine, &alone->task);
	kvi_engine_start(&rig->engine, &with_others->task);
	kvi_engine_start(&rig->engine, &elsewhere->task);
	assert_ptr_equal(run_to_a_task(rig, &rig->links[0]), &elsewhere->task);
	assert_null(run_to_a_task(rig, &rig->links[0]));
	assert_in_range(pool->free_count, pool->slot_count / 2, pool->slot_count - 1);
	assert_int_equal(alone->task.state, TASK_AWAITS_WINDOW);
	assert_non_null(run_to_a_task(rig, NULL));
	assert_non_null(run_to_a_task(rig, NULL));
	check_and_free(alone);
	check_and_free(with_others);
	check_and_free(elsewhere);
}

RIG_TEST(a_link_has_one_window_of_bytes_in_flight)
{
	struct sum *pull = new_sum(rig, 0, 1, 3 * WINDOW / sizeof(float), REACH_DIRECT);
	size_t bytes = 0;

	pull->participants[0].src.reach = REACH_NONE;
	memcpy(pull->task.sink.memory, pull->inputs[0], pull->task.bytes);
	kvi_engine_start(&rig->engine, &pull->task);
	assert_null(run(rig));
	list_for_each(struct transfer, transfer, &rig->in_flight, node)
		bytes += transfer->bytes;
	assert_int_equal(bytes, WINDOW);
	assert_ptr_equal(run_to_a_task(rig, NULL), &pull->task);
	assert_memory_equal(pull->results[0], pull->inputs[0], pull->task.bytes);
	free_sum(pull);
}

RIG_TEST(a_sink_that_changes_is_sent_as_it_was_and_can_move_to_a_copy)
{
	struct sum *pull = new_sum(rig, 0, 1, MiB / sizeof(float), REACH_DIRECT);
	char *value = pull->task.sink.memory;

	pull->participants[0].src.reach = REACH_NONE;
	pull->task.sink_changes = true;
	memcpy(value, pull->inputs[0], MiB);
	kvi_engine_start(&rig->engine, &pull->task);
	assert_null(run(rig));
	assert_in_range(pull->task.started, 1, MiB - 1);
	task_move_sink(&pull->task, malloc(MiB - pull->task.started));
	memset(value, 0, MiB);
	assert_ptr_equal(run_to_a_task(rig, NULL), &pull->task);
	assert_memory_equal(pull->results[0], pull->inputs[0], MiB);
	free(value);
	free_sum(pull);
}

RIG_TEST(tasks_go_on_without_an_endpoint_that_is_cut)
{
	struct sum *mean = new_sum(rig, 0, 10, 50000, REACH_DIRECT);
	struct sum *its_own = new_sum(rig, 4, 1, 50000, REACH_DIRECT);

	mean->task.sink.mean = true;
	kvi_engine_start(&rig->engine, &mean->task);
	kvi_engine_start(&rig->engine, &its_own->task);
	assert_null(run_to_a_task(rig, &rig->links[4]));
	kvi_engine_cut(&rig->engine, &rig->endpoints[4]);
	assert_non_null(run_to_a_task(rig, NULL));
	assert_non_null(run_to_a_task(rig, NULL));
	assert_false(mean->task.cut_short);
	assert_true(its_own->task.cut_short);
	assert_true(mean->results[4][0] == 0);
	check_and_free(mean);
	check_and_free(its_own);
}

RIG_TEST(a_bad_handle_fails_its_link_and_writes_nothing)
{
	struct sum *sum = new_sum(rig, 0, 2, 100, REACH_MAPPED);

	sum->participants[1].src.remote.rkey = 1;
	kvi_engine_start(&rig->engine, &sum->task);
	assert_null(run(rig));
	assert_ptr_equal(rig->engine.space.unmappable, &rig->endpoints[1]);
	assert_int_equal(rig->links[1].failure.status, -EPROTO);
	assert_true(sum->results[0][0] == 0 && *(float *)sum->task.sink.memory == 0);
	free_sum(sum);
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, open_rig, close_rig)

int main(void)
{
	const struct CMUnitTest tests[] = {
		CASE(a_task_in_local_memory_or_an_empty_one_ends_at_once),
		CASE(sums_go_from_left_to_right_whatever_the_reach_and_the_order_of_transfers),
		CASE(two_chunks_at_a_time_fetch_from_all_of_64_or_256_endpoints),
		cmocka_unit_test(a_pool_grows_with_the_links_as_far_as_is_affordable),
		CASE(a_small_pool_takes_many_inputs_in_several_batches),
		CASE(inputs_of_any_width_share_slots_with_their_sum_and_its_copy),
		CASE(a_task_comes_back_when_its_writes_are_posted_and_again_when_they_are_acknowledged),
		CASE(a_link_that_acknowledges_nothing_holds_only_its_share_of_the_slots_until_it_is_cut),
		CASE(higher_priority_goes_first_and_then_the_older),
		CASE(a_run_stops_when_its_budget_is_used_up),
		CASE(a_stalled_link_holds_half_the_slots_at_most_and_stalls_only_its_tasks),
		CASE(a_link_has_one_window_of_bytes_in_flight),
		CASE(a_sink_that_changes_is_sent_as_it_was_and_can_move_to_a_copy),
		CASE(tasks_go_on_without_an_endpoint_that_is_cut),
		CASE(a_bad_handle_fails_its_link_and_writes_nothing),
	};

	return cmocka_run_group_tests_name("engine", tests, NULL, NULL);
}
