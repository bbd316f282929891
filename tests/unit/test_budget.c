/* Finding a cgroup's memory limit, in made-up trees of files, and counting against a limit. */
#include "unit.h"

#include "mem/budget.h"

/* The script runs in the tree's sys/fs/cgroup. */
static uint64_t limit_in(const char *groups, const char *script)
{
	char root[] = "/tmp/kvlane-test.XXXXXX", command[1024];

	assert_non_null(mkdtemp(root));
	snprintf(command, sizeof(command),
		 "cd %s && mkdir -p proc/self sys/fs/cgroup && printf '%s' >proc/self/cgroup && "
		 "cd sys/fs/cgroup && mkdir -p job/step memory/job/step && %s",
		 root, groups, script);
	assert_int_equal(system(command), 0);

	uint64_t limit = kvi_cgroup_memory_limit(root);

	snprintf(command, sizeof(command), "rm -r %s", root);
	assert_int_equal(system(command), 0);
	return limit;
}

TEST(the_least_limit_above_the_process_counts)
{
	assert_int_equal(limit_in("0::/job/step\n",
				  "echo max >job/step/memory.max && "
				  "echo 5000 >job/memory.max && echo 9000 >memory.max"),
			 5000);
	assert_int_equal(limit_in("5:cpu,cpuacct:/\n4:memory:/job/step\n0::/\n",
				  "echo 9223372036854771712 >memory/memory.limit_in_bytes && "
				  "echo 7000 >memory/job/step/memory.limit_in_bytes"),
			 7000);
}

TEST(the_limit_that_throttles_counts_as_the_one_that_kills)
{
	assert_int_equal(limit_in("0::/job/step\n",
				  "echo max >job/step/memory.high && "
				  "echo 4000 >job/memory.high && echo 9000 >job/memory.max"),
			 4000);
	assert_int_equal(limit_in("0::/\n", "echo 4000 >memory.high && echo 3000 >memory.max"),
			 3000);
}

TEST(a_containers_limit_is_at_the_top_whatever_its_group_is_called)
{
	assert_int_equal(limit_in("0::/\n", "echo 3000 >memory.max"), 3000);
	assert_int_equal(
		limit_in("4:memory:/docker/a:b\n", "echo 3000 >memory/memory.limit_in_bytes"),
		3000);
}

TEST(other_groups_and_odd_files_are_no_limit)
{
	assert_int_equal(limit_in("0::/job\n", "echo 1 >job/step/memory.max && : >memory.max"),
			 UINT64_MAX);
	assert_int_equal(limit_in("\nnonsense\n1:\n3:cpu:/\n", "echo 1 >memory.max"), UINT64_MAX);
	assert_int_equal(kvi_cgroup_memory_limit("/nonexistent"), UINT64_MAX);
}

TEST(a_budget_fills_to_its_last_byte)
{
	struct budget budget;

	kvi_budget_init(&budget, (struct memory_limit){GiB, "the test's", MEMORY_RESIDENT},
			16 * MiB);
	assert_int_equal(kvi_budget_take(&budget, 976 * MiB, "all"), 0);
	assert_refused(kvi_budget_take(&budget, 1, "more"), -ENOMEM, "1 B for more",
		       "976 MiB of the 976 MiB", "the test's is 1 GiB");
	kvi_budget_give(&budget, 1);
	assert_int_equal(kvi_budget_take(&budget, UINT64_MAX, "a sum that wraps"), -ENOMEM);
	assert_int_equal(kvi_budget_take(&budget, 1, "more"), 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_least_limit_above_the_process_counts),
		cmocka_unit_test(the_limit_that_throttles_counts_as_the_one_that_kills),
		cmocka_unit_test(a_containers_limit_is_at_the_top_whatever_its_group_is_called),
		cmocka_unit_test(other_groups_and_odd_files_are_no_limit),
		cmocka_unit_test(a_budget_fills_to_its_last_byte),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
