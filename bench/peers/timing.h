/* For the programs that compare builds, which have none of kvlane's own code to call. */
#pragma once

#include <stdlib.h>
#include <time.h>

/* In seconds. */
static inline double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static inline int compare_samples(const void *left, const void *right)
{
	double a = *(const double *)left, b = *(const double *)right;

	return (a > b) - (a < b);
}

/* Sorts the samples. */
static inline double median_of(double *samples, size_t count)
{
	qsort(samples, count, sizeof(*samples), compare_samples);
	return samples[(count - 1) / 2];
}
