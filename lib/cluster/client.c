/* The scheduler's dealings with one node: letting it in, taking its messages, and losing it. */
#include <stdio.h>

#include "cluster/job.h"

/* So that one node that never pauses holds up neither the others nor the heartbeats. */
enum { MESSAGES_PER_TURN = 64 };

struct phrase kvi_client_name(const struct client *client)
{
	struct phrase name =
		kvi_node_name(client->join.role, client_rank(client), &client->join.identity);

	if (client->job->options.store && client->join.role == KVL_ROLE_WORKER)
		return kvi_process_name(client->join.hosts_scheduler ? "the store" : "a client",
					&client->join.identity);
	if (client->join.role == KVL_ROLE_WORKER && client->server >= 0)
		kvi_text_append(name.text, sizeof(name.text), ", which runs server %d,",
				client->server);
	return name;
}

static void watch_backlog(struct scheduler *job, struct client *client)
{
	if (client->awaits_writable == channel_backlogged(&client->channel))
		return;
	client->awaits_writable = !client->awaits_writable;
	kvi_reactor_rewatch(&job->reactor, client->channel.fd,
			    EPOLLIN | (client->awaits_writable ? EPOLLOUT : 0), &client->poller);
}

void kvi_client_send(struct scheduler *job, struct client *client,
		     const struct control_message *message)
{
	kvi_channel_send(&client->channel, message);
	watch_backlog(job, client);
}

void kvi_client_hang_up(struct scheduler *job, struct client *client)
{
	if (client->channel.fd >= 0)
		kvi_reactor_unwatch(&job->reactor, client->channel.fd, &client->poller);
	kvi_channel_close(&client->channel);
	client->awaits_writable = false;
}

void kvi_client_free(struct scheduler *job, struct client *client)
{
	kvi_client_hang_up(job, client);
	list_remove(&client->node);
	free(client->lanes);
	free(client->deferred);
	free(client);
}

void kvi_job_worker_gone(struct scheduler *job, struct client *worker)
{
	worker->left = true;
	kvi_cuts_forget(job, worker);
	kvi_relay_announce(job, (unsigned)worker->worker, 0);
	kvi_contact_announce(job, (unsigned)worker->worker, 0);
	if (kvi_elastic_can_spare(job, worker))
		kvi_elastic_order(job, worker, RANK_CLEAR);
	else
		kvi_directory_forget(job, worker);
	kvi_deadlock_note_change(job, worker);
	kvi_barriers_recount(job);
	if (!--job->workers_present)
		kvi_job_succeed(job);
}

static bool leave(struct scheduler *job, struct client *client)
{
	const struct control_message notice = {.type = CONTROL_LEAVE,
					       .item.id = (uint32_t)client->worker};

	if (client->barrier.roles || client->apart.roles || !list_empty(&client->declare_node))
		return false;
	if (!client->join.observer)
		kvi_job_report_worker(job, client, VERDICT_CLOSED);
	/* Lanes take the notice on trust, so of a store's client they get only RANK_CLEAR. */
	for (unsigned rank = 0; !client_visits_store(job, client) && rank < job->server_count;
	     rank++)
		kvi_client_send(job, job->servers[rank], &notice);
	if (client->server < 0)
		kvi_client_send(job, client, &notice);
	kvi_job_worker_gone(job, client);
	return true;
}

/* A worker hangs up its links only after its leaving was confirmed, so that is never mistaken. */
static bool suspect(struct scheduler *job, struct client *accuser,
		    const struct control_message *message)
{
	bool is_worker = message->suspect.role == KVL_ROLE_WORKER;
	bool is_by_peer = is_worker && message->suspect.incarnation;
	char reason[REASON_MAX];

	if (message->suspect.rank >= (is_worker ? job->max_workers : job->server_count))
		return false;

	struct client *accused = (is_worker ? job->workers : job->servers)[message->suspect.rank];
	struct client *worker = is_worker ? accused : accuser;

	if (is_by_peer && (accuser->worker < 0 || accuser == accused))
		return false;
	if (!worker || worker->left)
		return true;
	/* Unlike a lane, a worker may report a link after another has taken the rank. */
	if (is_by_peer && (accuser->left || client_is_arriving(accused) ||
			   message->suspect.incarnation != job->incarnations[accused->worker]))
		return true;

	struct phrase witness = kvi_client_name(accuser);
	char *last = witness.text + strlen(witness.text) - 1;

	if (*last == ',') /* as in "..., which runs server 0," */
		*last = '\0';
	snprintf(reason, sizeof(reason), "%s can't be reached by %s: %s",
		 kvi_client_name(accused).text, witness.text, message->text);
	if (is_by_peer &&
	    (kvi_elastic_can_spare(job, accused) || kvi_elastic_can_spare(job, accuser))) {
		kvi_cuts_add(job, accuser, accused, reason);
	} else if (!client_is_arriving(worker) && kvi_elastic_can_spare(job, worker)) {
		kvi_elastic_suspect(job, worker, reason);
	} else if (client_visits_store(job, worker)) {
		kvi_elastic_drop(job, worker, -ECONNRESET, "%s", reason);
	} else if (!job->suspicion.status) {
		kvi_failure_set(&job->suspicion, -ECONNRESET, "%s", reason);
		job->suspicion_due = job->now + SUSPICION_TIME;
	}
	return true;
}

