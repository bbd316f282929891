/* The fused updaters: near the reference over many steps, and bit for bit among variants. */
#include <math.h>

#include "base/error.h"
#include "checks.h"
#include "optimizers.h"
#include "trial.h"

enum { INPUTS = 11, STEPS = 60, TRAINED_COUNT = 141, GUARD_VALUE = 0xa5 };

/* A model's arrays. Those from MASTER on have the wide type. */
enum plane { VALUE = INPUTS, REPLY, MASTER, STATE, CARRY = STATE + MAX_STATES, PLANE_COUNT };

static const struct storage {
	uint32_t dtype;
	bool master;
	double tolerance; /* of the weight, relative to 1 + its magnitude */
} storages[] = {
	{KVL_F32, false, 1e-5}, {KVL_F64, false, 1e-13},   {KVL_F16, true, 1e-5},
	{KVL_BF16, true, 1e-5}, {KVL_F16, false, 0x1p-11}, {KVL_BF16, false, 0x1p-8},
};

struct model {
	struct storage storage;
	size_t count, plane_bytes;
	size_t shift; /* of each plane's elements, past a line of guard bytes */
	char *memory;
};

struct round {
	struct updater updater;
	uint64_t step;
	unsigned inputs, inputs_per_pass;
	uint32_t divisor;
};

/* ---- Models --------------------------------------------------------------------------------- */

static uint32_t plane_dtype(const struct model *model, unsigned plane)
{
	return plane < MASTER || model->storage.dtype == KVL_F64 ? model->storage.dtype : KVL_F32;
}

static void *element(const struct model *model, unsigned plane, size_t index)
{
	return model->memory + plane * model->plane_bytes + CACHE_LINE + model->shift +
	       index * dtype_size(plane_dtype(model, plane));
}

static double get(const struct model *model, unsigned plane, size_t index)
{
	uint32_t dtype = plane_dtype(model, plane);

	return decode_float(dtype, element_bits(dtype, element(model, plane, index), 0));
}

/* Returns the value as it was stored. */
static double set(const struct model *model, unsigned plane, size_t index, double value)
{
	uint32_t dtype = plane_dtype(model, plane);

	set_element_bits(dtype, element(model, plane, index), 0, encode_float(dtype, value));
	return get(model, plane, index);
}

static void fill(const struct model *model, unsigned plane, double value)
{
	for (size_t i = 0; i < model->count; i++)
		set(model, plane, i, value);
}

/* All zeros. The caller frees `memory`, which is NULL if there was none. */
static struct model make_model(struct storage storage, size_t count, size_t shift)
{
	struct model model = {storage, count, round_up(count * 8, CACHE_LINE) + 3 * CACHE_LINE,
			      shift % CACHE_LINE, NULL};

	model.memory = aligned_alloc(CACHE_LINE, PLANE_COUNT * model.plane_bytes);
	if (!model.memory)
		return model;
	memset(model.memory, GUARD_VALUE, PLANE_COUNT * model.plane_bytes);
	for (unsigned plane = 0; plane < PLANE_COUNT; plane++)
		memset(element(&model, plane, 0), 0,
		       count * dtype_size(plane_dtype(&model, plane)));
	return model;
}

/* States that the rule doesn't have are NULL, so that touching one is a crash. */
static void run_round(const struct sum_kernels *kernels, const struct model *model,
		      const struct round *round, size_t first, size_t count)
{
	struct update update;
	struct sum_pass pass = {
		.dtype = model->storage.dtype,
		.count = count,
		.carry = element(model, CARRY, first),
		.divisor = round->divisor,
		.base = element(model, VALUE, first),
		.outputs = {element(model, VALUE, first), element(model, REPLY, first)},
		.streaming = 3,
		.update = &update,
		.master = model->storage.master ? element(model, MASTER, first) : NULL,
	};

	kvi_update_prepare(&round->updater, round->step, &update);
	for (unsigned i = 0; i < kvi_updater_states(&round->updater); i++)
		pass.state[i] = element(model, STATE + i, first);
	for (unsigned done = 0; done < round->inputs; done += pass.input_count) {
		pass.resume = done > 0;
		pass.input_count = min_u64(round->inputs_per_pass, round->inputs - done);
		pass.output_count = done + pass.input_count == round->inputs ? 2 : 0;
		for (unsigned i = 0; i < pass.input_count; i++)
			pass.inputs[i] = element(model, done + i, first);
		kvi_sum_run(kernels, &pass);
	}
}

static struct round random_round(unsigned form, uint64_t step, uint64_t *random)
{
	struct round round = {.updater = random_updater(form, next_random(random)), .step = step};

