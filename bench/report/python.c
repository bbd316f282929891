#include "python.h"

#include "scripts.h"
#include "support/process.h"
#include "support/settings.h"
#include "support/subprocess.h"

#define TIME_TO_ANSWER (60 * SECOND)

/* The folder replaces the working directory, where any json.py of the user's would be imported. */
#define PREAMBLE "import sys; sys.path[0] = sys.argv.pop(1); "

static const char probe[] =
	PREAMBLE "from importlib.util import find_spec; "
		 "sys.exit(sys.version_info < (3, 9) or not all(map(find_spec, sys.argv[1:])))";
static const char entry[] =
	PREAMBLE "import runpy; runpy.run_module('kvlane_report', run_name='__main__')";

static void begin_command(struct words *command, const struct python *python, const char *code)
{
	words_add_all(command, python->program, "-B", "-c", code, python->folder);
}

static bool will_do(struct python *python, const char *folder, size_t length, bool to_draw)
{
	struct words command = {0};
	struct subprocess process;

	snprintf(python->program, sizeof(python->program), "%.*s/python3", (int)length, folder);
	if (!length || access(python->program, X_OK))
		return false;
	begin_command(&command, python, probe);
	words_add(&command, "kvlane_report");
	if (to_draw)
		words_add_all(&command, "matplotlib", "jinja2");

	int status = subprocess_start(&process, &command, NULL, (int[]){-1, -1}, 0);

	subprocess_finish(&process, clock_now() + TIME_TO_ANSWER);
	words_free(&command);
	return !status && !process.wait_status;
}

int python_find(struct python *python, bool to_draw)
{
	const char *self = find_self(), *path = variable_value("PATH");

	if (!self)
		return -ENOENT;
	locate_script(self, "python", "python", python->folder);
	if (will_do(python, self, strrchr(self, '/') - self, to_draw))
		return 0;
	while (path && *path) {
		size_t length = strcspn(path, ":");

		if (will_do(python, path, length, to_draw))
			return 0;
		path += length + (path[length] == ':');
	}
	return kvi_fail(-ENOENT,
			"no python3 in PATH is 3.9 or later and has %skvlane_report, which is "
			"looked for in %s too",
			to_draw ? "matplotlib, Jinja2 and " : "", python->folder);
}

/* It keeps our stdout, stderr and other descriptors, since a path may be /dev/stdout or <(...). */
int python_run(const struct python *python, const struct words *arguments, int input)
{
	struct words command = {.incomplete = arguments->incomplete};
	int ending = 0;

	begin_command(&command, python, entry);
	words_add_list(&command, (const char *const *)arguments->items);

	int status = words_check(&command);
	pid_t pid = status ? -1 : fork_tied(SIGTERM);

	if (pid == 0) {
		if (dup2(input, STDIN_FILENO) >= 0)
			execv(python->program, command.items);
		_exit(EXIT_CANT_RUN);
	}
	if (!status && (pid < 0 || TEMP_FAILURE_RETRY(waitpid(pid, &ending, 0)) < 0))
		status = kvi_fail_errno("can't run %s", python->program);
	words_free(&command);
	if (status)
		return status;
	return WIFSIGNALED(ending) ? EXIT_SIGNALLED + WTERMSIG(ending) : WEXITSTATUS(ending);
}
