/* For soft-roce/run --guests 2 --devices 3 --one-subnet --kernel 6.12. */
#include "guests.h"

enum { DEVICES = 3, SENT = 0, RECEIVED = 1, DIRECTIONS = 2, PACKET_BYTES = 4096 };

struct packets {
	long of[DIRECTIONS][DEVICES];
};

static struct packets count_packets(void)
{
	struct packets packets;

	for (int i = 0; i < DIRECTIONS * DEVICES; i++) {
		const char *path =
			formatted("/sys/class/infiniband/rxe%d/ports/1/hw_counters/%s_pkts",
				  i % DEVICES, i / DEVICES == SENT ? "sent" : "rcvd");

		packets.of[i / DEVICES][i % DEVICES] = strtol(first_line_of(path), NULL, 10);
	}
	return packets;
}

/*
 * The counters include what is sent again, a hundred packets or so each time that a busy machine
 * stalls a guest. So each device has thousands to carry, and ack_timeout is long.
 */
static void check_shares(int workers, int servers, process_function *body, size_t bytes)
{
	const struct packets before = count_packets();

	run_in_guests(JOB(.workers = workers, .servers = servers, .body = body, .argument = &bytes,
			  .options = "transport=auto ack_timeout=22"));

	struct packets packets = count_packets();

	for (int direction = 0; direction < DIRECTIONS; direction++) {
		long *of = packets.of[direction], total = 0;

		for (int device = 0; device < DEVICES; device++)
			total += of[device] -= before.of[direction][device];
		note("packets %s: %ld, %ld and %ld", direction == SENT ? "sent" : "received", of[0],
		     of[1], of[2]);
		CHECK(total >= (long)(bytes / PACKET_BYTES));
		for (int device = 0; device < DEVICES; device++)
			CHECK_BETWEEN(of[device] * DEVICES, 0.8 * total, 1.2 * total);
	}
}

static void sum_a_key(struct process *self)
{
	sum_bytes(self, *(const size_t *)self->argument);
}

TEST(a_key_spreads_over_the_ports_of_a_worker_and_a_server)
{
	check_shares(1, 1, sum_a_key, 36 * MIB);
}

TEST(a_key_spreads_over_the_ports_in_a_joint_job)
{
	check_shares(2 * DEVICES, 0, sum_a_key, 12 * MIB);
}

static void allreduce(struct process *self)
{
	const size_t bytes = *(const size_t *)self->argument;
	uint32_t *words = alloc_words(self, bytes, (uint32_t)self->rank + 1);
	kvl_group *group;

	CHECK_OK(kvl_group_open(self->node, "all", NULL, 0, &group));
	CHECK_OK(kvl_allreduce(group, words, words, bytes / sizeof(*words), KVL_I32, KVL_REDUCE_SUM,
			       NULL));
	check_words(words, bytes, step_of_sum(self));
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_group_close(group));
}

TEST(an_allreduce_spreads_over_the_ports_with_a_worker_for_each)
{
	check_shares(2 * DEVICES, 0, allreduce, 24 * MIB);
}

static long huge_kib_of(pid_t pid)
{
	FILE *file = fopen(formatted("/proc/%d/smaps_rollup", pid), "re");
	static const char field[] = "AnonHugePages:";
	char line[128];
	long kib = -1;

	CHECK(file);
	while (fgets(line, sizeof(line), file))
		if (strncmp(line, field, strlen(field)) == 0)
			kib = strtol(line + strlen(field), NULL, 10);
	fclose(file);
	return kib;
}

/* The first round leaves only the second key's value to be allocated. Half of it is here. */
static void watch_a_values_pages(struct process *self)
{
	const size_t bytes = 24 * MIB;
	uint32_t *words = alloc_words(self, bytes, (uint32_t)self->rank + 1);

	sum_bytes(self, 6 * MIB);
	CHECK_OK(kvl_barrier(self->node));

	long before = huge_kib_of(getpid());

	CHECK_OK(kvl_barrier(self->node));

	kvl_key *key = declare_words(self, "large", bytes, KVL_MODE_SYNC);

	CHECK_OK(kvl_pushpull(key, words, words, bytes, NULL));
	check_words(words, bytes, step_of_sum(self));

	long added = huge_kib_of(getpid()) - before;

	note("%zu KiB of values added %ld KiB of huge pages", bytes / 2 / KIB, added);
	CHECK(added >= (long)(bytes / 2 / KIB));
}

/* Linux 6.12 splits a huge page that is pinned for reading before anything has written to it. */
TEST(sync_values_stay_on_huge_pages_when_they_are_registered)
{
	run_in_guests(JOB(.workers = 2, .body = watch_a_values_pages, .options = "transport=auto"));
}
