/* Files of objects that are damaged, or that make no sense in spite of their checksums. */
#include <unistd.h>

#include "checkpoint/base.h"
#include "checkpoint/objects.h"
#include "model.h"

enum { SERVERS = 2 };

struct planned_record {
	unsigned server;
	const char *name; /* NULL ends a list */
	struct object_record record;
};

/* Every object is a beginning of this. */
static const char text[] = "abcdefghijklmnopqrstuvwxyz";

#define FIRST(server, name, size, id, bytes)                                                       \
	{                                                                                          \
		server, name,                                                                      \
		{                                                                                  \
			7, size, id, 0, bytes, 0                                                   \
		}                                                                                  \
	}
#define WHOLE(server, name, size) FIRST(server, name, size, 0, size)
#define LATER(server, id, offset, bytes)                                                           \
	{                                                                                          \
		server, "",                                                                        \
		{                                                                                  \
			0, 0, id, offset, bytes, 0                                                 \
		}                                                                                  \
	}

static const struct planned_record sound[] = {
	LATER(0, 5, 20, 6), WHOLE(0, "empty", 0), FIRST(1, "split", 26, 5, 3),
	WHOLE(1, "x", 4),   LATER(1, 5, 3, 17),   {0},
};

/* `cut` bytes are missing from the end of server 0's file. */
static void write_server(struct save *save, const struct planned_record *records, size_t cut)
{
	struct objects_output objects;
	char *report;

	kvi_objects_output_open(&objects, &save->draft, save->servers);
	for (; records->name; records++)
		if (records->server == save->servers)
			assert_ok(kvi_objects_output_add(&objects, records->record, records->name,
							 text + records->record.offset));
	assert_ok(kvi_objects_output_close(&objects, 0));
	if (cut && !save->servers) {
		struct path path = kvi_path_join(save->draft.path, objects.file.name);
		struct bytes file = read_file(path.text);

		objects.file.bytes -= cut;
		objects.file.checksum = kvi_checksum_of(file.data, objects.file.bytes);
		write_file(path.text, file.data, objects.file.bytes);
		free(file.data);
	}
	assert_ok(kvi_checkpoint_write(&save->draft, save->servers, NULL, 0, &(struct base){0},
				       &objects.file, &report));
	save->reports[save->servers++] = (struct kvl_part){report, strlen(report)};
}

static void save_records(const struct planned_record *records, size_t cut)
{
	struct save save = {.reports = zalloc(SERVERS * sizeof(struct kvl_part))};

	assert_ok(kvi_checkpoint_begin("run", &save.draft));
	while (save.servers < SERVERS)
		write_server(&save, records, cut);
	assert_ok(save_commit(&save, NULL));
	save_free(&save);
}

static void assert_refused(const char *file)
{
	assert_fails(load_status("run"), -EBADMSG, file);
	assert_non_null(strstr(kvl_error(), "load run/checkpoint-000001"));
}

static void any_flipped_byte_or_other_length(void **state)
{
	const char *file = "run/checkpoint-000002/objects-1.bin";

	(void)state;
	save_records(sound, 0);
	save_records(sound, 0);
	for (size_t offset = file_size(file); offset--;) {
		flip_byte(file, offset, 1 << offset % 8);
		assert_refused(file);
		flip_byte(file, offset, 1 << offset % 8);
	}
	assert_ok(load_status("run"));
	for (size_t size = file_size(file); size--;) {
		assert_int_equal(truncate(file, (off_t)size), 0);
		assert_refused(file);
	}
	assert_int_equal(unlink(file), 0);
	assert_refused(file);
}

static void assert_object(kvl_node *node, const char *name, const char *wanted)
{
	char got[sizeof(text)] = "";
	size_t bytes = sizeof(got) - 1;

	assert_ok(kvl_get(node, name, got, &bytes, NULL));
	assert_string_equal(got, wanted);
}

static void assert_restore_refused(kvl_node *node, const char *complaint)
{
	struct kvl_object_usage usage;

	assert_fails(kvl_restore(node, "run", NULL, NULL), -EBADMSG, complaint);
	assert_non_null(strstr(kvl_error(), ".bin is damaged"));
	assert_non_null(strstr(kvl_error(), "to go back"));
	assert_object(node, "x", "live");
	assert_ok(kvl_get_object_usage(node, &usage, NULL));
	assert_int_equal(usage.held_bytes, 4);
}

static void bad_records_are_found_before_anything_is_replaced(void **state)
{
	static const struct {
		const char *complaint;
		struct planned_record records[5];
	} cases[] = {
		{"\"x\" is repeated", {WHOLE(0, "x", 1), WHOLE(1, "x", 2)}},
		{"\"x\" is repeated",
		 {WHOLE(0, "x", 1), FIRST(0, "x", 2, 1, 1), LATER(1, 1, 1, 1)}},
		{"byte 43 has a name that", {WHOLE(0, "x", 1), WHOLE(0, "\033[2J", 1)}},
		{"has a name that", {WHOLE(0, "\xff", 1)}},
		{"impossible", {{0, "y", {.version = 0}}}},
		{"impossible", {{0, "y", {.version = UINT64_MAX}}}},
		{"impossible", {{0, "y", {.version = 1, .offset = 1}}}},
		{"impossible", {FIRST(0, "y", 1, 0, 2)}},
		{"impossible", {FIRST(0, "y", 2, 0, 1)}},
		{"impossible", {FIRST(0, "y", 2, 1, 2)}},
		{"impossible", {FIRST(0, "y", UINT64_MAX, 1, 1)}},
		{"impossible", {LATER(0, 0, 1, 1)}},
		{"impossible", {LATER(0, 1, 0, 1)}},
		{"end is missing", {WHOLE(0, "x", 1), FIRST(0, "y", GiB, 1, 1)}},
		{"doesn't go on", {WHOLE(0, "x", 1), LATER(1, 1, 1, 1)}},
		{"doesn't go on", {FIRST(0, "y", 3, 1, 1), LATER(1, 1, 2, 1)}},
		{"doesn't go on", {FIRST(0, "y", 3, 1, 2), LATER(1, 1, 1, 2)}},
		{"doesn't go on", {FIRST(0, "y", 3, 1, 1), LATER(1, 1, 1, 3)}},
		{"doesn't go on", {FIRST(0, "y", 3, 1, 1), FIRST(1, "z", 3, 1, 2)}},
	};
	kvl_node *node;

	(void)state;
	assert_ok(kvl_open(&node, (const char *[]){"lanes=2", "spin_us=0", NULL}));
	assert_ok(kvl_put(node, "x", &(struct kvl_part){"live", 4}, 1, NULL));
	save_records(sound, 0);
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		save_records(cases[i].records, 0);
		assert_restore_refused(node, cases[i].complaint);
	}
	for (size_t cut = 1; cut < sizeof(struct object_record) + 8; cut += 5) {
		save_records((struct planned_record[]){WHOLE(0, "name", 4), {0}}, cut);
		assert_restore_refused(node, "cut short");
	}
	save_records(sound, 0);
	assert_ok(kvl_restore(node, "run", NULL, NULL));
	assert_object(node, "x", "abcd");
	assert_object(node, "split", text);
	assert_object(node, "empty", "");
	assert_ok(kvl_close(node));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		scratch_test(any_flipped_byte_or_other_length),
		scratch_test(bad_records_are_found_before_anything_is_replaced),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
