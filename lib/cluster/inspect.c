/*
 * The scheduler's side of `kvlane status`. A connection is one query: the inspector gets what the
 * scheduler knows, and then the nodes' reports as they come. It decides how long to wait for them,
 * so nothing in the job ever waits for an inspector, or for a node's answer to one.
 */
#include <sodium.h>

#include "cluster/inspection.h"
#include "cluster/job.h"

/* More than this at once, and the oldest makes way. */
enum { MAX_INSPECTORS = 8 };

struct inspector {
	struct list node;
	struct scheduler *job;
	struct channel channel;
	struct fd_poller poller;
	uint32_t query;
};

static void dismiss(struct inspector *inspector)
{
	struct scheduler *job = inspector->job;

	kvi_reactor_unwatch(&job->reactor, inspector->channel.fd, &inspector->poller);
	kvi_channel_close(&inspector->channel);
	list_remove(&inspector->node);
	job->inspection.count--;
	free(inspector);
}

static void inspector_ready(struct fd_poller *poller, uint32_t events)
{
	struct inspector *inspector = container_of(poller, struct inspector, poller);

	if (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR))
		dismiss(inspector);
	else
		kvi_channel_flush(&inspector->channel);
}

static void describe_nodes(const struct scheduler *job, struct channel *out)
{
	list_for_each(struct client, client, &job->clients, node) {
		bool ranked = job->phase != PHASE_JOINING;
		struct control_message message = {
			.type = CONTROL_NODE,
			.node = {.identity = client->join.identity,
				 .role = client->join.role,
				 .worker = client->worker,
				 .server = client->server,
				 .observer = client->join.observer,
				 .hosts_scheduler = client == job->host,
				 .left = client->left,
				 .in_barrier = client->barrier.roles != 0},
		};

		if (job->options.store && client->left)
			continue;
		if (job->options.store && client == job->host) /* its worker is nothing to users */
			message.node = (struct control_node){.identity = client->join.identity,
							     .role = KVL_ROLE_SERVER,
							     .worker = -1,
							     .hosts_scheduler = true};
		else if (!ranked && client->join.role == KVL_ROLE_WORKER)
			message.node.worker = client->join.rank;
		if (!ranked && client->join.role == KVL_ROLE_SERVER)
			message.node.server = client->join.rank;
		kvi_channel_send(out, &message);
		for (unsigned i = 0; i < client->lane_count; i++)
			kvi_channel_send(out, &(struct control_message){.type = CONTROL_LANE,
									.lane = client->lanes[i]});
	}
}

static void describe_waits(struct scheduler *job, struct inspector *inspector)
{
	const struct reporter self = {inspector->query, KVL_ROLE_SCHEDULER, 0, 0};
	struct control_message message = {.type = CONTROL_REPORT_WAIT, .report.from = self};

	if (job->phase < PHASE_RUNNING) {
		message.report.wait =
			(struct report_wait){WAIT_START, -1, job->now - job->start_stall.since, ""};
		kvi_assembly_describe_wait(job, message.text, sizeof(message.text));
		kvi_channel_send(&inspector->channel, &message);
	}
	for (uint32_t roles = KVL_WORKERS; roles <= ALL_ROLES; roles += KVL_WORKERS)
		if (kvi_barrier_describe(job, roles, &message.report.wait, message.text))
			kvi_channel_send(&inspector->channel, &message);
	kvi_channel_send(&inspector->channel, &(struct control_message){.type = CONTROL_REPORT_END,
									.report.from = self});
}

static void answer(struct scheduler *job, struct inspector *inspector)
{
	const struct control_message query = {.type = CONTROL_QUERY, .item.id = inspector->query};
	struct control_message message = {
		.type = CONTROL_JOB,
		.job = {.workers = job->options.max_workers && job->workers_present
					   ? job->workers_present
					   : (uint32_t)job->options.workers,
			.servers = job->server_count ? job->server_count
						     : (uint32_t)job->options.servers,
			.port = job->options.scheduler.port,
			.running = job->phase == PHASE_RUNNING,
			.age = job->now - job->start_stall.since},
	};

	if (job->options.store) {
		message.job.workers--;
		message.job.max_clients = job->max_workers - 1;
	}
	kvi_text_copy(message.job.host, sizeof(message.job.host), job->options.scheduler.host);
	kvi_channel_send(&inspector->channel, &message);
	describe_nodes(job, &inspector->channel);
	describe_waits(job, inspector);
	list_for_each(struct client, client, &job->clients, node)
		if (message.job.running && client_is_present(client) &&
		    !channel_backlogged(&client->channel))
			kvi_client_send(job, client, &query);
}

