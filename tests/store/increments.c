/*
 * Random writes, saves of changes and restores of a table, against a simple model. Each job keeps
 * every generation that it saves, and the next job, which is cut otherwise, loads them all.
 */
#include "store.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { IDS = 400, MOST_SAVES = 24, LONGEST_LIST = 12 };

struct model_row {
	bool exists;
	float value, momentum;
	uint64_t step; /* of its last write, or of the last push that it was counted in */
	uint32_t pushes;
	uint64_t deleted_at;
};

struct table_model {
	struct model_row rows[IDS];
	uint64_t step, horizon;
	bool has_sgd; /* or else it adds */
};

/* What the jobs of one chain pass on. */
struct chain {
	uint64_t random;
	uint32_t expire_after, admit_after;
	unsigned saves, generation, increments;
	struct table_model saved[MOST_SAVES];
};

struct trial {
	kvl_node *node;
	kvl_key *key;
	struct chain *chain;
	struct table_model model;
	uint64_t undone; /* readers from before this step must start afresh */
};

static uint64_t draw(struct trial *trial, uint64_t below)
{
	return next_random(&trial->chain->random) % below;
}

static void remove_row(struct model_row *row, uint64_t step)
{
	*row = (struct model_row){.deleted_at = row->exists ? step : row->deleted_at};
}

static void push(struct trial *trial, size_t first, size_t count)
{
	struct table_model *model = &trial->model;
	uint64_t ids[IDS], life = trial->chain->expire_after;
	float gradients[IDS];

	model->step++;
	for (size_t i = 0; i < count; i++) {
		struct model_row *row = &model->rows[(first + i) % IDS];

		ids[i] = row_id((first + i) % IDS);
		gradients[i] = (float)draw(trial, 9) - 4;
		row->step = model->step;
		row->exists = row->exists || ++row->pushes >= trial->chain->admit_after;
		if (row->exists && model->has_sgd)
			row->momentum = row->momentum / 2 - gradients[i];
		if (row->exists)
			row->value += model->has_sgd ? row->momentum : gradients[i];
	}
	for (size_t i = 0; life && i < IDS; i++)
		if (model->rows[i].step + life == model->step)
			remove_row(&model->rows[i], model->step);
	CHECK_OK(kvl_push_rows(trial->key, ids, count, gradients, count * sizeof(float), NULL));
}

static void set(struct trial *trial, size_t first, size_t count)
{
	uint64_t ids[IDS];
	float values[IDS];

	for (size_t i = 0; i < count; i++) {
		struct model_row *row = &trial->model.rows[(first + i) % IDS];

		ids[i] = row_id((first + i) % IDS);
		row->value = values[i] = (float)draw(trial, 1000);
		row->step = trial->model.step + 1;
		row->exists = true;
	}
	CHECK_OK(kvl_submit(trial->node,
			    &KVL_OP(.kind = KVL_OP_SET, .key = trial->key, .ids = ids,
				    .src = values, .bytes = count * sizeof(float)),
			    1, NULL));
}

static void delete_rows(struct trial *trial, size_t first, size_t count)
{
	uint64_t ids[IDS];

	for (size_t i = 0; i < count; i++) {
		ids[i] = row_id((first + i) % IDS);
		remove_row(&trial->model.rows[(first + i) % IDS], trial->model.step + 1);
	}
	CHECK_OK(kvl_delete_rows(trial->key, ids, count, NULL));
}

static void clear(struct trial *trial)
{
	/* So that the horizon doesn't depend on whether expired rows have been swept. */
	set(trial, 0, 1);
	CHECK_OK(kvl_clear_rows(trial->key));
	memset(trial->model.rows, 0, sizeof(trial->model.rows));
	trial->model.horizon = trial->model.step + 1;
}

static void switch_updater(struct trial *trial)
{
	trial->model.has_sgd ^= true;
	for (size_t i = 0; i < IDS; i++)
		trial->model.rows[i].momentum = 0;
	CHECK_OK(kvl_set_updater(trial->key,
				 trial->model.has_sgd
					 ? KVL_UPDATER(.learning_rate = 1, .momentum = 0.5)
					 : KVL_UPDATER(.kind = KVL_UPDATE_ADD),
				 NULL));
}

typedef int scan_function(kvl_key *, uint64_t, uint64_t *, uint64_t *, size_t *);

