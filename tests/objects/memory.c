/* Space is reused as sizes change, and counts against the servers' limits. */
#include "objects.h"

static void put_too_much(struct process *self)
{
	PUT(self->node, "x", 20 * MIB, 1);
	CHECK_FAILS(try_put(self->node, "x", 72 * MIB, 2), -ENOMEM, "put of object \"x\": server ");
	CHECK_CONTAINS(kvl_error(), "nothing was changed");
	CHECK_CONTAINS(kvl_error(), "its cgroup's limit is 48 MiB");
	CHECK_EQ(usage_of(self->node).held_bytes, 20 * MIB);
	check_object(self->node, "x", 20 * MIB, 1);
}

TEST(a_put_that_does_not_fit_loses_nothing)
{
	run_in_cgroups(2, put_too_much, NULL);
}

/* The gaps that the small ones leave hold no large one until they are closed. */
static void change_sizes(struct process *self)
{
	const size_t small = 32 * KIB, large = MIB;
	int smalls = fill_up(self->node, "small", small);
	kvl_object *held;

	CHECK_BETWEEN(smalls * small, 42 * MIB, 45 * MIB);
	CHECK_OK(kvl_object_open(self->node, "small1", &held, NULL, NULL));
	for (int i = 0; i < smalls; i++)
		if (i % 4)
			CHECK_OK(kvl_delete(self->node, formatted("small%d", i), NULL));

	int larges = fill_up(self->node, "large", large);
	struct buffer dst = buffer_open(self->node, PLAIN, small);

	CHECK_BETWEEN(larges * large, 26 * MIB, 34 * MIB);
	CHECK_BETWEEN(usage_of(self->node).memory_bytes, 40 * MIB, 45 * MIB);
	CHECK_OK(kvl_object_read(held, 0, &(struct kvl_room){dst.data, small}, 1, NULL));
	check_contents(dst.data, small, 1, 0);
	buffer_close(&dst);
	for (int i = 0; i < smalls; i += 4)
		check_object(self->node, formatted("small%d", i), small, (uint64_t)i);
	for (int i = 0; i < larges; i++) {
		check_object(self->node, formatted("large%d", i), large, (uint64_t)i);
		CHECK_OK(kvl_delete(self->node, formatted("large%d", i), NULL));
	}
	PUT(self->node, "huge", 24 * MIB, 0);
}

TEST(space_is_reused_as_sizes_change)
{
	run_in_cgroups(1, change_sizes, NULL);
}

static void make_way_for_a_key(struct process *self)
{
	const struct kvl_key_spec *spec =
		KVL_KEY(.name = "key", .count = 36 * MIB / 4, .mode = KVL_MODE_ASYNC);
	kvl_key *key;

	PUT(self->node, "x", 36 * MIB, 0);
	CHECK_EQ(kvl_declare(self->node, spec, &key), -ENOMEM);
	CHECK_OK(kvl_delete(self->node, "x", NULL));
	CHECK_EQ(usage_of(self->node).held_bytes, 0);
	CHECK_OK(kvl_declare(self->node, spec, &key));
	CHECK_EQ(try_put(self->node, "x", 36 * MIB, 0), -ENOMEM);
}

TEST(objects_and_keys_share_one_limit)
{
	run_in_cgroups(1, make_way_for_a_key, NULL);
}

static bool has_shrunk(void *node)
{
	return usage_of(node).memory_bytes < 40 * MIB;
}

/* The key needs more than the gaps that a server closes unasked, for the sake of rows and state. */
static void close_gaps_for_a_key(struct process *self)
{
	const size_t small = 32 * KIB;
	int count = fill_up(self->node, "small", small);

	CHECK(!has_shrunk(self->node));
	for (int i = 0; i < count; i++)
		if (i % 4)
			CHECK_OK(kvl_delete(self->node, formatted("small%d", i), NULL));
	job_await_condition(self->job, has_shrunk, self->node, "the server to close gaps");
	declare_words(self, "key", 24 * MIB, KVL_MODE_ASYNC);
	for (int i = 0; i < count; i += 4)
		check_object(self->node, formatted("small%d", i), small, (uint64_t)i);
}

TEST(the_gaps_between_objects_are_given_back_and_serve_a_key)
{
	run_in_cgroups(1, close_gaps_for_a_key, NULL);
}

static void replace_and_delete(struct process *self)
{
	for (uint64_t i = 0; i < 30; i++)
		PUT(self->node, "x", MIB + i * 4 * KIB, i);
	CHECK_BETWEEN(usage_of(self->node).memory_bytes, MIB, 9 * MIB);
	CHECK_OK(kvl_delete(self->node, "x", NULL));
	await_no_memory(self);
}

TEST(memory_stays_flat_under_replacement_and_goes_back_after_deletion)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = replace_and_delete));
}