void kvi_inspection_admit(struct scheduler *job, int fd)
{
	struct inspection *inspection = &job->inspection;
	struct inspector *inspector = job->phase == PHASE_ENDED ? NULL : malloc(sizeof(*inspector));

	/* It has nothing to say, so all we need to hear of is room to write, and its end. */
	if (!inspector || kvi_reactor_watch(&job->reactor, fd, EPOLLOUT | EPOLLRDHUP | EPOLLET,
					    &inspector->poller)) {
		kvi_socket_close(fd);
		free(inspector);
		return;
	}
	inspector->job = job;
	inspector->poller.ready = inspector_ready;
	kvi_channel_init(&inspector->channel, fd);
	inspector->query = ++inspection->queries;
	list_append(&inspection->inspectors, &inspector->node);
	if (++inspection->count > MAX_INSPECTORS)
		dismiss(list_first(&inspection->inspectors, struct inspector, node));
	answer(job, inspector);
}

bool kvi_inspection_forward(struct scheduler *job, const struct client *client,
			    const struct control_message *message)
{
	const struct reporter *from = &message->report.from;

	if (from->role == KVL_ROLE_WORKER
		    ? (int)from->rank != client->worker
		    : from->role != KVL_ROLE_SERVER || (int)from->rank != client->server ||
			      from->lane >= client->lane_count)
		return false;
	/* A lane that is slow answers only the latest query, which serves the earlier ones too. */
	list_for_each(struct inspector, inspector, &job->inspection.inspectors, node)
		if ((int32_t)(from->query - inspector->query) >= 0)
			kvi_channel_send(&inspector->channel, message);
	return true;
}

static void stop_listening(struct scheduler *job)
{
	struct inspection *inspection = &job->inspection;

	if (inspection->listener < 0)
		return;
	kvi_reactor_unwatch(&job->reactor, inspection->listener, &inspection->poller);
	kvi_socket_close(inspection->listener);
	inspection->listener = -1;
}

/* Edge-triggered, so that a caller for whom there is no descriptor waits for the next to come. */
static void listener_ready(struct fd_poller *poller, uint32_t events)
{
	struct scheduler *job = container_of(poller, struct scheduler, inspection.poller);
	struct address from;
	int fd;

	(void)events;
	while ((fd = kvi_socket_accept(job->inspection.listener, &from)) >= 0) {
		if (kvi_socket_trusted_peer(fd))
			kvi_inspection_admit(job, fd);
		else
			kvi_socket_close(fd);
	}
	if (fd != -EAGAIN)
		kvi_job_log(job, LOG_WARN, "can't answer kvlane status: %s", kvl_error());
}

void kvi_inspection_init(struct inspection *inspection)
{
	*inspection = (struct inspection){.listener = -1, .poller = {listener_ready}};
	list_init(&inspection->inspectors);
}

int kvi_inspection_open(struct scheduler *job)
{
	char name[64];

	snprintf(name, sizeof(name), INSPECTION_SOCKET_PREFIX "%u-%08x%08x", geteuid(),
		 randombytes_random(), randombytes_random());

	struct address address = inspection_address(name);
	int fd = kvi_socket_listen(&address);

	if (fd < 0)
		return fd;
	job->inspection.listener = fd;
	return kvi_reactor_watch(&job->reactor, fd, EPOLLIN | EPOLLET, &job->inspection.poller);
}

void kvi_inspection_close(struct scheduler *job)
{
	list_for_each(struct inspector, inspector, &job->inspection.inspectors, node)
		dismiss(inspector);
	stop_listening(job);
}
