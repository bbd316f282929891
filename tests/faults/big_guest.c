/* For a guest with two NUMA nodes and two devices: soft-roce/run --numa 2 --devices 2. */
#include <fcntl.h>
#include <sched.h>
#include <sys/syscall.h>

#include "support.h"

#define STRIPE_BYTES (4 * MIB)
enum { LANES = 2, PAGE_BYTES = 4096, PAGE_WORDS = PAGE_BYTES / sizeof(uint32_t) };
enum { INPUT_MARK = 0x12345600, WORKERS = 2 };

/* A job's first key has stripe N on lane N, and its words say which stripe they are in. */
static void push_marks(struct process *self)
{
	const size_t bytes = LANES * STRIPE_BYTES;
	kvl_key *key = declare_words(self, "marks", bytes, KVL_MODE_SYNC);
	uint32_t *words = alloc_words(self, bytes, 0);

	for (size_t i = 0; i < bytes / sizeof(*words); i++)
		words[i] = INPUT_MARK + i * sizeof(*words) / STRIPE_BYTES;
	CHECK_OK(kvl_push(key, words, bytes, NULL));
	job_post(self->job, "pushed");
	job_await(self->job, "inspected", 1);
}

struct census {
	int pool[LANES][LANES], value[LANES][LANES]; /* pages, by lane and node */
};

/* Pages are told by what they hold: inputs are in a pool, and sums in a value. */
static void count_page(pid_t pid, int memory, uintptr_t address, struct census *census)
{
	uint32_t words[PAGE_WORDS];
	int node;

	CHECK_OK(syscall(SYS_move_pages, pid, 1L, &address, NULL, &node, 0));
	if (node < 0)
		return;
	CHECK(node < LANES);
	CHECK_EQ(pread(memory, words, PAGE_BYTES, (off_t)address), PAGE_BYTES);
	for (uint32_t lane = 0; lane < LANES && words[0] == words[PAGE_WORDS - 1]; lane++) {
		census->pool[lane][node] += words[0] == INPUT_MARK + lane;
		census->value[lane][node] += words[0] == WORKERS * (INPUT_MARK + lane);
	}
}

static struct census take_census(pid_t pid)
{
	FILE *maps = fopen(formatted("/proc/%d/maps", pid), "re");
	int memory = open(formatted("/proc/%d/mem", pid), O_RDONLY | O_CLOEXEC);
	struct census census = {0};
	char line[512];

	CHECK(maps && memory >= 0);
	while (fgets(line, sizeof(line), maps)) {
		char *rest;
		uintptr_t start = strtoul(line, &rest, 16), end = strtoul(rest + 1, &rest, 16);

		for (; strncmp(rest, " rw-p", 5) == 0 && start < end; start += PAGE_BYTES)
			count_page(pid, memory, start, &census);
	}
	close(memory);
	fclose(maps);
	return census;
}

static pid_t thread_named(const struct process *process, const char *name)
{
	pid_t threads[MAX_THREADS];

	for (int i = threads_of(process, threads); i-- > 0;)
		if (strcmp(first_line_of(formatted("/proc/%d/comm", threads[i])), name) == 0)
			return threads[i];
	FAIL("there is no thread %s", name);
}

static void check_runs_on_node(pid_t thread, int node)
{
	cpu_set_t cpus;

	CHECK_OK(sched_getaffinity(thread, sizeof(cpus), &cpus));
	for (int cpu = 0; cpu < sysconf(_SC_NPROCESSORS_ONLN); cpu++)
		CHECK_EQ(CPU_ISSET(cpu, &cpus),
			 access(formatted("/sys/devices/system/node/node%d/cpu%d", node, cpu),
				F_OK) == 0);
}

TEST(each_lane_has_its_thread_and_pages_on_its_own_node)
{
	struct job *job = job_start(JOB(.workers = WORKERS, .servers = 1, .body = push_marks));
	struct process *server = job_process(job, KVL_ROLE_SERVER, 0);

	job_await(job, "pushed", WORKERS);

	struct census census = take_census(server->pid);

	for (int lane = 0; lane < LANES; lane++) {
		const int *value = census.value[lane], *pool = census.pool[lane];

		note("lane %d, pages on nodes 0 and 1: value %d and %d, pool %d and %d", lane,
		     value[0], value[1], pool[0], pool[1]);
		check_runs_on_node(thread_named(server, formatted("kvl-lane%d", lane)), lane);
		CHECK(value[lane] >= (int)(STRIPE_BYTES / PAGE_BYTES) - 1);
		CHECK(pool[lane] > 0);
		CHECK_EQ(value[!lane], 0);
		CHECK_EQ(pool[!lane], 0);
	}
	job_post(job, "inspected");
	job_finish(job);
}

static long packets_sent(int device)
{
	const char *path =
		formatted("/sys/class/infiniband/rxe%d/ports/1/hw_counters/sent_pkts", device);

	return strtol(first_line_of(path), NULL, 10);
}

static void sum_two_stripes(struct process *self)
{
	sum_bytes(self, LANES * STRIPE_BYTES);
}

TEST(two_lanes_use_a_device_each)
{
	const long before[LANES] = {packets_sent(0), packets_sent(1)};
	const size_t largest_packet = 4096;
	struct job *job = run_job(JOB(.workers = WORKERS, .servers = 1,
				      .options = "lanes=2 log=info", .body = sum_two_stripes));

	for (int device = 0; device < LANES; device++) {
		long packets = packets_sent(device) - before[device];

		note("rxe%d sent %ld packets", device, packets);
		CHECK((size_t)packets >= 2 * WORKERS * STRIPE_BYTES / largest_packet);
		CHECK_EQ(times_logged(job_process(job, KVL_ROLE_SERVER, 0),
				      formatted("RDMA device rxe%d", device)),
			 1);
	}
}

TEST(rdma_on_an_interface_without_a_device_lists_the_devices)
{
	CHECK(getenv("SOFT_ROCE_GUEST")); /* never change a real host's interfaces */
	shell("ip link add bare up type dummy && ip address add 198.18.0.1/24 dev bare");

	struct job *job = job_create(JOB(.workers = 1, .servers = 1, .options = "interface=bare"));
	struct process *worker = job_spawn(job, PROCESS(.open_status = -ENODEV));

	job_finish(job);
	shell("ip link delete bare");
	CHECK_LOGGED(worker, "behind the interface bare");
	CHECK_LOGGED(worker, "rxe0");
	CHECK_LOGGED(worker, "rxe1");
}
