/* Callers without the token, at each listener of the test's own job. */
#include <poll.h>

#include "cluster/inspection.h"
#include "listeners.h"
#include "wire/control.h"

enum { CROWD = 250 };

static int get_challenge(const struct job *job, enum listener listener, struct challenge *challenge)
{
	int fd = connect_to(job, listener);

	CHECK_OK(kvi_socket_receive(fd, challenge, sizeof(*challenge), soon()));
	return fd;
}

/* Returns the socket. The listener may hang up before it has all, so the send may fail. */
static int say(const struct job *job, enum listener listener, const void *data, size_t bytes)
{
	struct challenge challenge;
	int fd = get_challenge(job, listener, &challenge);

	kvi_socket_send(fd, data, bytes, soon());
	return fd;
}

static void check_refused(int fd)
{
	static const struct verdict refusal; /* with no proof, against which to test guesses */
	struct verdict verdict;

	CHECK_OK(kvi_socket_receive(fd, &verdict, sizeof(verdict), soon()));
	CHECK_OK(memcmp(&verdict, &refusal, sizeof(verdict)));
	CHECK_EQ(await_hang_up(fd), 0);
}

/* Returns two connections that stay open: half a header, and silence. */
static void talk_nonsense(const struct job *job, enum listener listener, int open[2])
{
	static const char http[] = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
	static const struct preamble ours = {WIRE_MAGIC, WIRE_VERSION};
	static char huge[64 * KIB];

	CHECK_EQ(await_hang_up(say(job, listener, http, strlen(http))), 0);
	memset(huge, 0xff, sizeof(huge)); /* as a length, in any width and at any place */
	CHECK_EQ(await_hang_up(say(job, listener, huge, sizeof(huge))), 0);
	memcpy(huge, &ours, sizeof(ours));
	CHECK(await_hang_up(say(job, listener, huge, sizeof(huge))) <= sizeof(struct verdict));
	close(say(job, listener, huge, sizeof(struct response) / 2));
	open[0] = say(job, listener, &ours, sizeof(ours) / 2);
	open[1] = say(job, listener, "", 0);
}

/* Worker 0 has joined, and is stopped before it has linked to the lane. */
static struct process *hold_the_start(struct job *job)
{
	struct process *worker = job_spawn(job, PROCESS(.rank = 0));

	process_await_log(job_process(job, KVL_ROLE_SCHEDULER, 0),
			  formatted("pid %d) has joined", worker->pid));
	process_stop(worker);
	spawn_listed_server(job);
	return worker;
}

TEST(nonsense_at_any_listener_takes_no_rank_and_changes_no_value)
{
	struct job *job = create_listed_job();
	int early[ACCEPTOR_COUNT][2], late[ACCEPTOR_COUNT][2];

	spawn_listed_scheduler(job);
	talk_nonsense(job, SCHEDULER_TCP, early[SCHEDULER_TCP]);

	struct process *worker = hold_the_start(job);

	talk_nonsense(job, LANE_TCP, early[LANE_TCP]);
	talk_nonsense(job, LANE_UNIX, early[LANE_UNIX]);
	process_continue(worker);
	job_await(job, "waiting", 1);
	for (enum listener listener = 0; listener < ACCEPTOR_COUNT; listener++)
		talk_nonsense(job, listener, late[listener]);
	finish_listed_job(job);
	for (int i = 0; i < 2 * ACCEPTOR_COUNT; i++) {
		CHECK_EQ(await_hang_up(early[i / 2][i % 2]), 0);
		CHECK_EQ(await_hang_up(late[i / 2][i % 2]), 0);
	}
	CHECK_LOGGED(job_process(job, KVL_ROLE_SCHEDULER, 0), "it is not kvlane");
	CHECK_LOGGED(job_process(job, KVL_ROLE_SERVER, 0), "it is not kvlane");
}

/* Returns the socket, and what was sent. */
static int prove(const struct job *job, enum listener listener, const struct secret *secret,
		 enum prover prover, struct response *response)
{
	struct challenge challenge;
	int fd = get_challenge(job, listener, &challenge);

	*response = (struct response){.preamble = challenge.preamble};
	memcpy(response->nonce, challenge.nonce, NONCE_BYTES);
	kvi_auth_proof(secret, prover, &challenge, response, response->proof);
	CHECK_OK(kvi_socket_send(fd, response, sizeof(*response), soon()));
	return fd;
}

