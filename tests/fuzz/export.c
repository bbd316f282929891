/*
 * An input is a byte of flags, an exported file's header, a zero, and the file's arrays. Unless the
 * flags are odd, the header's length is put before it. The file is written into the working folder.
 */
#include <fcntl.h>
#include <unistd.h>

#include "checkpoint/exported.h"
#include "fuzz.h"

#define PATH "exported"

enum { RAW = 1, NAMED = 2 }; /* '@' has neither, and 'B' the second */

static void write_export(struct bytes header, struct bytes arrays, bool raw)
{
	const uint64_t length = header.size;
	int fd = open(PATH, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

	require(raw || write(fd, &length, sizeof(length)) == sizeof(length));
	require(write(fd, header.data, header.size) == (ssize_t)header.size);
	require(write(fd, arrays.data, arrays.size) == (ssize_t)arrays.size);
	require(!ftruncate(fd, lseek(fd, 0, SEEK_CUR)) && !close(fd));
}

/* Every id of the list is found, and a stored one with the row at its place. */
static void check_list(const struct exported_table *table, const struct id_list *list)
{
	size_t row_bytes = spec_bytes(&table->spec);
	char *row = allocate(row_bytes), *wanted = allocate(row_bytes);

	for (uint64_t place = 0, id; place < list->count; place++) {
		uint8_t fate = ROW_UNMENTIONED;

		require(!fails(kvi_input_read(&table->input, list->offset + place * sizeof(id),
					      sizeof(id), &id)));
		require(!fails(kvi_exported_read(table, &id, 1, row, &fate)));
		require(fate != ROW_UNMENTIONED);
		if (list != &table->ids)
			continue;
		require(!fails(kvi_input_read(&table->input, table->rows_offset + place * row_bytes,
					      row_bytes, wanted)));
		require(fate == ROW_STORED && !memcmp(row, wanted, row_bytes));
	}
	free(row);
	free(wanted);
}

void fuzz_one(struct bytes input)
{
	uint8_t flags = take_byte(&input);
	struct bytes header = flags & RAW ? take_bytes(&input, 0) : take_until(&input, '\0');
	struct exported_table table;

	write_export(header, input, flags & RAW);
	if (fails(kvi_exported_open(&table, PATH, flags & NAMED ? "t" : NULL))) {
		require(strstr(kvl_error(), PATH));
	} else {
		require(kvi_text_is_name(table.spec.name, sizeof(table.spec.name)));
		require(table.spec.count && spec_bytes(&table.spec) <= MAX_ROW_BYTES);
		require(table.spec.init_range >= 0 && table.since <= table.step);
		check_list(&table, &table.ids);
		check_list(&table, &table.deleted);
	}
	kvi_exported_close(&table);
}

/* Seeds are written with ' for ", and | for a zero. */
#define OPENING(notes)                                                                             \
	"{'__metadata__':{'kvlane-export':'1','t:step':'3','t:seed':'7','t:init_range':'0."        \
	"5'" notes "}"
#define ARRAY(name, dtype, shape, offsets)                                                         \
	",'" name "':{'dtype':'" dtype "','shape':[" shape "],'data_offsets':[" offsets "]}"
#define TABLE ARRAY("t:ids", "U64", "2", "0,16") ARRAY("t", "F16", "2,1,2", "16,24")
#define DATA "}  |1111111122222222aaaabbbb"

void fuzz_write_seeds(void)
{
	char seeds[][KiB] = {
		"@" OPENING("") TABLE DATA,
		"B" OPENING(",'u:seed':'0'") TABLE ARRAY("w", "I8", "", "24,25") DATA "w",
		"@" OPENING(",'t:table_step':'9','t:since':'4','t:digest':'1'")
			TABLE ARRAY("t:deleted", "U64", "1", "24,32") DATA "33333333",
	};

	for (size_t i = 0; i < ARRAY_SIZE(seeds); i++) {
		size_t size = strlen(seeds[i]);

		for (char *at = seeds[i]; (at = strpbrk(at, "'|")); at++)
			*at = *at == '|' ? '\0' : '"';
		add_seed(seeds[i], size);
	}
}
