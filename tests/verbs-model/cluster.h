/* A job of one server and a machine of workers, for the tests of how links are set up. */
#pragma once

#include "scenario.h"

enum { SERVER_MACHINE, WORKER_MACHINE };

struct cluster {
	int workers, lanes; /* one of each by default */
	const char *options, *worker_options;
	bool falls_back;        /* to TCP, on every link; otherwise none may */
	process_function *body; /* of each worker, after the sums */
};

#define CLUSTER(...) (&(const struct cluster){__VA_ARGS__})

/* Starts afresh, with this many such ports on both machines. */
struct profile *start_with_ports(unsigned count, struct port_plan port);
/* Gives each port of a machine a subnet of its own. */
void make_rails(struct profile *profile);

/* The workers check their transport, and sums that pass through every lane. */
struct job *start_cluster(const struct cluster *cluster);
struct job *run_cluster(const struct cluster *cluster);
const char *worker_log(struct job *job);

/* Both ends of every connection that has carried data. */
#define CHECK_ENDS(field, value)                                                                   \
	do {                                                                                       \
		const struct connection_end *end;                                                  \
                                                                                                   \
		CHECK(verbs_model_connection_end(1));                                              \
		for (unsigned number = 0; (end = verbs_model_connection_end(number)); number++)    \
			CHECK_EQ(end->field, value);                                               \
	} while (0)
