/* Each call, on objects of each form: inline, whole and striped. */
#include <time.h>

#include "objects.h"

static const size_t sizes[] = {0, 1, 700, 8 * KIB + 1, 40 * KIB, MIB + 5, 2 * MIB, 5 * MIB + 3};

static void put_and_get_each_size(struct process *self)
{
	uint64_t last_version = 0;

	for (size_t i = 0; i < ARRAY_SIZE(sizes) * MEMORY_KINDS; i++) {
		size_t bytes = sizes[i / MEMORY_KINDS], length = bytes + 100;
		struct buffer src = buffer_open(self->node, i % MEMORY_KINDS, bytes);
		struct buffer dst = buffer_open(self->node, (i + 1) % MEMORY_KINDS, length);
		struct kvl_object_info info;

		fill_contents(src.data, bytes, i, 0);
		CHECK_OK(kvl_put(self->node, "x", &(struct kvl_part){src.data, bytes}, 1, NULL));
		CHECK_OK(kvl_get(self->node, "x", dst.data, &length, NULL));
		CHECK_EQ(length, bytes);
		check_contents(dst.data, bytes, i, 0);
		check_untouched(dst.data + bytes, 100);
		CHECK_OK(kvl_stat(self->node, "x", &info, NULL));
		CHECK_EQ(info.bytes, bytes);
		CHECK(info.version > last_version);
		last_version = info.version;
		CHECK_EQ(usage_of(self->node).bytes, bytes);
		CHECK_EQ(usage_of(self->node).held_bytes, bytes);
		buffer_close(&src);
		buffer_close(&dst);
	}

	struct timespec now; /* `time` may lag behind it */

	clock_gettime(CLOCK_REALTIME, &now);
	CHECK_BETWEEN((double)last_version / 1e6, now.tv_sec - 600, now.tv_sec + 1);
}

TEST(an_object_comes_back_as_it_was_put)
{
	run_job(ON_FOUR_LANES(.workers = 1, .body = put_and_get_each_size));
	run_job(JOB(.workers = 1, .options = "lanes=1", .body = put_and_get_each_size));
}

static void miss(struct process *self)
{
	struct kvl_object_info before, after;
	kvl_object *object;
	size_t room = 0;

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		CHECK_FAILS(kvl_get(self->node, "x", NULL, &room, NULL), -ENOENT,
			    "get of object \"x\": no object has that name");
		CHECK_EQ(kvl_stat(self->node, "x", NULL, NULL), -ENOENT);
		CHECK_EQ(kvl_delete(self->node, "x", NULL), -ENOENT);
		CHECK_EQ(kvl_object_open(self->node, "x", &object, NULL, NULL), -ENOENT);
		CHECK(!object);
		PUT(self->node, "x", sizes[i], i);
		CHECK_OK(kvl_stat(self->node, "x", &after, NULL));
		CHECK(!i || after.version > before.version);
		before = after;
		CHECK_EQ(usage_of(self->node).objects, 1);
		CHECK_OK(kvl_delete(self->node, "x", NULL));
		CHECK_EQ(usage_of(self->node).objects, 0);
		CHECK_EQ(usage_of(self->node).held_bytes, 0);
		CHECK_EQ(usage_of(self->node).changes, 2 * (i + 1));
	}
}

TEST(a_missing_or_deleted_name_is_an_error)
{
	run_job(ON_FOUR_LANES(.workers = 1, .body = miss));
}

