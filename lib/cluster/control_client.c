#include "cluster/control_client.h"

#include <unistd.h>

#include "base/stall.h"
#include "cluster/orders.h"
#include "cluster/suspension.h"
#include "cluster/verdict.h"

/* For the scheduler to pass an abort on, before we break links and the peers have to guess. */
#define ABORT_TIME (1 * SECOND)

void kvi_control_init(struct control_client *control, const struct options *options,
		      struct logger *logger)
{
	*control = (struct control_client){
		.options = options, .logger = logger, .reactor.doorbell = -1};
	kvi_identity_own(&control->identity);
	kvi_channel_init(&control->channel, -1);
	kvi_workqueue_init(&control->orders, kvi_orders_run, control);
	/* Now, while there are descriptors. A store is nothing to this process's launcher. */
	control->launcher = options->store ? -1 : kvi_verdict_connect();
	pthread_mutex_init(&control->lock, NULL);
	kvi_cond_init(&control->changed);
}

void kvi_control_close(struct control_client *control)
{
	kvi_thread_join(&control->thread);
	kvi_workqueue_close(&control->orders);
	kvi_channel_close(&control->channel);
	if (control->launcher >= 0)
		close(control->launcher);
	kvi_reactor_close(&control->reactor);
	pthread_cond_destroy(&control->changed);
	pthread_mutex_destroy(&control->lock);
	free(control->lanes);
	free(control->workers);
	free(control->servers);
}

struct spin kvi_control_spin(const struct control_client *control)
{
	return (struct spin){.budget = (uint64_t)control->options->spin_us * MICROSECOND,
			     .patience = control->crowding == CROWDED_NEVER ? NEVER : 0};
}

static void post_locked(struct control_client *control, const struct control_message *message)
{
	kvi_channel_send(&control->channel, message);
	if (channel_backlogged(&control->channel) || control->failure.status)
		kvi_doorbell_ring(control->reactor.doorbell);
}

void kvi_control_post(struct control_client *control, const struct control_message *message)
{
	pthread_mutex_lock(&control->lock);
	post_locked(control, message);
	pthread_mutex_unlock(&control->lock);
}

void kvi_control_suspect(struct control_client *control, enum kvl_role role, unsigned rank,
			 const char *reason)
{
	struct control_message message = {.type = CONTROL_SUSPECT, .suspect = {role, rank, 0}};

	kvi_text_copy(message.text, sizeof(message.text), reason);
	kvi_control_post(control, &message);
}

void kvi_control_abort(struct control_client *control, int status, const char *what)
{
	struct control_message message = {.type = CONTROL_FAIL, .status = status};

	kvi_text_copy(message.text, sizeof(message.text), what);
	pthread_mutex_lock(&control->lock);
	if (!control->failure.status && !control->finished) {
		kvi_failure_set(&control->failure, status, "%s%s (host %s, this process) %s",
				control->options->role == KVL_ROLE_SCHEDULER ? "the " : "",
				control->logger->name, control->identity.host, what);
		post_locked(control, &message);
	}
	pthread_mutex_unlock(&control->lock);
}

static int explain_no_answer(struct control_client *control)
{
	return control->failure.status ? kvi_failure_raise(&control->failure)
				       : kvi_fail(-ECANCELED, "the job has ended");
}

int kvi_control_call(struct control_client *control, struct control_message *message,
		     enum control_type answer, const char *purpose)
{
	struct stall stall = stall_begin(clock_now(), control->options->stall_warning);
	bool looks = answer == CONTROL_BARRIER && control->assign.worker >= 0;
	uint64_t next_look = looks ? stall.since + STUCK_PATIENCE : NEVER;

	pthread_mutex_lock(&control->lock);
	while (control->awaited[answer] && !control->finished) /* another thread's call */
		pthread_cond_wait(&control->changed, &control->lock);
	if (control->finished) { /* taking that call's place would look like an answer to it */
		int status = explain_no_answer(control);

		pthread_mutex_unlock(&control->lock);
		return status;
	}
	control->awaited[answer] = message;
	if (!control->failure.status)
		post_locked(control, message);
	while (control->awaited[answer] == message && !control->finished) {
		uint64_t now = clock_now();

		if (now < min_u64(stall.due, next_look)) {
			kvi_cond_wait_until(&control->changed, &control->lock,
					    min_u64(stall.due, next_look));
			continue;
		}
		pthread_mutex_unlock(&control->lock); /* heartbeats need it, and stderr may block */
		if (stall_due(&stall, now))
			kvi_log(control->logger, LOG_WARN, "has waited %g s %s",
				stall_seconds(&stall, now), purpose);
		if (now >= next_look) {
			control->handler->waiting(control->owner);
			next_look = clock_now() + STUCK_PATIENCE;
		}
		pthread_mutex_lock(&control->lock);
	}

