/*
 * The report's JSON, which is all that passes from measuring to drawing. docs/performance.md
 * describes it. What has passed these checks can be drawn with no further ones.
 */
#pragma once

#include <jansson.h>

#include "base/util.h"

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

/* Never fails on bad UTF-8, and cuts what a reader would find too long. */
json_t *string_of(const char *text);

/* These give "", 0 and false for a field that is absent or null. */
const char *text_at(const json_t *object, const char *name);
double number_at(const json_t *object, const char *name);
bool flag_at(const json_t *object, const char *name);

#define for_each_item(item, array)                                                                 \
	for (size_t item##_index = 0; ((item) = json_array_get(array, item##_index));              \
	     item##_index++)
#define for_each_pair(name, value, object) json_object_foreach(object, name, value)
