#include "grace.h"

#include <poll.h>
#include <stdatomic.h>

#include "support/process.h"

static struct {
	const char *program;
	uint64_t grace;
	sigset_t signals;
	atomic_bool job_started;
} watch;

static _Noreturn void die_of(int signal_number)
{
	restore_process();
	raise(signal_number);
	_exit(EXIT_SIGNALLED + signal_number); /* a container's pid 1 survives that */
}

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

int grace_watch(const char *program, uint64_t grace)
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

void grace_note_job_started(void)
{
	watch.job_started = true;
}
