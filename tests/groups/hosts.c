/* Members on several hosts, with shm within each and TCP between them. */
#include "groups.h"
#include "sequence.h"

/* A digit for each worker: its host. */
static void enter_own_host(struct process *self)
{
	const char *layout = self->argument;

	enter_host(layout[self->rank] - '0');
}

static void run_on_hosts(const char *layout, const char *options, process_function *body)
{
	struct job *job = job_create(
		JOB(.workers = (int)strlen(layout), .body = body, .argument = layout,
		    .options =
			    formatted("scheduler=" FIRST_HOST ":9000 transport=auto %s", options)));

	for (int rank = 0; layout[rank]; rank++)
		job_spawn(job, PROCESS(.rank = rank, .before_open = enter_own_host));
	job_finish(job);
}

static uint64_t bytes_sent_by_host(void)
{
	enum { RECEIVE_COLUMNS = 8 };
	FILE *table = fopen("/proc/self/net/dev", "re");
	char line[256], *at = NULL;
	uint64_t number = 0;

	CHECK(table);
	while (!at && fgets(line, sizeof(line), table))
		at = strstr(line, "wire:");
	fclose(table);
	CHECK(at);
	at += strlen("wire:");
	for (int column = 0; column <= RECEIVE_COLUMNS; column++)
		number = strtoull(at, &at, 10);
	return number;
}

static void weigh_an_allreduce(struct process *self)
{
	const char *layout = self->argument;
	kvl_group *group = open_group(self, "all", NULL);
	struct exercise one;

	exercise_open(&one, group, CALL(.count = MIB + 3, .in_place = true));
	CHECK_OK(kvl_group_barrier(group, NULL));
	for (int member = 0; layout[member]; member++)
		if (member != self->rank)
			CHECK_CONTAINS(kvl_group_transport(group, member),
				       layout[member] == layout[self->rank] ? "shm" : "tcp");

	uint64_t before = bytes_sent_by_host();

	CHECK_OK(kvl_group_barrier(group, NULL));
	CHECK_OK(exercise_start(&one, NULL));
	CHECK_OK(kvl_group_barrier(group, NULL));

	double ratio = (double)(bytes_sent_by_host() - before) / (double)one.op.bytes;

	if (strchr(layout, layout[self->rank]) == layout + self->rank)
		note("%s: host %c sent %.3f times the bytes", layout, layout[self->rank], ratio);
	CHECK_BETWEEN(ratio, 1, 2.1);
	exercise_check(&one);
	exercise_close(&one);
}

TEST_ON(ON_SHM, a_host_sends_a_large_allreduce_about_twice_at_most)
{
	NEED_HOSTS(3);
	run_on_hosts("00001111", "", weigh_an_allreduce);
	run_on_hosts("000011112222", "", weigh_an_allreduce);
}

static void compare_bits(struct process *self)
{
	static const struct call calls[] = {
		{.dtype = KVL_F32, .reduce = KVL_REDUCE_SUM},
		{.dtype = KVL_F32, .reduce = KVL_REDUCE_MEAN},
		{.dtype = KVL_F64, .reduce = KVL_REDUCE_MEAN},
		{.dtype = KVL_BF16, .reduce = KVL_REDUCE_SUM},
		{.dtype = KVL_F16, .reduce = KVL_REDUCE_MEAN},
		{.dtype = KVL_I8, .reduce = KVL_REDUCE_MEAN},
		{.dtype = KVL_I32, .reduce = KVL_REDUCE_MEAN},
		{.dtype = KVL_I64, .reduce = KVL_REDUCE_MEAN},
		{.dtype = KVL_BF16, .reduce = KVL_REDUCE_PRODUCT},
		{.dtype = KVL_F16, .reduce = KVL_REDUCE_MAX},
		{.dtype = KVL_I64, .reduce = KVL_REDUCE_XOR},
	};
	kvl_group *group = open_group(self, "all", NULL);

	for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
		struct call call = calls[i];

		call.count = 270 * KIB / dtype_size(call.dtype) + 1;
		call.in_place = (i + (size_t)self->rank) % 2;
		if (call.reduce <= KVL_REDUCE_MEAN)
			exercise_beside_key(self, group, &call);
		else
			exercise(group, &call);
	}
	for (int root = 0; root < kvl_group_size(group); root += 2)
		exercise_each_kind(group, CALL(.count = root % 4 ? FEW : MANY, .root = root,
					       .in_place = self->rank % 2));
}

