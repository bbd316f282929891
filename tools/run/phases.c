#include "phases.h"

#include <sys/ioctl.h>
#include <sys/wait.h>

#include "culprit.h"
#include "startup.h"
#include "support/process.h"

#define SETTLE_TIME (250 * MILLISECOND)
#define REPORT_TIME SECOND
/* For a worker that the job has dropped to end by itself, once all others have. */
#define DROPPED_TIME (3 * SECOND)
#define FREEZE_TIME (250 * MILLISECOND)

static void enter(struct course *course, enum phase phase, uint64_t duration)
{
	course->phase = phase;
	course->deadline = deadline_after(clock_now(), duration);
}

void course_order_all(struct course *course, const struct packet *order)
{
	for (int i = 0; i < course->job->site_count; i++)
		conduit_send(&course->job->sites[i].conduit, order);
}

void course_order_window(struct course *course)
{
	struct winsize window;

	if (!ioctl(STDOUT_FILENO, TIOCGWINSZ, &window))
		course_order_all(course, PACKET(ORDER_WINDOW, window.ws_row, window.ws_col));
}

static int *running_count(struct course *course, const struct process *process)
{
	return process->built_in ? &course->built_ins : &course->commands;
}

static void start_all(struct course *course)
{
	struct job *job = course->job;

	course_order_window(course);
	startup_spawn(job, &course->input);
	for (int i = 0; i < job->count; i++)
		++*running_count(course, &job->processes[i]);
	enter(course, RUNNING, 0);
}

static void order_stop(struct course *course)
{
	course_order_all(course, PACKET(ORDER_STOP, 0, course->stop_signal));
	enter(course, STOPPING, 0);
}

void course_stop(struct course *course, int signal_number)
{
	struct job *job = course->job;

	if (course->phase >= FREEZING)
		return;
	course->stop_signal = signal_number;
	input_close(&course->input);
	for (int i = 0; i < job->site_count; i++)
		if (job->sites[i].state == SITE_CALLED)
			site_abandon(&job->sites[i]);
	if (job->site_count == 1 || course->phase < RUNNING) {
		order_stop(course);
	} else {
		course_order_all(course, PACKET(ORDER_FREEZE));
		enter(course, FREEZING, FREEZE_TIME);
	}
}

/* A shell reports its command's signal in its status. */
static bool shows_preemption(const struct course *course, int status)
{
	int signal_number =
		WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status) - EXIT_SIGNALLED;

	return signal_preempts(signal_number) && course->preemptions & 1U << signal_number;
}

static bool ended_by_preemption(const struct course *course, const struct process *process)
{
	if (course->preemptions && process->role != KVL_ROLE_WORKER &&
	    WIFEXITED(process->wait_status) && job_accused(course->job) != process)
		return true; /* it has only seen a worker go */
	return shows_preemption(course, process->wait_status);
}

void course_preempt(struct course *course, int signal_number)
{
	struct job *job = course->job;
	bool can_save = course->phase == RUNNING || course->phase == PREEMPTING ||
			(course->phase == REPORTING && !job_has_failed(job));

	if (course->preemptions & 1U << signal_number)
		return;
	course->preemptions |= 1U << signal_number;
	if (!course->preempting_signal)
		course->preempting_signal = signal_number;
	/* A manager that signals every process may have reached a worker before us. */
	for (int i = 0; i < job->count; i++) {
		struct process *process = &job->processes[i];

		if (process->failure_order && process->role == KVL_ROLE_WORKER &&
		    ended_by_preemption(course, process))
			process->failure_order = process->spared = false;
	}
	if (!can_save) {
		course_stop(course, SIGTERM);
		return;
	}
	job->preempted |= course->phase == RUNNING;
	course_order_all(course, PACKET(ORDER_PREEMPT, 0, signal_number));
	enter(course, PREEMPTING, job->plan->grace);
}

static void begin_reporting(struct course *course)
{
	course->reporting_since = clock_now();
	enter(course, REPORTING, REPORT_TIME);
}

/* Whether the job may go on without it. If it can't after all, the scheduler's verdict says so. */
static bool may_spare(const struct job *job, const struct process *process)
{
	return job->plan->elastic && process->role == KVL_ROLE_WORKER && !process->start_errno &&
	       process != &job->processes[0];
}

