#include <sodium.h>
#include <unistd.h>

#include "base/stopwatch.h"
#include "cluster/job.h"
#include "net/acceptor.h"

struct phrase kvi_job_scheduler_name(const struct scheduler *job)
{
	struct phrase name = kvi_node_name(job->options.role, 0, &job->identity);

	if (job->options.store)
		return kvi_process_name("the store", &job->identity);
	if (job->options.role != KVL_ROLE_SCHEDULER)
		kvi_text_append(name.text, sizeof(name.text), ", which runs the scheduler,");
	return name;
}

/* Whether a start_timeout is running, the job's or a latecomer's. */
static bool awaits_arrivals(const struct scheduler *job)
{
	return job->phase < PHASE_RUNNING || !list_empty(&job->latecomers);
}

static void postpone(uint64_t *deadline, uint64_t delay)
{
	if (*deadline != NEVER)
		*deadline += delay;
}

static void discount_suspension(struct scheduler *job, uint64_t suspension)
{
	if (job->phase < PHASE_RUNNING) {
		postpone(&job->deadline, suspension);
		postpone(&job->start_stall.since, suspension);
		postpone(&job->start_stall.due, suspension);
	}
	list_for_each(struct client, client, &job->latecomers, node)
		postpone(&client->deadline, suspension);
}

void kvi_job_read_clock(struct scheduler *job)
{
	uint64_t before = job->now;

	job->now = clock_now();
	if (suspension_between(before, job->now))
		discount_suspension(job, suspension_between(before, job->now));
	if (job->phase == PHASE_RUNNING)
		suspension_note(&job->suspension, job->now, job->next_heartbeat, job->heartbeat,
				job->peer_timeout);
}

void kvi_job_announce(struct scheduler *job, bool *news)
{
	pthread_mutex_lock(&job->lock);
	*news = true;
	pthread_cond_broadcast(&job->changed);
	pthread_mutex_unlock(&job->lock);
}

void kvi_job_started(struct scheduler *job)
{
	job->phase = PHASE_RUNNING;
	job->deadline = NEVER;
	job->next_heartbeat = deadline_after(job->now, job->heartbeat);
	job->next_silence = deadline_after(job->now, job->peer_timeout);
	job->workers_present = (unsigned)job->options.workers;
	list_for_each(struct client, client, &job->clients, node) {
		client->heard = job->now;
		client->relays = job->options.max_workers; /* it must know whom it addresses */
	}
	kvi_job_announce(job, &job->started);
}

/* A node that times nobody out is under a debugger. A store also waits for no client to hang up. */
static bool is_timed(const struct scheduler *job, const struct client *client)
{
	return client->join.peer_timeout &&
	       (client_is_present(client) || (job->options.store && client->channel.fd >= 0));
}

static void check_silence(struct scheduler *job)
{
	job->next_silence = NEVER;
	list_for_each(struct client, client, &job->clients, node) {
		uint64_t due = client->heard + job->peer_timeout;

		if (!is_timed(job, client))
			continue;
		if (job->now < due) {
			job->next_silence = min_u64(job->next_silence, due);
		} else if (client_is_present(client)) {
			kvi_elastic_drop(
				job, client, -ETIMEDOUT,
				"%s has been silent for %g s (peer_timeout): it is stopped, or "
				"its host or the network is down",
				kvi_client_name(client).text, in_seconds(job->peer_timeout));
		} else {
			kvi_client_hang_up(job, client);
			job->next_sweep = job->now;
		}
	}
}

static void send_heartbeats(struct scheduler *job)
{
	const struct control_message heartbeat = {.type = CONTROL_HEARTBEAT};
	/* If we were stopped ourselves, as by Ctrl-Z, the others' silence proves nothing. */
	bool overslept = job->now - job->next_heartbeat > job->heartbeat;

	list_for_each(struct client, client, &job->clients, node) {
		if (overslept)
			client->heard = job->now;
		if (!channel_backlogged(&client->channel))
			kvi_client_send(job, client, &heartbeat);
	}
	job->next_heartbeat = job->now + job->heartbeat;
}

