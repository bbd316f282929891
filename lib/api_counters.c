/* The counters that `kvlane status` shows, for the program itself. */
#include "base/sized.h"
#include "node.h"

static int find_link(kvl_node *node, size_t index, enum kvl_role *far_end,
		     struct report_link *report)
{
	size_t as_worker = node->worker ? node->control.lane_count : 0;
	size_t with_lanes = as_worker + (node->server ? kvi_server_link_count(node->server) : 0);
	size_t count = with_lanes;

	if (index >= with_lanes && node->worker)
		count += kvi_worker_peer_report(node->worker, index - with_lanes, report);
	if (index >= count)
		return kvi_fail(-ENOENT, "kvl_counters: %s has %zu links, and so no link %zu",
				node->logger.name, count, index);
	*far_end = index < as_worker ? KVL_ROLE_SERVER : KVL_ROLE_WORKER;
	if (index < as_worker)
		*report = kvi_worker_link_report(node->worker, index);
	else if (index < with_lanes)
		*report = kvi_server_link_report(node->server, index - as_worker);
	return 0;
}

int kvl_counters(kvl_node *node, size_t link, struct kvl_link_counters *counters)
{
	struct report_link report = {0};
	enum kvl_role far_end;
	int status = node_check(node, __func__);

	if (!status)
		status = check_given(counters, "counters", __func__);
	if (!status)
		status = sized_check(kvl_link_counters, counters->size);
	if (!status)
		status = find_link(node, link, &far_end, &report);
	if (status)
		return status;

	const struct kvl_link_counters own = {
		.size = counters->size,
		.role = far_end,
		.rank = (int32_t)report.rank,
		.lane = report.lane,
		.transport = report.transport ? kvi_transport_name(report.transport) : "none",
		.requests = report.counters.requests,
		.bytes_sent = report.counters.bytes_sent,
		.bytes_received = report.counters.bytes_received,
		.credit_stalls = report.counters.credit_stalls,
		.rounds_last = report.counters.rounds_last,
		.waited_ns = report.counters.waited,
	};

	memcpy(counters, &own, min_u64(sizeof(own), own.size));
	return 0;
}
