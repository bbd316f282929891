/* Both ends of a ring of frames. The link above it is replaced by the two functions below. */
#include "unit.h"

#include "link/ring.h"

static _Alignas(FRAME_ALIGNMENT) char memory[MIN_RING_BYTES];
static unsigned delivered;
static int failure;

/* Frame N is filled with the byte N. */
void kvi_link_receive(struct link *link, struct frame frame, const char *body)
{
	char expected[sizeof(memory)];

	(void)link;
	assert_int_equal(frame.type, FRAME_RECORD);
	assert_true(range_fits((size_t)(body - memory), frame.bytes, sizeof(memory)));
	memset(expected, (char)delivered++, frame.bytes);
	assert_memory_equal(body, expected, frame.bytes);
}

void kvi_link_fail(struct link *link, int status, const char *format, ...)
{
	(void)link;
	(void)format;
	failure = status;
}

static struct ring ring_at(uint64_t position)
{
	delivered = failure = 0;
	return (struct ring){.base = memory, .size = sizeof(memory), .position = position};
}

static bool send_frame(struct ring *writer, uint64_t freed, uint32_t bytes, unsigned number)
{
	struct frame *frame = kvi_ring_reserve(writer, freed, sizeof(*frame) + bytes);

	if (frame) {
		*frame = (struct frame){FRAME_RECORD, bytes};
		memset(frame + 1, (char)number, bytes);
	}
	return frame;
}

TEST(frames_arrive_whole_and_in_order_across_many_wraps)
{
	const uint64_t start = UINT32_MAX - 7 - 10 * sizeof(memory);
	struct ring writer = ring_at(start), reader = writer;
	uint64_t seed = 5;
	unsigned sent = 0;

	while (sent < 20000) {
		uint32_t bytes = random_below(&seed, sizeof(memory) / 2 - sizeof(struct frame));

		if (send_frame(&writer, reader.position, bytes >> random_below(&seed, 8), sent)) {
			sent++;
			continue;
		}
		assert_true(reader.position < writer.position); /* an empty ring has room */
		for (int n = random_below(&seed, 9); n-- && reader.position < writer.position;)
			ring_deliver(&reader, NULL, writer.position);
		assert_int_equal(failure, 0);
	}
	while (reader.position < writer.position && !failure)
		ring_deliver(&reader, NULL, writer.position);
	assert_int_equal(delivered, sent);
	assert_true(writer.last_wrap > UINT32_MAX);
}

TEST(a_ring_fills_to_its_last_byte_and_a_wrap_costs_what_it_skips)
{
	struct ring ring = ring_at(0);

	assert_ptr_equal(kvi_ring_reserve(&ring, 0, sizeof(memory) - 16), memory);
	assert_null(kvi_ring_reserve(&ring, 16, 17));
	assert_ptr_equal(kvi_ring_reserve(&ring, 24, 17), memory);
	assert_int_equal(ring.position, sizeof(memory) + 24);
	assert_null(kvi_ring_reserve(&ring, 24, 1));
}

TEST(a_frame_that_overruns_fails_the_link)
{
	static const struct {
		uint64_t position, written;
		uint32_t bytes;
	} cases[] = {
		{0, 16, 9},
		{0, 16, UINT32_MAX},
		{sizeof(memory) - 16, sizeof(memory) + 64, 9},
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct ring reader = ring_at(cases[i].position);
		const struct frame frame = {FRAME_RECORD, cases[i].bytes};

		memcpy(memory + reader.position, &frame, sizeof(frame));
		ring_deliver(&reader, NULL, cases[i].written);
		assert_int_equal(failure, -EPROTO);
		assert_int_equal(delivered, 0);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(frames_arrive_whole_and_in_order_across_many_wraps),
		cmocka_unit_test(a_ring_fills_to_its_last_byte_and_a_wrap_costs_what_it_skips),
		cmocka_unit_test(a_frame_that_overruns_fails_the_link),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
