#include "ports.h"

#include "stats.h"

/* It travels to worker 0 as it is. One that is all zeros is padding. */
struct port_load {
	struct port_name {
		uint64_t host_id;
		char host[64], device[64];
	} name;
	uint64_t megabits, sent, received;
};

/* One end of one of this worker's links. The far end of a link to a worker is that worker's. */
struct port_use {
	size_t link;
	bool is_far;
	struct port_load marked;
};

struct ports {
	struct port_use *uses;
	size_t count;
	size_t most; /* the largest count of any worker */
	bool unrated;
};

static int get_host_id(kvl_node *node, int server, uint64_t *id)
{
	struct kvl_host host = {.size = sizeof(host)};
	int status = kvl_get_host(node, server, &host);

	memcpy(id, host.id, sizeof(*id));
	return status;
}

static void add_use(struct ports *ports, size_t link, bool is_far, uint64_t host_id,
		    const struct kvl_link_end *end)
{
	struct port_use *use = &ports->uses[ports->count++];
	struct port_name *name = &use->marked.name;

	*use = (struct port_use){
		link, is_far, {.name.host_id = host_id, .megabits = end->megabits}};
	kvi_text_copy(name->host, sizeof(name->host), end->host);
	kvi_text_copy(name->device, sizeof(name->device), end->device);
	ports->unrated |= end->emulated || !end->megabits;
}

/* The team's rows hold each worker's host. */
static int add_link(const struct team *team, size_t link, const struct kvl_link_counters *to)
{
	struct kvl_link_end own = {.size = sizeof(own)}, lane = own;
	bool to_lane = to->role == KVL_ROLE_SERVER;
	uint64_t here = team->rows[team->rank][0], there = 0;
	int status = 0;

	if (to_lane)
		status = get_host_id(team->node, to->rank, &there);
	else if (to->lane == KVL_NO_LANE && to->rank < team->workers)
		there = team->rows[to->rank][0];
	else
		return 0; /* a link of this worker's own server, which the other end counts */
	if (status || there == here)
		return status;

	status = kvl_link_ends(team->node, link, &own, to_lane ? &lane : NULL);
	if (!status)
		add_use(team->ports, link, false, here, &own);
	if (!status && to_lane)
		add_use(team->ports, link, true, there, &lane);
	return status;
}

int ports_open(struct team *team)
{
	struct kvl_link_counters to = {.size = sizeof(to)};
	uint64_t host[TEAM_VALUES] = {0};
	size_t links = 1; /* every job has a lane */

	while (!kvl_counters(team->node, links, &to))
		links++;
	ports_close(team);

	struct ports *ports = team->ports = calloc(1, sizeof(*ports));
	if (ports)
		ports->uses = calloc(2 * links, sizeof(*ports->uses));
	if (!ports || !ports->uses)
		return kvi_fail_memory("the ports");

	int status = get_host_id(team->node, KVL_THIS_NODE, &host[0]);
	if (!status)
		status = team_max(team, host);
	for (size_t link = 0; link < links && !status; link++) {
		status = kvl_counters(team->node, link, &to);
		if (!status)
			status = add_link(team, link, &to);
	}

	uint64_t all[TEAM_VALUES] = {ports->count, ports->unrated};
	if (!status)
		status = team_max(team, all);
	ports->most = all[1] ? 0 : all[0];
	ports->count = min_u64(ports->count, ports->most);
	return status;
}

void ports_close(struct team *team)
{
	if (team->ports)
		free(team->ports->uses);
	free(team->ports);
	team->ports = NULL;
}

static int read_load(const struct team *team, const struct port_use *use, struct port_load *load)
{
	struct kvl_link_counters link = {.size = sizeof(link)};
	int status = kvl_counters(team->node, use->link, &link);

	load->sent = use->is_far ? link.bytes_received : link.bytes_sent;
	load->received = use->is_far ? link.bytes_sent : link.bytes_received;
	return status;
}

int ports_mark(const struct team *team)
{
	int status = 0;

	for (size_t i = 0; i < team->ports->count && !status; i++)
		status = read_load(team, &team->ports->uses[i], &team->ports->uses[i].marked);
	return status;
}

static int compare_names(const void *left, const void *right)
{
	return memcmp(left, right, sizeof(struct port_name));
}

static void choose_busiest(struct port_load *loads, size_t count, uint64_t nanoseconds,
			   struct busiest_port *busiest)
{
	uint64_t sent = 0, received = 0;

	qsort(loads, count, sizeof(*loads), compare_names);
	for (struct port_load *load = loads; load < loads + count; load++) {
		struct port_name *name = &load->name;

		sent += load->sent;
		received += load->received;
		if (load + 1 < loads + count && !compare_names(load, load + 1))
			continue;

		double rate = bytes_per_second(max_u64(sent, received), nanoseconds);
		double share = share_of_line(rate, load->megabits);

		if (share > busiest->share) {
			kvi_text_sanitize(name->host, sizeof(name->host));
			kvi_text_sanitize(name->device, sizeof(name->device));
			*busiest = (struct busiest_port){
				phrase_of("%s %s", name->host, name->device), share};
		}
		sent = received = 0;
	}
}

int ports_find_busiest(struct team *team, uint64_t nanoseconds, struct busiest_port *busiest)
{
	const struct ports *ports = team->ports;
	size_t count = ports->most * (team->rank == 0 ? team->workers : 1);
	int status = 0;

	*busiest = (struct busiest_port){0};
	if (!count)
		return 0;

	struct port_load *loads = calloc(count, sizeof(*loads));
	if (!loads)
		return kvi_fail_memory("the ports");
	for (size_t i = 0; i < ports->count && !status; i++) {
		const struct port_use *use = &ports->uses[i];

		loads[i] = use->marked;
		status = read_load(team, use, &loads[i]);
		loads[i].sent -= use->marked.sent;
		loads[i].received -= use->marked.received;
	}
	if (!status)
		status = team_gather(team, loads, ports->most * sizeof(*loads));
	if (!status && team->rank == 0)
		choose_busiest(loads, count, nanoseconds, busiest);
	free(loads);
	return status;
}
