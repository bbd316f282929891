#include "forked.h"

#include "net/socket.h"
#include "subprocess.h"

int forked_start(struct forked *call, void (*work)(const void *task, int fd), const void *task,
		 uint64_t time_limit)
{
	int ends[2];

	*call = (struct forked){0};
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) < 0)
		return kvi_fail_errno("can't make a pair of sockets");

	pid_t pid = fork_tied(SIGKILL);

	if (pid == 0) {
		close(ends[0]);
		/* Whoever reads our output waits for its end, which a stuck child would put off. */
		dup2(STDERR_FILENO, STDOUT_FILENO);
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
