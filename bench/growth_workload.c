/* Each id is pushed once, with a gradient whose signs are its bits. */
#include "growth_workload.h"

#include "pattern.h"

#define GRADIENT 2.0f

struct growth_workload {
	struct team *team;
	struct growth_spec spec;
	kvl_key *table;
	struct server_memory empty;
	bool wrong;

	uint64_t *samples; /* the time of each push */
	uint64_t *ids;
	float *values;
};

static size_t batch_bytes(const struct growth_spec *spec)
{
	return sizeof(float) * spec->width * spec->batch;
}

static float gradient_of(uint64_t id, int column)
{
	return id >> column % 64 & 1 ? GRADIENT : -GRADIENT;
}

static void choose_ids(struct growth_workload *work, uint64_t step)
{
	uint64_t first = (step * work->team->workers + work->team->rank) * work->spec.batch;

	for (int i = 0; i < work->spec.batch; i++)
		work->ids[i] = scatter(first + i);
}

static int push(struct growth_workload *work, uint64_t step)
{
	const struct growth_spec *spec = &work->spec;
	float *value = work->values;

	choose_ids(work, step);
	for (int i = 0; i < spec->batch; i++)
		for (int column = 0; column < spec->width; column++)
			*value++ = gradient_of(work->ids[i], column);

	uint64_t start = clock_now();
	int status = kvl_push_rows(work->table, work->ids, spec->batch, work->values,
				   batch_bytes(spec), NULL);

	work->samples[step] = clock_now() - start;
	return status;
}

static uint64_t live_steps(const struct growth_spec *spec, uint64_t steps)
{
	return spec->expire_after ? min_u64(steps, spec->expire_after) : steps;
}

/* Checks this worker's rows of one step, out of `steps` so far. */
static int check_step(struct growth_workload *work, uint64_t step, uint64_t steps)
{
	const struct growth_spec *spec = &work->spec;
	/* Adagrad's first step is against the gradient, and as long as the learning rate. */
	float factor = step + live_steps(spec, steps) < steps ? 0 : spec->adagrad ? -1 : 1;
	const float *value = work->values;
	bool wrong = false;

	choose_ids(work, step);

	int status = kvl_pull_rows(work->table, work->ids, spec->batch, work->values,
				   batch_bytes(spec), NULL);

	for (int i = 0; i < spec->batch && !status; i++)
		for (int column = 0; column < spec->width; column++)
			wrong |= *value++ != factor * gradient_of(work->ids[i], column);
	if (wrong)
		fprintf(stderr, "kvlane-bench: wrong data in the rows of step %" PRIu64 "\n", step);
	work->wrong |= wrong;
	return status;
}

static int take_mark(struct growth_workload *work, uint64_t steps, struct growth_mark *mark)
{
	uint64_t ids_in_a_step = (uint64_t)work->team->workers * work->spec.batch;
	struct server_memory *memory = &mark->memory;
	int status = resident_ask(work->team, memory);

	memory->resident -= min_u64(memory->resident, work->empty.resident);
	memory->peak -= min_u64(memory->peak, work->empty.resident);
	mark->pushed = steps * ids_in_a_step;
	if (!status)
		status = kvl_count_rows(work->table, &mark->rows);
	if (!status && mark->rows != live_steps(&work->spec, steps) * ids_in_a_step) {
		fprintf(stderr, "kvlane-bench: wrong count of rows after %" PRIu64 " steps\n",
			steps);
		work->wrong = true;
	}
	return status;
}

/* The barrier keeps this out of the time of another worker's next push. */
static int pause_for_mark(struct growth_workload *work, uint64_t steps, struct growth_mark *mark)
{
	int status = work->team->rank == 0 ? take_mark(work, steps, mark) : 0;

	if (!status)
		status = check_step(work, scatter(steps) % steps, steps);
	if (!status)
		status = check_step(work, steps - 1, steps);
	return status ? status : kvl_barrier(work->team->node);
}

static int declare_table(struct growth_workload *work)
{
	const struct growth_spec *spec = &work->spec;
	int status = kvl_declare(work->team->node,
				 KVL_KEY(.name = "bench/growth", .flags = KVL_KEY_TABLE,
					 .count = spec->width, .update = KVL_UPDATE_ADD,
					 .expire_after = spec->expire_after),
				 &work->table);

	if (status || !spec->adagrad)
		return status;
	return kvl_set_updater(work->table,
			       KVL_UPDATER(.kind = KVL_UPDATE_ADAGRAD, .flags = KVL_UPDATER_PYTORCH,
					   .learning_rate = GRADIENT),
			       NULL);
}

/* A first push makes the links' buffers resident, which are no cost of a row. */
static int warm_up(struct growth_workload *work)
{
	int status = push(work, 0);

	if (!status && work->team->rank == 0)
		status = kvl_clear_rows(work->table);
	if (!status && work->team->rank == 0)
		status = resident_ask(work->team, &work->empty);
	return status ? status : kvl_barrier(work->team->node);
}

static int measure(struct growth_workload *work, struct growth *result)
{
	int status = declare_table(work);

	if (!status)
		status = warm_up(work);
	for (uint64_t done = 1; done <= result->steps && !status; done++) {
		status = push(work, done - 1);
		if (!status &&
		    done * GROWTH_MARKS / result->steps > (done - 1) * GROWTH_MARKS / result->steps)
			status = pause_for_mark(work, done, &result->marks[result->mark_count++]);
	}
	if (status)
		return status;
	result->push = percentiles_of(work->samples, result->steps);
	result->worst = work->samples[result->steps - 1];
	result->verified = !work->wrong;
	status = team_all(work->team, &result->verified);
	return status ? status : kvl_undeclare(work->table);
}

int growth_measure(struct team *team, const struct growth_spec *spec, struct growth *result)
{
	result->steps = div_up(spec->rows, (uint64_t)team->workers * spec->batch);

	struct growth_workload work = {
		.team = team,
		.spec = *spec,
		.samples = calloc(result->steps, sizeof(*work.samples)),
		.ids = calloc(spec->batch, sizeof(*work.ids)),
		.values = malloc(batch_bytes(spec)),
	};
	int status = work.samples && work.ids && work.values
			     ? measure(&work, result)
			     : kvi_fail_memory("the benchmark's rows");

	free(work.samples);
	free(work.ids);
	free(work.values);
	return status;
}
