/*
 * Times rounds of one MPI all-reduce of f32 for each key, as bench/workload.c times kvlane's.
 * compare builds it with mpicc.
 *
 * Usage: allreduce BYTES KEYS SECONDS STYLE...
 *
 * Rank 0 prints a JSON line for each style. A wrong sum aborts the job.
 */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <mpi.h>

#include "timing.h"

enum { MIN_ROUNDS = 3, MAX_ROUNDS = 1000000, PAGE = 4096, FLOATS_IN_LINE = 16 };

static const struct style {
	const char *name;
	bool in_place, overlapped;
} styles[] = {
	{"MPI_Allreduce", false, false},
	{"MPI_Allreduce in place", true, false},
	{"MPI_Iallreduce", false, true},
	{"MPI_Iallreduce in place", true, true},
};

struct work {
	const struct style *style;
	int rank, ranks, keys, count;
	size_t stride; /* from one key's buffer to the next's, in elements */
	float *inputs, *outputs;
	MPI_Request *requests;
	unsigned epoch;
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

static void run_round(const struct work *work)
{
	for (int key = 0; key < work->keys; key++) {
		size_t start = key * work->stride;
		const void *input = work->style->in_place ? MPI_IN_PLACE : work->inputs + start;

		if (work->style->overlapped)
			MPI_Iallreduce(input, work->outputs + start, work->count, MPI_FLOAT,
				       MPI_SUM, MPI_COMM_WORLD, &work->requests[key]);
		else
			MPI_Allreduce(input, work->outputs + start, work->count, MPI_FLOAT, MPI_SUM,
				      MPI_COMM_WORLD);
	}
	if (work->style->overlapped)
		MPI_Waitall(work->keys, work->requests, MPI_STATUSES_IGNORE);
}

/* Rank r gives r + 1 times this: whole numbers, whose sum is exact in any order. */
static float element(const struct work *work, size_t index)
{
	return (float)(int)(((unsigned)index + work->epoch) % 1021 + 1);
}

static void checked_round(struct work *work)
{
	float *inputs = work->style->in_place ? work->outputs : work->inputs;
	int shares = work->ranks * (work->ranks + 1) / 2;
	int wrong = 0;

	work->epoch++; /* so that no earlier result can pass */
	for (size_t i = 0; i < work->keys * work->stride; i++)
		inputs[i] = element(work, i) * (float)(work->rank + 1);
	run_round(work);
	for (size_t start = 0; start < work->keys * work->stride; start += work->stride)
		for (size_t i = start; i < start + work->count; i++)
			wrong |= work->outputs[i] != element(work, i) * (float)shares;
	if (wrong)
		fail("a sum is wrong");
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

		if (elapsed < budget / 10 && batch < MAX_ROUNDS)
			continue;
		double rounds = budget * (double)batch / elapsed;
		if (rounds < MIN_ROUNDS)
			return MIN_ROUNDS;
		return rounds < MAX_ROUNDS ? (size_t)rounds : MAX_ROUNDS;
	}
}

static const struct style *find_style(const char *name)
{
	for (size_t i = 0; i < sizeof(styles) / sizeof(*styles); i++)
		if (!strcmp(name, styles[i].name))
			return &styles[i];
	fail("a style is MPI_Allreduce or MPI_Iallreduce, which ' in place' may follow");
}

static double read_number(const char *text, double low, double high)
{
	char *end;
	double number = strtod(text, &end);

	if (*end || !(number >= low && number <= high))
		fail("BYTES, KEYS or SECONDS is not a number in its range");
	return number;
}

int main(int argc, char **argv)
{
	struct work work = {0};

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &work.rank);
	MPI_Comm_size(MPI_COMM_WORLD, &work.ranks);
	if (argc < 5)
		fail("usage: allreduce BYTES KEYS SECONDS STYLE...");
	work.count = (int)(read_number(argv[1], sizeof(float), 1 << 30) / sizeof(float));
	work.keys = (int)read_number(argv[2], 1, 1e6);
	double budget = read_number(argv[3], 1e-3, 60);

	work.stride = (size_t)(work.count + FLOATS_IN_LINE - 1) / FLOATS_IN_LINE * FLOATS_IN_LINE;
	work.inputs = allocate(work.keys * work.stride * sizeof(float));
	work.outputs = allocate(work.keys * work.stride * sizeof(float));
	work.requests = allocate(work.keys * sizeof(MPI_Request));

	for (int i = 4; i < argc; i++) {
		work.style = find_style(argv[i]);
		checked_round(&work);
		struct timing timing = time_rounds(&work, warm_up(&work, budget));
		checked_round(&work);
		if (work.rank == 0)
			printf("{\"style\": \"%s\", \"median_us\": %.4f}\n", work.style->name,
			       timing.median * 1e6);
	}
	free(work.inputs);
	free(work.outputs);
	free(work.requests);
	return MPI_Finalize();
}
