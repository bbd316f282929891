/* From facts to findings. Nothing here looks at the machine. */
#pragma once

#include "report.h"
#include "support/facts.h"

void judge_host(struct report *report, const struct host_facts *host);
void judge_rdma(struct report *report, const struct host_facts *host,
		const struct rdma_facts *rdma);

/* Parts of judge_rdma. Those with a port take an active one that has an address. */
void judge_pcie(struct report *report, const struct rdma_facts *rdma,
		const struct port_facts *port);
void judge_bond(struct report *report, const struct port_facts *port);
void judge_roce_version(struct report *report, const struct rdma_facts *rdma,
			const struct port_facts *port);
void judge_traffic_class(struct report *report, const struct rdma_facts *rdma);
void judge_arp(struct report *report, const struct rdma_facts *rdma);
void judge_routes(struct report *report, const struct rdma_facts *rdma);

/* For a port that has been found to have no way to any other host's, of which `peer` is one. */
void report_no_route(struct report *report, const struct rdma_facts *rdma,
		     const struct port_facts *port, struct in_addr peer);

/* The highest that the port's links may use. */
unsigned roce_version_of_port(const struct rdma_facts *rdma, const struct port_facts *port);
/* That of the links which a worker on this host makes from the port. */
unsigned traffic_class_of(const struct rdma_facts *rdma, const struct port_facts *port);

static inline struct phrase port_name(const struct port_facts *port)
{
	return phrase_of("%s port %u", port->device, port->number);
}

/* "2.5 Gb/s" */
static inline struct phrase rate_text(unsigned megabits)
{
	return phrase_of("%g Gb/s", megabits / 1000.0);
}

/* Whether a job's data goes by it while all is well. */
static inline bool is_in_use(const struct port_facts *port)
{
	return port->allowed && !port->spare;
}

static inline bool is_roce_in_use(const struct port_facts *port)
{
	return port->fabric == FABRIC_ROCE && is_in_use(port);
}

/* Whether a node could open at all, so that a transfer would say something about a link. */
static inline bool can_open_node(const struct host_facts *host)
{
	return !host->settings_fault[0] && !host->isa_fault[0] && !host->interface_fault[0] &&
	       !host->topology_fault[0];
}
