#include "support.h"

#include <glob.h>
#include <grp.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <time.h>

const char *formatted(const char *format, ...)
{
	static char buffers[64][512];
	static unsigned calls;
	char *buffer = buffers[calls++ % 64];
	va_list args;

	va_start(args, format);
	vsnprintf(buffer, sizeof(buffers[0]), format, args);
	va_end(args);
	return buffer;
}

const char *first_line_of(const char *path)
{
	char line[256];
	FILE *file = fopen(path, "re");

	if (!file || !fgets(line, sizeof(line), file))
		FAIL("can't read %s", path);
	fclose(file);
	return formatted("%.*s", (int)strcspn(line, "\n"), line);
}

void shell(const char *command)
{
	if (system(command) != 0)
		FAIL("this failed: %s", command);
}

void become_nobody(void)
{
	enum { NOBODY = 65534 };

	CHECK_OK(setgroups(0, NULL));
	CHECK_OK(setgid(NOBODY));
	CHECK_OK(setuid(NOBODY));
	CHECK_OK(prctl(PR_SET_DUMPABLE, 1)); /* as after an exec; LeakSanitizer needs it */
}

const char *name_of(const struct process *process)
{
	enum kvl_role role = process->plan.role;
	char host[64] = "";

	gethostname(host, sizeof(host) - 1);

	const char *place = formatted("(host %s, pid %d)", host, process->pid);

	if (role == KVL_ROLE_SCHEDULER)
		return formatted("the scheduler %s", place);
	return formatted("%s %d %s", role == KVL_ROLE_SERVER ? "server" : "worker", process->rank,
			 place);
}

int times_logged(const struct process *process, const char *part)
{
	int count = 0;

	for (const char *at = process_log(process); (at = strstr(at, part)); at++)
		count++;
	return count;
}

int threads_of(const struct process *process, pid_t threads[MAX_THREADS])
{
	glob_t found;

	CHECK_OK(glob(formatted("/proc/%d/task/*", process->pid), 0, NULL, &found));

	int count = (int)found.gl_pathc;

	CHECK(count <= MAX_THREADS);
	for (int i = 0; i < count; i++)
		threads[i] = (pid_t)strtol(strrchr(found.gl_pathv[i], '/') + 1, NULL, 10);
	globfree(&found);
	return count;
}

double cpu_ms_of(const struct process *process)
{
	struct timespec used;
	clockid_t clock;

	CHECK_OK(clock_getcpuclockid(process->pid, &clock));
	CHECK_OK(clock_gettime(clock, &used));
	return (double)used.tv_sec * 1e3 + (double)used.tv_nsec / 1e6;
}

kvl_key *declare_words(struct process *self, const char *name, size_t bytes, enum kvl_mode mode)
{
	kvl_key *key;

	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = name, .count = bytes / sizeof(uint32_t),
				     .dtype = KVL_I32, .mode = mode),
			     &key));
	return key;
}

uint32_t *alloc_words(struct process *self, size_t bytes, uint32_t step)
{
	void *words;

	CHECK_OK(kvl_alloc(self->node, bytes, &words));
	fill_words(words, bytes, step);
	return words;
}

void fill_words(uint32_t *words, size_t bytes, uint32_t step)
{
	for (uint32_t i = 0; i < bytes / sizeof(*words); i++)
		words[i] = (i + 1) * step;
}

void check_words(const uint32_t *words, size_t bytes, uint32_t step)
{
	for (uint32_t i = 0; i < bytes / sizeof(*words); i++)
		if (words[i] != (i + 1) * step)
			FAIL("word %u is %u, not %u", i, words[i], (i + 1) * step);
}

uint32_t step_of_sum(const struct process *self)
{
	uint32_t workers = (uint32_t)kvl_num_workers(self->node);

	return workers * (workers + 1) / 2;
}

void sum_bytes(struct process *self, size_t bytes)
{
	kvl_key *key = declare_words(self, "sum", bytes, KVL_MODE_SYNC);
	uint32_t *words = alloc_words(self, bytes, (uint32_t)kvl_rank(self->node) + 1);

	CHECK_OK(kvl_pushpull(key, words, words, bytes, NULL));
	check_words(words, bytes, step_of_sum(self));
	CHECK_OK(kvl_free(self->node, words));
}

void sum_once(struct process *self)
{
	sum_bytes(self, MIB);
}
