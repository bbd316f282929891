#include "agent.h"

#include <poll.h>
#include <sys/wait.h>

#include "child.h"
#include "core.h"
#include "descendants.h"
#include "orders.h"
#include "support/process.h"
#include "support/verdict.h"

/* Nothing wakes us when a process ends that isn't our own child. */
#define PREEMPTION_POLL_TIME (20 * MILLISECOND)
/* Less than the second after which Open MPI follows the end of our input with a TERM of its own. */
#define SIGNAL_SKEW (500 * MILLISECOND)

enum {
	READ_BYTES = 64 * KiB,
	/* With this much unsent, the processes must wait to write. */
	UNSENT_MAX = 256 * KiB,
	/* More than any pipe holds. It only ends the wait for a writer from outside the job. */
	LAST_READS = 256,
	FAREWELL_MS = 10000,
};

/* The children's outputs follow these. */
enum { POLL_SIGNALS, POLL_ORDERS, POLL_NEWS, POLL_INPUT, POLL_READY, POLL_VERDICT, POLL_OUTPUTS };

/* Tells the launcher of kvl_error(), should it still listen. */
static void give_up(struct agent *agent)
{
	struct words reason = {0};

	if (agent->kill_time != NEVER)
		return;
	words_add(&reason, "%s", kvl_error());
	conduit_send_strings(&agent->conduit, PACKET(NEWS_FAILED), &reason);
	agent_stop(agent, SIGTERM);
}

/* A manager that pre-empts every process may end ssh too, and the workers must still save. */
static bool outlasts_launcher(struct agent *agent)
{
	bool serves = false;

	for (int i = 0; i < agent->count; i++)
		serves |= agent->children[i].pid != 0;
	return clock_now() < agent->grace_end &&
	       (serves || !preemption_is_over(&agent->preemption, agent->children, agent->count));
}

static void lose_launcher(struct agent *agent)
{
	if (!outlasts_launcher(agent))
		give_up(agent);
}

static void pass_verdicts(struct agent *agent)
{
	struct job_verdict verdict;

	while (verdict_receive(agent->verdict_fd, &verdict))
		conduit_send(&agent->conduit,
			     PACKET(NEWS_VERDICT, 0, 0, sizeof(verdict), (const char *)&verdict));
}

static void report_end(struct agent *agent, struct child *child, int wait_status)
{
	struct words note = {0};

	pass_verdicts(agent); /* which may be why it ended */
	if (child->start_errno) {
		conduit_send(&agent->conduit,
			     PACKET(NEWS_NOT_STARTED, child->index, child->start_errno));
	} else {
		core_describe(&note, child->pid, wait_status, agent->start_time);
		conduit_send_strings(&agent->conduit, PACKET(NEWS_ENDED, child->index, wait_status),
				     &note);
	}
	/* An orphan that we inherit may later have the same pid. */
	child->pid = 0;
}

static void note_exit(struct agent *agent, pid_t pid, int wait_status)
{
	for (int i = 0; i < agent->count; i++) {
		if (agent->children[i].pid == pid) {
			report_end(agent, &agent->children[i], wait_status);
			return;
		}
	}
	if (wait_status && preemption_awaits(&agent->preemption, pid))
		conduit_send(&agent->conduit, PACKET(NEWS_ORPHAN_FAILED, 0, wait_status));
}

/* Returns whether any descendant is left. */
static bool reap(struct agent *agent)
{
	int wait_status;
	pid_t pid;

	while ((pid = waitpid(-1, &wait_status, WNOHANG)) > 0)
		note_exit(agent, pid, wait_status);
	if (pid < 0 && !agent->idle && agent->count && agent->count == agent->expected) {
		agent->idle = true;
		conduit_send(&agent->conduit, PACKET(NEWS_IDLE));
	}
	return pid == 0;
}

/* Returns whether there was any. */
static bool pass_output(struct agent *agent, struct child *child, enum channel channel)
{
	char bytes[READ_BYTES];
	int *fd = &child->output_fds[channel];

	if (*fd < 0)
		return false;
	ssize_t length = read(*fd, bytes, sizeof(bytes));
	if (length < 0 && (errno == EAGAIN || errno == EINTR))
		return false;
	if (length <= 0)
		close_fd(fd);
	conduit_send(&agent->conduit,
		     PACKET(NEWS_OUTPUT, child->index, channel, length > 0 ? length : 0, bytes));
	return length > 0;
}

