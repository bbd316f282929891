/* Values whose sizes don't fit 32 bits. They take twice their size: one buffer, and the server. */
#include "support.h"

/* No two words are alike, so a wrapped offset shows. */
static uint64_t word_at(size_t index)
{
	return (index + 1) * UINT64_C(0x9e3779b97f4a7c15);
}

static void check_words(const uint64_t *words, size_t first, size_t count, uint64_t factor)
{
	for (size_t i = 0; i < count; i++)
		if (words[i] != factor * word_at(first + i))
			FAIL("word %zu is %#" PRIx64, first + i, words[i]);
}

static void move_huge_value(struct process *self, size_t bytes, enum memory memory)
{
	size_t count = bytes / sizeof(uint64_t);
	kvl_key *key = declare(self->node, KVL_KEY(.name = "huge", .count = count, .dtype = KVL_I64,
						   .update = KVL_UPDATE_ADD));
	struct buffer buffer = buffer_open(self->node, memory, bytes);
	uint64_t *words = buffer.data, last[2];

	for (size_t i = 0; i < count; i++)
		words[i] = word_at(i);
	CHECK_OK(kvl_set(key, words, bytes, NULL));
	CHECK_OK(kvl_pushpull(key, words, words, bytes, NULL));
	check_words(words, 0, count, 2);
	run_op(self->node, KVL_OP(.kind = KVL_OP_PULL, .key = key, .dst = last,
				  .offset = bytes - sizeof(last), .bytes = sizeof(last)));
	check_words(last, count - 2, 2, 2);
	buffer_close(&buffer);
}

static void move_beyond_2_gib(struct process *self)
{
	move_huge_value(self, 2 * GiB + 8, PLAIN);
}

TEST_ON(ON_SHM | ON_TCP, a_value_of_2_gib_and_8_bytes_in_plain_memory)
{
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=1", .body = move_beyond_2_gib,
		    .hang_seconds = 600));
}

static void move_beyond_4_gib(struct process *self)
{
	move_huge_value(self, 4 * GiB + 8, ALLOCATED);
}

TEST_ON(ON_SHM | ON_TCP, a_value_of_4_gib_and_8_bytes_in_one_stripe)
{
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=1", .body = move_beyond_4_gib,
		    .hang_seconds = 600));
}
