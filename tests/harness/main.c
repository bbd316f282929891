/* Runs the registered tests as one cmocka group, so that a program prints one TAP plan. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "internal.h"

#include <cmocka.h>

enum { MAX_TESTS = 512 };

static struct test {
	char name[320];
	void (*function)(void);
	unsigned links;
} tests[MAX_TESTS], *running;
static size_t test_count;
static const char *const transports[] = {"shm", "tcp", "rdma"};
static unsigned transport;
static void (*before_test)(const char *name), (*after_test)(void);

void test_register(const char *name, void (*function)(void), unsigned links)
{
	if (test_count == MAX_TESTS)
		abort();

	struct test *test = &tests[test_count++];

	*test = (struct test){.function = function, .links = links};
	snprintf(test->name, sizeof(test->name), "%s", name);
}

/* cmocka's own skip prints "not ok", so the test passes and its name carries the directive. */
void test_mark_skipped(const char *reason)
{
	size_t length = strlen(running->name);

	snprintf(running->name + length, sizeof(running->name) - length, " # SKIP %s", reason);
}

void test_surround(void (*before)(const char *name), void (*after)(void))
{
	before_test = before;
	after_test = after;
}

const char *test_transport(void)
{
	return transports[transport];
}

bool test_is_on(unsigned links)
{
	return links & (1U << transport);
}

static void enter_test(void **state)
{
	running = *state;
	if (before_test)
		before_test(running->name);
	running->function();
	jobs_check_processes();
	if (after_test)
		after_test();
}

static int end_test(void **state)
{
	(void)state;
	jobs_destroy();
	return 0;
}

static void clear_job_variables(void)
{
	static const char *const prefixes[] = {"KVLANE_", "DMLC_", "PS_"};
	char name[256];

	for (size_t i = 0; i < sizeof(prefixes) / sizeof(*prefixes); i++) {
		for (char **entry = environ; *entry;) {
			snprintf(name, sizeof(name), "%.*s", (int)strcspn(*entry, "="), *entry);
			if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0 && getenv(name)) {
				unsetenv(name);
				entry = environ;
			} else {
				entry++;
			}
		}
	}
}

static bool choose_transport(const char *name)
{
	for (transport = 0; transport < sizeof(transports) / sizeof(*transports); transport++)
		if (strcmp(name, transports[transport]) == 0)
			return true;
	return false;
}

int main(int argc, char **argv)
{
	static struct CMUnitTest chosen[MAX_TESTS];
	size_t count = 0;

	if (argc < 2 || argc > 3 || !choose_transport(argv[1])) {
		fprintf(stderr, "Usage: %s shm|tcp|rdma [PATTERN]\n", argv[0]);
		return 2;
	}
	for (struct test *test = tests; test < tests + test_count; test++)
		if (test_is_on(test->links) && (argc == 2 || strstr(test->name, argv[2])))
			chosen[count++] =
				(struct CMUnitTest){test->name, enter_test, NULL, end_test, test};
	if (!count) {
		fprintf(stderr, "%s: no test matches\n", argv[0]);
		return 2;
	}
	clear_job_variables();
	setvbuf(stdout, NULL, _IOLBF, 0);
	cmocka_set_message_output(CM_OUTPUT_TAP);
	return _cmocka_run_group_tests(argv[1], chosen, count, NULL, NULL) != 0;
}
