/*
 * Tests that run whole jobs of forked processes on loopback, through the public API.
 *
 *   static void meet(struct process *self) { CHECK_OK(kvl_barrier(self->node)); }
 *   TEST(a_barrier_returns) { run_job(JOB(.workers = 2, .servers = 1, .body = meet)); }
 *
 * The library brings main: PROGRAM shm|tcp|rdma [PATTERN], where PATTERN is a part of the names of
 * the tests to run. It prints TAP. Whatever a test has started is killed when the test ends.
 */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include <kvlane.h>

#include "random.h"

/* ---- Tests ---------------------------------------------------------------------------------- */

enum { ON_SHM = 1, ON_TCP = 2, ON_RDMA = 4, ON_ALL = 7 };

/* A test that isn't for the program's link is left out of the plan. */
#define TEST_ON(links, name)                                                                       \
	static void name(void);                                                                    \
	__attribute__((constructor)) static void register_##name(void)                             \
	{                                                                                          \
		test_register(#name, name, links);                                                 \
	}                                                                                          \
	static void name(void)
#define TEST(name) TEST_ON(ON_ALL, name)

/* In a test's own function: reports it as skipped, and returns. */
#define SKIP(reason)                                                                               \
	do {                                                                                       \
		test_mark_skipped(reason);                                                         \
		return;                                                                            \
	} while (0)

void test_register(const char *name, void (*function)(void), unsigned links);
void test_mark_skipped(const char *reason);

/* From a constructor: functions to run before each test, and after each one that has passed. */
void test_surround(void (*before)(const char *name), void (*after)(void));
/* For a process that a test has forked by itself: a failed check or a crash then just ends it. */
void test_leave_runner(void);

/* The program's argument. */
const char *test_transport(void);
bool test_is_on(unsigned links);

/* Prints a TAP comment, from any process. */
__attribute__((format(printf, 1, 2))) void note(const char *format, ...);

/* ---- Checks: they fail the test, from any process or thread --------------------------------- */

#define FAIL(...) check_failed(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))
#define CHECK_EQ(actual, expected)                                                                 \
	check_equal(__FILE__, __LINE__, #actual, (intmax_t)(actual), (intmax_t)(expected))
#define CHECK_OK(call) CHECK_EQ(call, 0)
#define CHECK_BETWEEN(actual, low, high)                                                           \
	check_between(__FILE__, __LINE__, #actual, (double)(actual), (double)(low), (double)(high))
#define CHECK_CONTAINS(text, part) check_contains(__FILE__, __LINE__, text, part)
/* The call returns `status`, and kvl_error() contains `part`. */
#define CHECK_FAILS(call, status, part) (CHECK_EQ(call, status), CHECK_CONTAINS(kvl_error(), part))

__attribute__((noreturn, format(printf, 3, 4))) void check_failed(const char *file, int line,
								  const char *format, ...);
void check_equal(const char *file, int line, const char *what, intmax_t actual, intmax_t expected);
void check_between(const char *file, int line, const char *what, double actual, double low,
		   double high);
void check_contains(const char *file, int line, const char *text, const char *part);

/* ---- Jobs ----------------------------------------------------------------------------------- */

struct process;
typedef void process_function(struct process *self);

/* As an expected status: any negative one; any at all. */
enum { ANY_ERROR = 1, ANY_STATUS };

/*
 * Options are "name=value" words with spaces between them. A process's replace the job's, which
 * replace the harness's (role, rank, scheduler, workers, servers, transport, token). The word
 * "-name" takes an option away.
 */
struct job_plan {
	int workers, servers; /* no servers: a joint job, which has no scheduler process either */
	const char *options;
	process_function *body; /* of each worker */
	const void *argument;   /* for the bodies */
	int end_status;         /* expected from kvl_serve in the scheduler and the servers */
	int hang_seconds;       /* for each wait; by default 120, and 480 on RDMA */
};

/*
 * A process runs before_open, kvl_open, its body, kvl_serve unless it is a worker, and kvl_close.
 */
struct process_plan {
	enum kvl_role role; /* a worker by default */
	int rank;
	const char *options;
	process_function *before_open;
	process_function *body; /* a worker's is the job's by default */
	process_function *main; /* runs instead of all the above */
	/* Expected from kvl_open, and from kvl_serve or a worker's kvl_close. Errors are logged. */
	int open_status, end_status;
};

#define JOB(...) (&(const struct job_plan){__VA_ARGS__})
#define PROCESS(...) (&(const struct process_plan){__VA_ARGS__})

enum { MAX_PROCESSES = 128, JOB_SHARED_BYTES = 1 << 20 };

struct process {
	struct job *job;
	struct process_plan plan;
	pid_t pid;
	int rank;
	const void *argument;
	kvl_node *node; /* in the process itself; a body that closes it sets it to NULL */

	int log_fd;
	bool ended, end_expected;
	int wait_status;
};

struct job {
	struct job_plan plan;
	int port;
	int port_fd;  /* keeps the port for the scheduler; listen on it to take the port away */
	void *shared; /* JOB_SHARED_BYTES of zeros that all processes see; lasts as long as the test
		       */
	struct process processes[MAX_PROCESSES];
	int process_count;

	struct counter *counters;
	struct job *older;
};

/* Starts no process. */
struct job *job_create(const struct job_plan *plan);
struct process *job_spawn(struct job *job, const struct process_plan *plan);
/* The scheduler and the servers. */
void job_spawn_services(struct job *job);
/* Creates a job, and spawns all of it. */
struct job *job_start(const struct job_plan *plan);
/* Waits for every process. Each must exit with 0, unless process_kill ended it. */
void job_finish(struct job *job);
/* Starts and finishes. The job's logs and shared memory can still be read. */
struct job *run_job(const struct job_plan *plan);

/* The latest with this role and rank. */
struct process *job_process(struct job *job, enum kvl_role role, int rank);
/* kvl_open with the options of such a process, for a `main` that opens its own nodes. */
int job_open_node(const struct job *job, const struct process_plan *plan, kvl_node **node);

/* Named counters that start at 0, for any process of the job. */
void job_post(struct job *job, const char *counter);
int job_count(struct job *job, const char *counter);
void job_await(struct job *job, const char *counter, int at_least);

/* Polls, from any process. Fails at the hang limit, and in the test once a process has failed. */
void job_await_condition(struct job *job, bool (*holds)(void *), void *subject, const char *what);

/* ---- Processes: for the test, not for the job's processes ----------------------------------- */

/* Returns when all its threads have stopped. */
void process_stop(struct process *process);
void process_continue(struct process *process);
/* SIGKILL, and waits. */
void process_kill(struct process *process);
/* Waits for it to exit with 0. */
void process_finish(struct process *process);

/* Its stderr so far, valid until the next call. */
const char *process_log(const struct process *process);
void process_await_log(struct process *process, const char *part);
/* Until any process of the job has logged it. */
void job_await_log(struct job *job, const char *part);

/* A figure of /proc/PID/status, such as "VmRSS", in KiB. Any process may ask. */
long process_status_kib(pid_t pid, const char *field);