static void offer_too_little_room(struct process *self)
{
	for (size_t i = 1; i < ARRAY_SIZE(sizes); i++) {
		size_t room = sizes[i] - 1;
		struct buffer dst = buffer_open(self->node, PLAIN, room);
		const struct kvl_room halves[] = {{dst.data, room / 2},
						  {dst.data + room / 2, room - room / 2}};
		struct kvl_object_info info = {0};

		PUT(self->node, "x", sizes[i], i);
		CHECK_FAILS(kvl_get(self->node, "x", dst.data, &room, NULL), -ERANGE,
			    "and there is room for");
		CHECK_EQ(room, sizes[i]);
		CHECK_EQ(kvl_get_parts(self->node, "x", halves, 2, &info, NULL), -ERANGE);
		CHECK_EQ(info.bytes, sizes[i]);
		check_untouched(dst.data, dst.bytes);
		buffer_close(&dst);
		CHECK_OK(kvl_delete(self->node, "x", NULL));
		CHECK_EQ(usage_of(self->node).held_bytes, 0);
	}
}

TEST(a_get_with_too_little_room_gives_only_the_length)
{
	run_job(ON_FOUR_LANES(.workers = 1, .body = offer_too_little_room));
}

static void get_ranges(struct process *self)
{
	uint64_t random = 1;

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		size_t none = 1;
		char byte;

		PUT(self->node, "x", sizes[i], i);
		for (int turn = 0; turn < 6; turn++) {
			size_t offset = turn ? next_random(&random) % (sizes[i] + 1) : sizes[i];
			size_t room = next_random(&random) % (sizes[i] + 2), length = room;
			struct buffer dst = buffer_open(self->node, turn % MEMORY_KINDS, room);
			struct kvl_object_info info;

			CHECK_OK(kvl_get_range(self->node, "x", offset, dst.data, &length, &info,
					       NULL));
			CHECK_EQ(info.bytes, sizes[i]);
			CHECK_EQ(length, room < sizes[i] - offset ? room : sizes[i] - offset);
			check_contents(dst.data, length, i, offset);
			check_untouched(dst.data + length, room - length);
			buffer_close(&dst);
		}
		CHECK_FAILS(kvl_get_range(self->node, "x", sizes[i] + 1, &byte, &none, NULL, NULL),
			    -ERANGE, "is beyond its");
		CHECK_EQ(kvl_get_range(self->node, "x", UINT64_MAX, &byte, &none, NULL, NULL),
			 -ERANGE);
	}
}

TEST(a_range_gives_what_there_is_of_it)
{
	run_job(ON_FOUR_LANES(.workers = 1, .body = get_ranges));
}

enum { PARTS = 300 };

/* Of very different lengths, some of them empty. */
static void cut(char *data, size_t bytes, uint64_t *random, struct kvl_room *rooms)
{
	for (size_t i = 0; i < PARTS; i++) {
		size_t most = bytes >> (next_random(random) % 16 + 2);

		rooms[i] = (struct kvl_room){
			data, i == PARTS - 1 ? bytes : next_random(random) % (most + 1)};
		data += rooms[i].bytes;
		bytes -= rooms[i].bytes;
	}
}

static void use_parts(struct process *self)
{
	uint64_t random = 2;

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		struct buffer src = buffer_open(self->node, i % MEMORY_KINDS, sizes[i]);
		struct buffer dst = buffer_open(self->node, (i + 2) % MEMORY_KINDS, sizes[i] + 9);
		struct kvl_room rooms[PARTS];
		struct kvl_part parts[PARTS];
		struct kvl_object_info info;

		fill_contents(src.data, src.bytes, i, 0);
		cut(src.data, src.bytes, &random, rooms);
		for (size_t part = 0; part < PARTS; part++)
			parts[part] = (struct kvl_part){rooms[part].data, rooms[part].bytes};
		CHECK_OK(kvl_put(self->node, "x", parts, PARTS, NULL));
		cut(dst.data, dst.bytes, &random, rooms);
		CHECK_OK(kvl_get_parts(self->node, "x", rooms, PARTS, &info, NULL));
		CHECK_EQ(info.bytes, sizes[i]);
		check_contents(dst.data, sizes[i], i, 0);
		check_untouched(dst.data + sizes[i], 9);
		CHECK_EQ(usage_of(self->node).held_bytes, sizes[i]);
		buffer_close(&src);
		buffer_close(&dst);
	}
	CHECK_OK(kvl_put(self->node, "x", NULL, 0, NULL));
	check_object(self->node, "x", 0, 0);
}

