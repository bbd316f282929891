/* Command lines: a command's own flags, and one more for each of the library's options. */
#pragma once

#include "base/util.h"

enum { EXIT_USAGE = 2 };

struct subcommand {
	const char *name; /* NULL ends a list */
	int (*run)(int argc, char **argv);
};

/* A whole main: runs the subcommand that argv[1] names, or answers --help or --version. */
int run_subcommand(const char *program, const char *usage, const struct subcommand *subcommands,
		   int argc, char **argv);

/* Exactly one of the destinations is set, and says how the value is read. */
struct flag {
	const char *name; /* without the dashes; NULL ends a list */
	char letter;      /* or 0 */
	bool *given;      /* takes no value */
	int *number;      /* from low to high */
	int low, high;
	uint64_t *bytes;
	int *choice; /* an index into choices, which ends in NULL */
	const char *const *choices;
	const char **text; /* not empty */
	/* For each time that the flag is given. `name` is the flag as it was typed. */
	int (*take)(void *context, const char *name, const char *value);
	void *context;
};

/*
 * Reads flags from argv[1] up to the first other word or "--", and returns the index of what
 * follows, or -EINVAL. A library option is checked and put in this process's environment, where
 * both kvl_open and children find it. `excluded` is NULL, or a list of options that aren't flags.
 */
int flags_parse(int argc, char **argv, const struct flag *flags, const char *const *excluded);

/* For a command that takes nothing but flags. Returns 0 or -EINVAL. */
int flags_parse_all(int argc, char **argv, const struct flag *flags, const char *const *excluded);

/* A flag's `take`, whose context is a uint64_t of nanoseconds. */
int flags_take_seconds(void *time, const char *flag, const char *text);

/* Prints the usage, then the library's options as flags. Returns the exit status. */
int flags_help(const char *usage, const char *const *excluded);

/* Prints kvl_error() and where to find help. Returns EXIT_USAGE. */
int usage_error(const char *command);

/* Prints kvl_error(). Returns EXIT_FAILURE. */
int runtime_error(const char *command);

struct spelling {
	char text[64];
};

/* "peer_timeout" gives "KVLANE_PEER_TIMEOUT". */
struct spelling option_variable(const char *option);

/* The list is NULL, or ends in NULL. */
bool is_listed(const char *const *list, const char *word);
