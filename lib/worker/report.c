/* What a worker says of its links and its waits, to a caller or to an inspector. */
#include "link/link.h"
#include "wire/message.h"
#include "worker/modules.h"

/* The caller sends the heartbeats too, so it must not wait for a thread that was preempted. */
#define LOCK_PATIENCE (100 * MILLISECOND)

/* Where a server's lanes differ, the slowest. */
enum transport kvi_worker_transport(const struct worker *worker, unsigned server)
{
	enum transport slowest = TRANSPORT_AUTO;

	for (size_t lane = 0; lane < worker->control->lane_count; lane++) {
		const struct route *route = &worker->routes.to[lane];

		if (route->server == server)
			slowest = kvi_transport_slower(slowest, route->transport);
	}
	return slowest;
}

static struct report_link report_of(const struct worker *worker, size_t lane)
{
	const struct route *route = &worker->routes.to[lane];

	return (struct report_link){route->server, worker->control->lanes[lane].index,
				    route->transport, 0, route->counters};
}

struct report_link kvi_worker_link_report(struct worker *worker, size_t lane)
{
	worker_lock(worker);

	const struct report_link report = report_of(worker, lane);

	worker_unlock(worker);
	return report;
}

size_t kvi_worker_peer_report(struct worker *worker, size_t index, struct report_link *report)
{
	const struct mesh *mesh = &worker->collectives.mesh;
	size_t count = 0;

	worker_lock(worker);
	for (unsigned rank = 0; mesh->peers && rank < worker->control->assign.max_workers; rank++) {
		const struct peer *peer = &mesh->peers[rank];

		if (peer->transport && count++ == index)
			*report = (struct report_link){rank, KVL_NO_LANE, peer->transport, 1,
						       peer->counters};
	}
	worker_unlock(worker);
	return count;
}

bool kvi_worker_peer_info(struct worker *worker, size_t index, struct link_info *own)
{
	struct report_link report = {0};

	if (index >= kvi_worker_peer_report(worker, index, &report))
		return false;
	worker_lock(worker);
	kvi_link_get_info(worker->collectives.mesh.peers[report.rank].link,
			  worker->control->identity.host, own);
	worker_unlock(worker);
	return true;
}

static void report_peers(struct worker *worker, struct control_message *message)
{
	const struct mesh *mesh = &worker->collectives.mesh;
	struct report_link totals[TRANSPORT_COUNT] = {0};

	for (unsigned rank = 0; mesh->peers && rank < worker->control->assign.max_workers; rank++) {
		const struct peer *peer = &mesh->peers[rank];
		struct report_link *total = &totals[peer->transport];

		total->transport = peer->transport;
		total->peers++;
		total->counters.bytes_sent += peer->counters.bytes_sent;
		total->counters.bytes_received += peer->counters.bytes_received;
		total->counters.credit_stalls += peer->counters.credit_stalls;
	}
	for (size_t i = 0; i < ARRAY_SIZE(totals); i++) {
		message->report.link = totals[i];
		if (totals[i].transport)
			kvi_control_post(worker->control, message);
	}
}

struct group_report {
	struct control_client *control;
	struct control_message *message;
};

static void report_group_wait(void *context, const struct group_wait *wait)
{
	const struct group_report *report = context;
	struct control_message *message = report->message;

	message->type = CONTROL_REPORT_WAIT;
	message->report.wait =
		(struct report_wait){WAIT_GROUP, wait->missing, clock_now() - wait->since, ""};
	kvi_text_copy(message->report.wait.key, sizeof(message->report.wait.key), wait->group);
	kvi_text_copy(message->text, sizeof(message->text), wait->text);
	kvi_control_post(report->control, message);
}

void kvi_worker_report(struct worker *worker, uint32_t query)
{
	struct control_client *control = worker->control;
	struct control_message message = {
		.type = CONTROL_REPORT_LINK,
		.report.from = {query, KVL_ROLE_WORKER, (uint32_t)control->assign.worker, 0},
	};

	if (!kvi_lock_within(worker->lock, LOCK_PATIENCE))
		return;
	for (size_t lane = 0; lane < control->lane_count; lane++) {
		message.report.link = report_of(worker, lane);
		kvi_control_post(control, &message);
	}
	report_peers(worker, &message);

	struct oldest oldest;

	if (kvi_watch_find_oldest(&worker->progress.watch, &oldest)) {
		message.type = CONTROL_REPORT_WAIT;
		message.report.wait = (struct report_wait){WAIT_REQUEST, -1,
							   clock_now() - oldest.stall->since, ""};
		kvi_text_copy(message.report.wait.key, sizeof(message.report.wait.key), oldest.key);
		kvi_watch_describe(&worker->progress.watch, &oldest, message.text,
				   sizeof(message.text));
		kvi_control_post(control, &message);
	}
	if (kvi_objects_describe_oldest(&worker->objects, &message.report.wait, message.text,
					sizeof(message.text))) {
		message.type = CONTROL_REPORT_WAIT;
		kvi_control_post(control, &message);
	}
	kvi_collectives_list_waits(&worker->collectives, report_group_wait,
				   &(struct group_report){control, &message});
	message = (struct control_message){
		.type = CONTROL_REPORT_END,
		.report = {.from = message.report.from,
			   .backlog = worker->dispatcher.count + worker->objects.count +
				      worker->collectives.pending},
	};
	kvi_control_post(control, &message);
	kvi_trace_flush(worker->dispatcher.trace);
	worker_unlock(worker);
}

int kvi_key_link(const kvl_key *key, size_t stripe)
{
	if (stripe >= key->stripe_count)
		return kvi_fail(-ENOENT, "key \"%s\" has no stripe %zu", key->spec.name, stripe);
	return (int)(key->stripes[stripe].route - key->worker->routes.to);
}

static void take_link_info(void *info, const struct kvl_message *reply)
{
	if (reply->part_count == 1 && reply->parts[0].bytes == sizeof(struct link_info))
		memcpy(info, reply->parts[0].data, sizeof(struct link_info));
}

int kvi_worker_link_info(struct worker *worker, size_t lane, struct link_info *own,
			 struct link_info *far)
{
	const struct control_lane *entry = &worker->control->lanes[lane];
	const struct kvl_envelope envelope = {
		.roles = KVL_SERVERS,
		.rank = (int32_t)entry->server,
		.part_count = 1,
		.parts = &(struct kvl_part){&entry->index, sizeof(entry->index)},
		.tag = SYSTEM_LINK_INFO,
		.on_reply = take_link_info,
		.context = far,
	};

	worker_lock(worker);
	kvi_link_get_info(worker->routes.to[lane].link, worker->control->identity.host, own);
	worker_unlock(worker);
	if (!far)
		return 0;
	*far = (struct link_info){0};

	int status = kvi_messenger_send(worker->messenger, &envelope, true);

	kvi_link_info_sanitize(far);
	return status;
}
