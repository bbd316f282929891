#include "site.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "agent.h"
#include "bootstrap.h"
#include "sync.h"

enum {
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
		.process.errors_fd = -1,
	};
}

void site_destroy(struct site *site)
{
	conduit_close(&site->conduit);
	close_fd(&site->process.errors_fd);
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
	int status = site_is_local(site)
			     ? agent_fork(&site->process, &site->conduit)
			     : bootstrap_start(&site->process, &site->conduit, plan, site->host);

	if (status) {
		keep_failure(&site->failure, status);
		conduit_close(&site->conduit);
		site->state = SITE_GONE;
		return;
	}
	site->state = site_is_local(site) ? SITE_GREETED : SITE_CALLED;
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
	subprocess_stop(&site->process);
	await_exit(site);
	close_fd(&site->conduit.read_fd);
}

void site_fail(struct site *site)
{
	keep_failure(&site->failure, -EIO);
	site_abandon(site);
}

bool site_receive(struct site *site)
{
	bool any = conduit_receive(&site->conduit);
	int greeted = any && site->state == SITE_CALLED
			      ? remote_take_greeting(&site->conduit.received)
			      : 0;

	if (greeted < 0)
		site_fail(site);
	else if (greeted)
		site->state = SITE_GREETED;
	if (site->state == SITE_LEAVING)
		queue_free(&site->conduit.received);
	return any;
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

void site_conclude(struct site *site)
{
	subprocess_finish(&site->process, NEVER);
	if (site->state != SITE_LEAVING)
		keep_failure(&site->failure,
			     remote_explain(bootstrap_name(site->launcher), &site->process));
	site->state = SITE_GONE;
	conduit_close(&site->conduit);
}

void site_beat(struct site *site, int patience)
{
	int silence = ++site->conduit.silent_beats;

	if (site->state == SITE_LEAVING && site->process.pid && silence > LEAVING_BEATS)
		kill(site->process.pid, SIGKILL);
	if (site->state != SITE_READY && site->state != SITE_GREETED)
		return;
	if (!queue_length(&site->conduit.unsent))
		conduit_send(&site->conduit, PACKET(PACKET_BEAT));
	if (patience && silence > patience) {
		kvi_error_set("its agent has been silent for %d s", patience);
		site_fail(site);
	}
}
