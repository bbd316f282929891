/* Who may join, under which rank, and who is still missing. */
#include <stdio.h>

#include "cluster/job.h"

static unsigned declared(const struct scheduler *job, uint32_t role)
{
	if (role == KVL_ROLE_SCHEDULER)
		return job->options.role == role;
	return (unsigned)(role == KVL_ROLE_WORKER ? job->options.workers : job->options.servers);
}

static bool plays(const struct client *client, uint32_t role)
{
	return client->join.role == role || (role == KVL_ROLE_SERVER && client->join.also_server);
}

static bool is_full(const struct scheduler *job, uint32_t role)
{
	unsigned joined = 0;

	list_for_each(struct client, client, &job->clients, node)
		joined += plays(client, role);
	return joined == declared(job, role);
}

/* The node that runs the scheduler is rank 0. */
static int bound_rank(const struct client *client)
{
	return client->join.hosts_scheduler ? 0 : client->join.rank;
}

int kvi_ranks_check(struct scheduler *job, const struct client *client)
{
	const struct control_join *join = &client->join;
	const char *role = kvi_role_name(join->role);

	if (join->hosts_scheduler &&
	    memcmp(&join->identity, &job->identity, sizeof(job->identity)) != 0)
		return kvi_fail(-EINVAL, "the job has its scheduler already");
	/* A launcher's ranks may run one job after another, all at one address. */
	if (job->options.origin && !job->options.servers && job->phase != PHASE_JOINING &&
	    !job->failure.status && !job->options.max_workers)
		return kvi_fail(-EALREADY, "an earlier job is still running there");
	if (job->failure.status)
		return kvi_fail(job->failure.status, "the job has failed: %s",
				job->failure.message);

	int status = kvi_job_store_check(job, client);

	if (status)
		return status;
	if (!job->options.store && (join->workers != declared(job, KVL_ROLE_WORKER) ||
				    join->servers != declared(job, KVL_ROLE_SERVER)))
		return kvi_fail(
			-EINVAL,
			"it has workers=%u and servers=%u, but the scheduler has workers=%d "
			"and servers=%d",
			join->workers, join->servers, job->options.workers, job->options.servers);
	if (kvi_elastic_is_late(job, join))
		return kvi_elastic_check(job, client);
	if (bound_rank(client) >= (int)declared(job, join->role))
		return kvi_fail(-EINVAL, "there is no %s %d", role, bound_rank(client));
	list_for_each(struct client, other, &job->clients, node) {
		if (other->join.role != join->role)
			continue;
		if (bound_rank(client) >= 0 && bound_rank(client) == bound_rank(other))
			return kvi_fail(-EINVAL, "rank %d is taken by %s", bound_rank(client),
					kvi_client_name(other).text);
	}
	for (uint32_t each = KVL_ROLE_WORKER; each <= KVL_ROLE_SCHEDULER; each++)
		if (plays(client, each) && is_full(job, each))
			return kvi_fail(-EINVAL, "the job has all of its %u %ss already",
					declared(job, each), kvi_role_name(each));
	return 0;
}

static int by_host_and_pid(const void *left, const void *right)
{
	const struct identity *a = &(*(struct client *const *)left)->join.identity;
	const struct identity *b = &(*(struct client *const *)right)->join.identity;
	int order = strverscmp(a->host, b->host);

	return order ? order : (a->pid > b->pid) - (a->pid < b->pid);
}

static int *rank_of(struct client *client)
{
	return client->join.role == KVL_ROLE_WORKER ? &client->worker : &client->server;
}

static bool give_rank(struct client **by_rank, unsigned count, struct client *client, int rank)
{
	if (*rank_of(client) >= 0 || rank < 0 || (unsigned)rank >= count || by_rank[rank])
		return false;
	by_rank[rank] = client;
	*rank_of(client) = rank;
	return true;
}

/* Bound ranks, then wishes, then the rest; by host and pid, so the order of joining is nothing. */
static void assign_ranks(struct scheduler *job, uint32_t role, struct client **by_rank,
			 struct client **queue)
{
	unsigned count = 0, rank_count = declared(job, role);

	list_for_each(struct client, client, &job->clients, node)
		if (client->join.role == role)
			queue[count++] = client;
	qsort(queue, count, sizeof(struct client *), by_host_and_pid);
	for (unsigned i = 0; i < count; i++)
		give_rank(by_rank, rank_count, queue[i], bound_rank(queue[i]));
	for (unsigned i = 0; i < count; i++)
		give_rank(by_rank, rank_count, queue[i], queue[i]->join.rank_wish);
	for (unsigned i = 0, rank = 0; i < count; i++)
		while (*rank_of(queue[i]) < 0)
			give_rank(by_rank, rank_count, queue[i], (int)rank++);
}

