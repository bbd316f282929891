#include "cluster.h"

#include "node.h"
#include "run/reserve.h"

_Static_assert(ID_BYTES <= TEAM_VALUES * sizeof(uint64_t), "a host's id fits a row");

static int find_hosts(struct cluster *cluster)
{
	struct team *team = cluster->team;
	uint64_t id[TEAM_VALUES] = {0};

	memcpy(id, team->node->control.identity.host_id, ID_BYTES);
	int status = team_max(team, id);

	for (int member = 0; member < team->workers && !status; member++) {
		int first = 0;

		memcpy(cluster->host_ids[member], team->rows[member], ID_BYTES);
		while (memcmp(team->rows[first], team->rows[member], ID_BYTES) != 0)
			first++;
		cluster->host_of[member] =
			first == member ? cluster->hosts++ : cluster->host_of[first];
	}
	return status;
}

int cluster_join(struct cluster *cluster, struct team *team)
{
	*cluster = (struct cluster){team, &team->node->options,
				    .host_of = calloc(team->workers, sizeof(int)),
				    .host_ids = calloc(team->workers, ID_BYTES)};
	if (!cluster->host_of || !cluster->host_ids)
		return kvi_fail_memory("the workers' hosts");
	int status = kvl_declare(
		team->node,
		KVL_KEY(.name = "bench/cluster", .dtype = KVL_U8, .count = CLUSTER_TEXT),
		&cluster->key);
	return status ? status : find_hosts(cluster);
}

void cluster_leave(struct cluster *cluster)
{
	free(cluster->host_of);
	free(cluster->host_ids);
}

int cluster_share(struct cluster *cluster, int root, char *text)
{
	int status = kvl_broadcast(cluster->key, text, CLUSTER_TEXT, root, NULL);

	text[CLUSTER_TEXT - 1] = '\0';
	return status;
}

int cluster_first(struct cluster *cluster, bool mine, int *member)
{
	struct team *team = cluster->team;
	uint64_t from_end[TEAM_VALUES] = {mine ? team->workers - team->rank : 0};
	int status = team_max(team, from_end);

	*member = from_end[0] ? team->workers - (int)min_u64(from_end[0], team->workers) : -1;
	return status;
}

int cluster_leader_of(const struct cluster *cluster, int host)
{
	int member = 0;

	while (cluster->host_of[member] != host)
		member++;
	return member;
}

int cluster_count(const struct cluster *cluster, bool away)
{
	int count = 0;

	for (int member = 0; member < cluster->team->workers; member++)
		count += (cluster->host_of[member] != 0) == away;
	return count;
}

/* Each host has a turn before any has a second, however the launcher dealt the ranks. */
int cluster_pick(const struct cluster *cluster, bool away, int turn)
{
	int hosts = away ? cluster->hosts - 1 : 1, host = away + turn % hosts;
	int member = cluster_leader_of(cluster, host);

	for (int skips = turn / hosts; skips; skips -= cluster->host_of[member] == host)
		member = (member + 1) % cluster->team->workers;
	return member;
}

const char *cluster_host_without_member(const struct cluster *cluster, int *cursor)
{
	const struct team *team = cluster->team;
	const struct control_peer *servers = team->node->control.servers;

	while (*cursor < team->servers) {
		int server = (*cursor)++;
		const struct identity *identity = &servers[server].identity;
		bool known = false;

		for (int member = 0; member < team->workers; member++)
			known |= !memcmp(cluster->host_ids[member], identity->host_id, ID_BYTES);
		for (int earlier = 0; earlier < server; earlier++)
			known |= same_host(&servers[earlier].identity, identity);
		if (!known)
			return identity->host;
	}
	return NULL;
}

int cluster_reserve_address(const struct cluster *cluster, char *text, size_t size)
{
	const struct port_range *ports = &cluster->options->ports;
	struct phrase host = {"127.0.0.1"};
	struct address address;
	int fd = -EADDRINUSE;

	if (cluster->hosts > 1) {
		int status = kvi_address_for_lanes(cluster->options,
						   &cluster->team->node->control.local, &address);
		if (status)
			return status;
		host = kvi_address_host(&address);
	}
	/* From the top, since lanes take theirs from the bottom. */
	for (int port = ports->last; port >= ports->first && fd == -EADDRINUSE; port--)
		fd = reserve_address(&address, host.text, port, "", NULL);
	if (fd >= 0)
		kvi_text_copy(text, size, kvi_address_text(&address).text);
	return fd;
}