TEST_ON(ON_SHM, every_layout_of_hosts_gives_the_bits_of_a_sync_key)
{
	NEED_HOSTS(3);
	run_on_hosts("000111", "", compare_bits);
	run_on_hosts("011122", "ring_bytes=4K", compare_bits);
	run_on_hosts("01010", "", compare_bits);
	run_on_hosts("012", "", compare_bits);
}

static void follow_a_seed(struct process *self)
{
	const struct group_sequence plan = {
		.seed = strlen(self->argument), .steps = 150, .max_bytes = MIB};

	CHECK_OK(run_group_sequence(self, &plan));
}

TEST_ON(ON_SHM, random_sequences_of_calls_cross_hosts)
{
	NEED_HOSTS(3);
	run_on_hosts("0011", "", follow_a_seed);
	run_on_hosts("00122", "ring_bytes=16K", follow_a_seed);
}

/* On the first host, so that worker 1 is told nothing. Only worker 0 listens on this port. */
static void drop_worker_0s_packets(void)
{
	shell("ip route add blackhole default table 7 && ip rule add ipproto tcp sport 9100 table "
	      "7");
}

static void lose_the_link(struct process *self)
{
	kvl_group *group = open_group(self, "all", NULL);
	struct exercise one;

	CHECK_OK(kvl_group_barrier(group, NULL));
	CHECK_OK(kvl_barrier(self->node));
	if (!self->rank)
		drop_worker_0s_packets();
	exercise_open(&one, group, CALL(.count = MANY));
	CHECK_FAILS(exercise_start(&one, NULL), -ECONNRESET, "can't be reached");
	exercise_close(&one);
}

static struct job *run_with_worker_0_at_port_9100(process_function *body, int end_status)
{
	struct job *job = job_create(
		JOB(.workers = 2, .servers = 1, .body = body,
		    .options = "scheduler=" FIRST_HOST ":9000 peer_timeout=3 stall_warning=15"));

	for (enum kvl_role role = KVL_ROLE_SERVER; role <= KVL_ROLE_SCHEDULER; role++)
		job_spawn(job, PROCESS(.role = role, .before_open = on_first_host,
				       .end_status = end_status));
	job_spawn(job, PROCESS(.rank = 0, .before_open = on_first_host, .options = "ports=9100"));
	job_spawn(job, PROCESS(.rank = 1, .before_open = on_second_host));
	job_finish(job);
	return job;
}

TEST_ON(ON_TCP, a_link_between_workers_that_drops_everything_fails_the_job)
{
	NEED_TWO_HOSTS();
	run_with_worker_0_at_port_9100(lose_the_link, -ECONNRESET);
}

static void meet_a_firewall(struct process *self)
{
	if (!self->rank)
		drop_worker_0s_packets();
	CHECK_OK(kvl_barrier(self->node));
	CHECK_FAILS(kvl_group_barrier(open_group(self, "all", NULL), NULL), -ECONNRESET,
		    FIRST_HOST ":9100");
	sum_once(self);
}

TEST_ON(ON_TCP, a_firewall_between_workers_fails_their_group_alone)
{
	NEED_TWO_HOSTS();
	run_with_worker_0_at_port_9100(meet_a_firewall, 0);
}

static void leave_behind_a_firewall(struct process *self)
{
	if (!self->rank)
		drop_worker_0s_packets();
	CHECK_OK(kvl_barrier(self->node));
	open_group(self, "all", NULL);
	CHECK_OK(kvl_barrier(self->node));
}

/* A dial has 20 s, so one that was waited for would be logged as a stall. */
TEST_ON(ON_TCP, leaving_calls_off_a_link_that_cant_be_made)
{
	NEED_TWO_HOSTS();

	struct job *job = run_with_worker_0_at_port_9100(leave_behind_a_firewall, 0);

	for (int rank = 0; rank < 2; rank++)
		CHECK(!strstr(process_log(job_process(job, KVL_ROLE_WORKER, rank)),
			      "to read the last"));
}