	round.inputs = 1 + next_random(random) % INPUTS;
	round.inputs_per_pass = 1 + next_random(random) % SUM_MAX_INPUTS;
	round.divisor = next_random(random) % 2 ? round.inputs : 0;
	return round;
}

typedef int form_check(const struct sum_kernels *kernels, const struct model *model, unsigned form);

static int check_model(const struct sum_kernels *kernels, struct model model, unsigned form,
		       form_check *check)
{
	if (!model.memory)
		return kvi_fail_memory("a model");

	int status = check(kernels, &model, form);

	free(model.memory);
	if (!status)
		return 0;
	return kvi_fail(status, "form %u, %zu x %s, master %d, shift %zu: %s", form, model.count,
			dtype_name(model.storage.dtype), model.storage.master, model.shift,
			kvl_error());
}

static int for_each_form(const struct sum_kernels *kernels, size_t count, size_t shift,
			 form_check *check)
{
	int status = 0;

	for (unsigned i = 0; i < ARRAY_SIZE(storages) * FORM_COUNT && !status; i++)
		status = check_model(kernels, make_model(storages[i / FORM_COUNT], count, shift),
				     i % FORM_COUNT, check);
	return status;
}

/* ---- Against the reference ------------------------------------------------------------------ */

/* In [-1, 1), and exact in every type, as are sums of a few. */
static double random_fraction(uint64_t *random)
{
	return (double)(next_random(random) % 256) / 128 - 1;
}

static int expect_near(const struct model *model, unsigned plane, size_t index, double expected)
{
	double got = get(model, plane, index);

	if (fabs(got - expected) <= model->storage.tolerance * (1 + fabs(expected)))
		return 0;
	return kvi_fail(-EDOM, "element %zu of plane %u is %.17g, not %.17g", index, plane, got,
			expected);
}

static int expect_parameter(const struct model *model, const struct updater *updater, size_t index,
			    const struct parameter *expected)
{
	unsigned weights = model->storage.master ? MASTER : VALUE;
	uint32_t dtype = model->storage.dtype;
	double rounded = decode_float(dtype, encode_float(dtype, get(model, weights, index)));
	int status = expect_near(model, weights, index, expected->weight);

	for (unsigned i = 0; i < kvi_updater_states(updater) && !status; i++)
		status = expect_near(model, STATE + i, index, expected->state[i]);
	if (!status && (get(model, VALUE, index) != rounded || get(model, REPLY, index) != rounded))
		return kvi_fail(-EDOM, "an output's element %zu isn't the rounded weight", index);
	return status;
}

static int train(const struct sum_kernels *kernels, const struct model *model, unsigned form)
{
	struct parameter expected[TRAINED_COUNT] = {0};
	bool rounds_weights = dtype_size(model->storage.dtype) == 2 && !model->storage.master;
	uint64_t random = form, step = 1;

	for (size_t i = 0; i < TRAINED_COUNT; i++)
		expected[i].weight =
			set(model, MASTER, i, set(model, VALUE, i, random_fraction(&random)));
	/* The last third of the steps leap, to where the powers of beta vanish. */
	for (unsigned done = 0; done < STEPS; done++, step += done < 2 * STEPS / 3 ? 1 : 3 * step) {
		struct round round = random_round(form, step, &random);

		for (size_t i = 0; i < TRAINED_COUNT; i++) {
			double sum = 0;

			for (unsigned input = 0; input < round.inputs; input++)
				sum += set(model, input, i, random_fraction(&random));
			if (rounds_weights)
				expected[i].weight = get(model, VALUE, i);
			reference_update(&round.updater, step, sum / fmax(round.divisor, 1),
					 &expected[i]);
		}
		run_round(kernels, model, &round, 0, TRAINED_COUNT);
		for (size_t i = 0; i < TRAINED_COUNT; i++) {
			if (expect_parameter(model, &round.updater, i, &expected[i]))
				return kvi_fail(-EDOM, "step %" PRIu64 ": %s", step, kvl_error());
		}
	}
	return 0;
}

int check_training(const struct sum_kernels *kernels)
{
	return for_each_form(kernels, TRAINED_COUNT, 0, train);
}

/* ---- Worked examples ------------------------------------------------------------------------ */

static int expect_weights(const struct model *model, double expected)
{
	for (size_t i = 0; i < model->count; i++) {
		double got = get(model, VALUE, i);

		if (got != expected && !(isnan(got) && isnan(expected)))
			return kvi_fail(-EDOM, "weight %zu is %g, not %g", i, got, expected);
	}
	return 0;
}

