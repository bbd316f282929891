/* A save has every object as one whole version, and a restore puts each again. */
#include <sys/resource.h>
#include <sys/stat.h>

#include "folder.h"
#include "objects.h"

static const size_t sizes[] = {0, 1, 63, 4 * KIB, 9 * KIB + 1, MIB, 2 * MIB + 1, 7 * MIB + 5};

static const char *name_of_size(size_t index)
{
	return formatted("é/\"%zu\"", sizes[index]);
}

static void put_sizes(kvl_node *node, uint64_t seed)
{
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
		PUT(node, name_of_size(i), sizes[i], seed + i);
}

/* Returns their bytes. */
static size_t check_sizes(kvl_node *node, uint64_t seed)
{
	size_t total = 0;

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		check_object(node, name_of_size(i), sizes[i], seed + i);
		total += sizes[i];
	}
	return total;
}

static void save(kvl_node *node)
{
	CHECK_OK(kvl_save(node, in_scratch("saved"), NULL, 0));
}

static int try_restore(kvl_node *node)
{
	return kvl_restore(node, in_scratch("saved"), NULL, NULL);
}

static uint64_t version_of(kvl_node *node, const char *name)
{
	struct kvl_object_info info;

	CHECK_OK(kvl_stat(node, name, &info, NULL));
	return info.version;
}

static void save_sizes(struct process *self)
{
	put_sizes(self->node, 1);
	save(self->node);
}

/* New versions and restored ones must not share the ids of their stripes. */
static void restore_sizes_and_save(struct process *self)
{
	PUT(self->node, "new", 5 * MIB, 0);
	CHECK_OK(try_restore(self->node));
	CHECK_OK(kvl_barrier(self->node));
	PUT(self->node, "new", 5 * MIB, 0);

	size_t bytes = check_sizes(self->node, 1);

	check_object(self->node, "new", 5 * MIB, 0);
	CHECK_OK(kvl_barrier(self->node));
	if (!self->rank) {
		CHECK_OK(kvl_delete(self->node, "new", NULL));
		CHECK_EQ(usage_of(self->node).objects, ARRAY_SIZE(sizes));
		CHECK_EQ(usage_of(self->node).bytes, bytes);
	}
	save(self->node);
	for (size_t i = 0; !self->rank && i < ARRAY_SIZE(sizes); i++)
		CHECK_OK(kvl_delete(self->node, name_of_size(i), NULL));
	await_held_bytes(self, 0);
}

TEST(objects_are_restored_on_any_number_of_servers_and_lanes)
{
	process_function *body = restore_sizes_and_save;

	make_scratch();
	run_job(ON_FOUR_LANES(.workers = 1, .body = save_sizes));
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=1", .body = body));
	run_job(JOB(.workers = 2, .servers = 3, .options = "lanes=2", .body = body));
	run_job(JOB(.workers = 2, .options = "lanes=1", .body = body));
}

static void roll_back(struct process *self)
{
	kvl_node *node = self->node;
	struct buffer dst = buffer_open(node, PLAIN, 6 * MIB);
	struct kvl_object_info woken;
	kvl_request wait;
	kvl_object *held;

	PUT(node, "replaced", 4 * MIB, 1);
	PUT(node, "deleted", 10, 2);
	save(node);
	PUT(node, "replaced", 6 * MIB, 3);
	CHECK_OK(kvl_object_open(node, "replaced", &held, NULL, NULL));
	CHECK_OK(kvl_delete(node, "deleted", NULL));
	PUT(node, "added", 20, 4);

	uint64_t seen = version_of(node, "replaced"), added = version_of(node, "added");

	CHECK_OK(kvl_await_version(node, "replaced", seen, -1, &woken, &wait));
	for (int i = 0; i < 2; i++)
		CHECK_OK(try_restore(node));
	CHECK_OK(kvl_wait(node, wait, -1));
	CHECK(woken.version > seen && woken.bytes == 4 * MIB);
	CHECK(version_of(node, "replaced") > woken.version);
	CHECK_EQ(version_of(node, "added"), added);
	check_object(node, "replaced", 4 * MIB, 1);
	check_object(node, "deleted", 10, 2);
	check_object(node, "added", 20, 4);
	CHECK_OK(kvl_object_read(held, 0, &(struct kvl_room){dst.data, dst.bytes}, 1, NULL));
	check_contents(dst.data, dst.bytes, 3, 0);
	CHECK_OK(kvl_object_close(held, NULL));
	buffer_close(&dst);
	await_held_bytes(self, 4 * MIB + 30);
}

