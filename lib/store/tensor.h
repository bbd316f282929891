/*
 * One stripe of a key, and what each op does to it. It is a set of planes (the value, a master
 * copy, the updater's states) with the same units: the elements of a span of a value, or the rows
 * that a table has on this lane, in order of arrival.
 */
#pragma once

#include "checkpoint/checkpoint.h"
#include "mem/arena.h"
#include "mem/budget.h"
#include "mem/placement.h"
#include "store/updaters.h"
#include "sum/sum.h"

/* Where a lane's large planes go, and what they all count against. */
struct home {
	hwloc_topology_t topology;
	const struct place *place;
	struct budget *budget;
};

struct tensor {
	struct spec spec;
	struct span span; /* of the whole value; for a table, the stripe's index and their number */
	struct home home;
	char *planes[PLANE_COUNT]; /* NULL where there is none */
	unsigned plane_set;        /* bit i: it has plane i, even if that is still empty */
	uint64_t units, capacity;
	uint64_t charged_units; /* the capacity beyond these is never touched, and so is free */
	uint64_t charged_bytes;

	struct updater updater;
	const struct custom_updater *custom;
	uint64_t step;
	bool written;

	/* A value is in an arena, where links can reach it. */
	struct block block;
	/* Changes before the value does, which lets a worker check a read that it made by itself.
	 */
	volatile uint64_t *version;

	/* A table's. */
	struct row_entry *index;
	uint64_t index_size, index_salt;
};

/* The arena must give zeroed blocks. */
int kvi_tensor_create(struct tensor *tensor, const struct spec *spec, struct span span,
		      struct home home, struct arena *arena);
void kvi_tensor_destroy(struct tensor *tensor, struct arena *arena);

/* `offset` counts from the start of the whole value. */
static inline char *tensor_at(const struct tensor *tensor, uint64_t offset)
{
	return tensor->planes[PLANE_VALUE] + (offset - tensor->span.offset);
}

static inline char *tensor_unit(const struct tensor *tensor, enum plane plane, uint64_t unit)
{
	char *start = tensor->planes[plane];

	return start ? start + unit * plane_unit_bytes(&tensor->spec, plane) : NULL;
}

/* planes.c: zeroed memory that can grow. False, with a message, when there is none left. */
bool kvi_plane_resize(const struct home *home, char **plane, size_t bytes, size_t new_bytes);
/* Makes the charge to the budget that of these planes with so many units. Less never fails. */
bool kvi_tensor_charge(struct tensor *tensor, unsigned plane_set, uint64_t units, const char *what);
bool kvi_tensor_add_plane(struct tensor *tensor, enum plane plane);
void kvi_tensor_drop_plane(struct tensor *tensor, enum plane plane);
bool kvi_tensor_reserve(struct tensor *tensor, uint64_t units);

/* `custom` is the updater's, if it names one. False if there is no memory for its state. */
bool kvi_tensor_set_updater(struct tensor *tensor, const struct updater *updater,
			    const struct custom_updater *custom);

/* How inputs are summed. */
struct reduction {
	uint32_t inputs; /* 0: the value stays as it is */
	uint32_t dtype;
	uint32_t divisor;
};

/* A copy is a sum of one input of bytes, which keeps even a NaN's bits. */
static inline struct reduction copy_reduction(uint32_t inputs)
{
	return (struct reduction){.inputs = inputs, .dtype = KVL_U8};
}

struct reduction kvi_tensor_reduction(const struct tensor *tensor, uint32_t kind,
				      uint32_t contributors);

/* How many bytes of a value can be folded with `room` bytes for the sum between passes. */
size_t kvi_reduction_reach(const struct reduction *reduction, size_t room);

/* A lane's tools for one fold, of at most MAX_ROW_BYTES. */
struct scratch {
	const struct sum_kernels *kernels;
	char *carry; /* SUM_CARRY_FACTOR times that */
	char *sum;   /* twice that */
};

/* One push's use of the updater. */
struct step {
	uint64_t number;
	bool fused;
	struct update update;
};

void kvi_tensor_prepare_step(const struct tensor *tensor, uint64_t number, struct step *step);

/*
 * Makes a push's last pass, which has its inputs, update the value from `unit` on. The caller may
 * add outputs for the result, and runs the pass if it has any. `position` is for a custom updater.
 */
void kvi_tensor_aim(const struct tensor *tensor, const struct scratch *scratch,
		    const struct step *step, uint64_t unit, uint64_t position,
		    struct sum_pass *pass);

/* After units of the value were replaced. */
void kvi_tensor_refresh_master(const struct tensor *tensor, const struct sum_kernels *kernels,
			       uint64_t unit, uint64_t units);