static int scan_all(const struct trial *trial, scan_function *scan, uint64_t since, bool *found)
{
	uint64_t cursor = 0, ids[IDS];
	size_t count;

	do {
		count = IDS;

		int status = scan(trial->key, since, &cursor, ids, &count);

		if (status)
			return status;
		for (size_t i = 0, row; i < count; i++) {
			for (row = 0; row_id(row) != ids[i]; row++)
				CHECK(row + 1 < IDS);
			found[row] = true;
		}
	} while (count);
	return 0;
}

static void check_changes(const struct trial *trial, uint64_t since)
{
	bool is_stale = since < max_u64(trial->model.horizon, trial->undone);
	bool changed[IDS] = {0}, deleted[IDS] = {0};

	CHECK_EQ(scan_all(trial, kvl_scan_deletions, since, deleted), is_stale ? -ESTALE : 0);
	CHECK_OK(scan_all(trial, kvl_scan_changes, since, changed));
	for (size_t i = 0; i < IDS; i++) {
		const struct model_row *row = &trial->model.rows[i];

		CHECK_EQ(changed[i], row->exists && row->step > since);
		CHECK(is_stale || deleted[i] == (!row->exists && row->deleted_at > since));
	}
}

static void check(struct trial *trial)
{
	const struct table_model *model = &trial->model;
	uint64_t ids[IDS], number, rows = 0;
	float values[IDS], momenta[IDS];

	for (size_t i = 0; i < IDS; i++)
		ids[i] = row_id(i);
	CHECK_OK(kvl_pull_rows(trial->key, ids, IDS, values, sizeof(values), NULL));
	CHECK_OK(kvl_submit(trial->node,
			    &KVL_OP(.kind = KVL_OP_PULL, .key = trial->key, .ids = ids,
				    .dst = momenta, .bytes = sizeof(momenta),
				    .flags = KVL_OP_STATE0),
			    1, NULL));
	for (size_t i = 0; i < IDS; i++) {
		CHECK(values[i] == model->rows[i].value && momenta[i] == model->rows[i].momentum);
		rows += model->rows[i].exists;
	}
	CHECK_OK(kvl_count_rows(trial->key, &number));
	CHECK_EQ(number, rows);
	CHECK_OK(kvl_get_table_step(trial->key, &number));
	CHECK_EQ(number, model->step);
	check_changes(trial, draw(trial, model->step + 1));
	check_changes(trial, model->step - draw(trial, min_u64(model->step, 3) + 1));
}

/* As `cp -al`. */
static void keep_newest(struct chain *chain)
{
	DIR *from = opendir(in_scratch(formatted("run/checkpoint-%06u", ++chain->generation)));
	const char *path = in_scratch(formatted("kept-%u", chain->generation));
	bool has_base = false;

	CHECK(from && !mkdir(path, 0777));

	int to = open(path, O_RDONLY);

	for (const struct dirent *entry; (entry = readdir(from));) {
		if (*entry->d_name != '.')
			CHECK_OK(linkat(dirfd(from), entry->d_name, to, entry->d_name, 0));
		has_base |= !strncmp(entry->d_name, "base-", strlen("base-"));
	}
	chain->increments += has_base;
	closedir(from);
	close(to);
}

static void save(struct trial *trial)
{
	struct chain *chain = trial->chain;

	CHECK_OK((draw(trial, 8) ? kvl_save_changes : kvl_save)(trial->node, in_scratch("run"),
								NULL, 0));
	keep_newest(chain);
	chain->saved[chain->saves++] = trial->model;
}

static void restore(struct trial *trial, unsigned save_index)
{
	const struct chain *chain = trial->chain;
	unsigned number = chain->generation - chain->saves + 1 + save_index;

	CHECK_OK(kvl_restore_key(trial->node, in_scratch(formatted("kept-%u", number)), "t"));
	trial->model = chain->saved[save_index];
	check(trial);
}

static void declare_table(struct trial *trial)
{
	trial->key = declare(trial->node, KVL_KEY(.name = "t", .count = 1, .flags = KVL_KEY_TABLE,
						  .update = KVL_UPDATE_ADD,
						  .expire_after = trial->chain->expire_after,
						  .admit_after = trial->chain->admit_after));
}

