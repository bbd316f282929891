/* More than a server's memory holds. Large keys here are async, and so never pinned or touched. */
#include <sys/resource.h>

#include "folder.h"
#include "support.h"

#define GIB (1024 * MIB)

static int declare_bytes(struct process *self, const char *name, size_t bytes, kvl_key **key)
{
	return kvl_declare(
		self->node,
		KVL_KEY(.name = name, .count = bytes / sizeof(float), .mode = KVL_MODE_ASYNC), key);
}

static void declare_too_much(struct process *self)
{
	kvl_key *key;

	CHECK_FAILS(kvl_declare(self->node, KVL_KEY(.name = "sum", .count = 1ULL << 44), &key),
		    -ENOMEM, "key \"sum\": server ");
	CHECK_CONTAINS(kvl_error(), "TiB for a value is too much");
	CHECK_OK(kvl_barrier(self->node));
	sum_once(self); /* under the same name */
}

TEST(a_key_too_big_for_the_servers_is_an_error_and_the_job_lives)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = declare_too_much));
}

static void in_the_plans_cgroup(struct process *self)
{
	pretend_cgroup_limit(self->argument);
}

/* The plan's argument is the servers' cgroup limit. */
static void run_in_cgroup(const struct job_plan *plan)
{
	NEED_CGROUP_FILES();

	struct job *job = job_create(plan);

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .end_status = plan->end_status));
	for (int rank = 0; rank < plan->servers; rank++)
		job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .rank = rank,
				       .before_open = in_the_plans_cgroup,
				       .end_status = plan->end_status));
	job_spawn(job, PROCESS(.rank = 0));
	job_finish(job);
}

#define IN_128_MIB(...)                                                                            \
	JOB(.workers = 1, .servers = 1, .options = "lanes=2 pool_bytes=1M",                        \
	    .argument = "134217728", __VA_ARGS__)

static void fill_the_cgroup(struct process *self)
{
	kvl_key *first, *second;

	CHECK_FAILS(declare_bytes(self, "whole", 128 * MIB, &first), -ENOMEM,
		    "its cgroup's limit is 128 MiB");
	CHECK_FAILS(kvl_declare(self->node,
				KVL_KEY(.name = "half", .count = 32 * MIB, .dtype = KVL_F16,
					.mode = KVL_MODE_ASYNC, .flags = KVL_KEY_MASTER_COPY),
				&first),
		    -ENOMEM, "is too much");
	/* All that is allowed, so the refusals have left nothing behind. */
	CHECK_OK(declare_bytes(self, "first", 122 * MIB, &first));
	CHECK_FAILS(declare_bytes(self, "second", 4, &second), -ENOMEM, "122 MiB of the 122 MiB");
	CHECK_OK(kvl_undeclare(first));
	CHECK_OK(declare_bytes(self, "second", 100 * MIB, &second));
	sum_once(self);
}

TEST(keys_add_up_against_a_cgroups_limit)
{
	run_in_cgroup(IN_128_MIB(.body = fill_the_cgroup));
}

static void fill_the_host(struct process *self)
{
	size_t tenth = (size_t)sysconf(_SC_PHYS_PAGES) / 10 * (size_t)sysconf(_SC_PAGESIZE);
	kvl_key *first, *second;

	CHECK_OK(declare_bytes(self, "first", 6 * tenth, &first));
	CHECK_FAILS(declare_bytes(self, "second", 6 * tenth, &second), -ENOMEM,
		    kvl_num_servers(self->node) == 1 ? "its host's memory is"
						     : "the servers on its host would have");
	CHECK_OK(kvl_undeclare(first));
	CHECK_OK(declare_bytes(self, "second", 6 * tenth, &second));
	sum_once(self);
}

static void overfill_a_host_of(int servers)
{
	if (strcmp(first_line_of("/proc/sys/vm/overcommit_memory"), "2") == 0)
		SKIP("this kernel doesn't overcommit");
	run_in_cgroup(
		JOB(.workers = 1, .servers = servers, .argument = "max", .body = fill_the_host));
}

TEST_ON(ON_SHM, keys_that_the_kernel_would_map_add_up_against_the_host)
{
	overfill_a_host_of(1);
}

TEST_ON(ON_SHM, the_servers_of_one_host_share_its_memory)
{
	overfill_a_host_of(2);
}

static void limit_address_space(struct process *self)
{
	(void)self;
	CHECK_OK(setrlimit(RLIMIT_AS, &(struct rlimit){GIB, GIB}));
}

static void fill_the_address_space(struct process *self)
{
	kvl_key *key;

	CHECK_FAILS(declare_bytes(self, "over", 2 * GIB, &key), -ENOMEM, "ulimit -v is 1 GiB");
	/* This is within the count, but threads and libraries have taken the room. */
	CHECK_FAILS(declare_bytes(self, "near", 990 * MIB, &key), -ENOMEM, "too much");
	CHECK_CONTAINS(kvl_error(), "ulimit -v is 1 GiB");
	sum_once(self);
}

TEST_ON(ON_SHM | ON_TCP, a_key_beyond_ulimit_v_names_it)
{
	if (process_status_kib(getpid(), "VmSize") > (long)(GIB / KIB))
		SKIP("a sanitizer needs more address space");

	struct job *job =
		job_create(JOB(.workers = 1, .servers = 1, .options = "lanes=1 pool_bytes=1M",
			       .body = fill_the_address_space));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .before_open = limit_address_space));
	job_spawn(job, PROCESS(.rank = 0));
	job_finish(job);
}

