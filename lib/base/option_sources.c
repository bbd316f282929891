#include "base/option_sources.h"

#include <stdio.h>
#include <strings.h>

/* An empty variable counts as unset, as it does for a shell. */
const char *kvi_variable(const char *name)
{
	const char *value = getenv(name);

	return value && value[strspn(value, " \t\r\n")] ? value : NULL;
}

struct setting kvi_setting_find(const struct option_row *row, const char *const *given)
{
	struct setting setting = {0};

	for (; given && *given; given++) {
		size_t length = strcspn(*given, "=");

		if (kvi_option_find(*given, length) == row)
			setting.value = *given + length + 1;
	}
	snprintf(setting.source, sizeof(setting.source), "%s%s",
		 setting.value ? "option " : OPTION_PREFIX, row->doc.name);
	if (setting.value)
		return setting;

	for (char *letter = setting.source; *letter; letter++)
		if (*letter >= 'a' && *letter <= 'z')
			*letter -= 'a' - 'A';
	setting.value = kvi_variable(setting.source);
	if (!setting.value && row->dmlc) {
		setting.value = kvi_variable(row->dmlc);
		kvi_text_copy(setting.source, sizeof(setting.source), row->dmlc);
	}
	return setting;
}

struct setting kvi_setting_of(const char *name, const char *const *given)
{
	return kvi_setting_find(kvi_option_find(name, strlen(name)), given);
}

static int read_variable(const char *name, struct option_row row, int *value)
{
	struct options scratch = {.rank = *value};
	const char *text = kvi_variable(name);

	row.offset = offsetof(struct options, rank);

	int status = text ? kvi_option_store(&row, text, name, &scratch) : 0;

	*value = scratch.rank;
	return status;
}

int kvi_variable_number(const char *name, long low, long high, int *value)
{
	return read_variable(
		name, (struct option_row){.type = OPTION_INT, .low = low, .high = high}, value);
}

int kvi_variable_switch(const char *name, int *value)
{
	return read_variable(
		name, (struct option_row){.doc.values = "1 or 0", .type = OPTION_SWITCH}, value);
}

bool kvi_variable_is(const char *name, const char *word)
{
	const char *value = kvi_variable(name);
	char text[32];

	return value && kvi_text_trim(text, sizeof(text), value) && strcasecmp(text, word) == 0;
}
