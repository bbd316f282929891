/* What the store's tests share, beyond the conformance tests' support. */
#pragma once

#include "../conformance/support.h"
#include "../sum/optimizers.h"
#include "folder.h"

/* For what no link has a part in, since a job is slow to start in the RDMA guest. */
enum { ON_HOST = ON_SHM | ON_TCP };

#define EVERY_ROLE (KVL_WORKERS | KVL_SERVERS | KVL_SCHEDULER)
#define STRIPED_FLOATS (STRIPED_BYTES / sizeof(float))

/* These sanitizers keep much memory of their own, so a process's size says nothing under them. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define MEMORY_IS_MEASURABLE false
#else
#define MEMORY_IS_MEASURABLE true
#endif

/* ---- jobs.c --------------------------------------------------------------------------------- */

/* `server` is the plan of every server, apart from its role, rank and end. */
struct job *start_with_servers(const struct job_plan *plan, const struct process_plan *server);
/* The servers register the updater DRIFT. */
struct job *run_with_drift(const struct job_plan *plan);
/* The servers and the scheduler run the job's body too. */
struct job *run_on_every_node(const struct job_plan *plan);

/* KVL_WORKERS for KVL_ROLE_WORKER, and so on. */
uint32_t role_set(uint32_t role);
bool is_node(const struct process *self, enum kvl_role role, int rank);

/* Memory from kvl_alloc, left for kvl_close to free. */
float *alloc_floats(kvl_node *node, size_t count, float value);
#define CHECK_FLOATS(array, count, value) check_floats(__FILE__, __LINE__, array, count, value)
void check_floats(const char *file, int line, const float *array, size_t count, float value);

/* ---- mirror.c ------------------------------------------------------------------------------- */

/*
 * A floating-point key, and what it should hold, in double. Every worker makes every call, with the
 * same arguments. A unit is an element of a tensor, or a row of a table.
 */
struct mirror {
	kvl_node *node;
	kvl_key *key;
	struct kvl_key_spec spec;
	char name[64];
	size_t units, width;
	size_t stride; /* of a large tensor, only every so many elements are followed */
	bool offline;  /* changes go to the mirror alone, to retrace what an earlier job did */

	struct updater updater;
	uint64_t step;
	struct parameter *cells;
};

/* A table's ids are row_id(0) to row_id(rows - 1). `rows` is 0 for a tensor. */
struct mirror mirror_open(kvl_node *node, const struct kvl_key_spec *spec, size_t rows);
void mirror_close(struct mirror *mirror);
/* A mirror of the same key that later changes leave alone; free its cells. */
struct mirror mirror_copy(const struct mirror *mirror);

/* The numbers follow from the seed, and so does the worker, if the op takes only one. */
struct change {
	uint64_t seed;
	size_t first, units; /* a tensor's range, or the length of a list; all by default */
	uint64_t absent;     /* ranks, a bit each, that give a sync round no value */
	enum memory memory;
};
#define CHANGE(...) (&(const struct change){__VA_ARGS__})

void mirror_set_updater(struct mirror *mirror, const struct kvl_updater *given);
void mirror_set(struct mirror *mirror, const struct change *change);
/* A checked pushpull. */
void mirror_push(struct mirror *mirror, const struct change *change);
/* A checked pull of every unit. */
void mirror_check(const struct mirror *mirror);

/* Distinct ids: the extremes first, and then small ones, multiples of 2^32 and large ones. */
uint64_t row_id(size_t index);

/* ---- forms.c -------------------------------------------------------------------------------- */

/* Each built-in updater in each of its forms, and last DRIFT. The seed varies the settings. */
enum { UPDATER_FORMS = FORM_COUNT + 1, TABLE_UPDATER_FORMS = UPDATER_FORMS + ROWWISE_FORMS };
struct kvl_updater updater_form(unsigned form, uint64_t seed);
struct updater with_defaults(const struct kvl_updater *given);

/* A custom updater whose result depends on two states, the step and the position. */
#define DRIFT "drift"
void register_drift(struct process *self);
void drift_one(double rate, uint64_t step, uint64_t position, double sum, struct parameter *p);

double load_float(uint32_t dtype, const void *array, size_t index);

/* ---- replies.c ------------------------------------------------------------------------------ */

#define TO_SERVER(...) KVL_ENVELOPE(.roles = KVL_SERVERS, __VA_ARGS__)

/* Sets a handler that leaves each request in `held`, by its tag, and posts "held". */
void hold_for_ever(struct process *self);
enum { HELD = 5 };
extern struct kvl_message *_Atomic held[HELD];
