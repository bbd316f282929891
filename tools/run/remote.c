#include "remote.h"

#include <sys/mman.h>

#include "support/process.h"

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

enum { SSH_FAILED = 255, CONNECT_SECONDS = 10, QUOTE_HALF = 200, BANNER_MAX = MiB };

static void add_port_and_user(struct words *command, const struct host *host)
{
	if (host->port)
		words_add(command, "-p%u", host->port);
	if (host->user[0])
		words_add(command, "-l%s", host->user);
}

/* ssh's ConnectTimeout for that host, or -1 if its configuration sets none or can't be read. */
static int configured_connect_timeout(const struct host *host)
{
	struct words query = {0};
	struct subprocess ssh;
	int fd = memfd_create("ssh -G", MFD_CLOEXEC), seconds = -1;
	FILE *answer = fd < 0 ? NULL : fdopen(fd, "r");

	if (!answer) {
		close_fd(&fd);
		return -1;
	}
	words_add_all(&query, "ssh", "-G");
	add_port_and_user(&query, host);
	words_add_all(&query, "--", host->name);
	if (!subprocess_start(&ssh, &query, NULL, (int[]){-1, fd}, SUBPROCESS_DETACHED))
		subprocess_finish(&ssh, clock_now() + CONNECT_SECONDS * SECOND);
	words_free(&query);
	rewind(answer);
	for (char line[256], value[16]; seconds < 0 && fgets(line, sizeof(line), answer);)
		if (sscanf(line, "connecttimeout %15s", value) == 1 &&
		    !kvi_parse_int(value, 0, INT_MAX, &seconds))
			seconds = -1;
	fclose(answer);
	return seconds;
}

int ssh_add_command(struct words *command, const struct host *host)
{
	int seconds = configured_connect_timeout(host);

	words_add_all(command, "ssh", "-T", "-x", "-oBatchMode=yes", "-oClearAllForwardings=yes");
	/* An option on the command line would override the user's. */
	if (seconds < 0)
		words_add(command, "-oConnectTimeout=%d", CONNECT_SECONDS);
	add_port_and_user(command, host);
	return seconds < 0 ? CONNECT_SECONDS : seconds;
}

/* These only help to find and load the executable, so what won't go on a line is left out. */
static const char *as_line(const char *text)
{
	return text && !strchr(text, '\n') && strlen(text) < 16 * KiB ? text : "";
}

int remote_start(struct subprocess *process, struct conduit *conduit,
		 const struct remote_command *command)
{
	const char *executable = command->executable ? command->executable : find_self();
	const char *quote = command->through_shell ? "'" : "";
	int far[2], status = conduit_open(conduit, far);

	words_add_all(command->bootstrap, "/bin/sh", "-c");
	words_add(command->bootstrap, "%s%s%s%s", quote, START_SCRIPT, command->arguments, quote);
	/* The script's three lines are in the pipe before it can end, so they raise no signal. */
	if (!status && dprintf(conduit->write_fd, "%s\n%s\n%s\n", as_line(executable),
			       as_line(getenv("PATH")), as_line(getenv("LD_LIBRARY_PATH"))) < 0)
		status = kvi_fail_errno("can't write to a pipe");
	if (!status)
		status = subprocess_start(process, command->bootstrap, NULL, far,
					  SUBPROCESS_DETACHED |
						  (command->shielded ? SUBPROCESS_SHIELDED : 0));
	close_fd(&far[0]);
	close_fd(&far[1]);
	return status;
}

int remote_take_greeting(struct queue *output)
{
	const char *text = output->bytes;
	const char *start =
		output->end ? memmem(text, output->end, GREETING, strlen(GREETING)) : NULL;
	const char *end = start ? memchr(start, '\n', text + output->end - start) : NULL;

	if (!end && output->end > BANNER_MAX)
		return kvi_fail(-EBADMSG, "the login scripts there print without end");
	if (!end)
		return 0;
	start += strlen(GREETING);

	struct phrase theirs = phrase_of("%.*s", (int)(end - start) - (end[-1] == '\r'), start);
	struct phrase ours = phrase_of("kvlane %s", kvl_version());

	kvi_text_sanitize(theirs.text, sizeof(theirs.text));
	if (strcmp(theirs.text, ours.text) != 0)
		return kvi_fail(-EPROTO,
				"it has %s, and this is %s; install one version on all hosts",
				theirs.text, ours.text);
	output->start = end + 1 - text;
	return 1;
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

int remote_explain(const char *program, const struct subprocess *process)
{
	const char *errors = process->errors;
	int wait_status = process->wait_status;
	bool ssh_failed = WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == SSH_FAILED;
	const char *remedy = ssh_failed ? ssh_remedy(errors) : NULL;
	char said[sizeof(process->errors)];

	if (strstr(errors, NOT_FOUND))
		return kvi_fail(-ENOENT,
				"kvlane isn't installed there: it is neither at %s nor on the PATH",
				find_self() ? find_self() : "this one's path");
	if (WIFSIGNALED(wait_status))
		kvi_error_set("%s was killed by signal %d", program, WTERMSIG(wait_status));
	else
		kvi_error_set("%s exited with status %d", program, WEXITSTATUS(wait_status));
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
