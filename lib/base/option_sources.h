/*
 * Where settings come from. option_sources.c finds an option's value. The others read what another
 * system says about the job, and fill in what no option has:
 *
 *   option_dmlc.c        ps-lite's variables
 *   option_tensorflow.c  TF_CONFIG, and the options that say the same
 *   option_launchers.c   the variables of torchrun, mpirun and srun
 */
#pragma once

#include <limits.h>

#include "base/error.h"
#include "base/option_table.h"
#include "base/text.h"

#define OPTION_PREFIX "KVLANE_"

struct setting {
	const char *value; /* NULL if no source has one */
	char source[64];   /* as messages call it: "option rank", "KVLANE_RANK" */
};

void kvi_options_default(struct options *options);
int kvi_option_check_names(const char *const *given);
/* token and token_file are two ways to say one thing, so a variable doesn't outrank an option. */
void kvi_options_prefer_given_token(struct options *options, const char *const *given);

struct setting kvi_setting_given(const struct option_row *row, const char *const *given);
struct setting kvi_setting_of_variable(const struct option_row *row, const char *prefix);
/* The first of `given`, KVLANE_NAME and ps-lite's variable that has it. */
struct setting kvi_setting_find(const struct option_row *row, const char *const *given);
struct setting kvi_setting_of(const char *name, const char *const *given);

/* NULL if it is unset or blank. */
const char *kvi_variable(const char *name);
bool kvi_variable_is(const char *name, const char *word);
/* These leave `value` as it is if the variable is unset. */
int kvi_variable_number(const char *name, long low, long high, int *value);
int kvi_variable_switch(const char *name, int *value);

int kvi_dmlc_load(struct options *options, const char *const *given);
/* One of ps-lite's variables that make this process part of a job, or NULL. */
const char *kvi_dmlc_job_variable(void);

/* These two set options->origin if they have described the job. */
int kvi_tensorflow_load(struct options *options, const char *const *given, bool read_tf_config);
int kvi_launcher_load(struct options *options);

static inline bool has_meeting_place(const struct options *options)
{
	return options->scheduler.host[0] || options->rendezvous[0];
}
