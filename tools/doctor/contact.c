#include "contact.h"

#include <poll.h>

#include "agent.h"

/* How long Linux tries to connect, by default. */
#define KERNEL_CONNECT_TIME (130 * SECOND)
#define HEARTBEAT_TIME (1 * SECOND)
#define TIME_TO_END (3 * SECOND)
#define MAX_OUTPUT MiB

void contact_open(struct contact *contact, const struct host *host)
{
	struct words ssh = {0};
	const struct remote_command command = {&ssh, .through_shell = true,
					       .arguments = "doctor " AGENT_FLAG};

	*contact = (struct contact){.name = host_text(host), .ssh.errors_fd = -1};

	int seconds = ssh_add_command(&ssh, host);

	/* Longer than ssh's own limit, whose message says more than ours. */
	contact->login_time = (seconds ? seconds * SECOND : KERNEL_CONNECT_TIME) + SECOND;
	words_add_all(&ssh, "--", host->name);
	keep_failure(&contact->lost, remote_start(&contact->ssh, &contact->conduit, &command));
	words_free(&ssh);
}

static void hang_up(struct contact *contact, uint64_t deadline)
{
	close_fd(&contact->conduit.write_fd);
	subprocess_finish(&contact->ssh, deadline);
	conduit_close(&contact->conduit);
}

/* With this thread's error as the cause. */
static void lose(struct contact *contact, int status)
{
	keep_failure(&contact->lost, status);
	contact->awaited = false;
	hang_up(contact, 0);
}

static int take_reply(struct contact *contact, struct queue *output)
{
	while (queue_length(output) && output->bytes[output->start] == ' ')
		output->start++;

	const char *line = output->bytes + output->start;
	const char *end = memchr(line, '\n', queue_length(output));

	if (!end)
		return queue_length(output) > MAX_OUTPUT
			       ? kvi_fail(-EBADMSG, "it prints without end")
			       : 0;
	contact->reply = json_loadb(line, end - line, 0, NULL);
	contact->awaited = false;
	output->start += end + 1 - line;
	return contact->reply ? 0 : kvi_fail(-EBADMSG, "its answer is not that of kvlane doctor");
}

static int read_output(struct contact *contact)
{
	struct conduit *conduit = &contact->conduit;

	conduit_receive(conduit);
	if (conduit->out_of_memory)
		return kvi_fail_memory("a host's answer");
	if (conduit->read_fd < 0) {
		hang_up(contact, clock_now() + TIME_TO_END);
		return remote_explain("ssh", &contact->ssh);
	}

	int greeted = contact->greeted ? 1 : remote_take_greeting(&conduit->received);

	contact->greeted = greeted > 0;
	return contact->greeted ? take_reply(contact, &conduit->received) : greeted;
}

/* A request is far smaller than a pipe, which the agent has emptied. */
static int send_request(struct contact *contact)
{
	char *text = json_dumps(contact->request, JSON_COMPACT);

	if (!text)
		return kvi_fail_memory("a request");

	/* If ssh has gone, the end of its output will say why. */
	bool sent = dprintf(contact->conduit.write_fd, "%s\n", text) > 0 || errno == EPIPE;

	free(text);
	return sent ? 0 : kvi_fail(-EIO, "the KVLANE_* and DMLC_* variables are too long to send");
}

static void begin_exchange(struct contact *contact, uint64_t patience)
{
	json_decref(contact->reply);
	contact->reply = NULL;
	contact->awaited = contact->request && !contact->lost.status;
	contact->deadline = clock_now() + patience + (contact->greeted ? 0 : contact->login_time);

	int status = contact->awaited ? send_request(contact) : 0;

	if (status)
		lose(contact, status);
	json_decref(contact->request);
	contact->request = NULL;
}

static void attend(struct contact *contact, const struct pollfd watched[2], uint64_t polled_at,
		   uint64_t patience)
{
	int status = 0;

	if (watched[1].revents)
		subprocess_read_errors(&contact->ssh);
	if (watched[0].revents)
		status = read_output(contact);
	if (watched[0].revents && contact->greeted)
		contact->deadline = clock_now() + patience;
	if (!status && contact->awaited && polled_at >= contact->deadline)
		status = kvi_fail(
			-ETIMEDOUT, "%s in %g s",
			contact->greeted ? "it stopped answering, and said nothing"
					 : "the login did not finish",
			in_seconds(patience + (contact->greeted ? 0 : contact->login_time)));
	if (status)
		lose(contact, status);
}

/* Returns whether any is still awaited. */
static bool wait_once(struct contact *contacts, size_t count, struct pollfd *watched,
		      uint64_t patience)
{
	uint64_t deadline = NEVER;

	for (size_t i = 0; i < count; i++) {
		const struct contact *contact = &contacts[i];
		bool awaited = contact->awaited;

		watched[2 * i] =
			(struct pollfd){awaited ? contact->conduit.read_fd : -1, POLLIN, 0};
		watched[2 * i + 1] =
			(struct pollfd){awaited ? contact->ssh.errors_fd : -1, POLLIN, 0};
		if (awaited)
			deadline = min_u64(deadline, contact->deadline);
	}
	if (deadline == NEVER)
		return false;

	int status = poll(watched, 2 * count, milliseconds_until(deadline)) < 0 && errno != EINTR
			     ? kvi_fail_errno("can't wait for %zu hosts", count)
			     : 0;
	/* Hanging up on one host takes time, which must not count against the next. */
	uint64_t polled_at = clock_now();

	for (size_t i = 0; i < count; i++) {
		if (contacts[i].awaited && status)
			lose(&contacts[i], status);
		else if (contacts[i].awaited)
			attend(&contacts[i], &watched[2 * i], polled_at, patience);
	}
	return true;
}

void contacts_exchange(struct contact *contacts, size_t count, int timeout)
{
	const uint64_t patience = timeout * SECOND + HEARTBEAT_TIME;
	struct pollfd *watched = calloc(2 * count, sizeof(*watched));

	for (size_t i = 0; i < count; i++) {
		if (!watched)
			lose(&contacts[i], kvi_fail_memory("the hosts"));
		begin_exchange(&contacts[i], patience);
	}
	while (watched && wait_once(contacts, count, watched, patience))
		continue;
	free(watched);
}

void contacts_close(struct contact *contacts, size_t count)
{
	uint64_t deadline = clock_now() + TIME_TO_END;

	for (size_t i = 0; i < count; i++)
		close_fd(&contacts[i].conduit.write_fd);
	for (size_t i = 0; i < count; i++) {
		hang_up(&contacts[i], deadline);
		json_decref(contacts[i].request);
		json_decref(contacts[i].reply);
	}
}
