/* What every benchmark shares: percentiles, the default sizes, and the forms of their output. */
#pragma once

#include "support/json.h"

/* In nanoseconds. */
struct percentiles {
	uint64_t median, p99;
};

/* By nearest rank, so both are times that were really seen. Sorts the samples; count is not 0. */
struct percentiles percentiles_of(uint64_t *samples, size_t count);

/* Of fewer samples, the 99th percentile is just the slowest, and isn't shown. */
enum { MIN_TAIL_SAMPLES = 100 };

struct phrase format_tail(uint64_t p99, uint64_t samples); /* a time, or "-" */
json_t *tail_json(uint64_t p99, uint64_t samples);         /* microseconds, or null */

/* The default sweep in turn, from 8 B to 64 MiB; 0 past the last. */
uint64_t sweep_size(size_t index);

double in_microseconds(uint64_t nanoseconds);
double bytes_per_second(uint64_t bytes, uint64_t nanoseconds);
double in_gigabits(double bytes);

/* A share of 0 is one that isn't known, as with no line rate. It shows as "-" or null. */
double share_of_line(double bytes_a_second, uint64_t megabits);
struct phrase format_share(double share); /* "93%" */
json_t *share_json(double share);

struct phrase format_size(uint64_t bytes);            /* "4 KiB"; exact, so 4100 is "4100 B" */
struct phrase format_time(uint64_t nanoseconds);      /* "12.3 us" */
struct phrase format_rate(double bytes_a_second);     /* "4.56 GB/s", in powers of ten */
struct phrase format_gigabits(double bytes_a_second); /* "36.5" */
struct phrase format_count(double count);             /* "1.25 M" */

/* Moves the fields of `more` into the object. If either is NULL, or memory runs out, it releases
 * both and gives NULL. */
json_t *json_merged(json_t *object, json_t *more);

/* The choices of --dtype, from KVL_F32 on. */
const char *const *dtype_names(void);

/* So that each result shows as it comes. */
int flush_output(void);
