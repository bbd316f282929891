/* Requests between nodes: who gets them, in what order, and with what in them. */
#include "store.h"

#include <unistd.h>

enum { MAX_PARTS = 1024, ROLES = 3 };

/* A request's tag names its sender. */
static uint64_t node_bit(uint32_t role, int rank)
{
	return UINT64_C(1) << (8 * (role - KVL_ROLE_WORKER) + rank);
}

static void echo(void *context, struct kvl_message *request)
{
	struct process *self = context;

	CHECK_EQ(request->tag, node_bit(request->role, request->rank));
	if (self->job->plan.servers)
		CHECK_EQ(request->to_role, self->plan.role);
	for (size_t i = 0; i < request->part_count; i++)
		CHECK_EQ((uintptr_t)request->parts[i].data % 16, 0);
	CHECK_OK(kvl_reply(self->node, request, request->parts, request->part_count));
}

struct echoes {
	const struct kvl_envelope *sent;
	uint64_t from;
};

static void check_echo(void *context, const struct kvl_message *reply)
{
	struct echoes *echoes = context;
	const struct kvl_envelope *sent = echoes->sent;

	CHECK_EQ(reply->tag, sent->tag);
	CHECK_EQ(reply->part_count, sent->part_count);
	for (size_t i = 0; i < reply->part_count; i++) {
		CHECK_EQ(reply->parts[i].bytes, sent->parts[i].bytes);
		CHECK_EQ((uintptr_t)reply->parts[i].data % 16, 0);
		if (sent->parts[i].bytes)
			check_bytes(__FILE__, __LINE__, "a part", reply->parts[i].data,
				    sent->parts[i].data, sent->parts[i].bytes);
	}
	CHECK(!(echoes->from & node_bit(reply->role, reply->rank)));
	echoes->from |= node_bit(reply->role, reply->rank);
}

/* Returns who replied. */
static uint64_t call(struct process *self, uint32_t roles, int rank, const struct kvl_part *parts,
		     size_t count)
{
	struct echoes echoes = {0};

	echoes.sent =
		KVL_ENVELOPE(.roles = roles, .rank = rank, .parts = parts, .part_count = count,
			     .tag = node_bit(self->plan.role, self->rank), .on_reply = check_echo,
			     .context = &echoes);
	CHECK_OK(kvl_send(self->node, echoes.sent, NULL));
	return echoes.from;
}

static void call_everyone(struct process *self)
{
	const int counts[ROLES] = {kvl_num_workers(self->node), kvl_num_servers(self->node), 1};
	const struct kvl_part parts[] = {{"hello", 5}, {&self->pid, sizeof(self->pid)}};

	CHECK_OK(kvl_on_message(self->node, echo, self));
	for (uint32_t role = KVL_ROLE_WORKER; role <= KVL_ROLE_SCHEDULER; role++)
		for (int rank = 0; rank < counts[role - KVL_ROLE_WORKER]; rank++)
			CHECK_EQ(call(self, role_set(role), rank, parts, 2), node_bit(role, rank));
	for (uint32_t roles = KVL_WORKERS; roles <= EVERY_ROLE; roles += KVL_WORKERS) {
		uint64_t group = 0;

		for (uint32_t role = KVL_ROLE_WORKER; role <= KVL_ROLE_SCHEDULER; role++)
			if (roles & role_set(role))
				group |= node_bit(role, counts[role - KVL_ROLE_WORKER]) -
					 node_bit(role, 0);
		CHECK_EQ(call(self, roles, KVL_EVERY_RANK, parts, 2), group);
	}
	CHECK_OK(kvl_barrier_among(self->node, EVERY_ROLE));
}

TEST(every_node_reaches_every_node_and_group_itself_included)
{
	run_on_every_node(JOB(.workers = 2, .servers = 2, .body = call_everyone));
}

TEST(a_joint_node_answers_once_for_each_of_its_roles)
{
	run_job(JOB(.workers = 2, .body = call_everyone));
	run_job(JOB(.workers = 1, .body = call_everyone));
}

static void fill_randomly(void *data, size_t bytes, uint64_t seed)
{
	for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
		uint64_t word = next_random(&seed);

		memcpy((char *)data + at, &word, min_u64(sizeof(word), bytes - at));
	}
}

