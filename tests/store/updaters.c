/* The built-in updaters in whole jobs, and what a change of updater does. */
#include "store.h"

#include <math.h>

static void try_form(struct mirror *mirror, unsigned form, unsigned steps)
{
	struct kvl_updater updater = updater_form(form, form);

	mirror_set_updater(mirror, &updater);
	for (unsigned step = 0; step < steps; step++)
		mirror_push(mirror, CHANGE(.seed = 10 * form + step,
					   .memory = (form + step) % MEMORY_KINDS));
}

static void try_every_form(struct process *self, const struct kvl_key_spec *spec)
{
	struct mirror mirror = mirror_open(self->node, spec, 0);

	for (unsigned form = 0; form < UPDATER_FORMS; form++) {
		mirror_set(&mirror, CHANGE(.seed = 1000 + form));
		try_form(&mirror, form, 3);
	}
	mirror_check(&mirror);
	mirror_close(&mirror);
}

static void update_every_type(struct process *self)
{
	uint32_t mode = *(const uint32_t *)self->argument;

	for (uint32_t dtype = KVL_F32; dtype <= KVL_BF16; dtype++)
		try_every_form(self, KVL_KEY(.name = dtype_name(dtype), .count = 301,
					     .dtype = dtype, .mode = mode));
	for (uint32_t dtype = KVL_F16; dtype <= KVL_BF16; dtype++)
		try_every_form(self,
			       KVL_KEY(.name = formatted("master %s", dtype_name(dtype)),
				       .count = 301, .dtype = dtype, .mode = mode,
				       .reduce = KVL_REDUCE_MEAN, .flags = KVL_KEY_MASTER_COPY));
}

TEST(every_updater_follows_its_formula_in_every_type)
{
	run_with_drift(JOB(.workers = 2, .servers = 1, .body = update_every_type,
			   .argument = &(uint32_t){KVL_MODE_SYNC}));
}

TEST_ON(ON_HOST, every_updater_follows_its_formula_on_async_keys)
{
	run_with_drift(JOB(.workers = 2, .servers = 2, .body = update_every_type,
			   .argument = &(uint32_t){KVL_MODE_ASYNC}));
}

static void update_large_keys(struct process *self)
{
	const struct kvl_key_spec specs[] = {
		*KVL_KEY(.name = "f32", .count = 2 * STRIPED_FLOATS + 5),
		*KVL_KEY(.name = "async", .count = STRIPED_FLOATS + 3, .mode = KVL_MODE_ASYNC),
		*KVL_KEY(.name = "f64", .count = STRIPED_FLOATS / 2 + 1, .dtype = KVL_F64),
		*KVL_KEY(.name = "bf16", .count = 2 * STRIPED_FLOATS + 7, .dtype = KVL_BF16,
			 .flags = KVL_KEY_MASTER_COPY),
	};

	for (unsigned i = 0; i < ARRAY_SIZE(specs); i++) {
		struct mirror mirror = mirror_open(self->node, &specs[i], 0);

		mirror_set(&mirror, CHANGE(.seed = i));
		try_form(&mirror, 5 + i, 2);
		try_form(&mirror, FORM_COUNT - i, 2);
		mirror_close(&mirror);
	}
}

TEST(updaters_run_on_every_stripe_of_a_large_key)
{
	run_with_drift(
		JOB(.workers = 2, .servers = 2, .options = "lanes=2", .body = update_large_keys));
}

static void update_in_a_crowd(struct process *self)
{
	try_every_form(self, KVL_KEY(.name = "small", .count = 77, .reduce = KVL_REDUCE_MEAN));

	struct mirror mirror = mirror_open(self->node,
					   KVL_KEY(.name = "bulk", .count = BULK_BYTES,
						   .dtype = KVL_F16, .flags = KVL_KEY_MASTER_COPY),
					   0);

	try_form(&mirror, 6, 3);
	try_form(&mirror, FORM_COUNT, 3);
	mirror_close(&mirror);
}

TEST_ON(ON_HOST, a_round_of_more_inputs_than_one_pass_takes_is_one_step)
{
	run_with_drift(JOB(.workers = 11, .servers = 1, .body = update_in_a_crowd));
}

