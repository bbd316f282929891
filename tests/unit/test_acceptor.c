/* The handshake, on loopback: who gets in, and what the others are told. */
#include "unit.h"

#include <poll.h>
#include <sodium.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"
#include "net/acceptor.h"

static struct {
	struct secret secret;
	struct address address;
	struct reactor reactor;
	struct acceptor *acceptor;
	struct thread thread;
	atomic_bool stopping;
	atomic_uint admitted, greeting;
} host;

static uint64_t soon(void)
{
	return clock_now() + 30 * SECOND;
}

static struct secret secret_of(const char *token)
{
	struct options options = {.auth = true};
	struct secret secret;

	kvi_text_copy(options.token, sizeof(options.token), token);
	kvi_secret_from_token(&options, &secret);
	return secret;
}

static struct address any_loopback_port(void)
{
	struct address_list list;

	assert_int_equal(kvi_address_resolve("127.0.0.1", 0, &list), 0);
	return list.items[0];
}

static void admit(void *owner, int fd, const struct address *from, const void *greeting)
{
	(void)owner;
	(void)from;
	host.greeting = *(const unsigned *)greeting;
	host.admitted++;
	kvi_socket_close(fd);
}

static void *keep_acceptor(void *unused)
{
	while (!host.stopping)
		kvi_reactor_run(&host.reactor, clock_now() + MILLISECOND);
	return unused;
}

static int set_up(void **state)
{
	static const struct logger quiet = {LOG_OFF, ""};
	const struct acceptor_config config = {.reactor = &host.reactor,
					       .secret = &host.secret,
					       .logger = &quiet,
					       .greeting_bytes = sizeof(unsigned),
					       .expected = 1,
					       .admit = admit};

	(void)state;
	host.stopping = false;
	host.admitted = 0;
	host.address = any_loopback_port();
	host.secret = secret_of("right");
	return kvi_reactor_open(&host.reactor) || kvi_acceptor_open(&config, &host.acceptor) ||
	       kvi_acceptor_listen(host.acceptor, &host.address) ||
	       kvi_thread_start(&host.thread, "acceptor", keep_acceptor, NULL);
}

static int tear_down(void **state)
{
	(void)state;
	host.stopping = true;
	kvi_thread_join(&host.thread);
	kvi_acceptor_close(host.acceptor);
	kvi_reactor_close(&host.reactor);
	return 0;
}

static int dial(const struct address *address, struct secret secret)
{
	const unsigned greeting = 42;

	return kvi_auth_dial(address, &secret, &greeting, sizeof(greeting), soon());
}

static void assert_hung_up(int fd)
{
	char byte;

	assert_int_equal(kvi_socket_receive(fd, &byte, 1, soon()), -ECONNRESET);
	close(fd);
}

static void assert_only_a_real_caller_gets_in(void)
{
	int fd = dial(&host.address, host.secret);

	assert_true(fd >= 0);
	assert_hung_up(fd);
	assert_int_equal(host.admitted, 1);
	assert_int_equal(host.greeting, 42);
}

static int get_challenge(struct challenge *challenge)
{
	int fd = kvi_socket_connect(&host.address, soon());

	assert_int_equal(kvi_socket_receive(fd, challenge, sizeof(*challenge), soon()), 0);
	return fd;
}

TEST(a_wrong_token_is_refused_with_the_remedy)
{
	const uint8_t job_id[ID_BYTES] = {1};
	struct secret of_a_job;

	kvi_secret_for_job(&host.secret, job_id, &of_a_job);
	assert_refused(dial(&host.address, secret_of("wrong")), -EACCES, "same token",
		       kvi_address_text(&host.address).text);
	assert_refused(dial(&host.address, secret_of("")), -EACCES, "this node has none");
	assert_int_equal(dial(&host.address, of_a_job), -EACCES);
	assert_only_a_real_caller_gets_in();
}

TEST(other_protocols_and_versions_are_hung_up_on)
{
	static const struct preamble next_version = {WIRE_MAGIC, WIRE_VERSION + 1};
	const void *openings[] = {"GET / HTTP/1.1\r\n", &next_version};
	struct challenge challenge;

	for (size_t i = 0; i < ARRAY_SIZE(openings); i++) {
		int fd = get_challenge(&challenge);

		assert_int_equal(kvi_socket_send(fd, openings[i], sizeof(next_version), soon()), 0);
		assert_hung_up(fd);
	}
	assert_only_a_real_caller_gets_in();
}

TEST(a_proof_is_good_for_its_own_connection_only)
{
	struct response response = {.preamble = {WIRE_MAGIC, WIRE_VERSION}};
	struct challenge first, second;
	struct verdict verdict;
	const int fds[] = {get_challenge(&first), get_challenge(&second)};

	kvi_auth_proof(&host.secret, PROVER_CALLER, &first, &response, response.proof);
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++) {
		for (size_t at = 0; at < sizeof(response); at++)
			kvi_socket_send(fds[i], (char *)&response + at, 1, soon());
		assert_int_equal(kvi_socket_receive(fds[i], &verdict, sizeof(verdict), soon()), 0);
		assert_int_equal(verdict.accepted, i == 0);
		close(fds[i]);
	}
}

