#include "cluster/member.h"

#include <poll.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/stall.h"
#include "cluster/absence.h"
#include "cluster/orders.h"
#include "cluster/verdict.h"

/* For the scheduler to pass an abort on, before we break links and the peers have to guess. */
#define ABORT_TIME (1 * SECOND)

void kvi_member_init(struct member *member, const struct options *options, struct logger *logger)
{
	*member = (struct member){.options = options, .logger = logger, .doorbell = -1};
	kvi_identity_own(&member->identity);
	kvi_channel_init(&member->channel, -1);
	kvi_workqueue_init(&member->orders, kvi_orders_run, member);
	member->launcher = kvi_verdict_connect(); /* now, while there are descriptors */
	pthread_mutex_init(&member->lock, NULL);
	kvi_cond_init(&member->changed);
}

void kvi_member_close(struct member *member)
{
	kvi_thread_join(&member->thread);
	kvi_workqueue_close(&member->orders);
	kvi_channel_close(&member->channel);
	if (member->launcher >= 0)
		close(member->launcher);
	if (member->doorbell >= 0)
		close(member->doorbell);
	pthread_cond_destroy(&member->changed);
	pthread_mutex_destroy(&member->lock);
	free(member->lanes);
	free(member->workers);
	free(member->servers);
}

struct spin kvi_member_spin(const struct member *member)
{
	return (struct spin){.budget = (uint64_t)member->options->spin_us * MICROSECOND,
			     .yields = member->crowded};
}

static void post_locked(struct member *member, const struct control_message *message)
{
	kvi_channel_send(&member->channel, message);
	if (channel_backlogged(&member->channel) || member->failure.status)
		eventfd_write(member->doorbell, 1);
}

void kvi_member_post(struct member *member, const struct control_message *message)
{
	pthread_mutex_lock(&member->lock);
	post_locked(member, message);
	pthread_mutex_unlock(&member->lock);
}

void kvi_member_suspect(struct member *member, enum kvl_role role, unsigned rank,
			const char *reason)
{
	struct control_message message = {.type = CONTROL_SUSPECT, .suspect = {role, rank}};

	kvi_text_copy(message.text, sizeof(message.text), reason);
	kvi_member_post(member, &message);
}

void kvi_member_abort(struct member *member, int status, const char *what)
{
	struct control_message message = {.type = CONTROL_FAIL, .status = status};

	kvi_text_copy(message.text, sizeof(message.text), what);
	pthread_mutex_lock(&member->lock);
	if (!member->failure.status && !member->finished) {
		kvi_failure_set(&member->failure, status, "%s%s (host %s, this process) %s",
				member->options->role == KVL_ROLE_SCHEDULER ? "the " : "",
				member->logger->name, member->identity.host, what);
		post_locked(member, &message);
	}
	pthread_mutex_unlock(&member->lock);
}

static int explain_no_answer(struct member *member)
{
	if (member->failure.status)
		member->failure_returned = true;
	return member->failure.status ? kvi_failure_raise(&member->failure)
				      : kvi_fail(-ECANCELED, "the job has ended");
}

int kvi_member_call(struct member *member, struct control_message *message,
		    enum control_type answer, const char *purpose)
{
	struct stall stall = stall_begin(clock_now(), member->options->stall_warning);
	bool looks = answer == CONTROL_BARRIER && member->assign.worker >= 0;
	uint64_t next_look = looks ? stall.since + STUCK_PATIENCE : NEVER;