static void tick(struct scheduler *job)
{
	if (job->phase < PHASE_RUNNING)
		kvi_assembly_tick(job);
	if (job->now >= job->suspicion_due)
		kvi_job_fail(job, job->suspicion.status, "%s", job->suspicion.message);
	if (job->phase == PHASE_RUNNING && job->now >= job->next_heartbeat)
		send_heartbeats(job);
	if (job->phase == PHASE_RUNNING && job->now >= job->next_silence)
		check_silence(job);
	job->next_arrival = job->phase == PHASE_ENDED ? NEVER : kvi_elastic_tick(job);
	if (job->phase == PHASE_RUNNING)
		job->next_barrier_report =
			min_u64(kvi_barriers_watch(job), kvi_deadlock_watch(job));
}

static uint64_t next_tick(const struct scheduler *job)
{
	uint64_t next = min_u64(job->deadline, min_u64(job->suspicion_due, job->next_arrival));

	if (job->phase == PHASE_ENDED)
		return job->deadline;
	if (awaits_arrivals(job))
		next = min_u64(next, job->now + SUSPENSION_TICK);
	if (job->phase != PHASE_RUNNING)
		return min_u64(next, job->start_stall.due);
	next = min_u64(next, job->next_barrier_report);
	return min_u64(next, min_u64(job->next_heartbeat, job->next_silence));
}

static bool is_over(const struct scheduler *job)
{
	if (job->phase != PHASE_ENDED)
		return false;
	list_for_each(struct client, client, &job->clients, node)
		if (client->channel.fd >= 0)
			return job->now >= job->deadline;
	return true;
}

static void take_abort(struct scheduler *job)
{
	char reason[REASON_MAX];

	pthread_mutex_lock(&job->lock);
	memcpy(reason, job->abort_reason, sizeof(reason));
	if (job->phase != PHASE_ENDED) /* to itself an abort is no lost connection */
		kvi_failure_set(&job->failure, -ECANCELED, "%s %s",
				kvi_job_scheduler_name(job).text, reason);
	pthread_mutex_unlock(&job->lock);
	kvi_job_blame(job, NULL, -ECONNRESET, "%s %s", kvi_job_scheduler_name(job).text, reason);
}

static void acceptor_failed(void *owner, int status)
{
	struct scheduler *job = owner;

	if (job->phase == PHASE_JOINING)
		kvi_job_blame(job, NULL, status, "%s %s", kvi_job_scheduler_name(job).text,
			      kvl_error());
	else
		kvi_job_log(job, LOG_WARN, "stops listening, so nobody can join late: %s",
			    kvl_error());
	kvi_acceptor_close(job->acceptor); /* or our own node might wait for ever to be let in */
	job->acceptor = NULL;
}

static void *scheduler_main(void *argument)
{
	struct scheduler *job = argument;

	while (!is_over(job)) {
		struct reactor_events events;

		kvi_reactor_wait(&job->reactor, next_tick(job), &events);
		kvi_job_read_clock(job);
		if (atomic_exchange(&job->abort_due, false))
			take_abort(job);
		kvi_reactor_dispatch(&job->reactor, &events);
		tick(job);
	}
	list_for_each(struct client, client, &job->clients, node)
		kvi_client_hang_up(job, client);
	list_for_each(struct client, client, &job->latecomers, node)
		kvi_client_hang_up(job, client);
	kvi_inspection_close(job);
	kvi_workqueue_finish(&job->log);
	kvi_job_announce(job, &job->finished);
	return NULL;
}

static int start(struct scheduler *job, struct options *options)
{
	size_t most = max_u64(job->max_workers, (size_t)options->servers);
	const struct acceptor_config acceptor = {.reactor = &job->reactor,
						 .secret = &job->secret,
						 .logger = &job->logger,
						 .greeting_bytes = sizeof(struct control_join),
						 .expected = job->awaited,
						 .sheds = options->store,
						 .admit = kvi_client_admit,
						 .failed = acceptor_failed,
						 .owner = job,
						 .log = kvi_job_log_text};

	job->workers = calloc(most, sizeof(struct client *));
	job->servers = calloc(most, sizeof(struct client *));
	job->marks = calloc(most, sizeof(bool));
	job->incarnations = calloc(job->max_workers, sizeof(uint32_t));
	if (!job->workers || !job->servers || !job->marks || !job->incarnations)
		return kvi_fail_memory("the scheduler");

	int status = kvi_reactor_open(&job->reactor);

	if (status)
		return kvi_fail(status, "the scheduler %s", kvl_error());
	status = kvi_acceptor_open(&acceptor, &job->acceptor);
	if (!status)
		status = kvi_inspection_open(job);
	if (!status)
		status = kvi_job_listen(job, options);
	job->options.scheduler = options->scheduler;
	if (!status)
		status = kvi_workqueue_start(&job->log, "kvl-log");
	if (!status)
		status = kvi_thread_start(&job->thread, "kvl-scheduler", scheduler_main, job);
	return status;
}

