/* The two ways in which an agent comes to be. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#include "agent.h"
#include "base/error.h"
#include "descendants.h"
#include "flags.h"
#include "packet.h"
#include "process.h"

static _Noreturn void become_agent(int read_fd, int write_fd, pid_t parent)
{
	/* Out of the parent's group, which a terminal or timeout(1) signals as a whole. */
	setsid();
	prctl(PR_SET_NAME, "kvl-agent");
	prctl(PR_SET_CHILD_SUBREAPER, 1);
	prctl(PR_SET_PDEATHSIG, AGENT_QUIT_SIGNAL);
	if (getppid() == parent)
		agent_serve(read_fd, write_fd);
	_exit(EXIT_SUCCESS);
}

int agent_fork(struct remote *agent)
{
	int orders[2] = {-1, -1}, news[2] = {-1, -1};
	pid_t self = getpid();
	pid_t pid = pipe2(orders, O_CLOEXEC) || pipe2(news, O_CLOEXEC) ? -1 : fork();
	int status = pid < 0 ? kvi_fail_errno("can't start an agent") : 0;

	if (pid <= 0) {
		close_fd(&orders[1]);
		close_fd(&news[0]);
	}
	if (pid == 0)
		become_agent(orders[0], news[1], self);
	close_fd(&orders[0]);
	close_fd(&news[1]);
	*agent = (struct remote){status ? 0 : pid, orders[1], news[0], -1};
	return status;
}

/* mpirun's variables describe the agent, as rank 0 of 1, and would mislead the job's programs. */
static void forget_mpi(void)
{
	static const char *const prefixes[] = {"OMPI_", "PMI_", "PMIX_"};
	struct words names = {0};

	for (char **variable = environ; *variable; variable++)
		for (size_t i = 0; i < ARRAY_SIZE(prefixes); i++)
			if (!strncmp(*variable, prefixes[i], strlen(prefixes[i])))
				words_add(&names, "%.*s", (int)strcspn(*variable, "="), *variable);
	for (size_t i = 0; i < names.count; i++)
		unsetenv(names.items[i]);
	words_free(&names);
}

/*
 * Stays behind as the agent's guard: if the agent is killed, its orphans come to us. A cluster
 * manager knows only this process, so its signals are passed on.
 */
static int guard(pid_t agent, const sigset_t *signals)
{
	int wait_status = 0;

	while (!waitpid(agent, &wait_status, WNOHANG)) {
		int signal_number = sigwaitinfo(signals, NULL);

		if (signal_preempts(signal_number))
			kill(agent, signal_number);
	}
	descendants_kill();
	if (!WIFSIGNALED(wait_status))
		return WEXITSTATUS(wait_status);
	fprintf(stderr, "the agent was killed by signal %d\n", WTERMSIG(wait_status));
	return EXIT_FAILURE;
}

int agent_main(void)
{
	struct termios modes;
	sigset_t signals;
	pid_t self = getpid();

	fill_standard_fds();
	if (isatty(STDIN_FILENO)) {
		kvi_error_set(AGENT_FLAG " is for the launcher's own use");
		return usage_error("kvlane run");
	}
	/* mpirun and srun give us a terminal to write to, which mustn't touch the bytes. */
	if (!tcgetattr(STDOUT_FILENO, &modes)) {
		cfmakeraw(&modes);
		tcsetattr(STDOUT_FILENO, TCSANOW, &modes);
	}
	forget_mpi();
	raise_file_limit();
	signal(SIGCHLD, SIG_DFL);
	prctl(PR_SET_CHILD_SUBREAPER, 1);

	sigemptyset(&signals);
	sigaddset(&signals, SIGCHLD);
	add_preempting_signals(&signals);
	sigprocmask(SIG_BLOCK, &signals, NULL);

	pid_t agent = fork();
	if (agent == 0)
		become_agent(STDIN_FILENO, STDOUT_FILENO, self);
	if (agent > 0)
		return guard(agent, &signals);
	kvi_error_set_errno("can't start an agent");
	return runtime_error("kvlane run");
}
