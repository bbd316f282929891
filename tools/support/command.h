/* How a command begins and ends: its flags, its help, and its last words. */
#pragma once

#include "base.h"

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
	uint64_t *nanoseconds; /* typed in seconds */
	struct host_port *address;
	int *choice; /* an index into choices, which ends in NULL */
	const char *const *choices;
	const char **text; /* not empty */
	/* For each time that the flag is given. `name` is the flag as it was typed. */
	int (*take)(void *context, const char *name, const char *value);
	void *context;
};

/* Beside its own flags, a command has -h, --help, and one for each of the library's options. */
struct command {
	const char *name; /* "kvlane run" */
	const char *usage;
	const struct flag *flags;
	/* Lists that end in NULL, if given: the options that aren't flags, or the only ones that
	 * are. */
	const char *const *without_options, *const *only_options;
	const char **operands; /* receives the words that aren't flags, up to operand_count */
	size_t operand_count;
	bool runs_program; /* the first such word ends the flags */
	bool for_store;    /* its options are a store's, in KVL_STORE_NAME */
};

/*
 * Reads the command line, and returns the index of the program to run, or argc. After --help or a
 * mistake it exits. A library option is checked and put in this process's environment, where both
 * kvl_open and children find it.
 */
int command_parse(const struct command *command, int argc, char **argv);

/* Prints kvl_error() and where to find help. Returns EXIT_USAGE. */
int usage_error(const char *command);

/* Prints kvl_error(). Returns EXIT_FAILURE. */
int runtime_error(const char *command);

/* Closes the node, and prints the first failure: that of `status`, or that of closing. */
int close_and_report(kvl_node *node, int status, const char *command);