TEST(parts_and_rooms_lie_end_to_end)
{
	run_job(ON_FOUR_LANES(.workers = 1, .body = use_parts));
}

static void hold_versions(struct process *self)
{
	for (size_t i = 1; i < ARRAY_SIZE(sizes); i++) {
		struct buffer dst = buffer_open(self->node, i % MEMORY_KINDS, sizes[i]);
		const struct kvl_room tail = {dst.data, sizes[i] - 1};
		struct kvl_object_info info;
		kvl_object *object;
		kvl_request read;

		PUT(self->node, "x", sizes[i], i);
		CHECK_OK(kvl_object_open(self->node, "x", &object, &info, NULL));
		CHECK_EQ(info.bytes, sizes[i]);
		PUT(self->node, "x", sizes[i], 99);
		CHECK_OK(kvl_delete(self->node, "x", NULL));
		CHECK_EQ(usage_of(self->node).held_bytes, sizes[i]);
		CHECK_FAILS(kvl_object_read(object, 2, &tail, 1, NULL), -ERANGE, "are beyond its");
		CHECK_OK(kvl_object_read(object, 1, &tail, 1, &read));
		CHECK_OK(kvl_wait(self->node, read, -1));
		check_contents(dst.data, tail.bytes, i, 1);

		const struct kvl_op too_soon[] = {
			KVL_OP(.kind = KVL_OP_OBJECT_READ, .object = object, .dst = dst.data,
			       .bytes = 1),
			KVL_OP(.kind = KVL_OP_OBJECT_CLOSE, .object = object),
		};

		CHECK_FAILS(kvl_submit(self->node, too_soon, 2, NULL), -EBUSY, "reads pending");
		CHECK_OK(kvl_object_close(object, NULL));
		CHECK_EQ(usage_of(self->node).held_bytes, 0);
		CHECK_FAILS(kvl_object_close(object, NULL), -EINVAL, "the handle was closed");
		buffer_close(&dst);
	}
	CHECK_OK(kvl_object_close(NULL, NULL));
}

TEST(an_open_object_keeps_its_version)
{
	run_job(ON_FOUR_LANES(.workers = 1, .body = hold_versions));
}

/* A large put is slow, and a small one is there at once. */
static void issue_in_one_batch(struct process *self)
{
	struct buffer large = buffer_open(self->node, PLAIN, 4 * MIB);
	struct buffer got = buffer_open(self->node, PLAIN, 4 * MIB);
	struct kvl_object_info info[3];
	char small[8] = "";
	const struct kvl_op ops[] = {
		KVL_OP(.kind = KVL_OP_PUT, .name = "x", .src = large.data, .bytes = large.bytes,
		       .info = &info[0]),
		KVL_OP(.kind = KVL_OP_GET, .name = "x", .dst = got.data, .bytes = got.bytes),
		KVL_OP(.kind = KVL_OP_DELETE, .name = "x", .info = &info[1]),
		KVL_OP(.kind = KVL_OP_PUT, .name = "x", .src = "small", .bytes = 6),
		KVL_OP(.kind = KVL_OP_AWAIT_VERSION, .name = "x", .info = &info[2]),
		KVL_OP(.kind = KVL_OP_GET, .name = "x", .dst = small, .bytes = sizeof(small)),
	};

	fill_contents(large.data, large.bytes, 1, 0);
	CHECK_OK(kvl_submit(self->node, ops, ARRAY_SIZE(ops), NULL));
	check_contents(got.data, got.bytes, 1, 0);
	CHECK_EQ(info[1].version, info[0].version);
	CHECK_EQ(info[2].bytes, 6);
	CHECK_EQ(strcmp(small, "small"), 0);
	buffer_close(&large);
	buffer_close(&got);
}

