/* The two ways in which an agent comes to be. */
#include <sys/prctl.h>
#include <sys/wait.h>
#include <termios.h>

#include "agent.h"
#include "descendants.h"
#include "packet.h"
#include "support/command.h"
#include "support/process.h"
#include "support/settings.h"

static _Noreturn void become_agent(int read_fd, int write_fd)
{
	/* Out of the parent's group, which a terminal or timeout(1) signals as a whole. */
	setsid();
	prctl(PR_SET_NAME, "kvl-agent");
	prctl(PR_SET_CHILD_SUBREAPER, 1);
	agent_serve(read_fd, write_fd);
	_exit(EXIT_SUCCESS);
}

int agent_fork(struct subprocess *agent, struct conduit *conduit)
{
	int far[2], status = conduit_open(conduit, far);
	pid_t pid = status ? -1 : fork_tied(AGENT_QUIT_SIGNAL);

	if (pid == 0) {
		conduit_close(conduit);
		become_agent(far[0], far[1]);
	}
	if (pid > 0)
		*agent = (struct subprocess){pid, .end_signal = AGENT_QUIT_SIGNAL, .errors_fd = -1};
	else if (!status)
		status = kvi_fail_errno("can't start an agent");
	close_fd(&far[0]);
	close_fd(&far[1]);
	return status;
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
	/* mpirun's variables describe the agent, as rank 0 of 1, and would mislead the job. */
	unset_variables((const char *[]){"OMPI_*", "PMI_*", "PMIX_*", NULL});
	raise_file_limit();
	prctl(PR_SET_CHILD_SUBREAPER, 1);

	sigemptyset(&signals);
	sigaddset(&signals, SIGCHLD);
	add_preempting_signals(&signals);
	sigprocmask(SIG_BLOCK, &signals, NULL);

	pid_t agent = fork_tied(AGENT_QUIT_SIGNAL);
	if (agent == 0)
		become_agent(STDIN_FILENO, STDOUT_FILENO);
	if (agent > 0)
		return guard(agent, &signals);
	kvi_error_set_errno("can't start an agent");
	return runtime_error("kvlane run");
}
