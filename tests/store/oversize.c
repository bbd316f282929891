/* A message that its receiver has no memory for fails alone, on every path. */
#include "store.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define SPARE_BYTES (40 * MiB)
#define TOO_BIG (80 * MiB) /* also for the addresses that malloc has set aside for a thread */
#define FITS (100 * KiB)

/*
 * A request's tag is the size of the reply that it wants, with this bit if that is to be in place.
 */
enum { IN_PLACE = 1 };

static const void *zeros;
static bool is_short;

static void do_nothing(void *context)
{
	(void)context;
}

static void reply_as_asked(void *context, struct kvl_message *request)
{
	struct process *self = context;
	const struct kvl_part parts[] = {{zeros, request->tag & ~IN_PLACE}, {zeros, FITS}};

	CHECK_EQ(request->parts[request->part_count / 2].bytes, FITS);
	if (request->tag & IN_PLACE)
		CHECK_OK(kvl_reply_in_place(self->node, request, parts, 2, do_nothing, NULL));
	else
		CHECK_EQ(kvl_reply(self->node, request, parts, 2),
			 is_short && parts[0].bytes == TOO_BIG ? -ENOMEM : 0);
}

static void count_reply(void *context, const struct kvl_message *reply)
{
	CHECK_EQ(reply->parts[0].bytes, FITS);
	++*(int *)context;
}

/* Sends one that must fail, between two that mustn't. */
static void check_fails_alone(kvl_node *node, enum kvl_role role, int rank, size_t bytes,
			      uint64_t tag, const char *complaint)
{
	const struct kvl_part parts[] = {{zeros, FITS}, {zeros, bytes}, {zeros, FITS}};
	kvl_request requests[3];
	int replies = 0;

	for (int i = 0; i < 3; i++)
		CHECK_OK(kvl_send(node,
				  KVL_ENVELOPE(.roles = role_set(role), .rank = rank,
					       .parts = parts, .part_count = i == 1 ? 3 : 1,
					       .tag = i == 1 ? tag : FITS, .on_reply = count_reply,
					       .context = &replies),
				  &requests[i]));
	CHECK_OK(kvl_wait(node, requests[0], -1));
	CHECK_FAILS(kvl_wait(node, requests[1], -1), -ENOMEM, complaint);
	CHECK_OK(kvl_wait(node, requests[2], -1));
	CHECK_EQ(replies, 2);
}

/* A thread's first malloc may set 64 MiB aside between the look and the limit. */
static void run_short_of_memory(void)
{
	for (rlim_t limit = 0, wanted;
	     (wanted = process_status_kib(getpid(), "VmSize") * KiB + SPARE_BYTES) != limit;) {
		limit = wanted;
		CHECK_OK(setrlimit(RLIMIT_AS, &(struct rlimit){limit, RLIM_INFINITY}));
	}
}

/* The argument has the role of the node that is short of memory, and that of its peer. */
static void exchange_too_much(struct process *self)
{
	const enum kvl_role *roles = self->argument;
	kvl_node *node = self->node;

	zeros = mmap(NULL, TOO_BIG, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(zeros != MAP_FAILED);
	is_short = is_node(self, roles[0], 0);
	CHECK_OK(kvl_on_message(node, reply_as_asked, self));
	/*
	 * A worker's first buffer loads hwloc, whose plugins may take all the addresses to spare.
	 */
	if (self->plan.role == KVL_ROLE_WORKER)
		CHECK_OK(kvl_alloc(node, 1, &(void *){NULL}));
	if (is_short)
		run_short_of_memory();
	CHECK_OK(kvl_barrier_among(node, EVERY_ROLE));
	if (is_short) {
		check_fails_alone(node, roles[1], 0, FITS, TOO_BIG,
				  "no memory for the reply of 80");
		check_fails_alone(node, roles[1], 0, FITS, TOO_BIG | IN_PLACE,
				  "no memory for the reply of 80");
	} else if (is_node(self, roles[1], 0)) {
		check_fails_alone(node, roles[0], 0, TOO_BIG, FITS,
				  "no memory for a message of 80");
		check_fails_alone(node, roles[0], 0, FITS, TOO_BIG,
				  "out of memory for a reply of 80");
	}
	CHECK_OK(kvl_barrier_among(node, EVERY_ROLE));
}

static void run_between(enum kvl_role short_of_memory, enum kvl_role peer)
{
	if (!MEMORY_IS_MEASURABLE)
		SKIP("a sanitizer can't run under ulimit -v");
	run_on_every_node(JOB(.workers = 1, .servers = 1, .body = exchange_too_much,
			      .argument = (const enum kvl_role[]){short_of_memory, peer}));
}

TEST(a_message_too_big_for_a_server_fails_alone)
{
	run_between(KVL_ROLE_SERVER, KVL_ROLE_WORKER);
}

TEST(a_message_too_big_for_a_worker_fails_alone)
{
	run_between(KVL_ROLE_WORKER, KVL_ROLE_SERVER);
}

TEST_ON(ON_SHM, a_relayed_message_too_big_for_its_receiver_fails_alone)
{
	run_between(KVL_ROLE_SERVER, KVL_ROLE_SCHEDULER);
}

enum { MANY_PARTS = 1024 };

static void echo(void *node, struct kvl_message *request)
{
	CHECK_OK(kvl_reply(node, request, request->parts, request->part_count));
}

static void compare_parts(void *context, const struct kvl_message *reply)
{
	const struct kvl_part *sent = context;

	CHECK_EQ(reply->part_count, MANY_PARTS);
	for (size_t i = 0; i < MANY_PARTS; i++) {
		CHECK_EQ(reply->parts[i].bytes, sent[i].bytes);
		check_bytes(__FILE__, __LINE__, "a part", reply->parts[i].data, sent[i].data,
			    sent[i].bytes);
	}
}

static void echo_many_parts(struct process *self)
{
	static struct kvl_part parts[MANY_PARTS];
	static uint32_t numbers[2 * MANY_PARTS];

	CHECK_OK(kvl_on_message(self->node, echo, self->node));
	if (self->plan.role != KVL_ROLE_WORKER)
		return;
	for (uint32_t i = 0; i < ARRAY_SIZE(numbers); i++)
		numbers[i] = i;
	for (size_t i = 0; i < MANY_PARTS; i++)
		parts[i] = (struct kvl_part){numbers + i, 3 * i};
	CHECK_OK(kvl_send(self->node,
			  KVL_ENVELOPE(.roles = KVL_SERVERS | KVL_SCHEDULER, .rank = KVL_EVERY_RANK,
				       .parts = parts, .part_count = MANY_PARTS,
				       .on_reply = compare_parts, .context = parts),
			  NULL));
}

TEST_ON(ON_HOST, small_parts_that_overfill_the_first_segment_arrive_whole)
{
	run_on_every_node(JOB(.workers = 1, .servers = 1, .body = echo_many_parts));
}
