/* Callers that have the token, but no right to the rank, the terms or the port that they name. */
#include <infiniband/verbs.h>

#include "listeners.h"
#include "node.h"
#include "worker/modules.h"

static void hold_the_rank(struct process *self)
{
	job_post(self->job, "joined");
	pause();
}

/* Until it makes a request, a lane takes a new link in its name. It can't object while stopped. */
static struct process *spawn_a_silent_latecomer(struct job *job, int incarnation)
{
	struct process *process = job_spawn(job, PROCESS(.rank = 1, .body = hold_the_rank));

	job_await(job, "joined", incarnation);
	process_stop(process);
	return process;
}

static struct link_hello hello_of(uint32_t worker, uint32_t incarnation)
{
	enum transport transport = test_is_on(ON_SHM)   ? TRANSPORT_SHM
				   : test_is_on(ON_TCP) ? TRANSPORT_TCP
							: TRANSPORT_RDMA;

	return (struct link_hello){worker, incarnation, transport, MIN_RING_BYTES, MIN_QUEUE_DEPTH};
}

static int greet(const struct job *job, struct link_hello hello, struct link_welcome *welcome)
{
	const struct listeners *listeners = job->shared;
	enum listener lane = test_is_on(ON_SHM) ? LANE_UNIX : LANE_TCP;
	int fd = kvi_auth_dial(&listeners->addresses[lane], &listeners->secrets[lane], &hello,
			       sizeof(hello), soon());

	CHECK(fd >= 0);
	CHECK_OK(kvi_socket_receive(fd, welcome, WELCOME_HEAD_BYTES, soon()));
	CHECK(welcome->port_count <= MAX_PORTS_OFFERED);
	CHECK_OK(kvi_socket_receive(fd, welcome->ports,
				    welcome->port_count * sizeof(*welcome->ports), soon()));
	return fd;
}

static void check_turned_away(const struct job *job, struct link_hello hello, const char *reason)
{
	struct link_welcome welcome;

	CHECK_EQ(await_hang_up(greet(job, hello, &welcome)), 0);
	CHECK(welcome.status < 0);
	CHECK_CONTAINS(welcome.reason, reason);
	CHECK_EQ(welcome.port_count, 0);
}

TEST(a_lane_refuses_a_stale_incarnation_and_a_rank_that_is_in_use)
{
	struct job *job = start_listed_job();
	struct link_welcome welcome;

	check_turned_away(job, hello_of(0, 1), "no place for worker 0");
	check_turned_away(job, hello_of(1, 0), "no place for worker 1");
	check_turned_away(job, hello_of(UINT32_MAX, 1), "no place");
	process_kill(spawn_a_silent_latecomer(job, 1));

	struct process *second = spawn_a_silent_latecomer(job, 2);

	check_turned_away(job, hello_of(1, 1), "no place for worker 1");
	check_turned_away(job, hello_of(1, 3), "no place for worker 1");
	close(greet(job, hello_of(1, 2), &welcome));
	CHECK_OK(welcome.status);
	process_kill(second);
	finish_listed_job(job);
}

TEST(a_lane_keeps_rings_and_queues_within_their_limits)
{
	struct job *job = start_listed_job();
	struct process *latecomer = spawn_a_silent_latecomer(job, 1);
	struct link_hello hello = hello_of(1, 1);
	struct link_welcome welcome;

	close(greet(job, hello, &welcome));
	CHECK_EQ(welcome.ring_bytes, MIN_RING_BYTES);
	CHECK_EQ(welcome.queue_depth, MIN_QUEUE_DEPTH);
	hello.queue_depth = MIN_QUEUE_DEPTH - 1;
	check_turned_away(job, hello, "with 15 requests won't do");
	hello.queue_depth = UINT32_MAX;
	hello.ring_bytes = MIN_RING_BYTES / 2;
	check_turned_away(job, hello, "rings of 2048 bytes");
	hello.ring_bytes = 3 * MIN_RING_BYTES;
	check_turned_away(job, hello, "rings of 12288 bytes");
	hello.ring_bytes = UINT32_C(1) << 31;
	close(greet(job, hello, &welcome));
	CHECK_EQ(welcome.ring_bytes, 64 * KIB); /* the lane's own ring_bytes */
	CHECK_EQ(welcome.queue_depth, MAX_QUEUE_DEPTH);
	process_kill(latecomer);
	finish_listed_job(job);
}

