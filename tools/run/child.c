#include "child.h"

#include <fcntl.h>
#include <termios.h>

#include "support/process.h"
#include "support/subprocess.h"

/* The child's side of its descriptors, by the numbers that it will know them by. */
enum { FAR_ENDS = READY_FD + 1 };

static void close_streams(struct child *child)
{
	for (int channel = 0; channel < CHANNEL_COUNT; channel++)
		close_fd(&child->output_fds[channel]);
	close_fd(&child->input_fd);
	close_fd(&child->ready_fd);
}

static bool open_pipe(int *near, int *far, bool child_reads)
{
	int ends[2];

	if (pipe2(ends, O_CLOEXEC))
		return false;
	*near = ends[child_reads];
	*far = ends[!child_reads];
	return !fcntl(*near, F_SETFL, O_NONBLOCK);
}

static bool open_terminal(int *near, int *far, const struct winsize *window)
{
	*near = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC | O_NONBLOCK);
	if (*near < 0 || unlockpt(*near) ||
	    (*far = ioctl(*near, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC)) < 0) {
		close_fd(near);
		return false;
	}
	ioctl(*near, TIOCSWINSZ, window);
	return true;
}

/* stdio holds back what it writes to a pipe, but not the lines that it writes to a terminal. */
static bool open_stdout(struct child *child, int *far, const struct winsize *window)
{
	int *near = &child->output_fds[CHANNEL_OUT];
	struct termios modes;

	if (!(child->flags & SPAWN_LINES) || !open_terminal(near, far, window))
		return open_pipe(near, far, false);
	if (!tcgetattr(*far, &modes)) {
		cfmakeraw(&modes);
		tcsetattr(*far, TCSANOW, &modes);
	}
	return true;
}

static bool copy_fd(int *copy, int fd)
{
	*copy = fcntl(fd, F_DUPFD_CLOEXEC, FAR_ENDS);
	return *copy >= 0;
}

static bool open_stdin(struct child *child, int *far)
{
	if (child->flags & SPAWN_SENT_INPUT)
		return open_pipe(&child->input_fd, far, true);
	if (child->flags & SPAWN_AGENTS_INPUT)
		return copy_fd(far, STDIN_FILENO);
	*far = open("/dev/null", O_RDONLY | O_CLOEXEC);
	return *far >= 0;
}

static bool open_streams(struct child *child, int far[FAR_ENDS], const struct winsize *window)
{
	int *outputs = child->output_fds;

	if (child->flags & SPAWN_READY_FD && !open_pipe(&child->ready_fd, &far[READY_FD], false))
		return false;
	if (child->flags & SPAWN_TERMINAL)
		return open_terminal(&outputs[CHANNEL_OUT], &far[STDIN_FILENO], window) &&
		       copy_fd(&child->input_fd, outputs[CHANNEL_OUT]) &&
		       copy_fd(&far[STDOUT_FILENO], far[STDIN_FILENO]) &&
		       copy_fd(&far[STDERR_FILENO], far[STDIN_FILENO]);
	return open_stdin(child, &far[STDIN_FILENO]) &&
	       open_stdout(child, &far[STDOUT_FILENO], window) &&
	       open_pipe(&outputs[CHANNEL_ERR], &far[STDERR_FILENO], false);
}

static bool take_streams(const struct child *child, const int far[FAR_ENDS])
{
	for (int fd = 0; fd < FAR_ENDS; fd++)
		if (far[fd] >= 0 && (dup2(far[fd], fd) < 0 || fcntl(fd, F_SETFD, 0)))
			return false;
	if (child->flags & SPAWN_TERMINAL)
		return setsid() >= 0 && !ioctl(STDIN_FILENO, TIOCSCTTY, 0);
	/* A script's `kill 0` then reaches only its own children. */
	return !setpgid(0, 0);
}

/* Returns the arguments that follow the variables, or NULL. */
static char **take_variables(char **strings)
{
	for (; *strings && **strings; strings++)
		if (strchr(*strings, '=') ? putenv(*strings) : unsetenv(*strings))
			return NULL;
	errno = EINVAL;
	return strings[0] && strings[1] ? strings + 1 : NULL;
}

static _Noreturn void become(struct child *child, char **strings, const int far[FAR_ENDS])
{
	char **command = take_streams(child, far) ? take_variables(strings) : NULL;
	if (child->flags & SPAWN_SHIELDED)
		shield_process();
	if (command) {
		restore_process();
		execvp(command[0], command);
	}
	child->start_errno = errno;
	_exit(EXIT_FAILURE);
}

void child_start(struct child *child, char **strings, const struct winsize *window)
{
	int far[FAR_ENDS] = {-1, -1, -1, -1};

	child->output_fds[CHANNEL_OUT] = child->output_fds[CHANNEL_ERR] = -1;
	child->input_fd = child->ready_fd = -1;

	/* The signal is for when the agent and its parent are killed together. */
	pid_t pid = open_streams(child, far, window) ? fork_tied(SIGKILL) : -1;
	if (pid == 0)
		become(child, strings, far);
	if (pid < 0) {
		child->start_errno = errno;
		close_streams(child);
	} else {
		child->pid = pid;
	}
	for (int fd = 0; fd < FAR_ENDS; fd++)
		close_fd(&far[fd]);
}