static void send_every_shape(struct process *self, uint32_t role, int rank)
{
	const size_t large = test_is_on(ON_RDMA) ? 600 * KiB : 5 * MiB;
	static struct kvl_part parts[MAX_PARTS];
	static char text[2 * MAX_PARTS];
	uint32_t roles = role_set(role);

	fill_randomly(text, sizeof(text), role);
	for (size_t i = 0; i < MAX_PARTS; i++)
		parts[i] = (struct kvl_part){i % 67 ? text + i : NULL, i % 67};
	CHECK_EQ(call(self, roles, rank, NULL, 0), node_bit(role, rank));
	CHECK_EQ(call(self, roles, rank, parts, 1), node_bit(role, rank));
	CHECK_EQ(call(self, roles, rank, parts, MAX_PARTS), node_bit(role, rank));

	/* Only workers have memory of the other kinds. */
	bool is_worker = self->plan.role == KVL_ROLE_WORKER;
	struct buffer first = buffer_open(self->node, is_worker ? ALLOCATED : PLAIN, large + 1);
	struct buffer second = buffer_open(self->node, PLAIN, large / 2 + 3);

	fill_randomly(first.data, first.bytes, 1);
	fill_randomly(second.data, second.bytes, 2);
	parts[1] = (struct kvl_part){first.data, first.bytes};
	parts[3] = (struct kvl_part){second.data, second.bytes};
	CHECK_EQ(call(self, roles, rank, parts, 5), node_bit(role, rank));
	for (size_t bytes = KiB; bytes <= 128 * KiB; bytes *= 2)
		CHECK_EQ(call(self, roles, rank, &(struct kvl_part){second.data, bytes - 8}, 1),
			 node_bit(role, rank));
	buffer_close(&first);
	buffer_close(&second);
}

static void send_shapes_around(struct process *self)
{
	CHECK_OK(kvl_on_message(self->node, echo, self));
	if (is_node(self, KVL_ROLE_WORKER, 0)) {
		send_every_shape(self, KVL_ROLE_SERVER, 0);
		send_every_shape(self, KVL_ROLE_WORKER, 1);
	} else if (is_node(self, KVL_ROLE_SERVER, 0)) {
		send_every_shape(self, KVL_ROLE_WORKER, 0);
	} else if (is_node(self, KVL_ROLE_SCHEDULER, 0) && !test_is_on(ON_RDMA)) {
		send_every_shape(self, KVL_ROLE_SERVER, 0);
		send_every_shape(self, KVL_ROLE_SCHEDULER, 0);
	}
	CHECK_OK(kvl_barrier_among(self->node, EVERY_ROLE));
}

TEST(parts_of_any_number_and_size_arrive_whole_over_links_and_the_relay)
{
	run_on_every_node(JOB(.workers = 2, .servers = 1, .body = send_shapes_around));
}

static void check_sequence(void *context, struct kvl_message *request)
{
	static uint64_t next[ROLES][2];
	struct process *self = context;

	CHECK_EQ(request->tag, next[request->role - KVL_ROLE_WORKER][request->rank]++);
	job_post(self->job, "handled");
	CHECK_OK(kvl_reply(self->node, request, NULL, 0));
}

enum { SEQUENCE = 60 };

static void send_a_sequence(struct process *self)
{
	static char data[100 * KiB];
	kvl_request requests[SEQUENCE];

	CHECK_OK(kvl_on_message(self->node, check_sequence, self));
	for (uint64_t i = 0; i < SEQUENCE; i++) {
		/* A small request must not overtake a large one. */
		struct kvl_part part = {data, i % 20 == 3 ? sizeof(data) : i};

		CHECK_OK(kvl_send(self->node,
				  KVL_ENVELOPE(.roles = EVERY_ROLE, .rank = KVL_EVERY_RANK,
					       .tag = i, .parts = &part, .part_count = 1),
				  &requests[i]));
	}
	for (size_t i = 0; i < SEQUENCE; i++)
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
	CHECK_OK(kvl_barrier_among(self->node, EVERY_ROLE));
}

TEST(requests_from_one_node_are_handled_in_the_order_sent)
{
	struct job *job = run_on_every_node(
		JOB(.workers = 2, .servers = 1, .options = "lanes=2", .body = send_a_sequence));

	CHECK_EQ(job_count(job, "handled"), 4 * 4 * SEQUENCE);
}