	pthread_mutex_lock(&member->lock);
	while (member->awaited[answer] && !member->finished) /* another thread's call */
		pthread_cond_wait(&member->changed, &member->lock);
	if (member->finished) { /* taking that call's place would look like an answer to it */
		int status = explain_no_answer(member);

		pthread_mutex_unlock(&member->lock);
		return status;
	}
	member->awaited[answer] = message;
	if (!member->failure.status)
		post_locked(member, message);
	while (member->awaited[answer] == message && !member->finished) {
		uint64_t now = clock_now();

		if (now < min_u64(stall.due, next_look)) {
			kvi_cond_wait_until(&member->changed, &member->lock,
					    min_u64(stall.due, next_look));
			continue;
		}
		pthread_mutex_unlock(&member->lock); /* heartbeats need it, and stderr may block */
		if (stall_due(&stall, now))
			kvi_log(member->logger, LOG_WARN, "has waited %g s %s",
				stall_seconds(&stall, now), purpose);
		if (now >= next_look) {
			member->handler->waiting(member->owner);
			next_look = clock_now() + STUCK_PATIENCE;
		}
		pthread_mutex_lock(&member->lock);
	}

	int status = message->status;

	if (member->awaited[answer] == message) {
		member->awaited[answer] = NULL;
		status = explain_no_answer(member);
	} else if (status) {
		kvi_error_set("%s", message->text);
	}
	pthread_mutex_unlock(&member->lock);
	return status;
}

int kvi_member_failure(struct member *member)
{
	pthread_mutex_lock(&member->lock);

	int status = kvi_failure_raise(&member->failure);

	pthread_mutex_unlock(&member->lock);
	return status;
}

int kvi_member_await_end(struct member *member)
{
	pthread_mutex_lock(&member->lock);
	while (!member->finished)
		pthread_cond_wait(&member->changed, &member->lock);
	pthread_mutex_unlock(&member->lock);
	return kvi_member_failure(member);
}

static void tell_launcher(const struct member *member, struct job_verdict *verdict,
			  const char *message)
{
	verdict->version = WIRE_VERSION;
	verdict->port = member->options->scheduler.port;
	kvi_text_copy(verdict->message, sizeof(verdict->message), message);
	kvi_verdict_send(member->launcher, verdict);
}

void kvi_member_report_refused_sum(struct member *member, const char *reason)
{
	if (!atomic_exchange(&member->reported_refusal, true))
		tell_launcher(member,
			      &(struct job_verdict){.status = VERDICT_SUM_REFUSED,
						    .role = KVL_ROLE_WORKER,
						    .rank = member->assign.worker,
						    .identity = member->identity},
			      reason);
}

/* With this thread's error. A scheduler that is lost can't tell the launcher so itself. */
static int blame_scheduler(const struct member *member, int status)
{
	tell_launcher(member, &(struct job_verdict){.status = status, .role = KVL_ROLE_SCHEDULER},
		      kvl_error());
	return status;
}

int kvi_member_lost_scheduler(const struct member *member, int status)
{
	const char *name = member->assign.scheduler;

	if (status == -EPROTO)
		kvi_error_set("%s broke the protocol: %s", name, kvl_error());
	else
		kvi_error_set("%s died, or exited without calling kvl_close", name);
	return blame_scheduler(member, status);
}

/* What the thread does next: go on, or stop with 0 or an error. */
enum { GO_ON = 1 };

static int handle(struct member *member, const struct control_message *message)
{
	if (message->type == CONTROL_FAIL)
		return kvi_fail(message->status, "%s", message->text);
	if (message->type == CONTROL_END)
		return 0;
	if (message->type != CONTROL_HEARTBEAT)
		kvi_orders_take(member, message);

	/* Nothing follows a worker's own leave, unless it stays to run a server. */
	bool has_left = message->type == CONTROL_LEAVE && member->assign.server < 0 &&
			(int)message->item.id == member->assign.worker;

	return has_left ? 0 : GO_ON;
}

struct timers {
	uint64_t heard, next_heartbeat, abort_due;
	struct absence absence;
};

/* A farewell to a stopped node is lost if it had to queue behind other messages. */
static int explain_hang_up(const struct member *member, struct timers *timers, int status)
{
	const struct control_assign *assign = &member->assign;
	uint64_t now = clock_now();

	absence_note(&timers->absence, now, timers->next_heartbeat, assign->heartbeat,
		     assign->peer_timeout);
	if (status == -EPROTO || now >= timers->absence.explains_until)
		return kvi_member_lost_scheduler(member, status);
	return kvi_fail(-ETIMEDOUT, "%s%s (host %s, this process) " ABSENCE_TEXT,
			member->options->role == KVL_ROLE_SCHEDULER ? "the " : "",
			member->logger->name, member->identity.host,
			in_seconds(assign->peer_timeout));
}