static void update_ranges(struct process *self)
{
	const size_t sizes[] = {500, STRIPED_FLOATS};

	for (unsigned i = 0; i < 2 * ARRAY_SIZE(sizes); i++) {
		size_t count = sizes[i / 2];
		struct mirror mirror =
			mirror_open(self->node,
				    KVL_KEY(.name = formatted("ranges %u", i), .count = count,
					    .mode = i % 2 ? KVL_MODE_ASYNC : KVL_MODE_SYNC),
				    0);

		mirror_set_updater(&mirror,
				   KVL_UPDATER(.kind = KVL_UPDATE_ADAM, .learning_rate = 0.1));
		mirror_push(&mirror, CHANGE(.seed = 1, .first = 3, .units = 200));
		mirror_push(&mirror, CHANGE(.seed = 2, .first = count - 130));
		mirror_push(&mirror, CHANGE(.seed = 3, .first = count / 3, .units = count / 3));
		mirror_push(&mirror, CHANGE(.seed = 4));
		mirror_check(&mirror);
		mirror_close(&mirror);
	}
}

TEST(a_push_to_a_range_updates_only_that_but_is_a_step_of_the_whole_key)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = update_ranges));
}

static void use_defaults_and_sit_out(struct process *self)
{
	struct mirror mirror = mirror_open(
		self->node,
		KVL_KEY(.name = "w", .count = 99, .dtype = KVL_F64, .reduce = KVL_REDUCE_MEAN), 0);

	for (uint32_t kind = KVL_UPDATE_SGD; kind <= KVL_UPDATE_ADAGRAD; kind++) {
		for (uint32_t flags = 0; flags <= KVL_UPDATER_PYTORCH; flags++) {
			mirror_set_updater(&mirror, KVL_UPDATER(.kind = kind, .flags = flags,
								.learning_rate = 0.1));
			for (uint64_t absent = 0; absent < 4; absent++)
				mirror_push(&mirror, CHANGE(.seed = absent, .absent = absent));
			mirror_check(&mirror);
			mirror_push(&mirror, CHANGE(.seed = kind));
		}
	}
	mirror_close(&mirror);
}

TEST_ON(ON_HOST, settings_have_defaults_and_a_round_with_no_value_is_no_step)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = use_defaults_and_sit_out));
}

static void add_less_than_a_last_place(struct process *self)
{
	for (uint32_t flags = 0; flags <= KVL_KEY_MASTER_COPY; flags += KVL_KEY_MASTER_COPY) {
		kvl_key *key =
			declare(self->node, KVL_KEY(.name = flags ? "master" : "plain", .count = 1,
						    .dtype = KVL_F16, .update = KVL_UPDATE_ADD,
						    .flags = flags));
		uint16_t value = encode_float(KVL_F16, 1), tiny = encode_float(KVL_F16, 1.0 / 4096);

		CHECK_OK(kvl_set(key, &value, sizeof(value), NULL));
		for (int step = 0; step < 16; step++)
			CHECK_OK(kvl_pushpull(key, &tiny, &value, sizeof(value), NULL));
		CHECK_EQ(value, encode_float(KVL_F16, flags ? 1 + 16.0 / 4096 : 1));
	}
}

TEST_ON(ON_HOST, a_master_copy_keeps_the_changes_that_rounding_loses)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = add_less_than_a_last_place));
}

static void lower_the_rate_without_waiting(struct process *self)
{
	const size_t count = 2 * STRIPED_FLOATS, bytes = count * sizeof(float);
	kvl_key *key = declare(self->node,
			       KVL_KEY(.name = "w", .count = count, .reduce = KVL_REDUCE_MEAN));
	float *gradient = alloc_floats(self->node, count, 1);
	float *weights = alloc_floats(self->node, count, 0);
	kvl_request requests[4];

	/* One worker issues everything before the other begins. */
	job_await(self->job, "issued", self->rank);
	CHECK_OK(kvl_set_updater(key, KVL_UPDATER(.learning_rate = 1), &requests[0]));
	CHECK_OK(kvl_push(key, gradient, bytes, &requests[1]));
	CHECK_OK(kvl_set_updater(key, KVL_UPDATER(.learning_rate = 0.1), &requests[2]));
	CHECK_OK(kvl_pushpull(key, gradient, weights, bytes, &requests[3]));
	job_post(self->job, "issued");
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
	CHECK_FLOATS(weights, count, -1.1f);
}

TEST(a_new_learning_rate_starts_in_the_same_round_on_every_lane)
{
	run_job(JOB(.workers = 2, .servers = 2, .options = "lanes=2",
		    .body = lower_the_rate_without_waiting));
}

