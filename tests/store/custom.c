/* Updaters that a server's program registers. */
#include "store.h"

#include <unistd.h>

#define CUSTOM(text, ...) KVL_UPDATER(.kind = KVL_UPDATE_CUSTOM, .name = (text), __VA_ARGS__)

static void keep_largest(void *context, const struct kvl_update_call *call)
{
	const int32_t *sum = call->sum;
	int32_t *value = call->value;

	CHECK_CONTAINS(context, "the context");
	CHECK_CONTAINS(call->key, "peaks");
	CHECK_CONTAINS(call->updater->name, "largest");
	CHECK(call->updater->rescale == 1 && call->updater->clip == 2);
	CHECK_EQ(call->dtype, KVL_I32);
	for (size_t i = 0; i < call->count; i++)
		if (sum[i] > value[i])
			value[i] = sum[i];
}

static void register_largest(struct process *self)
{
	CHECK_OK(kvl_register_updater(self->node, "largest", 0, keep_largest, "the context"));
}

static void push_peaks(struct process *self)
{
	static const int32_t pushed[] = {5, 3, 9}, expected[] = {10, 10, 18};
	kvl_key *key = declare(self->node, INT_KEY("peaks", STRIPED_BYTES));
	int32_t *array = alloc_ints(self->node, STRIPED_BYTES, 0);

	job_post(self->job, "asking");
	CHECK_OK(kvl_set_updater(key, CUSTOM("largest", .clip = 2), NULL));
	for (size_t i = 0; i < ARRAY_SIZE(pushed); i++) {
		fill_ints(array, STRIPED_BYTES, pushed[i]);
		CHECK_OK(kvl_pushpull(key, array, array, STRIPED_BYTES, NULL));
		CHECK_INTS(array, STRIPED_BYTES, expected[i]);
	}
}

static void register_late(struct process *self)
{
	job_await(self->job, "asking", 2);
	usleep(50000); /* makes it likely that the questions arrive first */
	register_drift(self);
	register_largest(self);
}

TEST(a_custom_updater_may_be_registered_after_it_is_asked_for)
{
	job_finish(start_with_servers(JOB(.workers = 2, .servers = 2, .body = push_peaks),
				      PROCESS(.body = register_late)));
}

static void register_and_push_peaks(struct process *self)
{
	register_largest(self);
	push_peaks(self);
}

TEST_ON(ON_HOST, every_worker_of_a_joint_job_registers_whether_or_not_it_runs_the_server)
{
	run_job(JOB(.workers = 2, .body = register_and_push_peaks));
}

static void keep_the_fraction(void *context, const struct kvl_update_call *call)
{
	const float *mean = call->sum;
	float *value = call->value;

	(void)context;
	CHECK_EQ(call->dtype, KVL_F32);
	for (size_t i = 0; i < call->count; i++)
		value[i] = mean[i] - 1024;
}

static void register_fraction(struct process *self)
{
	CHECK_OK(kvl_register_updater(self->node, "fraction", 0, keep_the_fraction, NULL));
}

static void push_a_mean_between_two_halves(struct process *self)
{
	static uint16_t halves[BULK_BYTES];
	kvl_key *key = declare(self->node,
			       KVL_KEY(.name = "w", .count = ARRAY_SIZE(halves), .dtype = KVL_F16,
				       .reduce = KVL_REDUCE_MEAN, .flags = KVL_KEY_MASTER_COPY));

	for (size_t i = 0; i < ARRAY_SIZE(halves); i++)
		halves[i] = encode_float(KVL_F16, 1024 + self->rank % 2);
	CHECK_OK(kvl_set_updater(key, CUSTOM("fraction"), NULL));
	CHECK_OK(kvl_pushpull(key, halves, halves, sizeof(halves), NULL));
	for (size_t i = 0; i < ARRAY_SIZE(halves); i++)
		CHECK_EQ(halves[i], encode_float(KVL_F16, 0.5));
}