TEST(a_restore_makes_later_versions_and_leaves_other_objects_alone)
{
	make_scratch();
	run_job(ON_FOUR_LANES(.workers = 1, .body = roll_back));
}

static void save_only_the_newest(struct process *self)
{
	kvl_object *held;
	struct stat file;

	PUT(self->node, "x", 8 * MIB, 1);
	CHECK_OK(kvl_object_open(self->node, "x", &held, NULL, NULL));
	PUT(self->node, "x", 2 * MIB, 2);
	save(self->node);
	CHECK_OK(stat(in_scratch("saved/checkpoint-000001/objects-0.bin"), &file));
	CHECK_BETWEEN(file.st_size, 2 * MIB, 2 * MIB + 100);
	CHECK_OK(kvl_delete(self->node, "x", NULL));
	save(self->node);
	CHECK(access(in_scratch("saved/checkpoint-000002/objects-0.bin"), F_OK));
	save(self->node);
	CHECK(access(in_scratch("saved/checkpoint-000001"), F_OK));
}

TEST_ON(ON_SHM, a_version_that_is_only_being_read_is_not_saved)
{
	make_scratch();
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=4",
		    .body = save_only_the_newest));
}

static void mix_with_a_table(struct process *self)
{
	kvl_node *node = self->node;
	uint64_t ids[64];
	float rows[ARRAY_SIZE(ids)] = {1};
	kvl_key *table;

	for (size_t i = 0; i < ARRAY_SIZE(ids); i++)
		ids[i] = i;
	CHECK_OK(kvl_declare(node, KVL_KEY(.name = "x", .count = 1, .flags = KVL_KEY_TABLE),
			     &table));
	CHECK_OK(kvl_push_rows(table, ids, ARRAY_SIZE(ids), rows, sizeof(rows), NULL));
	PUT(node, "x", 3 * MIB, 1);
	PUT(node, "gone", 1, 1);
	save(node);
	PUT(node, "x", 3 * MIB, 2);
	CHECK_OK(kvl_delete(node, "gone", NULL));
	CHECK_OK(kvl_save_changes(node, in_scratch("saved"), NULL, 0));
	CHECK_OK(access(in_scratch("saved/checkpoint-000002/base-0.safetensors"), F_OK));
	PUT(node, "x", 5, 3);
	CHECK_OK(kvl_restore_key(node, in_scratch("saved"), "x"));
	check_object(node, "x", 5, 3);
	CHECK_OK(try_restore(node));
	check_object(node, "x", 3 * MIB, 2);
	CHECK_EQ(usage_of(node).objects, 1);
}

TEST_ON(ON_SHM, a_save_of_changes_has_all_objects_and_loading_one_key_has_none)
{
	make_scratch();
	run_job(ON_FOUR_LANES(.workers = 1, .body = mix_with_a_table));
}

/* ---- Refusals ------------------------------------------------------------------------------- */

static void check_unchanged(struct process *self, uint64_t memory)
{
	size_t bytes = check_sizes(self->node, 50);

	CHECK_EQ(usage_of(self->node).held_bytes, bytes);
	CHECK(usage_of(self->node).memory_bytes <= memory);
	PUT(self->node, name_of_size(1), sizes[1], 51);
}

