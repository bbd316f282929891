#include "subprocess.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>

#include "process.h"

/* A process that is stuck in a driver outlives SIGKILL, and must not take us with it. */
#define TIME_TO_DIE (2 * SECOND)

/* More than any pipe holds. What a process leaves behind may go on writing for ever. */
enum { LAST_READS = 256 };

pid_t fork_tied(int signal_number)
{
	pid_t parent = getpid(), pid = fork();

	if (pid == 0) {
		prctl(PR_SET_PDEATHSIG, signal_number);
		if (getppid() != parent)
			_exit(EXIT_FAILURE);
	}
	return pid;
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

static void block_preempting_signals(void)
{
	sigset_t signals;

	sigemptyset(&signals);
	add_preempting_signals(&signals);
	sigprocmask(SIG_BLOCK, &signals, NULL);
}

static _Noreturn void become(char **command, char **environment, const int fds[3], unsigned flags)
{
	if (flags & SUBPROCESS_SHIELDED)
		shield_process();
	if (flags & SUBPROCESS_DETACHED)
		setsid();
	signal(SIGPIPE, SIG_DFL);
	restore_process();
	if (flags & SUBPROCESS_SHIELDED)
		block_preempting_signals();
	for (int fd = 0; fd <= STDERR_FILENO; fd++)
		if (dup2(fds[fd] < 0 ? open("/dev/null", O_RDWR | O_CLOEXEC) : fds[fd], fd) < 0)
			_exit(EXIT_CANT_RUN);
	execvpe(command[0], command, environment ? environment : environ);
	dprintf(STDERR_FILENO, "can't run %s on this machine: %m\n", command[0]);
	_exit(EXIT_NOT_FOUND);
}

int subprocess_start(struct subprocess *process, const struct words *command, char **environment,
		     const int streams[2], unsigned flags)
{
	int end_signal = flags & SUBPROCESS_SHIELDED ? SIGINT : SIGTERM;
	int errors[2] = {-1, -1}, status = words_check(command);
	pid_t pid = status || pipe2(errors, O_CLOEXEC) ? -1 : fork_tied(end_signal);

	if (pid == 0)
		become(command->items, environment, (int[]){streams[0], streams[1], errors[1]},
		       flags);
	if (pid < 0 && !status)
		status = kvi_fail_errno("can't start %s", command->items[0]);
	if (status)
		close_fd(&errors[0]);
	else
		fcntl(errors[0], F_SETFL, O_NONBLOCK);
	close_fd(&errors[1]);
	*process = (struct subprocess){status ? 0 : pid, .flags = flags, .end_signal = end_signal,
				       .errors_fd = errors[0]};
	return status;
}

bool subprocess_read_errors(struct subprocess *process)
{
	char text[2 * sizeof(process->errors)];
	size_t kept = strlen(process->errors);
	ssize_t length = read(process->errors_fd, text + kept, sizeof(text) - kept - 1);

	if (length == 0 || (length < 0 && errno != EAGAIN && errno != EINTR))
		close_fd(&process->errors_fd);
	if (length <= 0)
		return false;
	if (process->flags & SUBPROCESS_ECHOED)
		fwrite(text + kept, 1, length, stderr);
	memcpy(text, process->errors, kept);
	kept += length;
	text[kept] = '\0';
	kvi_text_copy(process->errors, sizeof(process->errors),
		      text + kept - min_u64(kept, sizeof(process->errors) - 1));
	return true;
}

void subprocess_stop(const struct subprocess *process)
{
	if (process->pid)
		kill(process->pid, process->end_signal);
}

bool subprocess_reap(struct subprocess *process)
{
	if (!process->pid || waitpid(process->pid, &process->wait_status, WNOHANG) <= 0)
		return false;
	process->pid = 0;
	return true;
}

void subprocess_finish(struct subprocess *process, uint64_t deadline)
{
	if (process->pid)
		process->wait_status = end_child(process->pid, deadline);
	process->pid = 0;
	for (int reads = 0; reads < LAST_READS && subprocess_read_errors(process);)
		reads++;
	close_fd(&process->errors_fd);
}
