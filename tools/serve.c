/*
 * `kvlane scheduler` and `kvlane server`. A cluster manager pre-empts a job by signalling every
 * process, and the workers can save only while these serve on. So TERM, USR1 and USR2 end them
 * after a delay.
 */
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>

#include "commands.h"
#include "support/command.h"
#include "support/process.h"

static const char usage[] =
	"Usage: kvlane scheduler [FLAG]...\n"
	"   or: kvlane server [FLAG]...\n"
	"Serves one job in that role, and exits when it ends: with 0, or 1 if it failed.\n"
	"The job is described by flags, or by KVLANE_* or DMLC_* variables.\n"
	"\n"
	"      --ready-fd FD    write a newline there, and close it, once all have joined\n"
	"      --grace SECONDS  how long to serve a running job after TERM, USR1 or USR2,\n"
	"                       so that its workers can save; default 30, 0 is no limit\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane scheduler --scheduler node0:9091 --workers 8 --servers 2\n"
	"  kvlane server --scheduler node0:9091 --workers 8 --servers 2 --lanes 4\n";

static const char *const excluded[] = {"role", "observer", NULL};

static struct {
	const char *program;
	uint64_t grace;
	sigset_t signals;
	atomic_bool job_started; /* until then there is nothing to save, and no delay */
} watch;

/* A stalled reader mustn't keep us from ending. */
static bool can_print(void)
{
	struct pollfd errors = {STDERR_FILENO, POLLOUT, 0};

	return poll(&errors, 1, 0) > 0 && errors.revents == POLLOUT;
}

/* Returns 0 at the deadline. */
static int await_signal(uint64_t deadline)
{
	for (uint64_t now; (now = clock_now()) < deadline;) {
		uint64_t left = deadline - now;
		struct timespec time = {(time_t)(left / SECOND), (long)(left % SECOND)};
		int signal_number =
			sigtimedwait(&watch.signals, NULL, deadline == NEVER ? NULL : &time);

		if (signal_number > 0)
			return signal_number;
	}
	return 0;
}

static void *watch_signals(void *unused)
{
	uint64_t deadline = NEVER;
	uint32_t seen = 0;
	int last = 0;

	(void)unused;
	for (int signal_number; (signal_number = await_signal(deadline));) {
		if (signal_number == SIGINT || !watch.job_started)
			die_of(signal_number);
		/* A manager may send one several times, as to a process and to its group. */
		if (seen & 1U << signal_number)
			continue;
		seen |= 1U << signal_number;
		last = signal_number;
		deadline = deadline_after(clock_now(), watch.grace);
		if (can_print())
			dprintf(STDERR_FILENO,
				"%s: got signal %d (%s); serving until the job ends (--grace)\n",
				watch.program, last, strsignal(last));
	}
	if (can_print())
		dprintf(STDERR_FILENO,
			"%s: the job hasn't ended in %g s (--grace), and may not have saved\n",
			watch.program, in_seconds(watch.grace));
	die_of(last);
}

/* Before the process has threads. Signals that it ignores stay ignored. A grace of 0 is endless. */
static int watch_for_preemption(const char *program, uint64_t grace)
{
	struct thread thread = {0};

	watch.program = program;
	watch.grace = grace;
	sigemptyset(&watch.signals);
	for (int signal_number = 1; signal_number < SIGRTMIN; signal_number++) {
		struct sigaction action;

		if ((signal_preempts(signal_number) || signal_number == SIGINT) &&
		    !sigaction(signal_number, NULL, &action) && action.sa_handler != SIG_IGN)
			sigaddset(&watch.signals, signal_number);
	}
	pthread_sigmask(SIG_BLOCK, &watch.signals, NULL);

	int status = kvi_thread_start(&thread, "kvl-signals", watch_signals, NULL);

	if (!status)
		pthread_detach(thread.id);
	return status;
}

static int check_settings(const char *role, int ready_fd)
{
	struct options options;

	if (ready_fd >= 0 && fcntl(ready_fd, F_GETFD) < 0)
		return kvi_fail_errno("--ready-fd %d", ready_fd);
	/* Any warnings are left to kvl_open. */
	return kvi_options_load(&options, (const char *[]){role, "log=off", NULL});
}

int command_serve(int argc, char **argv)
{
	static struct phrase program; /* the thread that watches for signals outlives this call */
	struct phrase role = phrase_of("role=%s", argv[0]);
	uint64_t grace = DEFAULT_GRACE;
	int ready_fd = -1;
	const struct flag flags[] = {
		{"ready-fd", .number = &ready_fd, .high = INT_MAX},
		{"grace", .nanoseconds = &grace},
		{0},
	};
	kvl_node *node;

	program = phrase_of("kvlane %s", argv[0]);
	command_parse(&(struct command){program.text, usage, flags, .without_options = excluded},
		      argc, argv);
	if (check_settings(role.text, ready_fd))
		return usage_error(program.text);
	if (watch_for_preemption(program.text, grace) ||
	    kvl_open(&node, (const char *[]){role.text, NULL}))
		return runtime_error(program.text);
	watch.job_started = true;
	if (ready_fd >= 0) {
		dprintf(ready_fd, "\n");
		close(ready_fd);
	}
	return close_and_report(node, kvl_serve(node), program.text);
}