static void be_refused(struct process *self)
{
	kvl_node *node = self->node;
	kvl_key *key = declare_words(self, "key", 4, KVL_MODE_SYNC);
	size_t room = 0;

	put_sizes(node, 1);
	CHECK_OK(kvl_save(node, in_scratch("saved"), "blob", 4));
	put_sizes(node, 50);

	uint64_t memory = usage_of(node).memory_bytes;

	CHECK_EQ(kvl_restore(node, in_scratch("saved"), &room, &room), -ERANGE);
	check_unchanged(self, memory);
	CHECK_OK(kvl_undeclare(key));
	CHECK_FAILS(try_restore(node), -EINVAL, "no worker has declared");
	check_unchanged(self, memory + 4 * MIB);
	declare_words(self, "key", 4, KVL_MODE_SYNC);
	shell(formatted("printf damaged | dd of=%s bs=1 seek=999999 conv=notrunc status=none",
			in_scratch("saved/checkpoint-000001/objects-1.bin")));
	CHECK_FAILS(try_restore(node), -EBADMSG, "objects-1.bin is damaged");
	check_unchanged(self, memory + 4 * MIB);
}

TEST(a_refused_restore_changes_no_object_and_holds_up_no_put)
{
	make_scratch();
	run_job(ON_FOUR_LANES(.workers = 1, .body = be_refused));
}

static void limit_files(struct process *self)
{
	(void)self;
	CHECK_OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){3 * MIB, 3 * MIB}));
}

static void fail_to_save(struct process *self)
{
	PUT(self->node, "x", 2 * MIB, 1);
	save(self->node);
	PUT(self->node, "x", 16 * MIB, 2);
	CHECK_FAILS(kvl_save(self->node, in_scratch("saved"), NULL, 0), -EFBIG, "objects-0.bin");
	CHECK(access(in_scratch("saved/checkpoint-000002"), F_OK));
	CHECK_OK(kvl_delete(self->node, "x", NULL));
	await_held_bytes(self, 0);
	CHECK_OK(try_restore(self->node));
	check_object(self->node, "x", 2 * MIB, 1);
}

TEST_ON(ON_TCP, a_save_that_fails_keeps_no_version_and_spoils_no_checkpoint)
{
	make_scratch();

	struct job *job = job_create(ON_FOUR_LANES(.workers = 1, .body = fail_to_save));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .rank = 0, .before_open = limit_files));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .rank = 1));
	job_spawn(job, PROCESS(.rank = 0));
	job_finish(job);
}

enum { SMALL = 5000 };

/* Small ones fill the gaps between the large, and come before them by name. */
static void fill_and_save(struct process *self)
{
	const size_t *large = self->argument;
	size_t bytes = fill_up(self->node, "z", *large) * *large;

	bytes += fill_up(self->node, "a", SMALL) * (size_t)SMALL;
	save(self->node);
	CHECK_FAILS(try_restore(self->node), -ENOMEM, "delete objects first");
	CHECK_EQ(usage_of(self->node).held_bytes, bytes);
	CHECK_OK(kvl_delete(self->node, "z0", NULL));
}

static void restore_to_the_brim(struct process *self)
{
	const size_t *large = self->argument;

	CHECK_OK(try_restore(self->node));
	CHECK_BETWEEN(usage_of(self->node).bytes, 38 * MIB, 45 * MIB);
	check_object(self->node, "z1", *large, 1);
}

TEST_ON(ON_SHM, a_full_server_is_restored_under_the_same_limit_but_not_beside_itself)
{
	NEED_CGROUP_FILES();
	for (size_t large = SMALL; large < 4 * MIB; large *= 24) {
		make_scratch();
		run_in_cgroups(1, fill_and_save, &large);
		run_in_cgroups(1, restore_to_the_brim, &large);
	}
}

static kvl_key *declare_table(kvl_node *node)
{
	kvl_key *table;

	CHECK_OK(kvl_declare(node, KVL_KEY(.name = "t", .count = KIB, .flags = KVL_KEY_TABLE),
			     &table));
	return table;
}

static void save_an_object(struct process *self)
{
	PUT(self->node, "x", 30 * MIB, 1);
	save(self->node);
}

static void save_rows(struct process *self)
{
	static const float row[KIB];
	kvl_key *table = declare_table(self->node);

	for (uint64_t id = 0; id < 24 * MIB / sizeof(row); id++)
		CHECK_OK(kvl_push_rows(table, &id, 1, row, sizeof(row), NULL));
	save(self->node);
}

static void restore_into_gaps(struct process *self)
{
	declare_table(self->node);
	for (int i = fill_up(self->node, "small", 32 * KIB); i--;)
		if (i % 8)
			CHECK_OK(kvl_delete(self->node, formatted("small%d", i), NULL));
	CHECK_OK(try_restore(self->node));
	check_object(self->node, "small8", 32 * KIB, 8);
}

