/* A list of strings that grows, and ends in NULL as exec wants. */
#pragma once

#include "base.h"

/* Starts as {0}. A failed allocation is remembered, so that one check serves many additions. */
struct words {
	char **items;
	size_t count, capacity;
	bool incomplete;
};

void words_add(struct words *words, const char *format, ...) PRINTF_LIKE(2, 3);
/* The list ends in NULL, or is NULL. */
void words_add_list(struct words *words, const char *const *list);
#define words_add_all(words, ...) words_add_list(words, (const char *const[]){__VA_ARGS__, NULL})

/* 0, or -ENOMEM if any addition failed. */
int words_check(const struct words *words);
void words_free(struct words *words);

/* Whether one of them is about that variable. Each may be NAME or NAME=VALUE, and so may `name`. */
bool words_name_variable(const struct words *words, const char *name);
