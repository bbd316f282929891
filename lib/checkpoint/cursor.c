#include "checkpoint/cursor.h"

#include <limits.h>
#include <stdarg.h>

#include "base/text.h"

int kvi_blame(int status, const char *source)
{
	char cause[ERROR_MAX];

	if (!status)
		return 0;
	/* It may quote the damaged text. */
	kvi_text_copy(cause, sizeof(cause), kvl_error());
	kvi_text_sanitize(cause, sizeof(cause));
	return kvi_fail(status, "%s%s: %s", source, status == -EBADMSG ? " is damaged" : "", cause);
}

static void skip_space(struct cursor *cursor)
{
	while (cursor->at < cursor->end && *cursor->at && strchr(" \t\r\n", *cursor->at))
		cursor->at++;
}

bool kvi_cursor_accept(struct cursor *cursor, char mark)
{
	skip_space(cursor);
	if (cursor->at == cursor->end || *cursor->at != mark)
		return false;
	cursor->at++;
	return true;
}

int kvi_cursor_expect(struct cursor *cursor, char mark)
{
	return kvi_cursor_accept(cursor, mark) ? 0 : kvi_malformed("its JSON lacks a '%c'", mark);
}

static int json_failure(const json_error_t *error)
{
	/* Some of jansson's failed allocations leave no text, and then no code either. */
	if (!error->text[0] || json_error_code(error) == json_error_out_of_memory)
		return kvi_fail_memory("its JSON");
	return kvi_malformed("%s", error->text);
}

int kvi_cursor_value(struct cursor *cursor, json_t **value)
{
	json_error_t error;

	*value = json_loadb(cursor->at, min_u64(cursor->end - cursor->at, INT_MAX),
			    JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES,
			    &error);
	if (!*value)
		return json_failure(&error);
	cursor->at += error.position;
	return 0;
}

int kvi_cursor_enter(struct cursor *cursor, char before, const char *name)
{
	json_t *found = NULL;
	int status = kvi_cursor_expect(cursor, before);

	if (!status)
		status = kvi_cursor_value(cursor, &found);
	if (!status && !kvi_json_is_text(found, name))
		status = kvi_malformed("\"%s\" is missing or out of place", name);
	json_decref(found);
	return status ? status : kvi_cursor_expect(cursor, ':');
}

int kvi_cursor_member(struct cursor *cursor, char before, const char *name, json_t **value)
{
	int status = kvi_cursor_enter(cursor, before, name);

	*value = NULL;
	return status ? status : kvi_cursor_value(cursor, value);
}

int kvi_cursor_list(struct cursor *cursor, int (*visit)(void *context, json_t *item), void *context)
{
	int status = kvi_cursor_expect(cursor, '[');

	if (status || kvi_cursor_accept(cursor, ']'))
		return status;
	do {
		json_t *item;

		status = kvi_cursor_value(cursor, &item);
		if (!status)
			status = visit(context, item);
		json_decref(item);
	} while (!status && kvi_cursor_accept(cursor, ','));
	return status ? status : kvi_cursor_expect(cursor, ']');
}

int kvi_cursor_finish(struct cursor *cursor)
{
	int status = kvi_cursor_expect(cursor, '}');

	skip_space(cursor);
	if (!status && cursor->at != cursor->end)
		return kvi_malformed("something follows its JSON");
	return status;
}

int kvi_json_unpack(json_t *value, const char *format, ...)
{
	json_error_t error;
	va_list args;

	va_start(args, format);

	int failed = json_vunpack_ex(value, &error, JSON_STRICT, format, args);

	va_end(args);
	return failed ? json_failure(&error) : 0;
}

json_t *kvi_json_extend(json_t *object, json_t *more)
{
	int failed = json_object_update(object, more);

	json_decref(more);
	if (!failed)
		return object;
	json_decref(object);
	return NULL;
}

bool kvi_json_is_text(const json_t *value, const char *text)
{
	return json_is_string(value) && !strcmp(json_string_value(value), text);
}

bool kvi_decimal_parse(const char *text, uint64_t *number)
{
	if (!*text || text[strspn(text, "0123456789")] || (text[0] == '0' && text[1]))
		return false;
	errno = 0;
	*number = strtoull(text, NULL, 10);
	return !errno;
}

void kvi_document_open(struct document *document)
{
	*document = (struct document){0};
	document->stream = open_memstream(&document->text, &document->bytes);
	document->failed = !document->stream;
}

void kvi_document_print(struct document *document, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	if (!document->failed && vfprintf(document->stream, format, args) < 0)
		document->failed = true;
	va_end(args);
}

void kvi_document_add(struct document *document, json_t *value)
{
	if (!document->failed &&
	    (!value || json_dumpf(value, document->stream, JSON_COMPACT | JSON_ENCODE_ANY)))
		document->failed = true;
	json_decref(value);
}

int kvi_document_close(struct document *document, const char *what)
{
	if (document->stream && !fclose(document->stream) && !document->failed && document->text)
		return 0;
	free(document->text);
	document->text = NULL;
	return kvi_fail_memory(what);
}
