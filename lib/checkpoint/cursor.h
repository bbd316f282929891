/*
 * JSON a piece at a time. As one tree, the manifest of a large job would take many times its size
 * in memory, so the outer object and its lists are walked here and only their items become trees.
 */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "base/error.h"

/* Says what is wrong with some text; kvi_blame then says whose text it is. */
#define kvi_malformed(...) kvi_fail(-EBADMSG, __VA_ARGS__)

/* Puts the source's name before the message of a failure, and passes any status on. */
int kvi_blame(int status, const char *source);

struct cursor {
	const char *at, *end;
};

/* Steps over the mark if it comes next. */
bool kvi_cursor_accept(struct cursor *cursor, char mark);
int kvi_cursor_expect(struct cursor *cursor, char mark);
/* The caller releases the value, which is NULL on failure. */
int kvi_cursor_value(struct cursor *cursor, json_t **value);
/* Steps over `before`, which is '{' or ',', then the member's name and its colon. */
int kvi_cursor_enter(struct cursor *cursor, char before, const char *name);
/* The same, and its value. */
int kvi_cursor_member(struct cursor *cursor, char before, const char *name, json_t **value);
/* Visits each item of a list. */
int kvi_cursor_list(struct cursor *cursor, int (*visit)(void *context, json_t *item),
		    void *context);
/* Steps over the last '}', after which there may be only white space. */
int kvi_cursor_finish(struct cursor *cursor);

/* json_unpack that also refuses members which the format doesn't name. */
int kvi_json_unpack(json_t *value, const char *format, ...);
/* Adds the members of `more`, which it releases. NULL, with both released, if memory ran out. */
json_t *kvi_json_extend(json_t *object, json_t *more);
bool kvi_json_is_text(const json_t *value, const char *text);
/* Digits only, with no leading zero. */
bool kvi_decimal_parse(const char *text, uint64_t *number);

/* Text that grows in memory. After a failure it does nothing, until kvi_document_close tells. */
struct document {
	FILE *stream;
	bool failed;
	char *text;
	size_t bytes;
};

void kvi_document_open(struct document *document);
void kvi_document_print(struct document *document, const char *format, ...) PRINTF_LIKE(2, 3);
/* Releases the value. NULL, which is what a failed json_pack gives, counts as a failure. */
void kvi_document_add(struct document *document, json_t *value);
/* The caller frees the text, which is NULL on failure. */
int kvi_document_close(struct document *document, const char *what);
