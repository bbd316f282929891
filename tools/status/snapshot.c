#include "snapshot.h"

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static int by_role_and_rank(const void *left, const void *right)
{
	const struct status_node *a = left, *b = right;

	return a->role != b->role ? COMPARE(b->role, a->role) : COMPARE(a->rank, b->rank);
}

static int by_ends(const void *left, const void *right)
{
	const struct status_link *a = left, *b = right;

	if (a->worker != b->worker)
		return COMPARE(a->worker, b->worker);
	return a->server != b->server ? COMPARE(a->server, b->server) : COMPARE(a->lane, b->lane);
}

static int by_worker_and_transport(const void *left, const void *right)
{
	const struct status_peers *a = left, *b = right;

	return a->worker != b->worker ? COMPARE(a->worker, b->worker)
				      : COMPARE(a->transport, b->transport);
}

static int by_kind_and_time(const void *left, const void *right)
{
	const struct report_wait *a = &((const struct status_wait *)left)->what;
	const struct report_wait *b = &((const struct status_wait *)right)->what;

	return a->kind != b->kind ? COMPARE(a->kind, b->kind) : COMPARE(b->time, a->time);
}

/* The nodes must have been sorted. */
static struct status_node *find_node(const struct snapshot *snapshot, uint32_t role, uint32_t rank)
{
	const struct status_node wanted = {.role = role, .rank = (int)rank};

	if (!snapshot->node_count)
		return NULL;
	return bsearch(&wanted, snapshot->nodes, snapshot->node_count, sizeof(wanted),
		       by_role_and_rank);
}

static bool add_node(struct snapshot *snapshot, const struct control_node *process,
		     enum kvl_role role, int rank)
{
	if (!array_reserve(snapshot->nodes, snapshot->node_capacity, snapshot->node_count + 1))
		return false;
	snapshot->nodes[snapshot->node_count++] =
		(struct status_node){.process = *process, .role = role, .rank = rank};
	return true;
}

/* The server comes last, since its lanes follow. */
static bool add_process(struct snapshot *snapshot, const struct control_node *process)
{
	return (!process->hosts_scheduler || add_node(snapshot, process, KVL_ROLE_SCHEDULER, 0)) &&
	       (process->role != KVL_ROLE_WORKER ||
		add_node(snapshot, process, KVL_ROLE_WORKER, process->worker)) &&
	       ((process->role != KVL_ROLE_SERVER && process->server < 0) ||
		add_node(snapshot, process, KVL_ROLE_SERVER, process->server));
}

static void add_lane(struct snapshot *snapshot, const struct control_lane *lane)
{
	if (!snapshot->node_count)
		return;

	struct status_node *server = &snapshot->nodes[snapshot->node_count - 1];

	server->ports[lane->index] = (uint16_t)lane->port;
	server->lane_count = lane->count;
}

static bool add_link(struct snapshot *snapshot, const struct report *report)
{
	const struct report_link *seen = &report->link;
	struct status_link link = {.worker = report->from.rank,
				   .server = seen->rank,
				   .lane = seen->lane,
				   .transport = seen->transport,
				   .from_worker = true,
				   .counters = seen->counters};

	if (report->from.role == KVL_ROLE_SERVER) {
		link.worker = seen->rank;
		link.server = report->from.rank;
		link.from_worker = false;
		link.counters.bytes_sent = seen->counters.bytes_received;
		link.counters.bytes_received = seen->counters.bytes_sent;
		link.counters.credit_stalls = 0;
		link.server_stalls = seen->counters.credit_stalls;
	}
	if (!array_reserve(snapshot->links, snapshot->link_capacity, snapshot->link_count + 1))
		return false;
	snapshot->links[snapshot->link_count++] = link;
	return true;
}

static bool add_peers(struct snapshot *snapshot, const struct report *report)
{
	const struct report_link *seen = &report->link;

	if (!array_reserve(snapshot->peers, snapshot->peers_capacity, snapshot->peers_count + 1))
		return false;
	snapshot->peers[snapshot->peers_count++] = (struct status_peers){
		report->from.rank, seen->peers, seen->transport, seen->counters};
	return true;
}

static bool add_wait(struct snapshot *snapshot, const struct control_message *message)
{
	const struct report_wait *what = &message->report.wait;

	/* Each stripe of a key says much the same. */
	for (size_t i = 0; what->kind == WAIT_KEY && i < snapshot->wait_count; i++)
		if (snapshot->waits[i].what.kind == WAIT_KEY &&
		    strcmp(snapshot->waits[i].what.key, what->key) == 0)
			return true;
	if (!array_reserve(snapshot->waits, snapshot->wait_capacity, snapshot->wait_count + 1))
		return false;

	struct status_wait *wait = &snapshot->waits[snapshot->wait_count++];

	wait->from = message->report.from;
	wait->what = *what;
	memcpy(wait->cause, message->text, sizeof(wait->cause));
	return true;
}