TEST_ON(ON_SHM, the_gaps_between_objects_are_closed_for_a_restore)
{
	NEED_CGROUP_FILES();
	make_scratch();
	for (int i = 0; i < 2; i++) {
		run_in_cgroups(1, i ? save_rows : save_an_object, NULL);
		run_in_cgroups(1, restore_into_gaps, NULL);
	}
}

/* ---- Many names ----------------------------------------------------------------------------- */

enum { BATCH = 500 };

/* Object N has the number N. */
static void move_numbers(kvl_node *node, uint32_t kind, int count)
{
	static char names[BATCH][16];
	struct kvl_op ops[BATCH];
	uint64_t numbers[BATCH];

	for (int first = 0; first < count; first += BATCH) {
		for (int i = 0; i < BATCH; i++) {
			snprintf(names[i], sizeof(names[i]), "n%d", first + i);
			numbers[i] = kind == KVL_OP_PUT ? (uint64_t)first + i : 0;
			ops[i] = KVL_OP(.kind = kind, .name = names[i], .bytes = 8);
			if (kind == KVL_OP_PUT)
				ops[i].src = &numbers[i];
			else
				ops[i].dst = &numbers[i];
		}
		CHECK_OK(kvl_submit(node, ops, BATCH, NULL));
		for (int i = 0; i < BATCH; i++)
			CHECK_EQ(numbers[i], first + i);
	}
}

static void save_numbers(struct process *self)
{
	move_numbers(self->node, KVL_OP_PUT, *(const int *)self->argument);
	save(self->node);
}

static void restore_numbers(struct process *self)
{
	const int *count = self->argument;

	CHECK_OK(try_restore(self->node));
	CHECK_EQ(usage_of(self->node).objects, *count);
	move_numbers(self->node, KVL_OP_GET, *count);
}

TEST_ON(ON_SHM, many_names_are_saved_and_restored)
{
	const char *given = getenv("OBJECT_NAMES");
	int count = given ? (int)strtol(given, NULL, 10) : 50000;

	make_scratch();
	run_job(ON_FOUR_LANES(.workers = 1, .body = save_numbers, .argument = &count));
	run_job(JOB(.workers = 1, .servers = 3, .body = restore_numbers, .argument = &count));
}

/* ---- Observers that never pause ------------------------------------------------------------- */

enum { RING = 24, RACED_SAVES = 6 };

/* Each is of another kind: with its data in the request, in the engine, or in stripes. */
static size_t ring_bytes(uint64_t number)
{
	return number % 11 == 0 ? 4 * MIB : number % 3 ? 100 : 64 * KIB;
}

static const char *ring_name(uint64_t number)
{
	return formatted("ring%d", (int)(number % RING));
}

/* Put number N goes to name N % RING, and begins with N. */
static void put_in_ring(kvl_node *node, uint64_t number, char *room)
{
	fill_contents(room, ring_bytes(number), number, 0);
	memcpy(room, &number, sizeof(number));
	CHECK_OK(kvl_put(node, ring_name(number), &(struct kvl_part){room, ring_bytes(number)}, 1,
			 NULL));
}

static uint64_t get_from_ring(kvl_node *node, uint64_t place, char *room)
{
	size_t bytes = 4 * MIB;
	uint64_t number;

	CHECK_OK(kvl_get(node, ring_name(place), room, &bytes, NULL));
	memcpy(&number, room, sizeof(number));
	CHECK(number % RING == place && bytes == ring_bytes(number));
	check_contents(room + sizeof(number), bytes - sizeof(number), number, sizeof(number));
	return number;
}

static void write_ring(struct process *self)
{
	struct buffer room = buffer_open(self->node, PLAIN, 4 * MIB);

	for (uint64_t number = 0; !job_count(self->job, "saved"); number++) {
		put_in_ring(self->node, number, room.data);
		if (number >= RING)
			job_post(self->job, "put");
	}
	buffer_close(&room);
	job_post(self->job, "stopped");
}