TEST(silent_connections_make_way_for_a_real_caller)
{
	struct challenge challenge;
	int silent[200];

	for (size_t i = 0; i < ARRAY_SIZE(silent); i++)
		silent[i] = get_challenge(&challenge);
	assert_only_a_real_caller_gets_in();
	/* There is room for the one expected caller and 64 more, and the real one took a place. */
	for (size_t i = 0; i < ARRAY_SIZE(silent) - 64; i++)
		assert_hung_up(silent[i]);
	for (size_t i = ARRAY_SIZE(silent) - 64; i < ARRAY_SIZE(silent); i++) {
		assert_int_equal(poll(&(struct pollfd){silent[i], POLLIN, 0}, 1, 0), 0);
		close(silent[i]);
	}
}

/* A listener without the token, which says its piece to the first caller. */
struct impostor {
	struct challenge challenge;
	struct verdict verdict;
	bool reflects; /* gives the caller's proof back as its own */
	int listener, caller;
};

static void *recite(void *argument)
{
	struct impostor *impostor = argument;
	struct response response;
	struct address from;

	kvi_socket_wait(impostor->listener, POLLIN, soon());
	impostor->caller = kvi_socket_accept(impostor->listener, &from);
	kvi_socket_send(impostor->caller, &impostor->challenge, sizeof(struct challenge), soon());
	if (impostor->reflects &&
	    kvi_socket_receive(impostor->caller, &response, sizeof(response), soon()) == 0)
		memcpy(impostor->verdict.proof, response.proof, PROOF_BYTES);
	kvi_socket_send(impostor->caller, &impostor->verdict, sizeof(struct verdict), soon());
	return NULL;
}

static struct impostor speaking(uint32_t magic, uint32_t version)
{
	return (struct impostor){.challenge.preamble = {magic, version}, .verdict.accepted = true};
}

static int dial_impostor(struct impostor impostor)
{
	struct address address = any_loopback_port();
	struct thread thread;

	impostor.listener = kvi_socket_listen(&address);
	assert_int_equal(kvi_thread_start(&thread, "impostor", recite, &impostor), 0);

	int status = dial(&address, host.secret);

	kvi_thread_join(&thread);
	close(impostor.caller);
	close(impostor.listener);
	return status;
}

TEST(a_caller_checks_the_listener_too)
{
	char theirs[32], ours[32];

	snprintf(theirs, sizeof(theirs), "version %d", WIRE_VERSION + 1);
	snprintf(ours, sizeof(ours), "this node %d", WIRE_VERSION);
	assert_refused(dial_impostor(speaking(0, 0)), -EPROTO, "127.0.0.1:", "not kvlane");
	assert_refused(dial_impostor(speaking(WIRE_MAGIC, WIRE_VERSION + 1)), -EPROTO, theirs,
		       ours);
	assert_refused(dial_impostor(speaking(WIRE_MAGIC, WIRE_VERSION)), -EACCES, "token");
}

TEST(a_caller_refuses_its_own_proof_and_a_recorded_listener)
{
	struct response response = {.preamble = {WIRE_MAGIC, WIRE_VERSION}};
	struct impostor mirror = speaking(WIRE_MAGIC, WIRE_VERSION), recording = {0};
	int fd = get_challenge(&recording.challenge);

	kvi_auth_proof(&host.secret, PROVER_CALLER, &recording.challenge, &response,
		       response.proof);
	assert_int_equal(kvi_socket_send(fd, &response, sizeof(response), soon()), 0);
	assert_int_equal(kvi_socket_receive(fd, &recording.verdict, sizeof(struct verdict), soon()),
			 0);
	assert_true(recording.verdict.accepted);
	close(fd);
	assert_refused(dial_impostor(recording), -EACCES, "token");
	mirror.reflects = true;
	assert_refused(dial_impostor(mirror), -EACCES, "token");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(a_wrong_token_is_refused_with_the_remedy, set_up,
						tear_down),
		cmocka_unit_test_setup_teardown(other_protocols_and_versions_are_hung_up_on, set_up,
						tear_down),
		cmocka_unit_test_setup_teardown(a_proof_is_good_for_its_own_connection_only, set_up,
						tear_down),
		cmocka_unit_test_setup_teardown(silent_connections_make_way_for_a_real_caller,
						set_up, tear_down),
		cmocka_unit_test_setup_teardown(a_caller_checks_the_listener_too, set_up,
						tear_down),
		cmocka_unit_test_setup_teardown(
			a_caller_refuses_its_own_proof_and_a_recorded_listener, set_up, tear_down),
	};

	if (sodium_init() < 0)
		return 1;
	return cmocka_run_group_tests(tests, NULL, NULL);
}
