/* An agent's state, and what each of the launcher's orders does to it. */
#pragma once

#include "child.h"
#include "preemption.h"

struct agent {
	struct conduit conduit;
	struct child *children; /* room for `expected` */
	int count, expected;
	struct child *scheduler, *reader; /* the built-in one, and the one that input goes to */
	struct queue input;
	struct winsize window;

	int patience; /* in beats; 0 is endless */
	uint64_t next_beat;
	uint64_t kill_time; /* NEVER until it is stopping */
	time_t start_time;
	bool holding, suspended, idle;

	int verdict_fd;
	struct preemption preemption;
	bool told_of_preemption;
	uint64_t grace;
	uint64_t grace_end; /* 0 unless this process itself was pre-empted */
};

int agent_obey(struct agent *agent, const struct packet *order);

/* Signals every descendant, and sets the time at which the rest are killed. */
void agent_stop(struct agent *agent, int signal_number);