static int push_nan(const struct sum_kernels *kernels, const struct model *model, unsigned form)
{
	struct round round = {random_updater(form, 0), .step = 1, .inputs = 1,
			      .inputs_per_pass = 1};

	round.updater.clip = 1;
	fill(model, 0, NAN);
	run_round(kernels, model, &round, 0, model->count);
	return expect_weights(model, NAN);
}

int check_nan_gradients(const struct sum_kernels *kernels)
{
	return for_each_form(kernels, TRAINED_COUNT, 0, push_nan);
}

/* Each step is under half of the last place of a 16-bit 1. */
static int creep(const struct sum_kernels *kernels, const struct model *model, unsigned form)
{
	struct updater updater = {random_updater(form, 0).kind, .learning_rate = 1, .rescale = -1};
	struct round round = {updater, .step = 1, .inputs = 1, .inputs_per_pass = 1};
	bool loses = dtype_size(model->storage.dtype) == 2 && !model->storage.master;

	if (updater.kind != KVL_UPDATE_ADD && updater.kind != KVL_UPDATE_SGD)
		return 0; /* only these move by the gradient itself */
	fill(model, VALUE, 1);
	fill(model, MASTER, 1);
	fill(model, 0, 0x1p-13);
	for (; round.step <= 256; round.step++)
		run_round(kernels, model, &round, 0, model->count);
	return expect_weights(model, loses ? 1 : 1 + 0x1p-5);
}

int check_small_updates(const struct sum_kernels *kernels)
{
	return for_each_form(kernels, TRAINED_COUNT, 0, creep);
}

/* ---- Against the portable kernels ----------------------------------------------------------- */

static int expect_same_plane(const struct model *model, const struct model *oracle, unsigned plane)
{
	uint32_t dtype = plane_dtype(model, plane);
	const uint8_t *start = (uint8_t *)model->memory + plane * model->plane_bytes;
	const uint8_t *first = element(model, plane, 0), *end = element(model, plane, model->count);

	for (size_t i = 0; i < model->count && plane != CARRY; i++) {
		uint64_t got = element_bits(dtype, first, i);
		uint64_t wanted = element_bits(dtype, element(oracle, plane, 0), i);

		if (!same_element(dtype, got, wanted))
			return kvi_fail(-EDOM,
					"element %zu of plane %u is %#" PRIx64 ", not %#" PRIx64, i,
					plane, got, wanted);
	}
	for (const uint8_t *at = start; at < end + CACHE_LINE;
	     at = at + 1 == first ? end : at + 1) {
		if (*at != GUARD_VALUE)
			return kvi_fail(-EDOM, "a guard byte of plane %u changed", plane);
	}
	return 0;
}

/* The oracle takes one element at a time, in other passes, so this also tests `portable`. */
static int compare(const struct sum_kernels *kernels, const struct model *model, unsigned form)
{
	uint64_t random = model->count * FORM_COUNT + form;
	struct round round = random_round(form, 1 + model->count % 7, &random);
	struct model oracle = make_model(model->storage, model->count, model->shift);
	const struct sum_kernels *portable;
	int status = oracle.memory ? kvi_sum_select(ISA_PORTABLE, &portable)
				   : kvi_fail_memory("the oracle");

	for (unsigned plane = 0; plane < CARRY && !status; plane++) {
		uint32_t dtype = plane_dtype(model, plane);

		for (size_t i = 0; i < model->count && (plane < round.inputs || plane >= VALUE);
		     i++) {
			set_element_bits(dtype, element(model, plane, 0), i,
					 random_value(dtype, i + form, &random));
			if (plane >= STATE) /* or half of the square roots would be NaN */
				set(model, plane, i, fabs(get(model, plane, i)));
		}
	}
	if (!status) {
		memcpy(oracle.memory, model->memory, PLANE_COUNT * model->plane_bytes);
		run_round(kernels, model, &round, 0, model->count);
		round.inputs_per_pass = SUM_MAX_INPUTS;
		for (size_t i = 0; i < model->count; i++)
			run_round(portable, &oracle, &round, i, 1);
	}
	for (unsigned plane = 0; plane < PLANE_COUNT && !status; plane++)
		status = expect_same_plane(model, &oracle, plane);
	free(oracle.memory);
	return status;
}

int check_update_bits(const struct sum_kernels *kernels)
{
	/* Long enough to stream: aligned, with a head, and not aligned to an element. */
	static const size_t shifts[] = {0, 24, 3};
	int status = 0;

	for (size_t count = 0; count <= 160 && !status; count += count < 68 ? 1 : 23)
		status = for_each_form(kernels, count, 7 * count, compare);
	for (size_t i = 0; i < ARRAY_SIZE(shifts) && !status; i++)
		status = for_each_form(kernels, 2100 + i, shifts[i], compare);
	return status;
}
