/*
 * Times rounds of MPI all-reduces of f32, as `kvlane-bench collective` times kvlane's, with the
 * method of bench/rounds.c. compare builds it for each MPI.
 *
 * Usage: allreduce BYTES CALLS SECONDS STYLE...
 *
 * Rank 0 prints a JSON line for each style. A wrong sum aborts the job.
 */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <mpi.h>

#if MPI_VERSION < 4 /* Open MPI 4 has it as an extension */
#include <mpi-ext.h>
#define MPI_Allreduce_init MPIX_Allreduce_init
#endif

#include "timing.h"

enum { MIN_ROUNDS = 5, MAX_ROUNDS = 1000000, PAGE = 4096, FLOATS_IN_LINE = 16, PERIOD = 4093 };

/* The nearest that MPI has to one kvl_submit is one MPI_Startall of persistent requests. */
static const struct style {
	const char *name;
	enum { BLOCKING, NONBLOCKING, BATCH } issue;
	bool in_place;
} styles[] = {
	{"blocking", BLOCKING, false},
	{"blocking-in-place", BLOCKING, true},
	{"nonblocking", NONBLOCKING, false},
	{"nonblocking-in-place", NONBLOCKING, true},
	{"batch", BATCH, false},
	{"batch-in-place", BATCH, true},
};

struct work {
	const struct style *style;
	int rank, ranks, calls, count;
	size_t stride; /* from one call's buffer to the next's, in elements */
	float *inputs, *outputs;
	MPI_Request *requests;
	int epoch;
};

struct timing {
	double median, elapsed; /* the slowest rank's, in seconds */
};

static _Noreturn void fail(const char *reason)
{
	fprintf(stderr, "allreduce: %s\n", reason);
	MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
	exit(EXIT_FAILURE);
}

static void *allocate(size_t bytes)
{
	void *memory = aligned_alloc(PAGE, (bytes + PAGE - 1) / PAGE * PAGE);

	if (!memory)
		fail("out of memory");
	return memset(memory, 0xff, bytes); /* or the rounds would fault it in */
}

static float *output_of(const struct work *work, int call)
{
	return work->outputs + call * work->stride;
}

static const void *input_of(const struct work *work, int call)
{
	return work->style->in_place ? MPI_IN_PLACE : work->inputs + call * work->stride;
}