static bool has_answered(const struct status_node *node)
{
	return (unsigned)__builtin_popcountll(node->answered) >= max_u64(node->lane_count, 1);
}

static bool has_left(const struct status_node *node)
{
	return node->role == KVL_ROLE_WORKER && node->process.left;
}

const char *status_node_state(const struct snapshot *snapshot, const struct status_node *node)
{
	if (!snapshot->job.running)
		return "joined";
	if (has_left(node))
		return "left";
	if (!has_answered(node))
		return "no answer";
	if (node->process.in_barrier && node->role == node->process.role)
		return "in a barrier";
	return node->backlog ? "waiting" : "running";
}

/* What is being put together. The scheduler's own report ends its list of nodes. */
struct collection {
	struct snapshot *snapshot;
	bool listed;
	size_t silent; /* nodes */
};

static void end_list(struct collection *collection)
{
	struct snapshot *snapshot = collection->snapshot;

	if (snapshot->node_count)
		qsort(snapshot->nodes, snapshot->node_count, sizeof(*snapshot->nodes),
		      by_role_and_rank);
	for (size_t i = 0; i < snapshot->node_count; i++) {
		struct status_node *node = &snapshot->nodes[i];

		node->answered = node->role == KVL_ROLE_SCHEDULER || has_left(node);
		collection->silent += snapshot->job.running && !has_answered(node);
	}
	collection->listed = true;
}

/* False when memory runs out. */
static bool take_listing(struct collection *collection, const struct control_message *message)
{
	struct snapshot *snapshot = collection->snapshot;

	if (message->type == CONTROL_NODE)
		return add_process(snapshot, &message->node);
	if (message->type == CONTROL_REPORT_WAIT)
		return add_wait(snapshot, message);
	if (message->type == CONTROL_JOB)
		snapshot->job = message->job;
	else if (message->type == CONTROL_LANE)
		add_lane(snapshot, &message->lane);
	else if (message->type == CONTROL_REPORT_END)
		end_list(collection);
	return true;
}

static bool take_report(struct collection *collection, const struct control_message *message)
{
	const struct report *report = &message->report;

	if (message->type < CONTROL_REPORT_LINK || message->type > CONTROL_REPORT_END)
		return true;

	struct status_node *node =
		find_node(collection->snapshot, report->from.role, report->from.rank);
	uint64_t bit = UINT64_C(1) << report->from.lane;

	if (!node || node->answered & bit || has_answered(node)) /* it is another's query */
		return true;
	if (message->type == CONTROL_REPORT_LINK)
		return (report->link.peers ? add_peers : add_link)(collection->snapshot, report);
	if (message->type == CONTROL_REPORT_WAIT)
		return add_wait(collection->snapshot, message);
	node->answered |= bit;
	node->backlog += report->backlog;
	if (node->role == KVL_ROLE_SERVER) {
		add_object_usage(&node->objects, report->objects);
		add_object_usage(&collection->snapshot->objects, report->objects);
	}
	collection->silent -= has_answered(node);
	return true;
}

static int collect(void *context, const struct control_message *message)
{
	struct collection *collection = context;

	if (!(collection->listed ? take_report : take_listing)(collection, message))
		return kvi_fail_memory("the job's status");
	return collection->listed && !collection->silent;
}

static void merge_ends(struct snapshot *snapshot)
{
	size_t count = 0;

	if (snapshot->link_count)
		qsort(snapshot->links, snapshot->link_count, sizeof(*snapshot->links), by_ends);
	for (size_t i = 0; i < snapshot->link_count; i++) {
		const struct status_link link = snapshot->links[i];

		/* A lane also tells of a store's own worker, and of clients that have gone. */
		if (snapshot->job.max_clients && !find_node(snapshot, KVL_ROLE_WORKER, link.worker))
			continue;
		if (!count || by_ends(&snapshot->links[count - 1], &link)) {
			snapshot->links[count++] = link;
			continue;
		}

		struct status_link *merged = &snapshot->links[count - 1];
		const struct status_link at_lane = link.from_worker ? *merged : link;

		if (link.from_worker)
			*merged = link;
		merged->server_stalls = at_lane.server_stalls;
		merged->counters.rounds_last = at_lane.counters.rounds_last;
		merged->counters.waited = at_lane.counters.waited;
	}
	snapshot->link_count = count;
}

static void add_to_node(struct status_node *node, const struct status_link *link)
{
	bool is_worker = node->role == KVL_ROLE_WORKER;
	const struct link_counters *counters = &link->counters;

	node->transports |= 1U << link->transport;
	node->counters.requests += counters->requests;
	node->counters.bytes_sent += is_worker ? counters->bytes_sent : counters->bytes_received;
	node->counters.bytes_received +=
		is_worker ? counters->bytes_received : counters->bytes_sent;
	node->counters.credit_stalls += is_worker ? counters->credit_stalls : link->server_stalls;
	if (!is_worker)
		return;
	node->counters.rounds_last += counters->rounds_last;
	node->counters.waited =
		max_u64(node->counters.waited, counters->waited); /* lanes wait together */
}

