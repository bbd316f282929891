/* From facts to findings. Nothing here looks at the machine. */
#pragma once

#include "report.h"
#include "support/facts.h"

void judge_host(struct report *report, const struct host_facts *host);
void judge_rdma(struct report *report, const struct host_facts *host,
		const struct rdma_facts *rdma);

/* Whether a node could open at all, so that a transfer would say something about a link. */
static inline bool can_open_node(const struct host_facts *host)
{
	return !host->settings_fault[0] && !host->isa_fault[0] && !host->interface_fault[0] &&
	       !host->topology_fault[0];
}
