#include "checkpoint/objects.h"

#include <unistd.h>

#include "base/array.h"
#include "checkpoint/generation.h"
#include "checkpoint/manifest.h"
#include "wire/object.h"

/* ---- Writing -------------------------------------------------------------------------------- */

void kvi_objects_output_open(struct objects_output *objects, const struct draft *draft,
			     unsigned server)
{
	objects->draft = *draft;
	objects->file = kvi_server_file(server, FILE_OBJECTS);
}

int kvi_objects_output_add(struct objects_output *objects, struct object_record record,
			   const char *name, const void *data)
{
	struct output *output = &objects->output;

	if (!objects->file.bytes) {
		struct marker marker;
		int fd = kvi_draft_open(&objects->draft, &marker);

		if (fd < 0)
			return fd;
		kvi_output_open(output, fd, objects->draft.path, objects->file.name, OUTPUT_HASHED);
		close(fd);
	}
	record.name_bytes = (uint8_t)strlen(name);
	kvi_output_write(output, &record, sizeof(record));
	kvi_output_write(output, name, record.name_bytes);
	kvi_output_write(output, data, record.bytes);
	objects->file.bytes += sizeof(record) + record.name_bytes + record.bytes;
	return kvi_failure_raise(&output->failure);
}

int kvi_objects_output_close(struct objects_output *objects, int status)
{
	if (!objects->file.bytes)
		return status;
	kvi_failure_set(&objects->output.failure, status, "%s", kvl_error());
	return kvi_output_close(&objects->output, &objects->file.checksum);
}

/* ---- Reading -------------------------------------------------------------------------------- */

/* A record that has been read. */
struct piece {
	struct object_record record;
	struct object_extent extent;
	char name[KVL_OBJECT_NAME_MAX + 1];
};

struct walker {
	struct reader *reader;
	object_visitor *visit;
	void *context;
	struct piece *pieces; /* of objects that have several, which are visited last */
	size_t count, capacity;
};

static bool makes_sense(const struct object_record *record)
{
	if (!record->name_bytes)
		return !record->version && !record->object_bytes && record->id && record->offset &&
		       record->bytes;
	return record->version && record->version <= INT64_MAX && !record->offset &&
	       record->object_bytes <= MAX_VALUE_BYTES && record->bytes <= record->object_bytes &&
	       !record->id == (record->bytes == record->object_bytes) &&
	       (record->bytes || !record->id);
}

static int fail_record(struct reader *reader, size_t file, uint64_t position, const char *fault)
{
	kvi_error_set("its record at byte %" PRIu64 " %s", position, fault);
	return kvi_reader_blame(reader, file);
}

static int read_piece(struct reader *reader, size_t file, uint64_t position, struct piece *piece)
{
	const struct object_record *record = &piece->record;
	uint64_t end = reader->checkpoint->files[file].bytes, at = position + sizeof(*record);
	char name[KVL_OBJECT_NAME_MAX];

	if (at > end)
		return fail_record(reader, file, position, "is cut short");

	int status = kvi_reader_read_ahead(reader, file, position, sizeof(*record), &piece->record);

	if (status)
		return status;
	if (!makes_sense(record))
		return fail_record(reader, file, position, "has impossible fields");
	if (!range_fits(at + record->name_bytes, record->bytes, end))
		return fail_record(reader, file, position, "is cut short");
	status = kvi_reader_read_ahead(reader, file, at, record->name_bytes, name);
	if (status)
		return status;
	if (!kvi_object_name_read(piece->name, name, record->name_bytes) && record->name_bytes)
		return fail_record(reader, file, position, "has a name that isn't printable UTF-8");
	piece->extent = (struct object_extent){record->offset, record->bytes, file,
					       at + record->name_bytes};
	return 0;
}

static int visit_object(const struct walker *walker, const struct piece *first,
			const struct object_extent *extents, size_t count)
{
	return walker->visit(walker->context,
			     &(struct saved_object){first->name, first->record.version,
						    first->record.object_bytes, extents, count});
}

