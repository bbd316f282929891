/*
 * k-means on a line, with collectives. Each worker has its own points, scattered around 10, 20 and
 * 30. An all-reduce adds up each cluster's points, so every worker moves the centres alike.
 */
#include <stdio.h>

#include "common.h"

enum { CLUSTERS = 3, POINTS = 30000, STEPS = 10 };

static int nearest(const double centres[CLUSTERS], double point)
{
	int best = 0;

	for (int k = 1; k < CLUSTERS; k++)
		if ((point - centres[k]) * (point - centres[k]) <
		    (point - centres[best]) * (point - centres[best]))
			best = k;
	return best;
}

int main(void)
{
	static double points[POINTS];
	double centres[CLUSTERS];
	kvl_group *group;
	kvl_node *node;

	check(kvl_open(&node, NULL));
	check(kvl_group_open(node, "all", NULL, 0, &group));

	int rank = kvl_group_rank(group);
	uint64_t seed = (uint64_t)rank;

	for (int i = 0; i < POINTS; i++)
		points[i] = 10.0 * (1 + i % CLUSTERS) + 4.0 * random_fraction(&seed) - 2;

	/* All start from rank 0's first points. */
	for (int k = 0; k < CLUSTERS; k++)
		centres[k] = points[k];
	check(kvl_group_broadcast(group, centres, CLUSTERS, KVL_F64, 0, NULL));

	for (int step = 0; step < STEPS; step++) {
		double sums[CLUSTERS] = {0};
		int64_t counts[CLUSTERS] = {0};
		kvl_request request;

		for (int i = 0; i < POINTS; i++) {
			int k = nearest(centres, points[i]);

			sums[k] += points[i];
			counts[k]++;
		}
		/* The first call returns at once, so the two travel together. */
		check(kvl_allreduce(group, sums, sums, CLUSTERS, KVL_F64, KVL_REDUCE_SUM,
				    &request));
		check(kvl_allreduce(group, counts, counts, CLUSTERS, KVL_I64, KVL_REDUCE_SUM,
				    NULL));
		check(kvl_wait(node, request, -1));
		for (int k = 0; k < CLUSTERS; k++)
			if (counts[k])
				centres[k] = sums[k] / (double)counts[k];
	}
	printf("the centres are %.6f, %.6f and %.6f\n", centres[0], centres[1], centres[2]);

	check(kvl_group_close(group));
	check(kvl_close(node));
	return 0;
}
