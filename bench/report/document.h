/*
 * The report's JSON, which is all that passes from measuring to drawing. docs/performance.md
 * describes it. What has passed these checks can be drawn with no further ones.
 */
#pragma once

#include "support/json.h"

enum { MAX_RUNS = 16 };

/* An empty run that begins now; NULL if there is no memory. */
json_t *run_new(void);
/* Takes the row. `part` names one of the run's lists. Refuses a row that a reader would. */
int run_add(json_t *run, const char *part, json_t *row);
/* Adds to "omissions" or "failures". */
void run_remark(json_t *run, const char *part, const char *what, const char *format, ...)
	PRINTF_LIKE(4, 5);

/* Appends a file's runs to the array. */
int runs_load(json_t *runs, const char *path);
/* The whole document, as jansson's dump functions take it. */
json_t *document_of(json_t *runs);

/* The failures, and the rows whose data was wrong. */
size_t runs_count_faults(const json_t *runs);
