/* Callers that have the token, but no right to the rank, the terms or the cookie that they show. */
#include <rdma/rdma_cma.h>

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
	CHECK_OK(kvi_socket_receive(fd, welcome, sizeof(*welcome), soon()));
	return fd;
}

static void check_turned_away(const struct job *job, struct link_hello hello, const char *reason)
{
	struct link_welcome welcome;

	CHECK_EQ(await_hang_up(greet(job, hello, &welcome)), 0);
	CHECK(welcome.status < 0);
	CHECK_CONTAINS(welcome.reason, reason);
	CHECK_EQ(welcome.ring_rkey, 0);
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

/* Returns 0 or a negative errno, and leaves the connection open in `id` either way. */
static int show_cookie(const struct link_welcome *welcome, const struct link_private_data *data,
		       uint8_t bytes, struct rdma_cm_id **id)
{
	struct ibv_qp_init_attr queues = {.qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}};
	struct rdma_conn_param terms = {.private_data = data,
					.private_data_len = bytes,
					.responder_resources = 1,
					.initiator_depth = 1};
	struct address_list lane;

	CHECK_OK(kvi_address_resolve(welcome->address, (uint16_t)welcome->port, &lane));
	CHECK_OK(rdma_create_id(NULL, id, NULL, RDMA_PS_TCP));
	CHECK_OK(rdma_resolve_addr(*id, NULL, &lane.items[0].any, 20000));
	CHECK_OK(rdma_resolve_route(*id, 20000));
	CHECK_OK(rdma_create_qp(*id, NULL, &queues));
	return rdma_connect(*id, &terms) < 0 ? -errno : 0;
}

static void check_rejected(const struct link_welcome *welcome, const struct link_private_data *data,
			   uint8_t bytes)
{
	struct rdma_cm_id *id;

	CHECK_EQ(show_cookie(welcome, data, bytes, &id), -ECONNREFUSED);
	rdma_destroy_ep(id);
}

static void try_cookies(struct process *self)
{
	struct link_private_data data = {.magic = WIRE_MAGIC, .version = WIRE_VERSION};
	struct link_welcome welcome, earlier;
	struct rdma_cm_id *id;

	close(greet(self->job, hello_of(1, 1), &earlier));

	int fd = greet(self->job, hello_of(1, 1), &welcome);

	CHECK_OK(welcome.status);
	check_rejected(&welcome, &data, 0);
	check_rejected(&welcome, &data, sizeof(data));
	memcpy(data.cookie, earlier.cookie, ID_BYTES);
	check_rejected(&welcome, &data, sizeof(data));
	memcpy(data.cookie, welcome.cookie, ID_BYTES);
	data.cookie[ID_BYTES - 1] ^= 1;
	check_rejected(&welcome, &data, sizeof(data));
	data.cookie[ID_BYTES - 1] ^= 1;
	CHECK_OK(show_cookie(&welcome, &data, sizeof(data), &id));
	check_rejected(&welcome, &data, sizeof(data));
	rdma_destroy_ep(id);
	close(fd);
}

TEST_ON(ON_RDMA, only_the_right_rdma_cookie_connects_and_only_once)
{
	struct job *job = start_listed_job();
	struct process *latecomer = spawn_a_silent_latecomer(job, 1);

	process_finish(job_spawn(job, PROCESS(.rank = 2, .main = try_cookies)));
	process_kill(latecomer);
	finish_listed_job(job);
}
