/*
 * Times a small round as a user's program would: on the shared library, with the public header
 * alone, in ordinary memory.
 *
 * Usage: kvlane run -n WORKERS pushpull ROUNDS
 *
 * Rank 0 prints a JSON line, whose median is the worse of blocking and non-blocking calls. A wrong
 * sum fails the job.
 */
#include <stdio.h>

#include <kvlane.h>

#include "timing.h"

enum { MAX_ROUNDS = 1000000 };

static _Noreturn void fail(const char *reason)
{
	fprintf(stderr, "pushpull: %s\n", reason);
	exit(EXIT_FAILURE);
}

static void check(int status)
{
	if (status < 0)
		fail(kvl_error());
}

/* The median, in microseconds. With `request` it issues each op, and then waits for it. */
static double time_rounds(kvl_node *node, kvl_key *key, long rounds, kvl_request *request)
{
	static double samples[MAX_ROUNDS];
	int64_t workers = kvl_num_workers(node);
	double last = now();

	for (int64_t round = 0; round < rounds; round++) {
		int64_t sum;

		check(kvl_pushpull(key, &round, &sum, sizeof(sum), request));
		if (request)
			check(kvl_wait(node, *request, -1));
		if (sum != round * workers)
			fail("a sum is wrong");

		double end = now();

		samples[round] = end - last;
		last = end;
	}
	return median_of(samples, rounds) * 1e6;
}

int main(int argc, char **argv)
{
	long rounds = argc == 2 ? strtol(argv[1], NULL, 10) : 0;
	kvl_node *node;
	kvl_key *key;

	if (rounds < 1 || rounds > MAX_ROUNDS)
		fail("usage: pushpull ROUNDS, which is 1 to 1000000");
	check(kvl_open(&node, NULL));
	check(kvl_declare(node, KVL_KEY(.name = "number", .dtype = KVL_I64, .count = 1), &key));

	double blocking = time_rounds(node, key, rounds, NULL);
	double nonblocking = time_rounds(node, key, rounds, &(kvl_request){0});

	if (kvl_rank(node) == 0)
		printf("{\"transport\": \"%s\", \"median_us\": %.4f, \"rounds\": %ld, "
		       "\"blocking_us\": %.4f, \"nonblocking_us\": %.4f}\n",
		       kvl_transport(node, 0), blocking > nonblocking ? blocking : nonblocking,
		       rounds, blocking, nonblocking);
	check(kvl_close(node));
	return 0;
}
