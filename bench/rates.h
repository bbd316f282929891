/* A measurement in the units of nccl-tests and perftest, as columns of a table or as JSON. */
#pragma once

#include "ports.h"
#include "support/json.h"

/* All but the port are one worker's, in a second. */
struct rates {
	double algorithm, bus; /* bytes, as nccl-tests defines them */
	double link;           /* bytes in one direction */
	double messages;
	struct busiest_port port;
};

/* For so many ops, each of `size` bytes, in that time. `bus` and `link` start as `algorithm`. */
struct rates rates_of(uint64_t ops, uint64_t size, uint64_t nanoseconds,
		      const struct busiest_port *port);

/* The share of a buffer that belongs to the other members: half an all-reduce's bus factor. */
double others_share(int members);

/* Adds its fields to the object, as json_merged does. */
json_t *with_rates(json_t *object, const struct rates *rates);

/* Says what the columns mean. */
void rates_print_legend(void);
/* Each of these ends a line of the table, with whether the data was right. */
void rates_print_heading(void);
int rates_print(const struct rates *rates, bool verified);