/* Pushes to every id show the counts of the candidates. */
static void check_earlier_saves(struct trial *trial)
{
	for (unsigned i = 0; i < trial->chain->saves; i++) {
		restore(trial, i);
		for (int turn = 0; turn < 2; turn++) {
			push(trial, 0, IDS);
			check(trial);
		}
		CHECK_OK(kvl_undeclare(trial->key));
		declare_table(trial);
	}
}

static void take_turn(struct trial *trial)
{
	size_t first = draw(trial, IDS), count = 1 + draw(trial, LONGEST_LIST);
	uint64_t choice = draw(trial, 200);

	if (choice < 110) {
		push(trial, first, count);
	} else if (choice < 130) {
		set(trial, first, count);
	} else if (choice < 150) {
		delete_rows(trial, first, count);
	} else if (choice < 156) {
		(choice % 2 ? set : push)(trial, first, IDS * 3 / 4);
	} else if (choice < 157) {
		clear(trial);
	} else if (choice < 160) {
		for (size_t times = 1 + count % 2; times; times--)
			switch_updater(trial);
	} else if (choice < 162 && trial->chain->saves) {
		trial->undone = max_u64(trial->undone, trial->model.step + 1);
		restore(trial, draw(trial, trial->chain->saves));
	} else {
		save(trial);
	}
}

static void go_on(struct process *self)
{
	struct trial trial = {self->node, .chain = self->job->shared};
	struct chain *chain = trial.chain;

	*chain = *(const struct chain *)self->argument;
	declare_table(&trial);
	check_earlier_saves(&trial);
	if (chain->saves)
		restore(&trial, chain->saves - 1);
	chain->saves = 0;
	set(&trial, 0, IDS / 2);
	push(&trial, IDS / 2, IDS / 2);
	while (chain->saves < MOST_SAVES)
		take_turn(&trial);
	check(&trial);
}

static void run_chain(uint64_t seed, uint32_t expire_after, uint32_t admit_after)
{
	static const struct {
		int servers;
		const char *options;
	} cuts[] = {{1, "lanes=1"}, {3, "lanes=1"}, {2, "lanes=2"}, {1, "lanes=3"}};
	static struct chain start;
	const struct chain *chain = &start;

	start = (struct chain){seed, expire_after, admit_after, .saves = 0};
	make_scratch();
	for (size_t i = seed; i < seed + 3; i++)
		chain = run_job(JOB(.workers = 1, .servers = cuts[i % ARRAY_SIZE(cuts)].servers,
				    .options = cuts[i % ARRAY_SIZE(cuts)].options, .body = go_on,
				    .argument = chain))
				->shared;
	note("seed %" PRIu64 ": %u of %u saves had a base", seed, chain->increments,
	     chain->generation);
	CHECK(chain->increments > chain->generation / 4);
}

/* TEST_SEEDS in the environment asks for more of them. */
TEST_ON(ON_SHM, random_saves_of_changes_restore_as_the_model_says)
{
	const char *wanted = getenv("TEST_SEEDS");
	uint64_t seeds = wanted ? strtoull(wanted, NULL, 10) : 4;

	for (uint64_t seed = 0; seed < seeds; seed++)
		run_chain(seed, seed & 1 ? 40 : 0, seed & 2 ? 3 : 0);
}

