#include "site.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent.h"
#include "base/text.h"
#include "bootstrap.h"
#include "sync.h"

enum {
	/* What a login script may print. */
	BANNER_MAX = MiB,
	/* MPICH's mpirun ends a task whose stdin is more than a pipeful behind. */
	UNHEARD_MAX = 16 * KiB,
	LEAVING_BEATS = 10,
};

void site_init(struct site *site, enum launcher launcher, const struct host *host)
{
	*site = (struct site){
		.launcher = launcher,
		.host = host,
		.conduit = {.read_fd = -1, .write_fd = -1},
		.errors_fd = -1,
	};
}

void site_destroy(struct site *site)
{
	conduit_close(&site->conduit);
	close_fd(&site->errors_fd);
	words_free(&site->facts);
}

const char *site_name(const struct site *site)
{
	if (site_is_local(site))
		return "this machine";
	if (site->host)
		return site->host->name;
	return site->facts.count >= SITE_FACTS ? site->facts.items[SITE_HOST_NAME]
					       : "a queue's host";
}

/* A name in a hosts file may be an alias that only ssh knows. */
const char *site_address(const struct site *site)
{
	const char *reached = site->facts.items[SITE_SSH_ADDRESS];

	return site->launcher == LAUNCHER_SSH && *reached ? reached : site_name(site);
}

static void order_setup(struct site *site, const struct plan *plan, int patience)
{
	struct words strings = {0};
	struct rlimit core = {0};

	if (site_is_local(site))
		words_add_all(&strings, "");
	else
		add_remote_directory(&strings, plan);
	getrlimit(RLIMIT_CORE, &core);
	words_add(&strings, "%ju", (uintmax_t)core.rlim_cur);
	words_add(&strings, "%ju", (uintmax_t)plan->grace);
	conduit_send_strings(
		&site->conduit,
		PACKET(ORDER_SETUP, site->process_count, site_is_local(site) ? 0 : patience),
		&strings);
}

void site_start(struct site *site, const struct plan *plan, int patience)
{
	struct remote remote;
	int status = site_is_local(site) ? agent_fork(&remote)
					 : bootstrap_start(&remote, plan, site->host);

	if (status) {
		kvi_failure_set(&site->failure, status, "%s", kvl_error());
		site->state = SITE_GONE;
		return;
	}
	site->state = site_is_local(site) ? SITE_GREETED : SITE_CALLED;
	site->pid = remote.pid;
	site->errors_fd = remote.errors;
	if (site->errors_fd >= 0)
		fcntl(site->errors_fd, F_SETFL, O_NONBLOCK);
	conduit_init(&site->conduit, remote.output, remote.input);
	site->conduit.credit = UNHEARD_MAX;
	order_setup(site, plan, patience);
}

static void await_exit(struct site *site)
{
	site->state = SITE_LEAVING;
	site->conduit.silent_beats = 0;
	close_fd(&site->conduit.write_fd);
}

void site_abandon(struct site *site)
{
	if (site->state == SITE_UNUSED || site->state == SITE_GONE)
		return;
	if (site->pid)
		kill(site->pid, site_is_local(site)
					? AGENT_QUIT_SIGNAL
					: remote_end_signal(bootstrap_flags(site->launcher)));
	await_exit(site);
	close_fd(&site->conduit.read_fd);
}

void site_fail(struct site *site)
{
	kvi_failure_set(&site->failure, -EIO, "%s", kvl_error());
	site_abandon(site);
}

static void find_greeting(struct site *site)
{
	struct queue *received = &site->conduit.received;
	ssize_t length = remote_skip_greeting(received->bytes, received->end);

	if (!length && received->end > BANNER_MAX)
		length = kvi_fail(-EPROTO, "the login scripts there print without end");
	if (length < 0) {
		site_fail(site);
	} else if (length) {
		received->start = length;
		site->state = SITE_GREETED;
	}
}

bool site_receive(struct site *site)
{
	bool any = conduit_receive(&site->conduit);

	if (any && site->state == SITE_CALLED)
		find_greeting(site);
	if (site->state == SITE_LEAVING)
		queue_free(&site->conduit.received);
	return any;
}

bool site_receive_errors(struct site *site)
{
	char text[2 * sizeof(site->errors)];
	size_t kept = strlen(site->errors);

	if (site->errors_fd < 0)
		return false;
	memcpy(text, site->errors, kept);
	ssize_t length = read(site->errors_fd, text + kept, sizeof(text) - kept - 1);
	if (length == 0 || (length < 0 && errno != EAGAIN && errno != EINTR))
		close_fd(&site->errors_fd);
	if (length <= 0)
		return false;
	kept += length;
	text[kept] = '\0';
	kvi_text_copy(site->errors, sizeof(site->errors),
		      text + kept - min_u64(kept, sizeof(site->errors) - 1));
	return true;
}

/* Returns whether the news is only of the site itself. */
static bool absorb(struct site *site, const struct packet *news)
{
	switch (news->type) {
	case NEWS_READY:
		if (packet_strings(news, SITE_FACTS, &site->facts))
			site_fail(site);
		else
			site->state = SITE_READY;
		return true;
	case NEWS_HEARD:
		site->conduit.credit += (uint32_t)news->value;
		return true;
	case NEWS_IDLE:
		site->idle = true;
		return true;
	case NEWS_PREEMPTED:
		site->preempted = true;
		return true;
	case NEWS_FROZEN:
		site->frozen = true;
		return true;
	case NEWS_FAILED:
		kvi_failure_set(&site->failure, -EIO, "%.*s", (int)news->length, news->data);
		return true;
	case NEWS_DONE:
		await_exit(site);
		return true;
	default:
		return news->type == PACKET_BEAT;
	}
}

bool site_take_news(struct site *site, struct packet *news)
{
	while (site->state == SITE_GREETED || site->state == SITE_READY) {
		int taken = queue_take_packet(&site->conduit.received, news);

		if (taken < 0 || site->conduit.out_of_memory) {
			kvi_error_set(taken < 0 ? "the agent's messages arrived garbled"
						: "out of memory for the agent's messages");
			site_fail(site);
		} else if (!taken || !absorb(site, news)) {
			return taken;
		}
	}
	return false;
}

bool site_reap(struct site *site)
{
	if (!site->pid || waitpid(site->pid, &site->wait_status, WNOHANG) <= 0)
		return false;
	site->pid = 0;
	return true;
}

void site_conclude(struct site *site)
{
	/* Bounded, since a process that the bootstrap left may still be writing. */
	for (int reads = 0; reads < 256 && site_receive_errors(site);)
		reads++;
	if (site->state != SITE_LEAVING) {
		int status = remote_explain(bootstrap_name(site->launcher), site->wait_status,
					    site->errors);

		kvi_failure_set(&site->failure, status, "%s", kvl_error());
	}
	site->state = SITE_GONE;
	conduit_close(&site->conduit);
	close_fd(&site->errors_fd);
}

void site_beat(struct site *site, int patience)
{
	int silence = ++site->conduit.silent_beats;

	if (site->state == SITE_LEAVING && site->pid && silence > LEAVING_BEATS)
		kill(site->pid, SIGKILL);
	if (site->state != SITE_READY && site->state != SITE_GREETED)
		return;
	if (!queue_length(&site->conduit.unsent))
		conduit_send(&site->conduit, PACKET(PACKET_BEAT));
	if (patience && silence > patience) {
		kvi_error_set("its agent has been silent for %d s", patience);
		site_fail(site);
	}
}
