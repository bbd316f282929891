#include "job.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sodium.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <termios.h>
#include <unistd.h>

#include "base/error.h"
#include "base/options.h"
#include "flags.h"

#define LOOPBACK "127.0.0.1"
#define QUOTED(number) #number
#define TEXT_OF(macro) QUOTED(macro)

const char *const launcher_options[] = {"role",      "rank",  "workers",    "servers",
					"scheduler", "token", "token_file", "rendezvous",
					"observer",  NULL};

static const char *const dmlc_variables[] = {
	"DMLC_ROLE",         "DMLC_NUM_WORKER", "DMLC_NUM_SERVER", "DMLC_PS_ROOT_URI",
	"DMLC_PS_ROOT_PORT", "DMLC_WORKER_ID",  "DMLC_SERVER_ID",  "DMLC_TASK_ID",
};

int find_self(char path[PATH_MAX])
{
	return realpath("/proc/self/exe", path) ? 0 : kvi_fail_errno("can't find this executable");
}

/*
 * A bound socket that never listens keeps the port out of the kernel's automatic choices, yet
 * SO_REUSEADDR on both sides lets the scheduler bind it and listen.
 */
static int reserve_port(struct job *job)
{
	struct sockaddr_in address = {.sin_family = AF_INET,
				      .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
	socklen_t length = sizeof(address);
	int on = 1;

	job->port_fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (job->port_fd < 0 ||
	    setsockopt(job->port_fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) ||
	    bind(job->port_fd, (struct sockaddr *)&address, length) ||
	    getsockname(job->port_fd, (struct sockaddr *)&address, &length))
		return kvi_fail_errno("can't reserve a port on " LOOPBACK);
	job->port = ntohs(address.sin_port);
	return 0;
}

static int make_token(struct job *job)
{
	unsigned char secret[sizeof(job->token) / 2];

	if (sodium_init() < 0)
		return kvi_fail(-EIO, "can't make a token: libsodium didn't start");
	randombytes_buf(secret, sizeof(secret));
	sodium_bin2hex(job->token, sizeof(job->token), secret, sizeof(secret));
	return 0;
}

static void add_processes(struct job *job, enum kvl_role role, int count)
{
	for (int rank = 0; rank < count; rank++) {
		struct process *process = &job->processes[job->count++];

		*process = (struct process){
			.role = role,
			.rank = rank,
			.built_in = role != KVL_ROLE_WORKER && !job->plan->all_roles,
			.read_fds = {-1, -1},
			.write_fds = {-1, -1},
		};
		if (role == KVL_ROLE_SCHEDULER)
			snprintf(process->name, sizeof(process->name), "%s", kvi_role_name(role));
		else
			snprintf(process->name, sizeof(process->name), "%s %d", kvi_role_name(role),
				 rank);
	}
}

int job_init(struct job *job, const struct plan *plan)
{
	int schedulers = plan->servers > 0;
	size_t bytes = (schedulers + plan->servers + plan->workers) * sizeof(struct process);

	*job = (struct job){.plan = plan, .port_fd = -1};
	void *shared = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (shared == MAP_FAILED)
		return kvi_fail_memory("the list of processes");
	job->processes = shared;
	add_processes(job, KVL_ROLE_SCHEDULER, schedulers);
	add_processes(job, KVL_ROLE_SERVER, plan->servers);
	add_processes(job, KVL_ROLE_WORKER, plan->workers);

	int status = find_self(job->self);
	if (!status)
		status = reserve_port(job);
	return status ? status : make_token(job);
}

void job_destroy(struct job *job)
{
	if (job->port_fd >= 0)
		close(job->port_fd);
	if (job->processes)
		munmap(job->processes, job->count * sizeof(struct process));
}

/* stdio holds back what it writes to a pipe, but not the lines that it writes to a terminal. */
static bool open_terminal(int ends[2])
{
	struct termios modes;
	struct winsize window;

	ends[0] = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
	if (ends[0] < 0)
		return false;
	if (unlockpt(ends[0]) ||
	    (ends[1] = ioctl(ends[0], TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC)) < 0) {
		close(ends[0]);
		return false;
	}
	if (!tcgetattr(ends[1], &modes)) {
		cfmakeraw(&modes);
		tcsetattr(ends[1], TCSANOW, &modes);
	}
	if (!ioctl(STDOUT_FILENO, TIOCGWINSZ, &window))
		ioctl(ends[1], TIOCSWINSZ, &window);
	return true;
}

int job_open_outputs(struct job *job)
{
	bool interactive = isatty(STDOUT_FILENO);

	/* At four descriptors a process, the usual soft limit would stop at 255 of them. */
	getrlimit(RLIMIT_NOFILE, &job->file_limit);
	setrlimit(RLIMIT_NOFILE,
		  &(struct rlimit){job->file_limit.rlim_max, job->file_limit.rlim_max});

	for (int i = 0; i < job->count; i++) {
		struct process *process = &job->processes[i];

		for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
			bool terminal = interactive && channel == CHANNEL_OUT && !process->built_in;
			int ends[2];

			if (!(terminal && open_terminal(ends)) && pipe2(ends, O_CLOEXEC))
				return kvi_fail_errno("can't make a pipe for %s", process->name);
			fcntl(ends[0], F_SETFL, O_NONBLOCK);
			process->read_fds[channel] = ends[0];
			process->write_fds[channel] = ends[1];
		}
	}
	return 0;
}

