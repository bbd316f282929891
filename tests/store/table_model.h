/*
 * A table as docs/tables.md defines it, in a plain array and to the bit. It shares no code with the
 * store. Rows are known by their numbers, from 0 to `size` - 1.
 */
#pragma once

#include "store.h"

enum { MODEL_MAX_WIDTH = 5 };

struct model_row {
	bool exists;
	uint32_t pushes;  /* that named it, while it is a candidate */
	uint64_t written; /* the step of its last write, or of its last push as a candidate */
	uint64_t removed; /* the step at which it last ceased to exist */
	bool lasted;      /* cleared whenever it ceases to exist */
	float value[MODEL_MAX_WIDTH], state[2][MODEL_MAX_WIDTH];
};

enum model_updater { MODEL_ADD, MODEL_ASSIGN, MODEL_MOMENTUM, MODEL_CUSTOM, MODEL_UPDATERS };

struct table_model {
	struct kvl_key_spec spec; /* f32, or bf16 with a master copy */
	size_t size;
	struct model_row *rows;
	enum model_updater updater;
	uint64_t step, updater_step;
	uint64_t cleared; /* a reader from before this step may have to start afresh */
};

struct model_list {
	size_t count;
	size_t *numbers;
	float *values; /* a row for each, in numbers that the table's type can hold */
};

void table_model_open(struct table_model *model, const struct kvl_key_spec *spec, size_t size);
/* `to` is open, or zeros. */
void table_model_copy(struct table_model *to, const struct table_model *from);
uint64_t table_model_id(const struct table_model *model, size_t number);
/* Fails the test if no row has that id. */
size_t table_model_number(const struct table_model *model, uint64_t id);
/* To the table's type. */
float table_model_round(const struct table_model *model, float value);
size_t table_model_count(const struct table_model *model);

/* One step, by the contributors' lists in rank order. */
void table_model_push(struct table_model *model, const struct model_list *lists, size_t count);
/* Plane 0 is the value, and the next are the updater's states. */
void table_model_set(struct table_model *model, const struct model_list *list, size_t plane);
size_t table_model_states(const struct table_model *model);
void table_model_delete(struct table_model *model, const struct model_list *list);
void table_model_clear(struct table_model *model);
/* Gives the settings for the real table. */
struct kvl_updater table_model_set_updater(struct table_model *model, enum model_updater updater);
/* For every server. */
void table_model_register(struct process *self);
