/*
 * Which of its own ports and which of a peer's a worker joins for a link, and which it tries next
 * when that fails. It remembers what has timed out, and bounds the time that is lost so. It does no
 * I/O and reads no clock, so that tests can replay any pair of hosts.
 */
#pragma once

#include "link/devices.h"

enum { MAX_ATTEMPTS = 6, TIMEOUTS_KEPT = 64, WAYS_KEPT = 64 };

struct port_pair {
	unsigned own, peer;
	struct ip own_ip, peer_ip; /* none, on InfiniBand without IPoIB */
	uint8_t roce_version;
	uint16_t partition; /* of our IPoIB interface, or 0 */
};

struct pair_timeout {
	uint8_t peer[GID_BYTES];
	uint8_t own;
	bool peer_has_worked; /* since then */
};

/* The ports by which a link was made in the end, where the first choice had failed. */
struct way_round {
	uint8_t preferred[GID_BYTES], peer[GID_BYTES];
	uint8_t own;
};

struct pairing_limits {
	uint64_t patience;   /* the time that failed attempts may take before none is repeated */
	unsigned most_ports; /* of ours, where the subnets leave a choice */
	unsigned place;      /* of this worker among its host's */
};

/* A worker's. The caller sets `limits`, and zeroes the rest. */
struct pairing {
	struct pairing_limits limits;

	uint64_t lost, last_timeout;
	struct pair_timeout timeouts[TIMEOUTS_KEPT];
	unsigned timeout_count;
	struct way_round ways[WAYS_KEPT];
	unsigned way_count;
	unsigned links_given_up; /* after time-outs */
	uint32_t have_worked;    /* a bit for each of our ports */

	/* Of the link that is being made. */
	unsigned turn;
	struct port_pair attempts[MAX_ATTEMPTS];
	unsigned attempt_count;
	bool is_attempting, has_timed_out, has_another;
	uint8_t preferred[GID_BYTES], peer[GID_BYTES];
};

/* For each link. Successive turns spread a host's links over its ports. */
void kvi_pairing_begin(struct pairing *pairing, unsigned turn, uint64_t now);

/* For each attempt. The peer lists the port that it would rather use first. NULL sets the error. */
const struct port_pair *kvi_pairing_choose(struct pairing *pairing,
					   const struct link_devices *devices,
					   const struct link_port *ports, unsigned port_count);

void kvi_pairing_succeeded(struct pairing *pairing);
/* Returns whether to make another attempt. */
bool kvi_pairing_failed(struct pairing *pairing, uint64_t took, uint64_t now);

/* Whether so much has timed out that no further link should be tried, if there is another way. */
bool kvi_pairing_is_hopeless(const struct pairing *pairing, uint64_t now);
