/* What every benchmark shares: percentiles, the default sizes, and the forms of their output. */
#pragma once

#include <jansson.h>

#include "base/util.h"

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

/* Returned by value, so that printf("%s", format_size(bytes).text) needs no buffer. */
struct cell {
	char text[32];
};

struct cell format_size(uint64_t bytes);        /* "4 KiB"; exact, so 4100 is "4100 B" */
struct cell format_time(uint64_t nanoseconds);  /* "12.3 us" */
struct cell format_rate(double bytes_a_second); /* "4.56 GB/s", in powers of ten */

/*
 * Prints the object on one line of stdout, flushes, and releases it. Returns 0, or -EIO with
 * kvl_error() set, as it does for NULL, so json_pack's result can be passed straight in.
 */
int print_json_line(json_t *object);
