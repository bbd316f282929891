/* What every benchmark shares: percentiles, the default sizes, and the forms of their output. */
#pragma once

#include "support/base.h"

/* In nanoseconds. */
struct percentiles {
	uint64_t median, p99;
};

/* By nearest rank, so both are times that were really seen. Sorts the samples; count is not 0. */
struct percentiles percentiles_of(uint64_t *samples, size_t count);

/* The default sweep in turn, from 8 B to 64 MiB; 0 past the last. */
uint64_t sweep_size(size_t index);

double in_microseconds(uint64_t nanoseconds);
double bytes_per_second(uint64_t bytes, uint64_t nanoseconds);

struct phrase format_size(uint64_t bytes);        /* "4 KiB"; exact, so 4100 is "4100 B" */
struct phrase format_time(uint64_t nanoseconds);  /* "12.3 us" */
struct phrase format_rate(double bytes_a_second); /* "4.56 GB/s", in powers of ten */

/* The choices of --dtype, from KVL_F32 on. */
const char *const *dtype_names(void);

/* So that each result shows as it comes. */
int flush_output(void);
