/* The launcher's end of one agent, and of the bootstrap command that leads to it. */
#pragma once

#include "launch.h"
#include "remote.h"

enum site_state {
	SITE_UNUSED,
	SITE_CALLED,  /* the bootstrap command runs */
	SITE_GREETED, /* what it brings now is packets */
	SITE_READY,
	SITE_LEAVING, /* its agent is done or given up, but its process hasn't exited */
	SITE_GONE,
};

/* The strings of NEWS_READY. */
enum { SITE_EXECUTABLE, SITE_HOST_NAME, SITE_SSH_ADDRESS, SITE_FACTS };

struct site {
	enum launcher launcher;
	const struct host *host; /* NULL for this machine, or where a cluster manager chooses */
	int process_count;
	/* Sites can share a machine. The first of them keeps its rank and count of workers. */
	struct site *machine;
	int machine_rank, machine_workers;

	enum site_state state;
	struct subprocess process; /* the bootstrap command, or this machine's agent */
	struct conduit conduit;
	struct words facts;
	bool idle, frozen, preempted;
	struct failure failure;
};

static inline bool site_is_local(const struct site *site)
{
	return site->launcher == LAUNCHER_LOCAL;
}

void site_init(struct site *site, enum launcher launcher, const struct host *host);
void site_destroy(struct site *site);

/* For messages: "node-a", "this machine". */
const char *site_name(const struct site *site);
/* A name or address by which another host can find a route to it, once it is ready. */
const char *site_address(const struct site *site);

/* Starts its agent, which bears `patience` beats of silence from us. 0 is any number. */
void site_start(struct site *site, const struct plan *plan, int patience);

/* Reads once, and returns whether anything came. */
bool site_receive(struct site *site);

/* The next packet of those received, less any that only change the site's state. */
bool site_take_news(struct site *site, struct packet *news);

/* Once its process has been reaped, and its last news taken. */
void site_conclude(struct site *site);

/* Ends the bootstrap command at once. The agent then ends its processes unasked. */
void site_abandon(struct site *site);
/* The same, with kvl_error() as the reason. */
void site_fail(struct site *site);

/* Sends a beat, and gives the site up after too many without a word from it. */
void site_beat(struct site *site, int patience);
