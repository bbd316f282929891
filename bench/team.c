#include "team.h"

int team_max(struct team *team, uint64_t values[TEAM_VALUES])
{
	size_t bytes = team->workers * sizeof(*team->rows);

	/* With every other row zero, the sum gathers the rows. */
	memset(team->rows, 0, bytes);
	memcpy(team->rows[team->rank], values, sizeof(*team->rows));
	int status = kvl_pushpull(team->key, team->rows, team->rows, bytes, NULL);
	if (status)
		return status;
	for (int rank = 0; rank < team->workers; rank++)
		for (int i = 0; i < TEAM_VALUES; i++)
			values[i] = max_u64(values[i], team->rows[rank][i]);
	return 0;
}

int team_first(struct team *team, bool mine, int *rank)
{
	uint64_t from_end[TEAM_VALUES] = {mine ? team->workers - team->rank : 0};
	int status = team_max(team, from_end);

	*rank = from_end[0] ? team->workers - (int)min_u64(from_end[0], team->workers) : -1;
	return status;
}

int team_all(struct team *team, bool *value)
{
	int dissenter;
	int status = team_first(team, !*value, &dissenter);

	*value = dissenter < 0;
	return status;
}

int team_gather(struct team *team, void *data, size_t bytes)
{
	size_t total = team->workers * bytes;
	struct kvl_op op = KVL_OP(.kind = KVL_OP_SET, .src = data, .offset = team->rank * bytes,
				  .bytes = bytes);
	int status = kvl_declare(team->node,
				 KVL_KEY(.name = "bench/gathered", .dtype = KVL_U8, .count = total),
				 &op.key);

	if (!status)
		status = kvl_submit(team->node, &op, 1, NULL);
	if (!status)
		status = kvl_barrier(team->node);
	if (!status && team->rank == 0)
		status = kvl_pull(op.key, data, total, NULL);
	if (!status)
		status = kvl_undeclare(op.key);
	/* The next gathering may be of another size, so nobody may still hold this one's key. */
	return status ? status : kvl_barrier(team->node);
}

static bool has_emulated_link(kvl_node *node)
{
	struct kvl_link_counters counters = {.size = sizeof(counters)};
	struct kvl_link_end own = {.size = sizeof(own)};

	/* The links of this worker's own server can't be described, and leave `own` as it is. */
	for (size_t link = 0; !own.emulated && !kvl_counters(node, link, &counters); link++)
		kvl_link_ends(node, link, &own, NULL);
	return own.emulated;
}

int team_find_transports(struct team *team, kvl_group *group)
{
	enum { EMULATED = TRANSPORT_AUTO }; /* the one place that no transport takes */
	uint64_t used[TEAM_VALUES] = {0};

	_Static_assert((int)TRANSPORT_TCP < TEAM_VALUES, "a value for each transport");
	for (int peer = 0; peer < (group ? team->workers : team->servers); peer++) {
		if (group && peer == team->rank)
			continue;

		const char *name =
			group ? kvl_group_transport(group, peer) : kvl_transport(team->node, peer);
		if (!name)
			return group ? kvi_fail(-ENOTCONN, "no link to worker %d", peer) : -EINVAL;
		for (int transport = TRANSPORT_RDMA; transport <= TRANSPORT_TCP; transport++)
			used[transport] |= !strcmp(name, kvi_transport_name(transport));
	}
	used[EMULATED] = used[TRANSPORT_RDMA] && has_emulated_link(team->node);

	int status = team_max(team, used);
	*team->transport = '\0';
	for (int transport = TRANSPORT_RDMA; transport <= TRANSPORT_TCP; transport++)
		if (used[transport])
			kvi_text_append(team->transport, sizeof(team->transport), "%s%s",
					*team->transport ? "+" : "", kvi_transport_name(transport));
	team->emulated = used[EMULATED];
	return status;
}

int team_join(struct team *team, kvl_node *node)
{
	*team = (struct team){
		.node = node,
		.rank = kvl_rank(node),
		.workers = kvl_num_workers(node),
		.servers = kvl_num_servers(node),
	};
	if (team->rank >= team->workers)
		return kvi_fail(-EINVAL, "an observer can't take part in a benchmark");
	team->rows = calloc(team->workers, sizeof(*team->rows));
	if (!team->rows)
		return kvi_fail_memory("the workers' results");
	int status = kvl_declare(node,
				 KVL_KEY(.name = "bench/team", .dtype = KVL_I64,
					 .count = (uint64_t)team->workers * TEAM_VALUES),
				 &team->key);
	return status ? status : team_find_transports(team, NULL);
}

void team_leave(struct team *team)
{
	free(team->rows);
}

void team_print_heading(const struct team *team, const char *what, const char *details)
{
	printf("%s over %s: %d worker%s, %d server%s, %s\n", what, team->transport, team->workers,
	       plural(team->workers), team->servers, plural(team->servers), details);
	if (team->emulated)
		puts("The RDMA device is emulated (Soft-RoCE): these figures predict no real "
		     "card.");
}