TEST_ON(ON_TCP, a_frame_may_fill_a_quarter_of_the_ring)
{
	static const struct {
		struct frame frame;
		char zeros[MIN_RING_BYTES / 4 - sizeof(struct frame)];
	} probe = {.frame = {FRAME_PROBE, sizeof(probe.zeros)}};
	struct job *job = start_listed_job();
	struct process *latecomer = spawn_a_silent_latecomer(job, 1);
	struct link_welcome welcome;
	struct frame echo;
	int fd = greet(job, hello_of(1, 1), &welcome);

	CHECK_OK(kvi_socket_send(fd, &probe, sizeof(probe), soon()));
	CHECK_OK(kvi_socket_receive(fd, &echo, sizeof(echo), soon()));
	CHECK_EQ(echo.type, FRAME_PROBE);
	close(fd);
	process_kill(latecomer);
	finish_listed_job(job);
}

/* The header alone is enough: the lane doesn't wait for the rest. */
static void announce_a_long_frame(struct process *self)
{
	const struct frame frame = {FRAME_RECORD, *(const uint32_t *)self->argument};

	CHECK_OK(kvi_socket_send(self->node->worker->routes.to[0].link->socket, &frame,
				 sizeof(frame), soon()));
	CHECK(kvi_control_await_end(&self->node->control) < 0);
}

TEST_ON(ON_TCP, a_longer_frame_fails_the_job_and_names_its_sender)
{
	static const uint32_t lengths[] = {MIN_RING_BYTES / 4 - sizeof(struct frame) + 1,
					   UINT32_MAX};

	for (size_t i = 0; i < ARRAY_SIZE(lengths); i++) {
		struct job *job =
			job_create(JOB(.workers = 1, .servers = 1, .options = "ring_bytes=4K",
				       .argument = &lengths[i], .end_status = ANY_ERROR));

		job_spawn_services(job);

		struct process *worker = job_spawn(
			job, PROCESS(.body = announce_a_long_frame, .end_status = ANY_ERROR));

		job_finish(job);
		CHECK_LOGGED(&job->processes[0], name_of(worker));
		CHECK_LOGGED(&job->processes[0],
			     formatted("it sent a frame of %u bytes", lengths[i]));
	}
}

enum flaw { NO_FLAW, NO_SUCH_PORT, NOT_ITS_ADDRESS, NO_MTU, BAD_LEVEL, LONG_PSN, NO_READS, FLAWS };

/* It connects the lane's port to itself, and goes in two pieces, as TCP may deliver it. */
static struct link_half ask_with(const struct job *job, enum flaw flaw)
{
	struct link_welcome welcome;
	int fd = greet(job, hello_of(1, 1), &welcome);
	const struct port_address *address = &welcome.ports[0].addresses[0];
	struct link_half half = {.port = flaw == NO_SUCH_PORT ? welcome.port_count : 0,
				 .path = {.partition = UINT16_MAX,
					  .mtu = flaw == NO_MTU ? 0 : IBV_MTU_256,
					  .service_level = flaw == BAD_LEVEL ? 16 : 0,
					  .roce_version = address->roce_version},
				 .ip = address->ip,
				 .peer_ip = address->ip,
				 .qp_number = 0xfffffe,
				 .psn = flaw == LONG_PSN ? 1 << 24 : 0,
				 .lid = 1,
				 .reads_sent = 1,
				 .reads_served = flaw != NO_READS};

	CHECK_OK(welcome.status);
	memcpy(half.gid, welcome.ports[0].gid, GID_BYTES);
	half.peer_ip.bytes[GID_BYTES - 1] ^= flaw == NOT_ITS_ADDRESS ? 0x80 : 0;
	CHECK_OK(kvi_socket_send(fd, &half, 10, soon()));
	CHECK_OK(kvi_socket_send(fd, (char *)&half + 10, sizeof(half) - 10, soon()));
	CHECK_OK(kvi_socket_receive(fd, &half, sizeof(half), soon()));
	close(fd);
	return half;
}

TEST_ON(ON_RDMA, only_a_sound_half_of_a_connection_gets_a_queue_pair)
{
	static const char *const reasons[FLAWS] = {[NO_SUCH_PORT] = "wasn't offered",
						   [NOT_ITS_ADDRESS] = "wasn't offered",
						   [NO_MTU] = "wrongly",
						   [BAD_LEVEL] = "wrongly",
						   [LONG_PSN] = "wrongly",
						   [NO_READS] = "can't do RDMA reads"};
	struct job *job = start_listed_job();
	struct process *latecomer = spawn_a_silent_latecomer(job, 1);
	struct link_half answer;

	for (enum flaw flaw = NO_FLAW + 1; flaw < FLAWS; flaw++) {
		answer = ask_with(job, flaw);
		CHECK(answer.status < 0);
		CHECK_CONTAINS(answer.reason, reasons[flaw]);
		CHECK_EQ(answer.ring_rkey | answer.qp_number, 0);
	}
	answer = ask_with(job, NO_FLAW);
	CHECK_OK(answer.status);
	CHECK(answer.qp_number && answer.ring_address);
	CHECK_EQ(answer.path.mtu, IBV_MTU_256);
	process_kill(latecomer);
	finish_listed_job(job);
}
