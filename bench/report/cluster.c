#include "cluster.h"

#include "support/network.h"
#include "support/settings.h"

_Static_assert(KVL_HOST_ID_BYTES <= TEAM_VALUES * sizeof(uint64_t), "a host's id fits a row");

static int find_hosts(struct cluster *cluster)
{
	struct team *team = cluster->team;
	uint64_t id[TEAM_VALUES] = {0};

	memcpy(id, cluster->own.id, KVL_HOST_ID_BYTES);
	int status = team_max(team, id);

	for (int member = 0; member < team->workers && !status; member++) {
		int first = 0;

		memcpy(cluster->host_ids[member], team->rows[member], KVL_HOST_ID_BYTES);
		while (memcmp(team->rows[first], team->rows[member], KVL_HOST_ID_BYTES) != 0)
			first++;
		cluster->host_of[member] =
			first == member ? cluster->hosts++ : cluster->host_of[first];
	}
	return status;
}

int cluster_join(struct cluster *cluster, struct team *team)
{
	*cluster = (struct cluster){team, .own.size = sizeof(cluster->own),
				    .host_of = calloc(team->workers, sizeof(int)),
				    .host_ids = calloc(team->workers, KVL_HOST_ID_BYTES)};
	if (!cluster->host_of || !cluster->host_ids)
		return kvi_fail_memory("the workers' hosts");

	int status = load_options(&cluster->options);

	if (!status)
		status = kvl_get_host(team->node, KVL_THIS_NODE, &cluster->own);
	/* A token that one member made up could reach the others only in the clear. */
	if (!status)
		status = kvl_derive_secret(team->node, "bench/report", cluster->token);
	if (!status)
		status = kvl_declare(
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

bool cluster_server_is_alone(const struct cluster *cluster, int server, struct kvl_host *host)
{
	const struct team *team = cluster->team;
	struct kvl_host other = *host = (struct kvl_host){.size = sizeof(*host)};
	bool alone = !kvl_get_host(team->node, server, host);

	for (int member = 0; alone && member < team->workers; member++)
		alone = memcmp(cluster->host_ids[member], host->id, KVL_HOST_ID_BYTES) != 0;
	for (int earlier = 0; alone && earlier < server; earlier++)
		alone = !kvl_get_host(team->node, earlier, &other) &&
			memcmp(other.id, host->id, KVL_HOST_ID_BYTES) != 0;
	return alone;
}

int cluster_reserve_address(const struct cluster *cluster, char *text, size_t size)
{
	struct host_port address = {0};

	kvi_text_copy(address.host, HOST_MAX,
		      cluster->hosts > 1 ? cluster->own.address : "127.0.0.1");
	/* From the top, since lanes take theirs from the bottom. */
	int fd = reserve_port(&address, cluster->options.ports.last, cluster->options.ports.first);

	if (fd >= 0)
		snprintf(text, size, "%s:%u", bracketed(address.host).text, address.port);
	return fd;
}
