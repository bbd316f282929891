/* What the fuzzing targets share. Each defines fuzz_one and fuzz_write_seeds. */
#pragma once

#include "base/error.h"

struct bytes {
	const char *data;
	size_t size;
};

void fuzz_one(struct bytes input);
/* Calls add_seed for each input that fuzzing starts from. */
void fuzz_write_seeds(void);

void add_seed(const void *data, size_t size);
void add_text_seeds(const char *const *texts, size_t count);

/* A property that doesn't hold is a finding. */
#define require(condition) ((condition) ? (void)0 : report_finding(#condition, __FILE__, __LINE__))
_Noreturn void report_finding(const char *condition, const char *file, int line);

/* Whether the call failed. If so, it must have left a message of its own. */
#define fails(call) (kvi_error_set("%s", ""), is_explained_failure(call))
bool is_explained_failure(int status);

/* Whether it ends within its field, and is empty or printable UTF-8. */
bool is_clean_text(const char *text, size_t size);

/* These take from the front of the input, and make do with what is left. */
uint8_t take_byte(struct bytes *input);
struct bytes take_bytes(struct bytes *input, size_t size);
/* Drops the mark itself. */
struct bytes take_until(struct bytes *input, char mark);
/* Zeros make up for what is missing. */
void take_into(struct bytes *input, void *to, size_t size);

/* Zeroed, and never NULL. */
void *allocate(size_t size);
