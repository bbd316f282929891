/* What the conformance tests share: buffers of each kind, and keys with a model of their value. */
#pragma once

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../sum/reference.h"
#include "harness.h"

/* Beyond every link's inline limit; and enough for a stripe on each of two lanes. */
#define BULK_BYTES (40 * KiB)
#define STRIPED_BYTES (512 * KiB)

/* ---- support.c ------------------------------------------------------------------------------ */

enum memory { ALLOCATED, REGISTERED, PLAIN, MEMORY_KINDS };

/* It starts as a filler, and has guard bytes on both sides, which closing checks. */
struct buffer {
	kvl_node *node;
	enum memory memory;
	void *data;
	size_t bytes;
};

struct buffer buffer_open(kvl_node *node, enum memory memory, size_t bytes);
void buffer_close(struct buffer *buffer);

kvl_key *declare(kvl_node *node, const struct kvl_key_spec *spec);
/* Valid until this thread's next call. */
__attribute__((format(printf, 1, 2))) const char *formatted(const char *format, ...);

/* Memory from kvl_alloc, left for kvl_close to free. */
int32_t *alloc_ints(kvl_node *node, size_t bytes, int32_t value);
void fill_ints(int32_t *array, size_t bytes, int32_t value);
#define CHECK_INTS(array, bytes, value) check_ints(__FILE__, __LINE__, array, bytes, value)
void check_ints(const char *file, int line, const int32_t *array, size_t bytes, int32_t value);
/* An i32 key with these further fields. */
#define INT_KEY(text, bytes, ...)                                                                  \
	KVL_KEY(.name = (text), .count = (bytes) / sizeof(int32_t), .dtype = KVL_I32, __VA_ARGS__)

/* Runs one op through a queue, and gives its event. */
struct kvl_event run_op(kvl_node *node, struct kvl_op op);

/* In a worker: returns once the test has done its part of stop_when_asked. */
void ask_for_stop(struct process *self);
void stop_when_asked(struct process *process);

/* For measuring memory, which huge pages would make grow by 2 MiB at a time. */
struct job *start_job_with_small_pages(const struct job_plan *plan);
long private_kib(const struct process *process);

/* ---- model.c -------------------------------------------------------------------------------- */

struct model {
	kvl_node *node;
	kvl_key *key;
	struct kvl_key_spec spec;
	char name[64];
	size_t bytes;
	char *value; /* what the servers should hold */
};

/* One push by each of a set of ranks. Each one's numbers follow from the seed and its rank. */
struct pushes {
	uint64_t seed;
	uint64_t ranks; /* a bit each */
	size_t offset, bytes;
};

struct model model_open(kvl_node *node, const struct kvl_key_spec *spec);
/* For a job that may fail. */
int model_declare(struct model *model, kvl_node *node, const struct kvl_key_spec *spec);
void model_close(struct model *model);
/* The numbers of one rank: finite, and so unlike each other that a sum's order shows. */
void model_input(const struct model *model, const struct pushes *pushes, int rank, void *input);
void model_apply(struct model *model, const struct pushes *pushes);
#define CHECK_VALUE(model, offset, data, bytes)                                                    \
	check_bytes(__FILE__, __LINE__, (model)->name, data, (model)->value + (offset), bytes)
void check_bytes(const char *file, int line, const char *key, const void *actual,
		 const void *expected, size_t bytes);

/* A checked pushpull: a round of all workers on a sync key, else one by this worker alone. */
struct exchange {
	uint64_t seed;
	size_t offset, bytes; /* the whole value by default */
	enum memory src, dst;
	bool in_place;
};
#define EXCHANGE(...) (&(const struct exchange){__VA_ARGS__})

void model_exchange(struct model *model, const struct exchange *exchange);
/* A checked pull of the whole value. */
void model_pull(const struct model *model, enum memory memory);

/* ---- sequence.c ----------------------------------------------------------------------------- */

struct sequence_plan {
	uint64_t seed;
	int ops;
	/* For a job that may fail. Gets the first failure, while kvl_error() has its text. */
	void (*failed)(struct process *self, int status);
	void (*await_late_writes)(void);
};

/* Random ops, each checked. Every worker calls it with the same plan. Returns the first failure. */
int run_sequence_of_ops(struct process *self, const struct sequence_plan *plan);

/* ---- device.c ------------------------------------------------------------------------------- */

/* Whether the traffic goes through Soft-RoCE, whose counters the tests know. */
bool has_device_counters(void);
/* Summed over the devices' first ports. */
uint64_t device_counter(const char *name);

struct port_limits {
	size_t mtu, max_message;
};

/* Of the first active port. */
struct port_limits device_limits(void);