static void load_one_of_two(struct process *self)
{
	kvl_node *node = self->node;
	kvl_key *table = declare(
		node, INT_KEY("table", 4, .flags = KVL_KEY_TABLE, .update = KVL_UPDATE_ADD));
	kvl_key *other = declare(node, INT_KEY("other", 4, .update = KVL_UPDATE_ADD));
	kvl_key *dropped = declare(node, INT_KEY("dropped", 4));
	int32_t *ones = alloc_ints(node, IDS * sizeof(*ones), 1), rows[2];
	const char *folder = in_scratch("run");
	uint64_t ids[IDS];

	for (size_t i = 0; i < IDS; i++)
		ids[i] = i;
	for (size_t turn = 0, count = IDS; turn < 3; turn++, count = 1) {
		CHECK_OK(kvl_push_rows(table, ids, count, ones, count * sizeof(*ones), NULL));
		CHECK_OK(kvl_push(other, ones, sizeof(*ones), NULL));
		CHECK_OK(turn < 2 ? kvl_save_changes(node, folder, NULL, 0) : 0);
	}
	CHECK_OK(kvl_undeclare(dropped));
	CHECK_OK(kvl_barrier(node));
	CHECK_FAILS(kvl_restore_key(node, folder, "dropped"), -EINVAL, "declare it first");
	CHECK_FAILS(kvl_restore_key(node, folder, "absent"), -EINVAL, "has no key \"absent\"");
	CHECK_FAILS(kvl_restore_key(node, folder, NULL), -EINVAL, "a key's name");
	CHECK_FAILS(kvl_restore_key(node, folder, self->rank ? "table" : "other"), -EINVAL,
		    "another folder or key");
	CHECK_OK(kvl_restore_key(node, folder, "table"));
	CHECK_OK(kvl_pull_rows(table, ids, 2, rows, sizeof(rows), NULL));
	CHECK(rows[0] == 4 && rows[1] == 2);
	CHECK_OK(kvl_pull(other, rows, sizeof(*rows), NULL));
	CHECK_EQ(rows[0], 6);
	CHECK_OK(kvl_restore_key(node, folder, "other"));
	CHECK_OK(kvl_pull(other, rows, sizeof(*rows), NULL));
	CHECK_EQ(rows[0], 4);
}

TEST(one_key_is_loaded_alone_from_a_save_of_changes)
{
	make_scratch();
	run_job(JOB(.workers = 2, .servers = 2, .body = load_one_of_two));
	CHECK_OK(access(in_scratch("run/checkpoint-000002/base-1.safetensors"), F_OK));
}

enum { READ_ROWS = 40000, READ_WIDTH = 64 };

static void save_or_restore_rows(struct process *self)
{
	size_t bytes = (size_t)READ_ROWS * READ_WIDTH * sizeof(int32_t);
	kvl_key *table =
		declare(self->node, INT_KEY("t", bytes / READ_ROWS, .flags = KVL_KEY_TABLE));
	uint64_t rows;

	if (self->argument) {
		CHECK_OK(kvl_submit(self->node,
				    &KVL_OP(.kind = KVL_OP_SET, .key = table, .bytes = bytes,
					    .src = alloc_ints(self->node, bytes, 7)),
				    1, NULL));
		CHECK_OK(kvl_save(self->node, in_scratch("run"), NULL, 0));
		return;
	}
	job_post(self->job, "ready");
	job_await(self->job, "counted", 1);
	CHECK_OK(kvl_restore(self->node, in_scratch("run"), NULL, NULL));
	CHECK_OK(kvl_count_rows(table, &rows));
	CHECK_EQ(rows, READ_ROWS);
	job_post(self->job, "ready");
	job_await(self->job, "counted", 2);
}

static uint64_t bytes_read_by_servers(struct job *job, int turn)
{
	uint64_t total = 0;

	job_await(job, "ready", turn);
	for (int rank = 0; rank < job->plan.servers; rank++) {
		pid_t pid = job_process(job, KVL_ROLE_SERVER, rank)->pid;
		FILE *file = fopen(formatted("/proc/%d/io", (int)pid), "re");
		char line[64];

		CHECK(file && fgets(line, sizeof(line), file));
		total += strtoull(line + strlen("rchar:"), NULL, 10);
		fclose(file);
	}
	job_post(job, "counted");
	return total;
}

/* Once for the checksum and once to load them. Only the ids and steps are read by every server. */
TEST_ON(ON_SHM, a_restore_reads_each_row_once_on_any_lanes_and_servers)
{
	if (access("/proc/self/io", R_OK))
		SKIP("this kernel doesn't count what a process reads");
	make_scratch();
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=1", .body = save_or_restore_rows,
		    .argument = "save"));
	for (int servers = 1; servers <= 4; servers += 3) {
		struct job *job =
			job_start(JOB(.workers = 1, .servers = servers, .options = "lanes=4",
				      .body = save_or_restore_rows));
		uint64_t before = bytes_read_by_servers(job, 1);
		uint64_t per_row = (bytes_read_by_servers(job, 2) - before) / READ_ROWS;

		job_finish(job);
		CHECK_BETWEEN(per_row, 2 * READ_WIDTH * 4, 2 * READ_WIDTH * 4 + 32 + 32 * servers);
	}
}
