#include "core.h"

#include <glob.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#define PATTERN_FILE "/proc/sys/kernel/core_pattern"

static bool is_crash(int signal_number)
{
	static const int crashes[] = {SIGSEGV, SIGBUS, SIGABRT, SIGILL,  SIGFPE,
				      SIGTRAP, SIGSYS, SIGQUIT, SIGXCPU, SIGXFSZ};

	for (size_t i = 0; i < ARRAY_SIZE(crashes); i++)
		if (signal_number == crashes[i])
			return true;
	return false;
}

/* Only the pid is known of all that core(5) can put in a name; the rest matches anything. */
static void make_wildcard(char wildcard[PATH_MAX], const char *pattern, pid_t pid)
{
	*wildcard = '\0';
	for (const char *at = pattern; *at; at++) {
		if (*at != '%')
			kvi_text_append(wildcard, PATH_MAX, "%s%c",
					strchr("*?[\\", *at) ? "\\" : "", *at);
		else if (!*++at)
			break;
		else if (*at == 'p')
			kvi_text_append(wildcard, PATH_MAX, "%d", pid);
		else
			kvi_text_append(wildcard, PATH_MAX, *at == '%' ? "%%" : "*");
	}
	if (*read_kernel_file("/proc/sys/kernel/core_uses_pid").text == '1' &&
	    !strstr(pattern, "%p"))
		kvi_text_append(wildcard, PATH_MAX, ".%d", pid);
}

static bool find_newest(char path[PATH_MAX], const char *wildcard, time_t since)
{
	glob_t matches = {0};
	bool found = false;
	struct stat file;

	glob(wildcard, GLOB_NOSORT, NULL, &matches);
	for (size_t i = 0; i < matches.gl_pathc; i++) {
		if (!stat(matches.gl_pathv[i], &file) && S_ISREG(file.st_mode) &&
		    file.st_mtime >= since && realpath(matches.gl_pathv[i], path)) {
			since = file.st_mtime;
			found = true;
		}
	}
	globfree(&matches);
	return found;
}

void core_describe(struct words *note, pid_t pid, int wait_status, time_t since)
{
	char wildcard[PATH_MAX], path[PATH_MAX];
	struct rlimit limit = {0};

	if (!WIFSIGNALED(wait_status) || !is_crash(WTERMSIG(wait_status)))
		return;

	const struct phrase setting = read_kernel_file(PATTERN_FILE);
	const char *pattern = setting.text;

	make_wildcard(wildcard, pattern, pid);
	getrlimit(RLIMIT_CORE, &limit);

	bool dumped = WCOREDUMP(wait_status), piped = *pattern == '|' || *pattern == '@';
	/* A program that is handed a core is told the limit, and mostly obeys it. */
	if (!limit.rlim_cur && (!dumped || piped))
		words_add(note, "Core files are off; `ulimit -c unlimited` turns them on");
	else if (!dumped)
		words_add(note, "No core file could be written to '%s' (" PATTERN_FILE ")",
			  pattern);
	else if (piped && strstr(pattern, "systemd"))
		words_add(note, "Its core went to systemd: run `coredumpctl debug %d` there", pid);
	else if (piped)
		words_add(note, "Its core went to %.*s%s", (int)strcspn(pattern + 1, " "),
			  pattern + 1,
			  strstr(pattern, "apport") ? ": see /var/lib/apport/coredump" : "");
	else if (find_newest(path, wildcard, since))
		words_add(note, "Its core file is %s", path);
	else
		words_add(note, "Its core file is %s%s", wildcard,
			  *wildcard == '/' ? "" : ", in the directory that it had moved to");
}
