/* An updater with its settings and every default filled in: as lanes hold it, and as it travels. */
#pragma once

#include "base/text.h"

enum { UPDATER_NAME_MAX = 63 };
/* States 0 and 1 have a number for each element. After them comes that of one number a row. */
enum { MAX_STATES = 2, ROW_STATE = MAX_STATES };

struct updater {
	uint32_t kind;  /* enum kvl_update */
	uint32_t flags; /* KVL_UPDATER_PYTORCH and the others */
	double learning_rate, weight_decay, rescale, clip, momentum, beta1, beta2, epsilon;
	double initial_accumulator, l1, l2, beta;
	char name[UPDATER_NAME_MAX + 1]; /* of a custom one; all zeros after its end */
};

/* From a caller's struct, of our size. */
int kvi_updater_make(const struct kvl_updater *given, uint32_t dtype, bool table,
		     struct updater *updater);
/* -EINVAL, naming the setting. */
int kvi_updater_check(const struct updater *updater, uint32_t dtype, bool table);
/* The name points into the updater. */
struct kvl_updater kvi_updater_public(const struct updater *updater);

/* How many numbers a built-in updater keeps for each element. */
unsigned kvi_updater_states(const struct updater *updater);
/*
 * A sum of squares is stored as 0 until it begins, so that setting an updater fills nothing. For
 * those who read it, this turns such zeros of a key's state into the initial accumulator.
 */
void kvi_updater_reveal_initial(const struct updater *updater, unsigned state, uint32_t dtype,
				void *numbers, size_t bytes);
/* Whether the state of one means the same to the other. */
bool kvi_updater_continues(const struct updater *before, const struct updater *after);

/* "adamw"; NULL past the last kind. */
const char *kvi_update_name(uint32_t kind);
/* "sgd(learning_rate=0.1, momentum=0.9)" */
struct phrase kvi_updater_text(const struct updater *updater);

/* The settings by name, for messages and files. NULL past the last. */
const char *kvi_updater_setting_name(unsigned index);
double *kvi_updater_setting(struct updater *updater, unsigned index);