static void change_an_async_rate_between_pushes(struct process *self)
{
	kvl_key *key =
		declare(self->node, KVL_KEY(.name = "w", .count = 1, .mode = KVL_MODE_ASYNC));
	kvl_request requests[20][2];
	float one = 1, weight;

	for (int i = 0; i < 20; i++) {
		CHECK_OK(kvl_set_updater(key, KVL_UPDATER(.learning_rate = 1 << i),
					 &requests[i][0]));
		CHECK_OK(kvl_push(key, &one, sizeof(one), &requests[i][1]));
	}
	CHECK_OK(kvl_pull(key, &weight, sizeof(weight), NULL));
	CHECK_FLOATS(&weight, 1, 1 - (1 << 20));
	for (int i = 0; i < 40; i++)
		CHECK_OK(kvl_wait(self->node, requests[i / 2][i % 2], -1));
}

TEST(a_change_is_ordered_with_async_pushes_in_flight)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = change_an_async_rate_between_pushes));
}

static void disagree(struct process *self)
{
	struct mirror mirror =
		mirror_open(self->node, KVL_KEY(.name = "w", .count = STRIPED_FLOATS), 0);
	const struct kvl_updater *agreed = KVL_UPDATER(.learning_rate = 0.1, .momentum = 0.9);
	const struct kvl_updater *adam = KVL_UPDATER(.kind = KVL_UPDATE_ADAM, .learning_rate = 0.1);
	double rate = self->rank ? 0.5 : nextafter(0.5, 1);

	mirror_set_updater(&mirror, agreed);
	mirror_push(&mirror, CHANGE(.seed = 1));
	CHECK_FAILS(kvl_set_updater(mirror.key, KVL_UPDATER(.learning_rate = rate), NULL), -EINVAL,
		    "learning_rate");
	CHECK_FAILS(kvl_set_updater(mirror.key, self->rank ? agreed : adam, NULL), -EINVAL, "adam");
	if (self->rank)
		CHECK_FAILS(kvl_set_updater(mirror.key, adam, NULL), -EINVAL, "\"w\"");
	else
		CHECK_FAILS(kvl_push(mirror.key, alloc_floats(self->node, STRIPED_FLOATS, 1),
				     STRIPED_BYTES, NULL),
			    -EINVAL, "\"w\"");
	mirror_push(&mirror, CHANGE(.seed = 2));
	mirror_close(&mirror);
}

TEST(workers_that_disagree_on_an_updater_all_fail_and_change_nothing)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = disagree));
}

static void change_settings_and_kinds(struct process *self)
{
	/* Each keeps the state of the one before it, or has state of the same shape to clear. */
	const struct kvl_updater updaters[] = {
		*KVL_UPDATER(.learning_rate = 0.1, .momentum = 0.9),
		*KVL_UPDATER(.learning_rate = 0.2, .momentum = 0.5),
		*KVL_UPDATER(.learning_rate = 0.2, .momentum = 0.5, .flags = KVL_UPDATER_NESTEROV),
		*KVL_UPDATER(.learning_rate = 0.2),
		*KVL_UPDATER(.learning_rate = 0.2, .momentum = 0.5),
		*KVL_UPDATER(.learning_rate = 0.2, .momentum = 0.5, .flags = KVL_UPDATER_PYTORCH),
		*KVL_UPDATER(.kind = KVL_UPDATE_ADAGRAD, .learning_rate = 0.1),
		*KVL_UPDATER(.kind = KVL_UPDATE_ADAM, .learning_rate = 0.1),
		*KVL_UPDATER(.kind = KVL_UPDATE_ADAM, .learning_rate = 0.3),
		*KVL_UPDATER(.kind = KVL_UPDATE_ADAMW, .learning_rate = 0.3),
		*KVL_UPDATER(.kind = KVL_UPDATE_ADD),
		*KVL_UPDATER(.kind = KVL_UPDATE_ADAMW, .learning_rate = 0.3),
	};
	struct mirror mirrors[] = {
		mirror_open(self->node, KVL_KEY(.name = "tensor", .count = 100), 0),
		mirror_open(self->node,
			    KVL_KEY(.name = "table", .count = 5, .flags = KVL_KEY_TABLE), 20),
	};

	for (struct mirror *mirror = mirrors; mirror < mirrors + ARRAY_SIZE(mirrors); mirror++) {
		for (size_t i = 0; i < ARRAY_SIZE(updaters); i++) {
			mirror_set_updater(mirror, &updaters[i]);
			mirror_push(mirror, CHANGE(.seed = 2 * i, .units = 10));
			mirror_push(mirror, CHANGE(.seed = 2 * i + 1));
		}
		mirror_close(mirror);
	}
}

