/* A snapshot, for a program: one line. docs/troubleshooting.md lists the fields. */
#include "support/json.h"
#include "snapshot.h"

static json_t *rank_or_null(int rank)
{
	return rank < 0 ? json_null() : json_integer(rank);
}

static json_t *objects_json(const struct kvl_object_usage *usage)
{
	return json_pack("{sI sI sI sI}", "count", (json_int_t)usage->objects, "bytes",
			 (json_int_t)usage->bytes, "held_bytes", (json_int_t)usage->held_bytes,
			 "memory_bytes", (json_int_t)usage->memory_bytes);
}

static json_t *node_json(const struct snapshot *snapshot, size_t index)
{
	const struct status_node *node = &snapshot->nodes[index];
	json_t *ports = json_array(), *transports = json_array();

	if (node->role == KVL_ROLE_SCHEDULER)
		json_array_append_new(ports, json_integer(snapshot->job.port));
	for (unsigned lane = 0; lane < node->lane_count; lane++)
		json_array_append_new(ports, json_integer(node->ports[lane]));
	for (enum transport each = TRANSPORT_RDMA; each <= TRANSPORT_TCP; each++)
		if (node->transports & 1U << each)
			json_array_append_new(transports, json_string(kvi_transport_name(each)));
	return json_pack("{ss so ss sI so so ss sI so}", "role", kvi_role_name(node->role), "rank",
			 rank_or_null(node->rank), "host", node->process.identity.host, "pid",
			 (json_int_t)node->process.identity.pid, "ports", ports, "transports",
			 transports, "state", status_node_state(snapshot, node), "pending",
			 (json_int_t)node->backlog, "objects",
			 node->role == KVL_ROLE_SERVER ? objects_json(&node->objects)
						       : json_null());
}

static json_t *link_json(const struct snapshot *snapshot, size_t index)
{
	const struct status_link *link = &snapshot->links[index];
	const struct link_counters *counters = &link->counters;

	return json_pack(
		"{si si si ss sI sI sI sI sI sI sf}", "worker", (int)link->worker, "server",
		(int)link->server, "lane", (int)link->lane, "transport",
		kvi_transport_name(link->transport), "requests", (json_int_t)counters->requests,
		"bytes_to_server", (json_int_t)counters->bytes_sent, "bytes_to_worker",
		(json_int_t)counters->bytes_received, "worker_credit_stalls",
		(json_int_t)counters->credit_stalls, "server_credit_stalls",
		(json_int_t)link->server_stalls, "rounds_last", (json_int_t)counters->rounds_last,
		"waited_seconds", in_seconds(counters->waited));
}

static json_t *peers_json(const struct snapshot *snapshot, size_t index)
{
	const struct status_peers *peers = &snapshot->peers[index];
	const struct link_counters *counters = &peers->counters;

	return json_pack("{si ss si sI sI sI}", "worker", (int)peers->worker, "transport",
			 kvi_transport_name(peers->transport), "peers", (int)peers->count,
			 "bytes_sent", (json_int_t)counters->bytes_sent, "bytes_received",
			 (json_int_t)counters->bytes_received, "credit_stalls",
			 (json_int_t)counters->credit_stalls);
}

static json_t *wait_json(const struct snapshot *snapshot, size_t index)
{
	static const char *const kinds[WAIT_KIND_COUNT] = {"start",   "barrier", "key",
							   "request", "group",   "object"};
	const struct status_wait *wait = &snapshot->waits[index];
	const struct report_wait *what = &wait->what;
	bool in_group = what->kind == WAIT_GROUP, on_object = what->kind == WAIT_OBJECT;

	return json_pack("{ss ss si ss? ss? ss? sf so ss}", "kind", kinds[what->kind], "role",
			 kvi_role_name(wait->from.role), "rank", (int)wait->from.rank, "key",
			 what->key[0] && !in_group && !on_object ? what->key : NULL, "group",
			 in_group ? what->key : NULL, "object", on_object ? what->key : NULL,
			 "seconds", in_seconds(what->time), "missing_worker",
			 rank_or_null(what->missing), "cause", wait->cause);
}

static json_t *list_json(const struct snapshot *snapshot, size_t count,
			 json_t *(*item)(const struct snapshot *, size_t))
{
	json_t *list = json_array();

	for (size_t i = 0; i < count; i++) {
		if (json_array_append_new(list, item(snapshot, i))) {
			json_decref(list);
			return NULL;
		}
	}
	return list;
}

int snapshot_print_json(const struct snapshot *snapshot)
{
	const struct control_job *job = &snapshot->job;

	return print_json_line(
		json_pack("{ss si sb sf si si so so so so so so so}", "host", job->host, "port",
			  (int)job->port, "running", job->running, "seconds", in_seconds(job->age),
			  "workers", (int)job->workers, "servers", (int)job->servers, "max_clients",
			  job->max_clients ? json_integer(job->max_clients) : json_null(),
			  "objects", objects_json(&snapshot->objects), "slowest_worker",
			  rank_or_null(snapshot->slowest ? snapshot->slowest->rank : -1), "nodes",
			  list_json(snapshot, snapshot->node_count, node_json), "links",
			  list_json(snapshot, snapshot->link_count, link_json), "worker_links",
			  list_json(snapshot, snapshot->peers_count, peers_json), "waits",
			  list_json(snapshot, snapshot->wait_count, wait_json)));
}
