/* The examination of this host, with faults put between the doctor and what it calls. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "doctor/examine.h"
#include "findings.h"

enum { PATIENT = 60, IMPATIENT = 1 }; /* seconds */

static enum { FLIPPED_BIT, LOST_PULL, CRASH, STUCK_DRIVER } fault;
static struct report report;

int __real_kvl_pull(kvl_key *key, void *dst, size_t bytes, kvl_request *request);
int __wrap_kvl_pull(kvl_key *key, void *dst, size_t bytes, kvl_request *request);
void __wrap_gather_host(struct host_facts *host);
void __wrap_gather_rdma(const struct host_facts *host, struct rdma_facts *rdma);

int __wrap_kvl_pull(kvl_key *key, void *dst, size_t bytes, kvl_request *request)
{
	if (fault == CRASH)
		raise(SIGUSR1);

	int status = fault == LOST_PULL ? 0 : __real_kvl_pull(key, dst, bytes, request);

	if (fault == FLIPPED_BIT)
		((uint8_t *)dst)[bytes - 1] ^= 1;
	return status;
}

/* Instant, so that even a busy machine meets a short time-out. */
void __wrap_gather_host(struct host_facts *host)
{
	*host = (struct host_facts){
		.transport = fault == STUCK_DRIVER ? TRANSPORT_RDMA : TRANSPORT_TCP,
	};
}

void __wrap_gather_rdma(const struct host_facts *host, struct rdma_facts *rdma)
{
	(void)host;
	(void)rdma;
	pause();
}

static void examine_within(int timeout)
{
	static struct examination found;

	json_decref(report.findings);
	report = (struct report){0};
	examine(&report, timeout, &found);
	assert_all_have_remedies(&report);
	assert_int_equal(waitpid(-1, NULL, WNOHANG), -1); /* no child is left */
}

TEST(one_wrong_bit_fails_the_transfer)
{
	fault = FLIPPED_BIT;
	examine_within(PATIENT);
	assert_finding(&report, "transfer", "failure", "tcp", "element 262143", "damaged");
}

TEST(a_pull_that_brings_nothing_fails_the_transfer)
{
	fault = LOST_PULL;
	examine_within(PATIENT);
	assert_finding(&report, "transfer", "failure", "element 0");
}

TEST(a_crash_is_a_finding)
{
	fault = CRASH;
	examine_within(PATIENT);
	assert_finding(&report, "transfer", "failure", "died", strsignal(SIGUSR1));
}

TEST(a_driver_that_never_returns_is_a_finding)
{
	fault = STUCK_DRIVER;
	examine_within(IMPATIENT);
	assert_finding(&report, "rdma", "failure", "no answer in 1 s", "dmesg");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(one_wrong_bit_fails_the_transfer),
		cmocka_unit_test(a_pull_that_brings_nothing_fails_the_transfer),
		cmocka_unit_test(a_crash_is_a_finding),
		cmocka_unit_test(a_driver_that_never_returns_is_a_finding),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