enum { FLOOD_REQUESTS = 512, FLOOD_BYTES = 256 * 1024 };

static void handle_slowly(void *context, struct kvl_message *request)
{
	struct process *self = context;

	usleep(request->tag ? 300 : 300000);
	CHECK_EQ(request->parts[0].bytes, FLOOD_BYTES);
	CHECK_OK(kvl_reply(self->node, request, NULL, 0));
}

static void flood(struct process *self)
{
	static char data[FLOOD_BYTES];
	static kvl_request requests[FLOOD_REQUESTS];
	struct kvl_envelope envelope = *(const struct kvl_envelope *)self->argument;
	bool sends = is_node(self, KVL_ROLE_WORKER, 1);
	const long quarter_kib = FLOOD_REQUESTS * (FLOOD_BYTES / KiB) / 4;
	long before = process_status_kib(self->pid, "VmHWM");

	CHECK_OK(kvl_on_message(self->node, handle_slowly, self));
	envelope.parts = &(struct kvl_part){data, sizeof(data)};
	envelope.part_count = 1;
	for (; sends && envelope.tag < FLOOD_REQUESTS; envelope.tag++)
		CHECK_OK(kvl_send(self->node, &envelope, &requests[envelope.tag]));
	for (size_t i = 0; sends && i < FLOOD_REQUESTS; i++)
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
	CHECK_OK(kvl_barrier_among(self->node, EVERY_ROLE));
	if (MEMORY_IS_MEASURABLE)
		CHECK_BETWEEN(process_status_kib(self->pid, "VmHWM") - before, -1024, quarter_kib);
}

TEST_ON(ON_HOST, a_flood_against_a_slow_handler_swells_no_node)
{
	run_on_every_node(JOB(.workers = 2, .servers = 1, .body = flood,
			      .argument = KVL_ENVELOPE(.roles = KVL_SERVERS)));
	run_on_every_node(JOB(.workers = 2, .servers = 1, .body = flood,
			      .argument = KVL_ENVELOPE(.roles = KVL_WORKERS)));
}

static void send_bad_envelopes(struct process *self)
{
	static const struct kvl_part parts[MAX_PARTS + 1];
	const struct kvl_envelope *const envelopes[] = {
		NULL,
		&(struct kvl_envelope){.roles = KVL_SERVERS},
		KVL_ENVELOPE(.roles = 0),
		KVL_ENVELOPE(.roles = KVL_ROLE_SERVER),
		KVL_ENVELOPE(.roles = KVL_SERVERS, .rank = 1),
		KVL_ENVELOPE(.roles = KVL_SCHEDULER, .rank = 1),
		KVL_ENVELOPE(.roles = KVL_WORKERS, .rank = -2),
		KVL_ENVELOPE(.roles = KVL_WORKERS | KVL_SERVERS, .rank = 0),
		KVL_ENVELOPE(.roles = KVL_SERVERS, .part_count = 1),
		KVL_ENVELOPE(.roles = KVL_SERVERS, .parts = parts, .part_count = MAX_PARTS + 1),
		KVL_ENVELOPE(.roles = KVL_SERVERS, .parts = &(struct kvl_part){NULL, 1},
			     .part_count = 1),
	};

	CHECK_EQ(kvl_on_message(self->node, NULL, NULL), -EINVAL);
	CHECK_OK(kvl_on_message(self->node, echo, self));
	CHECK(kvl_on_message(self->node, check_sequence, self) < 0);
	for (size_t i = 0; i < ARRAY_SIZE(envelopes); i++)
		if (kvl_send(self->node, envelopes[i], NULL) != -EINVAL)
			FAIL("envelope %zu was not refused", i);
	CHECK_EQ(kvl_reply(self->node, NULL, NULL, 0), -EINVAL);
	CHECK_EQ(call(self, KVL_SERVERS, 0, NULL, 0), node_bit(KVL_ROLE_SERVER, 0));
	CHECK_OK(kvl_barrier_among(self->node, EVERY_ROLE));
}

TEST_ON(ON_HOST, a_bad_envelope_or_a_second_handler_is_refused)
{
	run_on_every_node(JOB(.workers = 1, .servers = 1, .body = send_bad_envelopes));
}