	int status = message->status;

	if (control->awaited[answer] == message) {
		control->awaited[answer] = NULL;
		status = explain_no_answer(control);
	} else if (status) {
		kvi_error_set("%s", message->text);
	}
	pthread_mutex_unlock(&control->lock);
	return status;
}

void kvi_control_note_returned(struct control_client *control, int status)
{
	pthread_mutex_lock(&control->lock);
	if (status == control->failure.status)
		control->failure_returned = true;
	pthread_mutex_unlock(&control->lock);
}

int kvi_control_failure(struct control_client *control)
{
	pthread_mutex_lock(&control->lock);

	int status = kvi_failure_raise(&control->failure);

	pthread_mutex_unlock(&control->lock);
	return status;
}

int kvi_control_await_end(struct control_client *control)
{
	pthread_mutex_lock(&control->lock);
	while (!control->finished)
		pthread_cond_wait(&control->changed, &control->lock);
	pthread_mutex_unlock(&control->lock);
	return kvi_control_failure(control);
}

static void tell_launcher(const struct control_client *control, struct job_verdict *verdict,
			  const char *message)
{
	verdict->version = WIRE_VERSION;
	verdict->port = control->options->scheduler.port;
	kvi_text_copy(verdict->message, sizeof(verdict->message), message);
	kvi_verdict_send(control->launcher, verdict);
}

void kvi_control_report_refused_sum(struct control_client *control, const char *reason)
{
	if (!atomic_exchange(&control->reported_refusal, true))
		tell_launcher(control,
			      &(struct job_verdict){.status = VERDICT_SUM_REFUSED,
						    .role = KVL_ROLE_WORKER,
						    .rank = control->assign.worker,
						    .identity = control->identity},
			      reason);
}

/* With this thread's error. A scheduler that is lost can't tell the launcher so itself. */
static int blame_scheduler(const struct control_client *control, int status)
{
	tell_launcher(control, &(struct job_verdict){.status = status, .role = KVL_ROLE_SCHEDULER},
		      kvl_error());
	return status;
}

int kvi_control_lost_scheduler(const struct control_client *control, int status)
{
	const char *name = control->assign.scheduler;

	if (status == -EPROTO)
		kvi_error_set("%s broke the protocol: %s", name, kvl_error());
	else if (control->options->store)
		kvi_error_set("%s died, or the connection to it was cut", name);
	else
		kvi_error_set("%s died, or exited without calling kvl_close", name);
	return blame_scheduler(control, status);
}

/* What the thread does next: go on, or stop with 0 or an error. */
enum { GO_ON = 1 };

static int handle(struct control_client *control, const struct control_message *message)
{
	if (message->type == CONTROL_FAIL)
		return kvi_fail(message->status, "%s", message->text);
	if (message->type == CONTROL_END)
		return 0;
	if (message->type != CONTROL_HEARTBEAT)
		kvi_orders_take(control, message);

	/* Nothing follows a worker's own leave, unless it stays to run a server. */
	bool has_left = message->type == CONTROL_LEAVE && control->assign.server < 0 &&
			(int)message->item.id == control->assign.worker;

	return has_left ? 0 : GO_ON;
}

struct heartbeat {
	uint64_t heard, next_heartbeat, abort_due;
	struct suspension suspension;
	bool awaits_writable;
};

/* A farewell to a stopped node is lost if it had to queue behind other messages. */
static int explain_hang_up(const struct control_client *control, struct heartbeat *beat, int status)
{
	const struct control_assign *assign = &control->assign;
	uint64_t now = clock_now();

	suspension_note(&beat->suspension, now, beat->next_heartbeat, assign->heartbeat,
			assign->peer_timeout);
	if (status == -EPROTO || now >= beat->suspension.explains_until)
		return kvi_control_lost_scheduler(control, status);
	return kvi_fail(-ETIMEDOUT, "%s%s (host %s, this process) " SUSPENSION_TEXT,
			control->options->role == KVL_ROLE_SCHEDULER ? "the " : "",
			control->logger->name, control->identity.host,
			in_seconds(assign->peer_timeout));
}

