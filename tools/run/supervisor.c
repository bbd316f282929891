#include "supervisor.h"

#include <poll.h>

#include "bootstrap.h"
#include "phases.h"
#include "support/process.h"

enum {
	LEAST_PATIENCE = 3,
	/* An agent can be silent for some seconds while it kills what won't stop. */
	STOPPING_PATIENCE = 10,
	NOTICE_BEATS = 15,
	/* More than any pipe holds. */
	LAST_READS = 256,
};

enum { POLL_SIGNALS, POLL_RELAY, POLL_INPUT, POLL_SITES };
enum { POLL_NEWS, POLL_ORDERS, POLL_ERRORS, POLLS_PER_SITE };

struct supervisor {
	struct course course;
	struct pollfd *polls;
	int called; /* how many sites were started; poll refuses more entries than descriptors */
	int signal_fd;
	int ending_signal;
	bool holding;
	uint64_t next_beat;
	int beats;
	int patience, start_patience; /* in beats; 0 is endless */
};

/* Agents are given as long as the job's own nodes are. */
static int beats_of(const char *variable, int fallback)
{
	const char *value = getenv(variable);
	uint64_t time;
	char text[32];

	if (!value || !kvi_text_trim(text, sizeof(text), value) || !kvi_parse_seconds(text, &time))
		return fallback;
	return time ? (int)clamp_u64(div_up(time, BEAT_TIME), LEAST_PATIENCE, INT_MAX) : 0;
}

static bool hear_site(struct course *course, struct site *site)
{
	struct packet news;
	bool any = site_receive(site);

	while (site_take_news(site, &news))
		course_hear(course, site, &news);
	return any;
}

static void reap_sites(struct course *course)
{
	for (int i = 0; i < course->job->site_count; i++) {
		struct site *site = &course->job->sites[i];

		if (!subprocess_reap(&site->process))
			continue;
		for (int reads = 0; reads < LAST_READS && hear_site(course, site);)
			reads++;
		site_conclude(site);
	}
}

static void flush_orders(const struct job *job)
{
	for (int i = 0; i < job->site_count; i++)
		conduit_flush(&job->sites[i].conduit);
}

/* A second signal is from someone who won't wait for a host that doesn't answer. */
static void end_by_signal(struct supervisor *supervisor, int signal_number)
{
	const struct job *job = supervisor->course.job;
	bool is_second = supervisor->ending_signal || supervisor->course.preempting_signal;

	for (int i = 0; i < job->site_count && is_second; i++)
		if (!site_is_local(&job->sites[i]) && job->sites[i].conduit.silent_beats > 1)
			site_abandon(&job->sites[i]);
	if (!supervisor->ending_signal)
		supervisor->ending_signal = signal_number;
	course_stop(&supervisor->course, signal_number);
}

/* The time doesn't count against the phase, which may be the workers' grace period. */
static void suspend(struct course *course)
{
	uint64_t since = clock_now();

	course_order_all(course, PACKET(ORDER_SUSPEND, 0, true));
	flush_orders(course->job);
	raise(SIGSTOP);
	course_order_all(course, PACKET(ORDER_SUSPEND, 0, false));
	if (course->deadline != NEVER)
		course->deadline += clock_now() - since;
}

static void hear_signals(struct supervisor *supervisor)
{
	struct course *course = &supervisor->course;

	for (int signal_number; (signal_number = next_signal(supervisor->signal_fd));) {
		if (signal_number == SIGCHLD) {
			reap_sites(course);
		} else if (signal_number == SIGWINCH) {
			course_order_window(course);
		} else if (signal_number == SIGTSTP) {
			suspend(course);
		} else if (signal_preempts(signal_number) && course->phase < FREEZING) {
			course_preempt(course, signal_number);
		} else if (signal_preempts(signal_number) || signal_ends_job(signal_number)) {
			end_by_signal(supervisor, signal_number);
		}
	}
}

/* The agents hold back output while our reader is behind, so that none of it piles up here. */
static void hear_relay(struct supervisor *supervisor)
{
	struct course *course = &supervisor->course;
	enum relay_state state = relay_state(course->relay);

	if (supervisor->holding != (state == RELAY_BEHIND)) {
		supervisor->holding = state == RELAY_BEHIND;
		course_order_all(course, PACKET(ORDER_HOLD, 0, supervisor->holding));
	}
	/* What pre-empts the job may end our reader too, and the workers must still save. */
	if (state == RELAY_READER_GONE && !supervisor->ending_signal &&
	    !course->preempting_signal) {
		supervisor->ending_signal = SIGPIPE;
		/* Python, for one, ignores SIGPIPE. */
		course_stop(course, SIGTERM);
	}
}

