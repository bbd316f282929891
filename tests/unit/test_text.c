/* The phrases that messages are made of. */
#include "unit.h"

#include "base/options.h"
#include "base/text.h"

static struct phrase ranks(const char *picture)
{
	bool chosen[16];

	for (size_t rank = 0; picture[rank]; rank++)
		chosen[rank] = picture[rank] == 'x';
	return kvi_ranks_text("worker", chosen, strlen(picture));
}

TEST(rank_lists_fold_runs)
{
	assert_string_equal(ranks("...").text, "no workers");
	assert_string_equal(ranks("..x").text, "worker 2");
	assert_string_equal(ranks("xx.").text, "workers 0, 1");
	assert_string_equal(ranks("x..xxxxx.x").text, "workers 0, 3-7, 9");
}

TEST(a_long_rank_list_counts_what_it_leaves_out)
{
	static bool chosen[MAX_WORKERS];
	size_t shown = 1;

	for (size_t rank = 0; rank < MAX_WORKERS; rank += 2)
		chosen[rank] = true;

	struct phrase list = kvi_ranks_text("worker", chosen, MAX_WORKERS);
	char ending[32];

	for (const char *letter = list.text; *letter; letter++)
		shown += *letter == ',';
	snprintf(ending, sizeof(ending), " and %zu more", MAX_WORKERS / 2 - shown);
	assert_string_equal(list.text + strlen(list.text) - strlen(ending), ending);
}

TEST(sizes_take_the_largest_unit)
{
	assert_string_equal(kvi_bytes_text(0).text, "0 B");
	assert_string_equal(kvi_bytes_text(1023).text, "1023 B");
	assert_string_equal(kvi_bytes_text(1536 * KiB).text, "1.5 MiB");
	assert_string_equal(kvi_bytes_text(UINT64_MAX).text, "16 EiB");
}

TEST(a_peers_text_is_ended_and_cannot_steer_a_terminal)
{
	char text[8] = {'a', '\n', '\033', 0x7f, '\xc3', '\xa9', 'b', 'c'};

	kvi_text_sanitize(text, sizeof(text));
	assert_string_equal(text, "a???\xc3\xa9"
				  "b");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(rank_lists_fold_runs),
		cmocka_unit_test(a_long_rank_list_counts_what_it_leaves_out),
		cmocka_unit_test(sizes_take_the_largest_unit),
		cmocka_unit_test(a_peers_text_is_ended_and_cannot_steer_a_terminal),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