static void close_channels(const int fds[CHANNEL_COUNT])
{
	for (int channel = 0; channel < CHANNEL_COUNT; channel++)
		if (fds[channel] >= 0)
			close(fds[channel]);
}

void job_close_read_ends(const struct job *job)
{
	for (int i = 0; i < job->count; i++)
		close_channels(job->processes[i].read_fds);
}

void job_close_write_ends(const struct job *job)
{
	for (int i = 0; i < job->count; i++)
		close_channels(job->processes[i].write_fds);
}

static int set_number(const char *variable, int number)
{
	char text[16];

	snprintf(text, sizeof(text), "%d", number);
	return setenv(variable, text, 1);
}

int job_export(const struct job *job, const struct process *process)
{
	const struct plan *plan = job->plan;
	const char *role = kvi_role_name(process->role);
	char scheduler[32];

	/* What is left from an enclosing or earlier job would contradict this one. */
	for (size_t i = 0; i < ARRAY_SIZE(dmlc_variables); i++)
		unsetenv(dmlc_variables[i]);
	for (const char *const *option = launcher_options; *option; option++)
		unsetenv(option_variable(*option).text);

	snprintf(scheduler, sizeof(scheduler), LOOPBACK ":%u", job->port);
	bool failed =
		setenv("KVLANE_ROLE", role, 1) || set_number("KVLANE_RANK", process->rank) ||
		set_number("KVLANE_WORKERS", plan->workers) ||
		set_number("KVLANE_SERVERS", plan->servers) ||
		setenv("KVLANE_SCHEDULER", scheduler, 1) || setenv("KVLANE_TOKEN", job->token, 1) ||
		setenv("DMLC_ROLE", role, 1) || set_number("DMLC_NUM_WORKER", plan->workers) ||
		set_number("DMLC_NUM_SERVER", plan->servers) ||
		setenv("DMLC_PS_ROOT_URI", LOOPBACK, 1) ||
		set_number("DMLC_PS_ROOT_PORT", job->port) ||
		(process->role == KVL_ROLE_WORKER && set_number("DMLC_WORKER_ID", process->rank)) ||
		(process->role == KVL_ROLE_SERVER && set_number("DMLC_SERVER_ID", process->rank)) ||
		setenv("PYTHONUNBUFFERED", "1", 0);
	return failed ? kvi_fail_memory("the environment") : 0;
}

char *const *job_command(const struct job *job, const struct process *process)
{
	static char *const scheduler[] = {"kvlane", "scheduler", "--ready-fd", TEXT_OF(READY_FD),
					  NULL};
	static char *const server[] = {"kvlane", "server", NULL};

	if (!process->built_in)
		return job->plan->command;
	return process->role == KVL_ROLE_SCHEDULER ? scheduler : server;
}

static void print_quoted(const char *word)
{
	static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
				    "0123456789_-+.,:/@%";

	if (*word && !word[strspn(word, plain)]) {
		fputs(word, stdout);
		return;
	}
	putchar('\'');
	for (; *word; word++) {
		if (*word == '\'')
			fputs("'\\''", stdout);
		else
			putchar(*word);
	}
	putchar('\'');
}

static void print_variable(const char *variable)
{
	const char *value = getenv(variable);

	if (value) {
		printf(" %s=", variable);
		print_quoted(value);
	}
}

int job_print(const struct job *job)
{
	for (int i = 0; i < job->count; i++) {
		const struct process *process = &job->processes[i];
		const struct option_doc *doc;
		int status = job_export(job, process);

		if (status)
			return status;
		printf("[%s]", process->name);
		for (size_t v = 0; v < ARRAY_SIZE(dmlc_variables); v++)
			print_variable(dmlc_variables[v]);
		for (size_t row = 0; (doc = kvi_option_doc(row)); row++)
			if (strcmp(doc->name, "token") != 0)
				print_variable(option_variable(doc->name).text);
		for (char *const *word = job_command(job, process); *word; word++) {
			putchar(' ');
			print_quoted(*word);
		}
		putchar('\n');
	}
	return fflush(stdout) ? kvi_fail_errno("can't write the plan") : 0;
}
