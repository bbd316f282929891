#include "sum_workload.h"

#include <dlfcn.h>
#include <math.h>

#include "pattern.h"
#include "stats.h"

#define CHUNK_BYTES (64 * KiB)        /* of each input, so that a carry stays in the cache */
#define STREAMING_MIN_BYTES (4 * MiB) /* an output that no core's own cache holds */

/* ---- Data, whose sum is known without the kernels ------------------------------------------- */

static struct pattern pattern_of(const struct sum_spec *spec)
{
	return (struct pattern){spec->dtype, .workers = spec->inputs};
}

static bool holds_the_sum(const struct sum_spec *spec, const char *output)
{
	const struct pattern pattern = pattern_of(spec);
	size_t wrong;

	return pattern_check(&pattern, spec->inputs, output, spec->size, &wrong);
}

/* States have the type that sums are carried in. */
static size_t state_bytes(const struct sum_spec *spec, size_t value_bytes)
{
	return value_bytes / dtype_size(spec->dtype) * kvi_sum_carry_size(spec->dtype, false);
}

static void restart_training(struct sum_workload *work)
{
	work->steps = 0;
	memset(work->weights, 0, work->spec.size);
	for (unsigned i = 0; i < MAX_STATES && work->state[i]; i++)
		memset(work->state[i], 0, state_bytes(&work->spec, work->spec.size));
}

/* After two steps from zero with one positive gradient, in units of the learning rate. */
static double expected_descent(const struct updater *updater, double gradient)
{
	if (updater->kind == KVL_UPDATE_SGD)
		return (2 + updater->momentum) * gradient;
	if (updater->kind == KVL_UPDATE_ADAGRAD)
		return 1 + M_SQRT1_2;
	return 2 - updater->learning_rate * updater->weight_decay;
}

/* The timed steps are too many to follow, so it takes two afresh: the second needs the state. */
static bool updates_rightly(struct sum_workload *work)
{
	const struct sum_spec *spec = &work->spec;
	size_t count = min_u64(spec->size / dtype_size(spec->dtype), PATTERN_PERIOD);
	size_t period = count * dtype_size(spec->dtype);
	double tolerance = dtype_size(spec->dtype) == 2 ? 1e-2 : 1e-5;
	float gradients[PATTERN_PERIOD], weights[PATTERN_PERIOD];

	restart_training(work);
	sum_and_update(work);
	sum_and_update(work);
	kvi_sum_convert(spec->kernels, gradients, KVL_F32, work->output, spec->dtype, count);
	kvi_sum_convert(spec->kernels, weights, KVL_F32, work->weights, spec->dtype, count);
	for (size_t i = 0; i < count; i++) {
		double expected = -spec->updater.learning_rate *
				  expected_descent(&spec->updater, gradients[i]);

		if (!(fabs(weights[i] - expected) <= tolerance * fabs(expected)))
			return false;
	}
	return memcmp(work->weights, work->weights + period, spec->size - period) == 0;
}

bool sum_workload_verify(struct sum_workload *work)
{
	return holds_the_sum(&work->spec, work->output) &&
	       (!work->spec.update || updates_rightly(work)) &&
	       (!work->spec.saxpy || holds_the_sum(&work->spec, work->saxpy_output));
}

void sum_workload_close(struct sum_workload *work)
{
	for (int i = 0; work->inputs && i < work->spec.inputs; i++)
		free(work->inputs[i]);
	free(work->inputs);
	free(work->output);
	free(work->saxpy_output);
	free(work->carry);
	free(work->weights);
	for (unsigned i = 0; i < MAX_STATES; i++)
		free(work->state[i]);
}

/* Touched, so that no round pays for page faults, and unlike any sum. */
static char *allocate(size_t bytes)
{
	char *buffer = aligned_alloc(CACHE_LINE, round_up(bytes, CACHE_LINE));

	if (buffer)
		pattern_poison(buffer, bytes);
	return buffer;
}

static int open_training(struct sum_workload *work)
{
	work->weights = allocate(work->spec.size);
	if (!work->weights)
		return kvi_fail_memory("the weights");
	for (unsigned i = 0; i < kvi_updater_states(&work->spec.updater); i++) {
		work->state[i] = allocate(state_bytes(&work->spec, work->spec.size));
		if (!work->state[i])
			return kvi_fail_memory("the updater's state");
	}
	restart_training(work);
	return 0;
}