static int walk_file(struct walker *walker, size_t file)
{
	struct piece piece = {0};

	for (uint64_t at = 0; at < walker->reader->checkpoint->files[file].bytes;
	     at = piece.extent.position + piece.extent.bytes) {
		int status = read_piece(walker->reader, file, at, &piece);

		if (!status && !piece.record.id)
			status = visit_object(walker, &piece, &piece.extent, 1);
		if (status)
			return status;
		if (!piece.record.id)
			continue;
		if (!array_reserve(walker->pieces, walker->capacity, walker->count + 1))
			return kvi_fail_memory("a checkpoint's objects");
		walker->pieces[walker->count++] = piece;
	}
	return 0;
}

static int compare_pieces(const void *left, const void *right)
{
	const struct object_record *a = &((const struct piece *)left)->record;
	const struct object_record *b = &((const struct piece *)right)->record;

	if (a->id != b->id)
		return a->id > b->id ? 1 : -1;
	return (a->offset > b->offset) - (a->offset < b->offset);
}

static int fail_piece(const struct walker *walker, const struct piece *piece, const char *fault)
{
	return fail_record(
		walker->reader, piece->extent.file,
		piece->extent.position - piece->record.name_bytes - sizeof(piece->record), fault);
}

/* Visits the object whose pieces are the next, and steps over them. */
static int join_pieces(const struct walker *walker, size_t *next, struct object_extent *extents)
{
	const struct piece *first = &walker->pieces[*next];
	uint64_t covered = 0;
	size_t count = 0;

	for (; *next < walker->count && first[count].record.id == first->record.id; ++*next) {
		const struct piece *piece = &first[count];

		if (piece->extent.offset != covered ||
		    !range_fits(covered, piece->extent.bytes, first->record.object_bytes))
			return fail_piece(walker, piece, "doesn't go on from another");
		covered += piece->extent.bytes;
		extents[count++] = piece->extent;
	}
	if (covered < first->record.object_bytes)
		return fail_piece(walker, first, "begins an object whose end is missing");
	return visit_object(walker, first, extents, count);
}

static int walk_pieces(const struct walker *walker)
{
	struct object_extent *extents = calloc(walker->count, sizeof(*extents));
	int status = extents ? 0 : kvi_fail_memory("a checkpoint's objects");

	qsort(walker->pieces, walker->count, sizeof(*walker->pieces), compare_pieces);
	for (size_t next = 0; next < walker->count && !status;)
		status = join_pieces(walker, &next, extents);
	free(extents);
	return status;
}

int kvi_saved_objects_walk(struct reader *reader, object_visitor *visit, void *context)
{
	struct walker walker = {.reader = reader, .visit = visit, .context = context};
	int status = 0;

	for (size_t file = 0; file < reader->checkpoint->file_count && !status; file++)
		if (reader->checkpoint->files[file].kind == FILE_OBJECTS)
			status = walk_file(&walker, file);
	if (!status && walker.count)
		status = walk_pieces(&walker);
	free(walker.pieces);
	return status;
}

int kvi_saved_object_fail_repeated(struct reader *reader, const struct saved_object *object)
{
	kvi_error_set("object \"%s\" is repeated", object->name);
	return kvi_reader_blame(reader, object->extents->file);
}

int kvi_saved_object_read(struct reader *reader, const struct saved_object *object,
			  struct span range, void *to)
{
	int status = 0;

	for (size_t i = 0; i < object->extent_count && !status; i++) {
		const struct object_extent *extent = &object->extents[i];
		uint64_t start = max_u64(range.offset, extent->offset);
		uint64_t end = min_u64(range.offset + range.bytes, extent->offset + extent->bytes);

		if (start < end)
			status = kvi_reader_read_ahead(
				reader, extent->file, extent->position + (start - extent->offset),
				end - start, (char *)to + (start - range.offset));
	}
	return status;
}