static void check_exhausted(int status, const char *key, const char *what)
{
	CHECK_FAILS(status, -ENOMEM, formatted("key \"%s\": server 0 has no room", key));
	CHECK_CONTAINS(kvl_error(), formatted("for %s is too much", what));
	CHECK_CONTAINS(kvl_error(), "its cgroup's limit is 128 MiB");
}

static void outgrow_by_state(struct process *self)
{
	const struct kvl_updater *momentum = KVL_UPDATER(.learning_rate = 1, .momentum = 0.5);
	kvl_key *key, *other;

	CHECK_OK(declare_bytes(self, "weights", 50 * MIB, &key));
	CHECK_OK(kvl_set_updater(key, momentum, NULL));
	CHECK_FAILS(declare_bytes(self, "other", 50 * MIB, &other), -ENOMEM, "its data has");
	CHECK_OK(kvl_set_updater(key, KVL_UPDATER(.kind = KVL_UPDATE_ADD), NULL));
	CHECK_OK(declare_bytes(self, "other", 50 * MIB, &other));
	check_exhausted(kvl_set_updater(key, momentum, NULL), "weights", "an updater's state");
	CHECK_OK(kvl_undeclare(other));
	CHECK_OK(declare_bytes(self, "other", 8 * KIB,
			       &other)); /* which waits until that is freed */
	CHECK_OK(kvl_set_updater(key, momentum, NULL));
}

TEST(an_updaters_state_that_does_not_fit_is_refused_by_name)
{
	run_in_cgroup(IN_128_MIB(.body = outgrow_by_state));
}

static void outgrow_by_rows(struct process *self)
{
	enum { ROW_BYTES = 64 * KIB, BATCH = 16 };
	uint32_t *rows = alloc_words(self, (size_t)BATCH * ROW_BYTES, 1);
	kvl_key *ballast, *table;
	uint64_t stored = 0, count;
	int status = 0;

	CHECK_OK(declare_bytes(self, "ballast", 110 * MIB, &ballast));
	CHECK_OK(kvl_declare(
		self->node, KVL_KEY(.name = "rows", .count = ROW_BYTES / 4, .flags = KVL_KEY_TABLE),
		&table));
	while (stored < 1000 && !status) {
		status = kvl_submit(self->node,
				    &KVL_OP(.kind = KVL_OP_SET, .key = table, .src = rows,
					    .offset = stored, .bytes = (size_t)BATCH * ROW_BYTES),
				    1, NULL);
		stored += status ? 0 : BATCH;
	}
	check_exhausted(status, "rows", "more rows");
	/* Of the 12 that were left. Each lane takes them a huge page at a time. */
	CHECK_BETWEEN(stored * ROW_BYTES, 7 * MIB, 11 * MIB);
	CHECK_OK(kvl_count_rows(table, &count));
	CHECK_EQ(count, stored);
}

TEST(rows_that_do_not_fit_are_refused_by_name)
{
	run_in_cgroup(IN_128_MIB(.body = outgrow_by_rows));
}

enum { WIDE_ROW = 64 * KIB };

static kvl_key *table_with_rows(struct process *self, const char *name, size_t bytes)
{
	void *zeros = calloc(1, MIB);
	kvl_key *table;

	CHECK_OK(kvl_declare(
		self->node,
		KVL_KEY(.name = name, .count = WIDE_ROW / sizeof(float), .flags = KVL_KEY_TABLE),
		&table));
	for (size_t at = 0; at < bytes; at += MIB)
		CHECK_OK(kvl_submit(self->node,
				    &KVL_OP(.kind = KVL_OP_SET, .key = table, .src = zeros,
					    .offset = at / WIDE_ROW, .bytes = MIB),
				    1, NULL));
	free(zeros);
	return table;
}

static void check_rows(kvl_key *table, size_t bytes)
{
	uint64_t rows;

	CHECK_OK(kvl_count_rows(table, &rows));
	CHECK_EQ(rows, bytes / WIDE_ROW);
}

static void restore_too_much(struct process *self)
{
	kvl_key *early = table_with_rows(self, "a", 16 * MIB), *filler;
	kvl_key *late = table_with_rows(self, "b", 0);
	const char *folder = in_scratch("run");

	CHECK_OK(kvl_save(self->node, folder, NULL, 0));
	CHECK_OK(kvl_clear_rows(early));
	table_with_rows(self, "b", 16 * MIB);
	CHECK_OK(declare_bytes(self, "filler", 88 * MIB, &filler));
	CHECK_FAILS(kvl_restore_key(self->node, folder, "a"), -ENOMEM, "cgroup's limit is 128 MiB");
	check_rows(early, 0);
	check_rows(late, 16 * MIB);
	/* The one table gives up the room that the other needs. */
	CHECK_OK(kvl_restore(self->node, folder, NULL, NULL));
	check_rows(early, 16 * MIB);
	check_rows(late, 0);
}

TEST_ON(ON_SHM, a_restore_that_does_not_fit_changes_nothing)
{
	make_scratch();
	run_in_cgroup(IN_128_MIB(.body = restore_too_much));
}