/* An observer is in no round, so its abort is no worse for the others than its death. */
static void take_abort(struct scheduler *job, struct client *client, const char *what)
{
	const struct phrase name = kvi_client_name(client);

	if (client->worker < 0 || !client->join.observer || !job->options.max_workers)
		kvi_job_blame(job, client, -ECONNRESET, "%s %s", name.text, what);
	else if (client_is_present(client))
		kvi_elastic_drop(job, client, -ECONNRESET, "%s %s", name.text, what);
}

/* What a worker's own threads send, which may come after its leaving. */
static bool handle_news(struct scheduler *job, struct client *client,
			const struct control_message *message)
{
	if (message->type == CONTROL_REVOKE)
		return kvi_directory_let_go(job, client, message->revoke.key);
	if (message->type == CONTROL_LEASE)
		return kvi_observer_lease(job, client, message->item.id);
	if (message->type == CONTROL_CONTACT)
		return kvi_contact_forward(job, client, message);
	if (message->type == CONTROL_STUCK)
		kvi_deadlock_take_report(job, client, message);
	else
		kvi_deadlock_take_echo(job, message->item);
	return true;
}

static bool handle(struct scheduler *job, struct client *client,
		   const struct control_message *message)
{
	bool running = job->phase == PHASE_RUNNING;
	bool works = running && client->worker >= 0 && !client->left;
	bool serves = running && client->server >= 0;

	if (client_is_arriving(client))
		return kvi_elastic_handle(job, client, message);
	if (client_visits_store(job, client) && !kvi_job_store_takes(message))
		return false;
	switch (message->type) {
	case CONTROL_HEARTBEAT:
		return true;
	case CONTROL_LANE:
		return kvi_assembly_lane(job, client, &message->lane);
	case CONTROL_READY:
		return kvi_assembly_ready(job, client);
	case CONTROL_GIVE_UP: /* which may have crossed with our GO */
		if (!running)
			job->deadline = job->now;
		return true;
	case CONTROL_BARRIER:
		return running && kvi_barrier_enter(job, client, message);
	case CONTROL_RELAY:
		return running && kvi_relay_forward(job, client, message);
	case CONTROL_DECLARE:
	case CONTROL_DROP_KEY:
		return works && kvi_directory_call(job, client, message);
	case CONTROL_REVOKE:
	case CONTROL_LEASE:
	case CONTROL_CONTACT:
	case CONTROL_STUCK:
	case CONTROL_ECHO:
		return works ? handle_news(job, client, message) : client->left;
	case CONTROL_FINDINGS:
		return serves && kvi_deadlock_take_findings(job, message);
	case CONTROL_CREATED:
		return serves && kvi_directory_created(job, client, message);
	case CONTROL_UNDECLARE:
		return works && kvi_directory_undeclare(job, client, &message->item);
	case CONTROL_RANK:
		return serves && kvi_elastic_answered(job, &message->rank);
	case CONTROL_STORE:
		return serves && kvi_job_store_order(job, client, message->item.id);
	case CONTROL_ORPHAN:
		for (unsigned rank = 0; serves && rank < job->server_count; rank++)
			kvi_client_send(job, job->servers[rank], message);
		return serves;
	case CONTROL_STALL:
		return serves && kvi_barrier_explain_stall(job, message);
	case CONTROL_SUSPECT:
		return job->phase != PHASE_JOINING && suspect(job, client, message);
	case CONTROL_REPORT_LINK:
	case CONTROL_REPORT_WAIT:
	case CONTROL_REPORT_END:
		return running && kvi_inspection_forward(job, client, message);
	case CONTROL_LEAVE:
		return works && leave(job, client);
	case CONTROL_FAIL:
		take_abort(job, client, message->text);
		return true;
	default:
		return false;
	}
}

