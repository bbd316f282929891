/*
 * Times a small round as a user's program would: on the shared library, with the public header
 * alone, in ordinary memory.
 *
 * Usage: kvlane run -n WORKERS pushpull ROUNDS
 *
 * Rank 0 prints a JSON line. A wrong sum fails the job.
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

int main(int argc, char **argv)
{
	static double samples[MAX_ROUNDS];
	long rounds = argc == 2 ? strtol(argv[1], NULL, 10) : 0;
	kvl_node *node;
	kvl_key *key;

	if (rounds < 1 || rounds > MAX_ROUNDS)
		fail("usage: pushpull ROUNDS, which is 1 to 1000000");
	check(kvl_open(&node, NULL));
	check(kvl_declare(node, KVL_KEY(.name = "number", .dtype = KVL_I64, .count = 1), &key));

	int64_t workers = kvl_num_workers(node);
	double last = now();

	for (int64_t round = 0; round < rounds; round++) {
		int64_t sum;

		check(kvl_pushpull(key, &round, &sum, sizeof(sum), NULL));
		if (sum != round * workers)
			fail("a sum is wrong");

		double end = now();

		samples[round] = end - last;
		last = end;
	}
	if (kvl_rank(node) == 0)
		printf("{\"transport\": \"%s\", \"median_us\": %.4f, \"rounds\": %ld}\n",
		       kvl_transport(node, 0), median_of(samples, rounds) * 1e6, rounds);
	check(kvl_close(node));
	return 0;
}