int sum_workload_open(struct sum_workload *work, const struct sum_spec *spec)
{
	const struct pattern pattern = pattern_of(spec);
	int inputs = spec->inputs;
	uint64_t bytes = (inputs + 2) * spec->size;

	if (spec->update)
		bytes += spec->size +
			 kvi_updater_states(&spec->updater) * state_bytes(spec, spec->size);
	*work = (struct sum_workload){.spec = *spec};
	/* Allocation would succeed, and the system would then kill a process. */
	if (bytes > (uint64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE))
		return kvi_fail(-ENOMEM, "%d inputs of %s don't fit in this machine's memory",
				inputs, format_size(work->spec.size).text);
	work->inputs = calloc(inputs, sizeof(*work->inputs));
	work->output = allocate(work->spec.size);
	work->saxpy_output = allocate(work->spec.size);
	work->carry = allocate(SUM_CARRY_FACTOR * CHUNK_BYTES);
	if (!work->inputs || !work->output || !work->saxpy_output || !work->carry)
		return kvi_fail_memory("the outputs");
	for (int i = 0; i < inputs; i++) {
		work->inputs[i] = allocate(work->spec.size);
		if (!work->inputs[i])
			return kvi_fail_memory("the inputs");
		pattern_fill(&pattern, i, work->inputs[i], spec->size);
	}
	return spec->update ? open_training(work) : 0;
}

/* ---- What is timed -------------------------------------------------------------------------- */

/* Sums the chunk at byte `at` into the one output of `pass`. */
static void sum_chunk(const struct sum_workload *work, size_t at, struct sum_pass *pass)
{
	const struct sum_spec *spec = &work->spec;

	pass->count = min_u64(CHUNK_BYTES, spec->size - at) / dtype_size(spec->dtype);
	for (int first = 0; first < spec->inputs; first += SUM_MAX_INPUTS) {
		pass->input_count = min_u64(SUM_MAX_INPUTS, spec->inputs - first);
		for (unsigned i = 0; i < pass->input_count; i++)
			pass->inputs[i] = work->inputs[first + i] + at;
		pass->resume = first > 0;
		pass->output_count = first + SUM_MAX_INPUTS >= spec->inputs;
		kvi_sum_run(spec->kernels, pass);
	}
}

void sum_with_kernels(struct sum_workload *work)
{
	struct sum_pass pass = {.dtype = work->spec.dtype,
				.carry = work->carry,
				.streaming = work->spec.size >= STREAMING_MIN_BYTES};

	for (size_t at = 0; at < work->spec.size; at += CHUNK_BYTES) {
		pass.outputs[0] = work->output + at;
		sum_chunk(work, at, &pass);
	}
}

/* As a lane does it: in place, with the coefficients prepared for each chunk. */
void sum_and_update(struct sum_workload *work)
{
	const struct sum_spec *spec = &work->spec;
	struct update update;
	struct sum_pass pass = {.dtype = spec->dtype, .carry = work->carry, .update = &update};

	work->steps++;
	for (size_t at = 0; at < spec->size; at += CHUNK_BYTES) {
		kvi_update_prepare(&spec->updater, work->steps, &update);
		pass.base = pass.outputs[0] = work->weights + at;
		for (unsigned i = 0; i < MAX_STATES && work->state[i]; i++)
			pass.state[i] = work->state[i] + state_bytes(spec, at);
		sum_chunk(work, at, &pass);
	}
}

/*
 * One load brings a whole line to the core, so from memory no instruction set can do better. It
 * reads inputs side by side, as a pass does: a core fetches several streams faster than one.
 */
void read_inputs(struct sum_workload *work)
{
	int inputs = work->spec.inputs;

	for (int first = 0; first < inputs; first += SUM_MAX_INPUTS) {
		int end = (int)min_u64(first + SUM_MAX_INPUTS, inputs);

		for (size_t at = 0; at < work->spec.size; at += CACHE_LINE) {
			for (int i = first; i < end; i++)
				(void)*(const volatile char *)(work->inputs[i] + at);
		}
	}
}

void sum_with_saxpy(struct sum_workload *work)
{
	memcpy(work->saxpy_output, work->inputs[0], work->spec.size);
	for (int i = 1; i < work->spec.inputs; i++)
		work->spec.saxpy((int)(work->spec.size / sizeof(float)), 1,
				 (const float *)work->inputs[i], 1, (float *)work->saxpy_output, 1);
}

/* Not linked, because loading it starts a thread pool, which would disturb other benchmarks. */
saxpy_function *load_saxpy(void)
{
	setenv("OPENBLAS_NUM_THREADS", "1", 1);
	setenv("OMP_NUM_THREADS", "1", 1);

	void *library = dlopen("libopenblas.so.0", RTLD_NOW);
	void *symbol = library ? dlsym(library, "cblas_saxpy") : NULL;

	if (!symbol)
		kvi_error_set("no saxpy to compare with: %s", dlerror());
	return (saxpy_function *)symbol;
}