static int take_messages(struct control_client *control, struct heartbeat *beat)
{
	struct control_message message;
	int next = GO_ON;
	int status;

	while (next == GO_ON && (status = kvi_channel_receive(&control->channel, &message))) {
		next = status < 0 ? explain_hang_up(control, beat, status)
				  : handle(control, &message);
		beat->heard = clock_now();
		if (beat->heard >= beat->next_heartbeat)
			break;
	}
	return next;
}

static int keep_time(struct control_client *control, struct heartbeat *beat)
{
	const struct control_assign *assign = &control->assign;
	uint64_t now = clock_now();

	suspension_note(&beat->suspension, now, beat->next_heartbeat, assign->heartbeat,
			assign->peer_timeout);
	if (now >= beat->next_heartbeat) {
		/* If we were stopped ourselves, the scheduler's silence proves nothing. */
		if (now - beat->next_heartbeat > assign->heartbeat)
			beat->heard = now;
		beat->next_heartbeat = now + assign->heartbeat;
		kvi_control_post(control, &(struct control_message){.type = CONTROL_HEARTBEAT});
	}
	if (now >= beat->abort_due)
		return kvi_control_failure(control);
	if (now < deadline_after(beat->heard, assign->peer_timeout))
		return GO_ON;
	kvi_error_set("%s has been silent for %g s (peer_timeout): it is stopped, or its host or "
		      "the network is down",
		      assign->scheduler, in_seconds(assign->peer_timeout));
	return blame_scheduler(control, -ETIMEDOUT);
}

static void await_news(struct control_client *control, struct heartbeat *beat)
{
	uint64_t silence = deadline_after(beat->heard, control->assign.peer_timeout);

	pthread_mutex_lock(&control->lock);
	kvi_channel_flush(&control->channel);

	bool backlogged = channel_backlogged(&control->channel);

	if (control->failure.status && beat->abort_due == NEVER)
		beat->abort_due = clock_now() + ABORT_TIME;
	pthread_mutex_unlock(&control->lock);

	if (backlogged != beat->awaits_writable)
		kvi_reactor_rewatch(&control->reactor, control->channel.fd,
				    EPOLLIN | (backlogged ? EPOLLOUT : 0), NULL);
	beat->awaits_writable = backlogged;
	if (!channel_has_input(&control->channel))
		kvi_reactor_run(&control->reactor,
				min_u64(silence, min_u64(beat->next_heartbeat, beat->abort_due)));
}

static void *control_main(void *argument)
{
	struct control_client *control = argument;
	uint64_t now = clock_now();
	struct heartbeat beat = {.heard = now,
				 .next_heartbeat = deadline_after(now, control->assign.heartbeat),
				 .abort_due = NEVER};
	int next = GO_ON;

	while (next == GO_ON) {
		await_news(control, &beat);
		next = take_messages(control, &beat);
		if (next == GO_ON)
			next = keep_time(control, &beat);
	}

	pthread_mutex_lock(&control->lock);
	if (next)
		kvi_failure_set(&control->failure, next, "%s", kvl_error());
	shutdown(control->channel.fd, SHUT_WR); /* the scheduler waits for that */
	pthread_mutex_unlock(&control->lock);
	kvi_workqueue_finish(&control->orders);

	pthread_mutex_lock(&control->lock);

	const struct failure failure = control->failure;

	pthread_mutex_unlock(&control->lock);
	control->handler->ended(control->owner, &failure);

	pthread_mutex_lock(&control->lock);
	control->finished = true;
	pthread_cond_broadcast(&control->changed);
	pthread_mutex_unlock(&control->lock);
	return NULL;
}

int kvi_control_run(struct control_client *control)
{
	int status = kvi_reactor_watch(&control->reactor, control->channel.fd, EPOLLIN, NULL);

	if (!status)
		status = kvi_workqueue_start(&control->orders, "kvl-service");
	return status ? status
		      : kvi_thread_start(&control->thread, "kvl-control", control_main, control);
}
