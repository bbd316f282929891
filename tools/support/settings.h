/* The environment variables that describe a job, and the options that they give. */
#pragma once

#include "base.h"

/* "peer_timeout" gives "KVLANE_PEER_TIMEOUT". */
struct phrase option_variable(const char *option);
/* And "KVL_STORE_PEER_TIMEOUT". */
struct phrase store_variable(const char *option);
/* NULL if it is unset or empty. */
const char *variable_value(const char *name);
/* "NAME=VALUE" gives "NAME". */
struct phrase variable_name(const char *variable);

/* The patterns are those of fnmatch, and end in NULL. */
bool variable_matches(const char *variable, const char *const *patterns);
void unset_variables(const char *const *patterns);

/* The options as kvl_open will read them, with any warnings left to it. */
int load_options(struct options *options);

/* Unsets the variables of a job that no option can outrank, and keeps those that tune it. */
void forget_job(void);
/* Does that, and reads the options that remain. */
int load_settings(struct options *options);

void make_token(char token[TOKEN_MAX]);
int find_token_file(const struct options *options, char path[PATH_BYTES]);