int kvi_scheduler_open(struct options *options, struct scheduler **opened)
{
	struct scheduler *job = calloc(1, sizeof(*job));

	if (!job)
		return kvi_fail_memory("the scheduler");
	if (!options->token[0] &&
	    (options->alone || options->rendezvous[0] || options->local_job[0]))
		kvi_token_invent(options->token);
	job->options = *options;
	kvi_job_log_init(job);
	job->launcher = options->store ? -1 : kvi_verdict_connect();
	job->local_socket = -1;
	job->now = clock_now();
	job->deadline = deadline_after(job->now, options->start_timeout);
	job->start_stall = stall_begin(job->now, options->stall_warning);
	job->suspicion_due = job->cuts_due = job->next_arrival = job->next_sweep = NEVER;
	job->max_workers =
		(unsigned)(options->max_workers ? options->max_workers : options->workers);
	job->checkpoint_leader = -1;
	job->deadlock.due = NEVER;
	list_init(&job->directory.leaving);
	job->awaited = job_nodes(options);
	randombytes_buf(job->directory.hash_key, sizeof(job->directory.hash_key));
	kvi_identity_own(&job->identity);
	kvi_secret_from_token(options, &job->secret);
	kvi_inspection_init(&job->inspection);
	list_init(&job->clients);
	list_init(&job->latecomers);
	pthread_mutex_init(&job->lock, NULL);
	kvi_cond_init(&job->changed);

	int status = start(job, options);

	if (status)
		kvi_scheduler_close(job);
	else
		*opened = job;
	return status;
}

static void await(struct scheduler *job, const bool *news)
{
	pthread_mutex_lock(&job->lock);
	while (!*news && !job->finished)
		pthread_cond_wait(&job->changed, &job->lock);
	pthread_mutex_unlock(&job->lock);
}

void kvi_scheduler_await_end(struct scheduler *job)
{
	if (job)
		await(job, &job->finished);
}

int kvi_scheduler_await_stop(struct scheduler *job, uint64_t deadline)
{
	pthread_mutex_lock(&job->lock);
	while (!job->stop_due && !job->finished && clock_now() < deadline)
		kvi_cond_wait_until(&job->changed, &job->lock, deadline);

	int status = job->finished ? -ESHUTDOWN : job->stop_due ? 0 : -ETIMEDOUT;

	job->stop_due = false;
	pthread_mutex_unlock(&job->lock);
	return status;
}

int kvi_scheduler_failure(struct scheduler *job)
{
	pthread_mutex_lock(&job->lock);

	int status = kvi_failure_raise(&job->failure);

	pthread_mutex_unlock(&job->lock);
	return status;
}

void kvi_scheduler_abort(struct scheduler *job, const char *what)
{
	pthread_mutex_lock(&job->lock);
	kvi_text_copy(job->abort_reason, sizeof(job->abort_reason), what);
	pthread_mutex_unlock(&job->lock);
	job->abort_due = true;
	kvi_doorbell_ring(job->reactor.doorbell);
}

void kvi_scheduler_close(struct scheduler *job)
{
	if (!job)
		return;
	if (job->thread.running && job->options.rendezvous[0]) {
		await(job, &job->started);
		unlink(job->options.rendezvous);
	}
	kvi_thread_join(&job->thread);
	list_drain(struct client, client, &job->clients, node)
		kvi_client_free(job, client);
	list_drain(struct client, client, &job->latecomers, node)
		kvi_client_free(job, client);
	kvi_workqueue_close(&job->log);
	kvi_acceptor_close(job->acceptor);
	kvi_job_close_local_socket(job);
	kvi_inspection_close(job);
	kvi_directory_destroy(&job->directory);
	kvi_observers_free_results(job);
	if (job->launcher >= 0)
		close(job->launcher);
	kvi_reactor_close(&job->reactor);
	pthread_cond_destroy(&job->changed);
	pthread_mutex_destroy(&job->lock);
	free(job->lanes);
	free(job->marks);
	free(job->incarnations);
	free(job->servers);
	free(job->workers);
	free(job);
}