static void lose(struct scheduler *job, struct client *client, int status)
{
	struct phrase name = kvi_client_name(client);
	bool is_dispensable = client_is_arriving(client) || client_visits_store(job, client);

	if (job->phase == PHASE_JOINING && !client_is_arriving(client)) { /* its place is free */
		kvi_job_log(job, LOG_WARN, "%s went away before the start", name.text);
		job->awaited += 1U + client->join.also_server;
		kvi_client_free(job, client);
		return;
	}
	if (status == -EPROTO && is_dispensable && !client->left && job->phase != PHASE_ENDED) {
		kvi_elastic_drop(job, client, status, "%s broke the protocol: %s", name.text,
				 kvl_error()); /* which tells it why, before it hangs up */
		return;
	}
	kvi_client_hang_up(job, client);
	kvi_job_read_clock(job); /* we may have been stopped in the middle of this turn */
	if (status == -EPROTO && !is_dispensable)
		kvi_job_blame(job, client, status, "%s broke the protocol: %s", name.text,
			      kvl_error());
	else if (client_is_present(client) && job->now < job->suspension.explains_until &&
		 !kvi_elastic_survives(job, client))
		kvi_job_blame(job, NULL, -ETIMEDOUT, "%s " SUSPENSION_TEXT,
			      kvi_job_scheduler_name(job).text, in_seconds(job->peer_timeout));
	else if (client_is_present(client) && job->phase != PHASE_ENDED)
		kvi_elastic_drop(job, client, -ECONNRESET, "%s died%s", name.text,
				 job->options.store && !is_dispensable
					 ? ""
					 : ", or exited without calling kvl_close");
	else if (job->options.max_workers)
		job->next_sweep = job->now;
}

static void serve(struct fd_poller *poller, uint32_t events)
{
	struct client *client = container_of(poller, struct client, poller);
	struct scheduler *job = client->job;
	struct control_message message;
	unsigned taken = 0;
	int status = 0;

	(void)events;
	kvi_channel_flush(&client->channel);
	watch_backlog(job, client);
	/* It may be dropped meanwhile. */
	while (client->channel.fd >= 0 &&
	       (status = kvi_channel_receive(&client->channel, &message)) > 0) {
		client->heard = job->now;
		if (job->phase != PHASE_ENDED && !handle(job, client, &message)) {
			status = kvi_fail(-EPROTO, "a message of type %u is out of place",
					  message.type);
			break;
		}
		if (++taken >= MESSAGES_PER_TURN && !channel_has_input(&client->channel))
			break; /* the reactor brings us back for the rest */
	}
	if (status < 0)
		lose(job, client, status);
}

/* Takes no memory, and keeps this thread's error. A new socket always has room. */
static void send_refusal(const struct scheduler *job, int fd, int status)
{
	struct control_message refusal = {.type = CONTROL_FAIL, .status = status};
	char encoded[CONTROL_MAX_BYTES];

	snprintf(refusal.text, sizeof(refusal.text), "the %s refused this node: %s",
		 job->options.store ? "store" : "scheduler", kvl_error());
	send(fd, encoded, kvi_control_encode(&refusal, encoded), MSG_NOSIGNAL);
}

void kvi_client_admit(void *owner, int fd, const struct address *from, const void *greeting)
{
	struct scheduler *job = owner;

	if (((const struct control_join *)greeting)->role == ROLE_INSPECTOR) {
		kvi_inspection_admit(job, fd);
		return;
	}

	struct client *client = calloc(1, sizeof(*client));

	if (!client) {
		send_refusal(job, fd, kvi_fail_memory("a node"));
		kvi_socket_close(fd);
		return;
	}
	client->job = job;
	client->poller.ready = serve;
	kvi_channel_init(&client->channel, fd);
	list_init(&client->node);
	list_init(&client->declare_node);
	client->worker = client->server = client->place = -1;
	memcpy(&client->join, greeting, sizeof(client->join));

	int status = kvi_control_check_join(&client->join);

	if (client_visits_store(job, client)) /* it can't ask never to be timed out */
		client->join.peer_timeout = job->options.peer_timeout;
	if (!status)
		status = kvi_ranks_check(job, client);
	if (!status)
		status = kvi_reactor_watch(&job->reactor, fd, EPOLLIN, &client->poller);
	if (!status && kvi_elastic_is_late(job, &client->join)) {
		kvi_elastic_joined(job, client);
		return;
	}
	if (!status) {
		list_append(&job->clients, &client->node);
		kvi_assembly_joined(job, client);
		return;
	}

	send_refusal(job, fd, status);
	kvi_job_log(job, status == -EALREADY ? LOG_DEBUG : LOG_WARN,
		    "refused pid %u of host %s, at %s: %s", client->join.identity.pid,
		    client->join.identity.host, kvi_address_host(from).text, kvl_error());
	kvi_client_free(job, client);
}