TEST_ON(ON_HOST, new_settings_keep_the_state_and_another_updater_starts_afresh)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = change_settings_and_kinds));
}

static void give_bad_settings(struct process *self)
{
	const struct {
		const struct kvl_updater *updater;
		const char *complaint;
	} cases[] = {
		{NULL, "updater"},
		{&(struct kvl_updater){0}, "size"},
		{KVL_UPDATER(.kind = KVL_F32), "kind"},
		{KVL_UPDATER(.flags = 8), "flags"},
		{KVL_UPDATER(.flags = KVL_UPDATER_DECOUPLED_DECAY), "decoupled_decay"},
		{KVL_UPDATER(.kind = KVL_UPDATE_ADAM, .flags = KVL_UPDATER_NESTEROV), "nesterov"},
		{KVL_UPDATER(.kind = KVL_UPDATE_ROWWISE_ADAGRAD), "needs a table"},
		{KVL_UPDATER(.kind = KVL_UPDATE_FTRL), "learning_rate"},
		{KVL_UPDATER(.kind = KVL_UPDATE_FTRL, .learning_rate = 1, .l1 = -1), "l1"},
		{KVL_UPDATER(.kind = KVL_UPDATE_FTRL, .learning_rate = 1, .weight_decay = 1),
		 "weight_decay"},
		{KVL_UPDATER(.initial_accumulator = 0.1), "initial_accumulator"},
		{KVL_UPDATER(.reserved = 1), "reserved"},
		{KVL_UPDATER(.name = "sign"), "name"},
		{KVL_UPDATER(.kind = KVL_UPDATE_CUSTOM), "name"},
		{KVL_UPDATER(.learning_rate = -1), "learning_rate"},
		{KVL_UPDATER(.learning_rate = NAN), "learning_rate"},
		{KVL_UPDATER(.rescale = INFINITY), "rescale"},
		{KVL_UPDATER(.clip = -1), "clip"},
		{KVL_UPDATER(.beta1 = 0.9), "beta1"},
		{KVL_UPDATER(.kind = KVL_UPDATE_ADAM, .beta2 = 1), "beta2"},
		{KVL_UPDATER(.kind = KVL_UPDATE_ADAM, .momentum = 0.9), "momentum"},
		{KVL_UPDATER(.kind = KVL_UPDATE_ADD, .learning_rate = 1), "learning_rate"},
	};
	struct mirror mirror = mirror_open(self->node, KVL_KEY(.name = "w", .count = 10), 0);
	kvl_key *key = declare(self->node, INT_KEY("integers", 4));

	try_form(&mirror, 4, 1);
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		CHECK_FAILS(kvl_set_updater(mirror.key, cases[i].updater, NULL), -EINVAL,
			    cases[i].complaint);
	mirror_push(&mirror, CHANGE(.seed = 1));
	mirror_close(&mirror);

	CHECK_FAILS(kvl_set_updater(key, KVL_UPDATER(.learning_rate = 1), NULL), -EINVAL, "i32");
	CHECK_FAILS(kvl_declare(self->node,
				KVL_KEY(.name = "k", .count = 1, .update = KVL_UPDATE_SGD), &key),
		    -EINVAL, "update");
	CHECK_FAILS(kvl_declare(self->node,
				KVL_KEY(.name = "k", .count = 1, .flags = KVL_KEY_MASTER_COPY),
				&key),
		    -EINVAL, "f16");
}

TEST_ON(ON_HOST, bad_settings_are_refused_by_name_and_change_nothing)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = give_bad_settings));
}

static void give_the_first_struct(struct process *self)
{
	kvl_key *key = declare(self->node, KVL_KEY(.name = "w", .count = 1));
	struct kvl_updater *updater = KVL_UPDATER(.learning_rate = 2, .initial_accumulator = NAN);
	float value = 1;

	updater->size = offsetof(struct kvl_updater, initial_accumulator);
	CHECK_OK(kvl_set_updater(key, updater, NULL));
	CHECK_OK(kvl_pushpull(key, &value, &value, sizeof(value), NULL));
	CHECK_FLOATS(&value, 1, -2);
}

TEST_ON(ON_HOST, an_updater_from_an_older_header_ends_at_epsilon)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = give_the_first_struct));
}
