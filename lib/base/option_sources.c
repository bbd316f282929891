#include "base/option_sources.h"

#include <stdio.h>
#include <strings.h>

#include "base/clock.h"

/* An empty variable counts as unset, as it does for a shell. */
const char *kvi_variable(const char *name)
{
	const char *value = getenv(name);

	return value && value[strspn(value, " \t\r\n")] ? value : NULL;
}

void kvi_options_default(struct options *options)
{
	*options = (struct options){
		.role = KVL_ROLE_WORKER,
		.rank = -1,
		.rank_wish = -1,
		.task_index = -1,
		.traffic_class = -1,
		.service_level = -1,
		.rdma_cm = true,
		.relaxed_ordering = true,
		.auth = true,
		.start_timeout = 300 * SECOND,
		.peer_timeout = 60 * SECOND,
		.stall_warning = 10 * SECOND,
		.spin_us = 100,
		.log = LOG_WARN,
	};
}

int kvi_option_check_names(const char *const *given)
{
	for (; given && *given; given++) {
		size_t length = strcspn(*given, "=");
		int shown = (int)min_u64(length, 64);

		if (!(*given)[length])
			return kvi_fail(-EINVAL, "option \"%.*s\" must have the form name=value",
					shown, *given);
		if (!kvi_option_find(*given, length))
			return kvi_fail(-EINVAL, "\"%.*s\" is not an option: see kvlane run --help",
					shown, *given);
	}
	return 0;
}

struct setting kvi_setting_given(const struct option_row *row, const char *const *given)
{
	struct setting setting = {0};

	for (; given && *given; given++) {
		size_t length = strcspn(*given, "=");

		if (kvi_option_find(*given, length) == row)
			setting.value = *given + length + 1;
	}
	snprintf(setting.source, sizeof(setting.source), "option %s", row->doc.name);
	return setting;
}

struct setting kvi_setting_of_variable(const struct option_row *row, const char *prefix)
{
	struct setting setting;

	snprintf(setting.source, sizeof(setting.source), "%s%s", prefix, row->doc.name);
	for (char *letter = setting.source; *letter; letter++)
		if (*letter >= 'a' && *letter <= 'z')
			*letter -= 'a' - 'A';
	setting.value = kvi_variable(setting.source);
	return setting;
}

struct setting kvi_setting_find(const struct option_row *row, const char *const *given)
{
	struct setting setting = kvi_setting_given(row, given);

	if (!setting.value)
		setting = kvi_setting_of_variable(row, OPTION_PREFIX);
	if (!setting.value && row->dmlc) {
		setting.value = kvi_variable(row->dmlc);
		kvi_text_copy(setting.source, sizeof(setting.source), row->dmlc);
	}
	return setting;
}

static bool is_given(const char *name, const char *const *given)
{
	return kvi_setting_given(kvi_option_find(name, strlen(name)), given).value;
}

void kvi_options_prefer_given_token(struct options *options, const char *const *given)
{
	if (is_given("token_file", given) && !is_given("token", given))
		memset(options->token, 0, sizeof(options->token));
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
