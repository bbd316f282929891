/* The life of a job: what its agents report, and what they are told in return. */
#pragma once

#include "input.h"
#include "relay.h"

enum phase {
	CALLING,   /* not every agent is ready */
	RESERVING, /* hosts are choosing the job's addresses, one after the other */
	RUNNING,
	SETTLING,   /* the job is done; what it left behind or dropped has a moment to finish */
	REPORTING,  /* one failed; the others have a moment to say what they saw */
	PREEMPTING, /* the workers have the grace period to save and exit; the rest serve on */
	FREEZING,   /* all hosts pause first, so that none reports another's end as a failure */
	STOPPING,   /* all have been asked to end, and will be killed */
};

struct course {
	struct job *job;
	struct relay *relay;
	struct input input;
	enum phase phase;
	uint64_t deadline;       /* of the phase */
	int commands, built_ins; /* still running */
	int failures;
	bool assembled;
	int stop_signal;                           /* for the processes */
	uint64_t reporting_since, preempted_since; /* the latter: since the workers are gone */
	int preempting_signal;                     /* the first; 0 if none */
	uint32_t preemptions;                      /* a bit for each that has come */
};

/* To every agent that can be reached. */
void course_order_all(struct course *course, const struct packet *order);
void course_order_window(struct course *course);

void course_hear(struct course *course, struct site *site, const struct packet *news);
void course_stop(struct course *course, int signal_number);
/* For TERM, USR1 and USR2. */
void course_preempt(struct course *course, int signal_number);
/* Moves on, if the news or the time calls for it. */
void course_advance(struct course *course);
/* When the time will next call for it. */
uint64_t course_next_time(const struct course *course);