/* The server ranks that real servers have left, in the order of the workers' ranks. */
static void rank_workers_that_serve(struct scheduler *job)
{
	for (int rank = 0, vacant = 0; rank < job->options.workers; rank++) {
		if (!job->workers[rank]->join.also_server || job->workers[rank]->server >= 0)
			continue;
		while (job->servers[vacant])
			vacant++;
		job->workers[rank]->server = vacant;
		job->servers[vacant] = job->workers[rank];
	}
}

static bool host_has_server(const struct scheduler *job, const struct client *client)
{
	for (unsigned rank = 0; rank < job->server_count; rank++)
		if (same_host(&job->servers[rank]->join.identity, &client->join.identity))
			return true;
	return false;
}

static void appoint_joint_servers(struct scheduler *job)
{
	for (int rank = 0; rank < job->options.workers; rank++) {
		struct client *worker = job->workers[rank];

		/* An elastic job can't spare a worker that serves, and must spare an observer. */
		if (job->options.max_workers && worker->join.observer && worker != job->host)
			continue;
		if (!host_has_server(job, worker)) {
			worker->server = (int)job->server_count;
			job->servers[job->server_count++] = worker;
		}
	}
}

bool kvi_ranks_assign(struct scheduler *job)
{
	struct client **queue = calloc((size_t)job->options.workers + (size_t)job->options.servers,
				       sizeof(struct client *));

	if (!queue) {
		kvi_job_blame(job, NULL, -ENOMEM, "the scheduler is out of memory");
		return false;
	}
	assign_ranks(job, KVL_ROLE_WORKER, job->workers, queue);
	if (job->options.store) /* its first process is server 0 */
		rank_workers_that_serve(job);
	assign_ranks(job, KVL_ROLE_SERVER, job->servers, queue);
	free(queue);
	rank_workers_that_serve(job);
	job->server_count = (unsigned)job->options.servers;
	if (!job->server_count)
		appoint_joint_servers(job);
	return true;
}

/* "1 of 2 workers joined (worker 0 on gpu3), missing worker 1" */
static void describe_joiners(struct scheduler *job, uint32_t role, char *text, size_t size)
{
	unsigned expected = declared(job, role);
	unsigned joined = 0, ranked = 0;
	char who[160] = "";

	memset(job->marks, true, expected);
	list_for_each(struct client, client, &job->clients, node) {
		int rank = bound_rank(client) >= 0 ? bound_rank(client) : client->join.rank_wish;

		if (!plays(client, role))
			continue;
		if (client->join.role == role && rank >= 0 && (unsigned)rank < expected &&
		    job->marks[rank]) {
			job->marks[rank] = false;
			ranked++;
		}

		/* A store's founder is server 0 to its users. */
		uint32_t shown = job->options.store ? role : client->join.role;

		if (joined++ < 3)
			kvi_text_append(who, sizeof(who), "%s%s", who[0] ? ", " : ": ",
					kvi_node_name(shown, rank, &client->join.identity).text);
	}
	if (joined == expected)
		return;
	if (text[0])
		kvi_text_append(text, size, "; ");
	if (ranked == joined)
		kvi_text_append(text, size, "missing %s",
				kvi_ranks_text(kvi_role_name(role), job->marks, expected).text);
	else
		kvi_text_append(text, size, "missing %u %s%s", expected - joined,
				kvi_role_name(role), expected - joined == 1 ? "" : "s");
	kvi_text_append(text, size, ", with %u of %u %ss joined%s%s", joined, expected,
			kvi_role_name(role), who, joined > 3 ? " and others" : "");
}

void kvi_ranks_describe_missing(struct scheduler *job, char *text, size_t size)
{
	char hint[240] = "";

	if (job->loopback_by_name)
		snprintf(hint, sizeof(hint),
			 "; the scheduler listens on loopback only, as its host resolves "
			 "its name to %s: for other hosts to join, give the job a token",
			 job->options.scheduler.host);
	else if (job->options.origin)
		snprintf(hint, sizeof(hint), "; the counts are from %s", job->options.origin);
	describe_joiners(job, KVL_ROLE_WORKER, text, size - strlen(hint));
	describe_joiners(job, KVL_ROLE_SERVER, text, size - strlen(hint));
	kvi_text_append(text, size, "%s", hint);
}