static void run_round(const struct work *work)
{
	switch (work->style->issue) {
	case BLOCKING:
		for (int call = 0; call < work->calls; call++)
			MPI_Allreduce(input_of(work, call), output_of(work, call), work->count,
				      MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
		return;
	case NONBLOCKING:
		for (int call = 0; call < work->calls; call++)
			MPI_Iallreduce(input_of(work, call), output_of(work, call), work->count,
				       MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, &work->requests[call]);
		break;
	case BATCH:
		MPI_Startall(work->calls, work->requests);
	}
	MPI_Waitall(work->calls, work->requests, MPI_STATUSES_IGNORE);
}

/* Whole numbers, whose sum is exact in any order. Rank r's factor is r + 1. */
static void write_period(const struct work *work, int call, int factor, float period[PERIOD])
{
	for (int i = 0; i < work->count && i < PERIOD; i++)
		period[i] = (float)(factor * ((i + call + work->epoch) % PERIOD + 1));
}

static size_t bytes_of_period(const struct work *work, size_t start)
{
	return (work->count - start < PERIOD ? work->count - start : PERIOD) * sizeof(float);
}

static void checked_round(struct work *work)
{
	float *inputs = work->style->in_place ? work->outputs : work->inputs, period[PERIOD];

	work->epoch++; /* so that no earlier result can pass */
	for (int call = 0; call < work->calls; call++) {
		write_period(work, call, work->rank + 1, period);
		for (int at = 0; at < work->count; at += PERIOD)
			memcpy(inputs + call * work->stride + at, period,
			       bytes_of_period(work, at));
	}
	run_round(work);
	for (int call = 0; call < work->calls; call++) {
		write_period(work, call, work->ranks * (work->ranks + 1) / 2, period);
		for (int at = 0; at < work->count; at += PERIOD)
			if (memcmp(output_of(work, call) + at, period, bytes_of_period(work, at)) !=
			    0)
				fail("a sum is wrong");
	}
}

/* Sums in place soon reach infinity, which SIMD units add at full speed. */
static struct timing time_rounds(const struct work *work, size_t rounds)
{
	double *samples = allocate(rounds * sizeof(*samples));

	MPI_Barrier(MPI_COMM_WORLD);
	double start = now(), last = start;
	for (size_t round = 0; round < rounds; round++) {
		run_round(work);
		double end = now();
		samples[round] = end - last;
		last = end;
	}
	MPI_Barrier(MPI_COMM_WORLD);

	double slowest[] = {median_of(samples, rounds), last - start};
	free(samples);
	MPI_Allreduce(MPI_IN_PLACE, slowest, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
	return (struct timing){slowest[0], slowest[1]};
}

/* Says how many rounds would fill the budget. */
static size_t warm_up(const struct work *work, double budget)
{
	for (size_t batch = 1;; batch *= 4) {
		double elapsed = time_rounds(work, batch).elapsed;

		if (elapsed < budget / 20 && batch < MAX_ROUNDS)
			continue;
		double rounds = budget * (double)batch / elapsed;
		if (rounds < MIN_ROUNDS)
			return MIN_ROUNDS;
		return rounds < MAX_ROUNDS ? (size_t)rounds : MAX_ROUNDS;
	}
}

static void measure(struct work *work, double budget)
{
	int persistent = work->style->issue == BATCH ? work->calls : 0;

	for (int call = 0; call < persistent; call++)
		MPI_Allreduce_init(input_of(work, call), output_of(work, call), work->count,
				   MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, MPI_INFO_NULL,
				   &work->requests[call]);
	checked_round(work);
	size_t rounds = warm_up(work, budget);
	struct timing timing = time_rounds(work, rounds);
	checked_round(work);
	for (int call = 0; call < persistent; call++)
		MPI_Request_free(&work->requests[call]);
	if (work->rank == 0)
		printf("{\"style\": \"%s\", \"median_us\": %.4f, \"rounds\": %zu}\n",
		       work->style->name, timing.median * 1e6, rounds);
}

static const struct style *find_style(const char *name)
{
	for (size_t i = 0; i < sizeof(styles) / sizeof(*styles); i++)
		if (!strcmp(name, styles[i].name))
			return &styles[i];
	fail("a style is blocking, nonblocking or batch, which -in-place may follow");
}

static double read_number(const char *text, double low, double high)
{
	char *end;
	double number = strtod(text, &end);

	if (*end || !(number >= low && number <= high))
		fail("BYTES, CALLS or SECONDS is not a number in its range");
	return number;
}

int main(int argc, char **argv)
{
	struct work work = {0};

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &work.rank);
	MPI_Comm_size(MPI_COMM_WORLD, &work.ranks);
	if (argc < 5)
		fail("usage: allreduce BYTES CALLS SECONDS STYLE...");
	work.count = (int)(read_number(argv[1], sizeof(float), 1 << 30) / sizeof(float));
	work.calls = (int)read_number(argv[2], 1, 1e6);
	double budget = read_number(argv[3], 1e-3, 60);

	work.stride = (size_t)(work.count + FLOATS_IN_LINE - 1) / FLOATS_IN_LINE * FLOATS_IN_LINE;
	work.inputs = allocate(work.calls * work.stride * sizeof(float));
	work.outputs = allocate(work.calls * work.stride * sizeof(float));
	work.requests = allocate(work.calls * sizeof(MPI_Request));

	for (int i = 4; i < argc; i++) {
		work.style = find_style(argv[i]);
		measure(&work, budget);
	}
	free(work.inputs);
	free(work.outputs);
	free(work.requests);
	return MPI_Finalize();
}