TEST(a_wrong_replayed_or_reflected_proof_is_refused_at_every_listener)
{
	struct job *job = start_listed_job();
	const struct secret *secrets = ((struct listeners *)job->shared)->secrets;

	for (enum listener listener = 0; listener < ACCEPTOR_COUNT; listener++) {
		/* The token alone opens no lane, and a lane's key not the scheduler. */
		const struct secret *other =
			&secrets[listener == SCHEDULER_TCP ? LANE_TCP : SCHEDULER_TCP];
		struct response recorded, ignored;
		struct verdict verdict;
		int fd = prove(job, listener, &secrets[listener], PROVER_CALLER, &recorded);

		CHECK_OK(kvi_socket_receive(fd, &verdict, sizeof(verdict), soon()));
		CHECK(verdict.accepted);
		close(fd);
		check_refused(say(job, listener, &recorded, sizeof(recorded)));
		memcpy(recorded.proof, verdict.proof, PROOF_BYTES);
		check_refused(say(job, listener, &recorded, sizeof(recorded)));
		check_refused(prove(job, listener, &secrets[listener], PROVER_LISTENER, &ignored));
		check_refused(prove(job, listener, other, PROVER_CALLER, &ignored));
		check_refused(prove(job, listener, &(struct secret){0}, PROVER_CALLER, &ignored));
	}
	finish_listed_job(job);
}

static void gather(const struct job *job, enum listener listener, int crowd[CROWD])
{
	for (int i = 0; i < CROWD; i++)
		crowd[i] = say(job, listener, "", 0);
}

/* Most have had to make way, and so hold none of the node's descriptors. */
static void disperse(int crowds[ACCEPTOR_COUNT][CROWD])
{
	for (enum listener listener = 0; listener < ACCEPTOR_COUNT; listener++) {
		for (int i = 0; i < CROWD / 2; i++)
			CHECK_EQ(await_hang_up(crowds[listener][i]), 0);
		for (int i = CROWD / 2; i < CROWD; i++)
			close(crowds[listener][i]);
	}
}

static void pull_as_a_latecomer(struct process *self)
{
	uint32_t *words = alloc_words(self, MIB, 0);

	CHECK_OK(kvl_pull(declare_words(self, "kept", MIB, KVL_MODE_SYNC), words, MIB, NULL));
	check_words(words, MIB, 7);
}

TEST(idle_connections_lock_no_node_out_at_the_start_or_later)
{
	struct job *job = create_listed_job();
	int crowds[ACCEPTOR_COUNT][CROWD];

	spawn_listed_scheduler(job);
	gather(job, SCHEDULER_TCP, crowds[SCHEDULER_TCP]);

	struct process *worker = hold_the_start(job);

	gather(job, LANE_TCP, crowds[LANE_TCP]);
	gather(job, LANE_UNIX, crowds[LANE_UNIX]);
	process_continue(worker);
	job_await(job, "waiting", 1);
	disperse(crowds);

	for (enum listener listener = 0; listener < ACCEPTOR_COUNT; listener++)
		gather(job, listener, crowds[listener]);
	process_finish(job_spawn(job, PROCESS(.rank = 1, .body = pull_as_a_latecomer)));
	disperse(crowds);
	finish_listed_job(job);
}

static int inspect(const struct job *job)
{
	int fd = connect_to(job, STATUS_UNIX);
	uint32_t type;

	CHECK(kvi_socket_trusted_peer(fd));
	CHECK_OK(kvi_socket_receive(fd, &type, sizeof(type), soon()));
	CHECK_EQ(type, CONTROL_JOB);
	return fd;
}

static void inspect_as_another_user(struct process *self)
{
	become_nobody();

	int fd = connect_to(self->job, STATUS_UNIX);

	CHECK(!kvi_socket_trusted_peer(
		fd)); /* nor would this user's `kvlane status` believe the scheduler */
	CHECK_EQ(await_hang_up(fd), 0);
}

TEST_ON(ON_SHM, another_user_learns_nothing_from_the_status_socket)
{
	if (geteuid() != 0)
		SKIP("only root can become another user");

	struct job *job = start_listed_job();

	process_finish(job_spawn(job, PROCESS(.rank = 1, .main = inspect_as_another_user)));
	close(inspect(job));
	finish_listed_job(job);
}

TEST_ON(ON_SHM, idle_inspectors_make_way_for_the_latest_eight)
{
	struct job *job = start_listed_job();
	int inspectors[CROWD];

	for (int i = 0; i < CROWD; i++) {
		inspectors[i] = inspect(job);
		if (i >= 8)
			await_hang_up(inspectors[i - 8]);
	}
	for (int i = CROWD - 8; i < CROWD; i++) {
		CHECK_EQ(poll(&(struct pollfd){inspectors[i], POLLRDHUP, 0}, 1, 0), 0);
		close(inspectors[i]);
	}
	finish_listed_job(job);
}
