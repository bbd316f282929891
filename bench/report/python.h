/* Runs the package kvlane_report, which reads, compares and draws the JSON. */
#pragma once

#include "support/words.h"

struct python {
	char program[PATH_MAX];
	char folder[PATH_MAX]; /* that has the package, unless pip installed it */
};

/*
 * Takes the first python3 that will do: the one beside this executable, as in a virtual
 * environment, or one of those in PATH. To draw, it must have matplotlib and Jinja2.
 */
int python_find(struct python *python, bool to_draw);

/* `input` becomes its stdin. Returns its exit status, or a negative errno. */
int python_run(const struct python *python, const struct words *arguments, int input);
