/*
 * Bounce buffers, seen from inside: that ordinary memory takes them, and what a lane refuses.
 */
#include <sys/resource.h>

#include "link/rdma/internal.h"
#include "link/shm/internal.h"
#include "node.h"
#include "support.h"
#include "worker/modules.h"

enum { VALUE_BYTES = 3 * MIB + 20 };

static struct link *link_of(const struct process *worker)
{
	return worker->node->worker->routes.to->link;
}

/* Returns how many bytes have gone through the worker's rings. */
static uint64_t sum_ordinary_memory(struct process *self)
{
	kvl_key *key = declare_words(self, "words", VALUE_BYTES, KVL_MODE_SYNC);
	uint32_t *words = malloc(VALUE_BYTES);

	CHECK(words);
	fill_words(words, VALUE_BYTES, (uint32_t)self->rank + 1);
	CHECK_OK(kvl_pushpull(key, words, words, VALUE_BYTES, NULL));
	check_words(words, VALUE_BYTES, step_of_sum(self));
	free(words);

	worker_lock(self->node->worker);

	struct link *link = link_of(self);
	uint64_t bytes = link->maps ? shm_of(link)->in.position + shm_of(link)->out.position
				    : rdma_of(link)->in.position + rdma_of(link)->out.position;

	worker_unlock(self->node->worker);
	return bytes;
}

static void sum_past_the_rings(struct process *self)
{
	CHECK_BETWEEN(sum_ordinary_memory(self), 1, 64 * KIB);
}

/* Ten are more than one pass reads or writes. */
TEST_ON(ON_SHM | ON_RDMA, ordinary_memory_goes_past_the_rings)
{
	run_job(JOB(.workers = test_is_on(ON_SHM) ? 10 : 2, .servers = 1, .options = "lanes=1",
		    .body = sum_past_the_rings));
}

static void sum_under_a_file_limit(struct process *self)
{
	const rlim_t limit = (rlim_t)MIN_BOUNCE_BYTES / 2 << self->rank;

	CHECK_OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){limit, limit}));
	CHECK_EQ(sum_ordinary_memory(self) > VALUE_BYTES, limit < MIN_BOUNCE_BYTES);
}

TEST_ON(ON_SHM, under_a_file_limit_a_bounce_buffer_shrinks_and_then_gives_way_to_the_rings)
{
	run_job(JOB(.workers = 3, .servers = 1, .options = "lanes=1",
		    .body = sum_under_a_file_limit));
}

/* ---- Frames that break the rules ------------------------------------------------------------ */

struct forgery {
	const char *complaint;
	enum frame_type type;
	size_t bytes;
	union {
		struct frame_bounce bounce;
		struct frame_copied copied;
	} body;
	bool after_offer;
};

static void send_forgery(struct link *link, const struct forgery *forgery)
{
	char *room = kvi_link_frame(link, forgery->type, forgery->bytes);

	CHECK(room);
	memcpy(room, &forgery->body, forgery->bytes);
	link_wake(link);
}

static void forge_at_worker(struct process *self)
{
	const struct forgery *forgery = self->argument;
	kvl_key *key = declare_words(self, "marker", MIB, KVL_MODE_SYNC);
	uint32_t *words = calloc(1, MIB);

	CHECK(words);
	if (forgery->after_offer)
		CHECK_OK(kvl_push(key, words, MIB, NULL));
	worker_lock(self->node->worker);
	send_forgery(link_of(self), forgery);
	worker_unlock(self->node->worker);
	CHECK_FAILS(kvl_push(key, words, MIB, NULL), -ECONNRESET, forgery->complaint);
	free(words);
}

static void check_forgery(const struct forgery *forgery)
{
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=1", .body = forge_at_worker,
		    .argument = forgery, .end_status = ANY_ERROR));
}

static void check_offer(uint32_t bytes, bool is_second)
{
	check_forgery(&(struct forgery){
		formatted("offered a bounce buffer of %u bytes that won't do", bytes), FRAME_BOUNCE,
		sizeof(struct frame_bounce), .body.bounce.bytes = bytes, .after_offer = is_second});
}

TEST_ON(ON_SHM, a_lane_takes_one_bounce_buffer_of_a_size_that_it_can_divide)
{
	check_offer(MIN_BOUNCE_BYTES / 2, false);
	check_offer(MIN_BOUNCE_BYTES + 4096, false);
	check_offer(MIN_BOUNCE_BYTES, true);
}

TEST_ON(ON_SHM | ON_RDMA, a_lane_takes_no_word_of_copies_that_it_did_not_order)
{
	static const struct frame_copied claims[] = {{.fills = 1}, {.drains = 1}};

	for (size_t i = 0; i < ARRAY_SIZE(claims); i++)
		check_forgery(&(struct forgery){"confirmed a copy that wasn't asked for",
						FRAME_COPIED, sizeof(*claims),
						.body.copied = claims[i], .after_offer = true});
}
