#include "process.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>

static const int preempting[] = {SIGTERM, SIGUSR1, SIGUSR2};

static struct rlimit original_file_limit;

const char *find_self(void)
{
	static char path[PATH_MAX];

	if (realpath("/proc/self/exe", path))
		return path;
	kvi_error_set_errno("can't find this executable");
	return NULL;
}

void fill_standard_fds(void)
{
	int fd;

	do
		fd = open("/dev/null", O_RDWR);
	while (fd >= 0 && fd <= STDERR_FILENO);
	if (fd >= 0)
		close(fd);
}

void raise_file_limit(void)
{
	struct rlimit *limit = &original_file_limit;

	if (!getrlimit(RLIMIT_NOFILE, limit))
		setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit->rlim_max, limit->rlim_max});
}

int take_signals(void)
{
	/* With the last two blocked, the write or read that would raise them fails instead. */
	static const int taken[] = {SIGCHLD, SIGINT,  SIGTERM,  SIGUSR1, SIGUSR2, SIGQUIT,
				    SIGTSTP, SIGCONT, SIGWINCH, SIGPIPE, SIGTTIN};
	struct sigaction hangup;
	sigset_t signals;

	sigemptyset(&signals);
	for (size_t i = 0; i < ARRAY_SIZE(taken); i++) {
		/* Had it been ignored, the job would inherit that. */
		signal(taken[i], SIG_DFL);
		sigaddset(&signals, taken[i]);
	}
	/* Under nohup, the job is meant to outlive the terminal. */
	if (!sigaction(SIGHUP, NULL, &hangup) && hangup.sa_handler != SIG_IGN)
		sigaddset(&signals, SIGHUP);
	sigprocmask(SIG_BLOCK, &signals, NULL);

	int fd = signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
	return fd < 0 ? kvi_fail_errno("can't watch for signals") : fd;
}

int next_signal(int signal_fd)
{
	struct signalfd_siginfo info;

	return read(signal_fd, &info, sizeof(info)) == sizeof(info) ? (int)info.ssi_signo : 0;
}

bool signal_ends_job(int signal_number)
{
	return signal_number == SIGINT || signal_number == SIGHUP || signal_number == SIGQUIT;
}

void add_preempting_signals(sigset_t *signals)
{
	for (size_t i = 0; i < ARRAY_SIZE(preempting); i++)
		sigaddset(signals, preempting[i]);
}

bool signal_preempts(int signal_number)
{
	for (size_t i = 0; i < ARRAY_SIZE(preempting); i++)
		if (preempting[i] == signal_number)
			return true;
	return false;
}

void shield_process(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(preempting); i++)
		signal(preempting[i], SIG_IGN);
}

bool is_shield(uint64_t ignored)
{
	for (size_t i = 0; i < ARRAY_SIZE(preempting); i++)
		if (!(ignored >> (preempting[i] - 1) & 1))
			return false;
	return true;
}

void restore_process(void)
{
	sigset_t none;

	if (original_file_limit.rlim_max)
		setrlimit(RLIMIT_NOFILE, &original_file_limit);
	sigemptyset(&none);
	pthread_sigmask(SIG_SETMASK, &none, NULL);
}

_Noreturn void die_of(int signal_number)
{
	restore_process();
	raise(signal_number);
	_exit(EXIT_SIGNALLED + signal_number); /* a container's pid 1 survives that */
}