/* The launcher sends more only when asked, so a process that reads nothing costs nothing. */
static void pass_input(struct agent *agent)
{
	struct child *reader = agent->reader;

	if (!reader || !queue_length(&agent->input))
		return;
	if (queue_write(&agent->input, reader->input_fd, SIZE_MAX) < 0)
		close_fd(&reader->input_fd);
	else if (!queue_length(&agent->input))
		conduit_send(&agent->conduit, PACKET(NEWS_INPUT_TAKEN));
}

static void hear_scheduler(struct agent *agent)
{
	char ready;

	if (read(agent->scheduler->ready_fd, &ready, 1) == 1)
		conduit_send(&agent->conduit, PACKET(NEWS_ASSEMBLED));
	close_fd(&agent->scheduler->ready_fd);
}

static void hear_launcher(struct agent *agent)
{
	struct packet order;
	int taken, heard = (int)conduit_receive(&agent->conduit);

	if (heard)
		conduit_send(&agent->conduit, PACKET(NEWS_HEARD, 0, heard));
	while ((taken = queue_take_packet(&agent->conduit.received, &order)) > 0)
		if (agent->kill_time == NEVER && agent_obey(agent, &order))
			give_up(agent);
	if (taken < 0) {
		kvi_error_set("the launcher's orders arrived garbled");
		give_up(agent);
		close_fd(&agent->conduit.read_fd);
	}
}

static void take_preemption(struct agent *agent, int signal_number)
{
	if (agent->kill_time != NEVER || agent->preemption.delivered & 1U << signal_number)
		return;
	conduit_send(&agent->conduit, PACKET(NEWS_SIGNALLED, 0, signal_number));
	preemption_deliver(&agent->preemption, signal_number, agent->children, agent->count);
}

static void watch_preemption(struct agent *agent)
{
	if (agent->preemption.delivered && !agent->told_of_preemption &&
	    agent->count == agent->expected &&
	    preemption_is_over(&agent->preemption, agent->children, agent->count)) {
		agent->told_of_preemption = true;
		conduit_send(&agent->conduit, PACKET(NEWS_PREEMPTED));
	}
}

static void hear_signals(struct agent *agent, int signal_fd)
{
	for (int signal_number; (signal_number = next_signal(signal_fd));) {
		if (signal_preempts(signal_number)) {
			agent->grace_end = deadline_after(clock_now(), agent->grace);
			take_preemption(agent, signal_number);
		} else if (signal_ends_job(signal_number)) {
			kvi_error_set("the agent got signal %d (%s)", signal_number,
				      strsignal(signal_number));
			lose_launcher(agent);
		}
	}
}

/*
 * A manager signals one process after another, and what connects us to the launcher may die of it
 * before our turn. Stopping at once would kill the servers under the workers' save.
 */
static void await_own_signal(struct agent *agent, int signal_fd)
{
	uint64_t deadline = clock_now() + SIGNAL_SKEW;

	while (agent->count && !agent->idle && !agent->grace_end && agent->kill_time == NEVER &&
	       poll(&(struct pollfd){signal_fd, POLLIN, 0}, 1, milliseconds_until(deadline)) > 0)
		hear_signals(agent, signal_fd);
}

static void beat(struct agent *agent)
{
	agent->next_beat = clock_now() + BEAT_TIME;
	if (agent->suspended)
		return;
	if (!queue_length(&agent->conduit.unsent))
		conduit_send(&agent->conduit, PACKET(PACKET_BEAT));
	if (agent->patience && ++agent->conduit.silent_beats > agent->patience) {
		kvi_error_set(
			"the agent heard nothing from the launcher for %d s, and ended the job",
			agent->patience);
		lose_launcher(agent);
	}
}

