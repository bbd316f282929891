/* For soft-roce/run --guests 2: each guest runs one worker of the same joint job. */
#include "support.h"

static void sum_over_rdma(struct process *self)
{
	CHECK_EQ(kvl_num_servers(self->node), 2);
	CHECK_CONTAINS(kvl_transport(self->node, self->rank), "shm");
	CHECK_CONTAINS(kvl_transport(self->node, !self->rank), "rdma");
	sum_bytes(self, 8 * MIB);
}

static void run_own_half(process_function *body, int port, const char *options)
{
	const char *guest = getenv("SOFT_ROCE_GUEST");

	CHECK(guest);

	struct job *job =
		job_create(JOB(.workers = 2, .body = body,
			       .options = formatted("scheduler=192.0.2.1:%d token=two-guests %s",
						    port, options)));

	job_spawn(job, PROCESS(.rank = strcmp(guest, "0") != 0));
	job_finish(job);
}

TEST(between_hosts_auto_chooses_rdma)
{
	run_own_half(sum_over_rdma, 9000, "transport=auto");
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
static void sum_through(const char *fault, const char *proof, int port)
{
	shell(formatted("tc qdisc add dev eth0 root netem limit 100000 %s", fault));
	run_own_half(sum_inline_and_in_bulk, port, "transport=rdma ack_timeout=17");
	shell(formatted("tc -s qdisc show dev eth0 | grep -E '%s'", proof));
	run_own_half(sum_inline_and_in_bulk, port + 1, "transport=tcp");
	shell("tc qdisc delete dev eth0 root");
}

TEST(sums_are_right_with_1_percent_of_packets_lost)
{
	sum_through("loss 1%", "dropped [1-9]", 9010);
}

TEST(sums_are_right_with_5_ms_of_delay)
{
	sum_through("delay 5ms", "Sent [0-9]{7}", 9020);
}
