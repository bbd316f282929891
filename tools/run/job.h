/* One attempt at a job: its processes, and the sites that they run at. */
#pragma once

#include "launch.h"
#include "site.h"
#include "support/verdict.h"

struct process {
	enum kvl_role role;
	int rank;
	char name[24]; /* as the library's messages have it: "worker 0", "scheduler" */
	bool built_in;
	const struct wrap *wrap; /* or NULL */
	struct site *site;
	int local_rank; /* a worker's, among those of its machine */

	pid_t pid;
	int start_errno; /* why it couldn't be run */
	bool ended;
	bool stopped; /* it ended only after we had stopped the job */
	int wait_status;
	char *core_note;   /* if it crashed */
	int failure_order; /* from 1; 0 if it succeeded, or ended as it was told to */
	bool spared;       /* it failed, and the job was left to go on */
	int close_order;   /* from 1, among the workers that have closed their nodes */
	bool sum_refused;  /* for lack of one of those */
	bool dropped;      /* from an elastic job, and it hasn't come back */
};

/* An address that an agent holds for a process. Empty until it does. */
struct endpoint {
	char host[HOST_MAX], port[8];
};

struct job {
	const struct plan *plan;
	int attempt;               /* from 1 */
	struct process *processes; /* scheduler, servers, workers */
	int count;
	struct site *sites; /* this machine's is first, if it has one */
	int site_count;

	/* The one that our stdin goes to, and whether our terminal is given over to it. */
	const struct process *reader;
	bool lends_terminal;

	struct endpoint endpoints[ENDPOINT_COUNT];
	char token[TOKEN_MAX];
	struct job_verdict verdict; /* the last before we stopped it; zeros if none */
	bool preempted;             /* and not because of an earlier failure */
	bool out_of_grace;          /* so it was killed */
	bool orphan_failed;         /* a pre-empted worker did, whose wrapper had ended */
	int closes;
	char refusal[REASON_MAX];       /* of the first sum that lacked a worker */
	const struct site *failed_site; /* if its failure is what ended the job */
};

/* job_destroy follows, whatever this returns. */
int job_init(struct job *job, const struct plan *plan, int attempt);
void job_destroy(struct job *job);

/* Gives each worker its place on its machine. Where a queue chooses, the sites must be ready. */
void job_number_workers(struct job *job);

/* For a verdict whose status is news of one worker. */
void job_note_worker(struct job *job, const struct job_verdict *news);

/* The process that the verdict blames, or NULL. */
const struct process *job_accused(const struct job *job);

static inline bool job_has_failed(const struct job *job)
{
	return job->verdict.status < 0;
}

static inline bool job_has_ended_well(const struct job *job)
{
	return job->verdict.from_scheduler && !job->verdict.status;
}

static inline struct process *job_workers(const struct job *job)
{
	return &job->processes[job->count - job->plan->workers];
}
