/* JSON, as the commands build, read and print it. */
#pragma once

#include <jansson.h>

#include "base.h"

enum { JSON_TEXT_MAX = 1024 };

/* A JSON string, cut to that size, with '?' for bad UTF-8 and for what a terminal would act on. */
json_t *string_of(const char *text);

/* These give "", 0 and false for a field that is absent or of another type. */
const char *text_at(const json_t *object, const char *name);
double number_at(const json_t *object, const char *name);
int integer_at(const json_t *object, const char *name);
bool flag_at(const json_t *object, const char *name);

/* Prints the object on one line, and releases it. It may be the NULL of a json_pack that failed. */
int print_json_line(json_t *object);

/* The item's place is in a variable named after it, such as row_index. */
#define for_each_item(item, array)                                                                 \
	for (size_t item##_index = 0; ((item) = json_array_get(array, item##_index));              \
	     item##_index++)
#define for_each_pair(name, value, object) json_object_foreach(object, name, value)