TEST_ON(ON_HOST, with_a_master_copy_a_custom_updater_gets_the_mean_unrounded)
{
	for (int workers = 2; workers <= 10; workers += 8)
		job_finish(start_with_servers(JOB(.workers = workers, .servers = 1,
						  .body = push_a_mean_between_two_halves),
					      PROCESS(.body = register_fraction)));
}

static void register_on_server_0(struct process *self)
{
	if (self->rank == 0)
		register_drift(self);
}

static void ask_for_missing_updaters(struct process *self)
{
	struct mirror mirror =
		mirror_open(self->node, KVL_KEY(.name = "w", .count = STRIPED_FLOATS), 0);

	mirror_set_updater(&mirror, KVL_UPDATER(.learning_rate = 0.1, .momentum = 0.9));
	mirror_push(&mirror, CHANGE(.seed = 1));
	CHECK_FAILS(kvl_set_updater(mirror.key, CUSTOM("nowhere"), NULL), -ENOENT, "nowhere");
	CHECK_FAILS(kvl_set_updater(mirror.key, CUSTOM(DRIFT), NULL), -ENOENT, "server 1");
	mirror_push(&mirror, CHANGE(.seed = 2));
	mirror_close(&mirror);
}

TEST_ON(ON_HOST, an_updater_that_a_server_lacks_changes_nothing_on_any)
{
	job_finish(start_with_servers(
		JOB(.workers = 2, .servers = 2, .body = ask_for_missing_updaters),
		PROCESS(.body = register_on_server_0)));
}

static void count_steps(void *context, const struct kvl_update_call *call)
{
	float *value = call->value, *steps = call->state[0];

	(void)context;
	for (size_t i = 0; i < call->count; i++)
		value[i] = 100 * (float)call->step + ++steps[i];
}

static void register_counters(struct process *self)
{
	kvl_node *node = self->node;

	CHECK_OK(kvl_register_updater(node, "first", 1, count_steps, NULL));
	CHECK_OK(kvl_register_updater(node, "second", 1, count_steps, NULL));
	CHECK_FAILS(kvl_register_updater(node, "first", 0, keep_largest, NULL), -EEXIST, "first");
	CHECK_FAILS(kvl_register_updater(node, "third", 3, count_steps, NULL), -EINVAL, "states");
	CHECK_EQ(kvl_register_updater(node, "third", 1, NULL, NULL), -EINVAL);
	CHECK_FAILS(kvl_register_updater(node, "", 1, count_steps, NULL), -EINVAL, "name");
	CHECK_FAILS(kvl_register_updater(node, NULL, 1, count_steps, NULL), -EINVAL, "name");
	CHECK_FAILS(kvl_register_updater(node, formatted("%0200d", 0), 1, count_steps, NULL),
		    -EINVAL, "name");
}

static void switch_between_counters(struct process *self)
{
	static const char *const names[] = {"first", "first", "second", "first"};
	static const float expected[] = {101, 202, 101, 101};
	kvl_key *key = declare(self->node, KVL_KEY(.name = "w", .count = 1));
	float value = 0;

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		CHECK_OK(kvl_set_updater(key, CUSTOM(names[i], .learning_rate = (double)i), NULL));
		CHECK_OK(kvl_pushpull(key, &value, &value, sizeof(value), NULL));
		CHECK_FLOATS(&value, 1, expected[i]);
	}
	CHECK_FAILS(kvl_set_updater(key, CUSTOM("third"), NULL), -ENOENT, "third");
	CHECK_EQ(kvl_register_updater(self->node, "third", 1, count_steps, NULL), -EPERM);
}

TEST_ON(ON_HOST, another_custom_name_starts_afresh_and_bad_registrations_are_refused)
{
	job_finish(
		start_with_servers(JOB(.workers = 1, .servers = 1, .body = switch_between_counters),
				   PROCESS(.body = register_counters)));
}
