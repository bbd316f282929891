/* For soft-roce/run --guests 2: each guest runs one worker of the same joint job. */
#include <glob.h>

#include "guests.h"

static void run_own_half(process_function *body, const char *options)
{
	run_in_guests(JOB(.workers = 2, .body = body, .options = options));
}

static bool has_rdma_cm_open(void)
{
	glob_t fds;
	bool found = false;

	CHECK_OK(glob("/proc/self/fd/*", 0, NULL, &fds));
	for (size_t i = 0; i < fds.gl_pathc; i++) {
		char target[128] = "";

		found |= readlink(fds.gl_pathv[i], target, sizeof(target) - 1) > 0 &&
			 strstr(target, "rdma_cm");
	}
	globfree(&fds);
	return found;
}

static void sum_with_rdma_cm(struct process *self)
{
	sum_over_rdma(self);
	CHECK(has_rdma_cm_open());
}

static void sum_without_rdma_cm(struct process *self)
{
	sum_over_rdma(self);
	CHECK(!has_rdma_cm_open());
}

TEST(between_hosts_auto_chooses_rdma)
{
	run_own_half(sum_with_rdma_cm, "transport=auto");
}

TEST(sums_are_right_with_rdma_cm_off)
{
	run_own_half(sum_without_rdma_cm, "transport=auto rdma_cm=off");
}

TEST(sums_are_right_without_rdma_cms_device_in_one_guest_or_both)
{
	for (int guest = 0; guest < 2; guest++) {
		if (guest == own_guest())
			shell("mv /dev/infiniband/rdma_cm /dev/hidden");
		run_own_half(guest >= own_guest() ? sum_without_rdma_cm : sum_with_rdma_cm,
			     "transport=auto");
	}
	shell("mv /dev/hidden /dev/infiniband/rdma_cm");
}

/* Each round has other values, so that a packet of an earlier one can't pass for a lost one. */
static void sum_inline_and_in_bulk(struct process *self)
{
	for (size_t bytes = 4 * KIB; bytes <= MIB; bytes *= 256) {
		kvl_key *key = declare_words(self, formatted("%zu", bytes), bytes, KVL_MODE_SYNC);
		uint32_t *words = alloc_words(self, bytes, 0);

		for (uint32_t round = 1; round <= (bytes < MIB ? 50 : 4); round++) {
			fill_words(words, bytes, round * (uint32_t)(self->rank + 1));
			CHECK_OK(kvl_pushpull(key, words, words, bytes, NULL));
			check_words(words, bytes, round * step_of_sum(self));
			fill_words(words, bytes, 0);
			CHECK_OK(kvl_pull(key, words, bytes, NULL));
			check_words(words, bytes, round * step_of_sum(self));
		}
	}
}

/* `proof` is a pattern for tc's counters, which must show that the fault met RDMA's packets. */
static void sum_through(const char *fault, const char *proof)
{
	shell(formatted("tc qdisc add dev eth0 root netem limit 100000 %s", fault));
	run_own_half(sum_inline_and_in_bulk, "transport=rdma ack_timeout=17");
	shell(formatted("tc -s qdisc show dev eth0 | grep -E '%s'", proof));
	run_own_half(sum_inline_and_in_bulk, "transport=tcp");
	shell("tc qdisc delete dev eth0 root");
}

TEST(sums_are_right_with_1_percent_of_packets_lost)
{
	sum_through("loss 1%", "dropped [1-9]");
}

TEST(sums_are_right_with_5_ms_of_delay)
{
	sum_through("delay 5ms", "Sent [0-9]{7}");
}