/* At any one moment, the ring has the last RING puts. */
static void check_ring(kvl_node *node)
{
	struct buffer room = buffer_open(node, PLAIN, 4 * MIB);
	uint64_t least = UINT64_MAX, most = 0;

	for (uint64_t place = 0; place < RING; place++) {
		uint64_t number = get_from_ring(node, place, room.data);

		least = number < least ? number : least;
		most = number > most ? number : most;
	}
	CHECK_EQ(most - least, RING - 1);
	buffer_close(&room);
}

static void save_under_a_writer(struct process *self)
{
	/* A save reaches the ring only after these. */
	for (int i = 0; i < 8; i++)
		PUT(self->node, formatted("ballast%d", i), MIB, 0);
	for (int i = 0; i < RACED_SAVES; i++) {
		job_await(self->job, "put", job_count(self->job, "put") + 1);
		CHECK_OK(kvl_save(self->node, in_scratch(formatted("%d", i)), NULL, 0));
	}
	job_post(self->job, "saved");
	job_await(self->job, "stopped", 1);
	for (int i = 0; i < RACED_SAVES; i++) {
		CHECK_OK(kvl_restore(self->node, in_scratch(formatted("%d", i)), NULL, NULL));
		check_ring(self->node);
	}
	await_held_bytes(self, usage_of(self->node).bytes);
}

static void run_with_observer(process_function *member, process_function *observer)
{
	make_scratch();

	struct job *job = job_create(ON_FOUR_LANES(.workers = 2));

	job_spawn_services(job);
	job_spawn(job, PROCESS(.rank = 0, .body = member));
	job_spawn(job, PROCESS(.rank = 1, .body = observer, .options = "observer=1"));
	job_finish(job);
}

TEST(a_save_under_a_writer_that_never_pauses_has_the_objects_of_one_moment)
{
	run_with_observer(save_under_a_writer, write_ring);
}

/* Restore number N gives every name a put from N * RING on, so none may be seen to go back. */
static void read_ring(struct process *self)
{
	struct buffer room = buffer_open(self->node, PLAIN, 4 * MIB);
	struct buffer src = buffer_open(self->node, PLAIN, 4 * MIB);
	kvl_request put = 0;
	uint64_t round = 0;

	job_await(self->job, "first", 1);
	for (uint64_t i = 0; round < RACED_SAVES - 1; i++) {
		uint64_t found = get_from_ring(self->node, i % RING, room.data) / RING;

		CHECK(found >= round);
		round = found;

		/* A restore holds puts, so the gets must not wait for them. */
		int status = put ? kvl_wait(self->node, put, 0) : 0;

		CHECK(!status || status == -EAGAIN);
		if (!status)
			CHECK_OK(kvl_put(self->node, "the reader's",
					 &(struct kvl_part){src.data, ring_bytes(i)}, 1, &put));
		job_post(self->job, "read");
	}
	CHECK_OK(kvl_wait(self->node, put, -1));
	buffer_close(&src);
	buffer_close(&room);
	job_post(self->job, "stopped");
}

static void restore_under_a_reader(struct process *self)
{
	struct buffer room = buffer_open(self->node, PLAIN, 4 * MIB);

	/* So that the lanes take some time to publish. */
	move_numbers(self->node, KVL_OP_PUT, 20 * BATCH);
	for (int i = 0; i < RACED_SAVES * RING; i++) {
		put_in_ring(self->node, (uint64_t)i, room.data);
		if (i % RING == RING - 1)
			CHECK_OK(kvl_save(self->node, in_scratch(formatted("%d", i / RING)), NULL,
					  0));
	}
	buffer_close(&room);
	for (int i = 0; i < RACED_SAVES; i++) {
		if (i)
			job_await(self->job, "read", job_count(self->job, "read") + 1);
		CHECK_OK(kvl_restore(self->node, in_scratch(formatted("%d", i)), NULL, NULL));
		job_post(self->job, "first");
	}
	job_await(self->job, "stopped", 1);
	await_held_bytes(self, usage_of(self->node).bytes);
}

TEST(a_reader_sees_a_restore_take_effect_at_one_moment)
{
	run_with_observer(restore_under_a_reader, read_ring);
}