TEST(ops_on_one_name_take_effect_in_the_order_issued)
{
	run_job(ON_FOUR_LANES(.workers = 1, .body = issue_in_one_batch));
}

enum { NAMES = 3000 };

static void check_list(kvl_node *node, const char *prefix, size_t page, int first, int end)
{
	struct kvl_object_entry *entries = calloc(page, sizeof(*entries));
	char after[KVL_OBJECT_NAME_MAX + 1] = "";

	CHECK(entries);
	for (size_t count = page; count == page;) {
		CHECK_OK(kvl_list(node, prefix, after, entries, &count, NULL));
		for (size_t i = 0; i < count; i++, first++) {
			CHECK_EQ(strcmp(entries[i].name, formatted("n/%04d/é", first)), 0);
			CHECK_EQ(entries[i].info.bytes, first % 7);
			memcpy(after, entries[i].name, sizeof(after));
		}
	}
	CHECK_EQ(first, end);
	free(entries);
}

/* One batch has far more ops than the links' windows. */
static void list_names(struct process *self)
{
	static char names[NAMES][16];
	static struct kvl_op ops[NAMES];
	size_t none = 0;

	for (int i = 0; i < NAMES; i++) {
		int number = i * 7919 % NAMES;

		snprintf(names[i], sizeof(names[i]), "n/%04d/é", number);
		ops[i] = KVL_OP(.kind = KVL_OP_PUT, .name = names[i], .src = "payload",
				.bytes = (uint64_t)number % 7);
	}
	CHECK_OK(kvl_submit(self->node, ops, NAMES, NULL));
	CHECK_EQ(usage_of(self->node).objects, NAMES);
	check_list(self->node, NULL, NAMES + 1, 0, NAMES);
	check_list(self->node, "", 250, 0, NAMES);
	check_list(self->node, "n/12", 7, 1200, 1300);
	check_list(self->node, "n/0005/é", 1, 5, 6);
	check_list(self->node, "n/0005/\xc3", 5, 5, 6);
	check_list(self->node, "m", 5, 0, 0);
	check_list(self->node, "o", 5, 0, 0);
	CHECK_OK(kvl_list(self->node, NULL, NULL, NULL, &none, NULL));
	for (int i = 0; i < NAMES; i++)
		ops[i] = KVL_OP(.kind = KVL_OP_DELETE, .name = names[i]);
	CHECK_OK(kvl_submit(self->node, ops, NAMES, NULL));
	check_list(self->node, NULL, 5, 0, 0);
}

TEST(a_list_has_each_name_once_and_in_order)
{
	run_job(ON_FOUR_LANES(.workers = 1, .body = list_names));
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=3 ring_bytes=4K",
		    .body = list_names));
}

/* The longest name leaves the least room in the smallest ring's records. */
static void use_the_longest_name(struct process *self)
{
	char name[KVL_OBJECT_NAME_MAX + 1] = "";
	struct kvl_object_entry entry;
	size_t count = 1;

	memset(name, 'n', KVL_OBJECT_NAME_MAX);
	for (size_t bytes = 600; bytes < 1100; bytes += 17) {
		PUT(self->node, name, bytes, bytes);
		check_object(self->node, name, bytes, bytes);
	}
	CHECK_OK(kvl_list(self->node, name, name + 1, &entry, &count, NULL));
	CHECK(count == 1 && strcmp(entry.name, name) == 0);
}

TEST(the_longest_name_works_on_the_smallest_ring)
{
	run_job(JOB(.workers = 1, .servers = 1, .options = "ring_bytes=4K",
		    .body = use_the_longest_name));
}

