#include "contact.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include "agent.h"
#include "base/array.h"
#include "base/clock.h"
#include "base/text.h"
#include "forked.h"
#include "run/packet.h"

/* Longer than ssh's own limit for connecting, whose message says more than ours. */
#define LOGIN_TIME (11 * SECOND)
#define HEARTBEAT_TIME (1 * SECOND)
#define TIME_TO_END (3 * SECOND)
#define MAX_OUTPUT MiB

void contact_open(struct contact *contact, const struct host *host)
{
	*contact = (struct contact){.name = host_text(host)};

	int status = remote_start_ssh(&contact->remote, host, "doctor " AGENT_FLAG);

	if (status) {
		kvi_failure_set(&contact->lost, status, "%s", kvl_error());
		return;
	}
	fcntl(contact->remote.input, F_SETFL, O_NONBLOCK);
	fcntl(contact->remote.output, F_SETFL, O_NONBLOCK);
	fcntl(contact->remote.errors, F_SETFL, O_NONBLOCK);
}

/* Returns whether there may be more. */
static bool read_errors(struct contact *contact)
{
	char text[sizeof(contact->errors) / 2];
	ssize_t got = read(contact->remote.errors, text, sizeof(text) - 1);
	size_t used = strlen(contact->errors);

	if (got == 0)
		close_fd(&contact->remote.errors);
	if (got <= 0)
		return false;
	if (used > sizeof(text))
		memmove(contact->errors, contact->errors + used - sizeof(text), sizeof(text) + 1);
	kvi_text_append(contact->errors, sizeof(contact->errors), "%.*s", (int)got, text);
	return true;
}

/* Returns ssh's wait status. */
static int hang_up(struct contact *contact, uint64_t deadline)
{
	enum { READS_OF_A_FULL_PIPE = 256 };
	struct remote *remote = &contact->remote;

	close_fd(&remote->input);

	int ending = end_child(remote->pid, deadline);

	for (int i = 0; i < READS_OF_A_FULL_PIPE && read_errors(contact); i++)
		continue;
	close_fd(&remote->output);
	close_fd(&remote->errors);
	remote->pid = 0;
	return ending;
}

/* With this thread's error as the cause. */
static void lose(struct contact *contact, int status)
{
	kvi_failure_set(&contact->lost, status, "%s", kvl_error());
	contact->awaited = false;
	if (contact->remote.pid)
		hang_up(contact, 0);
}

static void drop_output(struct contact *contact, size_t bytes)
{
	contact->length -= bytes;
	memmove(contact->output, contact->output + bytes, contact->length);
}

static int parse_output(struct contact *contact)
{
	ssize_t skipped =
		contact->greeted ? 0 : remote_skip_greeting(contact->output, contact->length);

	if (skipped < 0 || (!skipped && !contact->greeted))
		return (int)skipped;
	contact->greeted = true;
	while ((size_t)skipped < contact->length && contact->output[skipped] == ' ')
		skipped++;
	drop_output(contact, skipped);

	const char *end = memchr(contact->output, '\n', contact->length);

	if (!end)
		return 0;
	contact->reply = json_loadb(contact->output, end - contact->output, 0, NULL);
	contact->awaited = false;
	drop_output(contact, end + 1 - contact->output);
	return contact->reply ? 0 : kvi_fail(-EBADMSG, "its answer is not that of kvlane doctor");
}

static int read_output(struct contact *contact)
{
	const size_t piece = 16 * KiB;

	if (contact->length > MAX_OUTPUT)
		return kvi_fail(-EBADMSG, "it prints without end");
	if (!array_reserve(contact->output, contact->capacity, contact->length + piece))
		return kvi_fail_memory("a host's answer");

	ssize_t got = read(contact->remote.output, contact->output + contact->length, piece);

	if (got < 0 && (errno == EAGAIN || errno == EINTR))
		return 0;
	if (got <= 0) {
		int ending = hang_up(contact, clock_now() + TIME_TO_END);

		return remote_explain("ssh", ending, contact->errors);
	}
	contact->length += got;
	return parse_output(contact);
}

/* A request is far smaller than a pipe, which the agent has emptied. */
static int send_request(struct contact *contact)
{
	char *text = json_dumps(contact->request, JSON_COMPACT);

	if (!text)
		return kvi_fail_memory("a request");

	size_t length = strlen(text);

	text[length++] = '\n';

	/* If ssh has gone, the end of its output will say why. */
	bool sent = write(contact->remote.input, text, length) == (ssize_t)length || errno == EPIPE;

	free(text);
	return sent ? 0 : kvi_fail(-EIO, "the KVLANE_* and DMLC_* variables are too long to send");
}

static void begin_exchange(struct contact *contact, uint64_t patience)
{
	json_decref(contact->reply);
	contact->reply = NULL;
	contact->awaited = contact->request && !contact->lost.status;
	contact->deadline = clock_now() + patience + (contact->greeted ? 0 : LOGIN_TIME);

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
		read_errors(contact);
	if (watched[0].revents)
		status = read_output(contact);
	if (watched[0].revents && contact->greeted)
		contact->deadline = clock_now() + patience;
	if (!status && contact->awaited && polled_at >= contact->deadline)
		status = kvi_fail(-ETIMEDOUT, "%s in %g s",
				  contact->greeted ? "it stopped answering, and said nothing"
						   : "the login did not finish",
				  in_seconds(patience + (contact->greeted ? 0 : LOGIN_TIME)));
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

		watched[2 * i] = (struct pollfd){awaited ? contact->remote.output : -1, POLLIN, 0};
		watched[2 * i + 1] =
			(struct pollfd){awaited ? contact->remote.errors : -1, POLLIN, 0};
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
		if (contacts[i].remote.pid)
			close_fd(&contacts[i].remote.input);
	for (size_t i = 0; i < count; i++) {
		if (contacts[i].remote.pid)
			hang_up(&contacts[i], deadline);
		json_decref(contacts[i].request);
		json_decref(contacts[i].reply);
		free(contacts[i].output);
	}
}
