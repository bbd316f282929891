/* kvlane doctor -H: each host by itself, then the hosts beside each other, then each pair. */
#pragma once

#include "contact.h"
#include "report.h"

struct cluster {
	struct report *report;
	int timeout;
	size_t count;
	struct contact *contacts;
	json_t **profiles; /* each host's answer to "examine"; NULL if it gave none */
};

/* `scheduler` is as kvlane run's flag gives it: either part may be missing. */
void examine_cluster(struct report *report, const struct hosts *hosts,
		     const struct host_port *scheduler, int timeout);

/* Whether the hosts' profiles agree on RoCE's traffic class and version. */
void compare_roce(const struct cluster *cluster);

/* Whether each host can connect to this machine, where kvlane run keeps the scheduler. */
void try_way_back(const struct cluster *cluster, const struct host_port *scheduler);

/* Tries every link from each host to each other, where both are ready and have that link. */
void try_pairs(const struct cluster *cluster);

static inline bool is_ready(const struct cluster *cluster, size_t host)
{
	return !cluster->contacts[host].lost.status &&
	       json_is_true(json_object_get(cluster->profiles[host], "ready"));
}

static inline const json_t *devices_of(const struct cluster *cluster, size_t host)
{
	return json_object_get(cluster->profiles[host], "devices");
}
