/* The objects of the objects benchmark: their names and bytes, the ops on them, and the checks. */
#pragma once

#include "buffers.h"
#include "rounds.h"

enum { MIN_OBJECT_BYTES = 32 };

/* OBJECTS_NEW is a put under a new name, and the deletion of the oldest object. */
enum objects_op { OBJECTS_GET, OBJECTS_PUT, OBJECTS_NEW, OBJECTS_STAT, OBJECTS_OP_COUNT };

struct objects_spec {
	int objects; /* of each worker */
	uint64_t size;
	enum memory memory;
	int largest_batch; /* at most `objects` */
};

/* What the servers took for all the workers' objects, in bytes. */
struct objects_memory {
	uint64_t counted, resident;
};

struct objects_workload;

/* Every worker makes these calls, in the same order. After an error, abort the node. */

/* Puts the objects. Only worker 0 gets their memory. objects_free follows even an error. */
int objects_fill(struct team *team, const struct objects_spec *spec, struct objects_workload **made,
		 struct objects_memory *memory);
/* A round is one batch. The rest is as for rounds_measure. */
int objects_measure(struct objects_workload *work, enum objects_op op, int batch, uint64_t count,
		    uint64_t budget, struct measurement *result);
/* Gives back the buffers. The objects stay until the job ends. */
int objects_finish(struct objects_workload *work);
void objects_free(struct objects_workload *work);
