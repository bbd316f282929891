/* Once its pools have grown to the work, no node asks for anything to do it. */
#include <stdio.h>
#include <stdlib.h>

#include "harness.h"
#include "scarcity.h"

enum { WORKERS = 2, KEYS = 4, ROUNDS = 10, STRETCHES = 8, ROW_WIDTH = 2 };

struct work {
	size_t count; /* of floats */
	enum kvl_mode mode;
	bool plain_memory, table, in_group;
};

struct rig {
	kvl_node *node;
	kvl_queue *queue;
	kvl_key *keys[KEYS];
	kvl_group *group; /* if the work is collectives */
	float *src, *dst;
	size_t count;
};

/* Every node counts here. */
static struct shortage *census_of(const struct process *process)
{
	return process->job->shared;
}

static void start_counting(struct process *self)
{
	scarcity_begin(census_of(self));
}

/* Blocking, as a request, and by a queue. */
static void use_every_form(const struct rig *rig, uint32_t kind)
{
	struct kvl_op ops[KEYS];
	struct kvl_event event;
	kvl_request request;

	for (size_t i = 0; i < KEYS; i++)
		ops[i] = KVL_OP(.kind = kind, .key = rig->keys[i], .group = rig->group,
				.src = rig->src, .dst = rig->dst + i * rig->count,
				.bytes = rig->count * sizeof(float));
	CHECK_OK(kvl_submit(rig->node, ops, 1, NULL));
	CHECK_OK(kvl_submit(rig->node, ops, KEYS, &request));
	CHECK_OK(kvl_wait(rig->node, request, -1));
	CHECK_OK(kvl_queue_submit(rig->queue, ops, KEYS));
	for (int i = 0; i < KEYS; i++) {
		CHECK_EQ(kvl_queue_poll(rig->queue, &event, 1, -1), 1);
		CHECK_OK(event.status);
	}
}

static void use_the_group(const struct rig *rig)
{
	size_t bytes = rig->count * sizeof(float);
	const struct kvl_part sends[WORKERS] = {{rig->src, bytes}, {rig->src, bytes}};
	const struct kvl_room receives[WORKERS] = {{rig->dst, bytes},
						   {rig->dst + rig->count, bytes}};
	int other = !kvl_group_rank(rig->group);
	kvl_request request;

	CHECK_OK(kvl_allgather(rig->group, rig->src, rig->dst, rig->count, KVL_F32, NULL));
	CHECK_OK(kvl_reduce_scatter(rig->group, rig->dst, rig->dst + WORKERS * rig->count,
				    rig->count, KVL_F32, KVL_REDUCE_MAX, NULL));
	CHECK_OK(kvl_group_broadcast(rig->group, rig->dst, rig->count, KVL_F32, 1, NULL));
	CHECK_OK(kvl_alltoall(rig->group, sends, receives, NULL));
	CHECK_OK(kvl_group_send(rig->group, rig->src, bytes, other, 0, &request));
	CHECK_OK(kvl_group_barrier(rig->group, NULL));
	CHECK_OK(kvl_group_receive(rig->group, rig->dst, bytes, other, 0, NULL, NULL));
	CHECK_OK(kvl_wait(rig->node, request, -1));
	use_every_form(rig, KVL_OP_ALLREDUCE);
}

/* The count, in a moment at which no worker has anything pending. */
static unsigned calls_so_far(const struct process *self)
{
	unsigned calls = 0;

	CHECK_OK(kvl_barrier(self->node));
	for (const struct site *site = census_of(self)->sites; site->address; site++)
		calls += site->count;
	CHECK_OK(kvl_barrier(self->node));
	return calls;
}