static int take_messages(struct member *member, struct timers *timers)
{
	struct control_message message;
	int next = GO_ON;
	int status;

	while (next == GO_ON && (status = kvi_channel_receive(&member->channel, &message))) {
		next = status < 0 ? explain_hang_up(member, timers, status)
				  : handle(member, &message);
		timers->heard = clock_now();
		if (timers->heard >= timers->next_heartbeat)
			break;
	}
	return next;
}

static int keep_time(struct member *member, struct timers *timers)
{
	const struct control_assign *assign = &member->assign;
	uint64_t now = clock_now();

	absence_note(&timers->absence, now, timers->next_heartbeat, assign->heartbeat,
		     assign->peer_timeout);
	if (now >= timers->next_heartbeat) {
		/* If we were stopped ourselves, the scheduler's silence proves nothing. */
		if (now - timers->next_heartbeat > assign->heartbeat)
			timers->heard = now;
		timers->next_heartbeat = now + assign->heartbeat;
		kvi_member_post(member, &(struct control_message){.type = CONTROL_HEARTBEAT});
	}
	if (now >= timers->abort_due)
		return kvi_member_failure(member);
	if (now < deadline_after(timers->heard, assign->peer_timeout))
		return GO_ON;
	kvi_error_set("%s has been silent for %g s (peer_timeout): it is stopped, or its host or "
		      "the network is down",
		      assign->scheduler, in_seconds(assign->peer_timeout));
	return blame_scheduler(member, -ETIMEDOUT);
}

static void await_news(struct member *member, struct timers *timers)
{
	struct pollfd watched[] = {{member->channel.fd, POLLIN, 0}, {member->doorbell, POLLIN, 0}};
	uint64_t silence = deadline_after(timers->heard, member->assign.peer_timeout);
	eventfd_t rings;

	pthread_mutex_lock(&member->lock);
	kvi_channel_flush(&member->channel);
	if (channel_backlogged(&member->channel))
		watched[0].events |= POLLOUT;
	if (member->failure.status && timers->abort_due == NEVER)
		timers->abort_due = clock_now() + ABORT_TIME;
	pthread_mutex_unlock(&member->lock);

	if (!channel_has_input(&member->channel))
		poll(watched, ARRAY_SIZE(watched),
		     milliseconds_until(
			     min_u64(silence, min_u64(timers->next_heartbeat, timers->abort_due))));
	if (watched[1].revents)
		eventfd_read(member->doorbell, &rings);
}

static void *member_main(void *argument)
{
	struct member *member = argument;
	uint64_t now = clock_now();
	struct timers timers = {now, deadline_after(now, member->assign.heartbeat), NEVER, {0}};
	int next = GO_ON;

	while (next == GO_ON) {
		await_news(member, &timers);
		next = take_messages(member, &timers);
		if (next == GO_ON)
			next = keep_time(member, &timers);
	}

	pthread_mutex_lock(&member->lock);
	if (next)
		kvi_failure_set(&member->failure, next, "%s", kvl_error());
	shutdown(member->channel.fd, SHUT_WR); /* the scheduler waits for that */
	pthread_mutex_unlock(&member->lock);
	kvi_workqueue_finish(&member->orders);

	pthread_mutex_lock(&member->lock);

	const struct failure failure = member->failure;

	pthread_mutex_unlock(&member->lock);
	member->handler->ended(member->owner, &failure);

	pthread_mutex_lock(&member->lock);
	member->finished = true;
	pthread_cond_broadcast(&member->changed);
	pthread_mutex_unlock(&member->lock);
	return NULL;
}

int kvi_member_run(struct member *member)
{
	int status = kvi_workqueue_start(&member->orders, "kvl-service");

	return status ? status
		      : kvi_thread_start(&member->thread, "kvl-control", member_main, member);
}
