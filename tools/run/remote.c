#include "remote.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"
#include "process.h"

#define GREETING "kvlane-greeting:"
#define NOT_FOUND "kvlane-not-found"

/*
 * Between single quotes, this means the same to sh, csh and fish: it has no newline, backslash,
 * single quote or exclamation mark. sh's read takes nothing beyond its line.
 */
#define START_SCRIPT                                                                               \
	"IFS= read -r k && IFS= read -r p && IFS= read -r l || exit 1; "                           \
	"PATH=${p:+$p:}$PATH; test -z \"$l\" || export LD_LIBRARY_PATH=\"$l\"; "                   \
	"test -x \"$k\" || k=$(command -v kvlane) || { echo " NOT_FOUND " >&2; exit 127; }; "      \
	"v=$(\"$k\" --version) && echo \"" GREETING "$v\" && exec \"$k\" "

enum { SSH_FAILED = 255, QUOTE_HALF = 200 };

void ssh_add_command(struct words *command, const struct host *host)
{
	words_add_all(command, "ssh", "-T", "-x", "-oBatchMode=yes", "-oConnectTimeout=10",
		      "-oClearAllForwardings=yes");
	if (host->port)
		words_add(command, "-p%u", host->port);
	if (host->user[0])
		words_add(command, "-l%s", host->user);
}

int remote_end_signal(unsigned flags)
{
	return flags & REMOTE_SHIELDED ? SIGKILL : SIGTERM;
}

static _Noreturn void become(char *const *command, int pipes[3][2], pid_t parent, unsigned flags)
{
	if (flags & REMOTE_SHIELDED)
		shield_process();
	prctl(PR_SET_PDEATHSIG, remote_end_signal(flags));
	if (getppid() != parent)
		_exit(EXIT_FAILURE);
	setsid();
	signal(SIGPIPE, SIG_DFL);
	restore_process();
	if (dup2(pipes[0][0], STDIN_FILENO) >= 0 && dup2(pipes[1][1], STDOUT_FILENO) >= 0 &&
	    dup2(pipes[2][1], STDERR_FILENO) >= 0)
		execvp(command[0], command);
	dprintf(STDERR_FILENO, "can't run %s on this machine: %m\n", command[0]);
	_exit(EXIT_NOT_FOUND);
}

/* The opening is in the pipe before its reader exists, so writing it can raise no signal. */
static int spawn(struct remote *remote, const struct words *command, const char *opening,
		 unsigned flags)
{
	int pipes[3][2] = {{-1, -1}, {-1, -1}, {-1, -1}};
	int status = words_check(command);
	pid_t self = getpid(), pid = -1;

	if (status)
		return status;
	if (pipe2(pipes[0], O_CLOEXEC | O_NONBLOCK) || pipe2(pipes[1], O_CLOEXEC) ||
	    pipe2(pipes[2], O_CLOEXEC) ||
	    write(pipes[0][1], opening, strlen(opening)) != (ssize_t)strlen(opening) ||
	    fcntl(pipes[0][0], F_SETFL, 0) || fcntl(pipes[0][1], F_SETFL, 0) || (pid = fork()) < 0)
		status = kvi_fail_errno("can't start %s", command->items[0]);
	if (pid == 0)
		become(command->items, pipes, self, flags);

	for (int fd = 0; fd < 3; fd++)
		for (int end = 0; end < 2; end++)
			if (pipes[fd][end] >= 0 && (status || end == (fd != STDIN_FILENO)))
				close(pipes[fd][end]);
	if (!status)
		*remote = (struct remote){pid, pipes[0][1], pipes[1][0], pipes[2][0]};
	return status;
}

int remote_spawn(struct remote *remote, const struct words *command)
{
	return spawn(remote, command, "", 0);
}

/* These only help to find and load the executable, so what won't go on a line is left out. */
static const char *as_line(const char *text)
{
	return text && !strchr(text, '\n') && strlen(text) < 16 * KiB ? text : "";
}