/* Timing decides when a pool meets its peak, so any one stretch without a call will do. */
static bool settles(const struct process *self, const struct rig *rig)
{
	unsigned before = calls_so_far(self);

	CHECK(before > 0);
	for (int stretch = 0; stretch < STRETCHES; stretch++) {
		for (int round = 0; round < ROUNDS; round++) {
			if (rig->group) {
				use_the_group(rig);
				continue;
			}
			use_every_form(rig, KVL_OP_PUSH);
			use_every_form(rig, KVL_OP_PULL);
			use_every_form(rig, KVL_OP_PUSHPULL);
		}

		unsigned after = calls_so_far(self);

		if (after == before)
			return true;
		before = after;
	}
	return false;
}

static void note_busy_sites(const struct shortage *census)
{
	extern const char __executable_start[];

	for (const struct site *site = census->sites; site->address; site++)
		if (site->count >= STRETCHES)
			note("%u calls from %#tx (see addr2line)", site->count,
			     (const char *)site->address - __executable_start);
}

static void check_work(const struct process *self, struct work work)
{
	size_t bytes = (KEYS + 1) * work.count * sizeof(float);
	struct rig rig = {.node = self->node, .count = work.count};
	void *memory = work.plain_memory ? malloc(bytes) : NULL;
	char name[64] = "group";

	if (!work.plain_memory)
		CHECK_OK(kvl_alloc(self->node, bytes, &memory));
	CHECK(memory);
	rig.src = memory;
	rig.dst = rig.src + work.count;
	for (size_t i = 0; i < work.count; i++)
		rig.src[i] = 1;
	if (work.in_group)
		CHECK_OK(kvl_group_open(self->node, name, NULL, 0, &rig.group));
	for (int i = 0; !rig.group && i < KEYS; i++) {
		snprintf(name, sizeof(name), "%zu %d %d %d", work.count, work.mode, work.table, i);
		CHECK_OK(kvl_declare(
			self->node,
			KVL_KEY(.name = name, .count = work.table ? ROW_WIDTH : work.count,
				.mode = work.mode, .flags = work.table ? KVL_KEY_TABLE : 0),
			&rig.keys[i]));
	}
	CHECK_OK(kvl_queue_open(self->node, &rig.queue));
	if (!settles(self, &rig)) {
		note_busy_sites(census_of(self));
		FAIL("ops on the likes of \"%s\" allocate without end", name);
	}
	CHECK(rig.dst[KEYS * work.count - 1] == (work.mode == KVL_MODE_SYNC ? WORKERS : 1));
	CHECK_OK(kvl_queue_close(rig.queue));
	if (work.plain_memory)
		free(memory);
}

static void check_modes_and_memory(struct process *self)
{
	struct work work = *(const struct work *)self->argument;

	for (int variant = 0; variant < (work.in_group ? 1 : 4); variant++) {
		work.mode = variant % 2 ? KVL_MODE_ASYNC : KVL_MODE_SYNC;
		work.plain_memory = variant / 2;
		check_work(self, work);
	}
}

static void check_size(struct work work)
{
	struct job *job =
		job_create(JOB(.workers = WORKERS, .servers = 1, .argument = &work,
			       .options = "lanes=1 spin_us=0", .body = check_modes_and_memory));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .before_open = start_counting));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .before_open = start_counting));
	for (int rank = 0; rank < WORKERS; rank++)
		job_spawn(job, PROCESS(.rank = rank, .before_open = start_counting));
	job_finish(job);
}

TEST(steady_ops_on_small_values_allocate_nothing)
{
	check_size((struct work){.count = 2});
	check_size((struct work){.count = 1024});
}

/* Of two chunks. */
TEST(steady_ops_on_large_values_allocate_nothing)
{
	check_size((struct work){.count = 40000});
}

TEST(steady_ops_on_rows_allocate_nothing)
{
	check_size((struct work){.count = ROW_WIDTH, .table = true});
	check_size((struct work){.count = 10000, .table = true});
}

TEST(steady_collectives_allocate_nothing)
{
	check_size((struct work){.count = 2, .in_group = true});
	check_size((struct work){.count = 100000, .in_group = true});
}
