/*
 * A series is one run's rows for one link, in order along the x axis. It is a JSON object with
 * "link", "run", "name", "path", "look" (which colour and shape), "emulated" and "rows".
 */
#pragma once

#include "stats.h"
#include "support/json.h"

/* Which rows of the runs to take. */
struct selection {
	const char *part;
	const char *x;      /* the field that varies */
	const char *op;     /* NULL: any */
	const json_t *like; /* a row with the same size and keys; NULL: any */
};

/* A new array, which is empty if no row fits. */
json_t *series_select(json_t *runs, const struct selection *selection);

struct phrase show_x(const char *x, double value);

/* p50, p99 and bandwidth of each series, side by side. */
void draw_series_table(FILE *out, const json_t *all, const char *x);
