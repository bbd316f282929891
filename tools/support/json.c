#include "json.h"

json_t *string_of(const char *text)
{
	char clean[JSON_TEXT_MAX];

	kvi_text_copy(clean, sizeof(clean), text);
	kvi_text_sanitize(clean, sizeof(clean));
	return json_string(clean);
}

const char *text_at(const json_t *object, const char *name)
{
	const char *text = json_string_value(json_object_get(object, name));

	return text ? text : "";
}

double number_at(const json_t *object, const char *name)
{
	return json_number_value(json_object_get(object, name));
}

int integer_at(const json_t *object, const char *name)
{
	return (int)json_integer_value(json_object_get(object, name));
}

bool flag_at(const json_t *object, const char *name)
{
	return json_is_true(json_object_get(object, name));
}

int print_json_line(json_t *object)
{
	if (!object)
		return kvi_fail(-EIO, "can't put the result into JSON");
	int failed = json_dumpf(object, stdout, JSON_REAL_PRECISION(9));
	json_decref(object);
	if (failed || putchar('\n') == EOF || fflush(stdout))
		return kvi_fail(-EIO, "can't write the result: %s", strerror(errno));
	return 0;
}