static void note_end(struct course *course, struct process *process)
{
	process->ended = true;
	--*running_count(course, process);
	if (process == course->job->reader)
		input_close(&course->input);
	process->stopped = course->phase >= FREEZING || process->site->failure.status;
	if (process->stopped || (!process->start_errno &&
				 (!process->wait_status || ended_by_preemption(course, process))))
		return;

	process->failure_order = ++course->failures;
	/* Once pre-empted, any worker may be the one whose save matters. */
	process->spared = !course->preemptions && may_spare(course->job, process);
	if (process->start_errno)
		course_stop(course, SIGTERM);
	else if (course->phase < REPORTING && !process->spared)
		begin_reporting(course);
}

static void take_verdict(struct course *course, const struct packet *news)
{
	struct job *job = course->job;
	struct job_verdict verdict;

	if (course->phase >= FREEZING || !verdict_decode(news->data, news->length, &verdict) ||
	    verdict.port != strtoul(job->endpoints[ENDPOINT_SCHEDULER].port, NULL, 10))
		return;
	if (verdict.status > VERDICT_STARTED) {
		job_note_worker(job, &verdict);
	} else if (verdict.status == VERDICT_STARTED) {
		course->assembled = true;
		job->verdict = (struct job_verdict){0};
	} else if (verdict.from_scheduler || !job->verdict.version) {
		/* A node that is cut off blames the scheduler, which knows better if it speaks. */
		job->verdict = verdict;
	}
}

/* A worker that doesn't catch the signal dies of it, and that is no news. */
static bool only_echoes_preemption(const struct course *course, const struct process *process)
{
	const struct job_verdict *verdict = &course->job->verdict;

	return course->preemptions && process->built_in && job_has_failed(course->job) &&
	       verdict->role == KVL_ROLE_WORKER;
}

/* Returns whether the news made sense. */
static bool hear_of_process(struct course *course, struct process *process,
			    const struct packet *news)
{
	if (news->type == NEWS_OUTPUT && news->value >= 0 && news->value < CHANNEL_COUNT) {
		if (!news->length || !only_echoes_preemption(course, process))
			relay_put(course->relay, news);
	} else if (news->type == NEWS_STARTED) {
		process->pid = news->value;
	} else if (news->type == NEWS_NOT_STARTED && !process->ended) {
		process->start_errno = news->value;
		note_end(course, process);
	} else if (news->type == NEWS_ENDED && !process->ended) {
		process->wait_status = news->value;
		process->core_note = news->length ? strndup(news->data, news->length) : NULL;
		note_end(course, process);
	} else {
		return false;
	}
	return true;
}

void course_hear(struct course *course, struct site *site, const struct packet *news)
{
	struct job *job = course->job;
	bool its_own = news->process >= 0 && news->process < job->count &&
		       job->processes[news->process].site == site;

	if (news->type == NEWS_ASSEMBLED) {
		course->assembled = true;
	} else if (news->type == NEWS_VERDICT) {
		take_verdict(course, news);
	} else if (news->type == NEWS_SIGNALLED && signal_preempts(news->value)) {
		course_preempt(course, news->value);
	} else if (news->type == NEWS_ORPHAN_FAILED) {
		job->orphan_failed |=
			course->phase == PREEMPTING && !shows_preemption(course, news->value);
	} else if (news->type == NEWS_INPUT_TAKEN) {
		course->input.unanswered = false;
	} else if (news->type == NEWS_RESERVED && (unsigned)news->process < ENDPOINT_COUNT) {
		startup_take_reservation(job, news);
	} else if (!its_own || !hear_of_process(course, &job->processes[news->process], news)) {
		kvi_error_set("the agent sent a message that makes no sense (type %d)", news->type);
		site_fail(site);
	}
}

/* How many sites are in each state. A site's failure ends the job, unless it is pre-empted. */
struct site_counts {
	int ready, idle, unfrozen, preempted;
	int busy; /* ready, and not idle */
};

static struct site_counts count_sites(struct course *course)
{
	struct job *job = course->job;
	struct site_counts counts = {0};

	for (int i = 0; i < job->site_count; i++) {
		struct site *site = &job->sites[i];

		if (site->failure.status && course->phase < PREEMPTING) {
			job->failed_site = site;
			course_stop(course, SIGTERM);
		}
		counts.ready += site->state == SITE_READY;
		counts.idle += site->idle;
		counts.busy += site->state == SITE_READY && !site->idle;
		counts.preempted += site->preempted;
		counts.unfrozen += site->state == SITE_READY && !site->frozen;
	}
	return counts;
}

