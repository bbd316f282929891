#include "forked.h"

#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "net/socket.h"

/* A process that is stuck in a driver outlives SIGKILL, and must not take us with it. */
#define TIME_TO_DIE (2 * SECOND)

int forked_start(struct forked *call, void (*work)(const void *task, int fd), const void *task,
		 uint64_t time_limit)
{
	pid_t parent = getpid();
	int ends[2];

	*call = (struct forked){0};
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) < 0)
		return kvi_fail_errno("can't make a pair of sockets");

	pid_t pid = fork();

	if (pid == 0) {
		close(ends[0]);
		/* Whoever reads our output waits for its end, which a stuck child would put off. */
		dup2(STDERR_FILENO, STDOUT_FILENO);
		if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent)
			work(task, ends[1]);
		_exit(EXIT_SUCCESS);
	}

	int status = pid < 0 ? kvi_fail_errno("can't start a process") : 0;

	close(ends[1]);
	if (status)
		close(ends[0]);
	else
		*call = (struct forked){pid, ends[0], time_limit, clock_now() + time_limit};
	return status;
}

void forked_reply(int fd, const void *answer, size_t bytes)
{
	kvi_socket_send(fd, answer, bytes, NEVER);
}

static bool reap_by(pid_t pid, uint64_t deadline, int *ending)
{
	while (waitpid(pid, ending, WNOHANG) == 0) {
		if (clock_now() >= deadline)
			return false;
		poll(NULL, 0, 1);
	}
	return true;
}

int end_child(pid_t pid, uint64_t deadline)
{
	int ending = 0;

	if (!reap_by(pid, deadline, &ending)) {
		kill(pid, SIGKILL);
		reap_by(pid, clock_now() + TIME_TO_DIE, &ending);
	}
	return ending;
}

static int finish(struct forked *call)
{
	int ending = end_child(call->pid, 0);

	close(call->fd);
	call->pid = 0;
	return ending;
}

int forked_receive(struct forked *call, void *answer, size_t bytes)
{
	int status = kvi_socket_receive(call->fd, answer, bytes, call->deadline);

	if (!status)
		return 0;

	int ending = finish(call);

	if (status == -ETIMEDOUT)
		return kvi_fail(status, "no answer in %g s", in_seconds(call->time_limit));
	if (WIFSIGNALED(ending))
		return kvi_fail(-ECHILD, "its process died: %s", strsignal(WTERMSIG(ending)));
	return kvi_fail(-ECHILD, "its process exited with status %d", WEXITSTATUS(ending));
}

void forked_stop(struct forked *call)
{
	if (call->pid)
		finish(call);
}

int forked_run(void (*work)(const void *task, int fd), const void *task, uint64_t time_limit,
	       void *answer, size_t bytes)
{
	struct forked call;
	int status = forked_start(&call, work, task, time_limit);

	if (!status)
		status = forked_receive(&call, answer, bytes);
	forked_stop(&call);
	return status;
}