static void total_nodes(struct snapshot *snapshot)
{
	snapshot->slowest = NULL;
	for (size_t i = 0; i < snapshot->node_count; i++)
		snapshot->nodes[i].counters = (struct link_counters){0};
	for (size_t i = 0; i < snapshot->link_count; i++) {
		const struct status_link *link = &snapshot->links[i];
		struct status_node *worker = find_node(snapshot, KVL_ROLE_WORKER, link->worker);
		struct status_node *server = find_node(snapshot, KVL_ROLE_SERVER, link->server);

		if (!worker || !server)
			continue;
		add_to_node(worker, link);
		add_to_node(server, link);
		if (worker->counters.waited >
		    (snapshot->slowest ? snapshot->slowest->counters.waited : 0))
			snapshot->slowest = worker;
	}
	for (size_t i = 0; i < snapshot->peers_count; i++) {
		const struct status_peers *peers = &snapshot->peers[i];
		struct status_node *worker = find_node(snapshot, KVL_ROLE_WORKER, peers->worker);

		if (worker)
			add_to_node(worker, &(struct status_link){.transport = peers->transport,
								  .counters = peers->counters});
	}
}

int snapshot_take(struct snapshot *snapshot, struct inspector *inspector)
{
	struct collection collection = {.snapshot = snapshot};

	*snapshot = (struct snapshot){0};

	int status = inspector_ask(inspector, collect, &collection);

	if (status && !(status == -ETIMEDOUT && collection.listed)) {
		snapshot_destroy(snapshot);
		return status;
	}
	if (snapshot->wait_count)
		qsort(snapshot->waits, snapshot->wait_count, sizeof(*snapshot->waits),
		      by_kind_and_time);
	if (snapshot->peers_count)
		qsort(snapshot->peers, snapshot->peers_count, sizeof(*snapshot->peers),
		      by_worker_and_transport);
	merge_ends(snapshot);
	total_nodes(snapshot);
	return 0;
}

void snapshot_destroy(struct snapshot *snapshot)
{
	free(snapshot->nodes);
	free(snapshot->links);
	free(snapshot->peers);
	free(snapshot->waits);
	*snapshot = (struct snapshot){0};
}

/* A counter seems to fall when the end that had reported it is silent. */
static void subtract(uint64_t *now, uint64_t before)
{
	*now -= min_u64(*now, before);
}

static void subtract_counters(struct link_counters *now, const struct link_counters *before)
{
	subtract(&now->requests, before->requests);
	subtract(&now->bytes_sent, before->bytes_sent);
	subtract(&now->bytes_received, before->bytes_received);
	subtract(&now->credit_stalls, before->credit_stalls);
	subtract(&now->rounds_last, before->rounds_last);
	subtract(&now->waited, before->waited);
}

static const void *find_like(const void *item, const void *items, size_t count, size_t size,
			     int (*compare)(const void *, const void *))
{
	return count ? bsearch(item, items, count, size, compare) : NULL;
}

int snapshot_since(struct snapshot *snapshot, struct snapshot *earlier)
{
	struct snapshot kept = {.job = snapshot->job,
				.link_count = snapshot->link_count,
				.peers_count = snapshot->peers_count};

	if (!array_reserve(kept.links, kept.link_capacity, kept.link_count) ||
	    !array_reserve(kept.peers, kept.peers_capacity, kept.peers_count)) {
		snapshot_destroy(&kept);
		return kvi_fail_memory("the job's status");
	}
	for (size_t i = 0; i < snapshot->link_count; i++) {
		struct status_link *link = &snapshot->links[i];
		const struct status_link *before = find_like(
			link, earlier->links, earlier->link_count, sizeof(*link), by_ends);

		kept.links[i] = *link;
		if (!before)
			continue;
		subtract_counters(&link->counters, &before->counters);
		subtract(&link->server_stalls, before->server_stalls);
	}
	for (size_t i = 0; i < snapshot->peers_count; i++) {
		struct status_peers *peers = &snapshot->peers[i];
		const struct status_peers *before =
			find_like(peers, earlier->peers, earlier->peers_count, sizeof(*peers),
				  by_worker_and_transport);

		kept.peers[i] = *peers;
		if (before)
			subtract_counters(&peers->counters, &before->counters);
	}
	if (earlier->link_count)
		snapshot->period = snapshot->job.age - earlier->job.age;
	total_nodes(snapshot);
	snapshot_destroy(earlier);
	*earlier = kept;
	return 0;
}
