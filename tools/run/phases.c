#include "phases.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "environment.h"

#define SETTLE_TIME (250 * MILLISECOND)
#define REPORT_TIME SECOND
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

static const char *chosen_interface(void)
{
	const char *interface = getenv("KVLANE_INTERFACE");

	if (!interface || !*interface)
		interface = getenv("DMLC_INTERFACE");
	return interface ? interface : "";
}

static void reserve_for_scheduler(struct course *course)
{
	const struct job *job = course->job;
	const struct host_port *given = &job->plan->scheduler;
	struct site *schedulers = job->processes[0].site;
	struct words strings = {0};

	words_add_all(&strings, given->host, chosen_interface());
	for (int i = 0; i < job->site_count; i++)
		if (&job->sites[i] != schedulers)
			words_add(&strings, "%s", site_address(&job->sites[i]));
	conduit_send_strings(&schedulers->conduit,
			     PACKET(ORDER_RESERVE, ENDPOINT_SCHEDULER, given->port), &strings);
	enter(course, RESERVING, 0);
}

/* Worker 0 runs it, on the network by which it reaches the scheduler. */
static void reserve_for_torch_store(const struct job *job)
{
	const char *scheduler = job->endpoints[ENDPOINT_SCHEDULER].host;
	struct site *site = job_workers(job)->site;
	struct words strings = {0};

	words_add_all(&strings, site == job->processes[0].site ? scheduler : "", chosen_interface(),
		      scheduler);
	conduit_send_strings(&site->conduit, PACKET(ORDER_RESERVE, ENDPOINT_TORCH_STORE), &strings);
}

static void take_reservation(struct job *job, const struct packet *news)
{
	struct endpoint *endpoint = &job->endpoints[news->process];

	snprintf(endpoint->host, HOST_MAX, "%.*s", (int)news->length, news->data);
	snprintf(endpoint->port, sizeof(endpoint->port), "%d", news->value);
	if (news->process == ENDPOINT_SCHEDULER)
		reserve_for_torch_store(job);
}

static int *running_count(struct course *course, const struct process *process)
{
	return process->built_in ? &course->built_ins : &course->commands;
}

static void start_all(struct course *course)
{
	const struct job *job = course->job;
	bool interactive = isatty(STDOUT_FILENO);

	job_number_workers(course->job);
	course_order_window(course);
	for (int i = 0; i < job->count; i++) {
		const struct process *process = &job->processes[i];
		struct site *site = process->site;
		struct words strings = {0};
		int flags = process == job->reader ? input_open(&course->input, job) : 0;

		if (interactive && !process->built_in)
			flags |= SPAWN_LINES;
		if (process->built_in && process->role == KVL_ROLE_SCHEDULER)
			flags |= SPAWN_READY_FD;
		add_forwarded_variables(&strings, job->plan, !site_is_local(site));
		add_process_variables(&strings, job, process);
		words_add_all(&strings, "");
		add_process_command(&strings, job, process, site->facts.items[SITE_EXECUTABLE]);
		conduit_send_strings(&site->conduit, PACKET(ORDER_SPAWN, i, flags), &strings);
		++*running_count(course, process);
	}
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

static void note_end(struct course *course, struct process *process)
{
	process->ended = true;
	--*running_count(course, process);
	if (process == course->job->reader)
		input_close(&course->input);
	bool told_to = course->phase >= FREEZING || process->site->failure.status;
	if (told_to || (!process->wait_status && !process->start_errno))
		return;

	process->failure_order = ++course->failures;
	/* If an elastic job can't go on without it after all, the scheduler fails next. */
	process->spared = course->job->plan->elastic && process->role == KVL_ROLE_WORKER &&
			  !process->start_errno;
	if (process->start_errno)
		course_stop(course, SIGTERM);
	else if (course->phase != REPORTING && !process->spared)
		enter(course, REPORTING, REPORT_TIME);
}

/* Returns whether the news made sense. */
static bool hear_of_process(struct course *course, struct process *process,
			    const struct packet *news)
{
	if (news->type == NEWS_OUTPUT && news->value >= 0 && news->value < CHANNEL_COUNT) {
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
	} else if (news->type == NEWS_INPUT_TAKEN) {
		course->input.unanswered = false;
	} else if (news->type == NEWS_RESERVED && (unsigned)news->process < ENDPOINT_COUNT) {
		take_reservation(job, news);
	} else if (!its_own || !hear_of_process(course, &job->processes[news->process], news)) {
		kvi_error_set("the agent sent a message that makes no sense (type %d)", news->type);
		site_fail(site);
	}
}

/* How many sites are ready, idle and still to freeze. A site's failure ends the job. */
struct census {
	int ready, idle, unfrozen;
};

static struct census survey_sites(struct course *course)
{
	struct job *job = course->job;
	struct census census = {0};

	for (int i = 0; i < job->site_count; i++) {
		struct site *site = &job->sites[i];

		if (site->failure.status && course->phase < FREEZING) {
			job->failed_site = site;
			course_stop(course, SIGTERM);
		}
		census.ready += site->state == SITE_READY;
		census.idle += site->idle;
		census.unfrozen += site->state == SITE_READY && !site->frozen;
	}
	return census;
}

/* Someone at a debugger's prompt decides when it has seen enough. */
static void end_reporting(struct course *course)
{
	const struct job *job = course->job;

	if (!job->lends_terminal || job->reader->ended) {
		course_stop(course, SIGTERM);
	} else if (course->deadline != NEVER) {
		fprintf(stderr, "\n%s: the job has failed, and ends when %s does\n",
			job->plan->program, job->reader->name);
		course->deadline = NEVER;
	}
}

/* Even an elastic job needs all its workers to start, but the news of a start can be overtaken. */
static void watch_early_loss(struct course *course, bool expired)
{
	if (!course->failures || course->assembled || course->job->plan->all_roles) {
		course->deadline = NEVER;
	} else if (expired) {
		for (int i = 0; i < course->job->count; i++)
			course->job->processes[i].spared = false;
		course_stop(course, SIGTERM);
	} else if (course->deadline == NEVER) {
		enter(course, RUNNING, REPORT_TIME);
	}
}

void course_advance(struct course *course)
{
	struct census census = survey_sites(course);
	int sites = course->job->site_count;
	bool expired = clock_now() >= course->deadline;
	/*
	 * The built-in roles of a job that assembled end by themselves, and their status tells
	 * whether the workers closed. If the workers never joined, they would wait in vain.
	 */
	bool awaits_built_ins = course->assembled && course->built_ins;

	if (census.idle == sites && course->phase < FREEZING) {
		course->stop_signal = SIGTERM;
		order_stop(course);
	}
	switch (course->phase) {
	case CALLING:
		if (census.ready == sites)
			reserve_for_scheduler(course);
		break;
	case RESERVING:
		if (course->job->endpoints[ENDPOINT_TORCH_STORE].port[0])
			start_all(course);
		break;
	case RUNNING:
		if (!course->commands && !awaits_built_ins)
			enter(course, SETTLING, SETTLE_TIME);
		else
			watch_early_loss(course, expired);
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
	case FREEZING:
		if (expired || !census.unfrozen)
			order_stop(course);
		break;
	case STOPPING:
		break;
	}
}
