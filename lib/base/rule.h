/* An updater with its settings and every default filled in: as lanes hold it, and as it travels. */
#pragma once

#include "base/text.h"

enum { UPDATER_NAME_MAX = 63, MAX_STATES = 2 };

struct rule {
	uint32_t kind;  /* enum kvl_update */
	uint32_t flags; /* KVL_UPDATER_PYTORCH */
	double learning_rate, weight_decay, rescale, clip, momentum, beta1, beta2, epsilon;
	char name[UPDATER_NAME_MAX + 1]; /* of a custom one; all zeros after its end */
};

/* From a caller's struct, of our size. */
int kvi_rule_make(const struct kvl_updater *given, uint32_t dtype, struct rule *rule);
/* -EINVAL, naming the setting. */
int kvi_rule_check(const struct rule *rule, uint32_t dtype);
/* The name points into the rule. */
struct kvl_updater kvi_rule_public(const struct rule *rule);

/* How many numbers a built-in updater keeps for each element. */
unsigned kvi_rule_states(const struct rule *rule);
/* Whether the state of one means the same to the other. */
bool kvi_rule_continues(const struct rule *before, const struct rule *after);

/* "adamw"; NULL past the last kind. */
const char *kvi_update_name(uint32_t kind);
/* "sgd(learning_rate=0.1, momentum=0.9)" */
struct phrase kvi_rule_text(const struct rule *rule);

/* The settings by name, for messages and files. NULL past the last. */
const char *kvi_rule_setting_name(unsigned index);
double *kvi_rule_setting(struct rule *rule, unsigned index);
