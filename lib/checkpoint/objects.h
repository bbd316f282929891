/*
 * A server's file of objects, which is a series of records. An object's first record has its name,
 * and usually all of its bytes. Those of its other stripes may lie in any server's file.
 */
#pragma once

#include "checkpoint/read.h"

/* Followed by the name, and then by the data. */
struct __attribute__((packed)) object_record {
	uint64_t version, object_bytes; /* 0 unless it is the first */
	uint64_t id;                    /* joins an object's records; 0 if it has only one */
	uint64_t offset, bytes;         /* of the data, in the object */
	uint8_t name_bytes;
};

/* The file is made for its first record, so a server with no objects has none. */
struct objects_output {
	struct output output;
	struct draft draft;
	struct saved_file file; /* whose `bytes` are 0 until then */
};

void kvi_objects_output_open(struct objects_output *objects, const struct draft *draft,
			     unsigned server);
/* Takes `name_bytes` from the name, which is "" except in a first record. */
int kvi_objects_output_add(struct objects_output *objects, struct object_record record,
			   const char *name, const void *data);
/* 0 if `file` is durable. A status that isn't 0 gives the file up, and is returned. */
int kvi_objects_output_close(struct objects_output *objects, int status);

/* Some bytes of an object, and where they lie. */
struct object_extent {
	uint64_t offset, bytes;
	size_t file;
	uint64_t position;
};

struct saved_object {
	const char *name;
	uint64_t version, bytes;
	const struct object_extent *extents; /* in order; they cover it exactly */
	size_t extent_count;
};

typedef int object_visitor(void *context, const struct saved_object *object);

/*
 * Visits every object, always in the same order, until a visit fails. -EBADMSG if the records make
 * no sense. Whether a name comes twice is for the caller to see.
 */
int kvi_saved_objects_walk(struct reader *reader, object_visitor *visit, void *context);
int kvi_saved_object_fail_repeated(struct reader *reader, const struct saved_object *object);
/* The range must lie in the object. */
int kvi_saved_object_read(struct reader *reader, const struct saved_object *object,
			  struct span range, void *to);
