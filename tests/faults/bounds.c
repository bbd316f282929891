/* The limits that docs/programming.md lists, at each and just past it. The job survives them. */
#include "cluster/job.h"
#include "node.h"
#include "support.h"

#define TIB (MIB * MIB)

static const char *name_of_length(int bytes)
{
	return formatted("%0*d", bytes, 0);
}

static void update_nothing(void *context, const struct kvl_update_call *call)
{
	(void)context;
	(void)call;
}

static void use_long_names(struct process *self)
{
	kvl_key *key = declare_words(self, name_of_length(255), 4, KVL_MODE_SYNC);

	CHECK_OK(kvl_register_updater(self->node, name_of_length(63), 0, update_nothing, NULL));
	CHECK_FAILS(kvl_register_updater(self->node, name_of_length(64), 0, update_nothing, NULL),
		    -EINVAL, "63 bytes");
	CHECK_OK(kvl_set_updater(
		key, KVL_UPDATER(.kind = KVL_UPDATE_CUSTOM, .name = name_of_length(63)), NULL));
	CHECK_FAILS(kvl_set_updater(
			    key, KVL_UPDATER(.kind = KVL_UPDATE_CUSTOM, .name = name_of_length(64)),
			    NULL),
		    -EINVAL, "63 bytes");
	CHECK(declare_words(self, name_of_length(254), 8, KVL_MODE_SYNC) != key);
	CHECK_FAILS(kvl_declare(self->node, KVL_KEY(.name = name_of_length(256), .count = 1), &key),
		    -EINVAL, "255 bytes");
	sum_once(self);
}

TEST_ON(ON_SHM, names_of_keys_and_updaters_have_a_longest)
{
	run_job(JOB(.workers = 1, .body = use_long_names));
}

static int declare_bytes(struct process *self, uint64_t bytes, uint32_t flags, kvl_key **key)
{
	return kvl_declare(self->node,
			   KVL_KEY(.name = formatted("%" PRIu64, bytes), .count = bytes,
				   .dtype = KVL_U8, .flags = flags),
			   key);
}

/* What is refused for its size is never read, so a small buffer will do. */
static void use_large_sizes(struct process *self)
{
	uint32_t *row = alloc_words(self, 256 * KIB, 3);
	const struct kvl_part part = {row, 64 * TIB + 1};
	const uint64_t id = 5;
	kvl_key *key;

	CHECK_FAILS(declare_bytes(self, 64 * TIB, 0, &key), -ENOMEM, "can't hold it");
	CHECK_FAILS(declare_bytes(self, 64 * TIB + 1, 0, &key), -EINVAL, "to 64 TiB");
	CHECK_FAILS(declare_bytes(self, 256 * KIB + 1, KVL_KEY_TABLE, &key), -EINVAL,
		    "at most 256 KiB");
	CHECK_OK(declare_bytes(self, 256 * KIB, KVL_KEY_TABLE, &key));
	CHECK_OK(kvl_push_rows(key, &id, 1, row, 256 * KIB, NULL));
	fill_words(row, 256 * KIB, 0);
	CHECK_OK(kvl_pull_rows(key, &id, 1, row, 256 * KIB, NULL));
	check_words(row, 256 * KIB, 3);
	CHECK_OK(declare_bytes(self, 1, KVL_KEY_TABLE, &key));
	CHECK_FAILS(kvl_pull_row_range(key, 0, 2 * GiB, row, 2 * GiB, NULL), -EINVAL, "2147483647");
	CHECK_FAILS(kvl_send(self->node,
			     KVL_ENVELOPE(.roles = KVL_SERVERS, .parts = &part, .part_count = 1),
			     NULL),
		    -EINVAL, "can have 64 TiB");
	CHECK_FAILS(kvl_save(self->node, "/nonexistent", row, GiB + 1), -EINVAL, "can have 1 GiB");
	sum_once(self);
}

TEST(values_rows_messages_and_blobs_have_a_largest)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = use_large_sizes));
}

/* Four million real keys would take gigabytes. */
static void count_all_keys_but_one(struct process *self)
{
	self->node->scheduler->directory.key_count = MAX_KEYS - 1;
	CHECK_OK(kvl_barrier_among(self->node, KVL_WORKERS | KVL_SCHEDULER));
}

static void declare_the_last_key(struct process *self)
{
	kvl_key *last, *more;

	CHECK_OK(kvl_barrier_among(self->node, KVL_WORKERS | KVL_SCHEDULER));
	CHECK_OK(declare_bytes(self, 1, 0, &last));
	CHECK_FAILS(declare_bytes(self, 2, 0, &more), -ENOSPC, "at most 4194304 keys");
	CHECK_OK(kvl_undeclare(last));
	sum_once(self);
}

TEST_ON(ON_SHM, a_key_past_the_last_is_refused_until_one_is_undeclared)
{
	struct job *job = job_create(JOB(.workers = 1, .servers = 1, .body = declare_the_last_key));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .body = count_all_keys_but_one));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER));
	job_spawn(job, PROCESS(.rank = 0));
	job_finish(job);
}

static void sum_on_the_most_stripes(struct process *self)
{
	struct kvl_link_counters link = {.size = sizeof(link)};
	size_t lanes = 0, used = 0;

	sum_bytes(self, 65 * MIB); /* enough for a stripe on every lane */
	for (; kvl_counters(self->node, lanes, &link) == 0; lanes++)
		used += link.requests > 0;
	CHECK_EQ(lanes, 260);
	CHECK_EQ(used, 256);
}

TEST_ON(ON_TCP, a_value_takes_256_of_260_lanes)
{
	run_job(JOB(.workers = 1, .servers = 5, .options = "lanes=52 pool_bytes=1M",
		    .body = sum_on_the_most_stripes));
}