/* Returns how many entries there are. poll refuses more than we could have descriptors. */
static size_t fill_polls(const struct agent *agent, struct pollfd *polls, int signal_fd)
{
	const struct conduit *conduit = &agent->conduit;
	size_t unsent = queue_length(&conduit->unsent), count = POLL_OUTPUTS;
	bool has_input = agent->reader && queue_length(&agent->input);

	polls[POLL_SIGNALS] = (struct pollfd){signal_fd, POLLIN, 0};
	polls[POLL_ORDERS] = (struct pollfd){conduit->read_fd, POLLIN, 0};
	polls[POLL_NEWS] = (struct pollfd){conduit_blocked_fd(conduit), POLLOUT, 0};
	polls[POLL_INPUT] = (struct pollfd){has_input ? agent->reader->input_fd : -1, POLLOUT, 0};
	polls[POLL_READY] =
		(struct pollfd){agent->scheduler ? agent->scheduler->ready_fd : -1, POLLIN, 0};
	polls[POLL_VERDICT] = (struct pollfd){agent->verdict_fd, POLLIN, 0};
	for (int i = 0; i < agent->count && !agent->holding && unsent < UNSENT_MAX; i++)
		for (int channel = 0; channel < CHANNEL_COUNT; channel++)
			if (agent->children[i].output_fds[channel] >= 0)
				polls[count++] = (struct pollfd){
					agent->children[i].output_fds[channel], POLLIN, 0};
	return count;
}

static void serve_once(struct agent *agent, struct pollfd *polls, int signal_fd)
{
	struct conduit *conduit = &agent->conduit;

	uint64_t next = min_u64(agent->next_beat, agent->kill_time);

	if (agent->preemption.delivered)
		next = min_u64(next, clock_now() + PREEMPTION_POLL_TIME);
	watch_preemption(agent);
	conduit_flush(conduit);
	size_t count = fill_polls(agent, polls, signal_fd);
	poll(polls, count, milliseconds_until(next));

	if (polls[POLL_VERDICT].revents)
		pass_verdicts(agent);
	for (size_t i = 0, entry = POLL_OUTPUTS; entry < count; i++) {
		struct child *child = &agent->children[i / CHANNEL_COUNT];

		if (child->output_fds[i % CHANNEL_COUNT] >= 0 && polls[entry++].revents)
			pass_output(agent, child, i % CHANNEL_COUNT);
	}
	if (polls[POLL_READY].revents)
		hear_scheduler(agent);
	if (polls[POLL_ORDERS].revents)
		hear_launcher(agent);
	if (polls[POLL_SIGNALS].revents)
		hear_signals(agent, signal_fd);
	pass_input(agent);
	if (clock_now() >= agent->next_beat)
		beat(agent);

	if (conduit->out_of_memory) {
		kvi_error_set("the agent ran out of memory");
		give_up(agent);
	}
	if (conduit->read_fd < 0 || conduit->write_fd < 0) {
		await_own_signal(agent, signal_fd);
		kvi_error_set("the agent's connection to the launcher was closed");
		lose_launcher(agent);
		agent->holding = false;
	}
}

static void take_leave(struct agent *agent)
{
	struct conduit *conduit = &agent->conduit;

	for (int i = 0; i < agent->count; i++)
		for (int channel = 0; channel < CHANNEL_COUNT; channel++)
			for (int reads = 0; reads < LAST_READS &&
					    pass_output(agent, &agent->children[i], channel);)
				reads++;
	conduit_send(conduit, PACKET(NEWS_DONE));
	do
		conduit_flush(conduit);
	while (queue_length(&conduit->unsent) &&
	       poll(&(struct pollfd){conduit->write_fd, POLLOUT, 0}, 1, FAREWELL_MS));
}

/* The process ends with this, so nothing is freed. */
void agent_serve(int read_fd, int write_fd)
{
	static struct pollfd polls[POLL_OUTPUTS + (1 + MAX_HOSTS) * CHANNEL_COUNT];
	struct agent agent = {
		.kill_time = NEVER, .next_beat = NEVER, .start_time = time(NULL), .verdict_fd = -1};
	int signal_fd = take_signals();

	conduit_init(&agent.conduit, read_fd, write_fd);
	if (signal_fd < 0)
		give_up(&agent);
	while ((reap(&agent) || agent.kill_time == NEVER) && clock_now() < agent.kill_time)
		serve_once(&agent, polls, signal_fd);
	descendants_kill();
	take_leave(&agent);
}
