/* Lanes on ports of different speeds, whose stripes therefore differ in size. */
#include <ftw.h>

#include "cluster.h"

enum { VALUE_BYTES = 1536 * KiB, ROWS = 3000, WIDTH = 64 };

/* The model's machines are one host to the scheduler, and on shm all lanes would weigh the same. */
#define ACROSS_HOSTS "transport=rdma"

static char folder[] = "/tmp/kvlane-shares-XXXXXX";
static uint64_t ids[ROWS];
static int32_t rows[ROWS][WIDTH];

static void start_with_server_ports(unsigned first_gigabits, unsigned second_gigabits)
{
	struct profile *profile = start_with_ports(2, (struct port_plan){.gigabits = 100});

	profile->machines[SERVER_MACHINE].ports[0].gigabits = first_gigabits;
	profile->machines[SERVER_MACHINE].ports[1].gigabits = second_gigabits;
}

static uint64_t bytes_through(unsigned port)
{
	return verbs_model_counters()->port_bytes[SERVER_MACHINE][port];
}

static void check_first_port_has_carried_double(void)
{
	CHECK_BETWEEN((double)bytes_through(0) / (double)bytes_through(1), 1.7, 2.3);
}

static kvl_key *declare_table(kvl_node *node)
{
	for (size_t row = 0; row < ROWS; row++)
		ids[row] = row;
	return declare(node, INT_KEY("table", sizeof(rows[0]), .flags = KVL_KEY_TABLE));
}

static void check_rows(kvl_key *table, int32_t factor)
{
	CHECK_OK(kvl_pull_rows(table, ids, ROWS, rows, sizeof(rows), NULL));
	for (int32_t row = 0; row < ROWS; row++)
		CHECK_INTS(rows[row], sizeof(rows[0]), factor * (row + 1));
}

static kvl_key *push_rows(kvl_node *node)
{
	kvl_key *table = declare_table(node);

	for (int32_t row = 0; row < ROWS; row++)
		fill_ints(rows[row], sizeof(rows[0]), row + 1);
	CHECK_OK(kvl_push_rows(table, ids, ROWS, rows, sizeof(rows), NULL));
	return table;
}

static void sum_rows(struct process *self)
{
	kvl_key *table = push_rows(self->node);

	check_rows(table, kvl_num_workers(self->node));
}

/* Each range ends or starts at a place where a stripe might. */
static void sum_and_pull_ranges(struct process *self)
{
	const size_t step = VALUE_BYTES / 6;
	struct model model =
		model_open(self->node, KVL_KEY(.name = "value", .count = VALUE_BYTES / 4));
	char part[16];

	model_exchange(&model, EXCHANGE(.seed = 1));
	for (size_t edge = step; edge < VALUE_BYTES; edge += step) {
		for (size_t offset = edge - sizeof(part); offset <= edge;
		     offset += sizeof(part) / 2) {
			CHECK_OK(run_op(self->node,
					KVL_OP(.kind = KVL_OP_PULL, .key = model.key, .dst = part,
					       .offset = offset, .bytes = sizeof(part)))
					 .status);
			CHECK_VALUE(&model, offset, part, sizeof(part));
		}
	}
	model_close(&model);
}

TEST_ON(ON_RDMA, a_port_of_twice_the_speed_carries_twice_as_much_of_a_value_and_of_a_table)
{
	process_function *const bodies[] = {sum_and_pull_ranges, sum_rows};

	for (size_t i = 0; i < ARRAY_SIZE(bodies); i++) {
		start_with_server_ports(100, 50);
		run_cluster(CLUSTER(.workers = 2, .lanes = 2, .options = ACROSS_HOSTS,
				    .body = bodies[i]));
		check_first_port_has_carried_double();
	}
}

static void save(struct process *self)
{
	struct model model = model_open(self->node, INT_KEY("value", VALUE_BYTES));

	model_exchange(&model, EXCHANGE(.seed = 1));
	push_rows(self->node);
	CHECK_OK(kvl_save(self->node, folder, NULL, 0));
	model_close(&model);
}

static void restore(struct process *self)
{
	struct model model = model_open(self->node, INT_KEY("value", VALUE_BYTES));
	kvl_key *table = declare_table(self->node);
	size_t count = 0;

	CHECK_OK(kvl_restore(self->node, folder, NULL, NULL));
	model_apply(&model, &(struct pushes){.seed = 1, .ranks = 1, .bytes = VALUE_BYTES});
	model_pull(&model, ALLOCATED);
	check_rows(table, 1);
	/* No row has gone to two stripes. */
	for (uint64_t cursor = 0; cursor != KVL_SCAN_END;) {
		size_t more = ROWS;

		CHECK_OK(kvl_scan_rows(table, &cursor, ids, &more));
		count += more;
	}
	CHECK_EQ(count, ROWS);
	model_close(&model);
}

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *place)
{
	(void)file, (void)kind, (void)place;
	return remove(path);
}

TEST_ON(ON_RDMA, a_checkpoint_restores_onto_lanes_with_other_shares)
{
	CHECK(mkdtemp(folder));
	start_with_server_ports(100, 50);
	run_cluster(CLUSTER(.lanes = 2, .options = ACROSS_HOSTS, .body = save));
	start_with_server_ports(100, 100);
	run_cluster(CLUSTER(.lanes = 3, .options = ACROSS_HOSTS, .body = restore));
	CHECK_OK(nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS));
}