static void give_bad_arguments(struct process *self)
{
	kvl_node *node = self->node;
	char too_long[KVL_OBJECT_NAME_MAX + 2] = "";
	const char *const names[] = {NULL, "", "a\nb", "\xff",
				     memset(too_long, 'n', sizeof(too_long) - 1)};
	const struct kvl_part vast[] = {{"a", SIZE_MAX}, {"b", 2}};
	const struct kvl_op half_bad[] = {KVL_OP(.kind = KVL_OP_DELETE, .name = "x"),
					  KVL_OP(.kind = KVL_OP_GET, .name = "x", .offset = 1)};
	size_t count = 1;

	PUT(node, "x", 10, 1);
	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		CHECK_FAILS(kvl_put(node, names[i], NULL, 0, NULL), -EINVAL, "printable UTF-8");
	CHECK_FAILS(kvl_put(node, "x", NULL, 1, NULL), -EINVAL, "needs an array");
	CHECK_FAILS(kvl_put(node, "x", &(struct kvl_part){NULL, 1}, 1, NULL), -EINVAL, "is NULL");
	CHECK_FAILS(kvl_put(node, "x", vast, 2, NULL), -EINVAL, "that an object can");
	CHECK_FAILS(
		kvl_put(node, "x", &(struct kvl_part){alloc_words(self, KIB, 0), 2 * KIB}, 1, NULL),
		-EINVAL, "overrun");
	CHECK_FAILS(kvl_get(node, "x", too_long, NULL, NULL), -EINVAL, "bytes is NULL");
	CHECK_FAILS(kvl_await_version(node, "x", 0, -2, NULL, NULL), -EINVAL, "timeout_ms");
	CHECK_FAILS(kvl_object_open(node, "x", NULL, NULL, NULL), -EINVAL, "is NULL");
	CHECK_FAILS(kvl_object_read(NULL, 0, NULL, 0, NULL), -EINVAL, "is NULL");
	CHECK_FAILS(kvl_list(node, too_long, NULL, NULL, &count, NULL), -EINVAL, "at most 255");
	CHECK_FAILS(kvl_list(node, NULL, NULL, NULL, &count, NULL), -EINVAL, "room for");
	CHECK_FAILS(kvl_get_object_usage(node, NULL, NULL), -EINVAL, "is NULL");
	CHECK_FAILS(kvl_submit(node, half_bad, 2, NULL), -EINVAL,
		    "op 1: get of object \"x\": offset");
	check_object(node, "x", 10, 1);
}

TEST(bad_arguments_are_refused_and_change_nothing)
{
	run_job(JOB(.workers = 1, .body = give_bad_arguments));
}

/* The large ones fill a socket, which then takes one of their chunks only in part. */
static void mix_long_records_with_bulk(struct process *self)
{
	enum { FLIGHTS = 16, OPS = 400 };
	struct buffer buffers[FLIGHTS];
	kvl_request requests[FLIGHTS];

	for (int i = 0; i < FLIGHTS; i++) {
		buffers[i] = buffer_open(self->node, PLAIN, i % 4 ? 24 * KIB : 2 * MIB - 1);
		fill_contents(buffers[i].data, buffers[i].bytes, (uint64_t)i, 0);
	}
	for (int op = 0; op < OPS + FLIGHTS; op++) {
		int i = op % FLIGHTS;
		struct buffer *buffer = &buffers[i];
		const char *name = formatted("%d", i);

		if (op >= FLIGHTS)
			CHECK_OK(kvl_wait(self->node, requests[i], -1));
		if (op < OPS / 2)
			CHECK_OK(kvl_put(self->node, name,
					 &(struct kvl_part){buffer->data, buffer->bytes}, 1,
					 &requests[i]));
		else if (op < OPS)
			CHECK_OK(kvl_get(self->node, name, buffer->data, &buffer->bytes,
					 &requests[i]));
		usleep(i % 4 ? 0 : 200);
	}
	for (int i = 0; i < FLIGHTS; i++) {
		check_contents(buffers[i].data, buffers[i].bytes, (uint64_t)i, 0);
		buffer_close(&buffers[i]);
	}
}

TEST_ON(ON_TCP, long_inline_objects_never_cut_into_a_large_one)
{
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=1",
		    .body = mix_long_records_with_bulk));
}
