/* A job at one moment, as its scheduler, workers and lanes report it. */
#pragma once

#include "support/inspector.h"

/* One role of one process; a process of a joint job has several. */
struct status_node {
	struct control_node process;
	enum kvl_role role;
	int rank; /* -1 until the job has assigned it */

	unsigned lane_count;
	uint16_t ports[MAX_LANES];
	uint64_t answered;               /* a bit for each lane; bit 0 for the other roles */
	uint64_t backlog;                /* a worker's pending ops, or a server's waiting keys */
	struct kvl_object_usage objects; /* a server's */

	/* Made from the links, as this node sees them. */
	unsigned transports; /* 1 << enum transport */
	struct link_counters counters;
};

struct status_link {
	uint32_t worker, server, lane;
	enum transport transport;
	bool from_worker;              /* it has answered, and only it knows of one-sided pulls */
	struct link_counters counters; /* as the worker sees it */
	uint64_t server_stalls;        /* `counters` has the worker's */
};

/* All of a worker's links of one transport to other workers. */
struct status_peers {
	uint32_t worker, count;
	enum transport transport;
	struct link_counters counters;
};

struct status_wait {
	struct reporter from;
	struct report_wait what;
	char cause[REASON_MAX];
};

struct snapshot {
	struct control_job job;
	struct status_node *nodes;  /* the scheduler, servers, workers */
	struct status_link *links;  /* by worker, server and lane */
	struct status_peers *peers; /* by worker and transport */
	struct status_wait *waits;  /* by kind, the longest first */
	size_t node_count, link_count, peers_count, wait_count;
	size_t node_capacity, link_capacity, peers_capacity, wait_capacity;
	struct kvl_object_usage objects;   /* of the lanes that have answered */
	const struct status_node *slowest; /* NULL if no round has waited for anyone */
	uint64_t period;                   /* that the counters cover, if not the whole job */
};

/* Nodes that are still silent at the time-out are shown as such. */
int snapshot_take(struct snapshot *snapshot, struct inspector *inspector);
void snapshot_destroy(struct snapshot *snapshot);

/* Makes its counters those since `earlier`, which starts as zeros, and updates that. */
int snapshot_since(struct snapshot *snapshot, struct snapshot *earlier);

/* "left", "no answer", "in a barrier", "waiting", "running" or "joined" */
const char *status_node_state(const struct snapshot *snapshot, const struct status_node *node);

void snapshot_print_table(const struct snapshot *snapshot, bool all_links);
int snapshot_print_json(const struct snapshot *snapshot);