static void mind_late_site(const struct supervisor *supervisor, struct site *site, bool first)
{
	const char *bootstrap = bootstrap_name(site->launcher);

	if (supervisor->beats == supervisor->start_patience &&
	    !bootstrap_may_queue(site->launcher)) {
		kvi_error_set("%s hasn't started kvlane there in %d s (start_timeout)", bootstrap,
			      supervisor->beats);
		site_fail(site);
	} else if (supervisor->beats == NOTICE_BEATS && first) {
		fprintf(stderr, "%s: still waiting for %s to start kvlane on %s\n%s",
			supervisor->course.job->plan->program, bootstrap, site_name(site),
			site->process.errors);
	}
}

/* Silence is counted in our own beats, so time that we spent suspended is held against nobody. */
static void beat(struct supervisor *supervisor)
{
	const struct job *job = supervisor->course.job;
	int patience = supervisor->patience, late = 0;

	if (supervisor->course.phase == STOPPING)
		patience = (int)min_u64(patience ? patience : INT_MAX, STOPPING_PATIENCE);
	supervisor->next_beat = clock_now() + BEAT_TIME;
	supervisor->beats++;
	supervisor->course.input.resting = false;
	for (int i = 0; i < job->site_count; i++) {
		struct site *site = &job->sites[i];

		if (site->state == SITE_CALLED)
			mind_late_site(supervisor, site, !late++);
		site_beat(site, site_is_local(site) ? 0 : patience);
	}
}

/* Returns whether any site is left to wait for. */
static bool fill_polls(const struct supervisor *supervisor)
{
	const struct course *course = &supervisor->course;
	struct pollfd *polls = supervisor->polls;
	bool any = false;

	polls[POLL_SIGNALS] = (struct pollfd){supervisor->signal_fd, POLLIN, 0};
	polls[POLL_RELAY] = (struct pollfd){relay_fd(course->relay), POLLIN, 0};
	polls[POLL_INPUT] = (struct pollfd){input_fd(&course->input), POLLIN, 0};
	polls += POLL_SITES;
	for (int i = 0; i < course->job->site_count; i++, polls += POLLS_PER_SITE) {
		const struct site *site = &course->job->sites[i];

		polls[POLL_NEWS] = (struct pollfd){site->conduit.read_fd, POLLIN, 0};
		polls[POLL_ORDERS] =
			(struct pollfd){conduit_blocked_fd(&site->conduit), POLLOUT, 0};
		polls[POLL_ERRORS] = (struct pollfd){site->process.errors_fd, POLLIN, 0};
		any |= site->process.pid != 0;
	}
	return any;
}

static bool supervise_once(struct supervisor *supervisor)
{
	struct course *course = &supervisor->course;
	const struct job *job = course->job;
	struct pollfd *polls = supervisor->polls;

	course_advance(course);
	flush_orders(job);
	if (!fill_polls(supervisor))
		return false;
	poll(polls, POLL_SITES + supervisor->called * POLLS_PER_SITE,
	     milliseconds_until(min_u64(supervisor->next_beat, course_next_time(course))));

	if (polls[POLL_INPUT].revents)
		input_send(&course->input);
	for (int i = 0; i < job->site_count; i++) {
		const struct pollfd *own = &polls[POLL_SITES + i * POLLS_PER_SITE];

		if (own[POLL_NEWS].revents)
			hear_site(course, &job->sites[i]);
		if (own[POLL_ERRORS].revents)
			subprocess_read_errors(&job->sites[i].process);
	}
	if (polls[POLL_SIGNALS].revents)
		hear_signals(supervisor);
	hear_relay(supervisor);
	if (clock_now() >= supervisor->next_beat)
		beat(supervisor);
	return true;
}

int supervise(struct job *job, struct relay *relay, int signal_fd)
{
	struct supervisor supervisor = {
		.course = {.job = job, .relay = relay, .phase = CALLING, .deadline = NEVER},
		.polls = calloc(POLL_SITES + job->site_count * POLLS_PER_SITE,
				sizeof(struct pollfd)),
		.signal_fd = signal_fd,
		.next_beat = clock_now() + BEAT_TIME,
		.patience = beats_of("KVLANE_PEER_TIMEOUT", 60),
		.start_patience = beats_of("KVLANE_START_TIMEOUT", 300),
	};
	int status = 0;

	if (!supervisor.polls)
		return kvi_fail_memory("the list of hosts");
	/* This machine's agent is forked first: before any thread or other site's pipes. */
	for (int i = 0; i < job->site_count && !status; i++) {
		site_start(&job->sites[i], job->plan, supervisor.patience);
		status = job->sites[i].failure.status;
		supervisor.called += !status;
	}
	struct failure failure = {0};
	if ((status = relay_start(relay))) {
		keep_failure(&failure, status);
		course_stop(&supervisor.course, SIGTERM);
	}
	while (supervise_once(&supervisor))
		continue;
	input_close(&supervisor.course.input);
	free(supervisor.polls);
	if (status)
		return kvi_failure_raise(&failure);
	return supervisor.ending_signal ? supervisor.ending_signal
					: supervisor.course.preempting_signal;
}