/* Someone at a debugger's prompt decides when it has seen enough. */
static void end_reporting(struct course *course)
{
	const struct job *job = course->job;

	if (!job->lends_terminal && clock_now() < course->reporting_since + culprit_patience(job)) {
		enter(course, REPORTING, SETTLE_TIME);
	} else if (!job->lends_terminal || job->reader->ended) {
		course_stop(course, SIGTERM);
	} else if (course->deadline != NEVER) {
		fprintf(stderr, "\n%s: the job has failed, and ends when %s does\n",
			job->plan->program, job->reader->name);
		course->deadline = NEVER;
	}
}

/* Even an elastic job needs all its workers to start, but the news of a start can be overtaken. */
static void watch_spared(struct course *course, bool expired)
{
	if (course->failures && job_has_failed(course->job) &&
	    course->job->verdict.from_scheduler) {
		begin_reporting(course);
	} else if (!course->failures || course->assembled) {
		course->deadline = NEVER;
	} else if (expired) {
		for (int i = 0; i < course->job->count; i++)
			course->job->processes[i].spared = false;
		course_stop(course, SIGTERM);
	} else if (course->deadline == NEVER) {
		enter(course, RUNNING, REPORT_TIME);
	}
}

/* One that was dropped may be stopped or hung. One that has closed may have work of its own. */
static bool only_dropped_run(const struct job *job)
{
	for (int i = 0; i < job->count; i++) {
		const struct process *process = &job->processes[i];

		if (!process->ended && (!process->dropped || process->close_order))
			return false;
	}
	return !job->lends_terminal || job->reader->ended;
}

/* After a good end the servers and the scheduler exit by themselves, and may have more to write. */
static void watch_preemption(struct course *course, const struct site_counts *counts, bool expired)
{
	struct job *job = course->job;
	bool ended_well = job_has_ended_well(job);
	bool others_run = course->commands || course->built_ins;

	if (counts->preempted == job->site_count && !course->preempted_since)
		course->preempted_since = clock_now();

	bool settled =
		course->preempted_since && clock_now() >= course->preempted_since + SETTLE_TIME;

	if (expired) {
		job->out_of_grace = true;
		course_stop(course, SIGKILL);
	} else if (!counts->busy || (settled && !(ended_well && others_run))) {
		course_stop(course, SIGTERM);
	}
}

uint64_t course_next_time(const struct course *course)
{
	uint64_t settled = course->preempted_since + SETTLE_TIME;

	return course->preempted_since && clock_now() < settled ? min_u64(settled, course->deadline)
								: course->deadline;
}

void course_advance(struct course *course)
{
	struct site_counts counts = count_sites(course);
	int sites = course->job->site_count;
	bool expired = clock_now() >= course->deadline;
	/*
	 * The built-in roles of a job that assembled end by themselves, and their status tells
	 * whether the workers closed. If the workers never joined, they would wait in vain.
	 */
	bool awaits_built_ins = course->assembled && course->built_ins;

	if (counts.idle == sites && course->phase < FREEZING) {
		course->stop_signal = SIGTERM;
		order_stop(course);
	}
	switch (course->phase) {
	case CALLING:
		if (counts.ready == sites) {
			startup_reserve(course->job);
			enter(course, RESERVING, 0);
		}
		break;
	case RESERVING:
		if (course->job->endpoints[ENDPOINT_TORCH_STORE].port[0])
			start_all(course);
		break;
	case RUNNING:
		if (!course->commands && !awaits_built_ins)
			enter(course, SETTLING, SETTLE_TIME);
		else if (only_dropped_run(course->job))
			enter(course, SETTLING, DROPPED_TIME);
		else
			watch_spared(course, expired);
		break;
	case SETTLING:
		/* A quick worker can be gone before the scheduler has said that it joined. */
		if (awaits_built_ins)
			enter(course, RUNNING, 0);
		else if (expired)
			course_stop(course, SIGTERM);
		break;
	case REPORTING:
		if (expired || course->deadline == NEVER)
			end_reporting(course);
		break;
	case PREEMPTING:
		watch_preemption(course, &counts, expired);
		break;
	case FREEZING:
		if (expired || !counts.unfrozen)
			order_stop(course);
		break;
	case STOPPING:
		break;
	}
}
