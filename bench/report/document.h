/*
 * The report's JSON, which is all that passes from measuring to drawing. docs/performance.md
 * describes it, and python/kvlane_report/schema.py checks it.
 */
#pragma once

#include "support/json.h"

/* An empty run that begins now; NULL if there is no memory. The label may be NULL. */
json_t *run_new(const char *label);
/* Takes the row, which is NULL if it wasn't JSON. `part` names one of the run's lists. */
int run_add(json_t *run, const char *part, json_t *row);
/* Adds to "omissions" or "failures". */
void run_remark(json_t *run, const char *part, const char *what, const char *format, ...)
	PRINTF_LIKE(4, 5);

/* The failures, and the rows whose data was wrong. */
size_t run_count_faults(json_t *run);

/* Writes a document with that run. Returns false, with errno set, if it can't. */
bool run_write(json_t *run, FILE *out);
