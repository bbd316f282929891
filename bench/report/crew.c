#include "crew.h"

#include "node.h"
#include "run/reserve.h"

_Static_assert(ID_BYTES <= TEAM_VALUES * sizeof(uint64_t), "a host's id fits a row");

static int find_hosts(struct crew *crew)
{
	struct team *team = crew->team;
	uint64_t id[TEAM_VALUES] = {0};

	memcpy(id, team->node->control.identity.host_id, ID_BYTES);
	int status = team_max(team, id);

	for (int member = 0; member < team->workers && !status; member++) {
		int first = 0;

		memcpy(crew->host_ids[member], team->rows[member], ID_BYTES);
		while (memcmp(team->rows[first], team->rows[member], ID_BYTES) != 0)
			first++;
		crew->host_of[member] = first == member ? crew->hosts++ : crew->host_of[first];
	}
	return status;
}

int crew_join(struct crew *crew, struct team *team)
{
	*crew = (struct crew){team, &team->node->options,
			      .host_of = calloc(team->workers, sizeof(int)),
			      .host_ids = calloc(team->workers, ID_BYTES)};
	if (!crew->host_of || !crew->host_ids)
		return kvi_fail_memory("the workers' hosts");
	int status = kvl_declare(team->node,
				 KVL_KEY(.name = "bench/crew", .dtype = KVL_U8, .count = CREW_TEXT),
				 &crew->key);
	return status ? status : find_hosts(crew);
}

void crew_leave(struct crew *crew)
{
	free(crew->host_of);
	free(crew->host_ids);
}

int crew_share(struct crew *crew, int root, char *text)
{
	int status = kvl_broadcast(crew->key, text, CREW_TEXT, root, NULL);

	text[CREW_TEXT - 1] = '\0';
	return status;
}

int crew_first(struct crew *crew, bool mine, int *member)
{
	struct team *team = crew->team;
	uint64_t from_end[TEAM_VALUES] = {mine ? team->workers - team->rank : 0};
	int status = team_max(team, from_end);

	*member = from_end[0] ? team->workers - (int)min_u64(from_end[0], team->workers) : -1;
	return status;
}

int crew_leader_of(const struct crew *crew, int host)
{
	int member = 0;

	while (crew->host_of[member] != host)
		member++;
	return member;
}

int crew_count(const struct crew *crew, bool away)
{
	int count = 0;

	for (int member = 0; member < crew->team->workers; member++)
		count += (crew->host_of[member] != 0) == away;
	return count;
}

/* Each host has a turn before any has a second, however the launcher dealt the ranks. */
int crew_pick(const struct crew *crew, bool away, int turn)
{
	int hosts = away ? crew->hosts - 1 : 1, host = away + turn % hosts;
	int member = crew_leader_of(crew, host);

	for (int skips = turn / hosts; skips; skips -= crew->host_of[member] == host)
		member = (member + 1) % crew->team->workers;
	return member;
}

const char *crew_unmanned_host(const struct crew *crew, int *cursor)
{
	const struct team *team = crew->team;
	const struct control_peer *servers = team->node->control.servers;

	while (*cursor < team->servers) {
		int server = (*cursor)++;
		const struct identity *identity = &servers[server].identity;
		bool known = false;

		for (int member = 0; member < team->workers; member++)
			known |= !memcmp(crew->host_ids[member], identity->host_id, ID_BYTES);
		for (int earlier = 0; earlier < server; earlier++)
			known |= same_host(&servers[earlier].identity, identity);
		if (!known)
			return identity->host;
	}
	return NULL;
}

int crew_reserve_address(const struct crew *crew, char *text, size_t size)
{
	const struct port_range *ports = &crew->options->ports;
	struct phrase host = {"127.0.0.1"};
	struct address address;
	int fd = -EADDRINUSE;

	if (crew->hosts > 1) {
		int status = kvi_address_for_lanes(crew->options, &crew->team->node->control.local,
						   &address);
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