int remote_start(struct remote *remote, struct words *bootstrap, unsigned flags,
		 const char *executable, const char *arguments)
{
	const char *quote = flags & REMOTE_THROUGH_SHELL ? "'" : "";
	char self[PATH_MAX], *opening;
	int status = executable ? 0 : find_self(self);

	if (status)
		return status;
	if (asprintf(&opening, "%s\n%s\n%s\n", as_line(executable ? executable : self),
		     as_line(getenv("PATH")), as_line(getenv("LD_LIBRARY_PATH"))) < 0)
		return kvi_fail_memory("a command line");
	words_add_all(bootstrap, "/bin/sh", "-c");
	words_add(bootstrap, "%s%s%s%s", quote, START_SCRIPT, arguments, quote);
	status = spawn(remote, bootstrap, opening, flags);
	free(opening);
	return status;
}

int remote_start_ssh(struct remote *remote, const struct host *host, const char *arguments)
{
	struct words command = {0};

	ssh_add_command(&command, host);
	words_add_all(&command, "--", host->name);
	int status = remote_start(remote, &command, REMOTE_THROUGH_SHELL, NULL, arguments);
	words_free(&command);
	return status;
}

ssize_t remote_skip_greeting(const char *output, size_t length)
{
	const char *start = length ? memmem(output, length, GREETING, strlen(GREETING)) : NULL;
	const char *end = start ? memchr(start, '\n', output + length - start) : NULL;
	char theirs[64], ours[64];

	if (!end)
		return 0;
	start += strlen(GREETING);
	snprintf(theirs, sizeof(theirs), "%.*s", (int)(end - start) - (end[-1] == '\r'), start);
	snprintf(ours, sizeof(ours), "kvlane %s", kvl_version());
	kvi_text_sanitize(theirs, sizeof(theirs));
	if (strcmp(theirs, ours) != 0)
		return kvi_fail(-EPROTO,
				"it has %s, and this is %s; install one version on all hosts",
				theirs, ours);
	return end + 1 - output;
}

static const char *ssh_remedy(const char *errors)
{
	static const char *const remedies[][2] = {
		{"Permission denied", "ssh must log in without a password: run ssh-copy-id for "
				      "that host, or ssh-add for your key"},
		{"Host key verification", "connect once with ssh, to check and accept its key"},
		{"Could not resolve", "check its name in the hosts file"},
		{"Connection refused", "check that sshd runs there, on that port"},
		{"timed out", "check that the host is up"},
		{"No route to host", "check that the host is up"},
	};

	for (size_t i = 0; i < ARRAY_SIZE(remedies); i++)
		if (strstr(errors, remedies[i][0]))
			return remedies[i][1];
	return NULL;
}

/* On one line, without the rules that Open MPI and ssh draw around their messages. */
static void condense(char *line, size_t size, const char *text)
{
	*line = '\0';
	while (*(text += strspn(text, " \t\r\n"))) {
		size_t length = strcspn(text, " \t\r\n");

		if (length < 8 || strspn(text, "-@=*") < length)
			kvi_text_append(line, size, "%s%.*s", *line ? " " : "", (int)length, text);
		text += length;
	}
	kvi_text_sanitize(line, size);
}

int remote_explain(const char *bootstrap, int wait_status, const char *errors)
{
	bool ssh_failed = WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == SSH_FAILED;
	const char *remedy = ssh_failed ? ssh_remedy(errors) : NULL;
	char said[4 * KiB], self[PATH_MAX];

	if (strstr(errors, NOT_FOUND))
		return kvi_fail(-ENOENT,
				"kvlane isn't installed there: it is neither at %s nor on the PATH",
				find_self(self) ? "this one's path" : self);
	if (WIFSIGNALED(wait_status))
		kvi_error_set("%s was killed by signal %d", bootstrap, WTERMSIG(wait_status));
	else
		kvi_error_set("%s exited with status %d", bootstrap, WEXITSTATUS(wait_status));
	condense(said, sizeof(said), errors);
	/* mpirun starts with the cause, and ssh ends with it. */
	if (strlen(said) > 2 * QUOTE_HALF + 5)
		kvi_error_set("%s, saying \"%.*s ... %s\"", kvl_error(), QUOTE_HALF, said,
			      said + strlen(said) - QUOTE_HALF);
	else if (*said)
		kvi_error_set("%s, saying \"%s\"", kvl_error(), said);
	if (remedy)
		kvi_error_set("%s; %s", kvl_error(), remedy);
	return -EHOSTUNREACH;
}
