#include <stdio.h>
#include <stdlib.h>

#include <kvlane.h>

enum { COUNT = 1000000 };

static void check(int status)
{
	if (status < 0) {
		fprintf(stderr, "%s\n", kvl_error());
		exit(1);
	}
}

int main(void)
{
	const size_t bytes = COUNT * sizeof(float);
	kvl_node *node;
	kvl_key *key;
	void *buffer;

	check(kvl_open(&node, NULL)); /* the environment describes the job */
	check(kvl_declare(node, KVL_KEY(.name = "gradient", .count = COUNT), &key));
	check(kvl_alloc(node, bytes, &buffer)); /* any memory works; this is the fastest */

	float *gradient = buffer;
	int rank = kvl_rank(node);

	for (int i = 0; i < COUNT; i++)
		gradient[i] = (float)(rank + 1);
	check(kvl_pushpull(key, gradient, gradient, bytes, NULL)); /* waits for every worker */
	printf("rank %d of %d: the sum is %g\n", rank, kvl_num_workers(node), gradient[COUNT - 1]);

	check(kvl_close(node));
	return 0;
}
